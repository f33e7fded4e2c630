// The view of quotas, and how much of each is in use.

import { call, poll, route } from "./api.js";
import { badge, make, name } from "./dom.js";
import { SIZE_UNITS, TIME_UNITS, measure, whole } from "./format.js";
import { table } from "./table.js";

/**
 * @typedef {"stored_bytes" | "topics" | "subscriptions" | "message_rate" | "byte_rate"} Resource
 * @typedef {{ prefix: string, used: Record<Resource, number>, retention: import("./api.js").Topic["own_retention"] }
 *   & Record<`max_${Resource}`, number | null>} Quota
 */

/** @param {number | string} bytes @returns {string} */
function size(bytes) {
  return measure(bytes, SIZE_UNITS);
}

/**
 * @param {string} title
 * @param {Resource} resource
 * @param {(amount: number) => string} format
 * @returns {import("./table.js").Column<Quota>}
 */
function usage(title, resource, format) {
  const cell = (/** @type {Quota} */ quota) => {
    const [used, limit] = [quota.used[resource], quota[`max_${resource}`]];
    if (limit === null) return format(used);
    const text = `${format(used)} of ${format(limit)}`;
    return used < limit ? text : badge(text, "bad");
  };
  return { title, isNumber: true, cell };
}

/** @type {import("./table.js").Column<Quota>[]} */
const COLUMNS = [
  { title: "Prefix", cell: ({ prefix }) => (prefix ? name(prefix) : make("em", {}, "all topics")) },
  usage("Stored", "stored_bytes", size),
  usage("Topics", "topics", whole),
  usage("Subscriptions", "subscriptions", whole),
  usage("Messages/s", "message_rate", whole),
  usage("Bytes/s", "byte_rate", size),
  {
    title: "Greatest age",
    cell: ({ retention: { max_age_seconds: age } }) => age !== null && measure(age, TIME_UNITS),
  },
  {
    title: "Greatest size",
    cell: ({ retention: { max_size_bytes: bytes } }) => bytes !== null && size(bytes),
  },
];

/** @type {import("./main.js").View} */
export function quotas({ signal, report }) {
  const rows = table(COLUMNS, ({ prefix }) => prefix);
  const refresh = async () =>
    rows.show(
      (await call(route`quotas`)).quotas,
      "No prefix has a quota. The command owlpost admin quota sets one.",
    );
  void poll(signal, refresh, report);
  return { title: ["Quotas"], content: [make("section", {}, rows.element)] };
}
