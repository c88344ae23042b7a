// Naming a class, zooming, and asking why.

import { addClass, countOf, label, rename } from "./actions.js";
import { $, counted, element } from "./dom.js";
import { classes, current, guessOf, nameOf, state } from "./state.js";
import { ask } from "./sync.js";

const MOST_MATCHES = 6;
const form = $("naming").firstElementChild;

const typed = () => form.new.value.normalize().trim().replace(/\s+/g, " ");
/** As for the reader of a table, the letters a and A are two classes. */
const spelling = (name) => (name.length > 1 ? name.toLowerCase() : name);
const classSpelt = (text) => classes().find((name) => spelling(name) === spelling(text));

/** The classes that the text could complete to, and then the text as a new class. */
function completions(text) {
  const same = classSpelt(text);
  const longer = classes().filter((name) => name !== same && name.toLowerCase().startsWith(text.toLowerCase()));
  const known = [...(same ? [same] : []), ...longer].slice(0, MOST_MATCHES).map((name) => ({ name, isNew: false }));
  return text && !same ? [...known, { name: text, isNew: true }] : known;
}

function askName({ question, hasOld = false, onInput = () => {}, onKey = null, onSubmit }) {
  form.new.value = "";
  $("old").hidden = !hasOld;
  $("question").textContent = question;
  $("hint").textContent = "";
  $("matches").replaceChildren();
  form.oninput = onInput;
  form.onkeydown = onKey;
  form.onsubmit = (event) => (typed() ? onSubmit() : event.preventDefault());
  onInput();
  $("naming").showModal();
  if (hasOld) form.old.focus();
}

export function labelByName() {
  if (current()?.row === undefined) return;
  let chosen = 0;
  const choose = ({ name, isNew }) => label(name, isNew);
  function list(place) {
    const options = completions(typed());
    chosen = Math.max(Math.min(place, options.length - 1), 0);
    $("hint").textContent = options.length > 1 ? "The arrows choose." : "";
    $("matches").replaceChildren(...options.map((option, at) => {
      const onclick = () => {
        $("naming").close();
        choose(option);
      };
      const text = option.isNew ? `A new class, “${option.name}”` : option.name;
      return element("li", { role: "option", ariaSelected: at === chosen && typed() !== "", onclick }, text);
    }));
  }
  askName({
    question: "This image's class",
    onInput: () => list(0),
    onKey: (event) => {
      const step = { ArrowDown: 1, ArrowUp: -1 }[event.key];
      if (!step) return;
      event.preventDefault();
      list(chosen + step);
    },
    onSubmit: () => choose(completions(typed())[chosen]),
  });
}

export function newClass() {
  askName({
    question: "A new class",
    onInput: () => ($("hint").textContent = classSpelt(typed()) ? `“${classSpelt(typed())}” is a class already.` : ""),
    onSubmit: () => void (classSpelt(typed()) || addClass(typed())),
  });
}

export function renameClass() {
  if (!classes().length) return;
  form.old.replaceChildren(...classes().map((name) => new Option(name, name)));
  const other = () => (classSpelt(typed()) === form.old.value ? undefined : classSpelt(typed()));
  const moved = () => counted(countOf(form.old.value), "label");
  askName({
    question: "to",
    hasOld: true,
    onInput: () => {
      const merge = `This merges the two classes, and moves ${moved()} to “${other()}”.`;
      $("hint").textContent = other() ? merge : "The name of another class merges the two.";
    },
    onSubmit: () => rename(form.old.value, other() ?? typed()),
  });
}

export function zoom() {
  const tile = current();
  if (tile?.row === undefined) return;
  const image = element("img", { src: `image/zoomed/${tile.row}`, alt: tile.name });
  image.onload = () => image.scrollIntoView({ block: "center", inline: "center" });
  $("zoom").replaceChildren(image, element("kbd", {}, "The arrows scroll, and z or Esc closes"));
  $("zoom").showModal();
}

/** Only for an image whose guess is on the screen, so that it sways no other label. */
export const canAskWhy = () => state.server.hasFit && guessOf(current()) !== null;

export async function why() {
  if (!canAskWhy()) return;
  const card = (src, text) => element("figure", {}, element("img", { src, alt: "" }), element("div", {}, text));
  const text = element("p", {}, "Asking the model…");
  $("why").replaceChildren(text);
  $("why").showModal();
  try {
    const { guess, map, nearest } = await ask(`why/${current().row}`);
    text.textContent = `Red marks what speaks for ${guess} in the last full fit. Beside it are the labelled images that weigh most. Esc closes.`;
    text.after(element("div", {}, card(map, `${guess}?`), ...nearest.map((x) => card(`image/tile/${x.row}`, nameOf(x.label)))));
  } catch (error) {
    text.textContent = `The model did not answer. ${error.message}`;
  }
}

$("cancel").onclick = () => $("naming").close();
for (const id of ["zoom", "why"]) $(id).onclick = () => $(id).close();
