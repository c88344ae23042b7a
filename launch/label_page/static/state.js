// The page's one state. A person's action changes it at once. A reply from the server fills an empty
// screen, but never replaces an image that is on it.

import { MENDING, SCREENFUL, VIEWS } from "./views.js";

/** Labels that no class can have. An image without a label has null. */
export const SKIPPED = "";
export const NO_CLASS = "n/a";

export const state = {
  /** The last reply. */
  server: null,
  /** Whether the server has stopped answering. */
  isCutOff: false,
  /** The actions that the server has not answered, in order, each with what it changed here. */
  queue: [],
  /** This tab's actions that can be undone, each with the screen on which it was made. */
  done: [],
  /** Each image's label as the page shows it, by row. */
  labels: new Map(),
  /** It is replaced and never edited, so that an undo can bring one back. */
  screen: blankScreen("next"),
  /** Why actions were not saved. They stay until they are dismissed. */
  refusals: [],
  /** What the last key did, if the screen does not show it. */
  said: "",
};

/**
 * `tiles` is null until they arrive. `turn` counts single images, so that every fourth is random,
 * and `leftOut` has the rows that no confirmation takes. One that mends a decision has a `parent`.
 */
export function blankScreen(view, ofClass = null) {
  return { view, ofClass, tiles: null, cursor: 0, turn: 0, leftOut: [], parent: null };
}

const listeners = [];
export const onChange = (listener) => listeners.push(listener);
export const changed = () => listeners.forEach((listener) => listener());

export const view = () => (state.screen.parent ? MENDING : VIEWS[state.screen.view]);
export const current = () => state.screen.tiles?.[state.screen.cursor];
export const labelOf = (tile) => state.labels.get(tile.row) ?? null;
export const isClass = (label) => label !== null && label !== SKIPPED && label !== NO_CLASS;
export const nameOf = (label) => (label === SKIPPED ? "skipped" : label === NO_CLASS ? "none of these" : label);

/** The classes' names, with the changes that are on their way. */
export function classes() {
  const pending = state.queue.findLast((entry) => entry.classes);
  return pending?.classes ?? state.server?.classes.map((one) => one.name) ?? [];
}

export const guessOf = (tile) => (classes().includes(tile?.guess) ? tile.guess : null);

export function onScreen() {
  const { tiles, cursor } = state.screen;
  const first = cursor - (cursor % SCREENFUL);
  return view().isText ? [] : (tiles ?? []).slice(first, first + SCREENFUL);
}

/** The tiles on the screen that still wait for a label. */
export function undecided() {
  return onScreen().filter((tile) => labelOf(tile) === null && !state.screen.leftOut.includes(tile.row));
}

export const confirmable = () => undecided().filter(guessOf);
export const pendingRows = () => new Set(state.queue.flatMap((entry) => entry.rows));

/** The suggestions and the random draws that may be shown next. */
export function upcoming() {
  const pending = pendingRows();
  const free = (tiles) => tiles.filter((tile) => !pending.has(tile.row));
  return { suggested: free(state.server.suggested), draws: free(state.server.draws) };
}

/** The views that have something to show, and the one that is open. */
export function offeredViews() {
  return Object.keys(VIEWS).filter((name) => name === state.screen.view || state.server?.offered.includes(name));
}

/** The labels among which a view by class chooses. */
export function choices(name) {
  return name === "labelled" ? [...classes(), NO_CLASS, SKIPPED] : classes();
}
