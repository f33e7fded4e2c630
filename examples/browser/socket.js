// A subscription over a WebSocket. One socket can carry many; this has one.

import { HEARTBEAT_SECONDS } from "./follow.js";

const PASSING_ERRORS = ["unauthenticated", "limit-reached", "storage-full"];

/** @type {import("./follow.js").Transport} */
export function overWebSocket({ server, topic, subscription }, token, resume, hear) {
  const query = new URLSearchParams({ access_token: token });
  const socket = new WebSocket(`${server.replace(/^http/, "ws")}/v1/ws?${query}`);
  /** @param {object} command */
  const send = (command) =>
    socket.readyState === WebSocket.OPEN && socket.send(JSON.stringify(command));
  const pings = setInterval(send, 1000 * HEARTBEAT_SECONDS, { op: "ping", ref: "ping" });
  let onAckAnswered = () => {};

  socket.addEventListener("open", () =>
    send({ op: "subscribe", ref: "feed", topic, subscription, resume }),
  );
  socket.addEventListener("close", () => hear("lost"));
  socket.addEventListener("message", (frame) => {
    const { event, ref, event_id, ...data } = JSON.parse(frame.data);
    if (ref === "ack") onAckAnswered();
    if (ref !== "feed") return hear("heartbeat");
    if (event === "error") return hear(PASSING_ERRORS.includes(data.error) ? "lost" : "refused");
    hear(event, data, event_id);
    if (event === "interrupted") hear("lost");
  });

  return {
    ack: (eventId) =>
      new Promise((resolve) => {
        onAckAnswered = () => resolve(undefined);
        send({ op: "ack", ref: "ack", topic, subscription, event_id: eventId });
      }),
    close: () => {
      clearInterval(pings);
      socket.close();
    },
  };
}
