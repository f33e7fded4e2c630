// The view of one topic: its figures, its retention and its subscriptions.

import { call, newKey, poll, route } from "./api.js";
import { charts } from "./chart.js";
import { confirm } from "./dialog.js";
import { button, facts, field, fill, href, link, make, name, section } from "./dom.js";
import { SIZE_UNITS, TIME_UNITS, count, measure, whole } from "./format.js";
import { subscriptions } from "./subscriptions.js";
import { record } from "./survey.js";

/** @typedef {import("./api.js").Topic} Topic */

/** @param {string} topic @param {string} current @returns {HTMLElement} */
export function topicTabs(topic, current) {
  const tabs = [
    ["topic", "Overview"],
    ["messages", "Messages"],
    ["values", "Current values"],
  ];
  const tab = (/** @type {string[]} */ [view, title]) =>
    make(
      "a",
      { href: href(view, { topic }), ariaCurrent: view === current ? "page" : null },
      title,
    );
  return make("nav", { className: "tabs", ariaLabel: "This topic" }, ...tabs.map(tab));
}

/** @param {Topic} topic @returns {number} */
function messageCount({ first_id, last_id }) {
  return first_id === null ? 0 : last_id - first_id + 1;
}

/** @param {import("./api.js").Retention} retention @returns {string} */
function describe({ max_age_seconds, max_size_bytes }) {
  return `${measure(max_age_seconds, TIME_UNITS)}, ${measure(max_size_bytes, SIZE_UNITS)}`;
}

/** @param {string} title @param {number | string | null} now @param {[string, number][]} units @returns {[HTMLElement, () => number | string | null]} */
function limitField(title, now, units) {
  const unit =
    typeof now === "number"
      ? (units.findLast(([, size]) => now >= size && now % size === 0) ?? units[0])
      : undefined;
  const amount = make("input", {
    type: "number",
    min: "0",
    step: "any",
    required: true,
    value: unit ? String(Number(now) / unit[1]) : "",
  });
  const choices = ["default", "unlimited", ...units.map(([unit]) => unit)].map((text) =>
    make("option", {}, text),
  );
  const choice = make("select", { ariaLabel: `${title}: kind or unit` }, ...choices);
  choice.value = unit?.[0] ?? String(now ?? "default");
  const size = () => units.find(([unit]) => unit === choice.value)?.[1];
  choice.onchange = () => (amount.disabled = !size());
  amount.disabled = !size();
  const read = () =>
    size()
      ? Math.round(amount.valueAsNumber * (size() ?? 0))
      : choice.value === "default"
        ? null
        : choice.value;
  return [make("div", { className: "controls" }, field(title, amount), choice), read];
}

/** @param {Topic} info @returns {void} */
function setRetention(info) {
  const [age, readAge] = limitField("Greatest age", info.own_retention.max_age_seconds, TIME_UNITS);
  const [size, readSize] = limitField(
    "Greatest size",
    info.own_retention.max_size_bytes,
    SIZE_UNITS,
  );
  const effect = `It has ${count(messageCount(info), "message")}. Those beyond a new limit are dropped at once, unless a subscription has yet to ack them.`;
  confirm(
    ["Set the retention of ", name(info.topic), "?"],
    [make("p", {}, effect), age, size],
    "Set retention",
    async () => {
      const body = { max_age_seconds: readAge(), max_size_bytes: readSize() };
      /** @type {Topic} */
      const after = await call(route`topics/${info.topic}/retention`, { method: "PUT", body });
      return [
        "The retention of ",
        name(info.topic),
        ` is ${describe(after.retention)}. It has ${count(messageCount(after), "message")}.`,
      ];
    },
  );
}

/** @param {string} topic @param {Topic | undefined} info There is none if the topic is damaged. @returns {void} */
function remove(topic, info) {
  const contents = info
    ? `${count(messageCount(info), "message")}, ${count(info.retained, "current value")} and ${count(info.subscriptions, "subscription")}`
    : "messages and subscriptions";
  const key = newKey();
  confirm(
    ["Delete the topic ", name(topic), "?"],
    [make("p", {}, `Its ${contents} cannot be brought back.`)],
    "Delete topic",
    async () => {
      /** @type {import("./api.js").Procedure} */
      const { id, finished } = await call(route`topics/${topic}`, { method: "DELETE", key });
      history.replaceState(null, "", href("topics"));
      dispatchEvent(new Event("hashchange"));
      return [
        finished ? "Deleted " : "Still deleting ",
        name(topic),
        ", in ",
        link(href("procedure", { id }), `procedure ${id}`),
        ".",
      ];
    },
  );
}

/** @type {import("./main.js").View} */
export function topic({ query, signal, report }) {
  const topic = query.get("topic") ?? "";
  const [list, plots, held] = [
    make("dl", { className: "facts" }),
    make("div", { className: "charts" }),
    subscriptions(topic, query),
  ];
  /** @type {Topic | undefined} */
  let info;
  const retention = button("Set retention…", () => info && setRetention(info));
  retention.disabled = true;
  const refresh = async () => {
    info = /** @type {Topic} */ (await call(route`topics/${topic}`));
    retention.disabled = false;
    fill(plots, ...charts(record(info)));
    fill(
      list,
      ...facts([
        [
          "Messages",
          info.first_id === null ? "none" : `${whole(info.first_id)} to ${whole(info.last_id)}`,
        ],
        ["Size", measure(info.size_bytes, SIZE_UNITS)],
        ["Current values", whole(info.retained)],
        ["Retention", describe(info.retention)],
        ["Owner", info.owner],
        ["Shard", info.shard],
      ]),
    );
    await held.refresh();
  };
  void poll(signal, refresh, report);
  const actions = make(
    "div",
    { className: "actions" },
    retention,
    button("Delete…", () => remove(topic, info)),
  );
  return {
    title: [name(topic)],
    content: [
      topicTabs(topic, "topic"),
      plots,
      make("section", {}, list, actions),
      section("Subscriptions", ...held.content),
    ],
  };
}
