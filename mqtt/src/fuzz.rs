//! Feeds any bytes to all that reads a client's packets or a stored session.

use std::time::SystemTime;

use bytes::{Bytes, BytesMut};
use owlpost::{
    AttachmentNumber,
    relay::{Attached, Batch, HolderId, Operation},
};
use owlpost_protocol::session::{SessionAttach, SessionInfo, SessionState};
use owlpost_proxy::gateway::Page;
use rmqtt_codec::version::ProtocolVersion;

use crate::{
    codec::{self, Output},
    session::{Identity, Session},
};

/// Opens a lasting session on `state`, in a topic that ends at `last_id`.
pub(crate) fn open(version: ProtocolVersion, state: SessionState, last_id: u64) -> Option<Session> {
    let (topic, client) = ("mqtt".parse().ok()?, "client".parse().ok()?);
    let identity = Identity {
        topic,
        client,
        holder: HolderId(1),
        label: String::new(),
        is_lasting: true,
        has_will: false,
    };
    Session::restore(identity, &attached(state, last_id), 4, Output::new(version))
}

pub(crate) fn attached(state: SessionState, last_id: u64) -> Attached {
    let mut attached = Attached::new(AttachmentNumber::new(1, 1), last_id + 1);
    attached.session =
        Some(Box::new(SessionInfo { state, last_id, sent_until: last_id, ..Default::default() }));
    attached
}

/// Takes `bytes` as a CONNECT, as a stored session, and as the packets of each version. The hub accepts every call,
/// and delivers each message back.
///
/// # Panics
/// If the session stores a state that it cannot read, or writes what is no packet.
pub fn run(bytes: &[u8]) {
    let _ = codec::version_of(&mut BytesMut::from(bytes));
    let all = Bytes::copy_from_slice(bytes);
    let stored = [
        SessionState { settings: all.clone(), ..Default::default() },
        SessionState { progress: all, ..Default::default() },
    ];
    for version in [ProtocolVersion::MQTT3, ProtocolVersion::MQTT5] {
        for state in stored.iter().cloned().chain([SessionState::default()]) {
            open(version, state, 9).into_iter().for_each(|session| drive(session, bytes.into()));
        }
    }
}

fn drive(mut session: Session, mut input: BytesMut) {
    let (version, mut last_id) = (session.output.version, 9);
    while session.is_open() {
        match codec::decode(version, &mut input) {
            Ok(Some(packet)) => session.handle_packet(packet, 1, |_| Ok(())),
            Ok(None) => session.close(None),
            Err(refusal) => session.close(Some(refusal)),
        }
        while let Some(call) = session.next_call() {
            let mut state = SessionState::default();
            match call {
                Operation::Attach(attach) => {
                    if let Some(SessionAttach::Resume(resumed, _)) = attach.session {
                        state = resumed;
                    }
                    session.handle_attached(Ok(&attached(SessionState::default(), last_id)));
                }
                Operation::Publish(publish) => {
                    state.progress =
                        publish.session.and_then(|write| write.progress).unwrap_or_default();
                    session.handle_written(Ok(()));
                    let batch = Batch::new(last_id + 1, 0, publish.records);
                    last_id = batch.end_id() - 1;
                    session.wants_batch().then(|| session.handle_batch(batch));
                }
                other => panic!("a session has called {other:?}"),
            }
            assert!(open(version, state, last_id).is_some(), "the stored state cannot be read");
            session
                .next_page()
                .into_iter()
                .for_each(|_| session.handle_page(Page { is_caught_up: true, ..Page::default() }));
            session.advance(SystemTime::UNIX_EPOCH);
        }
        let output = &mut session.output.bytes;
        while version == ProtocolVersion::MQTT5 && !output.is_empty() {
            assert!(
                matches!(codec::decode(version, output), Ok(Some(_))),
                "the output is no packet"
            );
        }
        output.clear();
    }
}
