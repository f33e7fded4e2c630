// The form that publishes a message.

import { newKey } from "./api.js";
import { field, fill, make, name } from "./dom.js";
import { explain } from "./format.js";
import { client } from "./session.js";

/** @param {string} topic @returns {HTMLFormElement} */
export function publishForm(topic) {
  const text = make("textarea", { id: "text", rows: 2, required: true });
  const [subject, retain] = [make("input", { id: "subject" }), make("input", { type: "checkbox" })];
  const [send, receipt] = [
    make("button", { className: "primary" }, "Publish"),
    make("output", { id: "receipt" }),
  ];
  const controls = make(
    "div",
    { className: "controls" },
    field("Subject", subject),
    field("Retain", retain),
    send,
    receipt,
  );
  const form = make("form", { id: "publish" }, field("Message", text), controls);

  // It stays the same until the message is stored or changed, so that trying again cannot store it twice.
  let idempotencyKey = newKey();
  form.oninput = () => {
    idempotencyKey = newKey();
    text.required = !retain.checked;
  };
  send.onclick = (event) => event.detail < 2;
  form.onsubmit = async (event) => {
    event.preventDefault();
    if (send.ariaDisabled) return;
    const key = idempotencyKey;
    send.ariaDisabled = "true";
    fill(receipt, "Publishing…");
    try {
      const { id } = await client.publish(topic, text.value, {
        subject: subject.value || undefined,
        retain: retain.checked,
        idempotencyKey,
      });
      fill(receipt, `Stored as message ${id} of `, name(topic), ".");
      if (key === idempotencyKey)
        [text.value, text.required, idempotencyKey] = ["", true, newKey()];
    } catch (error) {
      const isInDoubt = /** @type {{ outcome?: string }} */ (error).outcome === "unknown";
      fill(
        receipt,
        explain(error),
        isInDoubt
          ? " It may have been stored. Publishing it again will not store it twice."
          : " It was not stored.",
      );
    }
    send.ariaDisabled = null;
  };
  return form;
}
