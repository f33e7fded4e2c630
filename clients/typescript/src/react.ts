// Hooks for React 18 and later.

import { useCallback, useEffect, useRef, useState, useSyncExternalStore } from "react";

import type {
  Client,
  ConnectionState,
  Delivery,
  Message,
  OwlpostError,
  SubscribeOptions,
  SubscriptionStatus,
} from "./index.js";

export function useConnectionState(client: Client): ConnectionState {
  const subscribe = useCallback((changed: () => void) => client.onState(changed), [client]);
  const read = (): ConnectionState => client.state;
  return useSyncExternalStore(subscribe, read, read);
}

export interface SubscriptionState {
  readonly status: SubscriptionStatus;
  /** Why it was interrupted or has ended. It may be what `onMessage` has thrown. */
  readonly error?: unknown;
  /** Goes on after an interruption, or attaches as a new holder once it has ended. */
  readonly reattach: () => void;
}

/**
 * Holds a subscription while the component is mounted, or reads if there is no `name`. `onMessage` is awaited for
 * each message in turn, and must ack. The options are compared by value, so they can be written in place.
 */
export function useSubscription(
  client: Client,
  topic: string,
  name: string | undefined,
  onMessage: (message: Delivery) => unknown,
  options: Omit<SubscribeOptions, "signal" | "onStatus"> = {},
): SubscriptionState {
  const [state, setState] = useState<Omit<SubscriptionState, "reattach">>({ status: "attaching" });
  const [holder, setHolder] = useState(0);
  const latest = useRef({ onMessage, options });
  const resume = useRef<() => void>(undefined);
  useEffect(() => void (latest.current = { onMessage, options }));

  useEffect(() => {
    const stop = new AbortController();
    const show = (status: SubscriptionStatus, error?: unknown): void => {
      if (!stop.signal.aborted) setState({ status, error });
    };
    const { options } = latest.current;
    const all: SubscribeOptions = {
      ...options,
      signal: stop.signal,
      onGap: (gap) => latest.current.options.onGap?.(gap),
      onCaughtUp: options.onCaughtUp && ((id) => latest.current.options.onCaughtUp?.(id)),
      onStatus: show,
    };
    const run = async (): Promise<void> => {
      // The holder before this one may still be sending its last ack.
      await closing.get(client)?.get(key);
      if (stop.signal.aborted) return;
      const subscription =
        name === undefined ? client.read(topic, all) : client.subscribe(topic, name, all);
      stop.signal.addEventListener("abort", () => noteClosing(client, key, subscription.close()));
      let wake = (): void => {};
      resume.current = () => {
        subscription.reattach();
        wake();
      };
      for (;;) {
        try {
          for await (const message of subscription) await latest.current.onMessage(message);
          return;
        } catch (error) {
          if (subscription.status !== "interrupted") throw error as OwlpostError;
          await new Promise<void>((resolve) => (wake = resolve));
        }
      }
    };
    const key = JSON.stringify([topic, name]);
    show("attaching");
    run().catch((error) => show("closed", error));
    return () => {
      resume.current = undefined;
      stop.abort();
    };
  }, [client, topic, name, holder, JSON.stringify(options)]);

  const reattach = useCallback(() => {
    if (state.status === "interrupted") resume.current?.();
    if (state.status === "closed") setHolder((count) => count + 1);
  }, [state.status]);
  return { ...state, reattach };
}

const closing = new WeakMap<Client, Map<string, Promise<void>>>();

function noteClosing(client: Client, key: string, closed: Promise<void>): void {
  const byKey = closing.get(client) ?? new Map<string, Promise<void>>();
  closing.set(client, byKey.set(key, closed));
  void closed.then(() => byKey.get(key) === closed && byKey.delete(key));
}

export interface ValuesState {
  /** It is a new map after each change. */
  readonly values: ReadonlyMap<string, Message>;
  readonly isReady: boolean;
  readonly error?: OwlpostError;
}

const NO_VALUES: ValuesState = { values: new Map(), isReady: false };

/** At most so often is the map copied, and the component rendered. */
const RENDER_MS = 16;

export function useCurrentValues(
  client: Client,
  topic: string,
  filters?: readonly string[],
): ValuesState {
  const [state, setState] = useState(NO_VALUES);
  useEffect(() => {
    let timer: ReturnType<typeof setTimeout> | undefined;
    const render = (): void => {
      timer = undefined;
      setState({ values: new Map(values.map), isReady: true });
    };
    const values = client.values(topic, {
      filters,
      onChange: () => void (timer ??= setTimeout(render, RENDER_MS)),
      onError: (error) => setState((state) => ({ ...state, error })),
    });
    return () => {
      clearTimeout(timer);
      void values.close();
      setState(NO_VALUES);
    };
  }, [client, topic, JSON.stringify(filters)]);
  return state;
}
