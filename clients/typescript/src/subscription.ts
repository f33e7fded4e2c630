// A reader's or a subscription's messages, which wait here in a bounded buffer until the application takes them.

import { Acks } from "./acks.js";
import type { Connection } from "./connection.js";
import { OwlpostError } from "./error.js";
import { Message, encodeMessage, type NewMessage } from "./message.js";
import { Stream } from "./stream.js";
import { toFields, type Event, type Fields } from "./wire.js";

const BUFFER_BYTES = 1 << 20;

/** The proxy says how much credit it has used each time that this much has added up. */
const MARK_BYTES = 64 << 10;

/** Where to begin. It counts only for a reader and for a new subscription. */
export interface StartOptions {
  /** The default is the earliest message. A number is an id. */
  from?: "earliest" | "latest" | "current" | number | Date;
  /** Begins with this many of the newest messages. */
  last?: number;
  /** Only the subjects that one of these matches, such as `paid/+`. */
  filters?: readonly string[];
}

/** Messages that were passed over, because of a bound or retention. */
export interface Gap {
  readonly first: number;
  readonly last: number;
}

export type SubscriptionStatus = "attaching" | "attached" | "standby" | "interrupted" | "closed";

export interface ReadOptions extends StartOptions {
  /** Goes on after the message that had this `checkpoint`. */
  checkpoint?: string;
  /** Closes it. The loop over its messages then ends without an error. */
  signal?: AbortSignal;
  /** These two are called in their place among the messages, as the loop gets there. */
  onGap?: (gap: Gap) => void;
  /** All that was waiting has been taken, up to `lastId`. */
  onCaughtUp?: (lastId: number) => void;
  onStatus?: (status: SubscriptionStatus, error?: OwlpostError) => void;
}

export interface SubscribeOptions extends ReadOptions {
  /** What to do if the subscription is missing, or held. The default is `create-or-attach`. */
  mode?: "create" | "attach" | "create-or-attach" | "kill" | "standby" | "admin";
  /**
   * Whether to attach again by itself after an interruption. It does by default, except in the modes `kill` and
   * `admin`. A holder that has been killed never does.
   */
  resume?: boolean;
  label?: string;
  /** The most messages that may be unacknowledged. */
  window?: number;
  /** Of a backlog, only the newest this many are delivered. */
  bound?: number;
  /** The subscription is deleted once it has had no holder for this long. */
  expirySeconds?: number;
  /** A message that is retained while the subscription has a holder. */
  presence?: NewMessage & { subject: string };
  /** A message that is published when the holder departs. */
  will?: NewMessage;
  /** How long after a lost connection the holder departs. */
  graceSeconds?: number;
}

/** A message as a reader or a subscription gets it. */
export class Delivery extends Message {
  /** Opaque text, by which a later reader or holder can go on after this message. */
  readonly checkpoint: string;
  readonly #acks: Acks | undefined;

  /** @internal */
  constructor(
    event: Event,
    /** The number of the attachment, as `EPOCH.COUNTER`. A later holder's is higher. */
    readonly fence: string,
    /** How many messages were passed over just before it. */
    readonly skipped: number,
    acks: Acks | undefined,
  ) {
    super(event);
    this.checkpoint = event.event_id ?? "";
    this.#acks = acks;
  }

  /** Acknowledges this message and all before it. For a reader it does nothing. */
  ack(): void {
    this.#acks?.add(this.id, this.checkpoint);
  }
}

/** A message, or what is to be done once the application has taken all before it. */
type Item = Delivery | (() => void);

/** Loop over it with `for await`. Leaving the loop closes it. */
export class Subscription implements AsyncIterableIterator<Delivery> {
  status: SubscriptionStatus = "attaching";
  /** Completes once it has first attached, or is waiting as a standby. */
  readonly attached: Promise<void>;
  readonly #stream: Stream;
  readonly #acks: Acks | undefined;
  readonly #options: ReadOptions;
  #settle: (error?: OwlpostError) => void = () => {};
  #items: Item[] = [];
  #taken = 0;
  #waiters: (() => void)[] = [];
  /** The credit that the buffer stands for, as far as the proxy has told. */
  #usedBytes = 0;
  #hasUnmarked = false;
  #fence = "";
  #lastId = 0;
  #skipped = 0;
  readonly #jumpsOnlyByTabs: boolean;
  /** Whether the next attachment should go on where the last has ended. */
  #isContinuous = false;
  #closing: Promise<void> | undefined;

  /** @internal */
  constructor(
    connection: Connection,
    names: Fields,
    options: SubscribeOptions,
    sharesTabs = false,
  ) {
    const { signal, checkpoint, onGap, onCaughtUp, onStatus, resume, presence, will, ...rest } =
      options;
    const message = (given?: NewMessage): Fields | undefined => {
      if (!given) return undefined;
      const { payload, ...others } = given;
      return encodeMessage(payload, others);
    };
    const mode = rest.mode ?? (names.subscription === undefined ? undefined : "create-or-attach");
    const resumes = ({ cause }: OwlpostError): boolean =>
      (sharesTabs && (cause === "handover" || cause === "replaced")) ||
      (resume ?? (mode !== "kill" && mode !== "admin"));
    // The cursor of a filtered subscription also moves by itself.
    this.#jumpsOnlyByTabs = sharesTabs && !rest.filters;
    const fields = {
      mode,
      presence: message(presence),
      will: message(will),
      caught_up: !!onCaughtUp,
    };
    this.#options = { signal, onGap, onCaughtUp, onStatus };
    this.#acks = names.subscription === undefined ? undefined : new Acks(connection, names);
    this.#stream = new Stream(
      connection,
      { op: "subscribe", ...toFields(rest), ...names, ...fields },
      {
        fields: () => ({ credit: BUFFER_BYTES - this.#usedBytes }),
        heard: (event) => this.#hear(event),
        interrupted: (error) => this.#interrupt(error, resumes(error)),
        failed: (error) => this.#end(error),
      },
      checkpoint,
    );
    this.attached = new Promise(
      (resolve, reject) => (this.#settle = (error) => (error ? reject(error) : resolve())),
    );
    // The loop gets the same error, so nobody has to await this.
    this.attached.catch(() => {});
    signal?.addEventListener("abort", this.#abort);
    if (signal?.aborted) this.#abort();
    else this.#stream.open();
  }

  /** @throws `killed`, `deleted` and other final errors once; `interrupted` if it does not resume by itself. */
  async next(): Promise<IteratorResult<Delivery, undefined>> {
    for (;;) {
      const item = this.#items[this.#taken];
      if (item !== undefined) {
        // Shifting each would take time in proportion to the buffer.
        if (++this.#taken * 2 >= this.#items.length)
          [this.#items, this.#taken] = [this.#items.slice(this.#taken), 0];
        if (typeof item !== "function") return { done: false, value: item };
        try {
          item();
        } catch (error) {
          // A loop does not close what has thrown.
          void this.close();
          throw error;
        }
      } else if (this.status === "closed") {
        return { done: true, value: undefined };
      } else if (this.status === "interrupted") {
        throw new OwlpostError("interrupted", "the attachment has ended; call reattach() to go on");
      } else {
        await new Promise<void>((resolve) => this.#waiters.push(resolve));
      }
    }
  }

  async return(): Promise<IteratorResult<Delivery, undefined>> {
    await this.close();
    return { done: true, value: undefined };
  }

  [Symbol.asyncIterator](): this {
    return this;
  }

  /** Goes on after an interruption. If another holder has come meanwhile, the loop gets `killed`. */
  reattach(): void {
    if (this.status !== "interrupted") return;
    this.#setStatus("attaching");
    this.#stream.open();
  }

  /** Waits until the acks so far are durable. It fails as `superseded` after a takeover or a seek. */
  async flush(): Promise<void> {
    await this.#acks?.flush();
  }

  /** Frees the subscription. Acks that are under way are still sent, also after a reconnect. */
  close(): Promise<void> {
    // It waits its turn behind an ack that has only just been given.
    this.#closing ??= this.#fence
      ? Promise.resolve().then(() => this.#detach())
      : this.#stream.close();
    this.#end();
    return this.#closing;
  }

  async #detach(): Promise<void> {
    const { connection } = this.#stream;
    let timer: ReturnType<typeof setTimeout> | undefined;
    const patience = new Promise(
      (resolve) => (timer = setTimeout(resolve, connection.isOpen ? connection.heartbeatMs : 0)),
    );
    await Promise.race([this.flush().catch(() => {}), patience]);
    clearTimeout(timer);
    await this.#stream.close();
  }

  readonly #abort = (): void => void this.close();

  #hear(event: Event): void {
    if (this.status === "closed") return;
    switch (event.event) {
      case "message":
        this.#push(new Delivery(event, this.#fence, this.#skipped, this.#acks));
        [this.#lastId, this.#skipped, this.#hasUnmarked] = [event.id, 0, true];
        return;
      case "used":
        return this.#mark(event.bytes);
      case "gap":
        return this.#skip({ first: event.first, last: event.last });
      case "caught-up":
        this.#lastId = event.last_id;
        return this.#push(() => this.#options.onCaughtUp?.(event.last_id));
      case "position":
        this.#lastId = event.last_id;
        return;
      case "attached":
        // This tab has been frozen, and the others have gone on without it.
        if (
          (event.joined || this.#jumpsOnlyByTabs) &&
          this.#isContinuous &&
          event.next_id > this.#lastId + 1
        ) {
          this.#skip({ first: this.#lastId + 1, last: event.next_id - 1 });
        }
        if (event.next_id <= this.#lastId) this.#push(() => this.#acks?.rewind());
        [this.#fence, this.#lastId, this.#isContinuous] = [event.number, event.next_id - 1, true];
        return this.#setStatus("attached");
      case "standby":
        this.#isContinuous = false;
        return this.#setStatus("standby");
    }
  }

  #skip(gap: Gap): void {
    this.#skipped += gap.last - gap.first + 1;
    this.#lastId = gap.last;
    this.#push(() => this.#options.onGap?.(gap));
  }

  #mark(bytes: number): void {
    this.#usedBytes += bytes;
    this.#hasUnmarked = false;
    this.#push(() => {
      this.#usedBytes -= bytes;
      this.#stream.grant(bytes);
    });
  }

  #interrupt(error: OwlpostError, resumes: boolean): boolean {
    if (this.status === "closed") return false;
    // After a seek, or once a standby has been killed, what is buffered is no longer this holder's to work on.
    if (error.cause === "repositioned" || error.cause === "killed") this.#clear();
    else if (this.#hasUnmarked) this.#mark(MARK_BYTES);
    if (error.cause === "repositioned" || error.cause === "suspended") this.#isContinuous = false;
    this.#setStatus(resumes ? "attaching" : "interrupted", error);
    return resumes;
  }

  #end(error?: OwlpostError): void {
    if (error?.kind !== "damaged") this.#clear();
    if (error && error.kind !== "closed" && this.status !== "closed") {
      this.#push(() => {
        throw error;
      });
    }
    this.#options.signal?.removeEventListener("abort", this.#abort);
    this.#settle(error ?? new OwlpostError("closed", "it was closed before it had attached"));
    this.#setStatus("closed", error);
  }

  #clear(): void {
    [this.#items, this.#taken, this.#usedBytes, this.#hasUnmarked] = [[], 0, 0, false];
  }

  #push(item: Item): void {
    this.#items.push(item);
    this.#wake();
  }

  #wake(): void {
    if (this.#waiters.length > 0) this.#waiters.splice(0).forEach((resolve) => resolve());
  }

  #setStatus(status: SubscriptionStatus, error?: OwlpostError): void {
    if (this.status === "closed") return;
    this.status = status;
    if (status === "attached" || status === "standby") this.#settle();
    queueMicrotask(() => this.#options.onStatus?.(status, error));
    this.#wake();
  }
}
