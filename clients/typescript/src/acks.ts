// Sends a subscription's latest ack until it is durable. Acks are cumulative, so one is under way at a time.

import type { Connection } from "./connection.js";
import { request } from "./request.js";
import type { Fields } from "./wire.js";

export class Acks {
  #highest = 0;
  #unsent: string | undefined;
  #isSending = false;
  #sent: Promise<void> = Promise.resolve();

  constructor(
    readonly connection: Connection,
    readonly names: Fields,
  ) {}

  add(id: number, eventId: string | undefined): void {
    if (id <= this.#highest) return;
    [this.#highest, this.#unsent] = [id, eventId];
    if (this.#isSending) return;
    this.#isSending = true;
    this.#sent = this.#send();
    // Whoever wants to know calls `flush`.
    this.#sent.catch(() => {});
  }

  /** A seek may have moved the cursor back. */
  rewind(): void {
    this.#highest = 0;
  }

  flush(): Promise<void> {
    return this.#sent;
  }

  async #send(): Promise<void> {
    await Promise.resolve();
    while (this.#unsent !== undefined) {
      const event_id = this.#unsent;
      this.#unsent = undefined;
      try {
        await request(this.connection, { op: "ack", ...this.names, event_id }, undefined, Infinity);
      } catch (error) {
        if (this.#unsent !== undefined) continue;
        [this.#isSending, this.#highest] = [false, 0];
        throw error;
      }
    }
    this.#isSending = false;
  }
}
