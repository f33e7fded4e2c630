use std::{
    collections::BTreeSet,
    sync::Arc,
    time::{Duration, SystemTime},
};

use async_trait::async_trait;
use owlpost_procedure::{
    Builder, Executor, Failure, Id, Job, MemoryStore, Procedure, Status, Step,
};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::time::{Instant, sleep};

pub(crate) const SECOND: Duration = Duration::from_secs(1);

/// What the procedures act on.
#[derive(Default)]
pub(crate) struct World {
    /// Every effect, as "+name" or "-name", without repeats of one that is already in force.
    pub(crate) history: Mutex<Vec<String>>,
    pub(crate) made: Mutex<BTreeSet<String>>,
    /// Effects, named in the same way, that do not return while they are here.
    pub(crate) hanging: Mutex<BTreeSet<String>>,
}

impl World {
    pub(crate) fn history(&self) -> String {
        self.history.lock().join(" ")
    }

    pub(crate) fn hang(&self, effects: &[&str]) {
        *self.hanging.lock() = effects.iter().map(ToString::to_string).collect();
    }

    async fn set(&self, name: &str, is_made: bool) {
        let effect = format!("{}{name}", if is_made { '+' } else { '-' });
        let is_news = if is_made {
            self.made.lock().insert(name.into())
        } else {
            self.made.lock().remove(name)
        };
        if is_news {
            self.history.lock().push(effect.clone());
        }
        while self.hanging.lock().contains(&effect) {
            sleep(SECOND / 100).await;
        }
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) enum Act {
    Make(String),
    Fork(Vec<Script>),
    /// From here on it cannot be aborted.
    Commit,
    RetryWhileMade(String),
    Fail,
    Panic,
}

pub(crate) fn make(name: &str) -> Act {
    Act::Make(name.into())
}

/// Does its acts in order, one to a step.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Script {
    pub(crate) acts: Vec<Act>,
    pub(crate) locks: Vec<String>,
    pub(crate) is_urgent: bool,
    is_committed: bool,
}

pub(crate) fn script(acts: impl IntoIterator<Item = Act>) -> Script {
    Script { acts: acts.into_iter().collect(), ..Script::default() }
}

impl Script {
    pub(crate) fn locking(self, resource: &str) -> Self {
        Self { locks: vec![resource.into()], ..self }
    }

    pub(crate) fn job(&self) -> Job {
        Job::new(self)
    }
}

#[async_trait]
impl Procedure for Script {
    type Environment = World;
    const KIND: &str = "script";

    async fn execute(&mut self, world: &World) -> Result<Step, Failure> {
        if self.acts.is_empty() {
            return Ok(Step::Done("done".into()));
        }
        match self.acts.remove(0) {
            Act::Make(name) => world.set(&name, true).await,
            Act::Fork(children) => {
                return Ok(Step::Children(children.iter().map(Job::new).collect()));
            }
            Act::Commit => self.is_committed = true,
            Act::RetryWhileMade(name) if world.made.lock().contains(&name) => {
                return Ok(Step::Retry(SECOND, format!("{name} is in the way")));
            }
            Act::RetryWhileMade(_) => {}
            Act::Fail => return Err("it was told to fail".into()),
            Act::Panic => panic!("it was told to panic"),
        }
        Ok(Step::Next)
    }

    async fn roll_back(&self, world: &World) -> Result<(), Failure> {
        match self.acts.first() {
            Some(Act::Make(_)) if world.made.lock().contains("obstacle") => {
                return Err("an obstacle".into());
            }
            Some(Act::Make(name)) => world.set(name, false).await,
            _ => {}
        }
        Ok(())
    }

    fn resources(&self) -> Vec<String> {
        self.locks.clone()
    }

    fn is_urgent(&self) -> bool {
        self.is_urgent
    }

    fn can_abort(&self) -> bool {
        !self.is_committed
    }
}

pub(crate) struct Rig {
    pub(crate) world: Arc<World>,
    pub(crate) store: MemoryStore,
    birth: Instant,
}

impl Rig {
    pub(crate) fn new() -> Self {
        Self { world: Arc::default(), store: MemoryStore::default(), birth: Instant::now() }
    }

    pub(crate) fn builder(&self) -> Builder<World> {
        let birth = self.birth;
        let builder = Executor::builder(self.world.clone()).register::<Script>();
        builder.clock(move || SystemTime::UNIX_EPOCH + birth.elapsed())
    }

    pub(crate) async fn load(&self) -> Executor {
        self.builder().load(self.store.clone()).await.unwrap()
    }

    pub(crate) async fn start(&self) -> Executor {
        let executor = self.load().await;
        executor.start().await.unwrap();
        executor
    }
}

/// Lets everything happen that can.
pub(crate) async fn settle() {
    sleep(SECOND / 10).await;
}

pub(crate) async fn status(executor: &Executor, id: Id) -> Status {
    settle().await;
    executor.info(id).await.unwrap().status
}
