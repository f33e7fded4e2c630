// A real `owlpost standalone`, which $OWLPOST names, behind a relay that can misbehave.

import assert from "node:assert/strict";
import { spawn } from "node:child_process";
import { createHmac } from "node:crypto";
import { once } from "node:events";
import { mkdtempSync, rmSync, writeFileSync } from "node:fs";
import net from "node:net";
import { tmpdir } from "node:os";
import { createInterface } from "node:readline";
import { setTimeout as pause } from "node:timers/promises";

import { connect } from "../dist/index.js";

const SECRET = "0123456789abcdef0123456789abcdef";
const EVERYTHING = { publish: ["*"], subscribe: [{ topic: "*", id: "*" }], admin: ["*"] };

export function token(seconds = 3600, owlpost = EVERYTHING) {
  const encode = (json) => Buffer.from(JSON.stringify(json)).toString("base64url");
  const signed = `${encode({ alg: "HS256" })}.${encode({ exp: Math.ceil(Date.now() / 1000) + seconds, owlpost })}`;
  return `${signed}.${createHmac("sha256", SECRET).update(signed).digest("base64url")}`;
}

export async function until(condition) {
  for (const end = Date.now() + 60_000; Date.now() < end; await pause(5)) {
    const found = await condition();
    if (found) return found;
  }
  assert.fail(`waited in vain for ${condition}`);
}

export async function take(subscription, count) {
  const all = [];
  while (all.length < count) all.push((await subscription.next()).value);
  return all;
}

export const range = (first, last) =>
  Array.from({ length: last - first + 1 }, (_, at) => first + at);

export const fails = (promise, kind, outcome = "not-stored") =>
  assert.rejects(promise, { name: "OwlpostError", kind, outcome });

export async function start(test) {
  assert.ok(process.env.OWLPOST, "set OWLPOST to the path of the command");
  const folder = mkdtempSync(`${tmpdir()}/owlpost-`);
  writeFileSync(`${folder}/key`, SECRET);
  const ports = ["--listen", "--http-listen", "--hub-listen"].flatMap((flag) => [
    flag,
    "127.0.0.1:0",
  ]);
  const flags = [
    "--data-dir",
    `${folder}/data`,
    "--token-keys",
    `${folder}/key`,
    "--log",
    "error",
    ...ports,
  ];
  const server = spawn(process.env.OWLPOST, ["standalone", ...flags], {
    stdio: ["ignore", "pipe", "ignore"],
  });
  const [ready] = await once(createInterface(server.stdout), "line");
  const port = Number(ready.match(/ http=\S+:(\d+)/)[1]);

  const [links, clients] = [new Set(), []];
  const relay = net.createServer({ noDelay: true }, (near) => {
    near.on("error", () => {});
    if (world.isDown) return near.end("HTTP/1.1 502 Bad Gateway\r\ncontent-length: 0\r\n\r\n");
    const far = net.connect({ port, host: "127.0.0.1", noDelay: true }).on("error", () => {});
    const link = { near, far };
    links.add(link);
    near.pipe(far).pipe(near);
    near.on("close", () => links.delete(link));
  });
  await once(relay.listen(0, "127.0.0.1"), "listening");

  const world = {
    isDown: false,
    url: `ws://127.0.0.1:${relay.address().port}`,
    links,
    connect(options = {}, url = world.url) {
      return clients[
        clients.push(connect(url, { token: token(), heartbeatSeconds: 1, ...options })) - 1
      ];
    },
    direct: (options) => world.connect(options, `http://127.0.0.1:${port}`),
    cut: () => links.forEach(({ near, far }) => [near, far].forEach((socket) => socket.destroy())),
    holdReplies: () => links.forEach(({ near, far }) => far.unpipe(near)),
    blackhole: () => links.forEach(({ near, far }) => (far.unpipe(near), near.unpipe(far))),
    async admin(path, method, body) {
      const headers = { authorization: `Bearer ${token()}` };
      const answer = await fetch(`http://127.0.0.1:${port}/v1/admin/${path}`, {
        method,
        headers,
        body: JSON.stringify(body),
      });
      return answer.json();
    },
    row: async (topic = "t") =>
      (await world.admin(`topics/${topic}/subscriptions`)).subscriptions?.[0] ?? {},
  };
  test.after(async () => {
    clients.forEach((client) => client.close());
    world.cut();
    relay.close();
    server.kill("SIGKILL");
    await once(server, "exit");
    rmSync(folder, { recursive: true });
  });
  return world;
}
