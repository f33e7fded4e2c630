import assert from "node:assert/strict";
import { test } from "node:test";

import { range, start, until } from "./support.js";

test("workers keep each subject's order, and what keeps failing ends up dead", async (t) => {
  const world = await start(t);
  const [owl, stop, done] = [world.connect(), new AbortController(), [[], [], []]];
  await Promise.all(
    range(1, 60).map((number) => owl.publish("t", number, { subject: `s/${number % 3}` })),
  );
  const handle = (job) => {
    if (job.id === 7 || (job.id % 10 === 0 && job.attempt === 1))
      throw new Error("declined \ud800");
    done[job.id % 3].push(job.json());
  };
  const options = { concurrency: 2, maxAttempts: 2, backoffSeconds: 0.01, signal: stop.signal };
  const workers = [owl, world.connect()].map((client) => client.work("t", "s", handle, options));
  await until(() => done.flat().length === 59);
  stop.abort();
  await Promise.all(workers);
  assert.deepEqual(
    done,
    [0, 1, 2].map((rest) => range(1, 60).filter((id) => id % 3 === rest && id !== 7)),
  );
  const [letter] = (await world.admin("topics/t/subscriptions/s/dead")).dead_letters;
  assert.deepEqual(
    [letter.id, letter.reason, (await world.row()).queue.workers],
    [7, "Error: declined ", 0],
  );
});

test("a long job keeps its lease through a reconnect, and finishes before the worker stops", async (t) => {
  const world = await start(t);
  const [owl, other, stop, jobs] = [world.connect(), world.direct(), new AbortController(), []];
  const { promise: finished, resolve: finish } = Promise.withResolvers();
  await owl.publish("t", "");
  const worker = owl.work("t", "s", (job) => jobs.push(job) && finished, {
    leaseSeconds: 2,
    signal: stop.signal,
  });
  await until(() => jobs.length > 0);
  world.cut();
  assert.deepEqual(await other.pull("t", "s", { waitSeconds: 3 }), []);
  stop.abort();
  await owl.publish("t", "");
  finish();
  await worker;

  const [next, ...rest] = await other.pull("t", "s", { max: 5, waitSeconds: 30 });
  assert.deepEqual([jobs.length, next.id, next.attempt, rest], [1, 2, 1, []]);
  assert.deepEqual([await next.ack(), await next.extend()], [true, false]);
});
