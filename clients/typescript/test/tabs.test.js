// Clients of one process stand in for tabs here. Freezing one takes a browser.

import assert from "node:assert/strict";
import { test } from "node:test";

import { fails, range, start, take, until } from "./support.js";

test("tabs share one socket and one attachment, and go on when the leader closes", async (t) => {
  const world = await start(t);
  const [writer, tabs, streams] = [world.direct(), [], []];
  for (let count = 0; count < 3; count++) {
    tabs.push(world.connect({ shareTabs: true }));
    streams.push(tabs[count].subscribe("t", "s", { mode: "kill" }));
    await streams[count].attached;
  }
  await fails(tabs[2].subscribe("t", "s", { mode: "kill", window: 1 }).attached, "busy");
  for (const round of [0, 1, 2]) {
    // More than a buffer holds, so that credit has to come from every tab.
    const sent = Promise.all(range(1, 300).map(() => writer.publish("t", "x".repeat(10_000))));
    for (const messages of await Promise.all(streams.map((stream) => take(stream, 300)))) {
      assert.deepEqual(
        messages.map(({ id }) => id),
        range(round * 300 + 1, round * 300 + 300),
      );
      messages.at(-1).ack();
    }
    await Promise.all([sent, ...streams.map((stream) => stream.flush())]);
    await until(() => world.links.size === 1);
    assert.equal((await tabs.at(-1).publish("other", "")).id, round + 1);
    if (round < 2) streams.shift() && tabs.shift().close();
  }
  assert.deepEqual((await world.admin("takeovers")).takeovers, []);
  await writer.subscribe("t", "s", { mode: "kill" }).attached;
  await fails(streams[0].next(), "killed");
});

test("a tab that joins gets what has not been acked, and a dead socket is replaced for all", async (t) => {
  const world = await start(t);
  const [writer, first] = [world.direct(), world.connect({ shareTabs: true })];
  const [held, strict] = [
    first.subscribe("t", "s"),
    first.subscribe("t", "strict", { mode: "kill", from: "latest" }),
  ];
  await Promise.all([held.attached, strict.attached]);
  await Promise.all(range(1, 3).map(() => writer.publish("t", "")));
  (await take(held, 3))[0].ack();
  await held.flush();
  const joined = world.connect({ shareTabs: true }).subscribe("t", "s");
  assert.deepEqual(
    (await take(joined, 2)).map(({ id }) => id),
    [2, 3],
  );

  await take(strict, 3);
  world.blackhole();
  await writer.publish("t", "");
  for (const stream of [held, joined]) assert.equal((await take(stream, 1))[0].id, 4);
  await fails(strict.next(), "interrupted");
});
