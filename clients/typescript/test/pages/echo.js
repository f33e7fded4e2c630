// Runs alike in Node and in a page. It passes each message of the topic `in` on to the topic `name`, and then acks it.

export async function echo(connect, url, name, tokenUrl) {
  const token = async () => (await fetch(tokenUrl)).text();
  const owl = connect(url, { token, heartbeatSeconds: 1, timeoutSeconds: 120 });
  try {
    for await (const message of owl.subscribe("in", name, { mode: "kill", resume: true })) {
      await owl.publish(name, message.text());
      message.ack();
    }
  } catch (error) {
    await owl.publish(name, String(error));
  }
}
