// Building the page. Names of files and classes only ever become text nodes.

export const $ = (id) => document.getElementById(id);
export const number = (x) => x.toLocaleString("en");
export const percent = (x) => `${(100 * x).toFixed(x > 0 && x < 0.1 ? 1 : 0)}%`;
export const counted = (count, noun, plural = `${noun}s`) => `${number(count)} ${count === 1 ? noun : plural}`;

export function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children.filter(Boolean));
  return made;
}

export function button(text, key, onclick, properties = {}) {
  return element("button", { onclick, ...properties }, text, key && " ", key && element("kbd", {}, key));
}

const drawn = new Map();

/** Fill an element only if `inputs` have changed, so that a reply takes away neither focus nor a click. */
export function draw(id, inputs, children) {
  const key = JSON.stringify(inputs);
  if (drawn.get(id) !== key) $(id).replaceChildren(...children().filter(Boolean));
  drawn.set(id, key);
}
