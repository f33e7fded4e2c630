import { Connection, type ConnectionState, type TokenSource } from "./connection.js";
import { OwlpostError } from "./error.js";
import { Job, Verdicts } from "./job.js";
import { dialSocket } from "./link.js";
import {
  Message,
  encodeMessage,
  type MessageOptions,
  type NewMessage,
  type Payload,
} from "./message.js";
import { Publisher, type Receipt } from "./publisher.js";
import { request } from "./request.js";
import {
  Subscription,
  type Gap,
  type ReadOptions,
  type StartOptions,
  type SubscribeOptions,
} from "./subscription.js";
import { Tabs } from "./tabs.js";
import { CurrentValues, type ValuesOptions } from "./values.js";
import { toFields } from "./wire.js";
import { work, type PullOptions, type WorkOptions } from "./worker.js";

export interface ConnectOptions {
  /** A function is called again before each token expires, and that interrupts nothing. */
  token?: TokenSource;
  /**
   * Tabs of one origin then share one connection, and each subscription. They use each other's tokens, so give a name,
   * such as the user's, if the tabs may differ in that.
   */
  shareTabs?: boolean | string;
  /** A connection that has died in silence is found out within about three of these. The default is 5. */
  heartbeatSeconds?: number;
  /** How long a request is tried before it fails. The default is 30, and the most is 300. */
  timeoutSeconds?: number;
  /** Closes the client. */
  signal?: AbortSignal;
}

export interface RequestOptions {
  signal?: AbortSignal;
}

export interface BatchOptions extends RequestOptions {
  /** The client stores each message once by itself. A key is for a repeat from another run of the program. */
  idempotencyKey?: string;
}

export interface PublishOptions extends MessageOptions, BatchOptions {
  /** Retains it only if its subject's current value is this message, or 0 for none. Otherwise it fails as `conflict`. */
  ifId?: number;
}

export interface BatchReceipt {
  readonly firstId: number;
  readonly lastId: number;
  readonly duplicate: boolean;
}

export interface HistoryOptions extends StartOptions, RequestOptions {
  /** The default is 100. */
  limit?: number;
  /** That of the page before, while current values are read. */
  currentUntil?: number;
}

export interface HistoryPage {
  readonly messages: Message[];
  /** The `from` of the next page. */
  readonly next: number;
  readonly caughtUp: boolean;
  readonly gap?: Gap;
  readonly currentUntil?: number;
}

/** Starts to connect to a proxy's HTTP port, such as `wss://vip.example`. The client can be used at once. */
export function connect(url: string | URL, options: ConnectOptions = {}): Client {
  return new Client(url, options);
}

export class Client {
  readonly #connection: Connection;
  readonly #publisher: Publisher;
  readonly #tabs: Tabs | undefined;

  /** @internal */
  constructor(address: string | URL, options: ConnectOptions) {
    const {
      token,
      shareTabs,
      heartbeatSeconds = 5,
      timeoutSeconds = 30,
      signal,
      ...others
    } = options;
    const url = URL.canParse(address) ? new URL(address) : undefined;
    const [unknown] = Object.keys(others);
    if (!url || !/^(ws|http)s?:$/.test(url.protocol))
      throw invalid(`"${String(address)}" is not a ws:// or wss:// URL`);
    if (unknown) throw invalid(`there is no option "${unknown}"`);
    if (!(heartbeatSeconds >= 1 && heartbeatSeconds <= 300))
      throw invalid("heartbeatSeconds must be from 1 to 300");
    // Well within the time for which a topic remembers an idempotency key.
    if (!(timeoutSeconds > 0 && timeoutSeconds <= 300))
      throw invalid("timeoutSeconds must be above 0, and at most 300");
    if (!globalThis.WebSocket)
      throw new OwlpostError(
        "unsupported",
        "there is no WebSocket here; Node has it from version 22",
      );

    url.protocol = url.protocol.replace("http", "ws");
    url.pathname = url.pathname.replace(/(\/v1\/ws)?\/?$/, "/v1/ws");
    url.hash = "";
    url.searchParams.set("arrays", "true");
    url.searchParams.set("heartbeat_seconds", String(heartbeatSeconds));
    this.#tabs = shareTabs ? new Tabs(`${url.href} ${shareTabs}`) : undefined;
    this.#connection = new Connection(
      url,
      this.#tabs?.dial ?? dialSocket,
      token,
      heartbeatSeconds * 1000,
      timeoutSeconds * 1000,
    );
    this.#publisher = new Publisher(this.#connection);
    signal?.addEventListener("abort", () => this.close());
    if (signal?.aborted) this.close();
  }

  get state(): ConnectionState {
    return this.#connection.state;
  }

  /** Calls `listener` at each change of the state. It returns the function that ends this. */
  onState(listener: (state: ConnectionState) => void): () => void {
    this.#connection.listeners.add(listener);
    return () => void this.#connection.listeners.delete(listener);
  }

  /** Completes once the message is durable. Those of one topic are stored once, in the order of the calls. */
  async publish(topic: string, payload: Payload, options: PublishOptions = {}): Promise<Receipt> {
    const { signal, idempotencyKey, ifId, ...message } = options;
    const fields = encodeMessage(payload, message);
    if (idempotencyKey !== undefined || ifId !== undefined) {
      Object.assign(fields, { op: "publish", idempotency_key: idempotencyKey, if_id: ifId });
    }
    return this.#publisher.publish(topic, fields, signal);
  }

  /** Stores all of the messages or none. Together they may have 1.2 MiB. */
  async publishBatch(
    topic: string,
    batch: readonly NewMessage[],
    { signal, ...options }: BatchOptions = {},
  ): Promise<BatchReceipt> {
    const messages = batch.map(({ payload, ...message }) => encodeMessage(payload, message));
    const { id, duplicate } = await this.#publisher.publish(
      topic,
      { op: "batch", messages, ...toFields(options) },
      signal,
    );
    return { firstId: id, lastId: id + batch.length - 1, duplicate };
  }

  /** Waits until few enough messages await their receipts. Await it in a loop that does not await each publish. */
  room(): Promise<void> {
    return this.#publisher.room();
  }

  /** Attaches to the durable subscription `name`, which has one holder at a time. */
  subscribe(topic: string, name: string, options: SubscribeOptions = {}): Subscription {
    if (typeof name !== "string")
      throw invalid("a subscription needs a name; use read() to have none");
    if ((options.mode as string) === "shared")
      throw invalid("use work() or pull() for a shared subscription");
    return new Subscription(this.#connection, { topic, subscription: name }, options, !!this.#tabs);
  }

  /** Follows a topic, and leaves nothing behind on the server. */
  read(topic: string, options: ReadOptions = {}): Subscription {
    return new Subscription(this.#connection, { topic }, options);
  }

  /** Keeps a map of the topic's current values up to date. Presence is such values. */
  values(topic: string, options: ValuesOptions = {}): CurrentValues {
    return new CurrentValues(this.#connection, topic, options);
  }

  /**
   * Calls `handle` for messages of the shared subscription `name`. If it returns, the message is acked, and if it
   * throws, that is tried again. Once the signal has aborted, this completes when the running calls have.
   */
  work(
    topic: string,
    name: string,
    handle: (job: Job) => unknown,
    options: WorkOptions = {},
  ): Promise<void> {
    return work(this.#connection, { topic, subscription: name }, handle, options);
  }

  /** Leases messages of a shared subscription once. Give each a verdict, or extend it, before its lease ends. */
  async pull(
    topic: string,
    name: string,
    { signal, ...options }: PullOptions = {},
  ): Promise<Job[]> {
    const [connection, names] = [this.#connection, { topic, subscription: name }];
    const deadline = Date.now() + connection.timeoutMs + 1000 * (options.waitSeconds ?? 0);
    const { messages } = await request(
      connection,
      { op: "pull", ...toFields(options), ...names },
      signal,
      deadline,
    );
    const verdicts = new Verdicts(connection, names);
    return messages.map((envelope) => new Job(envelope, verdicts));
  }

  async history(topic: string, { signal, ...options }: HistoryOptions = {}): Promise<HistoryPage> {
    const page = await request(
      this.#connection,
      { op: "history", ...toFields(options), topic },
      signal,
    );
    const messages = page.messages.map((envelope) => new Message(envelope));
    return {
      messages,
      next: page.next,
      caughtUp: page.caught_up,
      gap: page.gap,
      currentUntil: page.current_until,
    };
  }

  /** The subject's current value, if it has one. */
  async get(
    topic: string,
    subject: string,
    { signal, ...options }: RequestOptions = {},
  ): Promise<Message | undefined> {
    try {
      return new Message(
        await request(
          this.#connection,
          { op: "get", ...toFields(options), topic, subject },
          signal,
        ),
      );
    } catch (error) {
      if ((error as OwlpostError).kind === "not-found") return undefined;
      throw error;
    }
  }

  /** Deletes a subscription, with its backlog. */
  async unsubscribe(
    topic: string,
    name: string,
    { signal, ...options }: RequestOptions = {},
  ): Promise<void> {
    try {
      await request(
        this.#connection,
        { op: "unsubscribe", ...toFields(options), topic, subscription: name },
        signal,
      );
    } catch (error) {
      const { kind, outcome } = error as OwlpostError;
      // It was an earlier attempt that deleted it.
      if (kind !== "not-found" || outcome !== "unknown") throw error;
    }
  }

  /** Ends every loop, and fails what has not been answered. To keep the last acks, close their subscriptions first. */
  close(): void {
    if (this.state.status === "closed") return;
    this.#connection.close();
    this.#tabs?.close();
  }
}

function invalid(why: string): OwlpostError {
  return new OwlpostError("invalid", why);
}
