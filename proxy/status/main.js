// Shows the view that the URL names, and how the server and the token are.

import { poll } from "./api.js";
import { hubs, procedure, procedures } from "./cluster.js";
import { dead } from "./dead.js";
import { badge, byId, fill, link, make } from "./dom.js";
import { explain } from "./format.js";
import { messages } from "./messages.js";
import { quotas } from "./quotas.js";
import { client, setToken, token } from "./session.js";
import { survey, takeSurvey } from "./survey.js";
import { topic } from "./topic.js";
import { topics } from "./topics.js";
import { values } from "./values.js";

/** @typedef {import("./dom.js").Child} Child */
/** @typedef {{ query: URLSearchParams, signal: AbortSignal, report: (error?: unknown) => void }} Context */
/** @typedef {(context: Context) => { title: Child[], content: Child[] }} View */

/** @type {Map<string, View>} */
const VIEWS = new Map(
  Object.entries({ topics, topic, messages, values, dead, quotas, hubs, procedures, procedure }),
);

/** The tab of each view that is not about topics. */
const TABS = new Map(
  Object.entries({
    quotas: "quotas",
    hubs: "hubs",
    procedures: "procedures",
    procedure: "procedures",
  }),
);

/** @type {View} */
const unknown = () => ({ title: ["There is no such view"], content: [link("#topics", "Topics")] });

const [tokenForm, tokenField, keyField] = [
  byId("token-form"),
  /** @type {HTMLInputElement} */ (byId("token")),
  /** @type {HTMLInputElement} */ (byId("key")),
];
let [viewing, session] = [new AbortController(), new AbortController()];

/** @param {boolean} isShown @returns {void} */
function showTokenForm(isShown) {
  tokenForm.hidden = !isShown;
  byId("token-toggle").ariaExpanded = String(isShown);
}

/** @returns {void} */
function showView() {
  const [, view, query] = location.hash.match(/^#?([^?]*)\??(.*)$/s) ?? [];
  viewing.abort();
  const { signal } = (viewing = new AbortController());
  /** @param {unknown} [error] */
  const report = (error) => {
    if (signal.aborted) return;
    const kind = /** @type {{ kind?: string } | undefined} */ (error)?.kind;
    if (kind === "unauthenticated" || kind === "forbidden") showTokenForm(true);
    fill(byId("problem"), error !== undefined && explain(error));
    byId("view").classList.toggle("stale", error !== undefined);
  };
  report();
  const { title, content } = (VIEWS.get(view || "topics") ?? unknown)({
    query: new URLSearchParams(query),
    signal,
    report,
  });
  byId("title").replaceChildren(make("span", {}, ...title));
  byId("view").replaceChildren(make("div", {}, ...content));
  document.title = `${byId("title").textContent} – Owlpost`;
  const part = `#${TABS.get(view) ?? "topics"}`;
  byId("views")
    .querySelectorAll("a")
    .forEach((tab) => (tab.ariaCurrent = tab.hash === part ? "page" : null));
}

/** @returns {void} */
function startSession() {
  session.abort();
  const { signal } = (session = new AbortController());
  Object.assign(survey, { topics: undefined, error: undefined });
  /** @type {string | undefined} */
  let unready;
  const showState = () => {
    const { status, error } = client.state;
    if (error?.kind === "unauthenticated") showTokenForm(true);
    const trouble = error ? explain(error) : unready;
    const word =
      error?.kind === "unauthenticated"
        ? "no valid token"
        : status === "connected"
          ? unready
            ? "not ready"
            : "ready"
          : status;
    fill(
      byId("readiness"),
      badge(word, trouble ? "bad" : word === "ready" ? "good" : "plain"),
      trouble && ` ${trouble}`,
    );
  };
  const checkReadiness = async () => {
    const response = await fetch("readyz", { signal: AbortSignal.timeout(5000) });
    if (!response.ok)
      throw new Error(
        response.status === 503
          ? (await response.text()).trim().slice(0, 200)
          : `the answer is ${response.status}`,
      );
  };
  signal.addEventListener("abort", client.onState(showState));
  void poll(signal, checkReadiness, (error) => {
    unready = error === undefined ? undefined : explain(error);
    showState();
  });
  void poll(
    signal,
    () => takeSurvey(signal),
    (error) => {
      survey.error = error;
      survey.changes.dispatchEvent(new Event("change"));
    },
  );
  showView();
}

/** @param {string} text @returns {void} */
function useToken(text) {
  try {
    setToken(text);
  } catch (error) {
    return fill(byId("token-problem"), explain(error));
  }
  fill(byId("token-problem"));
  tokenField.value = "";
  byId("token-clear").hidden = !token();
  showTokenForm(false);
  byId("title").focus();
  startSession();
}

tokenForm.onsubmit = (/** @type {Event} */ event) => {
  event.preventDefault();
  useToken(tokenField.value);
};
keyField.oninput = () => {
  const path = keyField.value
    .trim()
    .replaceAll("'", "'\\''")
    .replace(/^(~\/)?(.+)$/, "$1'$2'");
  fill(
    byId("command"),
    path && `owlpost token --key ${path} --admin '*' --publish '*' --subscribe '*'`,
  );
};
byId("token-clear").hidden = !token();
byId("token-clear").onclick = () => useToken("");
byId("token-toggle").onclick = () => showTokenForm(tokenForm.hidden === true);

addEventListener("hashchange", () => {
  document.querySelector("dialog")?.close();
  fill(byId("outcome"));
  showView();
  scrollTo(0, 0);
  byId("title").focus({ preventScroll: true });
});
startSession();
