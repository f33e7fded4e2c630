// The view of a topic's messages: the newest as they come, or a page from an id or a time. It makes no subscription.

import { poll } from "./api.js";
import { badge, field, fill, forwardPager, href, link, make, name, section } from "./dom.js";
import { explain } from "./format.js";
import { MESSAGE_COLUMNS } from "./message-table.js";
import { publishForm } from "./publish.js";
import { client } from "./session.js";
import { table } from "./table.js";
import { topicTabs } from "./topic.js";

const ROWS = 50;

/** A busier topic is looked at again from its newest messages, rather than followed message by message. */
const MAX_PER_RENDER = 500;
const RENDER_MS = 200;

/** @typedef {import("../owlpost.js").Message} Message */
/** @typedef {import("./main.js").Context} Context */
/** @typedef {ReturnType<typeof table<import("./message-table.js").Message>>} Rows */

/**
 * Reads one page. It has `next` only if a message follows, so that no page is empty.
 * @param {string} topic
 * @param {{ from: string | number, filters: string[] | undefined, currentUntil?: number, signal: AbortSignal }} options
 * @returns {Promise<{ messages: Message[], next?: number, currentUntil?: number }>}
 */
export async function readPage(topic, { from, currentUntil, ...options }) {
  const areValues = from === "current" || currentUntil !== undefined;
  /** @type {Message[]} */
  const messages = [];
  for (;;) {
    // The server reads any time that the command does.
    const [start, limit] = [/** @type {number} */ (from), Math.max(1, ROWS - messages.length)];
    const page = await client.history(topic, { ...options, from: start, currentUntil, limit });
    if (messages.length === ROWS && page.messages.length > 0)
      return { messages, next: start, currentUntil };
    messages.push(...page.messages);
    [from, currentUntil] = [page.next, page.currentUntil];
    if (areValues ? currentUntil === undefined : page.caughtUp) return { messages };
  }
}

/** @param {URLSearchParams} query @returns {string[] | undefined} */
export function filtersOf(query) {
  const filter = query.get("filter");
  return filter ? [filter] : undefined;
}

/** @param {Context} context @param {string} topic @param {Rows} rows @param {HTMLElement} status @returns {Promise<void>} */
async function follow({ query, signal, report }, topic, rows, status) {
  /** @type {Message[]} */
  let newest = [];
  let [arrived, isLoaded] = [0, false];
  /** @type {import("../owlpost.js").ReadOptions["onStatus"]} */
  const onStatus = (now, error) => {
    if (now === "attached") fill(status, badge("Following", "good"));
    else if (now === "attaching")
      fill(status, badge("Reconnecting", "bad"), " ", error && explain(error));
    else if (error) fill(status, badge("Stopped", "bad"));
  };
  const timer = setInterval(() => {
    if (isLoaded) rows.show(newest.toReversed(), "There are no such messages yet.");
    arrived = 0;
  }, RENDER_MS);
  signal.addEventListener("abort", () => clearInterval(timer));
  fill(status, badge("Connecting", "plain"));
  while (!signal.aborted) {
    try {
      const onCaughtUp = () => (isLoaded = true);
      for await (const message of client.read(topic, {
        last: ROWS,
        filters: filtersOf(query),
        signal,
        onStatus,
        onCaughtUp,
      })) {
        if (isLoaded && message.id <= (newest.at(-1)?.id ?? 0)) continue;
        newest = [...newest.slice(1 - ROWS), message];
        if (++arrived > MAX_PER_RENDER) break;
      }
    } catch (error) {
      if (/** @type {{ kind?: string }} */ (error).kind !== "deleted") return report(error);
      newest = [];
    }
    await new Promise((resolve) => setTimeout(resolve, 5 * RENDER_MS));
  }
}

/** @type {import("./main.js").View} */
export function messages(context) {
  const { query, signal, report } = context;
  const [topic, start] = [query.get("topic") ?? "", query.get("from") ?? ""];
  const from = make("input", {
    id: "from",
    value: start,
    placeholder: "An id, a time or earliest",
  });
  const filter = make("input", {
    id: "filter",
    value: query.get("filter") ?? "",
    placeholder: "paid/+",
  });
  const status = make(
    "output",
    { id: "stream" },
    start && link(href("messages", { topic, filter: filter.value }), "Follow the newest"),
  );
  const form = make(
    "form",
    { className: "controls" },
    field("From", from),
    field("Filter", filter),
    make("button", {}, "Show"),
    status,
  );
  form.onsubmit = (event) => {
    event.preventDefault();
    location.hash = href("messages", { topic, from: from.value.trim(), filter: filter.value });
  };
  const [rows, pages] = [
    table(MESSAGE_COLUMNS, ({ id }) => id, true),
    make("nav", { className: "pager", ariaLabel: "Pages" }),
  ];
  const loaded = new AbortController();
  const load = async () => {
    const { messages, next } = await readPage(topic, {
      from: start,
      filters: filtersOf(query),
      signal,
    });
    const first = messages[0]?.id ?? 1;
    if (!query.has("back") && !query.get("filter") && first > 1 && start !== "earliest")
      query.set("back", String(Math.max(1, first - ROWS)));
    rows.show(messages, "There are no such messages.");
    fill(pages, ...forwardPager("messages", query, "from", next !== undefined && { from: next }));
    report();
    // A page with a next one can no longer change.
    if (next !== undefined) loaded.abort();
  };
  if (start) void poll(AbortSignal.any([signal, loaded.signal]), load, report);
  else void follow(context, topic, rows, status);
  return {
    title: [name(topic)],
    content: [
      topicTabs(topic, "messages"),
      section("Publish", publishForm(topic)),
      make("section", {}, form, rows.element, pages),
    ],
  };
}
