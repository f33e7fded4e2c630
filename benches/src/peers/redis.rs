//! Redis Streams, synced before each answer.

use anyhow::Result;
use redis::{AsyncConnectionConfig, aio::MultiplexedConnection};

use super::batching::Batching;
use crate::lab::{Lab, Peer};

/// Without snapshots or rewrites of its log, which would only slow it.
const CONFIG: &str = "bind HOST\nport PORT\nprotected-mode no\nsave \"\"\nappendonly yes\n\
    appendfsync always\nauto-aof-rewrite-percentage 0\n";

pub(crate) struct Redis {
    connection: MultiplexedConnection,
    _server: Peer,
}

impl Redis {
    pub(crate) async fn start(lab: &Lab) -> Result<Self> {
        let server = lab.peer("redis-server", &[], "redis.conf", CONFIG).await?;
        let client = redis::Client::open(format!("redis://{}", server.address))?;
        let patient = AsyncConnectionConfig::new().set_response_timeout(None);
        Ok(Self {
            connection: client.get_multiplexed_async_connection_with_config(&patient).await?,
            _server: server,
        })
    }

    /// Each batch is one pipeline. They leave in order, since they are first polled in order.
    pub(crate) fn sender(&self) -> Batching {
        let connection = self.connection.clone();
        Batching::new(move |payloads| {
            let (mut pipeline, mut connection) = (redis::pipe(), connection.clone());
            for payload in payloads {
                pipeline.cmd("XADD").arg("t").arg("*").arg("m").arg(&*payload).ignore();
            }
            std::future::ready(Ok(async move { Ok(pipeline.exec_async(&mut connection).await?) }))
        })
    }

    pub(crate) async fn stored(&mut self) -> Result<u64> {
        Ok(redis::cmd("XLEN").arg("t").query_async(&mut self.connection).await?)
    }
}
