// A topic's subscriptions, with their holders, standbys and workers.

import { call, route } from "./api.js";
import { confirm } from "./dialog.js";
import { badge, button, field, fill, forwardPager, href, link, make, name } from "./dom.js";
import { TIME_UNITS, count, measure, time, whole } from "./format.js";
import { table } from "./table.js";

const ROWS = 50;

/** @typedef {import("./api.js").Subscription} Subscription */
/** @typedef {import("./dom.js").Child} Child */

/** @param {Subscription} row @returns {Child[]} */
function holder({ queue, mode, label, peer, standbys }) {
  if (queue) {
    const figures = `${count(queue.workers, "worker")}, ${count(queue.leases, "lease")}, ${whole(queue.retries)} to retry`;
    return [
      badge("shared", queue.workers > 0 ? "good" : "plain"),
      " ",
      figures,
      queue.oldest && make("small", {}, "Oldest: ", queue.oldest),
    ];
  }
  const more = [peer, standbys > 0 && count(standbys, "standby")].filter(Boolean).join(", ");
  return [
    badge(mode ?? "free", mode ? "good" : "plain"),
    " ",
    label && name(label),
    more && make("small", {}, more),
  ];
}

/** @param {string} topic @param {Subscription} row @returns {void} */
function seek(topic, { subscription, acked, backlog }) {
  const to = make("input", { required: true, placeholder: "An id, a time, earliest or latest" });
  const effect = `It has acked up to ${whole(acked)}, with ${count(backlog, "message")} waiting. Whatever comes before the new position is passed over. A time with no zone is in UTC.`;
  const question = ["Seek ", name(subscription), " of ", name(topic), "?"];
  confirm(question, [make("p", {}, effect), field("Next message", to)], "Seek", async () => {
    const after = await call(route`topics/${topic}/subscriptions/${subscription}/seek`, {
      method: "POST",
      body: { to: to.value.trim() },
    });
    const when = after.time ? `, the first from ${time(after.time)}` : "";
    return [
      name(subscription),
      ` goes on at message ${after.acked + 1}${when}. It passed over ${count(after.passed_over ?? 0, "message")}, and was at ${acked + 1}.`,
    ];
  });
}

/** @param {string} topic @param {Subscription} row @returns {void} */
function unsubscribe(topic, { subscription, backlog, queue }) {
  const lost = `${count(backlog, "waiting message")}${queue ? ` and ${count(queue.dead, "dead letter")}` : ""}`;
  const question = ["Delete the subscription ", name(subscription), " of ", name(topic), "?"];
  confirm(
    question,
    [make("p", {}, `It loses ${lost}, and whoever holds it is stopped.`)],
    "Unsubscribe",
    async () => {
      await call(route`topics/${topic}/subscriptions/${subscription}`, { method: "DELETE" });
      return ["Deleted the subscription ", name(subscription), `, with ${lost}.`];
    },
  );
}

/** @param {string} topic @param {URLSearchParams} query @returns {{ content: HTMLElement[], refresh: () => Promise<void> }} */
export function subscriptions(topic, query) {
  /** A button outlives the figures that it was made with. @type {Map<string, Subscription>} */
  let latest = new Map();
  /** @param {string} text @param {typeof seek} act @param {Subscription} row */
  const action = (text, act, row) =>
    button(text, () => act(topic, latest.get(row.subscription) ?? row), row.subscription);
  const rows = table(
    [
      { title: "Subscription", cell: (/** @type {Subscription} */ row) => name(row.subscription) },
      { title: "Held by", cell: holder },
      {
        title: "Filters",
        cell: ({ filters, filter_count }) => [
          ...filters.map((filter) => make("div", {}, name(filter))),
          filter_count > filters.length && `and ${filter_count - filters.length} more`,
        ],
      },
      { title: "Backlog", isNumber: true, cell: (row) => whole(row.backlog) },
      {
        title: "Age",
        isNumber: true,
        cell: (row) =>
          row.backlog_age_seconds !== null && measure(row.backlog_age_seconds, TIME_UNITS),
      },
      {
        title: "Dead",
        isNumber: true,
        cell: ({ subscription, queue }) =>
          queue && link(href("dead", { topic, subscription }), count(queue.dead, "letter")),
      },
      {
        title: "Actions",
        cell: (row) =>
          make(
            "div",
            { className: "actions" },
            action("Seek…", seek, row),
            action("Unsubscribe…", unsubscribe, row),
          ),
      },
    ],
    (row) => row.subscription,
  );
  const prefix = make("input", { type: "search", value: query.get("prefix") ?? "" });
  const form = make(
    "form",
    { className: "controls" },
    field("Starts with", prefix),
    make("button", {}, "Find"),
  );
  form.onsubmit = (event) => {
    event.preventDefault();
    location.hash = href("topic", { topic, prefix: prefix.value });
  };
  const pages = make("nav", { className: "pager", ariaLabel: "Pages" });
  const refresh = async () => {
    const [start, after] = [query.get("prefix") ?? "", query.get("after") ?? ""];
    /** @type {{ subscriptions: Subscription[] }} */
    const { subscriptions } = await call(
      route`topics/${topic}/subscriptions?prefix=${start}&after=${after}&limit=${ROWS + 1}`,
    );
    latest = new Map(subscriptions.map((row) => [row.subscription, row]));
    rows.show(
      subscriptions.slice(0, ROWS),
      start || after ? "There are no such subscriptions." : "The topic has no subscriptions.",
    );
    fill(
      pages,
      ...forwardPager(
        "topic",
        query,
        "after",
        subscriptions.length > ROWS && { after: subscriptions[ROWS - 1].subscription },
      ),
    );
  };
  return { content: [form, rows.element, pages], refresh };
}
