// Makes and updates elements. A string only ever becomes a text node, never markup.

export const $ = (selector) => document.querySelector(selector);

const isShown = (child) => Boolean(child) || child === 0;

function fill(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") element.addEventListener(name, value);
    else element.setAttribute(name, value);
  }
  element.append(...children.flat().filter(isShown));
  return element;
}

/** An attribute whose value is a function is a listener. Children such as `null` and `false` are left out. */
export const html = (tag, attributes = {}, ...children) => fill(document.createElement(tag), attributes, children);

export const svg = (tag, attributes, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

/**
 * Gives `parent` these children, but keeps each node whose tag and attributes are unchanged, so that a refresh
 * disturbs no click, selection or screen reader. Where a button is replaced, the focus follows its `data-subject`.
 */
export function show(parent, ...children) {
  const focused = document.activeElement;
  patch(parent, html("div", {}, ...children));
  if (!focused.isConnected) {
    [...parent.querySelectorAll("button")].find((it) => it.dataset.subject === focused.dataset.subject)?.focus();
  }
}

function isAlike(old, node) {
  // The reader opens and closes it, and the page does not.
  if (old instanceof HTMLDetailsElement && node instanceof HTMLDetailsElement) node.open = old.open;
  return old.cloneNode().isEqualNode(node.cloneNode());
}

function patch(parent, model) {
  const wanted = [...model.childNodes];
  wanted.forEach((node, index) => {
    const old = parent.childNodes[index];
    if (!old) parent.append(node);
    else if (isAlike(old, node)) patch(old, node);
    else old.replaceWith(node);
  });
  while (parent.childNodes.length > wanted.length) parent.lastChild.remove();
}
