// As in a hidden tab, none of the client's timers fires in time here.

import assert from "node:assert/strict";
import { test } from "node:test";

import { fails, start, take, token, until } from "./support.js";

const page = new EventTarget();
for (const name of ["addEventListener", "removeEventListener"])
  globalThis[name] = page[name].bind(page);
for (const name of ["setTimeout", "setInterval"]) {
  const real = globalThis[name];
  globalThis[name] = (action, ms, ...rest) =>
    real(action, new Error().stack.includes("/dist/") ? 600_000 : ms, ...rest);
}

test("messages, acks and tokens need no timers, and a change of network reconnects at once", async (t) => {
  const world = await start(t);
  const owl = world.connect({ token: () => token(6) });
  const subscription = owl.subscribe("t", "s");
  await subscription.attached;
  await fails(
    world
      .direct({ token: token(6) })
      .read("t")
      .next(),
    "unauthenticated",
  );
  await owl.publish("t", "");
  const [first] = await take(subscription, 1);
  first.ack();
  await subscription.flush();
  assert.equal((await world.row()).acked, 1);

  world.cut();
  await until(() => owl.state.status === "reconnecting");
  const published = owl.publish("t", "");
  page.dispatchEvent(new Event("online"));
  assert.deepEqual([(await published).id, (await take(subscription, 1))[0].id], [2, 2]);
});

test("after a sleep, a message that may have been stored is not sent again", async (t) => {
  const world = await start(t);
  const owl = world.connect();
  await owl.publish("t", "");
  world.holdReplies();
  const refused = fails(owl.publish("t", ""), "timed-out", "unknown");
  await until(async () => (await world.admin("topics/t")).last_id === 2);
  world.cut();
  await until(() => owl.state.status === "reconnecting");
  const later = Date.now() + 20 * 60_000;
  t.mock.method(Date, "now", () => later);
  page.dispatchEvent(new Event("pageshow"));
  await refused;
});
