//! Decides who should own a topic. It does no I/O.

use std::collections::HashMap;

use super::records::{HubId, Member, OwnerRecord, Phase};

/// Why a hub looks into a topic's ownership. Of several reasons, the greatest counts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Intent {
    /// Its record may name this hub.
    Review,
    /// A client wants it served by whichever hub has the least load.
    Choose,
    /// A client wants it served, here if it is free.
    Claim,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Decision {
    Take,
    /// Record the choice, and redirect. Every hub then redirects to the same one, so there is no
    /// loop while that one loads the topic.
    Assign(HubId),
    Redirect(HubId),
    /// Its owner is letting go, and would only send the client back.
    Wait,
    /// Delete the record, which an earlier run of this hub left behind.
    Free,
    Nothing,
}

#[derive(Debug)]
pub(super) struct Placement {
    me: HubId,
    /// For each hub: its load when last seen, and the topics given to it that do not show there yet.
    /// Without them, a burst of new topics would all go to one hub.
    expected: HashMap<HubId, (u64, u64)>,
}

impl Placement {
    pub(super) fn new(me: HubId) -> Self {
        Self { me, expected: HashMap::new() }
    }

    pub(super) fn decide(
        &mut self,
        record: Option<&OwnerRecord>,
        members: &[Member],
        intent: Intent,
    ) -> Decision {
        let is_live = |hub: &HubId| members.iter().any(|member| member.hub == *hub);
        match record {
            Some(record) if record.hub.address == self.me.address => match intent {
                Intent::Review if record.hub == self.me && record.is_own_word => Decision::Nothing,
                Intent::Review if record.phase() != Phase::Assigning => Decision::Free,
                _ => Decision::Take,
            },
            _ if intent == Intent::Review => Decision::Nothing,
            Some(record) if is_live(&record.hub) => match record.phase() {
                Phase::Releasing => Decision::Wait,
                Phase::Assigning | Phase::Owned => Decision::Redirect(record.hub.clone()),
            },
            _ if intent == Intent::Claim => Decision::Take,
            _ => self.choose(members),
        }
    }

    /// Takes back a choice of `hub` that came to nothing.
    pub(super) fn withdraw(&mut self, hub: &HubId) {
        if let Some((_, unseen)) = self.expected.get_mut(hub) {
            *unseen = unseen.saturating_sub(1);
        }
    }

    fn choose(&mut self, members: &[Member]) -> Decision {
        let mut expected = HashMap::new();
        let candidates = members.iter().filter(|member| !member.is_leaving).map(|member| {
            let (seen, unseen) = self.expected.get(&member.hub).copied().unwrap_or_default();
            let unseen = unseen.saturating_sub(member.load.saturating_sub(seen));
            expected.insert(member.hub.clone(), (member.load, unseen));
            // A tie goes to this hub, which saves the client a redirect.
            ((member.load + unseen, member.hub != self.me), &member.hub)
        });
        let chosen =
            candidates.min_by_key(|(rank, _)| *rank).map_or(&self.me, |(_, hub)| hub).clone();
        expected.entry(chosen.clone()).or_default().1 += 1;
        self.expected = expected;
        if chosen.address == self.me.address { Decision::Take } else { Decision::Assign(chosen) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn hub(address: &str, incarnation: u64) -> HubId {
        HubId { address: address.into(), incarnation }
    }

    fn decide(record: Option<(HubId, Phase)>, intent: Intent) -> Decision {
        let record =
            record.map(|(hub, p)| OwnerRecord { hub, phase: p as i32, is_own_word: false });
        let members = [("me", 5), ("other", 0)].map(|(address, load)| Member {
            hub: hub(address, 2),
            load,
            is_leaving: false,
        });
        Placement::new(hub("me", 2)).decide(record.as_ref(), &members, intent)
    }

    #[test]
    fn a_free_topic_is_claimed_here_or_given_to_the_least_loaded() {
        assert_eq!(decide(None, Intent::Claim), Decision::Take);
        assert_eq!(decide(None, Intent::Choose), Decision::Assign(hub("other", 2)));
        assert_eq!(decide(None, Intent::Review), Decision::Nothing);
    }

    #[test]
    fn a_claim_displaces_only_a_dead_owner() {
        let owned_by = |incarnation| Some((hub("other", incarnation), Phase::Owned));
        assert_eq!(decide(owned_by(2), Intent::Claim), Decision::Redirect(hub("other", 2)));
        assert_eq!(decide(owned_by(1), Intent::Claim), Decision::Take);
        assert_eq!(
            decide(Some((hub("other", 2), Phase::Releasing)), Intent::Claim),
            Decision::Wait
        );
    }

    #[test]
    fn every_record_of_an_earlier_run_is_acted_on() {
        let left = |phase| decide(Some((hub("me", 1), phase)), Intent::Review);
        assert_eq!(left(Phase::Assigning), Decision::Take);
        assert_eq!(left(Phase::Owned), Decision::Free);
        assert_eq!(left(Phase::Releasing), Decision::Free);
    }

    #[test]
    fn a_burst_is_spread_before_any_load_is_reported() {
        let members = ["me", "b", "c"].map(|address| Member {
            hub: hub(address, 1),
            load: 0,
            is_leaving: false,
        });
        let mut placement = Placement::new(hub("me", 1));
        let burst: Vec<_> =
            (0..30).map(|_| placement.decide(None, &members, Intent::Choose)).collect();
        for share in [Decision::Take, Decision::Assign(hub("b", 1)), Decision::Assign(hub("c", 1))]
        {
            assert_eq!(burst.iter().filter(|decision| **decision == share).count(), 10);
        }
    }
}
