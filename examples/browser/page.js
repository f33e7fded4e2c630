// An application would install the package, and write `import { connect } from "owlpost"`.
const port = new URLSearchParams(location.search).get("port") ?? "9080";
const address = `${location.protocol}//${location.hostname}:${Number(port)}`;
const [status, list] = ["#status", "#messages"].map(
  (id) => /** @type {Element} */ (document.querySelector(id)),
);

try {
  /** @type {typeof import("../../proxy/owlpost.js")} */
  const { connect } = await import(`${address}/owlpost.js`);
  // Where tokens are needed, add: { token: () => fetch("/token").then((answer) => answer.text()) }
  const owl = connect(address);
  owl.onState((state) => (status.textContent = state.error?.message ?? state.status));
  for await (const message of owl.subscribe("greetings", "browser", {
    mode: "kill",
    resume: true,
  })) {
    list.appendChild(document.createElement("li")).textContent = message.text();
    message.ack();
  }
} catch (error) {
  status.textContent = String(error);
}

export {};
