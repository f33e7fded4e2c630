//! The native wire's codec, and the SDK at a server that says anything.

use std::{io, sync::Arc, time::Duration};

use async_trait::async_trait;
use bytes::{BufMut, Bytes};
use owlpost::{Client, Dialer, SeededRandom, Transport};
use owlpost_protocol::{
    admin::{
        AdminReply, AdminRequest, DeadLetterRequest, Import, Page, ProcedureRequest, Quota, Seek,
        Task, TopicInfo, TopicRequest,
    },
    codec::WriteBuffer,
    frame::{
        ClientFrame, Flow, Hello, Received, Route, ServerFrame,
        stock::StockFrame,
        stock_hub::{StockAnswer, StockCall},
    },
    session::{SessionAttach, SessionEnd, SessionState, SessionWrite},
    *,
};
use tokio::io::AsyncWriteExt;

use super::{Target, briefly, simulate};

pub(super) const CODEC: Target = Target {
    name: "codec",
    run: |input| {
        let frame = Bytes::copy_from_slice(input);
        if let Ok((txn_id, Received::Extended(sent))) = Received::decode(frame.clone()) {
            let mut buffer = WriteBuffer::default();
            sent.encode(txn_id, &mut buffer);
            let again = buffer.into_frames().map(Received::decode).next();
            assert!(matches!(again, Some(Ok((_, Received::Extended(got)))) if got == sent));
        }
        if let Ok((_, ServerFrame::Delivery(_, batch))) = ServerFrame::decode(frame.clone()) {
            let messages = batch.records.clone().into_iter().map(|message| message.properties());
            assert_eq!(messages.count() as u64, batch.end_id() - batch.first_id);
        }
        let _ = StockAnswer::decode(frame);
    },
    samples: || {
        let buffers = all_requests().into_iter().chain([answers(), stock_answers()]);
        buffers.flat_map(WriteBuffer::into_frames).map(Vec::from).collect()
    },
};

pub(super) const CLIENT: Target = Target {
    name: "client",
    run: |input| simulate(use_client(Arc::new(Babbler(input.into())))),
    samples: || {
        // A stock hub's refusal of the hello comes first on the main socket, and on no other.
        let mut refusal = WriteBuffer::default();
        StockFrame::Reply(1, &Err(Error::new(ErrorKind::Invalid, ""))).encode(&mut refusal);
        [answers(), stock_answers(), refusal].map(stream).into()
    },
};

async fn use_client(dialer: Arc<dyn Dialer>) {
    let builder = Client::builder("server:1").dialer(dialer).random(Arc::new(SeededRandom::new(1)));
    let client = builder.build().expect("a valid address");
    let subscribe = async {
        let Ok(mut subscription) = client.subscribe("t", "s").await else { return };
        loop {
            match subscription.recv().await {
                Ok(delivery) => delivery.ack(),
                Err(news) if news.is_final() => return,
                Err(_) => {}
            }
        }
    };
    let admin = client.admin();
    briefly(async {
        tokio::join!(subscribe, admin.topics(Page::default()), client.publish("t", "m"))
    })
    .await;
}

/// Sends the same bytes on every connection, a few at a time, whatever it is asked.
#[derive(Debug)]
struct Babbler(Arc<[u8]>);

#[async_trait]
impl Dialer for Babbler {
    async fn dial(&self, _: &str) -> io::Result<Box<dyn Transport>> {
        let ((near, mut far), bytes) = (tokio::io::duplex(1 << 16), self.0.clone());
        tokio::spawn(async move {
            for piece in bytes.chunks(16) {
                tokio::time::sleep(Duration::from_millis(2)).await;
                far.write_all(piece).await?;
            }
            tokio::io::copy(&mut far, &mut tokio::io::sink()).await
        });
        Ok(Box::new(near))
    }
}

pub(super) fn stream(buffer: WriteBuffer) -> Vec<u8> {
    let mut bytes = Vec::new();
    for frame in buffer.into_frames() {
        bytes.put_u32(frame.len() as u32);
        bytes.put_slice(&frame);
    }
    bytes
}

fn name() -> (Topic, SubscriberId) {
    (Topic::new("t").expect("valid"), SubscriberId::new("s").expect("valid"))
}

fn message() -> Message {
    Message::from("hello").with_property("k", "v")
}

/// What clients send, a connection's worth each.
pub(super) fn all_requests() -> [WriteBuffer; 4] {
    [requests(), session_requests(), operator_requests(), stock_requests()]
}

fn requests() -> WriteBuffer {
    let ((topic, subscriber), number) = (name(), AttachmentNumber::new(1, 1));
    let mut attach = Attach::new(topic.clone(), subscriber.clone(), HolderId(1));
    (attach.credit, attach.preferences.window, attach.preferences.bound) = (999, Some(5), Some(5));
    let mut resume = attach.clone();
    resume.ticket = Some(Ticket::new(number, Some(number)));
    (resume.acked, resume.received) =
        (Some(Position { id: 1, number }), Some(Position { id: 2, number }));
    let about_topic =
        |request| Operation::Admin(AdminRequest::Topic(topic.clone(), request).into());
    let sequence = Some(Sequence::new(ProducerId(1), 1, 1));
    let keyed = Publish::single(topic.clone(), &message(), IdempotencyKey::new("key").ok());
    let deletion = ProcedureRequest::Submit(Task::Delete(topic.clone()), "nonce".into());
    let value = message().with_subject("a/b").retained();
    let mut conditional = Publish::single(topic.clone(), &value, None).expect("it is valid");
    conditional.if_id = Some(0);
    let (mut present, mut presence) = (attach.clone(), Presence::default());
    (presence.arrival, presence.will) = (Some(value.clone()), Some(value));
    (present.filters, present.presence) =
        (Filter::new("a/+").into_iter().collect(), Some(presence));
    let mut last = Read::new(topic.clone(), Start::Last(2), 999);
    (last.filters, last.tell_caught_up) = (present.filters.clone(), true);
    let (mut standby, mut worker) = (attach.clone(), attach.clone());
    (standby.mode, standby.holder) = (Mode::Standby, HolderId(2));
    (worker.mode, worker.subscriber, worker.work) =
        (Mode::Shared, SubscriberId::new("q").expect("valid"), Some(Work::default()));
    let verdicts = [
        Verdict::Extend,
        Verdict::Retry(Some(Duration::ZERO), "why".into()),
        Verdict::Reject("why".into()),
        Verdict::Ack,
    ];
    let leases = (1..).map(|counter| Position { id: 1, number: AttachmentNumber::new(1, counter) });
    let settle =
        Settle::new(topic.clone(), worker.subscriber.clone(), leases.zip(verdicts).collect());
    let redrive = about_topic(TopicRequest::DeadLetters(
        worker.subscriber.clone(),
        DeadLetterRequest::Redrive(Some(1)),
    ));
    let mut flush = Ack::new(topic.clone(), subscriber.clone(), Position { id: 1, number });
    (flush.holder, flush.first) = (Some(attach.holder), Some(number));
    let operations = [
        Operation::Attach(attach.into()),
        Operation::Publish(Publish::new(topic.clone(), (&message()).into(), sequence)),
        Operation::Publish(keyed.expect("it is small")),
        Operation::Read(Read::new(topic.clone(), Start::Id(1), 999)),
        Operation::Ack(flush),
        Operation::Attach(resume.into()),
        Operation::Publish(conditional),
        Operation::Attach(present.into()),
        Operation::Read(last),
        Operation::Attach(standby.into()),
        Operation::Attach(worker.into()),
        Operation::Settle(settle),
        redrive,
        Operation::Read(Read::new(topic.clone(), Start::Current, 999)),
        about_topic(TopicRequest::Seek(subscriber.clone(), Seek::Id(1))),
        about_topic(TopicRequest::Subscriptions(Page::default())),
        Operation::Unsubscribe(Unsubscribe::new(topic.clone(), subscriber, None)),
        Operation::Admin(AdminRequest::Procedure(deletion).into()),
    ];
    connection(operations)
}

/// What a proxy sends for an MQTT client.
fn session_requests() -> WriteBuffer {
    let ((topic, subscriber), number) = (name(), AttachmentNumber::new(1, 1));
    let mut open = Attach::new(topic.clone(), subscriber.clone(), HolderId(1));
    (open.mode, open.credit) = (Mode::CreateOrAttachOrKill, 999);
    open.session = Some(SessionAttach::Open { is_clean: false, is_transient: false });
    let state = SessionState { settings: "settings".into(), progress: "progress".into() };
    let groups = vec![SubscriberId::new("$share/g/a/+").expect("valid")];
    let mut resume = open.clone();
    (resume.ticket, resume.filters) =
        (Some(Ticket::new(number, Some(number))), Filter::new("a/#").into_iter().collect());
    resume.session = Some(SessionAttach::Resume(state, groups));
    let end = SessionEnd { sends_will: true, expiry: Some(Duration::from_secs(1)), sent_until: 1 };
    let mut write = Publish::new(topic, (&message()).into(), None);
    write.session = Some(Box::new(SessionWrite {
        subscriber,
        holder: open.holder,
        serial: 1,
        acked: Position { id: 1, number },
        progress: Some("more".into()),
        end: Some(end),
    }));
    connection([
        Operation::Attach(open.into()),
        Operation::Attach(resume.into()),
        Operation::Publish(write),
    ])
}

fn operator_requests() -> WriteBuffer {
    let ((topic, _), new) = (name(), Topic::new("new").expect("valid"));
    let mut quota = Quota::new("t");
    (quota.max_bytes, quota.max_topics, quota.max_subscriptions) = (Some(999), Some(1), Some(1));
    (quota.max_message_rate, quota.max_byte_rate) = (Some(1), Some(9));
    quota.retention.max_age = Some(Duration::from_secs(1));
    let import = Import { id: 1, offset: 0, part: "part".into(), is_last: false };
    let requests = [
        AdminRequest::Topic(topic.clone(), TopicRequest::Export(Bytes::new())),
        AdminRequest::Topic(new.clone(), TopicRequest::Import(import)),
        AdminRequest::Topic(new, TopicRequest::AbandonImport(1)),
        AdminRequest::Topic(topic.clone(), TopicRequest::SetRetention(quota.retention)),
        AdminRequest::SetQuota(quota),
        AdminRequest::Quotas("t".into()),
        AdminRequest::QuotaUse { address: "hub:1".into(), refresh: true },
        AdminRequest::Upgrade,
    ];
    let publish = Operation::Publish(Publish::new(topic, (&message()).into(), None));
    connection(
        requests.map(|request| Operation::Admin(request.into())).into_iter().chain([publish]),
    )
}

fn connection(operations: impl IntoIterator<Item = Operation>) -> WriteBuffer {
    let route = Route { should_claim: true, tried: vec!["hub:1".into()], via: vec![7] };
    let request = |operation| ClientFrame::Request(operation, route.clone(), None);
    let frames = [ClientFrame::Hello(Hello::new(Duration::from_secs(1)))]
        .into_iter()
        .chain(operations.into_iter().map(request))
        .chain([
            ClientFrame::Flows(vec![Flow { handle: Handle(2), credit: 9, acked: Some(1) }]),
            ClientFrame::Detach(Handle(5), None),
        ]);
    let mut buffer = WriteBuffer::default();
    frames.zip(1..).for_each(|(frame, txn_id)| frame.encode(txn_id, &mut buffer));
    buffer
}

fn stock_requests() -> WriteBuffer {
    let (name, preferences, mut buffer) = (name(), Preferences::default(), WriteBuffer::default());
    let calls = [
        StockCall::Create(&name, &preferences),
        StockCall::Publish(&name.0, message()),
        StockCall::Consume(&name, 1),
        StockCall::ForceAttach(&name, &preferences),
        StockCall::Unsubscribe(&name),
    ];
    let route = Route { should_claim: true, ..Route::default() };
    for (call, txn_id) in calls.into_iter().zip(1..) {
        call.encode(txn_id, &route, &mut buffer).expect("a stock hub would take it");
    }
    buffer
}

fn attached() -> Reply {
    Reply::Attached(Attached::new(AttachmentNumber::new(1, 1), 1))
}

fn batch() -> Batch {
    Batch::new(2, 1, (&message()).into())
}

/// They fit the requests of [`use_client`].
fn answers() -> WriteBuffer {
    let topics = AdminReply::from_iter([TopicInfo::default()]);
    let published = Published::new(1, false, Duration::from_secs(60));
    let (mut leased, mut promotion) = (batch(), Batch::empty(3));
    leased.leases = Some([Leased::new(7, 1, 1)].into());
    promotion.promotion = Some(Attached::new(AttachmentNumber::new(1, 2), 3).into());
    let frames = [
        (1, ServerFrame::Hello(Hello::new(Duration::from_secs(1)))),
        (1, ServerFrame::Reply(Ok(attached()))),
        (2, ServerFrame::Reply(Ok(Reply::Admin(topics.into())))),
        (3, ServerFrame::Reply(Ok(Reply::Published(published)))),
        (0, ServerFrame::Delivery(vec![Handle(1)], batch())),
        (0, ServerFrame::Delivery(vec![Handle(1)], leased)),
        (0, ServerFrame::Delivery(vec![Handle(1)], promotion)),
        (0, ServerFrame::End(Handle(1), EndReason::Moved)),
        (4, ServerFrame::Reply(Err(Error::stale_ticket(AttachmentNumber::new(2, 0))))),
        (5, ServerFrame::Reply(Err(Error::not_owner("other:1")))),
    ];
    let mut buffer = WriteBuffer::default();
    frames.iter().for_each(|(txn_id, frame)| frame.encode(*txn_id, &mut buffer));
    buffer
}

fn stock_answers() -> WriteBuffer {
    let (name, batch, mut buffer) = (name(), batch(), WriteBuffer::default());
    let published = Reply::Published(Published::new(1, false, Duration::ZERO));
    StockFrame::Reply(1, &Ok(attached())).encode(&mut buffer);
    StockFrame::Delivery(&name, &batch).encode(&mut buffer);
    StockFrame::Reply(3, &Ok(published)).encode(&mut buffer);
    StockFrame::ForcedClosed(&name).encode(&mut buffer);
    buffer
}
