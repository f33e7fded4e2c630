// A React application in strict mode, where each effect is run, undone and run again.

import { StrictMode, createElement as element, useState } from "react";
import { createRoot } from "react-dom/client";

import { connect } from "../../dist/index.js";
import { useConnectionState, useCurrentValues, useSubscription } from "../../dist/react.js";

const owl = connect(new URLSearchParams(location.search).get("server"));

function Inbox() {
  const [texts, setTexts] = useState([]);
  const add = (message) => {
    setTexts((texts) => [...texts, message.text()]);
    message.ack();
  };
  const options = { filters: ["chat"], presence: { subject: "who/ada", payload: "here" } };
  const { status } = useSubscription(owl, "t", "s", add, options);
  return element("p", { id: "inbox" }, `${status}: ${texts}`);
}

function Application() {
  const [key, setKey] = useState(0);
  const { values } = useCurrentValues(owl, "t", ["who/+"]);
  return [
    element("p", { id: "state", key: "state" }, useConnectionState(owl).status),
    element("p", { id: "who", key: "who" }, [...values.keys()].join()),
    element("button", { key: "button", onClick: () => setKey(key + 1) }, "Mount again"),
    element(Inbox, { key }),
  ];
}

createRoot(document.body.appendChild(document.createElement("div"))).render(
  element(StrictMode, {}, element(Application)),
);
