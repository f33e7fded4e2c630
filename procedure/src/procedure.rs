//! What the author of a procedure writes.

use std::time::Duration;

use async_trait::async_trait;
use serde::{Serialize, de::DeserializeOwned};
use serde_json::Value;

use crate::{Nonce, record::Image};

/// Why a step failed. Only its text is kept.
pub type Failure = Box<dyn std::error::Error + Send + Sync>;

/// An operation of several steps. The value is its whole state, and is stored as JSON.
///
/// A crash or an abort can cut a step short at any `await`. So a step must be safe to repeat, and
/// its rollback must cope with a step that did all, part or none of its work.
#[async_trait]
pub trait Procedure: Serialize + DeserializeOwned + Send + Sync + 'static {
    /// What the steps act on.
    type Environment: Send + Sync + 'static;

    /// Names the type in the store, and so must never change.
    const KIND: &str;

    /// Does the next step, and changes `self` to say what comes after it. An error rolls back the
    /// procedure with its ancestors and all of their descendants; for trouble that may pass, return
    /// [`Step::Retry`].
    async fn execute(&mut self, environment: &Self::Environment) -> Result<Step, Failure>;

    /// Undoes the step that started from this state. After an error it is tried again.
    async fn roll_back(&self, _environment: &Self::Environment) -> Result<(), Failure> {
        Ok(())
    }

    /// A line for listings.
    fn describe(&self) -> String {
        Self::KIND.into()
    }

    /// What it locks from its first step to its end. Its descendants can use them too.
    fn resources(&self) -> Vec<String> {
        Vec::new()
    }

    /// Whether it may use the [workers kept in reserve](crate::Settings::urgent_workers).
    fn is_urgent(&self) -> bool {
        false
    }

    /// `true` if the step that has led to this state is not to be undone, even in a rollback.
    fn is_lasting(&self) -> bool {
        false
    }

    /// `false` once the next step cannot be undone.
    fn can_abort(&self) -> bool {
        true
    }
}

/// What follows a step.
#[derive(Debug)]
#[non_exhaustive]
pub enum Step {
    /// The next step.
    Next,
    /// These procedures, side by side, and then the next step. They may take 512 KiB in the store.
    Children(Vec<Job>),
    /// The same step again after this long, from the state that it started with. The text says why.
    Retry(Duration, String),
    /// Nothing. This is the procedure's output.
    Done(Value),
}

/// A procedure, ready to be submitted.
#[derive(Clone, Debug)]
pub struct Job {
    pub(crate) image: Image,
    pub(crate) owner: Option<String>,
    pub(crate) nonce: Option<Nonce>,
}

impl Job {
    /// A job that starts from `procedure`.
    pub fn new<P: Procedure>(procedure: &P) -> Self {
        Self { image: Image::of(procedure), owner: None, nonce: None }
    }

    /// Records who asked for it. Children have their parent's owner.
    #[must_use]
    pub fn owner(self, owner: impl Into<String>) -> Self {
        Self { owner: Some(owner.into()), ..self }
    }

    /// Makes a later submission with the same nonce return this one's id, for as long as the result
    /// is kept. Children have none.
    #[must_use]
    pub fn nonce(self, nonce: Nonce) -> Self {
        Self { nonce: Some(nonce), ..self }
    }
}
