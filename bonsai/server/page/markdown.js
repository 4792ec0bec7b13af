// Shows a reply's Markdown. The parser's tokens become elements and text directly, so nothing is read as HTML.
import "./code-block.js";
import { parseFormula } from "./formulas.js";
import "./math-formula.js";
import { node, patch } from "./patch.js";
import { proseAndFormulas, shield, shieldAll, unshield } from "./shield.js";
import { Marked, Tokenizer } from "./vendor/marked.js";

const LINKABLE = /^(https?:\/\/|mailto:)/i;
const RIGHT_TO_LEFT = /[\p{sc=Arabic}\p{sc=Hebrew}\p{sc=Syriac}\p{sc=Thaana}\p{sc=Nko}\p{sc=Adlam}]/u;

// HTML and definitions such as "[1]: a note" stay text. So do line breaks, which the style sheet shows.
const marked = new Marked({ tokenizer: { html() {}, tag() {}, def() {}, br() {}, table: tableWithEveryCell } });
const shown = new WeakMap(); // by element: the descriptions of its blocks, by their source

// Call it again as the text grows. Blocks that have not changed are left alone.
export function renderMarkdown(element, text) {
  const before = shown.get(element);
  const blocks = new Map();
  const describeOnce = (token) => {
    blocks.set(token.raw, before?.get(token.raw) ?? describe(token));
    return blocks.get(token.raw);
  };
  try {
    patch(element, marked.lexer(shield(text)).flatMap(describeOnce));
  } catch (error) {
    // A model that loops can nest quotes or lists deeper than the stack.
    console.warn(error);
    patch(element, [block("p", [text])]);
  }
  shown.set(element, blocks);
}

// Markdown drops the cells of a row that is longer than the header. Here the last cell takes them.
function tableWithEveryCell(source) {
  const parse = (text) => Tokenizer.prototype.table.call(this, text);
  const table = parse(source);
  if (!table) return undefined;
  const surplus = new RegExp(String.raw`^( *\|?(?:(?:\\.|[^\\|\n])*\|){${table.header.length - 1}})(.*?)(\|? *)$`, "gm");
  const joined = table.raw.replace(surplus, (_, first, rest, end) => first + rest.replace(/(?<!\\)\|/g, shieldAll) + end);
  return joined === table.raw ? table : { ...parse(joined), raw: table.raw };
}

const inside = (token) => token.tokens.flatMap(describe);

function describe(token) {
  switch (token.type) {
    case "space":
      return [];
    case "paragraph":
      return block("p", inside(token));
    case "heading":
      return block(`h${token.depth}`, inside(token));
    case "blockquote":
      return block("blockquote", inside(token));
    case "list":
      return list(token);
    case "table":
      return table(token);
    case "code":
      return node("code-block", { language: unshield(token.lang ?? ""), source: unshield(token.text) });
    case "hr":
      return node("hr", {});
    case "strong":
    case "em":
    case "del":
      return node(token.type, {}, inside(token));
    case "codespan":
      return node("code", {}, [unshield(token.text)]);
    case "link":
    case "image":
      return link(token);
    case "checkbox":
      return token.checked ? "☑ " : "☐ ";
    case "escape":
      return token.text;
    default:
      return token.tokens ? inside(token) : prose(token.raw);
  }
}

function prose(shielded) {
  const parts = proseAndFormulas(shielded);
  return parts.flatMap((part, index) => {
    if (index % 2) return node("math-formula", { source: part });
    // A displayed formula ends its line already.
    const followsDisplay = index > 0 && parseFormula(parts[index - 1]).display;
    return (followsDisplay ? part.replace(/^ *\n/, "") : part) || [];
  });
}

// An image is only a link, so nothing is fetched. What is no web address, as in handlers[0](event), is text.
function link(token) {
  const href = unshield(token.href);
  if (!LINKABLE.test(href)) return prose(token.raw);
  const properties = { href, title: unshield(token.title ?? ""), target: "_blank", rel: "noreferrer" };
  const anchor = node("a", properties, token.text ? inside(token) : [href]);
  return token.raw.startsWith("<") ? ["<", anchor, ">"] : anchor;
}

function list({ ordered, items }) {
  // Items keep the numbers that they were given, unless all have the same one.
  const numbers = items.map((item) => parseInt(item.raw) || 0);
  const countsUp = numbers.every((number) => number === numbers[0]);
  const rows = items.map((item, index) => {
    const value = countsUp ? numbers[0] + index : numbers[index];
    return node("li", { value, className: item.task ? "task" : "" }, itemBlocks(item));
  });
  return block(ordered ? "ol" : "ul", rows);
}

// An item's text is always a paragraph, so that its nodes stay when a later blank line makes the list a loose one.
function itemBlocks({ tokens }) {
  const checkbox = tokens.filter((token) => token.type === "checkbox");
  return tokens.slice(checkbox.length).flatMap((token, index) => {
    if (token.type !== "text") return describe(token);
    return block("p", [...(index ? [] : checkbox), token].flatMap(describe));
  });
}

function table({ header, rows }) {
  // A cell has no other way to break a line than <br>.
  const lines = (part) => (typeof part === "string" ? part.replace(/<br ?\/?>/g, "\n") : part);
  const cell = (token) => node(token.header ? "th" : "td", { align: token.align ?? "" }, inside(token).map(lines));
  const row = (cells) => node("tr", {}, cells.map(cell));
  return block("table", [node("thead", {}, [row(header)]), node("tbody", {}, rows.map(row))]);
}

// Most words decide the direction. dir="auto" goes by the first, which in Arabic about Python is often "Python".
function block(tag, children) {
  const text = children.map(proseOf).join(" ");
  const words = RIGHT_TO_LEFT.test(text) ? text.match(/[\p{L}\p{M}]+/gu) ?? [] : [];
  const rightToLeft = words.filter((word) => RIGHT_TO_LEFT.test(word)).length;
  return node(tag, { dir: rightToLeft && 2 * rightToLeft >= words.length ? "rtl" : "ltr" }, children);
}

function proseOf(description) {
  if (typeof description === "string") return description;
  return description.tag === "code" ? "" : (description.children ?? []).map(proseOf).join(" ");
}
