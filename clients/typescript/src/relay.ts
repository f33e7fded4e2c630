// The leading tab's socket, shared among all tabs. Tabs that subscribe to one subscription get one attachment.

import type { Dial, Link } from "./link.js";
import { LAST_EVENTS, type Command, type Event } from "./wire.js";

/** How long a stream that has resumed waits for the other tabs that had it. A hidden tab's timers take a second. */
const REJOIN_MS = 3000;

/** The most, in characters, that is kept of a stream's unacknowledged messages for a tab that may join. */
const MAX_KEPT_SIZE = 4 << 20;

/** A tab's link, and its own reference for a command. */
export type Address = [link: string, ref: number | null];

export interface RelayListener {
  opened(link: string): void;
  heard(to: Address[], event: Partial<Event>): void;
  closed(link: string, isHandover: boolean): void;
  countTabs(): number;
}

interface Member {
  address: Address;
  credit: number;
}

/** One command on the socket, and the tabs that wait for its events. */
interface Route {
  ref: number;
  members: Set<Member>;
  isStream: boolean;
  credit: number;
  /** If other tabs can join: the subscription, and the options that they must have too. */
  name?: string;
  options?: string;
  /** What a tab that joins is told: the greeting, and the events since the last ack. Its own acks will cover those. */
  greeting?: Event;
  isCaughtUp?: boolean;
  events: Event[];
  size: number;
  acked: number;
  /** While it waits for tabs to rejoin, it keeps all events and gets no more credit. */
  isWaiting?: boolean;
  hasResumer?: boolean;
}

export class Relay {
  /** Each link's commands that are under way, by its own references. */
  readonly #links = new Map<string, Map<unknown, [Route, Member]>>();
  readonly #routes = new Map<number, Route>();
  readonly #shared = new Map<string | undefined, Route>();
  #socket: Link | undefined;
  #isOpen = false;
  #lastRef = 0;
  readonly #madeAt = Date.now();

  constructor(
    readonly dial: Dial,
    readonly listener: RelayListener,
  ) {}

  open(link: string, url: string): void {
    this.#links.set(link, new Map());
    if (this.#isOpen) return this.listener.opened(link);
    this.#socket ??= this.dial(url, {
      opened: () => {
        this.#isOpen = true;
        this.#links.forEach((_, link) => this.listener.opened(link));
      },
      heard: (event) => this.#hear(event),
      closed: () => this.close(),
    });
  }

  send(link: string, command: Command): void {
    const commands = this.#links.get(link);
    if (!commands || !this.#isOpen) return this.listener.closed(link, true);
    const { op, ref = 0, credit = 0, resume, label, ...rest } = command;
    if (op === "credit" || op === "detach") {
      const [route, member] = commands.get(ref) ?? [];
      if (!route || !member) return;
      if (op === "detach") return this.#leave(route, member);
      member.credit += command.bytes as number;
      return this.#grant(route);
    }
    const acked = op === "ack" && this.#shared.get(JSON.stringify([rest.topic, rest.subscription]));
    if (acked) {
      acked.acked = Math.max(acked.acked, parseInt(rest.event_id as string));
      forget(acked);
    }
    const member: Member = { address: [link, ref], credit: credit as number };
    const canShare =
      op === "subscribe" && rest.subscription !== undefined && rest.mode !== "shared";
    const name = canShare ? JSON.stringify([rest.topic, rest.subscription]) : undefined;
    const options = canShare ? JSON.stringify(Object.entries(rest).sort()) : undefined;
    let route = this.#shared.get(name);
    if (!route) {
      route = {
        ref: ++this.#lastRef,
        members: new Set(),
        isStream: op === "subscribe",
        credit: member.credit,
        events: [],
        size: 0,
        acked: 0,
        name,
        options,
      };
      this.#routes.set(route.ref, route);
      if (name) this.#shared.set(name, route);
      if (name && resume) {
        const resumed = route;
        resumed.isWaiting = true;
        setTimeout(() => this.#stopWaiting(resumed), REJOIN_MS);
      }
      this.#tell({ ...command, resume, label, ref: route.ref });
    } else if (route.options !== options) {
      const message = "another tab holds this subscription with other options";
      return this.listener.heard([member.address], {
        event: "error",
        error: "busy",
        message,
        outcome: "not-stored",
      });
    } else if (route.greeting) {
      const { event_id, next_id } = route.greeting;
      const mark = route.isCaughtUp ? [{ event: "caught-up", event_id, last_id: next_id - 1 }] : [];
      const events = [{ ...route.greeting, joined: true }, ...mark, ...route.events];
      events.forEach((event) => this.listener.heard([member.address], event));
      member.credit -= route.events.reduce((sum, { bytes = 0 }) => sum + bytes, 0);
    }
    route.hasResumer ||= !!resume;
    route.members.add(member);
    commands.set(ref, [route, member]);
    if (route.isWaiting && route.members.size >= this.listener.countTabs())
      this.#stopWaiting(route);
  }

  has(link: string): boolean {
    return this.#links.has(link);
  }

  /** Ends the links that `isGone` picks. */
  drop(isGone: (link: string) => boolean): void {
    for (const [link, commands] of this.#links) {
      if (!isGone(link)) continue;
      commands.forEach(([route, member]) => this.#leave(route, member));
      this.#links.delete(link);
      this.listener.closed(link, true);
    }
    if (this.#links.size === 0) this.close();
  }

  /** Ends the socket and every link. The next that is opened dials again. */
  close(isHandover = false): void {
    this.#socket?.close();
    [this.#socket, this.#isOpen] = [undefined, false];
    this.#links.forEach((_, link) => this.listener.closed(link, isHandover));
    [this.#links, this.#routes, this.#shared].forEach((map) => map.clear());
  }

  #leave(route: Route, member: Member): void {
    if (route.members.size > 1) {
      route.members.delete(member);
      this.#links.get(member.address[0])?.delete(member.address[1]);
      this.listener.heard([member.address], { event: "detached" });
      this.#grant(route);
    } else {
      this.#unshare(route);
      this.#tell({ op: "detach", ref: route.ref });
    }
  }

  #stopWaiting(route: Route): void {
    route.isWaiting = false;
    if (this.#routes.has(route.ref)) this.#grant(route);
  }

  #unshare(route: Route): void {
    if (this.#shared.get(route.name) === route) this.#shared.delete(route.name);
  }

  /** A stream goes at the pace of its slowest tab. */
  #grant(route: Route): void {
    const bytes = Math.min(...[...route.members].map(({ credit }) => credit)) - route.credit;
    if (bytes <= 0 || route.isWaiting) return;
    route.credit += bytes;
    this.#tell({ op: "credit", ref: route.ref, bytes });
  }

  #tell(command: Command): void {
    this.#socket?.send(JSON.stringify(command));
  }

  #hear(event: Event): void {
    if (event.ref === null) {
      return this.listener.heard(
        [...this.#links.keys()].map((link) => [link, null]),
        event,
      );
    }
    const route = this.#routes.get(event.ref);
    if (!route) return;
    const members = [...route.members];
    // It is the last leader's socket that holds the subscription.
    if (
      event.error === "busy" &&
      route.name &&
      (route.hasResumer || Date.now() - this.#madeAt < 2 * REJOIN_MS)
    )
      event.event = "interrupted";
    if (!route.isStream || LAST_EVENTS.test(event.event)) {
      this.#routes.delete(route.ref);
      this.#unshare(route);
      members.forEach(({ address: [link, ref] }) => this.#links.get(link)?.delete(ref));
      // It is the next leader that has replaced this one. With this event id the tabs would count as killed.
      if (event.reason === "replaced") delete event.event_id;
    } else if (event.event === "attached" || event.event === "standby") {
      route.greeting = { ...event };
    } else {
      if (event.event === "used")
        [route, ...members].forEach((account) => (account.credit -= event.bytes));
      if (route.name) {
        route.events.push(event);
        route.size += sizeOf(event);
        forget(route);
      }
    }
    this.listener.heard(
      members.map(({ address }) => address),
      event,
    );
  }
}

function sizeOf({ text, base64 }: Event): number {
  return 256 + ((text ?? base64)?.length ?? 0);
}

/** Drops the events that a tab which joins does not need, or that there is no room for. */
function forget(route: Route): void {
  const { events, greeting } = route;
  let count = 0;
  for (const event of events) {
    const isNeeded = event.event === "message" && event.id > route.acked;
    if (!greeting || route.isWaiting || (isNeeded && route.size <= MAX_KEPT_SIZE)) break;
    [count, route.size] = [count + 1, route.size - sizeOf(event)];
    route.isCaughtUp ||= event.event === "caught-up";
    if (event.event_id)
      [greeting.event_id, greeting.next_id] = [
        event.event_id,
        (event.id ?? event.last_id ?? event.last) + 1,
      ];
  }
  events.splice(0, count);
}
