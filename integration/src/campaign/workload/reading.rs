//! Readers.

use std::sync::{
    Arc,
    atomic::{AtomicU64, Ordering::Relaxed},
};

use owlpost::{MessageId, Reader, Start};

use super::{Event, Role, SECOND, Stage};

async fn open(stage: &Stage, start: Start) -> Reader {
    let client = (stage.clients)().build().expect("a valid address");
    loop {
        match client.read(&stage.topic).start(start).await {
            Ok(reader) => return reader,
            Err(_) => tokio::time::sleep(SECOND / 10).await,
        }
    }
}

pub(super) async fn last_id(stage: &Stage) -> MessageId {
    open(stage, Start::Latest).await.start_id() - 1
}

/// Reads from the first message to the last.
pub(super) async fn follow(stage: Arc<Stage>, role: Role) {
    let (holder, reached) = (stage.ask(role), AtomicU64::new(0));
    let read = async {
        let mut reader = open(&stage, Start::Earliest).await;
        loop {
            match reader.recv().await {
                Ok(delivery) => {
                    stage.receive(holder, &delivery);
                    reached.store(delivery.id(), Relaxed);
                }
                Err(other) => return stage.record(Event::Broke(holder, other.to_string())),
            }
        }
    };
    tokio::select! { biased; () = read => {} () = stage.until_end(|| reached.load(Relaxed)) => {} }
}
