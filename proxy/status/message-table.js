// Shows messages whole: their times, subjects, properties and payloads.

import { facts, make, name } from "./dom.js";
import { SIZE_UNITS, measure, time } from "./format.js";

const SUMMARY_LENGTH = 160;

/** @typedef {Pick<import("../owlpost.js").Message, "id" | "time" | "subject" | "retain" | "properties" | "isText" | "text" | "bytes">} Message */

/** @param {Uint8Array} bytes @returns {string} */
function hex(bytes) {
  return Array.from(bytes, (byte) => byte.toString(16).padStart(2, "0")).join(" ");
}

/** @param {Message} message @returns {HTMLElement} */
function payload(message) {
  const whole = () => (message.isText ? message.text() : hex(message.bytes()));
  const start = message.isText
    ? message.text().slice(0, SUMMARY_LENGTH + 1)
    : hex(message.bytes().subarray(0, SUMMARY_LENGTH));
  const kind = !message.isText && make("small", {}, "Not text, so in hexadecimal");
  if (start.length <= SUMMARY_LENGTH)
    return make("div", {}, start ? make("pre", {}, start) : make("small", {}, "Empty"), kind);
  const summary = make(
    "summary",
    {},
    `All ${measure(message.bytes().length, SIZE_UNITS)}`,
    make("pre", {}, `${start.slice(0, SUMMARY_LENGTH)}…`),
    kind,
  );
  const details = make("details", {}, summary);
  details.addEventListener("toggle", () => details.append(make("pre", { tabIndex: 0 }, whole())), {
    once: true,
  });
  return details;
}

/** @param {Message} message @returns {HTMLElement | false} */
function properties({ properties }) {
  /** @type {[import("./dom.js").Child, HTMLElement][]} */
  const pairs = Object.entries(properties).map(([key, value]) => [
    name(key),
    name(typeof value === "string" ? value : hex(value)),
  ]);
  return pairs.length > 0 && make("dl", { className: "properties" }, ...facts(pairs));
}

/** @type {import("./table.js").Column<Message>[]} */
export const MESSAGE_COLUMNS = [
  { title: "Id", isNumber: true, cell: ({ id }) => id },
  { title: "Time", cell: (message) => make("time", {}, time(message.time)) },
  {
    title: "Subject",
    cell: ({ subject, retain }) => [
      subject && name(subject),
      retain && make("small", {}, "retained"),
    ],
  },
  { title: "Message", cell: (message) => [payload(message), properties(message)] },
];
