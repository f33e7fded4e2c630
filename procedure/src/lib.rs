//! A durable executor for operations of several steps.
//!
//! A [`Procedure`] is a value that says what is left to do. The [`Executor`] stores it before each
//! step, so after a crash it goes on where it was. If a step fails, every step that was begun is
//! rolled back, latest first, through all of the procedure's children.
//!
//! ```
//! use std::sync::Arc;
//!
//! use owlpost_procedure::{Executor, Failure, Job, MemoryStore, Procedure, Status, Step};
//!
//! #[derive(serde::Serialize, serde::Deserialize)]
//! struct Countdown(u32);
//!
//! #[async_trait::async_trait]
//! impl Procedure for Countdown {
//!     type Environment = ();
//!     const KIND: &str = "countdown";
//!
//!     async fn execute(&mut self, _: &()) -> Result<Step, Failure> {
//!         self.0 -= 1;
//!         Ok(if self.0 == 0 { Step::Done("lift-off".into()) } else { Step::Next })
//!     }
//! }
//!
//! # #[tokio::main(flavor = "current_thread")] async fn main() -> Result<(), owlpost_procedure::Error> {
//! let builder = Executor::builder(Arc::new(())).register::<Countdown>();
//! let executor = builder.load(MemoryStore::default()).await?;
//! executor.start().await?;
//! let id = executor.submit(Job::new(&Countdown(3))).await?;
//! let result = executor.wait(id).await?;
//! assert_eq!((result.status, result.output), (Status::Succeeded, "lift-off".into()));
//! # Ok(()) }
//! ```

mod builder;
mod driver;
mod error;
mod executor;
mod info;
mod procedure;
mod record;
mod registry;
mod scheduler;
mod settings;
mod store;
mod table;

pub use builder::{Builder, OnCorruption};
pub use error::{Corruption, Error};
pub use executor::{Bypass, Chore, Executor};
pub use info::{Event, Id, Info, Nonce, Reservation, Status};
pub use procedure::{Failure, Job, Procedure, Step};
pub use scheduler::{Candidate, FifoScheduler, Scheduler};
pub use settings::Settings;
pub use store::{Change, MemoryStore, Store};
