// The views of hubs, takeovers and procedures.

import { PAGE_ROWS, call, poll, route } from "./api.js";
import { confirm } from "./dialog.js";
import { badge, button, facts, fill, href, link, make, name, pager, section } from "./dom.js";
import { time, whole } from "./format.js";
import { table } from "./table.js";

const ROWS = 50;
const MAX_PROCEDURES = 10_000;

/** @typedef {import("./api.js").Procedure} Procedure */
/** @typedef {{ hub: string, state: string, executor: boolean, version: string | null, topics: number, shards: number, load: number }} Hub */
/** @typedef {{ time: string, topic: string, subscription: string, number: string, from: string, to: string }} Takeover */

/** @type {import("./main.js").View} */
export function hubs({ signal, report }) {
  const hubs = table(
    [
      {
        title: "Hub",
        cell: (/** @type {Hub} */ row) => [
          name(row.hub),
          row.executor && make("small", {}, "runs the procedures"),
        ],
      },
      { title: "State", cell: ({ state }) => badge(state, state === "ready" ? "good" : "bad") },
      { title: "Version", cell: (row) => row.version },
      { title: "Topics", isNumber: true, cell: (row) => whole(row.topics) },
      { title: "Shards", isNumber: true, cell: (row) => whole(row.shards) },
      { title: "Load", isNumber: true, cell: (row) => whole(row.load) },
    ],
    (row) => row.hub,
  );
  const takeovers = table(
    [
      { title: "Time", cell: (/** @type {Takeover} */ row) => time(row.time) },
      { title: "Topic", cell: ({ topic }) => link(href("topic", { topic }), name(topic)) },
      { title: "Subscription", cell: (row) => name(row.subscription) },
      { title: "From", cell: (row) => name(row.from) },
      { title: "To", cell: (row) => name(row.to) },
    ],
    (row) => JSON.stringify(row),
  );
  const refresh = async () => {
    hubs.show((await call(route`hubs`)).hubs, "");
    takeovers.show(
      (await call(route`takeovers`)).takeovers,
      "There has been none since the hubs started.",
    );
  };
  void poll(signal, refresh, report);
  return {
    title: ["Hubs"],
    content: [make("section", {}, hubs.element), section("Recent takeovers", takeovers.element)],
  };
}

/** @param {Procedure} procedure @returns {HTMLElement} */
function status({ status }) {
  return badge(status, status === "succeeded" ? "good" : status === "failed" ? "bad" : "plain");
}

/** @param {Procedure} procedure @returns {string | false} */
function progress({ children, finished_children }) {
  return children > 0 && `${whole(finished_children)} of ${whole(children)}`;
}

/** @type {import("./table.js").Column<Procedure>[]} */
const COLUMNS = [
  { title: "Id", isNumber: true, cell: ({ id }) => link(href("procedure", { id }), id) },
  {
    title: "Task",
    cell: ({ description, problem }) => [name(description), problem && make("small", {}, problem)],
  },
  { title: "Status", cell: status },
  { title: "Steps", cell: progress },
  { title: "Submitted", cell: ({ submitted }) => time(submitted) },
];

/** @param {number} after @returns {Promise<Procedure[]>} */
async function listFrom(after) {
  /** @type {Procedure[]} */
  const all = [];
  for (;;) {
    const { procedures } = await call(route`procedures?after=${all.at(-1)?.id ?? after}`);
    all.push(...procedures);
    if (procedures.length < PAGE_ROWS || all.length >= MAX_PROCEDURES) return all;
  }
}

/** @type {import("./main.js").View} */
export function procedures({ query, signal, report }) {
  const [rows, pages] = [
    table(COLUMNS, ({ id }) => id),
    make("nav", { className: "pager", ariaLabel: "Pages" }),
  ];
  const refresh = async () => {
    const all = await listFrom(0);
    const found = all.filter(({ parent }) => parent === null).reverse();
    const last = Math.max(1, Math.ceil(found.length / ROWS));
    const page = Math.min(Math.max(1, parseInt(query.get("page") ?? "") || 1), last);
    const url = (/** @type {number} */ page) => href("procedures", { page });
    rows.show(
      found.slice((page - 1) * ROWS, page * ROWS),
      "No move, drain, rebalance or deletion has run in the last day.",
    );
    fill(
      pages,
      ...pager(
        page > 1 && url(page - 1),
        page < last && url(page + 1),
        all.length >= MAX_PROCEDURES ? `Of the oldest ${whole(MAX_PROCEDURES)}` : undefined,
      ),
    );
  };
  void poll(signal, refresh, report);
  return { title: ["Procedures"], content: [make("section", {}, rows.element, pages)] };
}

/** @type {import("./main.js").View} */
export function procedure({ query, signal, report }) {
  const [id, list, children] = [
    Number(query.get("id")),
    make("dl", { className: "facts" }),
    table(COLUMNS, ({ id }) => id),
  ];
  let task = "";
  const abort = button("Abort…", () =>
    confirm(
      [`Abort procedure ${id}, `, name(task), "?"],
      [make("p", {}, "It is rolled back, with its parent and its steps.")],
      "Abort",
      async () => {
        await call(route`procedures/${id}/abort`, { method: "POST", body: {} });
        return [`Procedure ${id} is being rolled back.`];
      },
    ),
  );
  abort.disabled = true;
  const refresh = async () => {
    /** @type {Procedure} */
    const found = await call(route`procedures/${id}`);
    [task, abort.disabled] = [found.description, found.finished !== null];
    fill(
      list,
      ...facts([
        ["Task", name(task)],
        ["Status", status(found)],
        ["Steps", progress(found) || null],
        ["Submitted", time(found.submitted)],
        ["Finished", found.finished && time(found.finished)],
        ["Problem", found.problem],
      ]),
    );
    const unfinished = found.finished
      ? []
      : (await listFrom(id)).filter((step) => step.parent === id && !step.finished);
    children.show(unfinished.slice(0, 2 * ROWS), "No step is under way.");
  };
  void poll(signal, refresh, report);
  return {
    title: [`Procedure ${id}`],
    content: [make("section", {}, list, abort), section("Steps under way", children.element)],
  };
}
