import assert from "node:assert/strict";
import { test } from "node:test";

import { connect } from "../dist/index.js";
import { fails, range, start, take, token, until } from "./support.js";

test("text, bytes and JSON come back as they were sent", async (t) => {
  const owl = (await start(t)).connect();
  const bytes = Uint8Array.from(range(0, 99_999));
  await owl.publish(
    "t",
    { total: 12 },
    { subject: "customer/42", properties: { from: "é" }, retain: true },
  );
  assert.deepEqual(await owl.publishBatch("t", [{ payload: "🦉 \\ud800" }, { payload: bytes }]), {
    firstId: 2,
    lastId: 3,
    duplicate: false,
  });
  const [json, text, binary] = await take(owl.read("t"), 3);
  assert.deepEqual(
    [json.json(), json.subject, json.properties],
    [{ total: 12 }, "customer/42", { from: "é" }],
  );
  assert.deepEqual([text.text(), binary.bytes(), binary.isText], ["🦉 \\ud800", bytes, false]);
  assert.throws(() => text.json(), { kind: "invalid" });

  assert.equal((await owl.get("t", "customer/42")).id, 1);
  assert.equal(await owl.get("t", "nobody"), undefined);
  await fails(owl.publish("t", "", { subject: "customer/42", ifId: 0 }), "conflict");
  const page = await owl.history("t", { from: new Date(0), limit: 2 });
  assert.deepEqual([page.messages.length, page.next, page.caughtUp], [2, 3, false]);
});

test("messages whose receipts are lost are stored once, in order", async (t) => {
  const world = await start(t);
  const [owl, observer, receipts] = [world.connect(), world.direct(), []];
  for (const [round, end] of [world.cut, () => {}].entries()) {
    await owl.publish("other", "");
    world.holdReplies();
    receipts.push(...range(1, 5000).map((number) => owl.publish("t", round * 5000 + number)));
    await until(async () => (await world.admin("topics/t")).last_id > round * 5000);
    end();
    await Promise.all(receipts);
  }
  const stored = await Promise.all(receipts);
  assert.deepEqual(
    stored.map(({ id }) => id),
    range(1, 10_000),
  );
  assert.ok(stored[0].duplicate && stored[5000].duplicate);
  assert.deepEqual(
    (await take(observer.read("t"), 10_000)).map((message) => message.json()),
    range(1, 10_000),
  );
  assert.equal((await world.admin("topics/t")).last_id, 10_000);
});

test("a bad message fails alone, by its cause, and interrupts nothing", async (t) => {
  const owl = (await start(t)).connect();
  const subscription = owl.subscribe("t", "s", { mode: "kill" });
  await subscription.attached;
  const circle = {};
  circle.circle = circle;
  await Promise.all([
    owl.publish("t", 1),
    fails(owl.publish("t", "", { subject: "a/+" }), "invalid"),
    fails(owl.publish("t", "\ud800"), "invalid"),
    assert.rejects(owl.publish("t", "", { subjcet: "a" }), /subjcet/),
    fails(owl.publish("t", "x".repeat(3 << 20)), "too-large"),
    ...[undefined, circle, new Blob(["a"])].map((payload) =>
      fails(owl.publish("t", payload), "invalid"),
    ),
    owl.publish("t", 2),
  ]);
  assert.deepEqual(
    (await take(subscription, 2)).map((message) => message.json()),
    [1, 2],
  );
  await assert.rejects(owl.read("t", { form: "latest" }).next(), /form/);
  assert.throws(() => connect("vip.example:9080"), { kind: "invalid" });
  assert.throws(() => connect("ws://127.0.0.1", { tokn: "" }), /tokn/);
});

test("a failure says whether the message may have been stored", async (t) => {
  const world = await start(t);
  const [owl, stop] = [world.connect({ timeoutSeconds: 2 }), new AbortController()];
  await owl.publish("t", "");
  world.holdReplies();
  const [sent, waiting] = [{}, { idempotencyKey: "k" }].map((key) =>
    owl.publish("t", "", { ...key, signal: stop.signal }),
  );
  await until(async () => (await world.admin("topics/t")).last_id === 2);
  stop.abort();
  await Promise.all([fails(sent, "aborted", "unknown"), fails(waiting, "aborted")]);

  world.isDown = true;
  world.cut();
  await until(() => owl.state.error?.message.includes("502"));
  await assert.rejects(owl.publish("t", ""), {
    kind: "timed-out",
    outcome: "not-stored",
    message: /502/,
  });
  world.isDown = false;
  await until(() => owl.state.status === "connected");
  assert.equal((await owl.publish("t", "")).id, 3);
  owl.close();
  await fails(owl.publish("t", ""), "closed");
});

test("what waits for the server is bounded", async (t) => {
  const owl = (await start(t)).connect();
  const all = await Promise.allSettled(
    range(1, 70).map(() => owl.publish("t", "x".repeat(512 << 10))),
  );
  assert.deepEqual(
    all.slice(63, 65).map(({ reason }) => reason?.kind),
    [undefined, "overloaded"],
  );
  await owl.room();
});

test("a refused token is named at once", async (t) => {
  const world = await start(t);
  await fails(world.connect({ token: undefined }).publish("t", ""), "unauthenticated");
  await fails(world.connect({ token: "nonsense" }).read("t").next(), "unauthenticated");
  await fails(
    world.connect({ token: token(60, { publish: ["other"] }) }).publish("t", ""),
    "forbidden",
  );
});
