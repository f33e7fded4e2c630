//! The answers to admin calls on the wire.

use super::convert::{
    duration, micros, millis, mode_from_wire, mode_to_wire, status_from_wire, status_to_wire, time,
};
use crate::{
    Records,
    admin::{
        AdminReply, DeadLetter, Exported, HubInfo, ProcedureInfo, QueueInfo, QuotaInfo,
        SubscriptionInfo, TakeoverInfo, TopicInfo,
    },
    wire::{self, admin_reply as row},
};

pub(super) fn encode(reply: AdminReply) -> wire::AdminReply {
    let hub = |info: HubInfo| row::Hub {
        address: info.address,
        topics: info.topics,
        is_executor: info.is_executor,
        is_drained: info.is_drained,
        is_leaving: info.is_leaving,
        is_unfit: info.is_unfit,
        is_full: Some(info.is_full),
        version: info.version,
        newest_level: info.newest_level,
        store_level: info.store_level,
        shards: Some(info.shards),
        load: Some(info.load),
    };
    let topic = |info: TopicInfo| row::Topic {
        name: info.name,
        owner: info.owner,
        generation: info.generation,
        first_id: info.first_id,
        last_id: info.last_id,
        bytes: info.bytes,
        subscriptions: info.subscriptions,
        backlog: info.backlog,
        own_retention: info.own_retention.into(),
        retention: info.retention.into(),
        shard: info.shard,
        load: Some(info.load),
        retained: Some(info.retained),
        retained_bytes: Some(info.retained_bytes),
        problem: info.problem,
    };
    let subscription = |info: SubscriptionInfo| row::Subscription {
        subscriber_id: info.name,
        acked: info.acked,
        delivered: info.delivered,
        backlog: info.backlog,
        backlog_age_ms: info.backlog_age.map(millis),
        mode: info.mode.map(mode_to_wire),
        label: info.label,
        peer: info.peer.as_ref().map(ToString::to_string),
        bound: info.bound,
        expiry_ms: info.expiry.map(millis),
        gap: Some(info.gap),
        passed_over: info.passed_over,
        filters: info.filters,
        filter_count: Some(info.filter_count),
        presence: info.presence,
        standbys: Some(info.standbys),
        queue: info.queue.map(
            |QueueInfo { workers, leases, retries, dead, max_attempts, backoff, holds, oldest }| {
                row::Queue {
                    workers,
                    leases,
                    retries,
                    dead,
                    max_attempts,
                    backoff_ms: millis(backoff),
                    holds,
                    oldest,
                }
            },
        ),
    };
    let procedure = |info: ProcedureInfo| row::Procedure {
        id: info.id,
        parent: info.parent,
        description: info.description,
        topic: info.topic,
        status: status_to_wire(info.status),
        children: info.children,
        finished_children: info.finished_children,
        problem: info.problem,
        submitted_micros: info.submitted.map_or(0, micros),
        finished_micros: info.finished.map(micros),
    };
    let takeover = |info: TakeoverInfo| row::Takeover {
        time_micros: micros(info.time),
        topic: info.topic,
        subscriber_id: info.subscription,
        number: info.number.into(),
        from: info.from,
        to: info.to,
    };
    let dead_letter = |letter: DeadLetter| row::DeadLetter {
        id: letter.id,
        time_micros: micros(letter.time),
        died_micros: micros(letter.died),
        attempts: letter.attempts,
        record: Records::from(&letter.message).as_bytes().clone(),
        reason: letter.reason,
    };
    let quota = |QuotaInfo { quota, bytes, topics, subscriptions, message_rate, byte_rate }| {
        row::QuotaRow { quota: quota.into(), bytes, topics, subscriptions, message_rate, byte_rate }
    };
    wire::AdminReply {
        exported: reply.exported.map(|Exported { part, next }| row::Exported { part, next }),
        quotas: reply.quotas.into_iter().map(quota).collect(),
        dead_letters: reply.dead_letters.into_iter().map(dead_letter).collect(),
        affected: Some(reply.affected).filter(|count| *count > 0),
        hubs: reply.hubs.into_iter().map(hub).collect(),
        topics: reply.topics.into_iter().map(topic).collect(),
        subscriptions: reply.subscriptions.into_iter().map(subscription).collect(),
        procedures: reply.procedures.into_iter().map(procedure).collect(),
        takeovers: reply.takeovers.into_iter().map(takeover).collect(),
    }
}

pub(super) fn decode(reply: wire::AdminReply) -> AdminReply {
    let hub = |row: row::Hub| HubInfo {
        is_full: row.is_full(),
        shards: row.shards(),
        load: row.load.unwrap_or(row.topics),
        address: row.address,
        topics: row.topics,
        is_executor: row.is_executor,
        is_drained: row.is_drained,
        is_leaving: row.is_leaving,
        is_unfit: row.is_unfit,
        version: row.version,
        newest_level: row.newest_level,
        store_level: row.store_level,
    };
    let topic = |row: row::Topic| TopicInfo {
        name: row.name,
        owner: row.owner,
        generation: row.generation,
        first_id: row.first_id,
        last_id: row.last_id,
        bytes: row.bytes,
        subscriptions: row.subscriptions,
        backlog: row.backlog,
        own_retention: row.own_retention.into(),
        retention: row.retention.into(),
        shard: row.shard,
        load: row.load.unwrap_or(1),
        retained: row.retained.unwrap_or(0),
        retained_bytes: row.retained_bytes.unwrap_or(0),
        problem: row.problem,
    };
    let subscription = |row: row::Subscription| SubscriptionInfo {
        name: row.subscriber_id,
        acked: row.acked,
        delivered: row.delivered,
        backlog: row.backlog,
        backlog_age: row.backlog_age_ms.map(duration),
        mode: row.mode.map(|mode| mode_from_wire(mode).unwrap_or_default()),
        label: row.label,
        peer: row.peer.and_then(|peer| peer.parse().ok()),
        bound: row.bound,
        expiry: row.expiry_ms.map(duration),
        gap: row.gap.unwrap_or(0),
        passed_over: row.passed_over,
        filters: row.filters,
        filter_count: row.filter_count.unwrap_or(0),
        presence: row.presence,
        standbys: row.standbys.unwrap_or(0),
        queue: row.queue.map(
            |row::Queue {
                 workers,
                 leases,
                 retries,
                 dead,
                 max_attempts,
                 backoff_ms,
                 holds,
                 oldest,
             }| QueueInfo {
                workers,
                leases,
                retries,
                dead,
                max_attempts,
                backoff: duration(backoff_ms),
                holds,
                oldest,
            },
        ),
    };
    let procedure = |row: row::Procedure| ProcedureInfo {
        id: row.id,
        parent: row.parent,
        description: row.description,
        topic: row.topic,
        status: status_from_wire(row.status).unwrap_or_default(),
        children: row.children,
        finished_children: row.finished_children,
        problem: row.problem,
        submitted: Some(time(row.submitted_micros)),
        finished: row.finished_micros.map(time),
    };
    let takeover = |row: row::Takeover| TakeoverInfo {
        time: time(row.time_micros),
        topic: row.topic,
        subscription: row.subscriber_id,
        number: row.number.into(),
        from: row.from,
        to: row.to,
    };
    let dead_letter = |row: row::DeadLetter| DeadLetter {
        id: row.id,
        time: time(row.time_micros),
        died: time(row.died_micros),
        attempts: row.attempts,
        reason: row.reason,
        message: Records::parse(row.record).into_iter().flatten().next().unwrap_or_default(),
    };
    let quota = |row::QuotaRow { quota, bytes, topics, subscriptions, message_rate, byte_rate }| {
        QuotaInfo { quota: quota.into(), bytes, topics, subscriptions, message_rate, byte_rate }
    };
    AdminReply {
        affected: reply.affected(),
        exported: reply.exported.map(|row::Exported { part, next }| Exported { part, next }),
        quotas: reply.quotas.into_iter().map(quota).collect(),
        dead_letters: reply.dead_letters.into_iter().map(dead_letter).collect(),
        hubs: reply.hubs.into_iter().map(hub).collect(),
        topics: reply.topics.into_iter().map(topic).collect(),
        subscriptions: reply.subscriptions.into_iter().map(subscription).collect(),
        procedures: reply.procedures.into_iter().map(procedure).collect(),
        takeovers: reply.takeovers.into_iter().map(takeover).collect(),
    }
}
