// Lists all topics again and again, and keeps the last minutes of their figures.

import { PAGE_ROWS, call, route } from "./api.js";

export const MAX_TOPICS = 100_000;
export const HISTORY_MS = 10 * 60_000;

/** Any further topic has only the history that its rate needs, until it is looked at. */
const MAX_PLOTTED_TOPICS = 500;

/** A rate over a shorter time would mostly be noise. */
const MIN_SPACING_MS = 1000;

/** @typedef {import("./api.js").Topic} Topic */
/** @typedef {{ time: number, lastId: number, backlog: number, rate?: number }} Sample */

export const survey = {
  /** @type {Topic[] | undefined} */
  topics: undefined,
  /** @type {unknown} */
  error: undefined,
  /** @type {Sample[]} */
  totals: [],
  /** @type {Map<string, Sample[]>} */
  histories: new Map(),
  changes: new EventTarget(),
};

/** @param {Sample[]} samples @param {Sample} sample @param {number} keptMs @returns {void} */
function add(samples, sample, keptMs) {
  samples.push(sample);
  while (samples.length > 1 && samples[0].time < sample.time - keptMs) samples.shift();
}

/** @param {Topic} topic @param {number} [keptMs] @returns {Sample[]} */
export function record({ topic, problem, last_id, backlog }, keptMs = HISTORY_MS) {
  const samples = survey.histories.get(topic) ?? [];
  const [last, time] = [samples.at(-1), Date.now()];
  survey.histories.set(topic, samples);
  if (problem || (last && time - last.time < MIN_SPACING_MS)) return samples;
  // The ids of a topic that has been deleted start again.
  const rate =
    last && (1000 * (last_id - (last_id < last.lastId ? 0 : last.lastId))) / (time - last.time);
  add(samples, { time, lastId: last_id, backlog, rate }, samples.length > 1 ? HISTORY_MS : keptMs);
  return samples;
}

/** @param {Topic} topic @returns {number | undefined} */
export function rateOf({ topic }) {
  return survey.histories.get(topic)?.at(-1)?.rate;
}

/** @param {AbortSignal} signal @returns {Promise<void>} */
export async function takeSurvey(signal) {
  /** @type {Topic[]} */
  const all = [];
  while (all.length < MAX_TOPICS) {
    /** @type {{ topics: Topic[] }} */
    const { topics } = await call(route`topics?after=${all.at(-1)?.topic ?? ""}`);
    if (signal.aborted) return;
    topics.forEach((topic) => record(topic, all.length < MAX_PLOTTED_TOPICS ? HISTORY_MS : 0));
    all.push(...topics);
    if (topics.length < PAGE_ROWS) break;
  }
  const sum = (/** @type {(topic: Topic) => number | undefined} */ figure) =>
    all.reduce((sum, topic) => sum + (figure(topic) ?? 0), 0);
  const total = {
    time: Date.now(),
    lastId: 0,
    backlog: sum(({ backlog }) => backlog),
    rate: survey.topics && sum(rateOf),
  };
  add(survey.totals, total, HISTORY_MS);
  const names = new Set(all.map(({ topic }) => topic));
  if (all.length < MAX_TOPICS)
    survey.histories.forEach((_, name) => names.has(name) || survey.histories.delete(name));
  survey.topics = all;
}
