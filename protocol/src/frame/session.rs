//! The parts of frames that are about sessions. Their bytes are copied, since they outlive the frame.

use bytes::Bytes;

use super::convert::{duration, millis};
use crate::{
    Error, HolderId, SubscriberId,
    session::{SessionAttach, SessionEnd, SessionInfo, SessionState, SessionWrite, check_size},
    wire,
};

fn copied(settings: &[u8], progress: &[u8]) -> SessionState {
    SessionState {
        settings: Bytes::copy_from_slice(settings),
        progress: Bytes::copy_from_slice(progress),
    }
}

impl From<&SessionAttach> for wire::SessionAttach {
    fn from(session: &SessionAttach) -> Self {
        match session {
            &SessionAttach::Open { is_clean, is_transient } => Self {
                open: Some(wire::session_attach::Open { is_clean, is_transient }),
                ..Self::default()
            },
            SessionAttach::Resume(state, groups) => Self {
                open: None,
                settings: state.settings.clone(),
                progress: state.progress.clone(),
                groups: groups.iter().map(SubscriberId::to_bytes).collect(),
            },
        }
    }
}

impl TryFrom<wire::SessionAttach> for SessionAttach {
    type Error = Error;

    fn try_from(session: wire::SessionAttach) -> Result<Self, Error> {
        Ok(match session.open {
            Some(wire::session_attach::Open { is_clean, is_transient }) => {
                Self::Open { is_clean, is_transient }
            }
            None => {
                let groups =
                    session.groups.iter().map(SubscriberId::new).collect::<Result<_, _>>()?;
                Self::Resume(copied(&session.settings, &session.progress), groups)
            }
        })
    }
}

impl From<&SessionInfo> for wire::SessionInfo {
    fn from(info: &SessionInfo) -> Self {
        let SessionInfo {
            state: SessionState { settings, progress },
            last_id,
            sent_until,
            has_will,
            expiry,
        } = info.clone();
        Self { settings, progress, last_id, sent_until, has_will, expiry_ms: expiry.map(millis) }
    }
}

impl From<wire::SessionInfo> for SessionInfo {
    fn from(
        wire::SessionInfo { settings, progress, last_id, sent_until, has_will, expiry_ms }: wire::SessionInfo,
    ) -> Self {
        Self {
            state: copied(&settings, &progress),
            last_id,
            sent_until,
            has_will,
            expiry: expiry_ms.map(duration),
        }
    }
}

impl From<&SessionWrite> for wire::SessionWrite {
    fn from(write: &SessionWrite) -> Self {
        Self {
            subscriber_id: write.subscriber.to_bytes(),
            holder: write.holder.0.into(),
            serial: write.serial,
            acked: write.acked.into(),
            progress: write.progress.clone(),
            end: write.end.map(|SessionEnd { sends_will, expiry, sent_until }| {
                wire::session_write::End { sends_will, expiry_ms: expiry.map(millis), sent_until }
            }),
        }
    }
}

impl TryFrom<wire::SessionWrite> for SessionWrite {
    type Error = Error;

    fn try_from(write: wire::SessionWrite) -> Result<Self, Error> {
        check_size(write.progress())?;
        Ok(Self {
            subscriber: SubscriberId::new(write.subscriber_id)?,
            holder: HolderId(write.holder.into()),
            serial: write.serial,
            acked: write.acked.into(),
            progress: write.progress.as_deref().map(Bytes::copy_from_slice),
            end: write.end.map(|wire::session_write::End { sends_will, expiry_ms, sent_until }| {
                SessionEnd { sends_will, expiry: expiry_ms.map(duration), sent_until }
            }),
        })
    }
}
