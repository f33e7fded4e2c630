//! A shared subscription finishes each message once, a subject at a time, and gives up only on poison.

use std::collections::BTreeMap;

use owlpost::{AttachmentNumber, MessageId};

use super::{Case, Event, Moment, Rule};
use crate::campaign::history::{Chore, Work};

/// What the workers made of one message.
#[derive(Default)]
struct Course {
    starts: Vec<(Moment, AttachmentNumber)>,
    /// Each attempt that has succeeded, and when. Its ack may have been refused.
    successes: BTreeMap<AttachmentNumber, Moment>,
    confirmed: Vec<(Moment, AttachmentNumber)>,
    is_dead: bool,
}

pub(super) fn check(case: &mut Case) {
    let work: Vec<_> = case
        .events()
        .filter_map(
            |(moment, event)| {
                if let Event::Work(work) = event { Some((moment, work)) } else { None }
            },
        )
        .collect();
    let log: BTreeMap<_, _> = work
        .iter()
        .filter_map(
            |(_, work)| if let Work::Logged(chore) = work { Some((chore.id, chore)) } else { None },
        )
        .collect();
    let (mut courses, mut leases) = (BTreeMap::<MessageId, Course>::new(), BTreeMap::new());
    let differs = |chore: &Chore| log.get(&chore.id).is_some_and(|logged| *logged != chore);
    for (moment, work) in work {
        match work {
            Work::Logged(_) => {}
            Work::Started(fence, chore) => {
                if leases.insert(*fence, chore.id).is_some() || differs(chore) {
                    case.report(
                        Rule::WorkLost,
                        format!("the lease {fence} of {chore:?} is not its own"),
                    );
                }
                courses.entry(chore.id).or_default().starts.push((moment, *fence));
            }
            Work::Succeeded(fence) => {
                _ = courses.entry(leases[fence]).or_default().successes.insert(*fence, moment)
            }
            Work::Confirmed(fence) => {
                courses.entry(leases[fence]).or_default().confirmed.push((moment, *fence))
            }
            Work::Dead(chore) => {
                if !chore.is_poison || differs(chore) {
                    case.report(Rule::WronglyDead, format!("{chore:?} is dead"));
                }
                courses.entry(chore.id).or_default().is_dead = true;
            }
        }
    }

    let mut latest = BTreeMap::<&str, (MessageId, &Course)>::new();
    for (id, chore) in log {
        let Some(course) =
            courses.get(&id).filter(|course| course.is_dead || !course.successes.is_empty())
        else {
            case.report(Rule::WorkLost, format!("{chore:?} is neither done nor dead"));
            continue;
        };
        if let Some(&confirmed) = course.confirmed.first()
            && (course.confirmed.len() > 1
                || course.starts.iter().any(|start| start.0 > confirmed.0 && start.1 > confirmed.1))
        {
            case.report(
                Rule::WorkRepeated,
                format!("message {id} has come again after the ack of {}", confirmed.1),
            );
        }
        if let Some((earlier, before)) =
            chore.subject.as_deref().and_then(|subject| latest.insert(subject, (id, course)))
        {
            // The attempt whose ack has counted, or else the first that may be it.
            let ended = before
                .confirmed
                .first()
                .map(|(_, fence)| before.successes[fence])
                .or(before.successes.values().min().copied());
            let is_early = ended
                .is_some_and(|ended| course.starts.iter().any(|(started, _)| *started < ended));
            let fences =
                |course: &Course| course.starts.iter().map(|(_, fence)| *fence).collect::<Vec<_>>();
            if is_early
                || fences(before).into_iter().max()
                    > fences(course).into_iter().min().or(fences(before).into_iter().max())
            {
                case.report(
                    Rule::WorkOverlapped,
                    format!("message {id} was started before {earlier} had ended"),
                );
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::{Work::*, *};
    use crate::campaign::history::Entry;

    fn chore(id: MessageId) -> Chore {
        Chore { id, subject: Some("s".into()), is_poison: false }
    }

    fn fence(counter: u64) -> AttachmentNumber {
        AttachmentNumber::new(1, counter)
    }

    fn done(id: MessageId, counter: u64) -> Vec<Work> {
        vec![
            Started(fence(counter), chore(id)),
            Succeeded(fence(counter)),
            Confirmed(fence(counter)),
        ]
    }

    /// The rules that `work` breaks, on a topic with two messages of one subject.
    fn broken(work: &[Vec<Work>]) -> Vec<Rule> {
        let events = [1, 2].map(|id| Logged(chore(id))).into_iter().chain(work.concat());
        let history: Vec<_> = events
            .map(|work| Entry { time: Default::default(), event: Event::Work(work) })
            .collect();
        super::super::check(&history)
            .iter()
            .map(|violation| violation.rule)
            .filter(|rule| *rule != Rule::Stuck)
            .collect()
    }

    #[test]
    fn each_broken_promise_has_its_rule() {
        assert_eq!(broken(&[vec![Started(fence(1), chore(1))], done(1, 2), done(2, 3)]), []);
        assert_eq!(broken(&[done(1, 1)]), [Rule::WorkLost]);
        assert_eq!(broken(&[done(1, 1), done(1, 2), done(2, 3)]), [Rule::WorkRepeated]);
        assert_eq!(broken(&[done(2, 2), done(1, 1)]), [Rule::WorkOverlapped]);
        assert_eq!(broken(&[done(1, 2), done(2, 1)]), [Rule::WorkOverlapped]);
        assert_eq!(broken(&[done(1, 1), vec![Dead(chore(2))]]), [Rule::WronglyDead]);
    }
}
