// Names of files and classes only ever become text nodes.
const CLASS_KEYS = "1234567890abcdefghijklmopqtxy";
const COLUMNS = 6, PAGE = 18, POLL_MS = 250, PRELOADED = 3;
const AFTER_FIT = "This fills in when the model has been fitted: label two classes, and pause.";
// Each view's title, what it is for, and what it says when it is empty.
const VIEWS = {
  next: ["Label", "The images that are most worth a label, with some random ones. Press the class's key.", "Nothing is left to label."],
  grid: ["Grid", "The next suggestions, by guess. Correct the wrong ones with the arrows and a class's key, then confirm the rest.", "There are no suggestions now."],
  check: ["Spot check", "Random images only. Their labels narrow the error's interval, and let more guesses be accepted.", "Every image has been drawn."],
  review: ["Needs review", "Guesses that cannot be accepted unchecked, least sure first.", "No guess needs review.", true],
  suspects: ["Suspect labels", "Labels that the model disputes, given all the others. Press a class's key to change one.", "The model disputes no label.", true],
  unfamiliar: ["Unfamiliar", "Images unlike the labelled ones. A class without a label may be among them.", "No image is unfamiliar.", true],
  predicted: ["Predicted", "Unlabelled images that the model puts in this class, surest first.", "The model puts no unlabelled image in this class."],
  labelled: ["Labelled", "The images that you put in this class, or skipped.", "There are none."],
  unreadable: ["Unreadable", "These files are passed over.", "Every file could be read."],
};

const $ = (id) => document.getElementById(id);
const percent = (x) => `${(100 * x).toFixed(x > 0 && x < 0.1 ? 1 : 0)}%`;
const number = (x) => x.toLocaleString("en");

let state, view = "next", ofClass, refusal = "", lost = "";
let shown = [], cursor = 0; // The images of the view, which stay put while the model changes.
let writes = Promise.resolve(), unsaved = 0, sent = 0, turn = 0;
const pending = new Set(), drawn = new Map(), preloaded = new Map();

const isSingle = () => view === "next" || view === "check";
const onPage = () => shown.slice(cursor - (cursor % PAGE)).slice(0, PAGE);
const confirmable = () => onPage().filter((tile) => tile.guess && tile.label === undefined);

function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children.filter(Boolean));
  return made;
}

function button(text, key, onclick, className = "") {
  // A click takes no focus, so Enter still confirms a guess afterwards.
  const onmousedown = (event) => event.preventDefault();
  return element("button", { onclick, onmousedown, className }, text, " ", key && element("kbd", {}, key));
}

/** Only if `inputs` have changed, so that a poll takes away neither focus nor a click. */
function draw(id, inputs, children) {
  const key = JSON.stringify(inputs);
  if (drawn.get(id) !== key) $(id).replaceChildren(...children().filter(Boolean));
  drawn.set(id, key);
}

async function ask(path, body) {
  const post = { method: "POST", headers: { "Content-Type": "application/json" }, body: JSON.stringify(body) };
  const response = await fetch(path, body && post).catch(() => {
    throw new Error("The server has stopped. Run launch.label again, and open its new address.");
  });
  const answer = await response.json().catch(() => ({ problem: response.statusText }));
  if (!response.ok) throw new Error(answer.problem);
  return answer;
}

/** Changes go one after another, and the page moves on without waiting for them. */
function write(path, body, then = () => {}) {
  unsaved++, sent++, (refusal = "");
  writes = writes.then(async () => {
    let isSaved = true;
    try {
      state = await ask(path, body);
    } catch (error) {
      (refusal = `Not saved. ${error.message}`), (isSaved = false);
    }
    unsaved--;
    await then(isSaved);
    render();
  });
  render();
}

function upcoming() {
  const free = (tiles) => tiles.filter((tile) => !pending.has(tile.row));
  const [suggested, draws] = [free(state.suggested), free(state.draws)];
  if (view === "check") return draws;
  if (!state.left) return [];
  const isDue = turn % state.randomEvery === state.randomEvery - 1;
  return isDue ? [...draws, ...suggested] : [...suggested, ...draws];
}

function mark(tiles, labelOf, how) {
  if (!tiles.length) return;
  const labels = tiles.map((tile) => [tile.row, labelOf(tile)]);
  const before = tiles.map((tile) => tile.label);
  for (const tile of tiles) pending.add(tile.row), (tile.label = labelOf(tile));
  if (isSingle()) turn++, (shown = upcoming().slice(0, 1));
  else if (how !== "grid" && (cursor + 1) % PAGE) cursor = Math.min(cursor + 1, shown.length - 1);
  write("mark", { labels, how, showing: isSingle() ? shown[0]?.row : -1 }, (isSaved) => {
    tiles.forEach((tile, at) => (pending.delete(tile.row), isSaved || (tile.label = before[at])));
    if (!isSaved && isSingle()) shown = tiles.slice(0, 1);
    if (isSaved && how === "grid") return open(view);
  });
}

function label(name) {
  const tile = shown[cursor];
  if (tile?.row !== undefined) mark([tile], () => name, tile.isRandom ? "random" : "chosen");
}

function confirm() {
  if (!isSingle()) mark(confirmable(), (tile) => tile.guess, "grid");
  else if (shown[0]?.guess) label(shown[0].guess);
}

function undo() {
  write("undo", {}, (isSaved) => {
    if (!isSaved) return;
    if (!isSingle()) return open(view, true);
    if (state.again.length) turn--, (shown = state.again);
  });
}

async function open(name, keepsPlace = false) {
  const names = [...state.classes.map((one) => one.name), ...(name === "labelled" ? [""] : [])];
  if (!names.includes(ofClass)) ofClass = names[0];
  const asked = ofClass, row = keepsPlace && shown[cursor]?.row;
  if (name !== view) shown = [];
  view = name;
  const tiles = isSingle() ? [] : await ask(`view/${name}?${new URLSearchParams({ class: asked })}`).catch(() => []);
  if (view !== name || ofClass !== asked) return;
  const byGuess = (a, b) => names.indexOf(a.guess) - names.indexOf(b.guess);
  shown = name === "grid" ? tiles.slice(0, PAGE).sort(byGuess) : tiles;
  cursor = Math.max(shown.findIndex((tile) => tile.row === row), 0);
  render();
}

function move(step) {
  cursor = Math.max(Math.min(cursor + step, shown.length - 1), 0);
  render();
}

function turnView(step) {
  const names = Object.keys(VIEWS);
  open(names.at((names.indexOf(view) + step) % names.length));
}

function turnClass(step) {
  const { options, selectedIndex, hidden } = $("which");
  if (hidden || !options.length) return;
  ofClass = [...options].at((selectedIndex + step) % options.length).value;
  open(view);
}

function zoom() {
  if (shown[cursor]?.row === undefined) return;
  const image = element("img", { src: `image/zoomed/${shown[cursor].row}`, alt: shown[cursor].name });
  image.onload = () => image.scrollIntoView({ block: "center", inline: "center" });
  $("zoom").replaceChildren(image, element("kbd", {}, "The arrows scroll, and z or Esc closes"));
  $("zoom").showModal();
}

async function why() {
  const tile = shown[cursor];
  if (tile?.row === undefined || tile.isRandom) return;
  const card = (src, text) => element("figure", {}, element("img", { src, alt: "" }), element("div", {}, text));
  $("why").replaceChildren(element("p", {}, "Asking the model…"));
  $("why").showModal();
  const { guess, map, nearest, message } = await ask(`why/${tile.row}`).catch((error) => error);
  if (tile.row !== shown[cursor]?.row) return;
  if (message) return $("why").replaceChildren(element("p", {}, message));
  $("why").replaceChildren(
    element("p", {}, `Red marks what speaks for ${guess} in the last full fit. Beside it are the labelled images that weigh most. Esc closes.`),
    element("div", {}, card(map, `${guess}?`), ...nearest.map((x) => card(`image/tile/${x.row}`, x.label))),
  );
}

/** `kind` is add, rename, or label, which also adds a class that is new. */
function name(kind) {
  const form = $("naming").firstElementChild, names = state.classes.map((one) => one.name);
  if (kind === "rename" && !names.length) return;
  for (const list of [form.old, $("names")]) list.replaceChildren(...names.map((x) => new Option(x, x)));
  form.new.value = "";
  $("old").hidden = kind !== "rename";
  $("question").textContent = { add: "A new class", rename: "to", label: "This image's class" }[kind];
  $("hint").textContent = { rename: "The name of another class merges the two.", label: "A new name adds a class." }[kind] ?? "";
  form.onsubmit = () => {
    const given = form.new.value.normalize().trim().replace(/\s+/g, " ");
    if (kind === "rename") write("rename", { old: form.old.value, new: given }, () => isSingle() || open(view));
    else if (!names.includes(given)) write("rename", { new: given }, (isSaved) => isSaved && kind === "label" && label(given));
    else if (kind === "label") label(given);
  };
  $("naming").showModal();
  if (kind === "rename") form.old.focus();
}

function picture(tile) {
  const src = `image/${isSingle() ? "large" : "tile"}/${tile.row}`;
  if (!preloaded.has(src)) preloaded.set(src, element("img", { src, alt: tile.name }));
  if (preloaded.size > 100) preloaded.delete(preloaded.keys().next().value);
  return preloaded.get(src) ?? picture(tile);
}

function figure(tile) {
  const line = (className, text) => text && element("div", { className }, text);
  const isOpen = tile.label === undefined, sure = tile.confidence ? ` ${percent(tile.confidence)}` : "";
  const none = tile.isRandom ? "A random draw, so no guess is shown" : "No guess yet";
  const onclick = () => (isSingle() ? zoom() : move(shown.indexOf(tile) - cursor));
  return element(
    "figure",
    { className: tile === shown[cursor] ? "current" : "", title: tile.name, onclick },
    picture(tile),
    line("label", !isOpen && (tile.label ? `${view === "suspects" ? "you:" : "✓"} ${tile.label}` : "skipped")),
    line("guess", isOpen ? (tile.guess ? `${tile.guess}?${sure}` : none) : view === "suspects" && `model: ${tile.guess}`),
    line("file", tile.name),
  );
}

function renderStage() {
  const [, about, empty, needsFit] = VIEWS[view], tile = shown[cursor], count = confirmable().length;
  const isFirst = isSingle() && !state.classes.length, isList = view === "unreadable";
  const first = cursor - (cursor % PAGE) + 1, hasPages = !isList && shown.length > PAGE;
  const range = hasPages ? ` Images ${first} to ${first + onPage().length - 1} of ${shown.length}.` : "";
  $("about").textContent = isFirst ? "Start by naming this image's class: press / and type. Each class then gets a key." : about + range;
  $("which").hidden = $("turn").hidden = !["predicted", "labelled"].includes(view);
  draw("which", [view, ofClass, state.classes], () => [
    ...state.classes.map(({ name }) => new Option(name, name, false, name === ofClass)),
    view === "labelled" && new Option("(skipped)", "", false, ofClass === ""),
  ]);
  $("stage").className = isSingle() || isList || !tile ? "" : "grid";
  const nothing = needsFit && !state.hasVerdict ? AFTER_FIT : empty;
  draw("stage", [view, cursor, onPage(), nothing], () => {
    if (!tile) return [element("p", {}, nothing)];
    return isList ? [element("ul", {}, ...shown.map((x) => element("li", {}, x.name)))] : onPage().map(figure);
  });
  draw("actions", [view, count, tile?.guess, !tile, tile?.isRandom, hasPages, isFirst, state.hasVerdict], () => [
    count && button(isSingle() ? `Yes, ${tile.guess}` : `Confirm ${count} guesses`, "Enter", confirm, "main"),
    ...(tile && !isList ? [
      button("Type its class", "/", () => name("label"), isFirst ? "main" : ""),
      button("Skip", "s", () => label("")),
      button("Zoom", "z", zoom),
      state.hasVerdict && !tile.isRandom && button("Why", "w", why),
    ] : []),
    button("Undo", "u", undo),
    hasPages && button("Back", "PgUp", () => move(-PAGE)),
    hasPages && button("More", "PgDn", () => move(PAGE)),
    button("View", "v", () => turnView(1)),
  ]);
}

function renderSide() {
  const guess = shown[cursor]?.guess, { error, error_interval: interval, num_examples: scored } = state.error;
  draw("classes", [state.classes, guess], () => state.classes.length ? state.classes.map(({ name, count }, at) => {
    const made = button("", "", () => label(name), name === guess ? "guessed" : "");
    made.replaceChildren(element("kbd", {}, CLASS_KEYS[at] ?? "/"), element("span", { title: name }, name), element("small", {}, number(count)));
    return made;
  }) : [element("small", {}, "None yet.")]);
  draw("error", state.error, () => error === null
    ? ["An estimate of the error comes when random images have labels, and you pause."]
    : [element("b", {}, `${percent(error)} error`), `From ${interval.map(percent).join(" to ")} (95% interval), by ${number(scored)} random labels.`]);
  const promise = `${percent(state.maxError)} error or less`;
  draw("accepted", [state.accepted], () => state.accepted === null ? [] : [
    element("b", {}, `${percent(state.accepted)} need no check`),
    state.accepted ? `That share of the unlabelled images has guesses with ${promise}.` : `To promise ${promise} takes ${state.needed} random labels or more. Spot check adds them.`,
  ]);
  const labelled = state.classes.reduce((sum, one) => sum + one.count, 0);
  $("counts").textContent = `${number(labelled)} labelled (${number(state.random)} at random), ${number(state.skipped)} skipped, ${number(state.left)} left.`
    + (state.absent ? ` ${number(state.absent)} more labels are kept for images that are no longer in the folder.` : "");
  $("encoding").hidden = state.encoded === null;
  $("encoding").lastElementChild.value = state.encoded ?? 1;
  $("saved").textContent = unsaved ? "Saving…" : refusal ? "The last change was not made." : "All saved.";
  $("fitting").textContent = state.isFitting ? "Fitting the model…" : state.hasVerdict && !state.isCurrent ? "The figures update when you pause." : "";
}

function render() {
  if (isSingle()) {
    const fresh = state.suggested.find((tile) => tile.row === shown[0]?.row);
    if (!shown.length) shown = upcoming().slice(0, 1);
    // A guess may appear, but never changes under a finger that is about to confirm it.
    else if (fresh && !shown[0].isRandom && !shown[0].guess) shown = [fresh];
    if (shown[0]?.guess && !state.classes.some((one) => one.name === shown[0].guess)) delete shown[0].guess;
    [...state.suggested.slice(0, PRELOADED), ...state.draws.slice(0, PRELOADED)].forEach(picture);
  }
  draw("views", [view, state.unreadable], () => Object.entries(VIEWS).map(([key, [title]]) => {
    const count = key === "unreadable" && state.unreadable ? ` (${state.unreadable})` : "";
    return Object.assign(button(title + count, "", () => open(key)), { ariaCurrent: key === view });
  }));
  $("problem").textContent = refusal || lost || state.problem;
  $("problem").hidden = !$("problem").textContent;
  renderStage();
  renderSide();
}

const KEYS = {
  Enter: confirm, s: () => label(""), u: undo, z: zoom, w: why, "/": () => name("label"), n: () => name("add"),
  r: () => name("rename"), v: () => turnView(1), V: () => turnView(-1), ArrowLeft: () => move(-1),
  ArrowRight: () => move(1), ArrowUp: () => move(-COLUMNS), ArrowDown: () => move(COLUMNS),
  PageUp: () => move(-PAGE), PageDown: () => move(PAGE), "[": () => turnClass(-1), "]": () => turnClass(1),
};

document.onkeydown = (event) => {
  const dialog = document.querySelector("dialog[open]");
  if (dialog && event.key === { zoom: "z", why: "w" }[dialog.id]) return dialog.close();
  const isTaken = event.target.matches("select") || (event.key === "Enter" && event.target.matches("a, button"));
  if (!state || isTaken || dialog || event.ctrlKey || event.metaKey || event.altKey) return;
  const own = state.classes[CLASS_KEYS.indexOf(event.key)];
  const action = own ? () => label(own.name) : KEYS[event.key];
  if (!action) return;
  event.preventDefault();
  // A key that is held down would label images unseen.
  if (!event.repeat || event.key.startsWith("Arrow")) action();
};
$("edits").append(button("New", "n", KEYS.n), button("Rename, merge", "r", KEYS.r));
$("which").onchange = () => ((ofClass = $("which").value), $("which").blur(), open(view));
$("cancel").onclick = () => $("naming").close();
for (const id of ["zoom", "why"]) $(id).onclick = () => $(id).close();
window.onbeforeunload = (event) => void (unsaved && event.preventDefault());

for (;;) {
  const before = sent, wasIdle = !unsaved;
  try {
    const polled = await ask("state");
    // An answer from before a change would bring its image back.
    if (wasIdle && before === sent) state = polled;
    lost = "";
  } catch (error) {
    lost = error.message;
  }
  if (state && !isSingle() && !shown.length) await open(view);
  if (state) render();
  await new Promise((resolve) => setTimeout(resolve, POLL_MS));
}
