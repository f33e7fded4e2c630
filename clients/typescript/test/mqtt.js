// MQTT.js beside this client, on one topic: node test/mqtt.js MQTT-URL OWLPOST-URL
import assert from "node:assert/strict";
import { on, once } from "node:events";

import mqtt from "mqtt";

import { connect } from "../dist/index.js";

const [mqttUrl, owlpostUrl] = process.argv.slice(2);
const options = { protocolVersion: 5, clientId: "js", reconnectPeriod: 0 };
const owl = connect(owlpostUrl);
const device = await mqtt.connectAsync(mqttUrl, options);
const inbox = on(device, "message");
const next = async () => {
  const [topic, payload, packet] = (await inbox.next()).value;
  return [topic, String(payload), { ...packet.properties?.userProperties }];
};

await device.subscribeAsync(["js/kept", "js/down"], { qos: 2 });
assert.deepEqual(await next(), ["js/kept", "kept", {}]);
const { id } = await owl.publish("mqtt", "down", { subject: "js/down", properties: { k: "v" } });
assert.deepEqual(await next(), ["js/down", "down", { k: "v" }]);

await device.publishAsync("js/up", "up", { qos: 2, properties: { userProperties: { k: "w" } } });
for await (const message of owl.read("mqtt", { from: id + 1 })) {
  assert.deepEqual([message.subject, message.text(), message.properties.k], ["js/up", "up", "w"]);
  break;
}

const farewell = once(device, "disconnect");
const successor = await mqtt.connectAsync(mqttUrl, options);
assert.equal((await farewell)[0].reasonCode, 0x8e);
await successor.endAsync();
owl.close();
