//! Admin calls on the wire.

use std::time::Duration;

use super::convert::{duration, micros, millis, time};
use crate::{
    Error, ErrorKind, SubscriberId, Topic,
    admin::{
        AdminRequest, Bypass, DeadLetterRequest, Import, Page, ProcedureRequest, Quota, Retention,
        Seek, Task, TopicRequest,
    },
    names::check_text,
    wire::{
        self, Empty,
        admin_request::{self as call, Call, seek::Target, submit},
    },
};

pub(super) fn encode(request: &AdminRequest) -> wire::AdminRequest {
    let call = match request.clone() {
        AdminRequest::Hubs => Call::Hubs(Empty {}),
        AdminRequest::Upgrade => Call::Upgrade(Empty {}),
        AdminRequest::Quotas(prefix) => Call::Quotas(prefix),
        AdminRequest::SetQuota(quota) => Call::SetQuota(quota.into()),
        AdminRequest::QuotaUse { address, refresh } => {
            Call::QuotaUse(call::QuotaUse { address, refresh })
        }
        AdminRequest::Topics(page) => Call::Topics(page.into()),
        AdminRequest::Hub { address, drain, limit } => {
            Call::Hub(call::Hub { address, drain, limit })
        }
        AdminRequest::Takeovers(address) => Call::Takeovers(address),
        AdminRequest::Topic(_, request) => encode_topic_request(request),
        AdminRequest::Procedure(request) => encode_procedure_request(request),
    };
    wire::AdminRequest { call: Some(call) }
}

fn encode_topic_request(request: TopicRequest) -> Call {
    match request {
        TopicRequest::Describe => Call::Describe(Empty {}),
        TopicRequest::Export(next) => Call::Export(next),
        TopicRequest::Import(Import { id, offset, part, is_last }) => {
            Call::Import(call::Import { id, offset, part, is_last })
        }
        TopicRequest::AbandonImport(id) => Call::AbandonImport(id),
        TopicRequest::Topics(page) => Call::TopicsOfShard(page.into()),
        TopicRequest::Subscriptions(page) => Call::Subscriptions(page.into()),
        TopicRequest::Seek(subscriber, seek) => Call::Seek(call::Seek {
            subscriber_id: subscriber.to_string(),
            target: Some(match seek {
                Seek::Earliest => Target::TimeMicros(0),
                Seek::Latest => Target::TimeMicros(u64::MAX),
                Seek::Id(id) => Target::Id(id),
                Seek::Time(time) => Target::TimeMicros(micros(time)),
            }),
        }),
        TopicRequest::SetRetention(retention) => Call::SetRetention(retention.into()),
        TopicRequest::ApplyRetention => Call::ApplyRetention(Empty {}),
        TopicRequest::DeadLetters(subscriber, request) => {
            let about = |id| call::DeadLetters { subscriber_id: subscriber.to_string(), id };
            match request {
                DeadLetterRequest::List(after) => Call::Dead(about(Some(after))),
                DeadLetterRequest::Redrive(id) => Call::Redrive(about(id)),
                DeadLetterRequest::Discard(id) => Call::Discard(about(id)),
            }
        }
        TopicRequest::HandOver { from, to } => Call::HandOver(call::HandOver { from, to }),
        TopicRequest::Delete { generation } => Call::Delete(call::Delete { generation }),
    }
}

fn encode_procedure_request(request: ProcedureRequest) -> Call {
    match request {
        ProcedureRequest::Submit(task, nonce) => {
            let task = match task {
                Task::Move(topic, to) => {
                    submit::Task::Move(submit::Move { topic: topic.to_string(), to })
                }
                Task::Drain(hub) => submit::Task::Drain(hub),
                Task::Delete(topic) => submit::Task::Delete(topic.to_string()),
                Task::Rebalance => submit::Task::Rebalance(Empty {}),
            };
            Call::Submit(call::Submit { nonce, task: Some(task) })
        }
        ProcedureRequest::List { after, limit } => {
            Call::Procedures(call::Procedures { after, limit })
        }
        ProcedureRequest::Get(id) => Call::Procedure(id),
        ProcedureRequest::Acknowledge(id) => Call::Acknowledge(id),
        ProcedureRequest::Abort { id, interrupt } => Call::Abort(call::Abort { id, interrupt }),
        ProcedureRequest::Bypass(id, Bypass { wait, force, recursive }) => {
            Call::Bypass(call::Bypass { id, wait_ms: millis(wait), force, recursive })
        }
    }
}

/// `topic` is the name in the frame, for the calls that have one.
pub(super) fn decode(request: wire::AdminRequest, topic: &[u8]) -> Result<AdminRequest, Error> {
    let about_topic = |request| Ok(AdminRequest::Topic(Topic::or_shard(topic)?, request));
    let about_procedures = |request| Ok(AdminRequest::Procedure(request));
    let about_letters = |subscriber: &str, request| {
        about_topic(TopicRequest::DeadLetters(SubscriberId::new(subscriber)?, request))
    };
    match request.call.ok_or_else(unknown)? {
        Call::Dead(call) => about_letters(&call.subscriber_id, DeadLetterRequest::List(call.id())),
        Call::Redrive(call) => {
            about_letters(&call.subscriber_id, DeadLetterRequest::Redrive(call.id))
        }
        Call::Discard(call) => {
            about_letters(&call.subscriber_id, DeadLetterRequest::Discard(call.id))
        }
        Call::Hubs(_) => Ok(AdminRequest::Hubs),
        Call::Upgrade(_) => Ok(AdminRequest::Upgrade),
        Call::Quotas(prefix) => Quota::new(&prefix).check().map(|()| AdminRequest::Quotas(prefix)),
        Call::SetQuota(quota) => {
            let quota = Quota::from(quota);
            quota.check().map(|()| AdminRequest::SetQuota(quota))
        }
        Call::QuotaUse(call::QuotaUse { address, refresh }) => {
            Ok(AdminRequest::QuotaUse { address: hub(address)?, refresh })
        }
        Call::Export(next) => about_topic(TopicRequest::Export(next)),
        Call::Import(call::Import { id, offset, part, is_last }) => {
            about_topic(TopicRequest::Import(Import { id, offset, part, is_last }))
        }
        Call::AbandonImport(id) => about_topic(TopicRequest::AbandonImport(id)),
        Call::Topics(page) => Ok(AdminRequest::Topics(page.try_into()?)),
        Call::Hub(call::Hub { address, drain, limit }) => Ok(AdminRequest::Hub {
            address: hub(address)?,
            drain,
            limit: limit.min(Page::MAX_LIMIT),
        }),
        Call::Takeovers(address) => Ok(AdminRequest::Takeovers(hub(address)?)),
        Call::TopicsOfShard(page) => about_topic(TopicRequest::Topics(page.try_into()?)),
        Call::Describe(_) => about_topic(TopicRequest::Describe),
        Call::Subscriptions(page) => about_topic(TopicRequest::Subscriptions(page.try_into()?)),
        Call::Seek(call::Seek { subscriber_id, target }) => {
            let seek = match target.ok_or_else(unknown)? {
                Target::Id(id) => Seek::Id(id),
                Target::TimeMicros(0) => Seek::Earliest,
                Target::TimeMicros(u64::MAX) => Seek::Latest,
                Target::TimeMicros(micros) => Seek::Time(time(micros)),
            };
            about_topic(TopicRequest::Seek(SubscriberId::new(subscriber_id)?, seek))
        }
        Call::SetRetention(retention) => about_topic(TopicRequest::SetRetention(retention.into())),
        Call::ApplyRetention(_) => about_topic(TopicRequest::ApplyRetention),
        Call::HandOver(call::HandOver { from, to }) => {
            let (from, to) = (from.map(hub).transpose()?, to.map(hub).transpose()?);
            about_topic(TopicRequest::HandOver { from, to })
        }
        Call::Delete(call::Delete { generation }) => {
            about_topic(TopicRequest::Delete { generation })
        }
        Call::Submit(call::Submit { nonce, task }) => {
            check_text("nonce", nonce.as_bytes())?;
            let task = match task.ok_or_else(unknown)? {
                submit::Task::Move(task) => Task::Move(Topic::new(task.topic)?, hub(task.to)?),
                submit::Task::Drain(address) => Task::Drain(hub(address)?),
                submit::Task::Delete(topic) => Task::Delete(Topic::new(topic)?),
                submit::Task::Rebalance(_) => Task::Rebalance,
            };
            about_procedures(ProcedureRequest::Submit(task, nonce))
        }
        Call::Procedures(call::Procedures { after, limit }) => {
            about_procedures(ProcedureRequest::List { after, limit: limit.min(Page::MAX_LIMIT) })
        }
        Call::Procedure(id) => about_procedures(ProcedureRequest::Get(id)),
        Call::Acknowledge(id) => about_procedures(ProcedureRequest::Acknowledge(id)),
        Call::Abort(call::Abort { id, interrupt }) => {
            about_procedures(ProcedureRequest::Abort { id, interrupt })
        }
        Call::Bypass(call::Bypass { id, wait_ms, force, recursive }) => {
            let how = Bypass { wait: Duration::from_millis(wait_ms), force, recursive };
            about_procedures(ProcedureRequest::Bypass(id, how))
        }
    }
}

fn hub(address: String) -> Result<String, Error> {
    check_text("hub's address", address.as_bytes())?;
    Ok(address)
}

fn unknown() -> Error {
    Error::new(ErrorKind::Unsupported, "the admin call is unknown")
}

impl From<Page> for call::Page {
    fn from(Page { prefix, after, limit }: Page) -> Self {
        Self { prefix, after, limit }
    }
}

impl TryFrom<call::Page> for Page {
    type Error = Error;

    fn try_from(call::Page { prefix, after, limit }: call::Page) -> Result<Self, Error> {
        check_text("listing's prefix", prefix.as_bytes())?;
        check_text("name to list after", after.as_bytes())?;
        Ok(Self { prefix, after, limit: limit.min(Self::MAX_LIMIT) })
    }
}

impl From<Retention> for wire::Retention {
    fn from(Retention { max_age, max_bytes }: Retention) -> Self {
        Self { max_age_ms: max_age.map(millis), max_bytes }
    }
}

impl From<wire::Retention> for Retention {
    fn from(wire::Retention { max_age_ms, max_bytes }: wire::Retention) -> Self {
        Self { max_age: max_age_ms.map(duration), max_bytes }
    }
}

impl From<Quota> for wire::Quota {
    fn from(quota: Quota) -> Self {
        let Quota {
            prefix,
            max_bytes,
            max_topics,
            max_subscriptions,
            max_message_rate,
            max_byte_rate,
            retention,
        } = quota;
        Self {
            prefix,
            max_bytes,
            max_topics,
            max_subscriptions,
            max_message_rate,
            max_byte_rate,
            retention: retention.into(),
        }
    }
}

impl From<wire::Quota> for Quota {
    fn from(quota: wire::Quota) -> Self {
        let wire::Quota {
            prefix,
            max_bytes,
            max_topics,
            max_subscriptions,
            max_message_rate,
            max_byte_rate,
            retention,
        } = quota;
        Self {
            prefix,
            max_bytes,
            max_topics,
            max_subscriptions,
            max_message_rate,
            max_byte_rate,
            retention: retention.into(),
        }
    }
}

impl Quota {
    /// Its form on the wire, which the metadata store and backups have too.
    #[doc(hidden)]
    pub fn to_bytes(&self) -> Vec<u8> {
        prost::Message::encode_to_vec(&wire::Quota::from(self.clone()))
    }

    /// `None` if `bytes` are no quota, or have a field that this version does not know.
    #[doc(hidden)]
    pub fn from_bytes(bytes: &[u8]) -> Option<Self> {
        let quota = Self::from(<wire::Quota as prost::Message>::decode(bytes).ok()?);
        (quota.to_bytes() == bytes).then_some(quota)
    }
}
