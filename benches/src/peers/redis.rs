//! Redis Streams, synced before each answer.

use anyhow::Result;
use redis::{AsyncConnectionConfig, aio::MultiplexedConnection};

use super::batching::Batching;
use crate::lab::{Lab, Peer};

/// Without snapshots or rewrites of its log, which would only slow it.
const CONFIG: &str = "bind HOST\nport PORT\nprotected-mode no\nsave \"\"\nappendonly yes\n\
    appendfsync always\nauto-aof-rewrite-percentage 0\n";

pub(crate) struct Redis {
    client: redis::Client,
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
            client,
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

    /// Makes a consumer group, and returns a connection for each of its members.
    pub(crate) async fn group(&mut self, members: usize) -> Result<Vec<Member>> {
        redis::cmd("XGROUP")
            .arg(&["CREATE", "t", "g", "0", "MKSTREAM"])
            .exec_async(&mut self.connection)
            .await?;
        let (patient, mut all) =
            (AsyncConnectionConfig::new().set_response_timeout(None), Vec::new());
        for name in 0..members {
            all.push(Member(
                self.client.get_multiplexed_async_connection_with_config(&patient).await?,
                name,
            ));
        }
        Ok(all)
    }

    pub(crate) async fn stored(&mut self) -> Result<u64> {
        Ok(redis::cmd("XLEN").arg("t").query_async(&mut self.connection).await?)
    }
}

pub(crate) struct Member(MultiplexedConnection, usize);

type Entries = Option<[(String, Vec<(String, (String, Vec<u8>))>); 1]>;

impl Member {
    /// Reads a thousand messages at a time, and acks each thousand with one command, until none is left.
    pub(crate) async fn drain(&mut self, take: impl Fn(&[u8]) -> Result<()>) -> Result<()> {
        let mut read = redis::cmd("XREADGROUP");
        read.arg(&["GROUP", "g"]).arg(self.1).arg(&["COUNT", "1000", "STREAMS", "t", ">"]);
        while let Some([(_, entries)]) = read.query_async::<Entries>(&mut self.0).await? {
            let mut ack = redis::cmd("XACK");
            ack.arg(&["t", "g"]);
            for (id, (_, payload)) in entries {
                take(&payload)?;
                ack.arg(id);
            }
            ack.exec_async(&mut self.0).await?;
        }
        Ok(())
    }
}
