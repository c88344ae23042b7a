// The page's only conversation with the server. One request is out at a time, so replies come in the
// order of the actions. A request that fails is sent again, and the server applies an action once.

import { summaryOf } from "./actions.js";
import { recent, show, showNext, update } from "./screens.js";
import { blankScreen, changed, choices, classes, current, guessOf, isClass, labelOf, onChange, onScreen, pendingRows, state, view } from "./state.js";
import { SCREENFUL } from "./views.js";

const POLL_MS = 300;
const TIMEOUT_MS = 30_000;
/** Failures in a row, after which the server is taken to have stopped. */
const MOST_FAILURES = 6;

// A reload is the same tab, and keeps its undos.
const tab = (sessionStorage.tab ??= crypto.randomUUID());

export async function ask(path, body) {
  const post = body && { method: "POST", headers: { "Content-Type": "application/json" }, body: JSON.stringify(body) };
  const response = await fetch(path, { ...post, signal: AbortSignal.timeout(TIMEOUT_MS) });
  const answer = await response.json();
  if (!response.ok) throw new Error(answer.problem);
  return answer;
}

/** An action from before the page was loaded, as an entry of `state.done`. */
function earlierAction({ id, tiles, classes: formerClasses }) {
  for (const tile of tiles) state.labels.set(tile.row, tile.label);
  const entry = { id, tiles, classes: formerClasses, replaced: tiles.map((tile) => [tile.row, tile.was]) };
  if (!tiles.length) return { ...entry, summary: "an earlier change of the classes", screen: null };
  const screen = { ...blankScreen(tiles.length > 1 ? "grid" : "next"), tiles };
  return { ...entry, summary: summaryOf(tiles, tiles[0].given), screen };
}

function takeRefusals(sent, refusals) {
  const refused = sent.filter(({ action }) => action.id in refusals);
  for (const { action, summary } of refused) {
    state.refusals.push({ id: action.id, text: `Not saved: ${summary ?? "the aim"}. ${refusals[action.id]}` });
    const entry = state.done.find(({ id }) => id === action.id);
    if (entry) entry.isRefused = true;
  }
  return new Set(refused.flatMap((entry) => entry.rows));
}

/**
 * Take the server's labels, but not for an image on the screen: a key must be judged by the label that
 * the person saw. Nor does a guess change under a finger, unless its class has gone.
 */
function takeImages(images, refusedRows) {
  const pending = pendingRows();
  const shown = new Set(onScreen().map((tile) => tile.row));
  for (const image of images.filter(({ row }) => !pending.has(row))) {
    const hasGone = isClass(labelOf(image)) && !classes().includes(labelOf(image));
    if (!shown.has(image.row) || refusedRows.has(image.row) || hasGone) state.labels.set(image.row, image.label);
  }
  const fresh = new Map(images.filter(guessOf).map((image) => [image.row, image]));
  const lacksGuess = (tile) => fresh.has(tile.row) && !guessOf(tile) && !tile.isRandom;
  if (!state.screen.parent && onScreen().some(lacksGuess)) {
    update({ tiles: state.screen.tiles.map((tile) => (lacksGuess(tile) ? fresh.get(tile.row) : tile)) });
  }
}

function takeTiles(tiles) {
  const { view: name, ofClass, leftOut } = state.screen;
  if (view().isByClass && !choices(name).includes(ofClass) && choices(name).length) {
    return update({ ofClass: choices(name)[0], tiles: null });
  }
  const rest = tiles.filter((tile) => !leftOut.includes(tile.row));
  const byGuess = (a, b) => classes().indexOf(a.guess) - classes().indexOf(b.guess);
  show(name === "grid" ? rest.slice(0, SCREENFUL).sort(byGuess) : tiles);
}

async function exchange() {
  const sent = [...state.queue];
  const { screen } = state;
  const known = [...onScreen(), ...recent().flatMap((entry) => entry.tiles)].map((tile) => tile.row);
  const reply = await ask("sync", {
    tab,
    actions: sent.map((entry) => entry.action),
    rows: [...new Set([...known, ...pendingRows()])],
    showing: view().isSingle ? (current()?.row ?? -1) : -1,
    view: screen.view,
    ofClass: screen.ofClass,
    wantsTiles: !view().isSingle && !current(),
    wantsHistory: !state.server,
  });
  state.queue.splice(0, sent.length);
  state.server = reply;
  if (reply.history) state.done = reply.history.map(earlierAction);
  const refusedRows = takeRefusals(sent, reply.refusals);
  // Until the server has a renaming, its labels have the old names.
  if (!state.queue.some((entry) => entry.classes)) takeImages(reply.images, refusedRows);
  if (reply.tiles && screen === state.screen && !state.queue.length) takeTiles(reply.tiles);
  if (view().isSingle && !current()) showNext();
}

const isWaiting = () => state.queue.length > 0 || (state.screen.tiles === null && !view().isSingle);
let wake = () => {};
onChange(() => isWaiting() && wake());

/** Keep in step with the server for ever. `onFirstReply` runs before anything is drawn. */
export async function keepInStep(onFirstReply) {
  for (let failures = 0; ; ) {
    const isFirst = !state.server;
    try {
      await exchange();
      failures = 0;
    } catch (error) {
      console.warn(error);
      failures++;
    }
    state.isCutOff = failures >= MOST_FAILURES;
    if (isFirst && state.server) onFirstReply();
    wake = () => {};
    changed();
    if (isWaiting() && !failures) continue;
    await new Promise((resolve) => {
      if (!failures) wake = resolve;
      setTimeout(resolve, POLL_MS);
    });
  }
}
