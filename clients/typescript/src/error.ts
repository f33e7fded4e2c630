/** Why something failed. A newer server may add kinds, so keep a default case. */
export type ErrorKind =
  | "aborted"
  | "already-exists"
  | "busy"
  | "closed"
  | "conflict"
  | "damaged"
  | "deleted"
  | "disconnected"
  | "forbidden"
  | "interrupted"
  | "invalid"
  | "key-reused"
  | "killed"
  | "limit-reached"
  | "quota-exceeded"
  | "not-found"
  | "overloaded"
  | "storage-full"
  | "superseded"
  | "timed-out"
  | "too-large"
  | "unauthenticated"
  | "unavailable"
  | "unreachable"
  | "unsupported"
  | (string & {});

/** Whether a request that failed may have taken effect all the same. */
export type Outcome = "not-stored" | "unknown";

/** All that this package throws. */
export class OwlpostError extends Error {
  override readonly name = "OwlpostError";

  constructor(
    readonly kind: ErrorKind,
    message: string,
    readonly outcome: Outcome = "not-stored",
    cause?: unknown,
  ) {
    super(message, { cause });
  }
}

/** Whether the same request may succeed later. */
export function isTransient({ kind }: OwlpostError): boolean {
  return /^(overloaded|unavailable|unreachable|disconnected|timed-out|redirect-loop)$/.test(kind);
}

export function aborted(signal: AbortSignal, outcome?: Outcome): OwlpostError {
  return new OwlpostError("aborted", "the signal has aborted it", outcome, signal.reason);
}
