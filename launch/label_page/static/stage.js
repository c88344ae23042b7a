// Draws the views' tabs, the images, and the buttons under them.

import { countOf, doMainAction, label, mainAction, undo } from "./actions.js";
import { canAskWhy, labelByName, newClass, renameClass, why, zoom } from "./dialogs.js";
import { $, button, draw, element, number, percent } from "./dom.js";
import { keyOfClass } from "./keys.js";
import { hasBeenSeen, isAlone, pictureOnScreen } from "./pictures.js";
import { move, open, toggleLeftOut } from "./screens.js";
import { NO_CLASS, SKIPPED, choices, classes, current, guessOf, isClass, labelOf, nameOf, offeredViews, onScreen, state, view } from "./state.js";
import { SCREENFUL, VIEWS } from "./views.js";

const GOLDEN_ANGLE = 137.5;

/** A dot of the class's colour. Neighbours in the list differ in lightness too. */
export function dot(name) {
  if (!isClass(name)) return null;
  const at = classes().indexOf(name);
  const made = element("i", { className: "dot" });
  made.style.background = `oklch(${[58, 72, 48, 80][at % 4]}% 0.16 ${255 + at * GOLDEN_ANGLE})`;
  return made;
}

function drawTabs() {
  const { view: name } = state.screen;
  const { unreadable } = state.server;
  draw("views", [name, offeredViews(), unreadable], () => offeredViews().map((key) => {
    const title = VIEWS[key].title + (key === "unreadable" ? ` (${unreadable})` : "");
    return button(title, "", () => open(key), { ariaCurrent: key === name });
  }));
}

const hasPages = () => !view().isText && state.screen.tiles?.length > SCREENFUL;
const isFirstImage = () => view().isSingle && !classes().length;

function drawHeading() {
  const { view: name, ofClass, tiles, cursor } = state.screen;
  const first = cursor - (cursor % SCREENFUL) + 1;
  const range = hasPages() && `${first}–${first + onScreen().length - 1} of ${tiles.length}`;
  draw("pages", range, () => (range ? [
    range,
    button("", "PgUp", () => move(-SCREENFUL), { ariaLabel: "Earlier images" }),
    button("", "PgDn", () => move(SCREENFUL), { ariaLabel: "Further images" }),
  ] : []));
  const start = "Start by naming this image's class: press / and type. Each class then gets a key.";
  $("about").textContent = isFirstImage() ? start : view().about;
  $("which").hidden = $("turn").hidden = !view().isByClass;
  draw("which", [name, ofClass, classes()], () => choices(name).map((x) => new Option(nameOf(x), x, false, x === ofClass)));
}

/** Why no image is on the screen. */
function absence() {
  if (state.isCutOff) return "This is not known while the server does not answer.";
  if (state.screen.tiles === null) return "Loading…";
  const lacksEstimate = state.screen.view === "review" && state.server.hasFit && !state.server.outlook;
  if (lacksEstimate) return "This is not known until there is an estimate.";
  if (!view().needsFit || state.server.hasFit) return view().empty;
  return state.server.canFit ? "This is not known until the model has been fitted." : "This is not known until two classes have labels.";
}

/** The lines under an image, each with its style, its class and its text. */
function caption(tile) {
  // A draw may ask again for a guess that was confirmed in a grid.
  const given = tile.isRandom && tile.label === labelOf(tile) ? null : labelOf(tile);
  const guess = guessOf(tile);
  if (view().main === "keep") return [["label", given, `you: ${nameOf(given)}`], ["guess", guess, `model: ${guess ?? "no guess"}`]];
  if (given !== null) return [["label", given, `✓ ${nameOf(given)}`]];
  if (state.screen.leftOut.includes(tile.row)) return [["none", null, "left out"]];
  // Images to check are those whose confidence the quick model does not bear out.
  const sure = state.screen.view !== "review" && percent(Math.min(tile.confidence, 0.99));
  if (guess) return [["guess", guess, `${guess}?`, sure]];
  return [["none", null, tile.isRandom ? "A random image, so no guess is shown" : "No guess yet"]];
}

function figure(tile) {
  const { tiles, leftOut } = state.screen;
  const onclick = () => (isAlone() ? zoom() : move(tiles.indexOf(tile) - state.screen.cursor));
  const lines = caption(tile).map(([className, name, text, note]) => {
    return element("div", { className }, dot(name), element("span", {}, text), note && element("small", {}, note));
  });
  const made = element("figure", { title: tile.name, onclick }, pictureOnScreen(tile), ...lines, element("div", { className: "file" }, tile.name));
  made.classList.toggle("current", tile === current());
  made.classList.toggle("left-out", leftOut.includes(tile.row) && labelOf(tile) === null);
  return made;
}

function drawImages() {
  const { tiles, cursor } = state.screen;
  $("stage").className = isAlone() || !onScreen().length ? "" : "grid";
  const shown = onScreen().map((tile) => [tile.row, caption(tile)]);
  draw("stage", [state.screen.view, cursor, tiles?.length, isAlone(), shown, classes(), !current() && absence()], () => {
    if (!current()) return [element("p", {}, absence())];
    if (view().isText) return [element("ul", {}, ...tiles.map((tile) => element("li", {}, tile.name)))];
    return onScreen().map(figure);
  });
}

function drawButtons() {
  const hasImage = onScreen().length > 0;
  const [main] = mainAction() ?? [];
  const isLeftOut = state.screen.leftOut.includes(current()?.row);
  const isReady = view().main === "back" || hasBeenSeen();
  const buttons = [
    main && [main, "Enter", doMainAction, { id: "main", className: "main", ariaDisabled: !isReady }],
    hasImage && !view().isSingle && !view().main && [isLeftOut ? "Put back" : "Leave out", "Space", toggleLeftOut],
    hasImage && ["Type", "/", labelByName, { className: isFirstImage() ? "main" : "" }],
    hasImage && view().main !== "noClass" && ["None of these", "-", () => label(NO_CLASS)],
    hasImage && ["Skip", "s", () => label(SKIPPED)],
    ["Undo", "u", undo],
    hasImage && ["Zoom", "z", zoom],
    canAskWhy() && ["Why", "w", why],
  ].filter(Boolean);
  draw("actions", buttons, () => buttons.map((each) => button(...each)));
}

function drawClasses() {
  const guess = guessOf(current());
  const counts = classes().map(countOf);
  $("classes").classList.toggle("many", counts.length > 18);
  draw("classes", [classes(), counts, guess], () => [
    ...classes().map((name, at) => element(
      "button",
      { onclick: () => label(name), className: name === guess ? "class guessed" : "class", title: name },
      element("kbd", {}, keyOfClass(at)),
      dot(name),
      element("span", {}, name),
      element("small", {}, number(counts[at])),
    )),
    button("New class", "n", newClass, { className: "edit" }),
    counts.length && button("Rename, merge", "r", renameClass, { className: "edit" }),
  ]);
}

export function drawStage() {
  drawTabs();
  drawHeading();
  drawImages();
  drawButtons();
  drawClasses();
}
