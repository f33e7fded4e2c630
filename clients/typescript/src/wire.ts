// The JSON of the proxy's WebSocket.

import { OwlpostError, type Outcome } from "./error.js";

/** The proxy closes the socket at a larger command, and every stream on it would be interrupted. */
const MAX_COMMAND_BYTES = 2 << 20;

export type Fields = Record<string, unknown>;
export type Command = Fields & { op: string; ref?: number };

export interface Envelope {
  id: number;
  time: string;
  subject?: string;
  retain?: boolean;
  properties: Record<string, string | { base64: string }>;
  text?: string;
  base64?: string;
  event_id?: string;
  lease: string;
  attempt: number;
  fence: string;
}

/** It has the fields of every kind of event. Which of them are there depends on `event`. */
export interface Event extends Envelope {
  event: string;
  ref: number | null;
  error: string;
  message: string;
  outcome: Outcome;
  reason: string;
  number: string;
  created: boolean;
  next_id: number;
  first: number;
  last: number;
  first_id: number;
  last_id: number;
  duplicate: boolean;
  bytes: number;
  refused: string[];
  messages: Envelope[];
  next: number;
  caught_up: boolean;
  current_until?: number;
  gap?: { first: number; last: number };
  expires_in_seconds?: number;
  retry_after_seconds?: number;
  /** Not from the proxy: the stream was open for another tab already. */
  joined?: boolean;
}

/** The events after which a stream has no more. */
export const LAST_EVENTS = /^(interrupted|killed|deleted|expired|damaged|detached|error)$/;

export function errorOf({ error, message, outcome }: Event): OwlpostError {
  return new OwlpostError(error, message, outcome);
}

/** Options under the proxy's names. It refuses those that it does not know, so none is ignored. */
export function toFields(options: object): Fields {
  const rename = (name: string): string => name.replace(/[A-Z]/g, "_$&").toLowerCase();
  return Object.fromEntries(Object.entries(options).map(([name, value]) => [rename(name), value]));
}

export function encode(command: Command): string {
  const json = JSON.stringify(command);
  if (json.length * 3 > MAX_COMMAND_BYTES && new Blob([json]).size > MAX_COMMAND_BYTES) {
    throw new OwlpostError("too-large", "the request has more than 2 MiB as JSON");
  }
  // The proxy could not read this JSON at all, and so could not say which command it refuses.
  if (json.includes("\\ud") && /(^|[^\\])(\\\\)*\\ud[89a-f]/.test(json)) {
    throw new OwlpostError("invalid", "some text has half of a surrogate pair");
  }
  return json;
}

export function randomId(): string {
  return crypto.getRandomValues(new BigUint64Array(2)).join("-");
}

/** The milliseconds before another attempt. They differ by chance, so that clients do not return together. */
export function backoff(failures: number): number {
  return Math.min(100 * 2 ** failures, 2000) * (0.5 + Math.random() / 2);
}
