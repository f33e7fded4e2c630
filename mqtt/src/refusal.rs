//! Why a packet or a connection is refused, as MQTT 5 says it.

use bytestring::ByteString;
use owlpost::{Error, ErrorKind};
use rmqtt_codec::error::DecodeError;

/// The standard's reason codes. A code means the same in every packet that can carry it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Code {
    Unspecified = 0x80,
    Malformed = 0x81,
    ProtocolError = 0x82,
    ImplementationSpecific = 0x83,
    UnsupportedVersion = 0x84,
    InvalidClientId = 0x85,
    BadPassword = 0x86,
    NotAuthorized = 0x87,
    Unavailable = 0x88,
    Busy = 0x89,
    ShuttingDown = 0x8B,
    BadAuthenticationMethod = 0x8C,
    KeepAliveTimeout = 0x8D,
    TakenOver = 0x8E,
    InvalidFilter = 0x8F,
    InvalidTopicName = 0x90,
    ReceiveMaximumExceeded = 0x93,
    InvalidAlias = 0x94,
    TooLarge = 0x95,
    QuotaExceeded = 0x97,
    AdministrativeAction = 0x98,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Refusal {
    pub(crate) code: Code,
    pub(crate) why: ByteString,
}

impl Code {
    pub(crate) fn because(self, why: impl Into<ByteString>) -> Refusal {
        Refusal { code: self, why: why.into() }
    }

    /// This code in one kind of packet, or the nearest that this kind has.
    pub(crate) fn fit<T: TryFrom<u8>>(self) -> T {
        T::try_from(self as u8).unwrap_or_else(|_| {
            match self {
                Self::BadPassword => Self::NotAuthorized,
                Self::Unavailable => Self::Busy,
                Self::TooLarge => Self::QuotaExceeded,
                Self::TakenOver | Self::ShuttingDown => Self::Unavailable,
                // Every kind has this one.
                _ => Self::ImplementationSpecific,
            }
            .fit()
        })
    }

    /// Whether the client has broken a rule of the standard.
    pub(crate) fn is_violation(self) -> bool {
        use Code::*;
        matches!(
            self,
            Malformed | ProtocolError | UnsupportedVersion | InvalidAlias | ReceiveMaximumExceeded
        )
    }
}

impl From<Error> for Refusal {
    fn from(error: Error) -> Self {
        let code = match error.kind() {
            ErrorKind::Unauthenticated => Code::BadPassword,
            ErrorKind::Forbidden => Code::NotAuthorized,
            ErrorKind::TooLarge => Code::TooLarge,
            ErrorKind::LimitReached | ErrorKind::StorageFull | ErrorKind::QuotaExceeded => {
                Code::QuotaExceeded
            }
            ErrorKind::Killed => Code::TakenOver,
            ErrorKind::Deleted => Code::AdministrativeAction,
            ErrorKind::Conflict => Code::InvalidClientId,
            ErrorKind::Busy | ErrorKind::Overloaded => Code::Busy,
            kind if kind.is_transient() => Code::Unavailable,
            _ => Code::ImplementationSpecific,
        };
        code.because(error.message())
    }
}

impl From<DecodeError> for Refusal {
    fn from(error: DecodeError) -> Self {
        match error {
            DecodeError::InvalidProtocol | DecodeError::UnsupportedProtocolLevel => {
                Code::UnsupportedVersion.because("the protocol is neither MQTT 3.1.1 nor 5")
            }
            DecodeError::InvalidClientId => {
                Code::InvalidClientId.because("an empty client id needs a clean start")
            }
            error => Code::Malformed.because(format!("a packet is malformed: {error}")),
        }
    }
}
