//! Conversions of the values that frames in both directions hold.

use std::time::{Duration, SystemTime};

use bytes::Bytes;

use crate::{
    AttachmentNumber, EndReason, Error, ErrorKind, Message, Mode, Outcome, Position, Preferences,
    Presence, Records, Start, admin::ProcedureStatus, wire,
};

/// Maps an enum to the wire's enum of the same variants, and back. Variants that the wire lacks follow,
/// with the one that stands in for them. A variant that is in neither list does not compile.
macro_rules! same_variants {
    (
        $to_wire:ident, $from_wire:ident, $ours:ty, $theirs:ty, [$($variant:ident),* $(,)?]
        $(, [$($only_ours:ident),* $(,)?] => $stand_in:ident)*
    ) => {
        pub(super) fn $to_wire(value: $ours) -> i32 {
            match value {
                $(<$ours>::$variant => <$theirs>::$variant as i32,)*
                $($(<$ours>::$only_ours)|* => <$theirs>::$stand_in as i32,)*
            }
        }

        pub(super) fn $from_wire(value: i32) -> Option<$ours> {
            Some(match <$theirs>::try_from(value).ok()? {
                $(<$theirs>::$variant => <$ours>::$variant,)*
            })
        }
    };
}

same_variants!(
    mode_to_wire,
    mode_from_wire,
    Mode,
    wire::attach::Mode,
    [Create, Attach, CreateOrAttach, CreateOrAttachOrKill, Admin, Standby, Shared]
);

same_variants!(
    reason_to_wire,
    reason_from_wire,
    EndReason,
    wire::end::Reason,
    [
        Disconnected,
        Killed,
        Deleted,
        Moved,
        ShuttingDown,
        Suspended,
        Repositioned,
        Expired,
        Damaged,
        Replaced,
    ]
);

same_variants!(
    status_to_wire,
    status_from_wire,
    ProcedureStatus,
    wire::admin_reply::procedure::Status,
    [Queued, Running, Waiting, RollingBack, Succeeded, Failed, Bypassed,]
);

// The kinds that arise inside a client cross the wire as `Unavailable`. An older client takes a quota for any other limit.
same_variants!(
    kind_to_wire,
    kind_from_wire,
    ErrorKind,
    wire::refusal::Kind,
    [
        Unavailable,
        Invalid,
        TooLarge,
        Unsupported,
        AlreadyExists,
        NotFound,
        Busy,
        Killed,
        Deleted,
        Superseded,
        StaleTicket,
        NotOwner,
        OutOfOrder,
        UnknownProducer,
        Overloaded,
        LimitReached,
        StorageFull,
        Damaged,
        Unauthenticated,
        Forbidden,
        KeyReused,
        Conflict,
    ],
    [Unreachable, Disconnected, TimedOut, RedirectLoop, Protocol, Closed, Stopped, ProcedureFailed, Other]
        => Unavailable,
    [QuotaExceeded] => LimitReached
);

pub(super) fn millis(duration: Duration) -> u64 {
    duration.as_millis().try_into().unwrap_or(u64::MAX)
}

/// The inverse of [`millis`], which keeps "no limit" as it is.
pub(super) fn duration(millis: u64) -> Duration {
    if millis == u64::MAX { Duration::MAX } else { Duration::from_millis(millis) }
}

pub(super) fn micros(time: SystemTime) -> u64 {
    let since_epoch = time.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default();
    since_epoch.as_micros().try_into().unwrap_or(u64::MAX)
}

pub(super) fn time(micros: u64) -> SystemTime {
    SystemTime::UNIX_EPOCH + Duration::from_micros(micros)
}

pub(super) fn ill_formed(cause: impl std::fmt::Display) -> Error {
    Error::new(ErrorKind::Protocol, format!("the server sent an ill-formed frame: {cause}"))
}

/// A successful response with nothing in it yet.
pub(super) fn response(txn_id: u64) -> wire::PubSubResponse {
    wire::PubSubResponse { txn_id, ..Default::default() }
}

/// `error` as a stock client understands it.
pub(super) fn stock_refusal(txn_id: u64, error: &Error) -> wire::PubSubResponse {
    use wire::StatusCode as Status;
    let status = match error.kind() {
        ErrorKind::Invalid | ErrorKind::TooLarge | ErrorKind::Unsupported => {
            Status::MalformedRequest
        }
        ErrorKind::AlreadyExists => Status::ClientAlreadySubscribed,
        ErrorKind::NotFound | ErrorKind::Deleted => Status::ClientNotSubscribed,
        ErrorKind::Busy | ErrorKind::Killed => Status::TopicBusy,
        ErrorKind::NotOwner => Status::NotResponsibleForTopic,
        _ => Status::ServiceDown,
    };
    let text = error.stock_owner().unwrap_or_else(|| error.message().into());
    wire::PubSubResponse { status_code: status as i32, status_msg: Some(text), ..response(txn_id) }
}

impl From<&Error> for wire::Refusal {
    fn from(error: &Error) -> Self {
        Self {
            kind: kind_to_wire(error.kind()),
            outcome_unknown: error.outcome() == Outcome::Unknown,
            current: error.current_number().map(Into::into),
            owner: error.owner().map(Into::into),
            missing_feature: error.missing_feature().map(Into::into),
            is_quota: (error.kind() == ErrorKind::QuotaExceeded).then_some(true),
            retry_after_ms: error.retry_after().map(millis),
        }
    }
}

pub(super) fn error_from_wire(refusal: wire::Refusal, message: String) -> Error {
    // A newer server's kind is not known to pass by itself, so it must not be retried blindly.
    let kind = kind_from_wire(refusal.kind).unwrap_or(ErrorKind::Other);
    let outcome = if refusal.outcome_unknown { Outcome::Unknown } else { Outcome::NotStored };
    match (kind, refusal.current, refusal.owner) {
        (ErrorKind::StaleTicket, Some(current), _) => Error::stale_ticket(current.into()),
        (ErrorKind::NotOwner, _, Some(owner)) => Error::not_owner(owner),
        _ if refusal.is_quota == Some(true) => {
            let error = Error::new(ErrorKind::QuotaExceeded, message);
            refusal.retry_after_ms.map(duration).into_iter().fold(error, Error::with_retry_after)
        }
        _ => refusal
            .missing_feature
            .into_iter()
            .fold(Error::new(kind, message), Error::with_missing_feature),
    }
    .with_outcome(outcome)
}

impl From<AttachmentNumber> for wire::Number {
    fn from(number: AttachmentNumber) -> Self {
        Self { epoch: number.epoch(), counter: number.counter() }
    }
}

impl From<wire::Number> for AttachmentNumber {
    fn from(number: wire::Number) -> Self {
        Self::new(number.epoch, number.counter)
    }
}

impl From<u128> for wire::Id {
    fn from(id: u128) -> Self {
        Self { high: (id >> 64) as u64, low: id as u64 }
    }
}

impl From<wire::Id> for u128 {
    fn from(id: wire::Id) -> Self {
        u128::from(id.high) << 64 | u128::from(id.low)
    }
}

impl From<Position> for wire::Position {
    fn from(position: Position) -> Self {
        Self { id: position.id, number: position.number.into() }
    }
}

impl From<wire::Position> for Position {
    fn from(position: wire::Position) -> Self {
        Self { id: position.id, number: position.number.into() }
    }
}

impl From<Start> for wire::Start {
    fn from(start: Start) -> Self {
        use wire::start::Position::{Current, Earliest, Id, Last, Latest, TimeMicros};
        let position = match start {
            Start::Earliest => Earliest(wire::Empty {}),
            Start::Latest => Latest(wire::Empty {}),
            Start::Id(id) => Id(id),
            Start::Current => Current(wire::Empty {}),
            Start::Time(time) => TimeMicros(micros(time)),
            Start::Last(count) => Last(count),
        };
        Self { position: Some(position) }
    }
}

impl TryFrom<wire::Start> for Start {
    type Error = Error;

    fn try_from(start: wire::Start) -> Result<Self, Error> {
        use wire::start::Position::{Current, Earliest, Id, Last, Latest, TimeMicros};
        match start.position {
            Some(Earliest(_)) => Ok(Self::Earliest),
            Some(Latest(_)) => Ok(Self::Latest),
            Some(Id(id)) => Ok(Self::Id(id)),
            Some(Current(_)) => Ok(Self::Current),
            Some(TimeMicros(micros)) => Ok(Self::Time(time(micros))),
            Some(Last(count)) => Ok(Self::Last(count)),
            None => Err(Error::new(ErrorKind::Unsupported, "the start position is unknown")),
        }
    }
}

impl From<&Preferences> for wire::Preferences {
    fn from(preferences: &Preferences) -> Self {
        let entry = |(key, value): (&String, &Bytes)| wire::map::Entry {
            key: Some(key.clone()),
            value: Some(value.clone()),
        };
        let entries: Vec<_> = preferences.options.iter().map(entry).collect();
        Self {
            options: (!entries.is_empty()).then_some(wire::Map { entries }),
            message_bound: preferences.bound,
            message_filter: None,
            message_window_size: preferences.window,
            expiry_ms: preferences.expiry.map(millis),
        }
    }
}

impl From<wire::Preferences> for Preferences {
    fn from(preferences: wire::Preferences) -> Self {
        let mut options = std::collections::BTreeMap::new();
        for entry in preferences.options.unwrap_or_default().entries {
            // The first of two equal keys wins, as on a stock hub. Values outlive their frame.
            let value = || Bytes::copy_from_slice(entry.value.as_deref().unwrap_or_default());
            options.entry(entry.key.clone().unwrap_or_default()).or_insert_with(value);
        }
        Self {
            bound: preferences.message_bound,
            window: preferences.message_window_size,
            expiry: preferences.expiry_ms.map(duration),
            options,
        }
    }
}

impl From<&Presence> for wire::Presence {
    fn from(Presence { arrival, will, grace }: &Presence) -> Self {
        let pack =
            |message: &Option<Message>| Some(Records::from(message.as_ref()?).as_bytes().clone());
        Self { arrival: pack(arrival), will: pack(will), grace_ms: millis(*grace) }
    }
}

impl TryFrom<wire::Presence> for Presence {
    type Error = Error;

    fn try_from(presence: wire::Presence) -> Result<Self, Error> {
        // Copied, since it outlives its frame.
        let unpack = |packed: Bytes| match Records::parse(Bytes::copy_from_slice(&packed))? {
            records if records.count() == 1 => Ok(records.into_iter().next().unwrap_or_default()),
            _ => Err(Error::new(ErrorKind::Invalid, "a presence or will is more than one message")),
        };
        let (arrival, will) =
            (presence.arrival.map(unpack).transpose()?, presence.will.map(unpack).transpose()?);
        Ok(Self { arrival, will, grace: duration(presence.grace_ms) })
    }
}
