// A message of a shared subscription, and the verdicts on it.

import type { Connection } from "./connection.js";
import { Message } from "./message.js";
import { request } from "./request.js";
import type { Envelope, Fields } from "./wire.js";

/** With their reasons, so many fit in one command. */
const MAX_VERDICTS = 250;
const MAX_REASON_LENGTH = 1024;

type Verdict = "ack" | "extend" | "release" | "retry" | "reject";

interface Batch {
  verdicts: Partial<Record<Verdict, unknown[]>>;
  count: number;
  refused: Promise<Set<string>>;
}

/** Gathers the verdicts that are given together into one request. */
export class Verdicts {
  #batch: Batch | undefined;

  constructor(
    readonly connection: Connection,
    readonly names: Fields,
  ) {}

  async give(verdict: Verdict, lease: string, details?: Fields): Promise<boolean> {
    if (!this.#batch || this.#batch.count >= MAX_VERDICTS) {
      const verdicts = {};
      const refused = Promise.resolve().then(async () => {
        this.#batch = undefined;
        return new Set(
          (await request(this.connection, { op: "settle", ...this.names, ...verdicts })).refused,
        );
      });
      this.#batch = { verdicts, count: 0, refused };
    }
    this.#batch.count++;
    (this.#batch.verdicts[verdict] ??= []).push(details ? { lease, ...details } : lease);
    return !(await this.#batch.refused).has(lease);
  }
}

/** Each verdict completes once it is durable, with false if the lease had ended. */
export class Job extends Message {
  /** It counts from 1. */
  readonly attempt: number;
  /** `EPOCH.COUNTER`, which is higher for each later lease of the subject. */
  readonly fence: string;
  readonly #lease: string;
  readonly #verdicts: Verdicts;
  readonly #lost = new AbortController();
  #extendedAt = Date.now();
  /** @internal */
  isSettled = false;

  /** @internal */
  constructor(envelope: Envelope, verdicts: Verdicts) {
    super(envelope);
    this.attempt = envelope.attempt;
    this.fence = envelope.fence;
    this.#lease = envelope.lease;
    this.#verdicts = verdicts;
  }

  /** It aborts if the lease is found to be lost, when another worker may have the message. */
  get signal(): AbortSignal {
    return this.#lost.signal;
  }

  ack(): Promise<boolean> {
    return this.#settle("ack");
  }

  /** It comes again after the subscription's backoff, or after `delaySeconds`. That costs an attempt. */
  retry(reason = "", delaySeconds?: number): Promise<boolean> {
    return this.#settle("retry", { reason: shorten(reason), delay_seconds: delaySeconds });
  }

  /** It becomes a dead letter at once. */
  reject(reason = ""): Promise<boolean> {
    return this.#settle("reject", { reason: shorten(reason) });
  }

  /** It comes again at once, and that costs no attempt. */
  release(): Promise<boolean> {
    return this.#settle("release");
  }

  /** The lease's time starts again. */
  async extend(): Promise<boolean> {
    const asked = Date.now();
    const isKept = await this.#verdicts.give("extend", this.#lease);
    if (isKept) this.#extendedAt = asked;
    else if (!this.isSettled) this.#lost.abort();
    return isKept;
  }

  /** Gives the lease up as lost if it has not been extended for so long. @internal */
  lapseAfter(ms: number): void {
    if (!this.isSettled && Date.now() - this.#extendedAt > ms) this.#lost.abort();
  }

  #settle(verdict: Verdict, details?: Fields): Promise<boolean> {
    this.isSettled = true;
    return this.#verdicts.give(verdict, this.#lease, details);
  }
}

/** It leaves no half of a surrogate pair, which would cost the other verdicts of the request. */
function shorten(reason: string): string {
  return reason.slice(0, MAX_REASON_LENGTH).replace(/\p{Surrogate}/gu, "");
}
