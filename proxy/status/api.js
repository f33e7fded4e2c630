// The proxy's admin routes. `proxy/openapi.json` describes their answers.

import { OwlpostError } from "../owlpost.js";
import { token } from "./session.js";

const PATIENCE_MS = 12_000;
const POLL_MS = 2000;
const HIDDEN_POLL_MS = 30_000;

/** The rows of a full page of a listing. */
export const PAGE_ROWS = 250;

/**
 * @typedef {{ max_age_seconds: number | string, max_size_bytes: number | string }} Retention
 * @typedef {{ topic: string, problem?: string, owner: string | null, first_id: number | null, last_id: number,
 *   size_bytes: number, subscriptions: number, backlog: number, retained: number, shard: number | null,
 *   retention: Retention, own_retention: { [Key in keyof Retention]: Retention[Key] | null } }} Topic
 * @typedef {{ workers: number, leases: number, retries: number, dead: number, oldest: string | null }} Queue
 * @typedef {{ subscription: string, acked: number, backlog: number, backlog_age_seconds: number | null,
 *   mode: string | null, label: string | null, peer: string | null, filters: string[], filter_count: number,
 *   standbys: number, queue: Queue | null }} Subscription
 * @typedef {{ id: number, parent: number | null, status: string, description: string, problem: string | null,
 *   children: number, finished_children: number, submitted: string, finished: string | null }} Procedure
 */

/**
 * A route whose values are each one segment or parameter, whatever they contain.
 * @param {TemplateStringsArray} parts
 * @param {(string | number)[]} values
 * @returns {string}
 */
export function route(parts, ...values) {
  const isDots = (/** @type {string | number} */ value, /** @type {number} */ at) =>
    /^\.\.?$/.test(String(value)) && parts[at].endsWith("/");
  if (values.some(isDots))
    throw new Error('a browser cannot send the names "." and ".."; use the command');
  return `v1/admin/${String.raw(parts, ...values.map(encodeURIComponent))}`;
}

/**
 * @param {string} url
 * @param {{ method?: string, body?: object, key?: string }} [options]
 * @returns {Promise<any>}
 */
export async function call(url, { method, body, key } = {}) {
  const headers = new Headers(key ? { "idempotency-key": key } : {});
  if (token()) headers.set("authorization", `Bearer ${token()}`);
  const signal = AbortSignal.timeout(PATIENCE_MS);
  const response = await fetch(url, { method, headers, signal, body: JSON.stringify(body) }).catch(
    () => {
      throw new OwlpostError("unreachable", "the proxy does not answer", "unknown");
    },
  );
  const answer = await response.json().catch(() => ({}));
  if (response.ok) return answer;
  const {
    error = "unreachable",
    message = `the answer is ${response.status}`,
    outcome = "unknown",
  } = answer;
  throw new OwlpostError(error, message, outcome);
}

/** @returns {string} */
export function newKey() {
  return crypto.getRandomValues(new BigUint64Array(2)).join("-");
}

/** Makes every poll run now. */
export const changes = new EventTarget();

/**
 * Runs `refresh` until the signal aborts. A slow one runs more rarely, so that the console never keeps a server busy.
 * @param {AbortSignal} signal
 * @param {() => Promise<unknown>} refresh
 * @param {(error?: unknown) => void} report
 * @returns {Promise<void>}
 */
export async function poll(signal, refresh, report) {
  let isDue = false;
  let wake = () => {};
  const hurry = () => {
    isDue = !document.hidden;
    if (isDue) wake();
  };
  changes.addEventListener("change", hurry, { signal });
  document.addEventListener("visibilitychange", hurry, { signal });
  while (!signal.aborted) {
    const start = performance.now();
    isDue = false;
    const error = await refresh().then(
      () => undefined,
      (/** @type {unknown} */ error) => error,
    );
    if (signal.aborted) return;
    report(error);
    const busyMs = error ? 0 : performance.now() - start;
    await new Promise((resolve) => {
      wake = () => resolve(undefined);
      setTimeout(
        resolve,
        isDue ? 0 : Math.max(document.hidden ? HIDDEN_POLL_MS : POLL_MS, 4 * busyMs),
      );
    });
  }
}
