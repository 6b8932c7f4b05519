// Makes and updates elements. Text only ever becomes a text node, so it cannot turn into markup.

export const byId = (id) => document.getElementById(id);

const SVG_TAGS = new Set(["svg", "path"]);

/** An element. Attributes and children that are null, undefined or false are left out. */
export function h(tag, attributes = {}, ...children) {
  const element = SVG_TAGS.has(tag)
    ? document.createElementNS("http://www.w3.org/2000/svg", tag)
    : document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) {
    if (isPresent(value)) element.setAttribute(name, value);
  }
  for (const child of present(children)) element.append(child);
  return element;
}

/**
 * Makes `parent` hold the like of `children`, and touches only what differs. So a refresh keeps
 * the focus, the selection and the scroll. Listeners are not carried over: put them on `parent`.
 */
export function patch(parent, ...children) {
  const wanted = present(children);
  const old = [...parent.childNodes];
  wanted.forEach((child, index) => {
    const node = child instanceof Node ? child : new Text(child);
    if (index < old.length) patchNode(old[index], node);
    else parent.append(node);
  });
  for (const node of old.slice(wanted.length)) node.remove();
}

/** Shows `text` in `element`, or hides the element if there is none. */
export function say(element, text) {
  element.hidden = !text;
  patch(element, text);
}

/** Listens for clicks. A double click counts once, also if its first half changed the button. */
export function onPress(element, listener, signal) {
  element.addEventListener("click", (event) => event.detail <= 1 && listener(event), { signal });
}

function patchNode(old, node) {
  if (old.isEqualNode(node)) return;
  if (old.nodeName !== node.nodeName || node instanceof Text) return old.replaceWith(node);
  for (const name of old.getAttributeNames()) {
    if (!node.hasAttribute(name)) old.removeAttribute(name);
  }
  for (const { name, value } of node.attributes) {
    if (old.getAttribute(name) !== value) old.setAttribute(name, value);
  }
  patch(old, [...node.childNodes]);
}

const isPresent = (value) => value !== null && value !== undefined && value !== false;
const present = (children) => children.flat(Infinity).filter(isPresent);
