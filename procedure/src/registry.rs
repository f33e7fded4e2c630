//! Turns stored states back into the typed procedures that act on them.

use std::{collections::BTreeMap, marker::PhantomData, sync::Arc};

use async_trait::async_trait;
use serde_json::Value;

use crate::{Failure, Procedure, Step, record::Image};

/// One type of procedure, with its environment.
#[async_trait]
pub(crate) trait Kind: Send + Sync {
    fn check(&self, state: &Value) -> Result<(), Failure>;
    async fn execute(&self, state: &Value) -> Result<(Image, Step), Failure>;
    async fn roll_back(&self, state: &Value) -> Result<(), Failure>;
}

struct Typed<P: Procedure>(Arc<P::Environment>, PhantomData<P>);

#[async_trait]
impl<P: Procedure> Kind for Typed<P> {
    fn check(&self, state: &Value) -> Result<(), Failure> {
        Ok(P::deserialize(state).map(drop)?)
    }

    async fn execute(&self, state: &Value) -> Result<(Image, Step), Failure> {
        let mut procedure = P::deserialize(state)?;
        let step = procedure.execute(&self.0).await?;
        Ok((Image::of(&procedure), step))
    }

    async fn roll_back(&self, state: &Value) -> Result<(), Failure> {
        P::deserialize(state)?.roll_back(&self.0).await
    }
}

#[derive(Default)]
pub(crate) struct Registry(BTreeMap<&'static str, Arc<dyn Kind>>);

impl Registry {
    pub(crate) fn add<P: Procedure>(&mut self, environment: Arc<P::Environment>) {
        self.0.insert(P::KIND, Arc::new(Typed::<P>(environment, PhantomData)));
    }

    pub(crate) fn get(&self, kind: &str) -> Result<Arc<dyn Kind>, String> {
        self.0.get(kind).cloned().ok_or_else(|| format!("the kind {kind:?} is not registered"))
    }

    /// Fails unless the image could be run after a restart.
    pub(crate) fn check(&self, Image { kind, state, .. }: &Image) -> Result<(), String> {
        self.get(kind)?
            .check(state)
            .map_err(|error| format!("its state is not a {kind:?}: {error}"))
    }
}
