// Builds and updates elements. Strings only ever become text nodes, never markup.

function fill(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes ?? {})) {
    if (value != null && value !== false) set(element, name, value);
  }
  element.append(...nodes(children));
  return element;
}

function set(element, name, value) {
  if (name === "style") element.style.cssText = value; // The policy forbids the attribute.
  else element.setAttribute(name, value);
}

const nodes = (children) =>
  children
    .flat(Infinity)
    .filter((child) => child != null && child !== false)
    .map((child) => (child instanceof Node ? child : new Text(child)));

/** h("div.card", { title }, ...children) */
export function h(selector, attributes, ...children) {
  const [tag, ...classes] = selector.split(".");
  const element = fill(document.createElement(tag), attributes, children);
  if (classes.length) element.classList.add(...classes);
  return element;
}

export const svg = (tag, attributes, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

/** Changes only what differs, so that focus and scroll positions outlast a poll. */
export function patch(parent, ...children) {
  const wanted = nodes(children);
  while (parent.childNodes.length > wanted.length) parent.lastChild.remove();
  const present = [...parent.childNodes];
  wanted.forEach((next, index) => {
    const old = present[index];
    if (!old) parent.append(next);
    else if (old.nodeName !== next.nodeName) old.replaceWith(next);
    else if (old instanceof Text) {
      if (old.data !== next.data) old.data = next.data;
    } else {
      for (const name of old.getAttributeNames()) {
        if (!next.hasAttribute(name)) old.removeAttribute(name);
      }
      for (const { name, value } of next.attributes) {
        if (old.getAttribute(name) !== value) set(old, name, value);
      }
      patch(old, [...next.childNodes]);
    }
  });
}
