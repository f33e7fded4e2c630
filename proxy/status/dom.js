// Builds elements. Strings only ever become text nodes, so no name or payload can be markup.

/** @typedef {Node | string | number | false | null | undefined} Child */

/**
 * @template {keyof HTMLElementTagNameMap} Tag
 * @param {Tag} tag
 * @param {Partial<HTMLElementTagNameMap[Tag]>} [properties]
 * @param {Child[]} children
 * @returns {HTMLElementTagNameMap[Tag]}
 */
export function make(tag, properties = {}, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  fill(element, ...children);
  return element;
}

/** Leaves the element alone if it is like that already. @param {Element} element @param {Child[]} children @returns {void} */
export function fill(element, ...children) {
  const nodes = children
    .filter((child) => child !== false && child !== null && child !== undefined)
    .map((child) => (child instanceof Node ? child : new Text(String(child))));
  const old = element.childNodes;
  if (old.length === nodes.length && nodes.every((node, at) => node.isEqualNode(old[at]))) return;
  element.replaceChildren(...nodes);
}

/** @param {string} id @returns {HTMLElement} */
export function byId(id) {
  return /** @type {HTMLElement} */ (document.getElementById(id));
}

/** A user's name for something, with the characters shown that would make two names look alike. @param {string} text @returns {HTMLElement} */
export function name(text) {
  const hidden = /(^ | $| (?= )|(?<= ) |(?! )[\p{Z}\p{C}\p{Default_Ignorable_Code_Point}])/u;
  const parts = text.split(hidden).map((part, at) => {
    if (at % 2 === 0) return part;
    const code = (part.codePointAt(0) ?? 0).toString(16).toUpperCase().padStart(4, "0");
    return make("mark", {}, part === " " ? "␣" : `U+${code}`);
  });
  return make("bdi", { className: "name" }, ...parts);
}

/** A view's URL. @param {string} view @param {Record<string, string | number | null | undefined>} [parameters] @returns {string} */
export function href(view, parameters = {}) {
  const given = Object.entries(parameters).filter(([, value]) => (value ?? "") !== "");
  const query = String(new URLSearchParams(given.map(([key, value]) => [key, String(value)])));
  return `#${view}${query && "?"}${query}`;
}

/** @param {string} url @param {Child[]} children @returns {HTMLAnchorElement} */
export function link(url, ...children) {
  return make("a", { href: url }, ...children);
}

/** @param {string} text @param {() => unknown} onclick @param {string} [target] What it acts on, for a screen reader. @returns {HTMLButtonElement} */
export function button(text, onclick, target) {
  return make(
    "button",
    { type: "button", onclick, ariaLabel: target && `${text} ${target}` },
    text,
  );
}

/** @param {string} label @param {HTMLElement} control @returns {HTMLLabelElement} */
export function field(label, control) {
  return make("label", {}, make("span", {}, label), control);
}

/** @param {string} title @param {Child[]} children @returns {HTMLElement} */
export function section(title, ...children) {
  return make("section", {}, make("h3", {}, title), ...children);
}

/** @param {[Child, Child][]} pairs @returns {HTMLElement[]} */
export function facts(pairs) {
  return pairs.map(([term, value]) =>
    make("div", {}, make("dt", {}, term), make("dd", {}, value ?? "–")),
  );
}

/** @param {string} text @param {"good" | "bad" | "plain"} tone @returns {HTMLElement} */
export function badge(text, tone) {
  return make("span", { className: `badge ${tone}` }, text);
}

/** @param {string | false} previous @param {string | false} next @param {string} [place] @returns {Child[]} */
export function pager(previous, next, place) {
  return [
    previous && make("a", { href: previous, rel: "prev" }, "← Previous"),
    place && make("span", {}, place),
    next && make("a", { href: next, rel: "next" }, "Next →"),
  ];
}

/**
 * The links around a page of a listing that can only be read forwards. The URL keeps where the earlier pages began.
 * @param {string} view
 * @param {URLSearchParams} query
 * @param {string} key The parameter that says where a page begins.
 * @param {Record<string, string | number | undefined> | false} next
 * @returns {Child[]}
 */
export function forwardPager(view, query, key, next) {
  const url = (/** @type {object} */ changes, /** @type {string[]} */ back) => {
    const kept = back.slice(-50).map((start) => `&back=${encodeURIComponent(start)}`);
    return href(view, { ...Object.fromEntries(query), back: null, ...changes }) + kept.join("");
  };
  const back = query.getAll("back");
  return pager(
    back.length > 0 && url({ [key]: back.at(-1) }, back.slice(0, -1)),
    next && url(next, [...back, query.get(key) ?? ""]),
  );
}
