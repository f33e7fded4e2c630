// A topic's current values, kept up to date.

import type { Connection } from "./connection.js";
import { OwlpostError } from "./error.js";
import type { Message } from "./message.js";
import { Subscription } from "./subscription.js";

export interface ValuesOptions {
  /** Only the subjects that one of these matches. */
  filters?: readonly string[];
  signal?: AbortSignal;
  /** It is given the subject that has changed, or nothing if the whole map has been loaded. */
  onChange?: (subject?: string) => void;
  /** The map is no longer kept up to date. */
  onError?: (error: OwlpostError) => void;
}

export class CurrentValues {
  /** Completes once the map has all the values. Until then it is empty. */
  readonly ready: Promise<void>;
  readonly #map = new Map<string, Message>();
  #reader: Subscription | undefined;

  /** @internal */
  constructor(
    connection: Connection,
    topic: string,
    { onChange, onError, ...options }: ValuesOptions,
  ) {
    const follow = async (loaded: () => void): Promise<boolean> => {
      let [target, hasGap] = [new Map<string, Message>(), false];
      const onCaughtUp = (): void => {
        if (target === this.#map) return;
        this.#map.clear();
        target.forEach((value, subject) => this.#map.set(subject, value));
        target = this.#map;
        loaded();
        onChange?.();
      };
      // Retention has overtaken this reader, and may have dropped a clearing.
      const onGap = (): void => {
        hasGap = target === this.#map;
        if (hasGap) void this.#reader?.close();
      };
      this.#reader = new Subscription(
        connection,
        { topic },
        { ...options, from: "current", onCaughtUp, onGap },
      );
      try {
        for await (const message of this.#reader) {
          const { subject, retain } = message;
          if (subject === undefined || !retain) continue;
          if (message.isText && message.text() === "") target.delete(subject);
          else target.set(subject, message);
          if (target === this.#map) onChange?.(subject);
        }
      } catch (error) {
        if (!(error instanceof OwlpostError) || error.kind !== "deleted") throw error;
        return true;
      }
      return hasGap;
    };
    this.ready = new Promise((resolve, reject) => {
      const run = async (): Promise<void> => {
        while (await follow(resolve));
        reject(new OwlpostError("closed", "it was closed before the values had come"));
      };
      run().catch((error: OwlpostError) => {
        reject(error);
        onError?.(error);
      });
    });
    this.ready.catch(() => {});
  }

  /** Each subject's latest retained message. It is always the same object. */
  get map(): ReadonlyMap<string, Message> {
    return this.#map;
  }

  async close(): Promise<void> {
    await this.#reader?.close();
  }
}
