// Figures as people read them.

const WHOLE = new Intl.NumberFormat("en");
const SHORT = new Intl.NumberFormat("en", { maximumSignificantDigits: 3 });

/** @param {number} number @returns {string} */
export function whole(number) {
  return WHOLE.format(Math.round(number));
}

/** @param {number} number @param {string} noun @returns {string} */
export function count(number, noun) {
  return `${whole(number)} ${noun}${number === 1 ? "" : "s"}`;
}

/** @param {number} number @returns {string} */
export function rate(number) {
  return `${SHORT.format(number)}/s`;
}

/** @type {[string, number][]} */
export const SIZE_UNITS = [
  ["B", 1],
  ["KiB", 2 ** 10],
  ["MiB", 2 ** 20],
  ["GiB", 2 ** 30],
  ["TiB", 2 ** 40],
];

/** @type {[string, number][]} */
export const TIME_UNITS = [
  ["s", 1],
  ["min", 60],
  ["h", 3600],
  ["d", 86400],
];

/** @param {number | string} amount It may be "unlimited". @param {[string, number][]} units @returns {string} */
export function measure(amount, units) {
  if (typeof amount === "string") return amount;
  const [unit, size] = units.findLast(([, size]) => size <= amount) ?? units[0];
  return `${SHORT.format(amount / size)} ${unit}`;
}

/** In UTC, as the server reads a time that has no zone. @param {string | Date} when @returns {string} */
export function time(when) {
  return `${new Date(when).toISOString().replace("T", " ").slice(0, -1)} UTC`;
}

/** @param {unknown} error @returns {string} */
export function explain(error) {
  const words = error instanceof Error ? error.message : String(error);
  return `${words.charAt(0).toUpperCase()}${words.slice(1)}.`;
}
