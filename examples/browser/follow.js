// Keeps a subscription going across lost proxies, balancers' errors and expired tokens.

/**
 * @typedef {{server: string, topic: string, subscription: string}} Place
 * @typedef {{id: number, time: string, properties: object, text?: string, base64?: string}} Message
 *
 * @typedef {object} Connection
 * @property {(eventId: string) => Promise<unknown>} ack Rejects if it is worth repeating.
 * @property {() => void} close
 *
 * @callback Listener Hears the proxy's events, and two of a transport's own: "lost" and "refused".
 * @param {string} name
 * @param {any} [data]
 * @param {string} [eventId]
 * @returns {void}
 *
 * @typedef {(place: Place, token: string, resume: string, hear: Listener) => Connection} Transport
 *
 * @typedef {object} Options
 * @property {Transport} transport
 * @property {() => Promise<string>} getToken
 * @property {(message: Message) => void} onMessage A message is acknowledged once this has returned.
 * @property {(status: string) => void} onStatus
 */

export const HEARTBEAT_SECONDS = 5;

const FINAL = ["killed", "deleted", "damaged", "refused"];
const FIRST_PAUSE_MS = 100;
const LONGEST_PAUSE_MS = 5000;
const ACK_RETRY_PAUSE_MS = 1000;

/** @param {number} milliseconds @returns {Promise<void>} */
const sleep = (milliseconds) => new Promise((wake) => setTimeout(wake, milliseconds));

/**
 * Resolves with the reason once the subscription has ended for good.
 * @param {Place} place
 * @param {Options} options
 * @returns {Promise<string>}
 */
export async function follow(place, { transport, getToken, onMessage, onStatus }) {
  // Coming back with the last event's id is a resume, which never displaces a newer holder.
  let resume = "";
  let pause = FIRST_PAUSE_MS;

  /** @param {string} token @returns {Promise<string>} */
  const connect = (token) =>
    new Promise((resolve) => {
      let isOver = false;
      let silence = 0;
      /** @type {Listener} */
      const hear = (name, data, eventId) => {
        if (isOver) return;
        clearTimeout(silence);
        if (name === "message") {
          try {
            onMessage(data);
          } catch (error) {
            // Acks are cumulative, so going on would acknowledge this message too.
            reportError(error);
            return hear("lost");
          }
        }
        resume = eventId || resume;
        if (name === "attached") {
          pause = FIRST_PAUSE_MS;
          onStatus("attached");
        }
        // After an attach too, since the last ack may have been lost with the last connection.
        if (name === "message" || name === "attached") ack(resume);
        if (name === "gap") onStatus(`messages ${data.first} to ${data.last} are gone`);
        if (name === "interrupted") onStatus("reconnecting");
        if ([...FINAL, "expired", "lost"].includes(name)) {
          isOver = true;
          connection.close();
          return resolve(name);
        }
        watchForSilence();
      };
      // A connection can die without a word, and the browser would wait for many minutes.
      const watchForSilence = () => (silence = setTimeout(hear, 3000 * HEARTBEAT_SECONDS, "lost"));
      const connection = transport(place, token, resume, hear);
      const ack = oneAtATime(connection.ack, () => isOver);
      watchForSilence();
    });

  for (;;) {
    const ending = await getToken().then(connect, () => "lost");
    if (FINAL.includes(ending)) return ending;
    onStatus("reconnecting");
    await sleep(pause * (0.5 + Math.random()));
    pause = Math.min(2 * pause, LONGEST_PAUSE_MS);
  }
}

/**
 * Acks are cumulative, so while one is under way only the newest needs to wait.
 * @param {Connection["ack"]} send
 * @param {() => boolean} isOver
 * @returns {(eventId: string) => Promise<void>}
 */
function oneAtATime(send, isOver) {
  let [newest, isBusy] = ["", false];
  return async (eventId) => {
    newest = eventId;
    if (isBusy) return;
    isBusy = true;
    for (let acked = ""; acked !== newest && !isOver(); ) {
      const sent = newest;
      try {
        await send(sent);
        acked = sent;
      } catch {
        // On a quiet topic no later ack would make up for it.
        await sleep(ACK_RETRY_PAUSE_MS);
      }
    }
    isBusy = false;
  };
}
