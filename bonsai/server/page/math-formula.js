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
    const drawn = element("span");
    try {
      // A model's % is a percentage. To LaTeX it begins a comment, which would hide the rest of the line.
      katex.render(tex.replace(/(?<!\\)%/g, "\\%"), drawn, { ...OPTIONS, displayMode: display });
    } catch (error) {
      this.title = error.message;
      return;
    }
    // The content security policy ignores the style attribute that KaTeX gives to arrows such as \vec's.
    for (const arrow of drawn.querySelectorAll("svg[style]")) arrow.style.cssText = arrow.getAttribute("style");
    this.title = this.#source;
    this.replaceChildren(drawn);
  }
}

customElements.define("math-formula", MathFormula);
