// <code-block>: code with its language, a copy button and syntax colours. Set `language` and `source`.
import { copyButton, element } from "./dom.js";
import { whenInView } from "./in-view.js";
import { node, patch } from "./patch.js";

// A block that grows is coloured anew each time, so a very long one keeps the rest of its text plain.
const COLOURED_CHARACTERS = 30_000;

class CodeBlock extends HTMLElement {
  #label = element("span");
  #code = element("code");
  #source = "";
  #coloured = { source: "", nodes: [] };

  connectedCallback() {
    if (this.firstChild) return;
    const caption = element("figcaption", {}, this.#label, copyButton(() => this.#source));
    this.append(element("figure", { dir: "ltr" }, caption, element("pre", {}, this.#code)));
  }

  set language(language) {
    this.#label.textContent = language;
    this.#coloured = { source: "", nodes: [] };
    this.source = this.#source;
  }

  set source(source) {
    this.#source = source;
    if (!source.startsWith(this.#coloured.source)) this.#coloured = { source: "", nodes: [] };
    this.#draw();
    if (this.#label.textContent) whenInView(this, () => this.#colour());
  }

  // New text shows at once, and gets its colours a moment later.
  #draw() {
    patch(this.#code, [...this.#coloured.nodes, this.#source.slice(this.#coloured.source.length)]);
  }

  async #colour() {
    const { default: highlighter } = await import("./vendor/highlight.js");
    const language = this.#label.textContent.match(/^[\w+#-]*/)[0];
    const source = this.#source.slice(0, COLOURED_CHARACTERS);
    if (source === this.#coloured.source || !highlighter.getLanguage(language)) return;
    // The highlighter answers in HTML. A template runs and loads nothing, and only text and classes leave it.
    const parsed = element("template", { innerHTML: highlighter.highlight(source, { language }).value });
    this.#coloured = { source, nodes: spans(parsed.content) };
    this.#draw();
  }
}

const spans = (parent) =>
  [...parent.childNodes].map((child) => child.data ?? node("span", { className: child.className }, spans(child)));

customElements.define("code-block", CodeBlock);
