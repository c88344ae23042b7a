// Images, which are loaded before they are needed, and how long those on the screen have been there.

import { $, element } from "./dom.js";
import { SKIPPED, changed, current, guessOf, labelOf, onScreen, state, upcoming, view } from "./state.js";

const AHEAD = 4;
const MOST_KEPT = 100;
/** How long guesses must have been on the screen before Enter takes them. */
const SINGLE_MS = 200;
const SCREENFUL_MS = 800;
const RETRY_MS = 1000;

const kept = new Map();
let shown = { key: "", isSeen: false, timer: 0 };

/** A browser calls a broken image complete too. */
const isDrawn = (image) => image.complete && image.naturalWidth > 0;

function retry({ target: image }) {
  setTimeout(() => kept.get(image.getAttribute("src")) === image && (image.src = image.getAttribute("src")), RETRY_MS);
  changed();
}

export function picture(tile, size) {
  const src = `image/${size}/${tile.row}`;
  const image = kept.get(src) ?? element("img", { src, alt: tile.name, onload: changed, onerror: retry });
  kept.delete(src);
  kept.set(src, image);
  if (kept.size > MOST_KEPT) kept.delete(kept.keys().next().value);
  return image;
}

export const isAlone = () => view().isSingle || (state.screen.parent !== null && onScreen().length === 1);
export const pictureOnScreen = (tile) => picture(tile, isAlone() ? "large" : "tile");
export const isLoaded = (tile) => isDrawn(kept.get(`image/large/${tile.row}`) ?? {});
export const hasAppeared = () => isDrawn(pictureOnScreen(current()));
export const hasBeenSeen = () => shown.isSeen;

export function preload() {
  const { suggested, draws } = upcoming();
  const next = view().isSingle ? [...suggested.slice(0, AHEAD), ...draws.slice(0, AHEAD)] : [];
  const images = next.map((tile) => picture(tile, "large"));
  $("ahead").replaceChildren(...images.filter((image) => !$("stage").contains(image)));
}

/** Start the clock again if an image or a guess on the screen is new. */
export function watchScreen() {
  const tiles = onScreen();
  const isComplete = tiles.every((tile) => isDrawn(pictureOnScreen(tile)) || labelOf(tile) === SKIPPED);
  const key = JSON.stringify([isComplete, tiles.map((tile) => [tile.row, guessOf(tile)])]);
  if (key === shown.key) return;
  clearTimeout(shown.timer);
  shown = { key, isSeen: false, timer: 0 };
  if (!isComplete) return;
  const seen = () => {
    shown.isSeen = true;
    changed();
  };
  shown.timer = setTimeout(seen, tiles.length > 1 ? SCREENFUL_MS : SINGLE_MS);
}
