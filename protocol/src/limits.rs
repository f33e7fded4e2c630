//! The limits that both ends of a connection agree on.

use std::time::Duration;

/// The largest frame, length prefix included. It is the limit of Hedwig's Java client.
pub const MAX_FRAME_BYTES: usize = 2 << 20;

/// The largest message: payload plus encoded properties. A stock hub's frame limit, so that
/// whatever a stock hub accepts is accepted here.
pub const MAX_MESSAGE_BYTES: usize = 1_258_291;

/// The largest batch: one message of the largest size, with its framing.
pub const MAX_BATCH_BYTES: usize = MAX_MESSAGE_BYTES + 16;

/// The longest topic name, subscriber id, holder label or idempotency key.
pub const MAX_NAME_BYTES: usize = 512;

/// The most filters of a reader or a subscription, and their most bytes and levels in all.
pub const MAX_FILTERS: usize = 1000;
/// See [`MAX_FILTERS`].
pub const MAX_FILTERS_BYTES: usize = 128 << 10;
/// See [`MAX_FILTERS`]. Each level takes some 200 bytes of a hub's memory.
pub const MAX_FILTERS_LEVELS: usize = 10_000;

/// The most messages that are leased to one worker at once.
pub const MAX_WORKER_LEASES: u32 = 65_536;

/// The most leases that one request settles.
pub const MAX_VERDICTS: usize = 10_000;

/// The longest reason for a retry or a rejection.
pub const MAX_REASON_BYTES: usize = 1024;

/// The longest token. Balancers commonly refuse a longer HTTP header.
pub const MAX_TOKEN_BYTES: usize = 8 << 10;

/// The most that a subscription's stored options may hold, keys and values together.
pub const MAX_OPTIONS_BYTES: usize = 16 << 10;

/// How many batches a producer may have unconfirmed on one topic. The owner remembers the ids of
/// that many, so it can answer any repeat with the original ids.
pub const MAX_PIPELINED_BATCHES: usize = 16;

/// The most messages of a batch that has an idempotency key for each. The owner hashes them all under
/// the topic's lock.
pub const MAX_KEYS_PER_BATCH: usize = 4096;

/// The most attachments that one delivery or flow frame names.
pub const MAX_HANDLES_PER_FRAME: usize = 8192;

/// The most proxies that a request may pass on its way to a hub.
pub const MAX_PROXIES: usize = 8;

/// The most credit that an attachment can hold. Grants beyond it are ignored.
pub const MAX_CREDIT_BYTES: u64 = 1 << 60;

/// The shortest heartbeat interval that a server agrees to.
pub const MIN_HEARTBEAT: Duration = Duration::from_millis(20);

/// The longest heartbeat interval that a server agrees to.
pub const MAX_HEARTBEAT: Duration = Duration::from_secs(600);

// The largest delivery fits a frame: a handle takes at most ten bytes.
const _: () =
    assert!(MAX_BATCH_BYTES + 10 * MAX_HANDLES_PER_FRAME + 4 * MAX_NAME_BYTES < MAX_FRAME_BYTES);
