// Plots the rate and the backlog over the last minutes.

import { make } from "./dom.js";
import { TIME_UNITS, measure, rate, whole } from "./format.js";

const MIN_SPAN_MS = 60_000;

/** @typedef {import("./survey.js").Sample} Sample */

/** @param {string} tag @param {Record<string, string>} attributes @returns {Element} */
function shape(tag, attributes) {
  const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
  Object.entries(attributes).forEach(([key, value]) => element.setAttribute(key, value));
  return element;
}

/**
 * @param {string} title
 * @param {Sample[]} samples
 * @param {"rate" | "backlog"} figure
 * @param {(value: number) => string} format
 * @returns {HTMLElement}
 */
function chart(title, samples, figure, format) {
  const known = samples.filter((sample) => sample[figure] !== undefined);
  const [values, end] = [known.map((sample) => sample[figure] ?? 0), known.at(-1)?.time ?? 0];
  const [peak, span] = [Math.max(0, ...values), Math.max(MIN_SPAN_MS, end - (known[0]?.time ?? 0))];
  const xs = known.map(({ time }) => (100 - (100 * (end - time)) / span).toFixed(2));
  const line = values
    .map((value, at) => `${xs[at]},${(39 - (37 * value) / (peak || 1)).toFixed(2)}`)
    .join(" ");
  const plot = shape("svg", {
    viewBox: "0 0 100 40",
    preserveAspectRatio: "none",
    "aria-hidden": "true",
  });
  plot.append(
    shape("polygon", { points: `${xs[0] ?? 100},40 ${line} 100,40` }),
    shape("polyline", { points: line }),
  );
  const now = make("strong", {}, values.length > 0 ? format(values[values.length - 1]) : "–");
  const scale = make(
    "small",
    {},
    `peak ${format(peak)} in the last ${measure(Math.round(span / 1000), TIME_UNITS)}`,
  );
  return make("figure", {}, make("figcaption", {}, make("span", {}, title), now, scale), plot);
}

/** @param {Sample[]} samples @returns {HTMLElement[]} */
export function charts(samples) {
  return [chart("Published", samples, "rate", rate), chart("Backlog", samples, "backlog", whole)];
}
