//! Runs a topic: the lock, the log, the timers and the sockets. It decides nothing itself.
//!
//! Requests are handled under the topic's lock, on the task that read them, and nothing under that
//! lock waits. What has to wait (for a sync, a read, a deadline or a slow client) is left for
//! [`OwnedTopic::run`].

mod activity;
mod admin;
mod backup;
mod environment;
mod indexing;
mod locked;
mod pending;
mod queues;
mod requests;
mod searching;
mod serving;
mod starting;
mod traffic;
mod trimming;

use std::{
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Duration,
};

pub(crate) use admin::{Exit, is_to_leave};
pub(crate) use environment::Environment;
use futures_util::{FutureExt, StreamExt, future::OptionFuture, stream::FuturesUnordered};
use locked::Locked;
use owlpost_protocol::{
    EndReason, Error, Handle, Operation, Topic,
    admin::TopicInfo,
    frame::Flow,
    inline::{self, Inline},
};
use owlpost_server::{Call, Channel};
use serving::{Serving, Usage, Work};
use tokio::time::{sleep, timeout};

use super::{
    attachment::AttachmentId,
    fan_out::Wait,
    log::Recorder,
    summary::{Footprint, usage_of},
};
use crate::{
    quota::Share,
    store::{Epochs, Log, StoreError, record::Record},
};

/// How long a release waits for the last writes.
const CLOSE_TIMEOUT: Duration = Duration::from_secs(10);

/// A topic with more attachments delivers on its own task, and not on the journal's thread, where every
/// other topic's commit would wait for it.
const MAX_INLINE_ATTACHMENTS: usize = 32;

pub(crate) struct OwnedTopic(Arc<Locked>);

impl OwnedTopic {
    /// Restores a topic from its log.
    pub(crate) async fn load(
        name: Topic,
        epoch: u64,
        epochs: Epochs,
        log: Arc<dyn Log>,
        share: Share,
        environment: Arc<Environment>,
    ) -> Result<Self, StoreError> {
        let recorder = Recorder::open(log.clone(), epoch, environment.level.get()).await?;
        Ok(Self(Arc::new(Locked::new(
            Serving::new(name, epoch, epochs, recorder, share, environment)?,
            log,
        ))))
    }

    /// Handles a request, or gives it back if the topic has just been [unloaded](Self::unload_if_idle).
    #[must_use]
    pub(crate) fn call(&self, call: Call) -> Option<Call> {
        self.0.with(call.operation.name(), |serving| {
            match serving.usage {
                Usage::Unloaded => return Some(call),
                // Looking at a topic does not keep it loaded.
                _ if matches!(call.operation, Operation::Admin(_)) => {}
                _ => serving.usage = Usage::Used,
            }
            requests::handle(serving, call);
            None
        })
    }

    pub(crate) fn flow(&self, channel_id: u64, flows: impl Iterator<Item = Flow>) {
        self.0.with("flow", |serving| requests::flow(serving, channel_id, flows));
    }

    pub(crate) fn detach(&self, channel_id: u64, handle: Handle, reason: Option<EndReason>) {
        self.0
            .with("detach", |serving| serving.detach(AttachmentId { channel_id, handle }, reason));
    }

    /// Whether an earlier owner had begun to delete it.
    pub(crate) fn is_deleted(&self) -> bool {
        self.0.with("look", |serving| serving.state().retention().is_deleted)
    }

    /// Whether it exists only for readers to wait on.
    pub(crate) fn is_tentative(&self) -> bool {
        self.0.with("look", |serving| serving.state().is_tentative())
    }

    /// Its row in a listing.
    pub(crate) fn info(&self) -> Result<TopicInfo, Error> {
        admin::describe(&self.0)
    }

    /// What it adds to its hub's load.
    pub(crate) fn weight(&self) -> u64 {
        self.0.with("look", |serving| serving.weight())
    }

    pub(crate) fn footprint(&self) -> Footprint {
        self.0.with("look", |serving| Footprint {
            backlog: serving.subscriptions(|all| all.backlog()),
            usage: usage_of(serving.state()),
        })
    }

    /// Counts it against the quotas that cover it now, whose retention may be another.
    pub(crate) fn handle_new_quotas(&self) {
        self.0.with("look", |serving| {
            serving.count_usage();
            serving.schedule_retention(0);
        });
    }

    /// If it has had no attachment and no request since this was last called, takes none from now on.
    pub(crate) fn unload_if_idle(&self) -> bool {
        self.0.with("look", |serving| {
            serving.usage = match serving.usage {
                _ if serving.fan_out.count() > 0 || serving.awaits_departures() => Usage::Used,
                Usage::Unused if serving.is_quiet(0) => Usage::Unloaded,
                _ => Usage::Unused,
            };
            serving.usage == Usage::Unloaded
        })
    }

    /// Makes [`run`](Self::run) end if another hub has taken the topic and clients wait here in vain.
    pub(crate) fn test_fence(&self) {
        self.0.with("fence", |serving| {
            if serving.fan_out.count() > 0 {
                let _ = serving.recorder.test_fence();
            }
        });
    }

    /// Drives the topic for as long as it can be served.
    pub(crate) async fn run(&self) -> Exit {
        tokio::select! {
            biased;
            error = Inline::new(follow_log(self.0.clone())) => Exit::Failed(error),
            exit = self.run_work() => exit,
        }
    }

    /// Ends every attachment, stores the cursors, and answers the requests that were waiting.
    ///
    /// If it `has_successor`, it leaves no summary: that would only keep its clients waiting.
    pub(crate) async fn close(&self, reason: EndReason, has_successor: bool) {
        let topic = &self.0;
        let last = topic.with("close", |serving| serving.close(reason));
        let finish = async {
            if let Some(last) = last {
                let Ok(end) = topic.log.durable(last).await else { return };
                topic.with("durable", |serving| serving.handle_durable(end));
            }
            let is_known = reason != EndReason::Deleted
                && topic.with("close", |serving| serving.importing.is_none());
            let held = topic.log.held().ok().filter(|_| !has_successor && is_known);
            let summary =
                held.map(|held| topic.with("close", |serving| serving.summary(held.start)));
            topic.log.close(summary.map(|summary| summary.to_stored()).unwrap_or_default()).await;
        };
        let _ = timeout(CLOSE_TIMEOUT, finish).await;
        topic.with("close", |serving| serving.pending.abandon());
    }

    async fn run_work(&self) -> Exit {
        let (topic, mut running) = (&self.0, FuturesUnordered::new());
        loop {
            let (work, waits, deadline) = topic.with("look", |serving| {
                if let Some(search) = serving.fan_out.take_value_search() {
                    serving.find_values(&search);
                }
                let deadline = serving.timers.next_deadline();
                topic.wake_at.store(deadline.unwrap_or(u64::MAX), Relaxed);
                serving.running_work += serving.work.len();
                (std::mem::take(&mut serving.work), serving.fan_out.take_waits(), deadline)
            });
            running.extend(work.into_iter().map(|work| self.do_work(work).boxed()));
            running.extend(waits.into_iter().map(|wait| self.wait(wait).map(|()| None).boxed()));
            let left =
                deadline.map(|time| time.saturating_sub(topic.environment.clock.now_micros()));
            tokio::select! {
                biased;
                // First, or a stream of reads could keep the timers waiting.
                Some(()) = OptionFuture::from(left.map(pause)) => topic.then_checkpoint("timers", Serving::fire_timers),
                Some(exit) = running.next() => if let Some(exit) = exit {
                    return exit;
                },
                () = topic.wake.notified() => {}
            }
        }
    }

    async fn do_work(&self, work: Work) -> Option<Exit> {
        let exit = match work {
            Work::Admin(request, responder) => admin::answer(&self.0, request, responder).await,
            Work::Fetch(wanted) => {
                let (subscriber, ids, selection) = *wanted;
                queues::fetch(&self.0, subscriber, ids, selection).map(|()| None).await
            }
            Work::Import(parts) => Some(Box::pin(backup::import(&self.0, parts)).await),
            Work::Imported(responder) => backup::confirm_import(&self.0, responder),
            Work::Index => indexing::run(&self.0).map(|()| None).await,
            Work::Count => starting::count_backlogs(&self.0).map(|()| None).await,
            Work::Start(call) => starting::resolve(&self.0, *call).map(|()| None).await,
            Work::Retention => trimming::run_scheduled(&self.0).map(|()| None).await,
        };
        self.0.with("look", |serving| serving.running_work -= 1);
        exit
    }

    async fn wait(&self, wait: Wait<Channel>) {
        match wait {
            Wait::Room(channel_id, channel) => {
                channel.wait_for_room().await;
                self.0.with("room", |serving| {
                    serving.fan_out.handle_room(channel_id);
                    serving.wake_workers();
                });
            }
            Wait::Search(search) => {
                // Boxed, or each wait for room would take the memory that this does.
                let found = Box::pin(searching::find(&self.0, &search)).await;
                self.0.with("search", |serving| serving.handle_found(&search, found));
            }
            Wait::Read(id) => {
                let _turn = self.0.environment.reads.acquire().await;
                let batches = self.0.history.read(id).await;
                self.0.with("read", |serving| serving.handle_read(id, batches));
            }
        }
    }
}

/// Completes what waits for the log, as that becomes durable.
async fn follow_log(topic: Arc<Locked>) -> StoreError {
    let mut end = topic.with("look", |serving| serving.pending.durable_end);
    loop {
        let mut durable = topic.log.durable(end);
        let progress = match (&mut durable).now_or_never() {
            None => durable.await,
            Some(progress) => {
                // On a busy topic the log has always moved on again, and other work would never run.
                tokio::task::yield_now().await;
                progress
            }
        };
        end = match progress {
            Ok(end) => end,
            Err(error) => return error,
        };
        if !topic.is_quick(|serving| {
            serving.fan_out.count() <= MAX_INLINE_ATTACHMENTS
                && !serving.recorder.has_checkpoint_work(end)
        }) {
            inline::return_to_owner().await;
        }
        topic.then_checkpoint("durable", |serving| serving.handle_durable(end));
    }
}

/// Sleeps for `micros`. With none left it only lets other tasks go first, where a sleep would wait for
/// the runtime's next tick.
async fn pause(micros: u64) {
    match micros {
        0 => tokio::task::coop::consume_budget().await,
        _ => sleep(Duration::from_micros(micros)).await,
    }
}
