// This tab's token, and the client that uses it.

import { connect } from "../owlpost.js";

const KEY = "owlpost-token";

/** Paths are relative, so the console also works under a prefix. @returns {import("../owlpost.js").Client} */
function open() {
  return connect(new URL(".", location.href), {
    token: token() || undefined,
    heartbeatSeconds: 2,
    timeoutSeconds: 12,
  });
}

export let client = open();

/** @returns {string} */
export function token() {
  return sessionStorage.getItem(KEY) ?? "";
}

/** Ends all that was done with the token before. @param {string} text @returns {void} */
export function setToken(text) {
  const plain = text
    .trim()
    .replace(/^(bearer\s+|.*OWLPOST_TOKEN=)/i, "")
    .replace(/^(["'])(.*)\1$/, "$2");
  const [stray] = plain.match(/[^\w.:~+/=-]/u) ?? [];
  if (stray)
    throw new Error(
      `a token cannot have ${JSON.stringify(stray)} in it; it may have been cut short`,
    );
  sessionStorage.setItem(KEY, plain);
  client.close();
  client = open();
}
