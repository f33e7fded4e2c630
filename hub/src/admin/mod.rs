//! Admin calls that are not about one topic, and the procedures and chores behind them.
//!
//! One hub at a time holds a lease, and runs the procedures. They act only through admin calls to
//! the hubs, so it does not matter which hub that is, or when it changes.

mod chores;
mod hub_tokens;
mod lease;
mod listing;
mod operator;
mod procedures;
mod quotas;
mod requests;
mod survey;
mod unloaded;

use std::{sync::Arc, time::Duration};

pub(crate) use hub_tokens::HubTokens;
use operator::Operator;
use owlpost::Client;
use owlpost_procedure::Executor;
use owlpost_protocol::{
    Error, ErrorKind,
    admin::{AdminReply, AdminRequest},
};
use parking_lot::Mutex;

use crate::{HubConfig, ownership::Ownership, store::StoreError};

/// How long a call to another hub may take. It is well within a proxy's patience.
const CALL_DEADLINE: Duration = Duration::from_secs(4);

pub(crate) struct Admin {
    operator: Arc<Operator>,
    /// While this hub holds the lease.
    executor: Mutex<Option<Executor>>,
    survey: Mutex<Option<survey::Survey>>,
}

impl Admin {
    /// A client that starts from the hub itself.
    pub(crate) fn client(config: &HubConfig, token: &str) -> Result<Client, StoreError> {
        let builder = Client::builder(&config.address)
            .token(token)
            .dialer(config.dialer.clone())
            .random(config.random.clone());
        // One slow call must not cost the others their connection. Heartbeats find a dead hub.
        let builder = builder.deadline(CALL_DEADLINE).attempt_timeout(2 * CALL_DEADLINE);
        builder.build().map_err(|error| StoreError::Misconfigured(error.to_string()))
    }

    pub(crate) fn new(ownership: Arc<Ownership>, client: Client) -> Arc<Self> {
        Arc::new(Self {
            operator: Arc::new(Operator::new(ownership, client)),
            executor: Mutex::default(),
            survey: Mutex::default(),
        })
    }

    /// Runs the procedures when it falls to this hub, and the chores of its own shards. It never returns.
    pub(crate) async fn attend(&self) {
        tokio::join!(
            lease::campaign(self),
            chores::tidy_own_shards(&self.operator),
            quotas::attend(&self.operator)
        );
    }

    pub(crate) fn report(&self, samples: &mut owlpost_server::Samples) {
        self.survey.lock().iter().for_each(|survey| survey.report(samples));
    }

    /// Leaves the procedures to another hub.
    pub(crate) async fn resign(&self) {
        let _ = lease::give_up(&self.operator.ownership).await;
    }

    pub(crate) async fn answer(&self, request: AdminRequest) -> Result<AdminReply, Error> {
        let operator = &self.operator;
        match request {
            AdminRequest::Hubs => listing::hubs(&operator.ownership).await,
            AdminRequest::Upgrade => {
                operator.upgrade().await?;
                listing::hubs(&operator.ownership).await
            }
            AdminRequest::Quotas(prefix) => quotas::list(operator, &prefix).await,
            AdminRequest::SetQuota(quota) => quotas::set(operator, quota).await,
            AdminRequest::QuotaUse { address, refresh } => {
                listing::redirect_unless_here(&operator.ownership, &address).await?;
                Ok(quotas::own_use(&operator.ownership, refresh).await?.into_iter().collect())
            }
            AdminRequest::Topics(page) => listing::topics(operator, &page).await,
            AdminRequest::Hub { address, drain, limit } => {
                listing::hub(&operator.ownership, &address, drain, limit as usize).await
            }
            AdminRequest::Takeovers(address) => {
                listing::takeovers(&operator.ownership, &address).await
            }
            AdminRequest::Procedure(request) => {
                requests::answer(&self.executor().await?, operator, request).await
            }
            _ => Err(Error::new(ErrorKind::Unsupported, "the admin call is unknown")),
        }
    }

    /// The executor if it is here, and otherwise a redirect to it.
    async fn executor(&self) -> Result<Executor, Error> {
        let ownership = &self.operator.ownership;
        let executor = self.executor.lock().clone();
        match (lease::holder(ownership).await?, executor) {
            (Some(holder), Some(executor)) if holder == ownership.me => Ok(executor),
            (Some(holder), _) if holder.address != ownership.me.address => {
                Err(Error::not_owner(holder.address))
            }
            _ => Err(Error::new(ErrorKind::Unavailable, "no hub runs the procedures just now")),
        }
    }
}
