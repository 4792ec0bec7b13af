// Finds LaTeX in a reply: $a$, $$a$$, \(a\), \[a\], and environments such as \begin{align}.

// A formula crosses no blank line and no edge of code. Its bounded length keeps the search linear.
const BODY = String.raw`(?:(?!\n[ >]*\n|~~~)[^\x60]){1,4000}?`;
const CANDIDATE = new RegExp(
  [
    String.raw`(?<!\\)\\\(${BODY}\\\)`,
    String.raw`(?<![\\\w])\\\[${BODY}\\\]`,
    String.raw`\\begin\{(?<environment>[a-zA-Z]+\*?)\}${BODY}\\end\{\k<environment>\}`,
    String.raw`(?<![\\$])\$\$(?!\$)${BODY}(?<!\$)\$\$(?!\$)`,
    // Not US$5, 5 $, $5-$10, $HOME/$USER or $(a)$(b); but $n$th.
    String.raw`(?<![\\$}a-zA-Z\d])(?!(?<=\d )\$ )\$(?:\\[^\n\x60]|[^\\$\n\x60]){1,1000}\$(?=th\b|[^$({a-zA-Z\d]|$)`,
    // Inside a word, only what is plainly LaTeX: m$^2$, H$_2$O, 3$\times$4.
    String.raw`(?<![\\$])\$(?:\\[a-zA-Z]{2}|\^|_[\d{])[^\s$\x60]{0,40}\$(?!\$)`,
  ].join("|"),
  "g",
);

// `replace` gets each formula, with its delimiters, and its index in the text.
export function replaceFormulas(text, replace) {
  let replaced = "";
  let done = 0;
  for (let match; (match = CANDIDATE.exec(text)); ) {
    if (isFormula(match[0])) {
      replaced += text.slice(done, match.index) + replace(match[0], match.index);
      done = CANDIDATE.lastIndex;
    } else {
      CANDIDATE.lastIndex = match.index + 1; // its last dollar may open a real one
    }
  }
  return replaced + text.slice(done);
}

export function parseFormula(formula) {
  if (formula.startsWith("\\begin")) return { tex: formula, display: true };
  const delimiter = formula.match(/^(\$\$?|\\.)/)[0];
  return { tex: formula.slice(delimiter.length, -delimiter.length), display: ["$$", "\\["].includes(delimiter) };
}

// Dollars are also money and shell variables. In doubt they are text, which loses nothing.
function isFormula(candidate) {
  if (!candidate.startsWith("$")) return true;
  const { tex, display } = parseFormula(candidate);
  const evenlySpaced = /^\s/.test(tex) === /\s$/.test(tex);
  if (!display && !evenlySpaced) return false; // $5 and $
  if (!/[\p{L}\p{N}<>=+\\]/u.test(tex)) return false; // | $ | $ |
  if (/^[)\],.;:/"]|[(["/]$/.test(tex.trim()) && !/\\(left|right)/.test(tex)) return false; // price ($) and tax ($)
  if (/(?<!\\)\\[([]/.test(tex)) return false; // another formula lies between the dollars
  return !isProse(tex.replace(/\{[^{}]*\}/g, "{}").replace(/\\[a-zA-Z]+/g, "\\"));
}

// `bare` is a formula without the names of its commands and their arguments.
function isProse(bare) {
  const hasWords = /\s(and|or|to|vs)\s|\p{L}{3},? \p{L}{3}/u.test(bare);
  const hasOtherScript = /[^\P{L}\p{sc=Latin}\p{sc=Greek}\p{sc=Common}]/u.test(bare);
  const isPrice = /^\d.* \p{L}{3}/u.test(bare) && !/[=^\\]/.test(bare);
  return hasWords || hasOtherScript || isPrice;
}
