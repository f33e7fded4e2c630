// Runs a function for each message of a shared subscription, and keeps the leases meanwhile.

import type { Connection } from "./connection.js";
import type { OwlpostError } from "./error.js";
import { Job, Verdicts } from "./job.js";
import { Stream } from "./stream.js";
import type { StartOptions } from "./subscription.js";
import { toFields, type Fields } from "./wire.js";

export interface QueueOptions extends StartOptions {
  /** The default is 30. */
  leaseSeconds?: number;
  /** These three are stored with the subscription, for all of its workers. */
  maxAttempts?: number;
  backoffSeconds?: number;
  /** Whether a subject waits behind its dead letter. */
  hold?: boolean;
  label?: string;
  window?: number;
  bound?: number;
  expirySeconds?: number;
  signal?: AbortSignal;
}

export interface WorkOptions extends QueueOptions {
  /** How many messages are worked on at once. The default is 1. */
  concurrency?: number;
}

export interface PullOptions extends QueueOptions {
  /** The default is 1. */
  max?: number;
  /** How long to wait for the first. The default is 0. */
  waitSeconds?: number;
}

export function work(
  connection: Connection,
  names: Fields,
  handle: (job: Job) => unknown,
  { signal, concurrency = 1, leaseSeconds = 30, ...options }: WorkOptions,
): Promise<void> {
  return new Promise((resolve, reject) => {
    const [verdicts, waiting, running] = [
      new Verdicts(connection, names),
      new Array<Job>(),
      new Set<Job>(),
    ];
    let [isStopping, unsettled, extendedAt] = [false, 0, 0];
    let failure: OwlpostError | undefined;

    // A verdict that is lost only has its message tried again, so there is nobody to tell.
    const ignore = (): void => {};
    const extend = (): void => {
      extendedAt = Date.now();
      for (const job of [...running, ...waiting]) {
        job.lapseAfter(leaseSeconds * 1000);
        if (!job.isSettled && !job.signal.aborted) job.extend().catch(ignore);
      }
    };
    const extendIfLate = (): void => {
      if (Date.now() - extendedAt > (leaseSeconds * 1000) / 3) extend();
    };
    const run = async (job: Job): Promise<void> => {
      let reason: string | undefined;
      running.add(job);
      unsettled++;
      try {
        if (!job.signal.aborted) await handle(job);
      } catch (error) {
        reason = String(error);
      }
      const isOpen = !job.isSettled && !job.signal.aborted;
      const verdict = isOpen ? (reason === undefined ? job.ack() : job.retry(reason)) : undefined;
      running.delete(job);
      advance();
      await verdict?.catch(ignore);
      unsettled--;
      advance();
    };
    const advance = (): void => {
      while (!isStopping && running.size < concurrency && waiting[0])
        void run(waiting.shift() as Job);
      if (!isStopping || unsettled > 0) return;
      clearInterval(extending);
      connection.heartbeatListeners.delete(extendIfLate);
      signal?.removeEventListener("abort", stop);
      // That releases the messages which have not been started.
      void stream
        .close()
        .then(() => (failure && failure.kind !== "closed" ? reject(failure) : resolve()));
    };
    const stop = (): void => {
      isStopping = true;
      advance();
    };

    const fields = { mode: "shared", max: concurrency, lease_seconds: leaseSeconds };
    const stream = new Stream(
      connection,
      { op: "subscribe", ...toFields(options), ...names, ...fields },
      {
        heard(event) {
          if (event.event === "message") {
            waiting.push(new Job(event, verdicts));
            advance();
          }
        },
        interrupted() {
          // The next attachment brings as many again. The others' leases end in a second, unless they are claimed.
          waiting.splice(0).forEach((job) => void job.release().catch(ignore));
          extend();
          return !isStopping;
        },
        failed(error) {
          failure = error;
          stop();
        },
      },
    );
    const extending = setInterval(extend, Math.max((leaseSeconds * 1000) / 3, 50));
    connection.heartbeatListeners.add(extendIfLate);
    signal?.addEventListener("abort", stop);
    if (signal?.aborted) stop();
    else stream.open();
  });
}
