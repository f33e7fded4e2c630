import { OwlpostError } from "./error.js";
import type { Envelope, Fields } from "./wire.js";

/** A string is sent as it is, and so are bytes. Anything else is sent as JSON. */
export type Payload = string | Uint8Array | ArrayBuffer | object | number | boolean | null;

/** What a message has beside its payload. */
export interface MessageOptions {
  subject?: string;
  /** Makes it its subject's current value. An empty payload clears that. */
  retain?: boolean;
  properties?: Record<string, string>;
}

/** A message to publish. */
export interface NewMessage extends MessageOptions {
  payload: Payload;
}

export function encodeMessage(payload: Payload, options?: MessageOptions): Fields {
  if (payload instanceof ArrayBuffer) payload = new Uint8Array(payload);
  if (ArrayBuffer.isView(payload)) {
    const bytes = new Uint8Array(payload.buffer, payload.byteOffset, payload.byteLength);
    let binary = "";
    // In pieces, since a call takes only so many arguments.
    for (let at = 0; at < bytes.length; at += 8192) {
      binary += String.fromCharCode(...bytes.subarray(at, at + 8192));
    }
    return { ...options, base64: btoa(binary) };
  }
  // JSON would turn these into "{}".
  const isOpaque = [Blob, Map, Set, Promise].some((kind) => payload instanceof kind);
  let text: string | undefined, cause: unknown;
  try {
    if (!isOpaque) text = typeof payload === "string" ? payload : JSON.stringify(payload);
  } catch (error) {
    cause = error;
  }
  if (text !== undefined) return { ...options, text };
  throw new OwlpostError("invalid", "the payload is not text, bytes or JSON", "not-stored", cause);
}

function fromBase64(base64: string): Uint8Array {
  return Uint8Array.from(atob(base64), (character) => character.charCodeAt(0));
}

/** A message of a topic. */
export class Message {
  readonly id: number;
  readonly subject: string | undefined;
  readonly retain: boolean;
  readonly #envelope: Envelope;

  /** @internal */
  constructor(envelope: Envelope) {
    this.id = envelope.id;
    this.subject = envelope.subject;
    this.retain = envelope.retain ?? false;
    this.#envelope = envelope;
  }

  /** When it was stored. */
  get time(): Date {
    return new Date(this.#envelope.time);
  }

  /** A value that is not UTF-8 comes as bytes. */
  get properties(): Record<string, string | Uint8Array> {
    const entries = Object.entries(this.#envelope.properties);
    return Object.fromEntries(
      entries.map(([key, value]) => [
        key,
        typeof value === "string" ? value : fromBase64(value.base64),
      ]),
    );
  }

  /** Whether the payload is UTF-8. */
  get isText(): boolean {
    return this.#envelope.text !== undefined;
  }

  /** Bytes that are not UTF-8 become U+FFFD. */
  text(): string {
    return this.#envelope.text ?? new TextDecoder().decode(this.bytes());
  }

  bytes(): Uint8Array {
    const { base64, text } = this.#envelope;
    return base64 === undefined ? new TextEncoder().encode(text) : fromBase64(base64);
  }

  /** Parses the payload. Nothing checks that it is a `T`. */
  json<T = unknown>(): T {
    try {
      return JSON.parse(this.text()) as T;
    } catch (cause) {
      throw new OwlpostError("invalid", `message ${this.id} is not JSON`, "not-stored", cause);
    }
  }
}
