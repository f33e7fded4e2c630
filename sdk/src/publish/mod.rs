//! Pipelined, ordered, deduplicated publishing.

mod budget;
mod lane;
mod publisher;
mod receipt;
mod sequencer;

use std::{
    collections::HashMap,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

use budget::Budget;
use lane::Lane;
use owlpost_protocol::ProducerId;
use parking_lot::Mutex;
pub use publisher::Publisher;
pub use receipt::{PendingReceipt, Receipt};
use tokio_util::task::TaskTracker;

use crate::{Builder, Error, Random, Topic, layer::Stack};

/// Up to this many topics keep their lanes while idle. Beyond it, idle lanes are swept out whenever
/// the number of lanes has doubled.
const KEPT_LANES: usize = 16_384;

/// A client's identity as a publisher, and its lanes: one for each topic.
pub(crate) struct Producer {
    shared: Arc<Shared>,
    lanes: Mutex<Lanes>,
}

/// What all of a producer's lanes share.
struct Shared {
    id: ProducerId,
    /// One count for all topics, so that a lane made anew starts above the one it replaces.
    last_epoch: AtomicU64,
    stack: Stack,
    budget: Budget,
    deadline: Duration,
    waits_for_quotas: bool,
    tracer: Tracer,
    random: Arc<dyn Random>,
    drivers: TaskTracker,
}

impl Shared {
    fn next_epoch(&self) -> u64 {
        self.last_epoch.fetch_add(1, Relaxed) + 1
    }
}

struct Lanes {
    by_topic: HashMap<Topic, Arc<Lane>>,
    sweep_at: usize,
}

impl Producer {
    pub(crate) fn new(stack: Stack, settings: &Builder) -> Self {
        let shared = Arc::new(Shared {
            id: ProducerId::generate(&*settings.random),
            last_epoch: AtomicU64::new(0),
            stack,
            budget: Budget::new(settings.max_pending_bytes),
            deadline: settings.deadline,
            waits_for_quotas: settings.waits_for_quotas,
            tracer: settings.tracer.clone(),
            random: settings.random.clone(),
            drivers: TaskTracker::new(),
        });
        Self { shared, lanes: Mutex::new(Lanes { by_topic: HashMap::new(), sweep_at: KEPT_LANES }) }
    }

    pub(crate) fn publisher(&self, topic: &str) -> Result<Publisher, Error> {
        let mut lanes = self.lanes.lock();
        if let Some(lane) = lanes.by_topic.get(topic) {
            return Ok(Publisher::new(lane.clone()));
        }
        let topic = Topic::new(topic)?;
        if lanes.by_topic.len() >= lanes.sweep_at {
            lanes.by_topic.retain(|_, lane| Arc::strong_count(lane) > 1);
            lanes.sweep_at = KEPT_LANES.max(2 * lanes.by_topic.len());
        }
        let lane = Arc::new(Lane::new(topic.clone(), self.shared.clone()));
        lanes.by_topic.insert(topic, lane.clone());
        Ok(Publisher::new(lane))
    }

    /// Refuses new messages, and waits until every accepted one has a receipt or an error.
    pub(crate) async fn close(&self) {
        self.shared.drivers.close();
        self.shared.drivers.wait().await;
    }
}

/// Knows the trace context of whoever publishes.
#[derive(Clone, Default)]
pub(crate) struct Tracer(
    pub(crate) Option<Arc<dyn Fn() -> Option<crate::TraceContext> + Send + Sync>>,
);

impl Tracer {
    pub(crate) fn stamp(&self, message: crate::Message) -> crate::Message {
        self.0
            .as_ref()
            .and_then(|current| current())
            .iter()
            .fold(message, crate::Message::with_trace_context)
    }
}
