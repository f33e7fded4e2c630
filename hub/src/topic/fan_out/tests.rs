use std::{
    cell::{Cell, RefCell},
    rc::Rc,
    sync::Arc,
};

use owlpost_protocol::{Message, Records};

use super::*;

/// The handles of each delivery, and its first message.
type Sent = Vec<(Vec<u64>, MessageId)>;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
struct Connection {
    is_full: Rc<Cell<bool>>,
    sent: Rc<RefCell<Sent>>,
}

impl Sink for Connection {
    fn room(&self) -> usize {
        if self.is_full.get() { 0 } else { 1 << 20 }
    }

    fn max_count(&self) -> u64 {
        u64::MAX
    }

    fn shares_deliveries(&self) -> bool {
        true
    }

    fn deliver(&self, handles: &[Handle], batch: &Batch) {
        self.sent
            .borrow_mut()
            .push((handles.iter().map(|handle| handle.0).collect(), batch.first_id));
    }
}

fn batch(id: MessageId) -> Batch {
    Batch::new(id, 0, Records::from(&Message::new("x")))
}

/// A topic whose messages up to `last_id` are on the disk alone.
fn topic(last_id: MessageId) -> FanOut<Connection, ()> {
    FanOut::new(Arc::new(Cache::new(1 << 20)).for_new_topic(), 1, last_id)
}

fn attach(
    topic: &mut FanOut<Connection, ()>,
    channel_id: u64,
    handle: u64,
    sink: &Connection,
) -> AttachmentId {
    let id = AttachmentId { channel_id, handle: Handle(handle) };
    let plan =
        DeliveryPlan { next_id: 1, credit: u64::MAX, takes_empty: true, ..Default::default() };
    topic.insert(id, sink.clone(), plan, ());
    id
}

fn publish(topic: &mut FanOut<Connection, ()>, id: MessageId) {
    topic.add_durable(batch(id));
    topic.pump_unfiltered();
}

#[test]
fn attachments_of_one_channel_share_a_delivery_once_they_are_started() {
    let (mut topic, sink) = (topic(0), Connection::default());
    let [a, b, late] = [1, 2, 3].map(|handle| attach(&mut topic, 1, handle, &sink));
    [a, b].into_iter().for_each(|id| topic.start(id));
    publish(&mut topic, 1);
    topic.start(late);
    assert_eq!(sink.sent.take(), [(vec![1, 2], 1), (vec![3], 1)]);
}

#[test]
fn a_full_channel_holds_up_only_itself_and_causes_no_reads() {
    let (mut topic, full, other) = (topic(1), Connection::default(), Connection::default());
    full.is_full.set(true);
    let stalled = attach(&mut topic, 1, 1, &full);
    topic.start(stalled);
    publish(&mut topic, 2);
    assert_eq!(topic.take_waits(), [Wait::Room(1, full.clone())]);

    let healthy = attach(&mut topic, 2, 1, &other);
    topic.start(healthy);
    assert_eq!((topic.take_waits(), topic.awaiting(1)), (vec![Wait::Read(1)], vec![healthy]));
    topic.handle_read(1, vec![batch(1)]);
    assert_eq!((other.sent.borrow().len(), full.sent.borrow().len()), (2, 0));

    full.is_full.set(false);
    topic.handle_room(1);
    assert_eq!(full.sent.take(), other.sent.take());
}

#[test]
fn a_read_that_retention_has_overtaken_ends_in_a_gap() {
    let (mut topic, sink) = (topic(5), Connection::default());
    let id = attach(&mut topic, 1, 1, &sink);
    topic.start(id);
    topic.set_first_id(6);
    topic.handle_read(1, Vec::new());
    assert_eq!((sink.sent.take(), topic.delivered(id)), (vec![(vec![1], 6)], Some(5)));
}

#[test]
fn a_search_that_retention_has_overtaken_ends_in_a_gap() {
    let (mut topic, sink) = (topic(9), Connection::default());
    let id = AttachmentId { channel_id: 1, handle: Handle(1) };
    let selection = crate::topic::selection::Selection::new(&["a".parse().unwrap()]);
    let plan = DeliveryPlan {
        next_id: 1,
        credit: u64::MAX,
        takes_empty: true,
        selection,
        last_match: 9,
        ..Default::default()
    };
    topic.insert(id, sink.clone(), plan, ());
    topic.start(id);
    topic.take_waits();

    topic.set_first_id(6);
    topic.handle_found(
        Source::Log,
        id,
        Found { batches: vec![batch(9).sparse()], next_id: 10, is_dense: false },
    );
    assert_eq!(sink.sent.take(), [(vec![1], 1), (vec![1], 6)]);
    assert!(matches!(&topic.take_waits()[..], [Wait::Search(search)] if search.ids == (6..10)));
}
