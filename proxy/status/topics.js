// The view of all topics.

import { charts } from "./chart.js";
import { button, field, fill, href, link, make, name, pager } from "./dom.js";
import { SIZE_UNITS, count, measure, rate, whole } from "./format.js";
import { MAX_TOPICS, rateOf, survey } from "./survey.js";
import { table } from "./table.js";

const ROWS = 50;

/** @typedef {import("./api.js").Topic} Topic */

/** @type {[string, string, (topic: Topic) => number | undefined, (value: number) => string][]} */
const FIGURES = [
  ["backlog", "Backlog", (topic) => topic.backlog, whole],
  ["rate", "Rate", rateOf, rate],
  ["size", "Size", (topic) => topic.size_bytes, (bytes) => measure(bytes, SIZE_UNITS)],
  ["subscriptions", "Subscriptions", (topic) => topic.subscriptions, whole],
];

/** @type {import("./main.js").View} */
export function topics({ query, signal, report }) {
  const url = (/** @type {object} */ changes) =>
    href("topics", { ...Object.fromEntries(query), ...changes });
  /** Sorting and searching stay in this view, so that the focus does. @param {string} key @param {string} value */
  const set = (key, value) => {
    query.set(key, value);
    query.delete("page");
    history.replaceState(null, "", url({}));
    render();
  };
  const heads = new Map(
    [["", "Topic"], ...FIGURES].map(([key, title]) => [key, button(title, () => set("sort", key))]),
  );
  const rows = table(
    [
      {
        title: "Topic",
        head: heads.get(""),
        cell: (/** @type {Topic} */ { topic }) => link(href("topic", { topic }), name(topic)),
      },
      ...FIGURES.map(([key, title, figure, format]) => ({
        title,
        head: heads.get(key),
        isNumber: true,
        cell: (/** @type {Topic} */ topic) =>
          figure(topic) === undefined ? "–" : format(figure(topic) ?? 0),
      })),
      { title: "Owner", cell: (topic) => topic.problem ?? topic.owner ?? "not loaded" },
    ],
    ({ topic }) => topic,
  );
  const search = make("input", { type: "search", id: "search", value: query.get("search") ?? "" });
  search.oninput = () => set("search", search.value);
  const [plots, pages, open] = [
    make("div", { className: "charts" }),
    make("nav", { className: "pager", ariaLabel: "Pages" }),
    make("p", { className: "remark" }),
  ];

  function render() {
    report(survey.error);
    fill(plots, ...charts(survey.totals));
    fill(
      open,
      search.value &&
        link(href("messages", { topic: search.value }), "Publish to ", name(search.value)),
    );
    if (!survey.topics) return rows.show([], survey.error ? "" : "Listing the topics…");
    const [sort, wanted] = [query.get("sort") ?? "", search.value.toLowerCase()];
    const found = survey.topics.filter(({ topic }) => topic.toLowerCase().includes(wanted));
    const figure = FIGURES.find(([key]) => key === sort)?.[2];
    if (figure) found.sort((a, b) => (figure(b) ?? 0) - (figure(a) ?? 0));
    heads.forEach((head, key) => (head.ariaPressed = String(key === sort)));
    const last = Math.max(1, Math.ceil(found.length / ROWS));
    const page = Math.min(Math.max(1, parseInt(query.get("page") ?? "") || 1), last);
    const remark = wanted
      ? "No topic has that in its name."
      : "There are no topics yet. Type a name above to publish to one.";
    rows.show(found.slice((page - 1) * ROWS, page * ROWS), remark);
    const cut = survey.topics.length >= MAX_TOPICS ? `, of the first ${whole(MAX_TOPICS)}` : "";
    const place = `${count(found.length, "topic")}${cut}${last > 1 ? `, page ${page} of ${whole(last)}` : ""}`;
    fill(
      pages,
      ...pager(page > 1 && url({ page: page - 1 }), page < last && url({ page: page + 1 }), place),
    );
  }
  survey.changes.addEventListener("change", render, { signal });
  render();
  const controls = make("div", { className: "controls" }, field("Search", search), open);
  return {
    title: ["Topics"],
    content: [plots, make("section", {}, controls, rows.element, pages)],
  };
}
