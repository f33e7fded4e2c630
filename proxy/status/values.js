// The view of a topic's current values, which include its presences.

import { poll } from "./api.js";
import { field, fill, forwardPager, href, make, name } from "./dom.js";
import { MESSAGE_COLUMNS } from "./message-table.js";
import { filtersOf, readPage } from "./messages.js";
import { table } from "./table.js";
import { topicTabs } from "./topic.js";

/** @type {import("./main.js").View} */
export function values({ query, signal, report }) {
  const topic = query.get("topic") ?? "";
  const filter = make("input", {
    id: "filter",
    value: query.get("filter") ?? "",
    placeholder: "who/+",
  });
  const form = make(
    "form",
    { className: "controls" },
    field("Filter", filter),
    make("button", {}, "Show"),
  );
  form.onsubmit = (event) => {
    event.preventDefault();
    location.hash = href("values", { topic, filter: filter.value });
  };
  const [rows, pages] = [
    table(MESSAGE_COLUMNS, ({ id }) => id, true),
    make("nav", { className: "pager", ariaLabel: "Pages" }),
  ];
  const refresh = async () => {
    const from = query.get("from");
    const place = from ? { from, currentUntil: Number(query.get("until")) } : { from: "current" };
    const { messages, next, currentUntil } = await readPage(topic, {
      ...place,
      filters: filtersOf(query),
      signal,
    });
    rows.show(
      messages.filter(({ retain }) => retain),
      "No such subject has a current value.",
    );
    fill(
      pages,
      ...forwardPager(
        "values",
        query,
        "from",
        next !== undefined && { from: next, until: currentUntil },
      ),
    );
  };
  void poll(signal, refresh, report);
  return {
    title: [name(topic)],
    content: [topicTabs(topic, "values"), make("section", {}, form, rows.element, pages)],
  };
}
