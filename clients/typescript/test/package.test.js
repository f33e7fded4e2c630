import assert from "node:assert/strict";
import { execFile } from "node:child_process";
import { mkdtempSync, readFileSync, rmSync, writeFileSync } from "node:fs";
import { tmpdir } from "node:os";
import { resolve } from "node:path";
import { test } from "node:test";
import { promisify } from "node:util";

import { start, token } from "./support.js";

test("the README's example is typed and runs, in a new project that has only the tarball", async (t) => {
  const [world, project] = [await start(t), mkdtempSync(`${tmpdir()}/owlpost-`)];
  const run = async (cwd, program, ...args) =>
    (await promisify(execFile)(program, args, { cwd })).stdout.trim();
  t.after(() => rmSync(project, { recursive: true }));
  const tarball = await run(
    ".",
    "npm",
    "pack",
    "--silent",
    "--ignore-scripts",
    "--pack-destination",
    project,
  );
  writeFileSync(`${project}/package.json`, '{ "type": "module" }');
  await run(project, "npm", "install", "--offline", "--no-audit", `./${tarball}`);
  assert.equal(await run(project, "ls", "node_modules"), "owlpost");

  const [, example] = readFileSync("README.md", "utf8").match(/```ts\n(.*?)```/s);
  const surroundings = `
    function fetchToken() { return Promise.resolve("${token()}"); }
    function show(order: unknown) { console.log(JSON.stringify(order)); owl.close(); }`;
  writeFileSync(
    `${project}/main.ts`,
    example.replace("wss://vip.example", world.url) + surroundings,
  );
  await run(
    project,
    resolve("node_modules/.bin/tsc"),
    "--strict",
    "--target",
    "es2022",
    "--module",
    "nodenext",
    "main.ts",
  );
  assert.equal(await run(project, process.execPath, "main.js"), '{"total":12}');
});
