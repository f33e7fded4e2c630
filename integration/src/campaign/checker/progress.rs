//! No stream fails, and after the faults everything moves again.

use std::collections::{BTreeMap, BTreeSet};

use super::{Case, Event, Role, Rule};

pub(super) fn check(case: &mut Case) {
    let healed = case.events().position(|(_, event)| *event == Event::Healed).unwrap_or(usize::MAX);
    let mut silent: BTreeSet<_> = case.sent.keys().map(|tag| tag.producer).collect();
    let followers = case.roles.values().filter(|role| !matches!(role, Role::Admin(_)));
    let mut reached: BTreeMap<_, _> =
        followers.chain([&Role::Auditor]).map(|role| (*role, 0)).collect();
    let mut end = 0;
    for (_, event) in case.events() {
        match *event {
            Event::Confirmed(tag, id) => {
                end = end.max(id);
                if case.sent[&tag] > healed {
                    silent.remove(&tag.producer);
                }
            }
            Event::Received(holder, _, stored) => {
                reached.entry(case.roles[&holder]).and_modify(|id| *id = stored.id.max(*id));
            }
            Event::Broke(holder, ref why) => case.report(Rule::Stuck, format!("{holder}: {why}")),
            _ => {}
        }
    }
    for producer in silent {
        case.report(Rule::Stuck, format!("producer {producer} got no receipt after the faults"));
    }
    for (role, id) in reached.into_iter().filter(|(_, id)| *id < end.max(1)) {
        case.report(Rule::Stuck, format!("{role:?} got no further than {id} of {end}"));
    }
}
