//! The clock by which messages, keys, producers and idle subscriptions age.
//!
//! The time of day can jump, and what is dropped for its age cannot be brought back. So this clock
//! counts only the time for which hubs have run, and short stops. It starts at the time of day, and the
//! hubs keep it in the metadata store, so that it goes on across restarts and is the same for all.

use std::{
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::{Duration, UNIX_EPOCH},
};

use tokio::{sync::OnceCell, time::Instant};

use crate::{
    Clock,
    store::{Metadata, StoreError, record::Record},
    stored::ClockReading as Reading,
};

pub(crate) const KEY: &str = "clock/steady";

/// How often the clock is stored.
pub(crate) const STORE_INTERVAL: Duration = Duration::from_secs(60);

/// A longer stop cannot be told from a jump of the time of day, and does not count.
pub(crate) const LONGEST_STOP_MICROS: u64 = 2 * STORE_INTERVAL.as_micros() as u64;

impl Record for Reading {
    const NAME: &str = "the hubs' clock";
}

impl Reading {
    /// What the steady clock should say at `time_of_day`.
    fn steady_at(self, time_of_day: u64) -> u64 {
        let since = time_of_day.checked_sub(self.time_of_day);
        self.steady + since.filter(|since| *since <= LONGEST_STOP_MICROS).unwrap_or(0)
    }
}

pub(crate) struct SteadyClock {
    time_of_day: Arc<dyn Clock>,
    origin: Instant,
    origin_micros: AtomicU64,
    started: OnceCell<()>,
}

impl SteadyClock {
    pub(crate) fn new(time_of_day: Arc<dyn Clock>) -> Self {
        let (origin, started) = (Instant::now(), OnceCell::new());
        let clock = Self { time_of_day, origin, origin_micros: AtomicU64::new(0), started };
        clock.set(clock.time_of_day_micros());
        clock
    }

    pub(crate) fn now_micros(&self) -> u64 {
        self.origin_micros.load(Relaxed).wrapping_add(self.origin.elapsed().as_micros() as u64)
    }

    /// The time that messages show.
    pub(crate) fn time_of_day_micros(&self) -> u64 {
        self.time_of_day.now().duration_since(UNIX_EPOCH).unwrap_or_default().as_micros() as u64
    }

    /// Takes up the stored clock, unless that has been done. No topic may be loaded before.
    pub(crate) async fn start(&self, metadata: &dyn Metadata) -> Result<(), StoreError> {
        let start = async || loop {
            let (stored, version) = read(metadata).await?;
            if let Some(stored) = stored {
                self.set(stored.steady_at(self.time_of_day_micros()));
            }
            match metadata.put(KEY, self.reading().to_stored(), version).await {
                Err(StoreError::Conflict) => {}
                // A full store must still load topics, so that they can be deleted.
                Ok(_) | Err(StoreError::Full) => return Ok(()),
                Err(error) => return Err(error),
            }
        };
        self.started.get_or_try_init(start).await.map(drop)
    }

    /// Catches up with the other hubs, and stores the clock if that was last done `after` ago or more.
    pub(crate) async fn store(
        &self,
        metadata: &dyn Metadata,
        after: Duration,
    ) -> Result<(), StoreError> {
        self.start(metadata).await?;
        let (stored, version) = read(metadata).await?;
        match self.now_micros().checked_sub(stored.map_or(0, |stored| stored.steady)) {
            None => self.set(stored.unwrap_or_default().steady),
            Some(age) if age < after.as_micros() as u64 => {}
            Some(_) => drop(metadata.put(KEY, self.reading().to_stored(), version).await?),
        }
        Ok(())
    }

    fn reading(&self) -> Reading {
        Reading { steady: self.now_micros(), time_of_day: self.time_of_day_micros() }
    }

    fn set(&self, micros: u64) {
        self.origin_micros
            .store(micros.wrapping_sub(self.origin.elapsed().as_micros() as u64), Relaxed);
    }
}

/// A reading that is damaged counts as none, and is replaced.
async fn read(metadata: &dyn Metadata) -> Result<(Option<Reading>, Option<u64>), StoreError> {
    let stored = metadata.get(KEY).await?;
    let reading = stored.as_ref().and_then(|stored| Reading::from_stored(&stored.value).ok());
    Ok((reading, stored.map(|stored| stored.version)))
}
