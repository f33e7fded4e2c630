// Calls the proxy. Paths are relative, so the page also works under a prefix.

const TOKEN_KEY = "owlpost-token";
const PATIENCE_MS = 12_000;

export class Refusal extends Error {
  /** @param {number} status @param {string} message */
  constructor(status, message) {
    super(message);
    this.status = status;
  }
}

/** @returns {string} */
export function token() {
  return sessionStorage.getItem(TOKEN_KEY) ?? "";
}

/** @param {string} text @returns {void} */
export function setToken(text) {
  sessionStorage.setItem(TOKEN_KEY, text.trim());
}

/**
 * A template whose values are each one segment or parameter, whatever they contain.
 * @param {TemplateStringsArray} parts
 * @param {(string | number)[]} values
 * @returns {string}
 */
export function path(parts, ...values) {
  return String.raw(parts, ...values.map(encodeURIComponent));
}

/** @param {string} url @param {RequestInit} [options] @returns {Promise<Response>} */
export async function send(url, options = {}) {
  const headers = new Headers(token() ? { authorization: `Bearer ${token()}` } : {});
  const signal = AbortSignal.timeout(PATIENCE_MS);
  const response = await fetch(url, { headers, signal, ...options }).catch(() => {
    throw new Refusal(0, "the proxy does not answer");
  });
  if (response.ok) return response;
  const body = await response.json().catch(() => ({}));
  throw new Refusal(response.status, body.message ?? `status ${response.status}`);
}

/** @param {string} url @param {RequestInit} [options] @returns {Promise<any>} */
export async function call(url, options) {
  return (await send(url, options)).json();
}

/** @param {unknown} error @returns {string} */
export function explain(error) {
  const words = error instanceof Error ? error.message : String(error);
  return `${words.charAt(0).toUpperCase()}${words.slice(1)}.`;
}
