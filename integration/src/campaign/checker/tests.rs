use std::time::{Duration, SystemTime};

use owlpost::{AttachmentNumber, MessageId, Outcome};

use super::{Event::*, *};
use crate::campaign::history::{Labelled, Watch, WatchKind};

const AUDITOR: Holder = 100;
const SUBSCRIBER: Role = Role::Subscriber("s");

fn tag(nth: u32) -> Tag {
    Tag { producer: 0, nth }
}

fn number(epoch: u64, counter: u64) -> AttachmentNumber {
    AttachmentNumber::new(epoch, counter)
}

fn stored(id: MessageId, nth: u32) -> Stored {
    Stored { id, tag: Some(tag(nth)), time: SystemTime::UNIX_EPOCH }
}

/// The rules that `events` break, if the auditor then finds `log`.
fn broken(events: &[Event], log: &[Stored]) -> Vec<Rule> {
    let audit = log.iter().map(|stored| Received(AUDITOR, number(1, 0), *stored));
    let events = events.iter().cloned().chain([Asked(AUDITOR, Role::Auditor)]).chain(audit);
    let history: Vec<_> = events.map(|event| Entry { time: Duration::ZERO, event }).collect();
    let mut rules: Vec<_> = check(&history).iter().map(|violation| violation.rule).collect();
    rules.dedup();
    rules
}

/// Of a producer's two messages, the second is confirmed as `id`.
fn broken_by_log(first: Event, id: MessageId, log: &[(MessageId, u32)]) -> Vec<Rule> {
    let log: Vec<_> = log.iter().map(|&(id, nth)| stored(id, nth)).collect();
    broken(&[Healed, Sent(tag(1)), Sent(tag(2)), first, Confirmed(tag(2), id)], &log)
}

/// `events` follow two confirmed messages, which holder 1 has got as attachment 1.1.
fn broken_by_holders(events: &[Event]) -> Vec<Rule> {
    let (log, first) = ([stored(1, 1), stored(2, 2)], number(1, 1));
    let mut all = vec![Healed, Asked(1, SUBSCRIBER), Attached(1, first, 1)];
    for (stored, nth) in log.iter().zip(1..) {
        all.extend([Sent(tag(nth)), Confirmed(tag(nth), stored.id), Received(1, first, *stored)]);
    }
    broken(&[&all, events].concat(), &log)
}

fn attach(holder: Holder, number: AttachmentNumber, start: MessageId) -> Vec<Event> {
    vec![Asked(holder, SUBSCRIBER), Attached(holder, number, start)]
}

#[test]
fn a_message_of_unknown_outcome_may_or_may_not_be_stored() {
    let unknown = || Failed(tag(1), Outcome::Unknown);
    assert_eq!(broken_by_log(unknown(), 2, &[(1, 1), (2, 2)]), []);
    assert_eq!(broken_by_log(unknown(), 1, &[(1, 2)]), []);
}

#[test]
fn each_fault_of_the_log_is_named() {
    let (confirmed, unknown) = (|| Confirmed(tag(1), 1), || Failed(tag(1), Outcome::Unknown));
    assert_eq!(broken_by_log(confirmed(), 1, &[(1, 2)]), [Rule::Lost]);
    assert_eq!(broken_by_log(confirmed(), 3, &[(1, 1), (2, 1), (3, 2)]), [Rule::Duplicated]);
    assert_eq!(broken_by_log(unknown(), 1, &[(1, 2), (2, 1)]), [Rule::Reordered]);
    assert_eq!(broken_by_log(unknown(), 2, &[(1, 9), (2, 2)]), [Rule::Phantom]);
    let refused = Failed(tag(1), Outcome::NotStored);
    assert_eq!(broken_by_log(refused, 2, &[(1, 1), (2, 2)]), [Rule::Phantom]);
    assert_eq!(broken_by_log(confirmed(), 3, &[(1, 1), (3, 2)]), [Rule::Gap]);
}

#[test]
fn a_stream_is_unbroken_and_agrees_with_the_log() {
    let second = number(1, 2);
    let got = |stored| {
        broken_by_holders(&[attach(2, second, 1), vec![Received(2, second, stored)]].concat())
    };
    assert_eq!(got(stored(1, 1)), []);
    assert_eq!(got(stored(1, 2)), [Rule::Disagreement]);
    assert_eq!(got(stored(2, 2)), [Rule::Gap]);

    let late = Stored { time: SystemTime::UNIX_EPOCH + Duration::from_secs(1), ..stored(1, 1) };
    let events = [Healed, Sent(tag(1)), Sent(tag(2)), Confirmed(tag(2), 2)];
    assert_eq!(broken(&events, &[late, stored(2, 2)]), [Rule::Gap]);
}

#[test]
fn only_an_ack_that_counts_lets_messages_be_passed_over() {
    let (ack, rival) = (vec![Acked(1, number(1, 1), 2)], attach(2, number(1, 2), 1));
    let then = |events: &[&[Event]], next| {
        broken_by_holders(&[events.concat(), attach(3, next, 3)].concat())
    };
    assert_eq!(then(&[], number(1, 3)), [Rule::Skipped]);
    assert_eq!(then(&[&ack, &rival], number(1, 3)), []);
    assert_eq!(then(&[&rival, &ack], number(1, 3)), [Rule::Skipped]);
    // The next owner knows of the rival for certain only once that has flushed.
    assert_eq!(then(&[&rival, &ack], number(2, 1)), []);
    assert_eq!(
        then(&[&rival, &[Flushed(2, number(1, 2), 0)], &ack], number(2, 1)),
        [Rule::Skipped]
    );
}

#[test]
fn only_a_flushed_ack_has_to_survive() {
    let (ack, flush) = (vec![Acked(1, number(1, 1), 2)], vec![Flushed(1, number(1, 1), 2)]);
    let again = attach(2, number(2, 1), 2);
    assert_eq!(broken_by_holders(&[&*ack, &again].concat()), []);
    assert_eq!(broken_by_holders(&[ack, flush, again].concat()), [Rule::AckLost]);
}

#[test]
fn a_displaced_holder_gets_only_what_was_published_before() {
    let (old, publish) = (number(1, 1), vec![Sent(tag(1)), Confirmed(tag(1), 1)]);
    let (takeover, delivery) = (attach(2, number(1, 2), 1), [Received(1, old, stored(1, 1))]);
    let with = |a: &[Event], b| {
        broken(&[&[Healed][..], &attach(1, old, 1), a, b, &delivery].concat(), &[stored(1, 1)])
    };
    assert_eq!(with(&publish, &takeover), []);
    assert_eq!(with(&takeover, &publish), [Rule::DisplacedDelivery]);
}

#[test]
fn a_request_that_was_given_up_kills_no_later_holder() {
    let (ask, victim) = ([Asked(2, SUBSCRIBER)], attach(3, number(1, 2), 1));
    let kill =
        |events: &[&[Event]]| broken_by_holders(&[events.concat(), vec![Killed(3)]].concat());
    assert_eq!(kill(&[&ask, &victim, &[GaveUp(2)]]), []);
    assert_eq!(kill(&[&ask, &[GaveUp(2)], &victim]), [Rule::LateTakeover]);
    // The victim has attached at a deposed owner.
    assert_eq!(kill(&[&ask, &[Presented(2, number(2, 0)), GaveUp(2)], &victim]), []);
}

#[test]
fn an_administrator_is_never_killed() {
    let events =
        [Asked(2, Role::Admin("s")), Attached(2, number(1, 2), 1), Asked(3, SUBSCRIBER), Killed(2)];
    assert_eq!(broken_by_holders(&events), [Rule::AdminKilled]);
}

#[test]
fn everyone_gets_going_again() {
    assert_eq!(broken_by_holders(&[]), []);
    assert_eq!(broken_by_holders(&[Asked(2, Role::Reader)]), [Rule::Stuck]);
    assert_eq!(broken_by_holders(&[Broke(1, "deleted".into())]), [Rule::Stuck]);
    assert_eq!(
        broken(&[Sent(tag(1)), Healed, Confirmed(tag(1), 1)], &[stored(1, 1)]),
        [Rule::Stuck]
    );
    assert_eq!(broken(&[Healed], &[]), [Rule::Stuck]);
}

/// The rules that a stream breaks which gets the messages `ids` and then its mark, in a log of `subjects`. Those
/// are all retained, and one that ends in `!` is cleared.
fn broken_by_watcher(
    subjects: &[&str],
    kind: WatchKind,
    filter: &str,
    ids: &[MessageId],
) -> Vec<Rule> {
    let got = |holder, id: MessageId| {
        let text = subjects[id as usize - 1];
        Got(
            holder,
            Labelled {
                id,
                subject: Some(text.trim_end_matches('!').into()),
                is_retained: true,
                length: usize::from(!text.ends_with('!')),
            },
        )
    };
    let watch = |kind, filter: &str| Watch { kind, filter: filter.parse().unwrap(), start_id: 1 };
    let (mut events, end) = (
        vec![Watching(8, watch(WatchKind::Audit, "#")), Watching(9, watch(kind, filter))],
        subjects.len() as u64,
    );
    events.extend(
        (1..=end)
            .map(|id| got(8, id))
            .chain(ids.iter().map(|id| got(9, *id)))
            .chain([CaughtUp(9, end)]),
    );
    broken_by_holders(&events)
}

#[test]
fn a_filtered_stream_gets_its_matches_and_nothing_else() {
    let got = |ids| broken_by_watcher(&["a", "b", "a", "a"], WatchKind::Subscription, "a", ids);
    assert_eq!(got(&[1, 3, 4]), []);
    for wrong in [&[1, 4][..], &[1, 3], &[1, 2, 3, 4]] {
        assert_eq!(got(wrong), [Rule::Misfiltered], "{wrong:?}");
    }
}

#[test]
fn current_values_are_a_fold_of_the_log() {
    let got = |ids| broken_by_watcher(&["a", "b", "a", "c", "c!"], WatchKind::Current, "#", ids);
    assert_eq!([got(&[2, 3]), got(&[1, 2, 3, 4, 5])], [[], []]);
    for wrong in [&[1, 2][..], &[3], &[2, 3, 4], &[3, 2]] {
        assert_eq!(got(wrong), [Rule::WrongValues], "{wrong:?}");
    }
}

#[test]
fn a_presence_begins_once_and_ends_with_its_will() {
    let of = |log| broken_by_watcher(log, WatchKind::Reader, "none", &[]);
    assert_eq!(of(&["who/1", "who/1!", "left/1", "who/1"]), []);
    for wrong in [&["who/1", "who/1"][..], &["who/1", "who/1!", "who/1"], &["who/1", "a", "left/1"]]
    {
        assert_eq!(of(wrong), [Rule::WrongPresence], "{wrong:?}");
    }
    assert_eq!(
        broken_by_holders(&[Present { shown: ["who/1".into()].into(), held: [].into() }]),
        [Rule::WrongPresence]
    );
}

#[test]
fn a_backup_is_a_start_of_the_log_with_all_that_was_confirmed_before_it() {
    let restored = |log| broken_by_holders(&[BackupBegun(0), Restored(0, log)]);
    assert_eq!(restored(Ok(vec![stored(1, 1), stored(2, 2)])), []);
    for wrong in
        [Ok(vec![stored(1, 1)]), Ok(vec![stored(1, 2), stored(2, 1)]), Err("damaged".into())]
    {
        assert_eq!(restored(wrong), [Rule::BadBackup]);
    }
}
