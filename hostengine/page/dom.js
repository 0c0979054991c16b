// Builds elements. A child that is a string becomes text, and is never parsed.

export function html(tag, attributes, ...children) {
  return fill(document.createElement(tag), attributes, children);
}

export function svg(tag, attributes, ...children) {
  return fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
}

export function note(...children) {
  return html("p", { class: "note" }, ...children);
}

/** Replaces an element's content if it differs, and keeps the keyboard's place and what is unfolded. */
export function show(id, ...children) {
  const shown = document.getElementById(id);
  const fresh = fill(shown.cloneNode(), {}, children);
  for (const details of fresh.querySelectorAll("details")) {
    details.open = document.getElementById(details.id)?.open ?? false;
  }
  if (fresh.isEqualNode(shown)) return;
  const focused = shown.contains(document.activeElement) && document.activeElement.id;
  shown.replaceChildren(...fresh.childNodes);
  if (focused) document.getElementById(focused)?.focus({ preventScroll: true });
}

/** The engine's advice has its commands in backticks. */
export function advice(action) {
  const parts = action.split("`").map((part, index) => (index % 2 ? html("code", {}, part) : part));
  return html("p", {}, html("strong", {}, "What to do: "), parts);
}

export function folded(id, summary, ...children) {
  return html("details", { id }, html("summary", { id: `${id}-summary` }, summary), ...children);
}

/** Children may be nested in lists, and empty ones are left out. */
function fill(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.append(...children.flat(Infinity).filter(Boolean));
  return element;
}
