// A subscription over the browser's own EventSource.

import { HEARTBEAT_SECONDS } from "./follow.js";

const EVENTS = [
  "attached",
  "message",
  "gap",
  "heartbeat",
  "interrupted",
  "killed",
  "deleted",
  "damaged",
  "expired",
];

/** @type {Record<number, string>} */
const FINAL_STATUSES = { 204: "killed", 400: "refused", 403: "refused", 410: "deleted" };

/** @type {import("./follow.js").Transport} */
export function overEventSource({ server, topic, subscription }, token, resume, hear) {
  const route = `${server}/v1/topics/${encodeURIComponent(topic)}/subscriptions/${encodeURIComponent(subscription)}`;
  const query = { access_token: token, heartbeat_seconds: String(HEARTBEAT_SECONDS) };
  const url = () => `${route}/events?${new URLSearchParams({ ...query, resume })}`;
  const source = new EventSource(url());

  for (const name of EVENTS) {
    source.addEventListener(name, ({ data, lastEventId }) => {
      resume = lastEventId || resume;
      hear(name, JSON.parse(data), lastEventId);
    });
  }
  source.addEventListener("error", async () => {
    // When a stream ends, EventSource resumes by itself.
    if (source.readyState !== EventSource.CLOSED) return hear("interrupted");
    // After any status but 200 it gives up, and does not say which. A balancer's 502 and the 401 of
    // an expired token will pass; the 204 of a takeover that this page has missed will not.
    const response = await fetch(url()).catch(() => null);
    response?.body?.cancel();
    hear(FINAL_STATUSES[response?.status ?? 0] ?? "lost");
  });

  return {
    ack: async (eventId) => {
      const { status } = await fetch(`${route}/ack`, {
        method: "POST",
        headers: token ? { authorization: `Bearer ${token}` } : {},
        body: JSON.stringify({ event_id: eventId }),
        signal: AbortSignal.timeout(10_000),
      });
      if (status >= 500 || [408, 429].includes(status)) throw new Error(`the ack got ${status}`);
    },
    close: () => source.close(),
  };
}
