// What a person can change. Each action names its images and the labels that it replaces, changes the
// state at once, and joins the queue for the server.

import { counted } from "./dom.js";
import { hasAppeared, hasBeenSeen } from "./pictures.js";
import { advance, nextScreenful, showNext, stopMending, update } from "./screens.js";
import { NO_CLASS, SKIPPED, blankScreen, changed, classes, confirmable, current, guessOf, labelOf, nameOf, state, view } from "./state.js";

const MOST_UNDONE = 100;

function say(text) {
  state.said = text;
  changed();
}

/** `labels` has the new label of each row. The screen that an undo brings back is the present one. */
function act(action, { labels = [], newClasses, tiles = [], summary }) {
  const id = crypto.randomUUID();
  const replaced = labels.map(([row]) => [row, state.labels.get(row) ?? null]);
  if (summary) {
    const entry = { id, summary, tiles, replaced, classes: newClasses && classes(), screen: state.screen };
    state.done = [...state.done, entry].slice(-MOST_UNDONE);
  }
  for (const [row, label] of labels) state.labels.set(row, label);
  state.queue.push({ action: { id, ...action }, rows: labels.map(([row]) => row), classes: newClasses, summary });
  state.said = "";
}

export function summaryOf(tiles, label) {
  return tiles.length > 1 ? `${tiles.length} confirmed guesses` : `“${nameOf(label)}” for ${tiles[0].name}`;
}

function mark(tiles, labelFor, how, newClass) {
  const marks = tiles.map((tile) => ({ row: tile.row, was: labelOf(tile), label: labelFor(tile) }));
  act({ kind: "mark", marks, how, newClass }, {
    labels: marks.map(({ row, label }) => [row, label]),
    newClasses: newClass && [...classes(), newClass],
    tiles,
    summary: summaryOf(tiles, marks[0].label),
  });
}

/** An action is not begun while it could not be saved. */
const whenConnected = (action) => (...given) => {
  if (state.isCutOff) return say("Nothing can change until the server is back.");
  action(...given);
  changed();
};

export const label = whenConnected((name, isNew = false) => {
  const tile = current();
  if (tile?.row === undefined) return say("No image is on the screen, so nothing was labelled.");
  if (!hasAppeared() && name !== SKIPPED) return say("The image had not appeared, so it was not labelled.");
  let how = view().main === "keep" ? "review" : "picked";
  if (view().isSingle) how = tile.isRandom ? "random" : "chosen";
  mark([tile], () => name, how, isNew ? name : undefined);
  advance();
});

const confirm = whenConnected(() => {
  mark(confirmable(), guessOf, "grid");
  nextScreenful();
});

function turnPage() {
  nextScreenful();
  changed();
}

/** What Enter does now, as its text and its function, or null. */
export function mainAction() {
  const tile = current();
  const { main, isSingle } = view();
  if (!tile || main === "nothing") return null;
  if (main === "back") return ["Done", stopMending];
  if (main === "keep") return [`Keep ${nameOf(labelOf(tile))}`, () => label(labelOf(tile))];
  if (main === "noClass") return ["None of these", () => label(NO_CLASS)];
  if (isSingle) return guessOf(tile) && labelOf(tile) === null ? [`Yes, ${tile.guess}`, () => label(tile.guess)] : null;
  const count = confirmable().length;
  return count ? [`Confirm ${counted(count, "guess", "guesses")}`, confirm] : ["Next screenful", turnPage];
}

export function doMainAction() {
  const main = mainAction();
  if (!main) return;
  if (view().main === "back" || hasBeenSeen()) main[1]();
  else say("That had only just appeared, so it was not confirmed.");
}

export const addClass = whenConnected((name) => {
  act({ kind: "rename", old: null, new: name }, { newClasses: [...classes(), name], summary: `the new class “${name}”` });
});

export const countOf = (name) => state.server.classes.find((one) => one.name === name)?.count ?? 0;

function renamedScreen(screen, old, name) {
  const renamed = (label) => (label === old ? name : label);
  const tiles = screen.tiles?.map((tile) => ({ ...tile, guess: renamed(tile.guess) })) ?? null;
  const parent = screen.parent && renamedScreen(screen.parent, old, name);
  return { ...screen, tiles, parent, ofClass: renamed(screen.ofClass) };
}

export const rename = whenConnected((old, name) => {
  if (old === name) return;
  const isMerge = classes().includes(name);
  const summary = isMerge ? `the merge of “${old}” into “${name}”` : `the renaming of “${old}” to “${name}”`;
  act({ kind: "rename", old, new: name }, {
    labels: [...state.labels].filter(([, label]) => label === old).map(([row]) => [row, name]),
    newClasses: isMerge ? classes().filter((x) => x !== old) : classes().map((x) => (x === old ? name : x)),
    summary,
  });
  state.screen = renamedScreen(state.screen, old, name);
  // These lists depend on which images share a class.
  if (isMerge && (view().isByClass || view().needsFit)) update({ tiles: null, cursor: 0 });
  if (isMerge) state.said = `Moved ${counted(countOf(old), "label")} from “${old}” to “${name}”.`;
});

export const setTarget = whenConnected((target) => act({ kind: "target", target }, {}));

/** A refused action keeps its turn, or the key that was meant for it would undo the one before. */
export const undo = whenConnected(() => {
  const last = state.done.pop();
  if (!last) return say("This tab has nothing to undo.");
  if (!last.isRefused) {
    act({ kind: "undo", of: last.id }, { labels: last.replaced, newClasses: last.classes });
    state.queue.at(-1).summary = `the undo of ${last.summary}`;
  }
  state.screen = last.screen ?? blankScreen(state.screen.view, state.screen.ofClass);
  if (view().isSingle && !current()) showNext();
  state.said = last.isRefused ? `There was nothing to undo: ${last.summary} was not saved.` : `Undid ${last.summary}.`;
});
