//! What procedures, chores and listings act through.

use std::sync::Arc;

use futures_util::future::join_all;
use owlpost::Client;
use owlpost_protocol::{
    Error, ErrorKind, Operation, Topic,
    admin::{AdminReply, AdminRequest, HubInfo, Page, QuotaInfo, TopicInfo, TopicRequest},
};
use tokio::sync::Notify;

use crate::ownership::{Member, Ownership};

pub(super) struct Operator {
    pub(super) ownership: Arc<Ownership>,
    client: Client,
    /// Something has been deleted whose space the store should give back soon.
    pub(super) has_waste: Notify,
}

impl Operator {
    pub(super) fn new(ownership: Arc<Ownership>, client: Client) -> Self {
        Self { ownership, client, has_waste: Notify::new() }
    }

    pub(super) async fn ask_owner(
        &self,
        topic: &str,
        request: TopicRequest,
    ) -> Result<TopicInfo, Error> {
        let mut reply = self.call(AdminRequest::Topic(Topic::or_shard(topic)?, request)).await?;
        reply.topics.pop().ok_or_else(misfit)
    }

    /// A page of a shard's topics. Those that have to be asked themselves have no generation.
    pub(super) async fn ask_shard(
        &self,
        shard: Topic,
        page: Page,
    ) -> Result<Vec<TopicInfo>, Error> {
        if !self.ownership.is_known(&shard) && self.ownership.logs.summary(&shard).await?.is_none()
        {
            return Ok(Vec::new());
        }
        Ok(self.call(AdminRequest::Topic(shard, TopicRequest::Topics(page))).await?.topics)
    }

    /// How a hub is, and up to `limit` of its units, the heaviest first. Of those it knows the name and the load.
    pub(super) async fn ask_hub(
        &self,
        address: &str,
        drain: Option<bool>,
        limit: u32,
    ) -> Result<(HubInfo, Vec<TopicInfo>), Error> {
        let mut reply =
            self.call(AdminRequest::Hub { address: address.into(), drain, limit }).await?;
        Ok((reply.hubs.pop().ok_or_else(misfit)?, reply.topics))
    }

    pub(super) async fn ask_quota_use(
        &self,
        address: &str,
        refresh: bool,
    ) -> Result<Vec<QuotaInfo>, Error> {
        Ok(self.call(AdminRequest::QuotaUse { address: address.into(), refresh }).await?.quotas)
    }

    /// The SDK's admin calls, made as this hub.
    pub(super) fn admin(&self) -> owlpost::admin::Admin {
        self.client.admin()
    }

    /// Raises the store's level, and has the live hubs take note. One that does not answer soon notices by itself.
    pub(super) async fn upgrade(&self) -> Result<(), Error> {
        self.ownership.logs.upgrade().await?;
        let members = self.ownership.members().await?;
        join_all(members.iter().map(|member| self.ask_hub(&member.hub.address, None, 0))).await;
        Ok(())
    }

    /// The addresses of the hubs that topics can be moved to once they have room, in order.
    pub(super) async fn open_hubs(&self) -> Result<Vec<String>, Error> {
        let members = self.ownership.members().await?.into_iter();
        let mut addresses: Vec<_> =
            members.filter(Member::is_open).map(|m| m.hub.address).collect();
        addresses.sort_unstable();
        addresses.dedup();
        Ok(addresses)
    }

    async fn call(&self, request: AdminRequest) -> Result<AdminReply, Error> {
        self.client.relay(Operation::Admin(Box::new(request))).await?.into_admin()
    }
}

/// Fails with [`ErrorKind::NotFound`] unless a live hub has this address.
pub(super) async fn check_hub(ownership: &Ownership, address: &str) -> Result<(), Error> {
    let mut addresses: Vec<_> =
        ownership.members().await?.into_iter().map(|m| m.hub.address).collect();
    if addresses.iter().any(|known| known == address) {
        return Ok(());
    }
    addresses.sort_unstable();
    addresses.dedup();
    let why = format!("there is no hub {address:?}; the hubs are {:.1000}", addresses.join(", "));
    Err(Error::new(ErrorKind::NotFound, why))
}

fn misfit() -> Error {
    Error::in_doubt(ErrorKind::Protocol, "a hub's answer does not fit the request")
}
