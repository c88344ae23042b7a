// Draws the progress, when to stop, the recent decisions, and what went wrong.

import { $, button, counted, draw, element, number, percent } from "./dom.js";
import { mend, open, recent } from "./screens.js";
import { dot } from "./stage.js";
import { changed, classes, labelOf, nameOf, state } from "./state.js";

function dismiss() {
  state.refusals = [];
  changed();
}

export function drawProblems() {
  const { isCutOff, queue, refusals, server } = state;
  const unsaved = queue.length ? ` ${counted(queue.length, "change")} may not be saved.` : "";
  const cutOff = `The server does not answer.${unsaved} If launch.label has stopped, run it again and open its new address.`;
  const problem = isCutOff ? cutOff : server?.problem;
  draw("problems", [problem, refusals], () => [
    problem && element("p", {}, problem),
    refusals.length && element("ul", {}, ...refusals.map(({ id, text }) => element("li", { id }, text)).reverse()),
    refusals.length && button("Dismiss", "", dismiss),
  ]);
  let saved = refusals.length ? `${counted(refusals.length, "change")} not saved.` : "All saved.";
  if (queue.length) saved = "Saving…";
  $("saved").textContent = isCutOff ? "No connection." : saved;
  $("saved").classList.toggle("bad", isCutOff || refusals.length > 0);
}

function drawProgress() {
  const { total, left, random, skipped, foreign, absent, encoded } = state.server;
  const labelled = total - left - skipped - foreign;
  draw("progress", [total, labelled, left], () => [labelled, skipped + foreign].map((count) => {
    const part = element("i", {});
    part.style.width = `${(100 * count) / total}%`;
    return part;
  }));
  const parts = [
    `${number(labelled)} of ${number(total)} labelled (${number(random)} at random)`,
    foreign && `${number(foreign)} of no class`,
    skipped && `${number(skipped)} skipped`,
    `${number(left)}\u00a0left`,
  ];
  const gone = absent ? ` ${counted(absent, "more label")} kept for images that are no longer in the folder.` : "";
  $("counts").textContent = `${parts.filter(Boolean).join(", ")}.${gone}`;
  $("encoding").hidden = encoded === null;
  $("encoding").lastElementChild.value = encoded ?? 1;
}

function estimates({ wrong, error, guesses, scored, random }, isEarlier) {
  const count = (x) => number(Math.round(x));
  const when = isEarlier ? "At the last sitting's last fit, the download had" : "If you stop now, the download has";
  const headline = `About ${counted(Math.round(wrong.value), "wrong label")}`;
  return [
    guesses > 0 && element("p", { id: "wrong" }, when, element("b", {}, headline),
      `${count(wrong.low)} to ${count(wrong.high)} of the model's ${counted(guesses, "guess", "guesses")}.`),
    element("p", { id: "error" }, "On new images, expect", element("b", {}, `About ${percent(error.value)} wrong`),
      `${percent(error.low)} to ${percent(error.high)}.`),
    element("small", {}, `95% intervals, from ${number(scored)} of your labels (${number(random)} random), which are taken to be right.`),
  ];
}

/** What to do next, as a sentence, and any button's text and view. */
function advice({ step, count, remaining, needed, name }) {
  if (step === "finished") return ["Every image has your own decision."];
  if (step === "stop") return ["You can stop: even the interval's upper end is within your aim."];
  if (step === "classes") return ["Label images of two classes, and the model begins to guess."];
  if (step === "class") return [`Label an image of “${name}”, or merge it into another class with r, and an estimate follows.`];
  if (step === "wait") return ["Go on labelling. An estimate follows when the model has been fitted."];
  if (step === "draw") return [`An estimate takes ${counted(count, "more random label")}.`, "Spot check", "check"];
  const trade = `Check these ${number(count)} more, and about ${counted(Math.round(remaining), "wrong label remains", "wrong labels remain")}.`;
  const rest = needed > count ? ` To be sure of your aim takes ${number(needed)} checks, or fewer as the model learns.` : " That makes sure of your aim.";
  return [trade + rest, `Check these ${number(count)}`, "review"];
}

function drawStopping() {
  const { outlook, earlier, advice: next, target, isFitting, hasFit, isCurrent } = state.server;
  const shown = outlook ?? earlier;
  draw("estimates", [shown], () => (shown ? estimates(shown, !outlook) : []));
  draw("advice", next, () => {
    const [text, title, name] = advice(next);
    return [element("p", { className: next.step }, text), title && button(title, "", () => open(name))];
  });
  const isSettled = document.activeElement !== $("target") && !state.queue.length;
  if (isSettled) $("target").value = target;
  const behind = hasFit && !isCurrent ? "The model learns your latest labels when you pause." : "";
  $("fitting").textContent = state.isCutOff ? "These figures are the last that the server gave." : isFitting ? "Fitting the model…" : behind;
}

function drawRecent() {
  const labelOfAll = ({ tiles }) => (tiles.length > 1 ? null : labelOf(tiles[0]));
  const textOf = (entry) => {
    if (entry.isRefused) return "not saved";
    return entry.tiles.length > 1 ? `${entry.tiles.length} guesses` : (nameOf(labelOfAll(entry)) ?? "no label");
  };
  const mended = state.screen.parent && state.screen.mended;
  $("recently").hidden = !recent().length;
  draw("recent", [recent().map((entry) => [entry.id, textOf(entry)]), mended?.id, classes()], () => recent().map((entry) => element(
    "button",
    { onclick: () => mend(entry), title: textOf(entry), ariaCurrent: entry === mended },
    element("img", { src: `image/tile/${entry.tiles[0].row}`, alt: entry.tiles[0].name }),
    element("div", {}, !entry.isRefused && dot(labelOfAll(entry)), element("span", {}, textOf(entry))),
  )));
  $("said").textContent = state.said;
}

export function drawSide() {
  drawProgress();
  drawStopping();
  drawRecent();
}
