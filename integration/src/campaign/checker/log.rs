//! The log holds what was confirmed, once and in order, and everyone reads the same one.

use std::collections::{BTreeMap, BTreeSet};

use owlpost::Outcome;

use super::{Case, Event, Rule, Stored};

pub(super) fn check(case: &mut Case) {
    check_content(case);
    check_answers(case);
    check_streams(case);
    check_backups(case);
}

fn check_backups(case: &mut Case) {
    let (mut confirmed, mut owed) = (0, BTreeMap::new());
    for (_, event) in case.events() {
        match event {
            Event::Confirmed(_, id) => confirmed = confirmed.max(*id),
            Event::BackupBegun(number) => _ = owed.insert(number, confirmed),
            Event::Restored(number, Ok(log))
                if case.log.starts_with(log) && log.len() as u64 >= owed[number] => {}
            Event::Restored(number, log) => {
                let (last, owed) = (log.as_ref().map(|log| log.last()), owed[number]);
                case.report(
                    Rule::BadBackup,
                    format!("backup {number} was to reach {owed}, and has {last:?}"),
                );
            }
            _ => {}
        }
    }
}

fn check_content(case: &mut Case) {
    let (mut seen, mut latest) = (BTreeSet::new(), BTreeMap::new());
    for Stored { id, tag, .. } in case.log.clone() {
        match tag.filter(|tag| case.sent.contains_key(tag)) {
            None => case.report(Rule::Phantom, format!("message {id} was never sent")),
            Some(tag) if !seen.insert(tag) => {
                case.report(Rule::Duplicated, format!("{tag:?} is stored again as {id}"));
            }
            Some(tag) => {
                if let Some(later) = latest.insert(tag.producer, tag).filter(|other| *other > tag) {
                    case.report(Rule::Reordered, format!("{tag:?} is {id}, after {later:?}"));
                }
            }
        }
    }
}

fn check_answers(case: &mut Case) {
    let by_id: BTreeMap<_, _> = case.log.iter().map(|stored| (stored.id, *stored)).collect();
    let tags: BTreeSet<_> = case.log.iter().filter_map(|stored| stored.tag).collect();
    for (_, event) in case.events() {
        match *event {
            Event::Confirmed(tag, id) if by_id.get(&id).and_then(|it| it.tag) != Some(tag) => {
                let found = by_id.get(&id);
                case.report(
                    Rule::Lost,
                    format!("{tag:?} was confirmed as {id}, which is {found:?}"),
                );
            }
            Event::Failed(tag, Outcome::NotStored) if tags.contains(&tag) => {
                case.report(Rule::Phantom, format!("{tag:?} was reported as not stored"));
            }
            Event::Received(holder, _, stored) if by_id.get(&stored.id) != Some(&stored) => {
                let found = by_id.get(&stored.id);
                case.report(Rule::Disagreement, format!("{holder} got {stored:?}, not {found:?}"));
            }
            _ => {}
        }
    }
}

/// A reader's stream is unbroken from the first message, and a subscriber's within each attachment.
fn check_streams(case: &mut Case) {
    let mut expected = BTreeMap::new();
    for (_, event) in case.events() {
        match *event {
            Event::Attached(holder, _, start) => {
                expected.insert(holder, (start, None));
            }
            Event::Received(holder, _, Stored { id, time, .. }) => {
                let (next, last_time) =
                    expected.insert(holder, (id + 1, Some(time))).unwrap_or((1, None));
                if id != next {
                    case.report(Rule::Gap, format!("{holder} got {id} in place of {next}"));
                } else if Some(time) < last_time {
                    case.report(Rule::Gap, format!("the time falls at message {id}"));
                }
            }
            _ => {}
        }
    }
}
