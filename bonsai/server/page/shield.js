// Keeps Markdown from eating characters that were not meant as markup: maths, 2*3*4, 5~10, C:\dir\*.txt.
// Before parsing, each such character is swapped for one that Markdown ignores. `unshield` swaps it back.
// Code is unshielded like any other text, so the rules here need not know where code begins and ends.
import { replaceFormulas } from "./formulas.js";

// Unicode keeps noncharacters for a program's own use: a run of 32, as many as ASCII has punctuation, and a few more.
const PUNCTUATION = "!\"#$%&'()*+,-./:;<=>?@[\\]^_`{|}~";
const FIRST_SHIELD = 0xfdd0;
const FORMULA_START = "\ufffe";
const FORMULA_END = "\uffff";
const NOTHING = FORMULA_END; // with no start before it, it is only dropped
const NONCHARACTERS = /[\ufdd0-\ufdef\ufffe\uffff]/g;
const FORMULA = /(\ufffe[^\ufffe\uffff]*\uffff)/;

// Other scripts do put bold text inside a word: Chinese has no spaces, and Arabic and Hebrew join their prefixes.
const OPERAND = String.raw`[\p{sc=Latin}\p{sc=Greek}\p{sc=Cyrillic}\p{N}]`;
const rule = (...parts) => new RegExp(String.raw(...parts), "gmu");

// The punctuation in what these match is shown as it was written.
const LITERALS = [
  // A backslash escapes only what could be markup: \* \_ \~ \$ \# \| \`
  rule`\\\\+|\\(?![*_~$#|\x60])`,
  // One tilde is a range, "about" or a home folder. Two strike text out, except in 1~~2.
  rule`(?<![~\\])~(?!~)|(?<=${OPERAND})~~(?=${OPERAND})`,
  // 2*3, a*-b, (a+b)*(c+d), f'*g, and in any script, as in 长*宽*高
  rule`(?<=[\p{L}\p{N})\]}'%])\*(?=[\p{L}\p{N}(\[{√]|[-+.$][\p{L}\p{N}(])`,
  // A line of a crontab is no list inside a list.
  rule`(?<=^ *)(?:\* ){2,}(?=[^\s*])`,
  // 2**3, (a+b)**-1 and x**y, but not the end of **S**ingle
  rule`(?<=${OPERAND}|[)\]])(?<!(?:^|[^\p{L}\p{N})\]])\*\*\p{L}{1,20})\*\*(?=-?(?:${OPERAND}|\())`,
  // COUNT(*), "*", the pattern .* and Python's *args
  rule`(?<=[(\[{,'"=])\*(?=[)\]},'"])|(?<=(?:^|[\s("'^])\.)\*(?!\*)|\*{1,2}(?=(?:kw)?args\b(?!\*))`,
  // x^*, ^_^, SQL's a.* and C's char*
  rule`(?<=\^)(?:_|\*(?!\*))|(?<=\w\.)\*(?=,| FROM| from)|(?<=(?:^|[\s(])(?:char|int|void|float|double))\*(?!\*)`,
  // The bar in P(A|B) does not end a table's cell.
  rule`(?<=\([^\s()|]{1,30})\|(?=[^\s()|]{1,30}\))`,
  // *.py, */, src/*, src/**/a and **/*.py
  rule`(?<=^|[\s("',/])\*(?=\.\w|\/)|(?<=\/)\*(?![*\p{L}])|(?<=\/)\*\*(?=\/)|\*\*\/\*`,
  // __init__, _a_b_, and a blank to fill in that is no horizontal rule
  rule`\b(?:__\w+__|_[^\W_]+_\w+)\b|(?<=[^\s_] ?)_{3,}|_{3,}(?= ?[^\s_])`,
  // At the start of a line, >5, >= 5 and Python's prompt are no quotes.
  rule`(?<=^ {0,8}(?:[-*+] )?)(?:>(?=[=\d])|>>>)`,
];
// Markdown wants a space beside bold text that begins or ends with punctuation, but **注意：**这里 has none.
const UNSPACED = String.raw`[\p{sc=Han}\p{sc=Hiragana}\p{sc=Katakana}\p{sc=Hangul}]`;
const MARK = String.raw`(?![*_\\])[\p{P}\x60]`;
const BETWEEN_BOLD_AND_MARK = rule`(?<=${MARK})(?=\*\*${UNSPACED})|(?<=${UNSPACED}\*\*)(?=${MARK})`;
const WORD_WITH_BACKSLASH = /(?<!\S)[^\s\\]*\\\S*/g;
const PATH_OR_PATTERN = /\\[\p{L}\p{N}.\\]|:\\|¯/u;
const CODE_SPAN = /(?<!`)(`+)[^`\n]+\1/g;

const shieldCharacter = (character) => String.fromCharCode(FIRST_SHIELD + PUNCTUATION.indexOf(character));
export const shieldAll = (text) => text.replace(/[!-/:-@[-`{-~]/g, shieldCharacter);

export function shield(text) {
  const clean = text.replace(NONCHARACTERS, "\ufffd");
  let shielded = replaceFormulas(clean, (formula, index) => shieldFormula(formula, isInQuote(clean, index)));
  shielded = shielded.replace(WORD_WITH_BACKSLASH, shieldPath);
  // A bar in `a | b` does not end a table's cell.
  shielded = shielded.replace(CODE_SPAN, (span) => span.replace(/(?<!\\)\|/g, shieldCharacter));
  for (const literal of LITERALS) shielded = shielded.replace(literal, shieldAll);
  return shielded.replace(BETWEEN_BOLD_AND_MARK, NOTHING);
}

const isInQuote = (text, index) => /^ *>/.test(text.slice(text.lastIndexOf("\n", index) + 1, index));

// In a quote, the > that begins each of a formula's lines is still markup.
function shieldFormula(formula, inQuote) {
  const shielded = formula.replace(/(\n[ >]*)|[^\n]+/g, (part, margin) => (margin && inQuote ? margin : shieldAll(part)));
  return FORMULA_START + shielded + FORMULA_END;
}

// In C:\dir\_old or \d*, no backslash is an escape, and only a pair of asterisks can be markup.
const shieldPath = (word) => (PATH_OR_PATTERN.test(word) ? word.replace(/\\(?!\|)|_|(?<!\*)\*(?!\*)/g, shieldAll) : word);

export const unshield = (text) => text.replace(NONCHARACTERS, (shielded) => PUNCTUATION[shielded.charCodeAt(0) - FIRST_SHIELD] ?? "");

// Shielded text as it was written, in parts: prose at the even indexes, and formulas at the odd ones.
export const proseAndFormulas = (text) => text.split(FORMULA).map(unshield);
