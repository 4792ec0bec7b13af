// Numbers as people type them. An <input type="number"> drops a decimal comma, and so turns 0,7 into 7.

const NUMBER = /^[-+]?(\d+[.,]?\d*|[.,]\d+)(e[-+]?\d+)?$/i;
const MAY_BE_THOUSANDS = /^[-+]?[1-9]\d{0,2},\d{3}$/;
const GROUPED_BY_POINT = /^[-+]?[1-9]\d{0,2}\.\d{3}$/;

// The number in `text`, or undefined if that is blank. Anything else throws a RangeError for the user to read.
export function parseNumber(text, { name, min = -Infinity, max = Infinity, whole = false }) {
  // NFKC turns the full-width digits of an East Asian keyboard into plain ones.
  const typed = text.normalize("NFKC").replace("\u2212", "-").trim();
  if (!typed) return undefined;
  if (!NUMBER.test(typed)) throw new RangeError(`${name} must be a number, such as ${whole ? "40" : "0.7"}.`);
  const number = Number(typed.replace(",", "."));
  const thousands = Number(typed.replace(/[.,]/, ""));
  // 1,000 is a thousand to some people, and one to others. So is 1.000, where a thousand is in range.
  if (MAY_BE_THOUSANDS.test(typed) || (GROUPED_BY_POINT.test(typed) && thousands <= max)) {
    throw new RangeError(`${name}: ${typed} may mean ${thousands} or ${number}. Write it with no thousands separator.`);
  }
  if (whole && !Number.isInteger(number)) throw new RangeError(`${name} must be a whole number.`);
  if (number < min) throw new RangeError(`${name} must be at least ${min}.`);
  if (number > max) throw new RangeError(`${name} must be at most ${max}.`);
  if (Math.abs(number) > Number.MAX_SAFE_INTEGER) throw new RangeError(`${name} is too large.`);
  return number;
}
