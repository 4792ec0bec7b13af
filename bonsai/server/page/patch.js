// Brings an element's children in line with a description, keeping every node that can stay.
// So while a reply streams, a selection, a scroll position and a half-made click survive.
// A description is a string, which becomes text and never markup, or what `node` returns.

// With no `children`, the element fills itself. All nodes of one tag must set the same properties.
export const node = (tag, properties, children) => ({ tag, properties, children });

const described = new WeakMap(); // by element: the description that it shows

export function patch(parent, descriptions) {
  let child = parent.firstChild;
  for (const description of descriptions) {
    const isText = typeof description === "string";
    const fits = isText ? child instanceof Text : child?.localName === description.tag;
    const kept = fits ? child : isText ? new Text() : document.createElement(description.tag);
    if (isText) patchText(kept, description);
    else patchElement(kept, description);
    if (!child) parent.append(kept);
    else if (!fits) child.replaceWith(kept);
    child = kept.nextSibling;
  }
  while (parent.childNodes.length > descriptions.length) parent.lastChild.remove();
}

function patchText(text, data) {
  if (data === text.data) return;
  if (data.startsWith(text.data)) text.appendData(data.slice(text.length));
  else text.data = data;
}

function patchElement(element, description) {
  const before = described.get(element);
  if (description === before) return;
  described.set(element, description);
  for (const [name, value] of Object.entries(description.properties)) {
    if (value !== before?.properties[name]) element[name] = value;
  }
  if (description.children) patch(element, description.children);
}
