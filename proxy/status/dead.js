// The view of a shared subscription's dead letters.

import { call, poll, route } from "./api.js";
import { confirm } from "./dialog.js";
import { button, fill, forwardPager, href, link, make, name } from "./dom.js";
import { count, time } from "./format.js";
import { MESSAGE_COLUMNS } from "./message-table.js";
import { table } from "./table.js";

const ROWS = 50;

/** @typedef {import("./message-table.js").Message & { died: string, attempts: number, reason: string }} Letter */

/** @param {string} base64 @returns {Uint8Array} */
function decode(base64) {
  return Uint8Array.from(atob(base64), (character) => character.charCodeAt(0));
}

/** @param {any} row @returns {Letter} */
function toLetter({ text, base64, ...row }) {
  const properties = Object.entries(row.properties).map(([key, value]) => [
    key,
    value.base64 ? decode(value.base64) : value,
  ]);
  const bytes = () => (text === undefined ? decode(base64) : new TextEncoder().encode(text));
  return {
    ...row,
    properties: Object.fromEntries(properties),
    isText: text !== undefined,
    text: () => text,
    bytes,
  };
}

const VERBS = {
  redrive: ["Redrive", "redriven", "Each is tried again, with all of its attempts."],
  discard: ["Discard", "discarded", "This cannot be undone."],
};

/** @type {import("./main.js").View} */
export function dead({ query, signal, report }) {
  const [topic, subscription] = [query.get("topic") ?? "", query.get("subscription") ?? ""];
  let total = 0;
  /** @param {keyof VERBS} action @param {number} [message] Without it, all of them. @returns {HTMLButtonElement} */
  const act = (action, message) => {
    const [verb, done, effect] = VERBS[action];
    const ask = () => {
      const which =
        message === undefined ? `all ${count(total, "dead letter")}` : `dead letter ${message}`;
      confirm(
        [`${verb} ${which} of `, name(subscription), " in ", name(topic), "?"],
        [make("p", {}, effect)],
        verb,
        async () => {
          const answer = await call(
            route`topics/${topic}/subscriptions/${subscription}/${action}`,
            { method: "POST", body: { message } },
          );
          return [`${count(answer[done], "dead letter")} of `, name(subscription), ` ${done}.`];
        },
      );
    };
    return message === undefined
      ? button(`${verb} all…`, ask)
      : button(`${verb}…`, ask, `message ${message}`);
  };
  /** @type {import("./table.js").Column<Letter>[]} */
  const columns = [
    ...MESSAGE_COLUMNS,
    {
      title: "Failure",
      cell: ({ reason, attempts, died }) => [
        make("pre", {}, reason),
        make("small", {}, `${count(attempts, "attempt")}, until ${time(died)}`),
      ],
    },
    {
      title: "Actions",
      cell: ({ id }) =>
        make("div", { className: "actions" }, act("redrive", id), act("discard", id)),
    },
  ];
  const [rows, pages] = [
    table(columns, ({ id, died }) => `${id} ${died}`, true),
    make("nav", { className: "pager", ariaLabel: "Pages" }),
  ];
  const [summary, buttons] = [make("span"), [act("redrive"), act("discard")]];
  buttons.forEach((button) => (button.disabled = true));

  /** @param {string | number} after @returns {Promise<Letter[]>} */
  const read = async (after) =>
    (
      await call(route`topics/${topic}/subscriptions/${subscription}/dead?after=${after}`)
    ).dead_letters.map(toLetter);
  const refresh = async () => {
    const found = await read(query.get("after") || 0);
    const [letters, { subscriptions }] = [
      found.slice(0, ROWS),
      await call(route`topics/${topic}/subscriptions?prefix=${subscription}&limit=1`),
    ];
    const last = letters.at(-1)?.id;
    const hasMore = last !== undefined && (found.length > ROWS || (await read(last)).length > 0);
    total = subscriptions[0]?.queue?.dead ?? 0;
    buttons.forEach(
      (button) => (button.disabled = total === 0 && document.activeElement !== button),
    );
    fill(summary, count(total, "dead letter"));
    rows.show(letters, "There are no dead letters here.");
    fill(pages, ...forwardPager("dead", query, "after", hasMore && { after: last }));
  };
  void poll(signal, refresh, report);
  const title = [
    "Dead letters of ",
    name(subscription),
    " in ",
    link(href("topic", { topic }), name(topic)),
  ];
  return {
    title,
    content: [
      make(
        "section",
        {},
        make("div", { className: "controls" }, summary, ...buttons),
        rows.element,
        pages,
      ),
    ],
  };
}
