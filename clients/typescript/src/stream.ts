// One reader, subscription or worker on the connection: attaching, and attaching again from where it was.

import type { Connection, Task } from "./connection.js";
import { OwlpostError } from "./error.js";
import { LAST_EVENTS, backoff, errorOf, type Command, type Event } from "./wire.js";

/** A proxy gives up on a silent socket within this time, by default. */
const MAYBE_HELD_MS = 45_000;

export interface StreamListener {
  /** The fields that differ from one attempt to the next. */
  fields?(): object;
  heard(event: Event): void;
  /** An attachment has ended. It returns whether to make another. */
  interrupted(error: OwlpostError): boolean;
  failed(error: OwlpostError): void;
}

export class Stream implements Task {
  #ref = 0;
  #isAttached = false;
  #isWanted = false;
  #failures = 0;
  #retry: ReturnType<typeof setTimeout> | undefined;
  #detached: (() => void) | undefined;

  constructor(
    readonly connection: Connection,
    readonly command: Command,
    readonly listener: StreamListener,
    /** The latest event id. It has the ticket, so that a holder which has been killed stays so. */
    public resume?: string,
  ) {}

  open(): void {
    if (this.#isWanted) return;
    this.#isWanted = true;
    // A component that React mounts and at once unmounts then never attaches.
    queueMicrotask(() => this.#isWanted && this.#ref === 0 && this.connection.add(this));
  }

  /** Completes once the subscription is free, or the connection is lost. */
  close(): Promise<void> {
    this.#isWanted = false;
    clearTimeout(this.#retry);
    if (this.#ref === 0) return Promise.resolve(this.#stop());
    this.connection.tell({ op: "detach", ref: this.#ref });
    return new Promise((resolve) => (this.#detached = resolve));
  }

  grant(bytes: number): void {
    if (this.#ref !== 0) this.connection.tell({ op: "credit", ref: this.#ref, bytes });
  }

  start(): void {
    clearTimeout(this.#retry);
    if (!this.connection.isOpen) return;
    try {
      this.#ref = this.connection.ask(this, {
        ...this.command,
        ...this.listener.fields?.(),
        resume: this.resume,
      });
    } catch (error) {
      this.fail(error as OwlpostError);
    }
  }

  hear(event: Event): void {
    const name = event.event;
    this.resume = event.event_id ?? this.resume;
    if (name === "message" || !LAST_EVENTS.test(name)) {
      this.#isAttached = true;
      this.#failures = 0;
      return this.#isWanted ? this.listener.heard(event) : undefined;
    }
    const error =
      name === "error"
        ? errorOf(event)
        : new OwlpostError(name, describe(event), "not-stored", event.reason);
    const needsToken = name === "expired" || error.kind === "unauthenticated";
    const isOwnGhost =
      error.kind === "busy" && Date.now() < (this.connection.maybeHeld.get(this.#name) ?? 0);
    if (needsToken ? !this.connection.replaceToken() : name !== "interrupted" && !isOwnGhost) {
      return this.fail(needsToken ? new OwlpostError("unauthenticated", error.message) : error);
    }
    this.drop(error);
    if (!this.#isWanted) return;
    // A ticket that only needed renewing is sent again at once, and not by a timer, which a hidden tab delays.
    if (event.reason === "stale-ticket" && this.#failures++ < 2) this.start();
    else this.#retry = setTimeout(() => this.start(), backoff(this.#failures++));
  }

  drop(error: OwlpostError): void {
    const wasAttached = this.#isAttached;
    // An attach or a detach has gone unanswered. The next attach has no ticket, and would find this one in its way.
    if (error.kind === "disconnected" && this.#ref !== 0 && !(this.resume && this.#isWanted)) {
      const { maybeHeld } = this.connection;
      maybeHeld.forEach((until, name) => until < Date.now() && maybeHeld.delete(name));
      maybeHeld.set(this.#name, Date.now() + MAYBE_HELD_MS);
    }
    this.connection.forget(this.#ref);
    [this.#ref, this.#isAttached] = [0, false];
    if (!this.#isWanted || (wasAttached && !this.listener.interrupted(error))) this.#stop();
  }

  fail(error: OwlpostError): void {
    const wasWanted = this.#isWanted;
    this.#stop();
    if (wasWanted) this.listener.failed(error);
  }

  get #name(): string {
    return JSON.stringify([this.command.topic, this.command.subscription]);
  }

  #stop(): void {
    clearTimeout(this.#retry);
    this.connection.forget(this.#ref);
    this.connection.remove(this);
    [this.#ref, this.#isAttached, this.#isWanted] = [0, false, false];
    this.#detached?.();
  }
}

function describe({ event, reason, message }: Event): string {
  const words: Record<string, string> = {
    killed: "another holder has taken the subscription over",
    deleted: "the subscription or its topic has been deleted",
    expired: "the token has expired",
    damaged: "the next message is damaged",
  };
  return words[event] ?? message ?? `the attachment has ended: ${reason}`;
}
