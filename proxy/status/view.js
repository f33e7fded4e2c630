// Builds elements. Text only ever goes in as text nodes, so no name can become markup.

/** @typedef {string | Node} Content */
/**
 * @template Row
 * @typedef {[title: string, cell: (row: Row) => Content | Content[], style?: string]} Column
 */

/**
 * @template {HTMLElement} T
 * @param {string} id
 * @param {new () => T} kind
 * @returns {T}
 */
export function find(id, kind) {
  const element = document.getElementById(id);
  if (element instanceof kind) return element;
  throw new Error(`the page has no ${kind.name} #${id}`);
}

/** @param {string} tag @param {string} style @param {Content[]} content @returns {HTMLElement} */
export function make(tag, style, ...content) {
  const element = document.createElement(tag);
  element.className = style;
  element.append(...content);
  return element;
}

/** @param {string} text @returns {HTMLElement} */
export const name = (text) => make("span", "name", text);

/** @param {string} text @returns {HTMLElement} */
export const quiet = (text) => make("span", "quiet", text);

/** @param {string} text @param {string} [tone] @returns {HTMLElement} */
export const badge = (text, tone = "") => make("span", `badge ${tone}`, text);

/** @param {number | null | undefined} number @returns {Content} */
export const count = (number) => number?.toLocaleString("en") ?? quiet("–");

/** @param {number | undefined} bytes @returns {Content} */
export function size(bytes) {
  if (bytes === undefined) return quiet("–");
  const power = Math.min(4, Math.floor(Math.log2(Math.max(bytes, 1)) / 10));
  const unit = ["B", "KiB", "MiB", "GiB", "TiB"][power];
  return `${(bytes / 1024 ** power).toFixed(power ? 1 : 0)} ${unit}`;
}

/** @param {number | null} seconds @returns {Content} */
export function age(seconds) {
  if (seconds === null) return quiet("–");
  if (seconds < 120) return `${Math.round(seconds)} s`;
  if (seconds < 7200) return `${Math.round(seconds / 60)} min`;
  return seconds < 172_800
    ? `${Math.round(seconds / 3600)} h`
    : `${Math.round(seconds / 86_400)} d`;
}

/** @param {string} time @returns {HTMLElement} */
export function when(time) {
  const date = new Date(time);
  const isToday = date.toDateString() === new Date().toDateString();
  const text = isToday ? date.toLocaleTimeString() : date.toLocaleString();
  return Object.assign(make("span", "quiet short", text), { title: time });
}

/** @param {string} text @param {string} [tone] @returns {HTMLElement} */
export const remark = (text, tone = "") => make("p", `remark ${tone}`, text);

/**
 * @template Row
 * @param {Row[]} rows
 * @param {Column<Row>[]} columns
 * @param {string} ifEmpty
 * @returns {HTMLElement}
 */
export function table(rows, columns, ifEmpty) {
  if (rows.length === 0) return remark(ifEmpty);
  const heads = columns.map(([title, , style = ""]) => make("th", style, title));
  const lines = rows.map((row) =>
    make(
      "tr",
      "",
      ...columns.map(([, cell, style = ""]) => make("td", style, ...[cell(row)].flat())),
    ),
  );
  return make(
    "table",
    "",
    make("thead", "", make("tr", "", ...heads)),
    make("tbody", "", ...lines),
  );
}

/**
 * Replaces only what differs, so that a refresh keeps the reader's selection and focus.
 * @param {Element} parent
 * @param {Element[]} children
 * @returns {void}
 */
export function update(parent, children) {
  for (const [index, child] of children.entries()) {
    const old = parent.children[index];
    if (!old) parent.append(child);
    else if (old.tagName === child.tagName && /^(TABLE|TBODY|TR)$/.test(old.tagName)) {
      update(old, [...child.children]);
    } else if (!old.isEqualNode(child)) old.replaceWith(child);
  }
  while (parent.children.length > children.length) parent.lastElementChild?.remove();
}
