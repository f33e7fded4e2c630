// This client beside nats.js with JetStream, in one process. Owlpost syncs, and JetStream is at its default, which does not.
//
// OWLPOST=target/release/owlpost NATS=$(benches/install-peers)/nats-server npm run bench

import { spawn } from "node:child_process";
import { mkdtempSync, rmSync } from "node:fs";
import { createInterface } from "node:readline";

import { AckPolicy, jetstream, jetstreamManager } from "@nats-io/jetstream";
import { connect as connectNats } from "@nats-io/transport-node";

import { connect } from "../dist/index.js";

const [MESSAGES, ROUNDS, UNDER_WAY, ACK_EVERY] = [100_000, 7, 4000, 500];

/** @typedef {{ publish: (topic: string) => Promise<unknown>, receive: (topic: string) => Promise<void> }} Contender */

const folder = mkdtempSync("bench-");
/** @type {import("node:child_process").ChildProcess[]} */
const servers = [];
process.on("exit", () => {
  servers.forEach((server) => server.kill("SIGKILL"));
  rmSync(folder, { recursive: true, force: true, maxRetries: 5 });
});

/** @param {string} variable @param {string[]} args @param {"stdout" | "stderr"} output @param {RegExp} ready @returns {Promise<string>} */
function serve(variable, args, output, ready) {
  const server = spawn(process.env[variable] ?? variable, args);
  servers.push(server);
  server.stderr.resume();
  return new Promise((resolve) =>
    createInterface(server[output]).on(
      "line",
      (line) => ready.test(line) && resolve(line.match(ready)?.[1] ?? ""),
    ),
  );
}

/** @param {number} number @returns {string} */
const payload = (number) => String(number).padEnd(128);

/** @param {string} text @param {number} due @returns {void} */
function check(text, due) {
  if (parseInt(text) !== due) throw new Error(`${text.trim()} came in place of ${due}`);
}

/** @param {(number: number) => Promise<unknown>} send @returns {Promise<void>} */
async function pipeline(send) {
  const underWay = [];
  for (let number = 0; number < MESSAGES; number++) {
    if (number >= UNDER_WAY) await underWay[number % UNDER_WAY];
    underWay[number % UNDER_WAY] = send(number);
  }
  await Promise.all(underWay);
}

const ports = ["--listen", "--http-listen", "--hub-listen"].flatMap((flag) => [
  flag,
  "127.0.0.1:0",
]);
const owl = connect(
  `ws://${await serve("OWLPOST", ["standalone", "--data-dir", `${folder}/owlpost`, ...ports], "stdout", / http=(\S+)/)}`,
);
const natsFlags = [
  "--jetstream",
  "--store_dir",
  `${folder}/nats`,
  "--addr",
  "127.0.0.1",
  "--port",
  "-1",
];
const nats = await connectNats({
  noAsyncTraces: true,
  servers: await serve("NATS", natsFlags, "stderr", /client connections on (\S+)/),
});
const [stream, manager] = [jetstream(nats), await jetstreamManager(nats)];

/** @type {Contender[]} */
const contenders = [
  {
    publish: (topic) => pipeline((number) => owl.publish(topic, payload(number))),
    async receive(topic) {
      let due = 0;
      for await (const message of owl.subscribe(topic, "s")) {
        check(message.text(), due++);
        if (due % ACK_EVERY === 0) message.ack();
        if (due === MESSAGES) break;
      }
    },
  },
  {
    publish: (topic) => pipeline((number) => stream.publish(topic, payload(number))),
    async receive(topic) {
      let due = 0;
      for await (const message of await (
        await stream.consumers.get(topic, "s")
      ).consume({ max_messages: 10_000 })) {
        check(message.string(), due++);
        if (due % ACK_EVERY === 0) message.ack();
        if (due === MESSAGES) break;
      }
    },
  },
];

/** @type {Record<keyof Contender, number[][]>} */
const rates = { publish: [], receive: [] };
// The first round only warms up.
for (let round = 0; round <= ROUNDS; round++) {
  const topic = `t${round}`;
  await manager.streams.add({ name: topic, subjects: [topic] });
  await manager.consumers.add(topic, {
    durable_name: "s",
    ack_policy: AckPolicy.All,
    max_ack_pending: -1,
  });
  for (const step of /** @type {const} */ (["publish", "receive"])) {
    const pair = [];
    for (const contender of contenders) {
      const start = performance.now();
      await contender[step](topic);
      pair.push((1000 * MESSAGES) / (performance.now() - start));
    }
    if (round > 0) rates[step].push([...pair, pair[0] / pair[1]]);
  }
}

console.log(
  "| 128 B, messages/s | Owlpost | nats.js | Ratio | Least and most ratio |\n|---|--:|--:|--:|--:|",
);
for (const [step, rounds] of Object.entries(rates)) {
  const [ours, theirs, ratios] = [0, 1, 2].map((at) =>
    rounds.map((round) => round[at]).sort((a, b) => a - b),
  );
  const [middle, rate] = [
    ROUNDS >> 1,
    new Intl.NumberFormat("en", { maximumSignificantDigits: 3 }).format,
  ];
  console.log(
    `| ${step} | ${rate(ours[middle])} | ${rate(theirs[middle])} | ${rate(ratios[middle])} | ${rate(ratios[0])} to ${rate(ratios[ROUNDS - 1])} |`,
  );
}
process.exit();
