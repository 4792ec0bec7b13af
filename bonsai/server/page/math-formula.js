// <math-formula>: LaTeX, drawn by KaTeX. Set `source`, with its delimiters. What KaTeX cannot draw stays as written.
import { element } from "./dom.js";
import { parseFormula } from "./formulas.js";
import { whenInView } from "./in-view.js";

// Without `trust`, KaTeX makes no links, images or attributes of the formula's choosing.
const OPTIONS = { trust: false, strict: "ignore", maxSize: 20 };
let loading;

function loadKatex() {
  const sheet = element("link", { rel: "stylesheet", href: new URL("vendor/katex/katex.min.css", import.meta.url) });
  const styled = new Promise((onload, onerror) => document.head.append(Object.assign(sheet, { onload, onerror })));
  return Promise.all([import("./vendor/katex/katex.min.js"), styled]);
}

// KaTeX would set a few styles, such as that of \vec's arrow, as attributes. The content security policy refuses those.
function toNode(tree) {
  const parts = [tree];
  for (const { attributes, children = [] } of parts) {
    parts.push(...children);
    if (!attributes?.style) continue;
    attributes["data-style"] = attributes.style;
    delete attributes.style;
  }
  const drawn = tree.toNode();
  for (const part of drawn.querySelectorAll("[data-style]")) part.style.cssText = part.dataset.style;
  return drawn;
}

class MathFormula extends HTMLElement {
  #source;

  set source(source) {
    this.#source = source;
    this.textContent = source;
    this.className = parseFormula(source).display ? "display" : "";
    whenInView(this, () => this.#draw());
  }

  async #draw() {
    await (loading ??= loadKatex());
    const { tex, display } = parseFormula(this.#source);
    let tree;
    try {
      // A model's % is a percentage. To LaTeX it begins a comment, which would hide the rest of the line.
      tree = katex.__renderToDomTree(tex.replace(/(?<!\\)%/g, "\\%"), { ...OPTIONS, displayMode: display });
    } catch (error) {
      this.title = error.message;
      return;
    }
    this.title = this.#source;
    this.replaceChildren(toNode(tree));
  }
}

customElements.define("math-formula", MathFormula);
