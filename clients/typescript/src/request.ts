// Sends a command until it is answered. Every command that comes here does no harm if it is carried out twice.

import type { Connection, Task } from "./connection.js";
import { OwlpostError, aborted, isTransient } from "./error.js";
import { backoff, errorOf, type Command, type Event } from "./wire.js";

export function request(
  connection: Connection,
  command: Command,
  signal?: AbortSignal,
  deadline = Date.now() + connection.timeoutMs,
): Promise<Event> {
  return new Promise((resolve, reject) => {
    let ref = 0;
    let failures = 0;
    let isInDoubt = false;
    let lastError: OwlpostError | undefined;
    let retry: ReturnType<typeof setTimeout> | undefined;

    const end = (): void => {
      connection.remove(task);
      connection.forget(ref);
      clearTimeout(timer);
      clearTimeout(retry);
      signal?.removeEventListener("abort", abort);
    };
    const fail = ({ kind, message, cause }: OwlpostError): void => {
      if (ref && command.op === "pull") connection.tell({ op: "detach", ref });
      end();
      reject(new OwlpostError(kind, message, isInDoubt || ref ? "unknown" : "not-stored", cause));
    };
    const abort = (): void => signal && fail(aborted(signal));
    const expire = (): void => {
      const cause = connection.state.error ?? lastError;
      const why = `no answer came in time${cause ? `: ${cause.message}` : ""}`;
      fail(new OwlpostError("timed-out", why, "not-stored", cause));
    };

    const task: Task = {
      start() {
        clearTimeout(retry);
        // After a sleep, the topic may have forgotten the key by which it would know a repeat.
        if (Date.now() >= deadline) return expire();
        try {
          if (connection.isOpen) ref = connection.ask(task, command);
        } catch (error) {
          fail(error as OwlpostError);
        }
      },
      hear(event) {
        connection.forget(ref);
        ref = 0;
        if (event.event !== "error") {
          end();
          return resolve(event);
        }
        lastError = errorOf(event);
        isInDoubt ||= lastError.outcome === "unknown";
        const mayPass =
          lastError.kind === "unauthenticated" ? connection.replaceToken() : isTransient(lastError);
        // A quota on a rate says when there is room again.
        const wait = (event.retry_after_seconds ?? Infinity) * 1000;
        if (mayPass) retry = setTimeout(() => task.start(), backoff(failures++));
        else if (Date.now() + wait < deadline) retry = setTimeout(() => task.start(), wait);
        else fail(lastError);
      },
      drop() {
        isInDoubt ||= ref !== 0;
        ref = 0;
      },
      fail,
    };
    const timer = deadline < Infinity ? setTimeout(expire, deadline - Date.now()) : undefined;
    if (signal?.aborted) return abort();
    signal?.addEventListener("abort", abort);
    connection.add(task);
  });
}
