// Keeps a link open, with a token that has not expired, and tells its tasks when that changes.

import { OwlpostError } from "./error.js";
import { explainFailure, type Dial, type Link } from "./link.js";
import { backoff, encode, errorOf, type Command, type Event } from "./wire.js";

const DIAL_MS = 5000;

/** What a browser tells of a change of network, and of a page that runs again. */
const WAKE_EVENTS = ["online", "pageshow", "visibilitychange", "resume"];

export type TokenSource = string | (() => string | Promise<string>);

export interface ConnectionState {
  readonly status: "connecting" | "connected" | "reconnecting" | "closed";
  /** Why the last attempt failed, the last connection ended, or the token cannot be renewed. */
  readonly error?: OwlpostError;
}

/** A request or a stream, which outlives any one link. */
export interface Task {
  /** A link is open. */
  start(): void;
  hear(event: Event): void;
  /** The link has gone, and the commands that were sent on it get no answer. */
  drop(error: OwlpostError): void;
  /** No link will come that could help. */
  fail(error: OwlpostError): void;
}

export class Connection {
  state: ConnectionState = { status: "connecting" };
  readonly listeners = new Set<(state: ConnectionState) => void>();
  /** They are called at each heartbeat, which a hidden tab gets on time. */
  readonly heartbeatListeners = new Set<() => void>();
  /** The subscriptions that a lost link of this client may still hold, each with the time until which it may. */
  readonly maybeHeld = new Map<string, number>();
  readonly #tasks = new Set<Task>();
  readonly #routes = new Map<number, Pick<Task, "hear">>();
  readonly #watchdog: ReturnType<typeof setInterval>;
  #lastRef = 0;
  #link: Link | undefined;
  /** Counts the attempts, so that one which has been given up can tell. */
  #attempt = 0;
  #failures = 0;
  /** It is for the next attempt, or gives up on this one. */
  #timer: ReturnType<typeof setTimeout> | undefined;
  #isWaiting = false;
  #isSuspect = false;
  #heardAt = 0;
  #token: string | undefined;
  #renewAt = Infinity;
  #tokenFailures = 0;
  #renewal: ReturnType<typeof setTimeout> | undefined;

  constructor(
    readonly url: URL,
    readonly dial: Dial,
    readonly tokenSource: TokenSource | undefined,
    readonly heartbeatMs: number,
    readonly timeoutMs: number,
  ) {
    this.#watchdog = setInterval(() => this.#check(2 * heartbeatMs), heartbeatMs / 2);
    WAKE_EVENTS.forEach((name) => globalThis.addEventListener?.(name, this.#wake, true));
    void this.#connect();
  }

  get isOpen(): boolean {
    return this.state.status === "connected";
  }

  /** The task starts as soon as there is a link. */
  add(task: Task): void {
    if (this.state.status === "closed") return task.fail(closed());
    this.#tasks.add(task);
    if (this.isOpen) task.start();
  }

  remove(task: Task): void {
    this.#tasks.delete(task);
  }

  /** Returns the command's reference, whose events go to `task` until it is forgotten. */
  ask(task: Pick<Task, "hear">, command: Command): number {
    this.tell({ ...command, ref: ++this.#lastRef });
    this.#routes.set(this.#lastRef, task);
    return this.#lastRef;
  }

  tell(command: Command): void {
    if (this.isOpen) this.#link?.send(encode(command));
  }

  forget(ref: number): void {
    this.#routes.delete(ref);
  }

  /** The server has refused the token. Returns whether another can be had. */
  replaceToken(): boolean {
    if (typeof this.tokenSource !== "function") return false;
    if (this.#renewAt !== Infinity || this.#token !== undefined) void this.#renew();
    return true;
  }

  close(): void {
    this.#hangUp();
    clearInterval(this.#watchdog);
    WAKE_EVENTS.forEach((name) => globalThis.removeEventListener?.(name, this.#wake, true));
    this.#setState({ status: "closed" });
    [...this.#tasks].forEach((task) => task.fail(closed()));
  }

  async #connect(): Promise<void> {
    this.#hangUp();
    const [attempt, url] = [this.#attempt, new URL(this.url)];
    const failed = async (error?: OwlpostError): Promise<void> => {
      if (attempt !== this.#attempt) return;
      this.#hangUp(true);
      error ??= await explainFailure(url.href);
      if (attempt + 1 === this.#attempt) this.#lost(error);
    };
    // A slow network gets more time at each attempt, and a dead one is still found out soon at first.
    this.#timer = setTimeout(
      () => void failed(new OwlpostError("unreachable", `no connection to ${url.host} in time`)),
      this.#failures % 4 === 3 ? 4 * DIAL_MS : DIAL_MS,
    );
    try {
      if (Date.now() >= this.#renewAt) this.#token = undefined;
      this.#token ??= await this.#fetchToken();
      if (attempt !== this.#attempt) return;
      if (this.#token) url.searchParams.set("access_token", this.#token);
      this.#link = this.dial(url.href, {
        opened: () => this.#opened(),
        heard: (event) => this.#heard(event),
        closed: (isHandover) => {
          if (!this.isOpen && !isHandover) return void failed();
          const cause = isHandover ? "handover" : undefined;
          this.#lost(
            new OwlpostError("disconnected", "the connection has ended", "unknown", cause),
          );
        },
      });
    } catch (cause) {
      await failed(
        new OwlpostError("unreachable", `cannot connect: ${String(cause)}`, "not-stored", cause),
      );
    }
  }

  async #fetchToken(): Promise<string | undefined> {
    const source = this.tokenSource;
    return (typeof source === "function" ? await source() : source)?.trim();
  }

  #opened(): void {
    clearTimeout(this.#timer);
    this.#heardAt = Date.now();
    const waiting = [...this.#tasks];
    this.#setState({ status: "connected" });
    if (typeof this.tokenSource === "function") this.#sendToken();
    waiting.forEach((task) => this.isOpen && this.#tasks.has(task) && task.start());
  }

  #heard(event: Event): void {
    this.#heardAt = Date.now();
    this.#failures = 0;
    if (this.#isSuspect) {
      this.#isSuspect = false;
      clearTimeout(this.#timer);
    }
    // A hidden tab's timers can be a minute late, but its messages are not.
    if (this.#heardAt >= this.#renewAt) void this.#renew();
    if (event.ref === null) this.heartbeatListeners.forEach((listener) => listener());
    this.#routes.get(event.ref ?? 0)?.hear(event);
  }

  #lost(error: OwlpostError): void {
    const wasOpen = this.isOpen;
    this.#hangUp(true);
    const isTokenRefused = error.kind === "unauthenticated";
    if (isTokenRefused) this.#token = undefined;
    const isFinal =
      error.kind === "forbidden" || (isTokenRefused && typeof this.tokenSource !== "function");
    this.#isWaiting = true;
    this.#timer = setTimeout(() => void this.#connect(), backoff(this.#failures++));
    this.#setState({ status: wasOpen ? "reconnecting" : this.state.status, error });
    for (const task of [...this.#tasks]) {
      if (isFinal) task.fail(error);
      else if (wasOpen) task.drop(error);
    }
  }

  #hangUp(isDead = false): void {
    this.#attempt++;
    this.#link?.close(isDead);
    this.#link = undefined;
    this.#isWaiting = this.#isSuspect = false;
    this.#routes.clear();
    clearTimeout(this.#timer);
    clearTimeout(this.#renewal);
  }

  /**
   * Gives the server one heartbeat's time to answer, if it has been silent for so long. Silence alone proves
   * nothing, since it may be this program that has been asleep.
   */
  #check(silenceMs: number): void {
    if (!this.isOpen || this.#isSuspect || Math.abs(Date.now() - this.#heardAt) < silenceMs) return;
    this.#isSuspect = true;
    this.tell({ op: "ping", ref: 0 });
    const silent = new OwlpostError("disconnected", "the server has fallen silent", "unknown");
    this.#timer = setTimeout(() => this.#lost(silent), this.heartbeatMs);
  }

  readonly #wake = (): void => {
    if (this.#isWaiting) void this.#connect();
    else this.#check(0);
  };

  async #renew(): Promise<void> {
    const attempt = this.#attempt;
    [this.#token, this.#renewAt] = [undefined, Infinity];
    // In case the function never returns.
    this.#schedule(4 * DIAL_MS, () => void this.#renew());
    try {
      const token = await this.#fetchToken();
      if (attempt !== this.#attempt) return;
      clearTimeout(this.#renewal);
      this.#token = token;
      this.#sendToken();
    } catch (cause) {
      const why = `the token function has failed: ${String(cause)}`;
      if (attempt === this.#attempt)
        this.#retryToken(new OwlpostError("unauthenticated", why, "not-stored", cause));
    }
  }

  #retryToken(error: OwlpostError): void {
    this.#token = undefined;
    this.#setState({ status: this.state.status, error });
    this.#schedule(backoff(2 + this.#tokenFailures++), () => void this.#renew());
  }

  /** The answer says when the token expires, so this computer's clock need not be right. */
  #sendToken(): void {
    const hear = (event: Event): void => {
      this.forget(ref);
      if (event.event === "error") return this.#retryToken(errorOf(event));
      if (this.#tokenFailures > 0) this.#setState({ status: "connected" });
      this.#tokenFailures = 0;
      if (event.expires_in_seconds !== undefined) this.#renewIn(event.expires_in_seconds * 600);
    };
    const ref = this.#token ? this.ask({ hear }, { op: "token", token: this.#token }) : 0;
  }

  #renewIn(ms: number): void {
    // A timer of more than 24 days would fire at once.
    ms = Math.min(Math.max(ms, 500), 1e9);
    this.#renewAt = Date.now() + ms;
    this.#schedule(ms, () => void this.#renew());
  }

  #schedule(ms: number, action: () => void): void {
    clearTimeout(this.#renewal);
    this.#renewal = setTimeout(action, ms);
  }

  #setState(state: ConnectionState): void {
    this.state = state;
    // Apart, so that a listener can neither break this connection nor find it half changed.
    this.listeners.forEach((listener) => queueMicrotask(() => listener(state)));
  }
}

function closed(): OwlpostError {
  return new OwlpostError("closed", "the client has been closed");
}
