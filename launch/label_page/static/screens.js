// Which images are on the screen.

import { isLoaded } from "./pictures.js";
import { blankScreen, changed, choices, current, offeredViews, state, undecided, upcoming, view } from "./state.js";
import { SCREENFUL, VIEWS } from "./views.js";

export function update(fields) {
  state.screen = { ...state.screen, ...fields };
}

/** Put tiles from the server on the screen. */
export function show(tiles) {
  for (const tile of tiles) state.labels.set(tile.row, tile.label);
  update({ tiles, cursor: 0 });
}

/** Show the next single image: a draw at every fourth turn, or else a suggestion that has loaded. */
export function showNext() {
  const { suggested, draws } = upcoming();
  const { turn, view: name } = state.screen;
  const isDue = turn % state.server.randomEvery === state.server.randomEvery - 1;
  const suggestion = suggested.find(isLoaded) ?? suggested[0];
  let next = draws[0];
  if (name === "next") next = state.server.left ? (isDue ? (next ?? suggestion) : (suggestion ?? next)) : null;
  if (next) show([next]);
  else update({ tiles: state.queue.length ? null : [] });
}

export function nextScreenful() {
  const { tiles, cursor } = state.screen;
  const first = cursor - (cursor % SCREENFUL) + SCREENFUL;
  update(first < tiles.length ? { cursor: first } : { tiles: null, cursor: 0 });
}

/** Move on from the current image, which has just been labelled. */
export function advance() {
  const { tiles, cursor, turn, parent } = state.screen;
  if (parent && tiles.length === 1) {
    state.screen = parent;
  } else if (view().isSingle) {
    update({ turn: turn + 1 });
    showNext();
  } else if (!parent && !["labelled", "suspects"].includes(state.screen.view) && !undecided().length) {
    nextScreenful();
  } else if (state.screen.view === "suspects" && !parent && cursor + 1 === tiles.length) {
    nextScreenful();
  } else if ((cursor + 1) % SCREENFUL || !undecided().length) {
    update({ cursor: Math.min(cursor + 1, tiles.length - 1) });
  }
}

function enter(name, ofClass) {
  const labels = choices(name);
  state.screen = blankScreen(name, labels.includes(ofClass) ? ofClass : (labels[0] ?? null));
  if (view().isSingle) showNext();
}

export function open(name, ofClass = state.screen.ofClass) {
  enter(name, ofClass);
  changed();
}

export function move(step) {
  if (!current()) return;
  const { tiles, cursor } = state.screen;
  update({ cursor: Math.max(Math.min(cursor + step, tiles.length - 1), 0) });
  changed();
}

export function turnView(step) {
  const names = offeredViews();
  open(names.at((names.indexOf(state.screen.view) + step) % names.length));
}

export function turnClass(step) {
  const { view: name, ofClass } = state.screen;
  const labels = choices(name);
  if (view().isByClass) open(name, labels.at((labels.indexOf(ofClass) + step) % labels.length));
}

export function toggleLeftOut() {
  const row = current()?.row;
  if (row === undefined || view().isSingle || view().main) return;
  const { leftOut } = state.screen;
  update({ leftOut: leftOut.includes(row) ? leftOut.filter((x) => x !== row) : [...leftOut, row] });
  changed();
}

/** The decisions that can be mended, the latest first, and the latest alone for an image. */
export function recent() {
  const decisions = state.done.filter((entry) => entry.tiles.length).reverse();
  const keys = decisions.map((entry) => entry.tiles.map((tile) => tile.row).join());
  return decisions.filter((_, at) => keys.indexOf(keys[at]) === at).slice(0, 8);
}

/** Show a decision's images again, without their guesses. */
export function mend(entry) {
  const tiles = entry.tiles.map(({ row, name }) => ({ row, name }));
  update({ tiles, cursor: 0, parent: state.screen.parent ?? state.screen, mended: entry });
  changed();
}

export function mendEarlier() {
  const decisions = recent();
  const earlier = decisions[state.screen.parent ? decisions.indexOf(state.screen.mended) + 1 : 0];
  if (earlier) mend(earlier);
}

export function stopMending() {
  state.screen = state.screen.parent ?? state.screen;
  changed();
}

export function address() {
  const { view: name, ofClass } = state.screen;
  return `#${new URLSearchParams(VIEWS[name].isByClass && ofClass !== null ? { view: name, class: ofClass } : { view: name })}`;
}

export function openAddress() {
  const given = new URLSearchParams(location.hash.slice(1));
  enter(Object.hasOwn(VIEWS, given.get("view")) ? given.get("view") : "next", given.get("class"));
  history.replaceState(null, "", address());
  changed();
}
