// One attempt at a connection: a WebSocket, or a share in another tab's.

import { OwlpostError } from "./error.js";
import { errorOf, type Event } from "./wire.js";

export interface LinkListener {
  opened(): void;
  heard(event: Event): void;
  /** It `isHandover` if only the tab that has the socket has changed. */
  closed(isHandover?: boolean): void;
}

export interface Link {
  send(json: string): void;
  /** Its listener hears nothing after this. If it `isDead`, the socket is of no use to other tabs either. */
  close(isDead?: boolean): void;
}

export type Dial = (url: string, listener: LinkListener) => Link;

export const dialSocket: Dial = (url, listener) => {
  const socket = new WebSocket(url);
  const close = (): void => {
    socket.onopen = socket.onmessage = socket.onclose = socket.onerror = null;
    socket.close();
  };
  socket.onopen = () => listener.opened();
  socket.onmessage = ({ data }: MessageEvent<string>) => {
    for (const event of JSON.parse(data) as Event[]) {
      if (socket.onmessage) listener.heard(event);
    }
  };
  socket.onclose = socket.onerror = () => {
    close();
    listener.closed();
  };
  return { send: (json) => socket.send(json), close };
};

/** A WebSocket does not tell why it was refused, so this asks the same address over HTTP. */
export async function explainFailure(url: string): Promise<OwlpostError> {
  let why = "it does not answer";
  try {
    const response = await fetch(url.replace(/^ws/, "http"), { signal: AbortSignal.timeout(2000) });
    why = `the answer is ${response.status}`;
    const refusal = errorOf((await response.json()) as Event);
    if ([401, 403, 429, 503].includes(response.status) && refusal.kind) return refusal;
    if (refusal.kind === "invalid") why = "HTTP gets through, but the WebSocket did not";
  } catch {
    // It is not Owlpost that has answered, if anything has.
  }
  return new OwlpostError("unreachable", `cannot connect to ${new URL(url).host}: ${why}`);
}
