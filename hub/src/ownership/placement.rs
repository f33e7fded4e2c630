//! Decides who should own a topic. It does no I/O.

use std::collections::HashMap;

use owlpost_protocol::Topic;

use super::records::{HubId, Member, OwnerRecord, Phase};

/// Why a hub looks into a topic's ownership. Of several reasons, the greatest counts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Intent {
    /// Its record may name this hub, or a dead one.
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
    /// Delete the record, which nobody is acting on.
    Free,
    Nothing,
}

#[derive(Debug)]
pub(super) struct Placement {
    me: HubId,
    /// For each hub: its load when last seen, and the weight given to it that does not show there yet.
    /// Without them, a burst of new topics would all go to one hub.
    expected: HashMap<HubId, (u64, u64)>,
}

impl Placement {
    pub(super) fn new(me: HubId) -> Self {
        Self { me, expected: HashMap::new() }
    }

    /// Decides about a topic that this hub does not hold. `members` includes this hub.
    pub(super) fn decide(
        &mut self,
        record: Option<&OwnerRecord>,
        members: &[Member],
        intent: Intent,
        weight: u64,
    ) -> Decision {
        let is_live = |hub: &HubId| members.iter().any(|member| member.hub == *hub);
        let can_take = members.iter().any(|member| member.hub == self.me && member.takes_topics());
        match (record, intent) {
            (None, Intent::Review) => Decision::Nothing,
            (Some(record), Intent::Review) if record.hub.address == self.me.address => {
                // What this run wrote itself, it has since given up on.
                let is_leftover = record.hub == self.me && record.is_own_word;
                match record.phase() {
                    Phase::Assigning if !is_leftover && can_take => Decision::Take,
                    _ => Decision::Free,
                }
            }
            (Some(record), Intent::Review) if is_for_rescue(&self.me, &record.hub, members) => {
                self.choose(members, weight).map_or(Decision::Free, |hub| self.give_to(hub))
            }
            (Some(_), Intent::Review) => Decision::Nothing,
            (Some(record), _) if record.hub.address != self.me.address && is_live(&record.hub) => {
                match record.phase() {
                    Phase::Releasing => Decision::Wait,
                    Phase::Assigning | Phase::Owned => Decision::Redirect(record.hub.clone()),
                }
            }
            (Some(record), _) if record.hub.address == self.me.address && can_take => {
                Decision::Take
            }
            (_, Intent::Claim) if can_take => Decision::Take,
            // With no hub to choose, trying here tells the client why.
            _ => self.choose(members, weight).map_or(Decision::Take, |hub| self.give_to(hub)),
        }
    }

    /// Takes back a choice of `hub` that came to nothing.
    pub(super) fn withdraw(&mut self, hub: &HubId, weight: u64) {
        if let Some((_, unseen)) = self.expected.get_mut(hub) {
            *unseen = unseen.saturating_sub(weight);
        }
    }

    /// Goes by the hubs' own reports again. A shard's topics may never be loaded, and would be expected for ever.
    pub(super) fn forget_choices(&mut self) {
        self.expected.clear();
    }

    /// The hub with the least load, of those that take topics.
    pub(super) fn choose(&mut self, members: &[Member], weight: u64) -> Option<HubId> {
        let mut expected = HashMap::new();
        let candidates = members.iter().filter(|member| member.takes_topics()).map(|member| {
            let (seen, unseen) = self.expected.get(&member.hub).copied().unwrap_or_default();
            let unseen = unseen.saturating_sub(member.load.saturating_sub(seen));
            expected.insert(member.hub.clone(), (member.load, unseen));
            // A tie goes to this hub, which saves the client a redirect.
            ((member.load + unseen, member.hub != self.me), &member.hub)
        });
        let chosen = candidates.min_by_key(|(rank, _)| *rank)?.1.clone();
        expected.entry(chosen.clone()).or_default().1 += weight;
        self.expected = expected;
        Some(chosen)
    }

    fn give_to(&self, hub: HubId) -> Decision {
        if hub.address == self.me.address { Decision::Take } else { Decision::Assign(hub) }
    }
}

/// What `unit` is likely to add to its next hub's load. A shard is taken to be like the others.
pub(super) fn expected_weight(unit: &Topic, members: &[Member]) -> u64 {
    let (load, shards) = members.iter().fold((0, 0), |(load, shards), member| {
        (load + member.load, shards + u64::from(member.shards))
    });
    unit.shard().and(load.checked_div(shards)).unwrap_or(1).max(1)
}

/// Whether `owner` is dead, and it falls to `me` to share out its topics. One hub does that for all,
/// so that they do not race for every record.
pub(super) fn is_for_rescue(me: &HubId, owner: &HubId, members: &[Member]) -> bool {
    let rescuer =
        members.iter().filter(|member| !member.is_leaving).map(|member| &member.hub).min();
    rescuer == Some(me) && members.iter().all(|member| member.hub != *owner)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn hub(address: &str, incarnation: u64) -> HubId {
        HubId { address: address.into(), incarnation, tls_port: None }
    }

    fn member(address: &str, load: u64) -> Member {
        Member { hub: hub(address, 2), load, ..Member::default() }
    }

    fn decide(record: Option<(HubId, Phase)>, intent: Intent) -> Decision {
        decide_among(&[member("me", 5), member("other", 0)], record, intent)
    }

    fn decide_among(
        members: &[Member],
        record: Option<(HubId, Phase)>,
        intent: Intent,
    ) -> Decision {
        let record =
            record.map(|(hub, p)| OwnerRecord { hub, phase: p as i32, ..OwnerRecord::default() });

        Placement::new(hub("me", 2)).decide(record.as_ref(), members, intent, 1)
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
    fn only_the_first_member_shares_out_a_dead_hubs_topics() {
        let orphan = || Some((hub("dead", 1), Phase::Owned));
        assert_eq!(decide(orphan(), Intent::Review), Decision::Assign(hub("other", 2)));
        let members = [member("earlier", 9), member("me", 0)];
        assert_eq!(decide_among(&members, orphan(), Intent::Review), Decision::Nothing);
        let members = [Member { is_unfit: true, ..member("me", 0) }];
        assert_eq!(decide_among(&members, orphan(), Intent::Review), Decision::Free);
    }

    #[test]
    fn no_topic_goes_to_a_hub_that_is_unfit_or_leaving() {
        let members = [
            Member { is_unfit: true, ..member("me", 0) },
            Member { is_leaving: true, ..member("leaving", 0) },
            member("busy", 100),
        ];
        assert_eq!(decide_among(&members, None, Intent::Claim), Decision::Assign(hub("busy", 2)));
        let assigned = Some((hub("me", 2), Phase::Assigning));
        assert_eq!(
            decide_among(&members, assigned, Intent::Claim),
            Decision::Assign(hub("busy", 2))
        );
    }

    #[test]
    fn a_dead_hubs_shards_are_shared_out_by_their_weight() {
        let members = [("me", 30_000), ("b", 33_000)]
            .map(|(address, load)| Member { shards: 21, ..member(address, load) });
        let (mut placement, weight) =
            (Placement::new(hub("me", 2)), expected_weight(&Topic::of_shard(0), &members));
        let taken = (0..22)
            .filter(|_| placement.decide(None, &members, Intent::Choose, weight) == Decision::Take);
        assert_eq!(taken.count(), 12);
    }

    #[test]
    fn a_burst_is_spread_before_any_load_is_reported() {
        let members = ["me", "b", "c"].map(|address| member(address, 0));
        let mut placement = Placement::new(hub("me", 2));
        let burst: Vec<_> =
            (0..30).map(|_| placement.decide(None, &members, Intent::Choose, 1)).collect();
        for share in [Decision::Take, Decision::Assign(hub("b", 2)), Decision::Assign(hub("c", 2))]
        {
            assert_eq!(burst.iter().filter(|decision| **decision == share).count(), 10);
        }
    }
}
