//! Frames that travel towards a client that speaks the extensions.

use std::time::Duration;

use bytes::Bytes;
use prost::Message as _;

use super::{
    Hello, admin_reply,
    convert::{
        error_from_wire, ill_formed, millis, reason_from_wire, reason_to_wire, response,
        stock_refusal,
    },
    queue,
};
use crate::{
    Attached, Batch, EndReason, Error, ErrorKind, Handle, Outcome, Published, Records, Reply,
    codec::WriteBuffer,
    wire::{self, pub_sub_response::Extension},
};

/// A frame from a server.
#[derive(Clone, Debug)]
pub enum ServerFrame {
    /// Accepts the extensions, and fixes the heartbeat interval.
    Hello(Hello),
    /// Shows that the server is alive.
    Heartbeat,
    /// Answers a request. With transaction id 0, it says why the server is about to hang up.
    Reply(Result<Reply, Error>),
    /// Delivers one batch to each of several attachments.
    Delivery(Vec<Handle>, Batch),
    /// Ends an attachment.
    End(Handle, EndReason),
}

impl ServerFrame {
    /// Appends the frame to `buffer`. Frames that answer nothing have transaction id 0.
    pub fn encode(&self, txn_id: u64, buffer: &mut WriteBuffer) {
        let mut frame = response(txn_id);
        let mut records = None;
        frame.extension = Some(match self {
            Self::Hello(hello) => Extension::Hello(hello.to_wire()),
            Self::Heartbeat => Extension::Heartbeat(wire::Empty {}),
            Self::Reply(Ok(Reply::Done)) => Extension::Done(wire::Empty {}),
            Self::Reply(Ok(Reply::Published(published))) => Extension::Published(wire::Published {
                first_id: published.first_id,
                duplicate: published.duplicate,
                producer_lifetime_ms: millis(published.producer_lifetime),
                preferred_batch_bytes: Some(published.preferred_batch_bytes)
                    .filter(|bytes| *bytes > 0),
                taken: published.taken,
            }),
            Self::Reply(Ok(Reply::Attached(attached))) => Extension::Attached(attached.into()),
            Self::Reply(Ok(Reply::Settled(refused))) => Extension::Settled(wire::Settled {
                refused: refused.iter().map(|lease| (*lease).into()).collect(),
            }),
            Self::Reply(Ok(Reply::Admin(reply))) => {
                Extension::Admin(Box::new(admin_reply::encode((**reply).clone())))
            }
            Self::Reply(Err(error)) => {
                frame = stock_refusal(txn_id, error);
                Extension::Refusal(error.into())
            }
            Self::Delivery(handles, batch) => {
                records = Some(batch.records.as_bytes());
                Extension::Delivery(wire::Delivery {
                    handles: handles.iter().map(|handle| handle.0).collect(),
                    first_id: batch.first_id,
                    time_micros: batch.time_micros,
                    is_sparse: batch.is_sparse.then_some(true),
                    is_caught_up: batch.is_caught_up.then_some(true),
                    leases: queue::encode_leases(batch.leases.as_deref().unwrap_or_default()),
                    promotion: batch.promotion.as_deref().map(Into::into),
                })
            }
            Self::End(handle, reason) => {
                Extension::End(wire::End { handle: handle.0, reason: reason_to_wire(*reason) })
            }
        });
        // The client would close the connection, which other requests share.
        if let Err(error) = buffer.try_push(&frame, records) {
            Self::Reply(Err(error.with_outcome(Outcome::Unknown))).encode(txn_id, buffer);
        }
    }

    /// Decodes a frame into its transaction id and its meaning.
    ///
    /// # Errors
    /// [`ErrorKind::Unsupported`] for a stock server's frame, and [`ErrorKind::Protocol`] for one
    /// that is ill-formed.
    pub fn decode(frame: Bytes) -> Result<(u64, Self), Error> {
        let frame = wire::PubSubResponse::decode(frame).map_err(ill_formed)?;
        let extension = frame.extension.ok_or_else(|| {
            let why = "the server speaks Hedwig's protocol without Owlpost's extensions";
            Error::new(ErrorKind::Unsupported, why)
        })?;
        let meaning = match extension {
            Extension::Hello(hello) => Self::Hello(Hello::from_server(&hello)?),
            Extension::Heartbeat(_) => Self::Heartbeat,
            Extension::Done(_) => Self::Reply(Ok(Reply::Done)),
            Extension::Published(published) => Self::Reply(Ok(Reply::Published(Published {
                first_id: published.first_id,
                duplicate: published.duplicate,
                producer_lifetime: Duration::from_millis(published.producer_lifetime_ms),
                preferred_batch_bytes: published.preferred_batch_bytes(),
                taken: published.taken,
            }))),
            Extension::Attached(attached) => Self::Reply(Ok(Reply::Attached(attached.into()))),
            Extension::Settled(settled) => Self::Reply(Ok(Reply::Settled(
                settled.refused.into_iter().map(Into::into).collect(),
            ))),
            Extension::Admin(reply) => {
                Self::Reply(Ok(Reply::Admin(Box::new(admin_reply::decode(*reply)))))
            }
            Extension::Refusal(refusal) => {
                Self::Reply(Err(error_from_wire(refusal, frame.status_msg.unwrap_or_default())))
            }
            Extension::Delivery(delivery) => {
                let mut batch = match frame.records {
                    Some(records) if records.is_empty() => Batch::empty(delivery.first_id.max(1)),
                    records => {
                        let records =
                            Records::parse(records.unwrap_or_default()).map_err(ill_formed)?;
                        Batch::new(delivery.first_id, delivery.time_micros, records)
                    }
                };
                if batch.first_id.checked_add(batch.records.count()).is_none() {
                    return Err(ill_formed("its message ids overflow"));
                }
                (batch.is_sparse, batch.is_caught_up) =
                    (delivery.is_sparse(), delivery.is_caught_up());
                if !delivery.leases.is_empty() {
                    batch.leases =
                        Some(queue::decode_leases(&delivery.leases, batch.records.count())?);
                }
                batch.promotion = delivery.promotion.map(|attached| Box::new(attached.into()));
                Self::Delivery(delivery.handles.into_iter().map(Handle).collect(), batch)
            }
            Extension::End(end) => {
                // Resuming after a newer server's reason is safe: the owner refuses what it must.
                let reason = reason_from_wire(end.reason).unwrap_or(EndReason::Disconnected);
                Self::End(Handle(end.handle), reason)
            }
        };
        Ok((frame.txn_id, meaning))
    }
}

impl From<&Attached> for wire::Attached {
    fn from(attached: &Attached) -> Self {
        Self {
            number: attached.number.into(),
            created: attached.created,
            next_id: attached.next_id,
            acks_from: attached.acks_from.into(),
            preferences: (&attached.preferences).into(),
            current_until: Some(attached.current_until).filter(|id| *id > 0),
            is_standby: attached.is_standby.then_some(true),
            session: attached.session.as_deref().map(|info| Box::new(info.into())),
        }
    }
}

impl From<wire::Attached> for Attached {
    fn from(attached: wire::Attached) -> Self {
        Self {
            current_until: attached.current_until(),
            is_standby: attached.is_standby(),
            number: attached.number.into(),
            created: attached.created,
            next_id: attached.next_id,
            acks_from: attached.acks_from.into(),
            preferences: attached.preferences.into(),
            session: attached.session.map(|info| Box::new((*info).into())),
        }
    }
}
