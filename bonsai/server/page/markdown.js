import { copyButton, element } from "./dom.js";
import { Marked } from "./vendor/marked.js";

const escaped = (text) => element("p", {}, text).innerHTML;

// HTML in a reply is shown as it was written, and an image is only a link, so nothing is fetched.
const marked = new Marked({
  breaks: true,
  tokenizer: { html() {}, tag() {} },
  renderer: {
    image: ({ href, text }) => element("a", { href }, text || href).outerHTML,
    checkbox: ({ checked }) => escaped(checked ? "☑ " : "☐ "),
  },
});
const ALLOWED = {
  ALLOWED_TAGS: "a blockquote br code del em h1 h2 h3 h4 h5 h6 hr li ol p pre strong table tbody td th thead tr ul".split(" "),
  ALLOWED_ATTR: ["align", "class", "href", "start", "title"],
  ALLOWED_URI_REGEXP: /^(https?:|mailto:|[^:]*$)/i,
  RETURN_DOM_FRAGMENT: true,
};
const shown = new WeakMap();

// Blocks that have not changed stay as they are, and so does a selection in them.
export function showMarkdown(target, text) {
  const blocks = [...DOMPurify.sanitize(marked.parse(text), ALLOWED).children];
  const sources = blocks.map((block) => block.outerHTML);
  const before = shown.get(target) ?? [];
  let same = 0;
  while (same < sources.length && sources[same] === before[same]) same++;
  while (target.children.length > same) target.lastElementChild.remove();
  target.append(...blocks.slice(same).map(decorated));
  shown.set(target, sources);
}

function decorated(block) {
  const holder = element("div", {}, block);
  for (const link of holder.querySelectorAll("a")) Object.assign(link, { target: "_blank", rel: "noreferrer" });
  for (const pre of holder.querySelectorAll("pre")) {
    const language = pre.firstElementChild?.className.replace("language-", "");
    const copy = copyButton(() => pre.textContent.replace(/\n$/, ""));
    const frame = element("figure", {}, element("figcaption", {}, element("span", {}, language), copy));
    pre.replaceWith(frame);
    frame.append(pre);
  }
  return holder.firstElementChild;
}
