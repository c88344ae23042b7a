// The keyboard.

import { doMainAction, label, undo } from "./actions.js";
import { labelByName, newClass, renameClass, why, zoom } from "./dialogs.js";
import { mendEarlier, move, stopMending, toggleLeftOut, turnClass, turnView } from "./screens.js";
import { NO_CLASS, SKIPPED, classes, state } from "./state.js";
import { COLUMNS, SCREENFUL } from "./views.js";

const CLASS_KEYS = [..."1234567890abcdefghijklmopqtxyABCDEFGHIJKLMOPQTXY"];

const KEYS = {
  Enter: doMainAction,
  "/": labelByName,
  "-": () => label(NO_CLASS),
  s: () => label(SKIPPED),
  " ": toggleLeftOut,
  u: undo,
  Backspace: mendEarlier,
  Escape: stopMending,
  z: zoom,
  w: why,
  n: newClass,
  r: renameClass,
  v: () => turnView(1),
  V: () => turnView(-1),
  "[": () => turnClass(-1),
  "]": () => turnClass(1),
  ArrowLeft: () => move(-1),
  ArrowRight: () => move(1),
  ArrowUp: () => move(-COLUMNS),
  ArrowDown: () => move(COLUMNS),
  PageUp: () => move(-SCREENFUL),
  PageDown: () => move(SCREENFUL),
};

/** The key of the class at this place, as the page writes it. */
export const keyOfClass = (at) => CLASS_KEYS[at]?.replace(/[A-Z]/, "⇧$&") ?? "/";

/** Shift alone makes a capital, or Caps Lock would give each letter another class. */
function keyOf({ key, shiftKey }) {
  if (!/^[a-z]$/i.test(key)) return key;
  return shiftKey ? key.toUpperCase() : key.toLowerCase();
}

export function onKey(event) {
  const key = keyOf(event);
  const dialog = document.querySelector("dialog[open]");
  if (dialog && key === { zoom: "z", why: "w" }[dialog.id]) return dialog.close();
  // The focus may linger in a dialog that has just closed.
  const control = event.target.closest("dialog") ? null : event.target.closest("select, input, button");
  const isTaken = control && (!control.matches("button") || key === "Enter" || key === " ");
  if (!state.server || dialog || isTaken || event.ctrlKey || event.metaKey || event.altKey) return;
  const name = classes()[CLASS_KEYS.indexOf(key)];
  const action = name === undefined ? KEYS[key] : () => label(name);
  if (!action) return;
  event.preventDefault();
  // A key that is held down would label images unseen.
  if (!event.repeat || key.startsWith("Arrow")) action();
}
