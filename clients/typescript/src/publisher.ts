// Publishes each topic's messages in order, and once.
//
// One batch of a topic is under way at a time, with an idempotency key, and is sent until it is answered. What is
// published meanwhile makes up the next.

import type { Connection } from "./connection.js";
import { OwlpostError, aborted } from "./error.js";
import { request } from "./request.js";
import { randomId, type Fields } from "./wire.js";

/** In characters. Each takes up to six bytes as JSON, and a batch may have 1.2 MiB. */
const MAX_BATCH_SIZE = 192 << 10;
const MAX_WAITING_SIZE = 32 << 20;
const MESSAGE_OVERHEAD = 48;

/** The proof that a message is durable. */
export interface Receipt {
  readonly id: number;
  /** It had been stored by an earlier attempt, or under the same idempotency key. */
  readonly duplicate: boolean;
}

interface Waiting {
  /** A message that may share a batch, or else a whole command. */
  fields: Fields;
  isAlone: boolean;
  size: number;
  deadline: number;
  signal: AbortSignal | undefined;
  isSent: boolean;
  resolve(receipt: Receipt): void;
  reject(error: OwlpostError): void;
}

export class Publisher {
  readonly #queues = new Map<string, Waiting[]>();
  readonly #id = randomId();
  #batches = 0;
  #size = 0;
  #whenRoom: (() => void)[] = [];

  constructor(readonly connection: Connection) {}

  /** With an `op`, `fields` is a command of its own. The receipt is that of its first message. */
  publish(topic: string, fields: Fields, signal: AbortSignal | undefined): Promise<Receipt> {
    const { text, subject, properties, op } = fields;
    const isPlain = typeof text === "string" && !properties;
    const size =
      MESSAGE_OVERHEAD +
      (isPlain
        ? text.length + ((subject as string | undefined)?.length ?? 0)
        : JSON.stringify(fields).length);
    return new Promise((resolve, reject) => {
      if (signal?.aborted) throw aborted(signal);
      if (this.#size > MAX_WAITING_SIZE) {
        throw new OwlpostError(
          "overloaded",
          "32 MiB of messages are waiting for their receipts; await room()",
        );
      }
      const deadline = Date.now() + this.connection.timeoutMs;
      const waiting: Waiting = {
        fields,
        isAlone: !!op,
        size,
        deadline,
        signal,
        isSent: false,
        resolve,
        reject,
      };
      if (signal) {
        const abort = (): void =>
          reject(aborted(signal, waiting.isSent ? "unknown" : "not-stored"));
        const release = (): void => signal.removeEventListener("abort", abort);
        signal.addEventListener("abort", abort);
        waiting.resolve = (receipt) => (release(), resolve(receipt));
        waiting.reject = (error) => (release(), reject(error));
      }
      this.#size += size;
      if (this.#queues.get(topic)?.push(waiting) === undefined) void this.#drain(topic, [waiting]);
    });
  }

  /** Waits until at most an eighth of the limit is waiting. */
  room(): Promise<void> {
    return new Promise((resolve) =>
      this.#size > MAX_WAITING_SIZE / 8 ? this.#whenRoom.push(resolve) : resolve(),
    );
  }

  async #drain(topic: string, queue: Waiting[]): Promise<void> {
    this.#queues.set(topic, queue);
    // So that what is published in one go is sent in one go.
    await Promise.resolve();
    while (queue.length > 0) {
      let size = 0;
      const end = queue.findIndex((next, at) => {
        size += next.size;
        return at > 0 && (size > MAX_BATCH_SIZE || next.isAlone || queue[0]?.isAlone);
      });
      const batch = queue.splice(0, end < 0 ? queue.length : end);
      await this.#send(topic, batch);
      batch.forEach(({ size }) => (this.#size -= size));
      if (this.#size <= MAX_WAITING_SIZE / 8)
        this.#whenRoom.splice(0).forEach((resolve) => resolve());
    }
    this.#queues.delete(topic);
  }

  async #send(topic: string, taken: Waiting[]): Promise<void> {
    const batch = taken.filter(({ signal }) => !signal?.aborted);
    const [first] = batch;
    if (!first) return;
    batch.forEach((waiting) => (waiting.isSent = true));
    const fields =
      batch.length > 1
        ? { op: "batch", messages: batch.map(({ fields }) => fields) }
        : first.fields;
    const idempotency_key = first.fields.idempotency_key ?? `${this.#id}/${++this.#batches}`;
    // A batch that others share goes on, even if its first message has been given up.
    const signal = batch.length > 1 ? undefined : first.signal;
    const deadline = Math.max(first.deadline, batch.at(-1)?.deadline ?? 0);
    try {
      const command = { op: "publish", ...fields, topic, idempotency_key };
      const {
        id,
        first_id = id,
        duplicate,
      } = await request(this.connection, command, signal, deadline);
      batch.forEach((waiting, at) => waiting.resolve({ id: first_id + at, duplicate }));
    } catch (error) {
      const { kind, outcome } = error as OwlpostError;
      const mayBeOneMessage = /^(invalid|forbidden|too-large|limit-reached|unsupported)$/.test(
        kind,
      );
      if (batch.length === 1 || outcome === "unknown" || !mayBeOneMessage) {
        return batch.forEach((waiting) => waiting.reject(error as OwlpostError));
      }
      // The others must not fail for it.
      await this.#send(topic, batch.splice(0, batch.length >> 1));
      await this.#send(topic, batch);
    }
  }
}
