// A table whose rows can change under someone who is reading it, or moving through it by keyboard.

import { fill, make } from "./dom.js";

/** @typedef {import("./dom.js").Child} Child */

/**
 * @template Row
 * @typedef {{ title: string, cell: (row: Row) => Child | Child[], isNumber?: boolean, head?: HTMLElement }} Column
 */

/**
 * @template Row
 * @param {Column<Row>[]} columns
 * @param {(row: Row) => unknown} keyOf
 * @param {boolean} [areRowsFixed] Whether a row with the same key is always the same.
 * @returns {{ element: HTMLElement, show: (rows: Row[], remark: string) => void }} The remark is for when there are none.
 */
export function table(columns, keyOf, areRowsFixed = false) {
  const kind = (/** @type {Column<Row>} */ column) => (column.isNumber ? "number" : "");
  const heads = columns.map((column) =>
    make("th", { scope: "col", className: kind(column) }, column.head ?? column.title),
  );
  const body = make("tbody");
  const grid = make("table", { hidden: true }, make("thead", {}, make("tr", {}, ...heads)), body);
  const remark = make("p", { className: "remark" }, "Loading…");
  const element = make("div", { className: "rows", tabIndex: -1 }, grid, remark);
  /** @type {Map<unknown, HTMLTableRowElement>} */
  let lines = new Map();

  const newLine = () => {
    const cells = columns.map((column) => make("td", { className: kind(column) }));
    cells.forEach((cell, at) => (cell.dataset.title = columns[at].title));
    return make("tr", {}, ...cells);
  };
  /** @param {Row[]} rows @param {string} text */
  const show = (rows, text) => {
    const [focused, before] = [document.activeElement, lines];
    const place = body.contains(focused) ? focused?.closest("td") : undefined;
    lines = new Map(rows.map((row) => [keyOf(row), before.get(keyOf(row)) ?? newLine()]));
    before.forEach((line, key) => lines.has(key) || line.remove());
    rows.forEach((row, at) => {
      const line = /** @type {HTMLTableRowElement} */ (lines.get(keyOf(row)));
      if (!areRowsFixed || !before.has(keyOf(row))) {
        columns.forEach(({ cell }, at) => fill(line.cells[at], ...[cell(row)].flat()));
      }
      if (body.rows[at] !== line) body.insertBefore(line, body.rows[at] ?? null);
    });
    [grid.hidden, remark.hidden] = [rows.length === 0, rows.length > 0];
    fill(remark, text);
    if (!place || document.activeElement === focused) return;
    const successor = place.isConnected ? place.querySelector("a, button, summary") : null;
    /** @type {HTMLElement} */ (focused?.isConnected ? focused : (successor ?? element)).focus({
      preventScroll: true,
    });
  };
  return { element, show };
}
