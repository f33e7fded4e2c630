// Asks before anything is changed, and then says what was done.

import { changes } from "./api.js";
import { button, byId, fill, make } from "./dom.js";
import { explain } from "./format.js";

/** @typedef {import("./dom.js").Child} Child */

/**
 * @param {Child[]} question It names the target.
 * @param {Child[]} details What will happen, with counts, and any fields.
 * @param {string} verb
 * @param {() => Promise<Child[]>} act It returns what has happened.
 * @returns {void}
 */
export function confirm(question, details, verb, act) {
  const problem = make("p", { className: "problem", role: "alert" });
  const cancel = button("Cancel", () => dialog.close());
  const proceed = make("button", { className: "primary" }, verb);
  const actions = make("div", { className: "actions" }, cancel, proceed);
  const form = make(
    "form",
    {},
    make("h3", { id: "question" }, ...question),
    ...details,
    problem,
    actions,
  );
  const dialog = make("dialog", { onclose: () => dialog.remove() }, form);
  dialog.setAttribute("aria-labelledby", "question");

  form.onsubmit = async (event) => {
    event.preventDefault();
    if (proceed.ariaDisabled) return;
    // A button that is really disabled would lose the focus.
    proceed.ariaDisabled = "true";
    fill(problem, "Waiting for the server…");
    try {
      fill(byId("outcome"), ...(await act()));
      dialog.close();
    } catch (error) {
      const isInDoubt = /** @type {{ outcome?: string }} */ (error).outcome === "unknown";
      fill(
        dialog.open ? problem : byId("outcome"),
        explain(error),
        isInDoubt && " It may have been done all the same.",
      );
    }
    proceed.ariaDisabled = null;
    changes.dispatchEvent(new Event("change"));
  };
  document.querySelector("dialog")?.close();
  document.body.append(dialog);
  dialog.showModal();
}
