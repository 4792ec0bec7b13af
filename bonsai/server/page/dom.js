export const byId = (id) => document.getElementById(id);

// Strings among the children become text, never markup.
export function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children.filter(Boolean));
  return made;
}

// Text that is set again unchanged would lose its selection, and be read out again by a screen reader.
export function setText(node, text) {
  if (node.textContent !== text) node.textContent = text;
}

export const button = (label, onclick) => element("button", { type: "button", onclick }, label);

export function copyButton(text) {
  const made = button("Copy", async () => {
    await copy(text());
    made.focus();
    made.textContent = "Copied";
    setTimeout(() => (made.textContent = "Copy"), 1500);
  });
  return made;
}

async function copy(text) {
  if (navigator.clipboard) return navigator.clipboard.writeText(text);
  // A page on plain HTTP from another machine gets no clipboard object.
  const field = document.body.appendChild(element("textarea", { value: text, className: "unseen" }));
  field.select();
  document.execCommand("copy");
  field.remove();
}

// Parts are [class, amount], from the left.
export function bar(total, ...parts) {
  const fills = parts.map(([className, amount]) => {
    const fill = element("i", { className });
    fill.style.width = `${(100 * amount) / (total || 1)}%`;
    return fill;
  });
  return element("span", { className: "bar" }, ...fills);
}

export const readingBar = ({ cached, read, total }) => bar(total, ["cached", cached], ["read", read - cached]);

export const count = (number) => Math.round(number).toLocaleString();
export const plural = (number, word) => `${count(number)} ${word}${Math.round(number) === 1 ? "" : "s"}`;
export const duration = (ms) => (ms < 1000 ? `${Math.round(ms)} ms` : `${(ms / 1000).toFixed(1)} s`);
export const randomId = () => crypto.getRandomValues(new Uint32Array(2)).join("-");

export function notify(text) {
  byId("notice").textContent = text;
  byId("notice").hidden = !text;
}
