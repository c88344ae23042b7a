// Joins the state to the document.

import { setTarget } from "./actions.js";
import { $, element } from "./dom.js";
import { onKey } from "./keys.js";
import { preload, watchScreen } from "./pictures.js";
import { address, open, openAddress } from "./screens.js";
import { drawProblems, drawSide } from "./side.js";
import { drawStage } from "./stage.js";
import { changed, onChange, state } from "./state.js";
import { keepInStep } from "./sync.js";

let wantsDownload = false;

onChange(() => {
  drawProblems();
  if (!state.server) return;
  watchScreen();
  drawStage();
  drawSide();
  preload();
  if (location.hash !== address()) history.pushState(null, "", address());
  // The file must have every label that was given before the click.
  if (wantsDownload && !state.queue.length && !state.isCutOff) {
    wantsDownload = false;
    element("a", { href: "download", download: "" }).click();
  }
});

document.onkeydown = onKey;
// A click takes no focus, so Enter still confirms a guess afterwards.
document.onmousedown = (event) => {
  if (!event.target.closest("button") || event.target.closest("dialog")) return;
  event.preventDefault();
  document.activeElement.blur();
};
$("download").onclick = () => {
  wantsDownload = true;
  changed();
};
$("which").onchange = () => {
  $("which").blur();
  open(state.screen.view, $("which").value);
};
$("target").onkeydown = (event) => {
  if (event.key === "Enter" || event.key === "Escape") $("target").blur();
};
$("target").onchange = () => {
  if ($("target").validity.valid) setTarget($("target").valueAsNumber);
};
window.onpopstate = () => state.server && openAddress();
window.onbeforeunload = (event) => void (state.queue.length && event.preventDefault());

keepInStep(openAddress);
