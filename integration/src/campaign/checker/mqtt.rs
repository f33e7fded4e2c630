//! An MQTT client gets every message that has been confirmed to it, in order, and one with QoS 2 only once.

use std::collections::BTreeSet;

use super::{Case, Event, Rule};
use crate::campaign::history::Mqtt;

pub(super) fn check(case: &mut Case) {
    let (mut confirmed, mut received) = (BTreeSet::new(), BTreeSet::new());
    for (_, event) in case.events() {
        match *event {
            Event::Mqtt(Mqtt::Confirmed(number, _)) => _ = confirmed.insert(number),
            Event::Mqtt(Mqtt::Received(number, is_qos2)) => match received.insert(number) {
                false if is_qos2 => case.report(
                    Rule::MqttRepeated,
                    format!("the QoS 2 message {number} has come twice"),
                ),
                true if received.last() != Some(&number) => {
                    case.report(
                        Rule::Reordered,
                        format!("the MQTT message {number} has come after a later one"),
                    );
                }
                _ => {}
            },
            _ => {}
        }
    }
    for number in confirmed.difference(&received) {
        case.report(
            Rule::MqttLost,
            format!("the MQTT message {number} was confirmed, and has never come"),
        );
    }
}

#[cfg(test)]
mod tests {
    use super::{Mqtt::*, *};
    use crate::campaign::history::Entry;

    fn broken(events: &[Mqtt]) -> Vec<Rule> {
        let history: Vec<_> = events
            .iter()
            .map(|event| Entry { time: Default::default(), event: Event::Mqtt(*event) })
            .collect();
        super::super::check(&history)
            .iter()
            .map(|violation| violation.rule)
            .filter(|rule| *rule != Rule::Stuck)
            .collect()
    }

    #[test]
    fn each_broken_promise_has_its_rule() {
        assert_eq!(
            broken(&[
                Confirmed(1, false),
                Received(1, false),
                Received(2, true),
                Received(1, false)
            ]),
            []
        );
        assert_eq!(broken(&[Confirmed(1, false)]), [Rule::MqttLost]);
        assert_eq!(broken(&[Received(1, true), Received(1, true)]), [Rule::MqttRepeated]);
        assert_eq!(broken(&[Received(2, true), Received(1, false)]), [Rule::Reordered]);
    }
}
