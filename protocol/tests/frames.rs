//! Frames survive the trip through the codec, and bad bytes are errors.

use std::time::Duration;

use bytes::{Bytes, BytesMut};
use owlpost_protocol::{
    codec::{FrameDecoder, FrameError, WriteBuffer},
    frame::{stock::*, *},
    *,
};
use proptest::{prelude::*, test_runner::RngSeed};
use tokio_util::codec::Decoder;

fn written(fill: impl FnOnce(&mut WriteBuffer)) -> Vec<u8> {
    let (mut buffer, mut bytes) = (WriteBuffer::default(), Vec::new());
    fill(&mut buffer);
    let length = buffer.len();
    let runtime = tokio::runtime::Builder::new_current_thread().build().unwrap();
    runtime.block_on(buffer.write_to(&mut bytes)).unwrap();
    assert_eq!(bytes.len(), length);
    bytes
}

fn frames(bytes: &[u8], chunk: usize) -> Result<Vec<Bytes>, FrameError> {
    let (mut decoder, mut input, mut frames) = (FrameDecoder::default(), BytesMut::new(), vec![]);
    for piece in bytes.chunks(chunk) {
        input.extend_from_slice(piece);
        while let Some(frame) = decoder.decode(&mut input)? {
            frames.push(frame);
        }
    }
    decoder.decode_eof(&mut input)?;
    Ok(frames)
}

fn topic() -> Topic {
    Topic::new("t").unwrap()
}

fn number() -> impl Strategy<Value = AttachmentNumber> {
    any::<(u64, u64)>().prop_map(|(epoch, counter)| AttachmentNumber::new(epoch, counter))
}

fn records() -> impl Strategy<Value = Records> {
    let size = prop_oneof![0..200usize, 4000..40_000usize];
    prop::collection::vec((size, prop::option::of(".{0,9}")), 1..5).prop_map(|messages| {
        let mut builder = RecordsBuilder::default();
        for (size, property) in messages {
            let message = Message::new(vec![size as u8; size]);
            builder.push(&property.into_iter().fold(message, |m, key| m.with_property(key, "v")));
        }
        builder.finish()
    })
}

fn operation() -> impl Strategy<Value = Operation> {
    let subscriber = || SubscriberId::new("s").unwrap();
    let publish = (records(), any::<Option<(u128, u64, u64)>>()).prop_map(|(records, sequence)| {
        let sequence = sequence.map(|(id, epoch, n)| Sequence::new(ProducerId(id), epoch, n));
        Operation::Publish(Publish::new(topic(), records, sequence))
    });
    let attach = (any::<(u128, u64, Option<u32>)>(), number(), prop::option::of(number()))
        .prop_map(move |((holder, id, window), number, first)| {
            let mut attach = Attach::new(topic(), subscriber(), HolderId(holder));
            attach.mode = Mode::CreateOrAttachOrKill;
            attach.ticket = Some(Ticket::new(number, first));
            attach.acked = Some(Position { id, number });
            attach.start = Start::Id(id);
            attach.preferences.window = window;
            attach.preferences.options.insert("k".into(), "v".into());
            attach.label = "pod".into();
            Operation::Attach(Box::new(attach))
        });
    let read = any::<u64>().prop_map(|n| Operation::Read(Read::new(topic(), Start::Latest, n)));
    let unsubscribe = prop::option::of(number())
        .prop_map(move |n| Operation::Unsubscribe(Unsubscribe::new(topic(), subscriber(), n)));
    let ack = (any::<(u64, Option<u128>)>(), number(), prop::option::of(number())).prop_map(
        move |((id, holder), number, first)| {
            let mut ack = Ack::new(topic(), subscriber(), Position { id, number });
            (ack.holder, ack.first) = (holder.map(HolderId), first);
            Operation::Ack(ack)
        },
    );
    prop_oneof![publish, attach, read, ack, unsubscribe]
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn requests_survive_any_chunking(
        operations in prop::collection::vec(operation(), 1..6),
        chunk in 7..70_000usize,
    ) {
        let route = Route { should_claim: true, via: vec![9], ..Route::default() };
        let sent: Vec<_> =
            operations.into_iter().map(|op| ClientFrame::Request(op, route.clone(), "a.b.c".parse().ok())).collect();
        let bytes = written(|buffer| sent.iter().for_each(|frame| frame.encode(7, buffer)));
        let frames = frames(&bytes, chunk).unwrap();
        prop_assert_eq!(frames.len(), sent.len());
        for (frame, sent) in frames.into_iter().zip(sent) {
            let (7, Received::Extended(received)) = Received::decode(frame).unwrap() else {
                panic!("misread {sent:?}");
            };
            prop_assert_eq!(received, sent);
        }
    }

    #[test]
    fn a_delivery_survives_the_wire_in_any_slices(
        records in records(),
        first_id in 1..u64::MAX / 2,
        max_count in 1..6u64,
        credit in 1..50_000u64,
    ) {
        let batch = Batch::new(first_id, 7, records);
        let (mut received, mut bookmark) = (Vec::new(), Bookmark::default());
        while first_id + (received.len() as u64) < batch.end_id() {
            let next_id = first_id + received.len() as u64;
            let slice = batch.slice(next_id, max_count, credit, &mut bookmark);
            let bytes = written(|b| ServerFrame::Delivery(vec![Handle(3)], slice).encode(0, b));
            let frame = frames(&bytes, 999).unwrap().remove(0);
            let (0, ServerFrame::Delivery(_, slice)) = ServerFrame::decode(frame).unwrap() else {
                panic!("not a delivery");
            };
            prop_assert!(slice.first_id == next_id && slice.records.count() <= max_count);
            received.extend(slice.records);
        }
        prop_assert_eq!(received, batch.records.into_iter().collect::<Vec<_>>());
    }

    #[test]
    fn a_damaged_frame_never_panics(operation in operation(), at: usize, byte: u8) {
        let mut bytes = written(|b| ClientFrame::Request(operation, Route::default(), None).encode(1, b));
        let at = 4 + at % (bytes.len() - 4).min(80);
        bytes[at] = byte;
        let frame = Bytes::from(bytes).slice(4..);
        if let Err(error) = Received::decode(frame.clone()) {
            prop_assert_eq!(error.kind(), ErrorKind::Invalid);
        }
        let _either_way = ServerFrame::decode(frame);
    }
}

#[test]
fn a_refusal_keeps_its_details() {
    let number = AttachmentNumber::new(3, 4);
    let in_doubt = Error::in_doubt(ErrorKind::Unavailable, "why");
    let upgrade = Operation::Admin(Box::new(admin::AdminRequest::Upgrade));
    let lack = Features::default().check(upgrade.features(), "hub:1").unwrap_err();
    assert_eq!(lack.missing_feature(), Some("upgrade"));
    for sent in [lack, Error::stale_ticket(number), Error::not_owner("[::1]:4080"), in_doubt] {
        let bytes = written(|buffer| ServerFrame::Reply(Err(sent.clone())).encode(9, buffer));
        let (9, ServerFrame::Reply(Err(got))) =
            ServerFrame::decode(Bytes::from(bytes).slice(4..)).unwrap()
        else {
            panic!("misread {sent}");
        };
        assert_eq!(format!("{got:?}"), format!("{sent:?}"));
        assert_eq!(got.missing_feature(), sent.missing_feature());
        assert_eq!((got.owner(), got.current_number()), (sent.owner(), sent.current_number()));
    }
}

#[test]
fn required_fields_are_written_even_when_zero() {
    let bytes = written(|buffer| StockFrame::Reply(0, &Ok(Reply::Done)).encode(buffer));
    assert_eq!(bytes, [0, 0, 0, 6, 0x08, 1, 0x10, 0, 0x18, 0]);
}

#[test]
fn the_hello_is_a_bodiless_stop_delivery_to_a_stock_server() {
    let bytes =
        written(|buffer| ClientFrame::Hello(Hello::new(Duration::from_secs(1))).encode(1, buffer));
    // Version 1, STOP_DELIVERY, transaction 1, an empty topic, and then only field 100.
    assert_eq!(bytes[4..14], [0x08, 1, 0x10, 5, 0x20, 1, 0x32, 0, 0xa2, 0x06]);
}

#[test]
fn bad_framing_is_named() {
    assert!(matches!(frames(b"\0\0\0\0", 9), Err(FrameError::Empty)));
    assert!(matches!(frames(b"\0\0\0\x09ab", 9), Err(FrameError::Truncated)));
    assert!(matches!(frames(b"\xff\xff\xff\xff", 9), Err(FrameError::TooLarge(_))));
    assert!(matches!(frames(b"GET / HTTP/1.1", 9), Err(FrameError::Http)));
}

#[test]
fn records_do_not_keep_a_frame_that_is_mostly_something_else() {
    let publish = Operation::Publish(Publish::new(topic(), (&Message::new("x")).into(), None));
    let sent = ClientFrame::Request(publish, Route::default(), "t".repeat(900).parse().ok());
    let frame = Bytes::from(written(|buffer| sent.encode(1, buffer))).slice(4..);
    let (_, received) = Received::decode(frame.clone()).unwrap();
    assert!(frame.is_unique(), "{received:?} keeps its frame");
}

#[test]
fn a_request_with_an_unknown_field_is_refused_and_a_newer_hello_is_not() {
    let with_field_99 = |frame: ClientFrame| {
        let bytes = [&written(|buffer| frame.encode(1, buffer))[4..], &[0x98, 0x06, 1]].concat();
        Received::decode(bytes.into()).unwrap().1
    };
    let read = Operation::Read(Read::new(topic(), Start::Latest, 1));
    let received = with_field_99(ClientFrame::Request(read, Route::default(), None));
    assert!(
        matches!(&received, Received::Refused(error) if error.kind() == ErrorKind::Unsupported)
    );
    let hello = ClientFrame::Hello(Hello::new(Duration::from_secs(1)));
    assert!(matches!(with_field_99(hello.clone()), Received::Extended(frame) if frame == hello));
}

#[test]
fn a_server_must_answer_with_a_revision_that_the_client_speaks() {
    use prost::Message as _;
    let answer = |revision| {
        let hello = wire::Hello {
            revision,
            heartbeat_ms: 1,
            features: vec!["time-travel".into()],
            first_request: None,
        };
        let extension = Some(wire::pub_sub_response::Extension::Hello(hello));
        ServerFrame::decode(
            wire::PubSubResponse { extension, ..Default::default() }.encode_to_vec().into(),
        )
    };
    assert!(
        matches!(answer(1), Ok((_, ServerFrame::Hello(hello))) if hello.features == Features::default())
    );
    assert!(answer(2).unwrap_err().message().contains("revision 2"));
}
