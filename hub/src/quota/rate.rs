//! One hub's part of a rate that all hubs share. Times are steady microseconds.

const SECOND: u64 = 1_000_000;
/// A quiet prefix may send this long's worth at once.
const BURST: u64 = SECOND;

#[derive(Debug, Default)]
pub(super) struct Rate {
    pub(super) limit: Option<u64>,
    /// The other hubs' sum, and how many of them have any.
    others: (u64, u64),
    /// In nanoseconds: until when the allowance pays for what has been admitted.
    paid_until: u64,
    /// The current second, what has been admitted in it, and what was in the one before.
    second: u64,
    admitted: u64,
    admitted_before: u64,
}

impl Rate {
    pub(super) fn set_limit(&mut self, limit: Option<u64>) {
        if std::mem::replace(&mut self.limit, limit) != limit {
            self.paid_until = 0;
        }
    }

    pub(super) fn set_others(&mut self, rates: impl Iterator<Item = u64>) {
        self.others = rates.fold((0, 0), |(sum, count), rate| {
            (rate.saturating_add(sum), count + u64::from(rate > 0))
        });
    }

    /// What the other hubs leave, but at least an equal part.
    fn allowance(&self) -> Option<u64> {
        let (limit, (sum, count)) = (self.limit?, self.others);
        Some(limit.saturating_sub(sum).max(limit / (count + 1)).max(1))
    }

    /// How long until more is admitted. A batch of any size is, and those after it wait until it is paid for.
    pub(super) fn wait(&self, now: u64) -> Option<u64> {
        (self.paid_until / 1000).checked_sub(now + BURST).filter(|wait| *wait > 0)
    }

    pub(super) fn charge(&mut self, amount: u64, now: u64) {
        if let Some(allowance) = self.allowance() {
            self.paid_until = self
                .paid_until
                .max(now.saturating_mul(1000))
                .saturating_add(amount * 1000 * SECOND / allowance);
        }
        if now / SECOND > self.second {
            (self.admitted_before, self.admitted, self.second) =
                (self.measured(now), 0, now / SECOND);
        }
        self.admitted += amount;
    }

    /// What was admitted in the last whole second.
    pub(super) fn measured(&self, now: u64) -> u64 {
        match (now / SECOND).saturating_sub(self.second) {
            0 => self.admitted_before,
            1 => self.admitted,
            _ => 0,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// What each hub admits in the last of ten seconds, if it is offered so many a second.
    fn admitted(offers: &[u64]) -> Vec<u64> {
        let mut hubs: Vec<_> =
            offers.iter().map(|_| Rate { limit: Some(100), ..Rate::default() }).collect();
        let mut rates = Vec::new();
        for millisecond in 0..=10_000 {
            let now = millisecond * 1000;
            if millisecond % 1000 == 0 {
                rates = hubs.iter().map(|hub| hub.measured(now)).collect();
                for (own, hub) in hubs.iter_mut().enumerate() {
                    hub.set_others(
                        (0..rates.len()).filter(|other| *other != own).map(|other| rates[other]),
                    );
                }
            }
            for (hub, offer) in hubs.iter_mut().zip(offers) {
                if millisecond % (1000 / offer) == 0 && hub.wait(now).is_none() {
                    hub.charge(1, now);
                }
            }
        }
        rates
    }

    #[test]
    fn hubs_share_a_rate_by_what_they_are_offered() {
        assert_eq!(admitted(&[1000]), [100]);
        assert_eq!(admitted(&[1000, 1000]), [50, 50]);
        assert_eq!(admitted(&[1000, 10, 10]), [80, 10, 10]);
    }
}
