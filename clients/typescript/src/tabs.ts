// Elects the tab that has the socket, and gives each tab a link by way of that one.
//
// A lock would not do: a frozen tab keeps its locks, and a page on plain HTTP has none. So the leader says each second
// that it is there. A hidden tab's repeating timers can be a minute late, and so it is asked before it is replaced.

import { dialSocket, type Dial, type LinkListener } from "./link.js";
import { Relay, type Address } from "./relay.js";
import { randomId, type Command, type Event } from "./wire.js";

const TICK_MS = 1000;

/** How long a new tab waits for a leader's answer. */
const FIRST_TICK_MS = 250;

/** After so many ticks of silence, a leader is replaced, and a follower is left behind. */
const LEADER_TICKS = 4;
const FOLLOWER_TICKS = 6;

const PAUSE_EVENTS = ["pagehide", "freeze"];

type Note =
  | { kind: "lead" | "resign"; rank: string }
  | { kind: "hello" | "ask" }
  | { kind: "here"; tab: string }
  | { kind: "open" | "send" | "close" | "fail"; rank: string; link: string; text: string }
  | { kind: "opened" | "closed"; link: string; isHandover?: boolean }
  | { kind: "event"; to: Address[]; event: Partial<Event> };

export class Tabs {
  readonly #id = randomId();
  readonly #channel: BroadcastChannel;
  /** The leader's: when it took the lead, and its id. Of two leaders the higher stays. */
  #rank = "";
  #relay: Relay | undefined;
  #silence = LEADER_TICKS - 1;
  readonly #followers = new Map<string, number>();
  #links = 0;
  #link: { name: string; url: string; listener: LinkListener } | undefined;
  #timer: ReturnType<typeof setTimeout>;

  constructor(name: string) {
    this.#channel = new BroadcastChannel(`owlpost 1 ${name}`);
    this.#channel.onmessage = ({ data }: MessageEvent<Note>) => this.#hear(data);
    PAUSE_EVENTS.forEach((name) => globalThis.addEventListener?.(name, this.#pause, true));
    this.#post({ kind: "hello" });
    this.#timer = setTimeout(() => this.#tick(), FIRST_TICK_MS);
  }

  readonly dial: Dial = (url, listener) => {
    const link = (this.#link = { name: `${this.#id} ${++this.#links}`, url, listener });
    this.#tellLeader("open", url);
    return {
      send: (json) => this.#link === link && this.#tellLeader("send", json),
      close: (isDead) => {
        if (this.#link !== link) return;
        this.#tellLeader(isDead ? "fail" : "close");
        this.#link = undefined;
      },
    };
  };

  close(): void {
    this.#pause();
    clearTimeout(this.#timer);
    PAUSE_EVENTS.forEach((name) => globalThis.removeEventListener?.(name, this.#pause, true));
    this.#channel.onmessage = null;
    // After the notes that are still on their way to this tab itself.
    setTimeout(() => this.#channel.close());
  }

  readonly #pause = (): void => {
    const [rank, wasLeader] = [this.#rank, !!this.#relay];
    this.#tellLeader("close");
    this.#follow("");
    if (wasLeader) this.#channel.postMessage({ kind: "resign", rank });
  };

  #tick(): void {
    this.#timer = setTimeout(() => this.#tick(), TICK_MS);
    if (!this.#relay) {
      if (++this.#silence >= LEADER_TICKS) this.#lead();
      else if (this.#silence > 1) this.#post({ kind: "ask" });
      return;
    }
    for (const [tab, ticks] of this.#followers) {
      this.#followers.set(tab, ticks + 1);
      if (ticks < FOLLOWER_TICKS) continue;
      this.#followers.delete(tab);
      this.#relay.drop((link) => link.startsWith(`${tab} `));
    }
    this.#post({ kind: "lead", rank: this.#rank });
  }

  #lead(): void {
    // The clock may have been set back since the last leader took the lead.
    const time = Math.max(Date.now(), (parseInt(this.#rank) || 0) + 1);
    const rank = `${String(time).padStart(16, "0")} ${this.#id}`;
    this.#follow(rank);
    this.#relay = new Relay(dialSocket, {
      opened: (link) => this.#post({ kind: "opened", link }),
      heard: (to, event) => this.#post({ kind: "event", to, event }),
      closed: (link, isHandover) => this.#post({ kind: "closed", link, isHandover }),
      countTabs: () => this.#followers.size,
    });
    this.#post({ kind: "lead", rank });
  }

  #follow(rank: string): void {
    const [link, hadLeader] = [this.#link, this.#rank !== ""];
    this.#relay?.close(true);
    this.#followers.clear();
    [this.#rank, this.#relay, this.#silence] = [rank, undefined, 0];
    if (link && !hadLeader)
      return queueMicrotask(() => this.#link === link && this.#tellLeader("open", link.url));
    this.#link = undefined;
    link?.listener.closed(true);
  }

  #tellLeader(kind: "open" | "send" | "close" | "fail", text = ""): void {
    if (this.#link && this.#rank)
      this.#post({ kind, rank: this.#rank, link: this.#link.name, text });
  }

  /** Every tab hears it, and this one too, unless it is only for this one. */
  #post(note: Note): void {
    const isOwn = (link: string): boolean => link.startsWith(`${this.#id} `);
    const staysHere =
      this.#relay &&
      (note.kind === "event"
        ? note.to.every(([link]) => isOwn(link))
        : "link" in note && isOwn(note.link));
    if (!staysHere) this.#channel.postMessage(note);
    queueMicrotask(() => this.#channel.onmessage && this.#hear(note));
  }

  #hear(note: Note): void {
    const [link, relay] = [
      this.#link,
      "rank" in note && note.rank === this.#rank ? this.#relay : undefined,
    ];
    switch (note.kind) {
      case "lead":
        if (note.rank > this.#rank) this.#follow(note.rank);
        if (note.rank !== this.#rank) return this.#hear({ kind: "hello" });
        this.#silence = 0;
        return this.#post({ kind: "here", tab: this.#id });
      case "ask":
        // A frozen tab may still get notes, but neither timers nor its socket's messages.
        return void setTimeout(() => this.#hear({ kind: "hello" }));
      case "hello":
        return this.#relay && this.#post({ kind: "lead", rank: this.#rank });
      case "resign":
        return note.rank === this.#rank ? this.#lead() : undefined;
      case "here":
        return void (this.#relay && this.#followers.set(note.tab, 0));
      case "open":
        if (relay) this.#followers.set(note.link.slice(0, note.link.indexOf(" ")), 0);
        return relay?.open(note.link, note.text);
      case "send":
        return relay?.send(note.link, JSON.parse(note.text) as Command);
      case "fail":
        return relay?.has(note.link) ? relay.close() : undefined;
      case "close":
        return relay?.drop((link) => link === note.link);
      case "opened":
        return note.link === link?.name ? link.listener.opened() : undefined;
      case "closed":
        if (note.link !== link?.name) return;
        this.#link = undefined;
        return link.listener.closed(note.isHandover);
      case "event":
        for (const [name, ref] of note.to) {
          if (name === link?.name) link.listener.heard({ ...note.event, ref } as Event);
        }
    }
  }
}
