// Publishes and subscribes through the same routes as any other client.

import { call, explain, path, send, token } from "./api.js";
import { badge, find, make, name, quiet } from "./view.js";

const KEPT_EVENTS = 100;
const SHOWN_CHARACTERS = 500;

const topic = find("topic", HTMLInputElement);
const subscriber = find("subscriber", HTMLInputElement);
const mode = find("mode", HTMLSelectElement);
const follow = find("follow", HTMLButtonElement);
const ack = find("ack", HTMLButtonElement);
const events = find("events", HTMLElement);

/** @type {EventSource | null} */
let source = null;
/** The last message that a subscription has shown. */
let unacknowledged = { route: "", eventId: "", id: 0 };

/** @param {string} id @param {string} text @param {boolean} [isBad] @returns {void} */
function say(id, text, isBad = false) {
  Object.assign(find(id, HTMLOutputElement), { value: text, className: isBad ? "bad" : "" });
}

/** @param {Node} label @param {Node} content @returns {void} */
function show(label, content) {
  events.prepend(make("li", "", label, content));
  events.children[KEPT_EVENTS]?.remove();
}

/** @param {string} why @param {boolean} [isBad] @returns {void} */
function stop(why, isBad = false) {
  source?.close();
  source = null;
  follow.textContent = "Subscribe";
  say("stream", why, isBad);
}

/** @param {() => void} onChange @returns {void} */
function subscribe(onChange) {
  const isReader = subscriber.value === "";
  const route = isReader
    ? path`v1/topics/${topic.value}`
    : path`v1/topics/${topic.value}/subscriptions/${subscriber.value}`;
  const query = path`?from=latest&mode=${mode.value}&label=status+page&access_token=${token()}`;
  const stream = (source = new EventSource(`${route}/events${query}`));
  /** @param {string} kind @param {(data: any, eventId: string) => void} handle */
  const on = (kind, handle) =>
    stream.addEventListener(kind, (event) => handle(JSON.parse(event.data), event.lastEventId));
  let hasAttached = false;

  events.replaceChildren();
  ack.disabled = true;
  follow.textContent = "Stop";
  say("stream", "Connecting.");
  on("attached", ({ next_id }) => {
    hasAttached = true;
    say("stream", `Following from message ${next_id}.`);
    onChange();
  });
  on("message", ({ id, text, base64 }, eventId) => {
    const whole = text ?? `base64 ${base64}`;
    show(
      badge(String(id)),
      name(whole.length > SHOWN_CHARACTERS ? `${whole.slice(0, SHOWN_CHARACTERS)}…` : whole),
    );
    unacknowledged = { route, eventId, id };
    ack.disabled = isReader;
  });
  on("gap", ({ first, last }) => show(badge("gap", "busy"), quiet(`${first} to ${last} are gone`)));
  on("interrupted", ({ reason }) => say("stream", `Interrupted (${reason}); resuming.`));
  on("killed", () => stop("Another holder has taken it over.", true));
  on("deleted", () => stop("It has been deleted.", true));
  on("damaged", () => stop("The topic's log is damaged here.", true));
  on("expired", () => stop("The token has expired.", true));
  stream.addEventListener("error", async () => {
    if (stream.readyState !== EventSource.CLOSED) return;
    stop("The stream has ended.", true);
    if (hasAttached) return;
    // EventSource hides why it was refused, so the same request is made in the open.
    await send(stream.url).then(
      (response) => response.body?.cancel(),
      (error) => say("stream", explain(error), true),
    );
  });
}

/** @param {() => void} onChange Told whenever the listings may be out of date. @returns {void} */
export function startPanel(onChange) {
  find("publish", HTMLFormElement).addEventListener("submit", async (event) => {
    event.preventDefault();
    const body = find("text", HTMLTextAreaElement).value;
    await call(path`v1/topics/${topic.value}/messages`, { method: "POST", body }).then(
      ({ id }) => say("receipt", `Stored as message ${id}.`),
      (error) => say("receipt", explain(error), true),
    );
    onChange();
  });
  find("subscribe", HTMLFormElement).addEventListener("submit", (event) => {
    event.preventDefault();
    if (source) stop("");
    else if (topic.reportValidity()) subscribe(onChange);
  });
  ack.addEventListener("click", async () => {
    const { route, eventId, id } = unacknowledged;
    await send(`${route}/ack`, {
      method: "POST",
      body: JSON.stringify({ event_id: eventId }),
    }).then(
      () => say("stream", `Acknowledged up to ${id}.`),
      (error) => say("stream", explain(error), true),
    );
    onChange();
  });
  const showMode = () => (mode.disabled = subscriber.value === "");
  subscriber.addEventListener("input", showMode);
  showMode();
}
