import assert from "node:assert/strict";
import { test } from "node:test";

import { fails, range, start, take, token, until } from "./support.js";

const ids = (messages) => messages.map(({ id }) => id);
const fill = (owl, count, payload = "") =>
  Promise.all(range(1, count).map(() => owl.publish("t", payload)));

test("nothing is missed or repeated through a cut, a blackhole and a balancer's 502", async (t) => {
  const world = await start(t);
  const [owl, writer] = [world.connect(), world.direct()];
  const streams = [owl.subscribe("t", "s"), owl.read("t")];
  const outage = async () => {
    world.isDown = true;
    world.cut();
    await until(() => owl.state.error?.message.includes("502"));
    world.isDown = false;
  };
  for (const [round, fault] of [() => {}, world.cut, world.blackhole, outage].entries()) {
    await Promise.all([fault(), fill(writer, 10)]);
    for (const stream of streams) {
      const messages = await take(stream, 10);
      assert.deepEqual(ids(messages), range(round * 10 + 1, round * 10 + 10));
      messages.forEach((message) => message.ack());
    }
  }
  await streams[0].close();
  const { acked, mode } = await world.row();
  assert.deepEqual([acked, mode], [40, null]);
});

test("in kill mode an interruption waits for the application, and a kill is told once and is final", async (t) => {
  const world = await start(t);
  const [owl, rival] = [world.connect(), world.direct()];
  const first = owl.subscribe("t", "s", { mode: "kill" });
  await first.attached;
  world.cut();
  await fails(first.next(), "interrupted");
  await owl.publish("t", "");
  await until(async () => (await world.row()).mode === null);
  assert.equal(first.status, "interrupted");
  first.reattach();
  assert.deepEqual(ids(await take(first, 1)), [1]);

  const second = owl.subscribe("t", "s", { mode: "kill", resume: true });
  await fails(first.next(), "killed");
  assert.equal((await first.next()).done, true);

  // It misses the notice, and must not fight back.
  await take(second, 1);
  world.blackhole();
  const third = rival.subscribe("t", "s", { mode: "kill", label: "third" });
  await third.attached;
  await fails(second.next(), "killed");
  assert.deepEqual([third.status, (await world.row()).label], ["attached", "third"]);
  await fails(owl.subscribe("t", "s").attached, "busy");
});

test("a standby is promoted from the last ack, and a seek is followed", async (t) => {
  const world = await start(t);
  const owl = world.connect();
  const holder = owl.subscribe("t", "s");
  await Promise.all([holder.attached, fill(owl, 3)]);
  const standby = owl.subscribe("t", "s", { mode: "standby" });
  await standby.attached;
  assert.equal(standby.status, "standby");
  for await (const message of holder) {
    message.ack();
    break;
  }
  const [, last] = await take(standby, 2);
  last.ack();
  await standby.flush();
  await world.admin("topics/t/subscriptions/s/seek", "POST", { to: 1 });
  const [again] = await take(standby, 1);
  again.ack();
  await standby.flush();
  assert.deepEqual([last.id, again.id, (await world.row()).acked], [3, 1, 1]);
  await owl.unsubscribe("t", "s");
  await fails(take(standby, 9), "deleted");
});

test("tokens are renewed without an interruption, and one that has expired is got over", async (t) => {
  const world = await start(t);
  let [minted, isBroken] = [0, false];
  const mint = () => (isBroken ? Promise.reject(new Error("no")) : token(++minted && 3));
  const owl = world.connect({ token: mint });
  const [strict, patient] = [owl.subscribe("t", "strict", { mode: "kill" }), owl.read("t")];
  await strict.attached;
  const [marker, before] = [world.direct({ token: token(3) }).read("t"), minted];
  await fails(marker.next(), "unauthenticated");
  await until(() => minted > before + 1);
  await owl.publish("t", "");
  assert.deepEqual([ids(await take(strict, 1)), strict.status], [[1], "attached"]);

  isBroken = true;
  await fails(strict.next(), "interrupted");
  const published = owl.publish("t", "");
  isBroken = false;
  await published;
  assert.deepEqual(ids(await take(patient, 2)), [1, 2]);
});

test("a consumer that is slow gets a bounded share, and slows no other", async (t) => {
  const world = await start(t);
  const owl = world.connect();
  await fill(world.direct(), 1200, "x".repeat(10_000));
  const received = () => [...world.links].reduce((sum, { near }) => sum + near.bytesWritten, 0);
  const slow = owl.subscribe("t", "slow");
  await until(() => received() > 900_000);
  await take(owl.read("t"), 1200);
  assert.ok(received() < 14_000_000, `${received()}`);

  world.cut();
  await until(() => slow.status === "attaching");
  await take(owl.read("t"), 1200);
  await until(() => slow.status === "attached");
  assert.ok(received() < 12_800_000, "its buffer is still full");
  assert.deepEqual(ids(await take(slow, 1200)), range(1, 1200));
});

test("gaps and the mark come in their places, and a signal ends the loop", async (t) => {
  const owl = (await start(t)).connect();
  const [seen, stop] = [[], new AbortController()];
  await fill(owl, 5);
  const options = {
    bound: 2,
    signal: stop.signal,
    onGap: (gap) => seen.push(gap),
    onCaughtUp: () => stop.abort(),
  };
  for await (const { id, skipped } of owl.subscribe("t", "s", options)) seen.push([id, skipped]);
  assert.deepEqual(
    seen.slice(-2).map(([id]) => id),
    [4, 5],
  );
  const [{ checkpoint }] = await take(owl.read("t", { from: 2 }), 1);
  assert.deepEqual(ids(await take(owl.read("t", { checkpoint }), 1)), [3]);
});

test("the map of current values follows changes, presence and a deletion", async (t) => {
  const world = await start(t);
  const [owl, writer] = [world.connect(), world.direct()];
  const set = (subject, payload) => writer.publish("t", payload, { subject, retain: true });
  await Promise.all([
    set("who/old", "1"),
    set("other", "1"),
    writer.publish("t", "passing", { subject: "who/not" }),
  ]);
  const values = owl.values("t", { filters: ["who/+"] });
  const becomes = (...subjects) => until(() => [...values.map.keys()].join() === subjects.join());
  await values.ready;
  assert.equal(values.map.get("who/old").text(), "1");

  world.cut();
  const holder = writer.subscribe("t", "ada", {
    presence: { subject: "who/ada", payload: { typing: true } },
  });
  await set("who/old", "");
  await becomes("who/ada");
  assert.deepEqual(values.map.get("who/ada").json(), { typing: true });
  await holder.close();
  await set("who/last", "1");
  await becomes("who/last");
  await world.admin("topics/t", "DELETE");
  await set("who/new", "1");
  await becomes("who/new");
});

test("an attach whose answer was lost is waited out, and a callback that throws frees the subscription", async (t) => {
  const world = await start(t);
  const owl = world.connect();
  await owl.publish("t", "");
  world.holdReplies();
  const [ghost] = world.links;
  const subscription = owl.subscribe("t", "s", {
    onCaughtUp: () => assert.fail("the application's mistake"),
  });
  await until(async () => (await world.row()).mode);
  ghost.near.unpipe(ghost.far);
  await until(() => world.links.size > 1 || !world.links.has(ghost));
  await owl.publish("other", "");
  assert.equal(subscription.status, "attaching");
  ghost.far.destroy();
  await assert.rejects(take(subscription, 2), /the application's mistake/);
  await until(async () => (await world.row()).mode === null);
});
