// Shows a subscription. The URL can choose ?server=, ?topic=, ?id= and ?transport=ws.

import { follow } from "./follow.js";
import { overWebSocket } from "./socket.js";
import { overEventSource } from "./sse.js";

// An application fixes these in its code: a link must not decide where its token goes.
const choice = new URLSearchParams(location.search);
const place = {
  server: choice.get("server") ?? "http://127.0.0.1:9080",
  topic: choice.get("topic") ?? "greetings",
  subscription: choice.get("id") ?? "browser",
};

/** @param {string} id @returns {HTMLElement} */
const element = (id) => /** @type {HTMLElement} */ (document.getElementById(id));

/**
 * Your backend mints a short-lived token for whoever is logged in. Here it is a file named `token`
 * beside this page, which a proxy without keys does not need.
 * @returns {Promise<string>}
 */
async function getToken() {
  const response = await fetch("token", { cache: "no-store" });
  if (response.status === 404) return "";
  if (!response.ok) throw new Error(`no token: status ${response.status}`);
  return (await response.text()).trim();
}

element("title").textContent = `${place.topic}: ${place.subscription}`;
const ending = await follow(place, {
  transport: choice.get("transport") === "ws" ? overWebSocket : overEventSource,
  getToken,
  onStatus: (status) => (element("status").textContent = status),
  onMessage: ({ id, text, base64 }) => {
    const line = Object.assign(document.createElement("li"), {
      value: id,
      textContent: text ?? base64,
    });
    element("messages").append(line);
  },
});
element("status").textContent = `ended: ${ending}`;
