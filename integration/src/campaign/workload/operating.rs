//! What an operator does to a topic while it is in use: backups, and a quota that comes and goes.

use std::sync::Arc;

use owlpost::{Client, ErrorKind, admin::Quota};

use super::{Dice, Event, SECOND, Stage, Stored, Tag};
use crate::Simulation;

pub(super) async fn run(stage: Arc<Stage>, mut dice: Dice) {
    tokio::join!(back_up(&stage, dice.fork()), limit(&stage, dice.fork()));
}

/// Restores the last backup that has succeeded during the faults, into a server that has none.
async fn back_up(stage: &Stage, mut dice: Dice) {
    let mut latest = None;
    let repeat = async {
        for number in 0.. {
            tokio::time::sleep(2 * SECOND + dice.span(16 * SECOND)).await;
            let (client, mut file) =
                (stage.client(&mut dice).build().expect("a valid address"), Vec::new());
            stage.record(Event::BackupBegun(number));
            if client
                .admin()
                .backup(&stage.topic, &mut file, |_| {})
                .await
                .is_ok_and(|it| it.failed == 0)
            {
                latest = Some((number, file));
            }
        }
    };
    stage.healed.run_until_cancelled(Box::pin(repeat)).await;
    if let Some((number, file)) = latest {
        let log = Box::pin(restore(&stage.topic, &file)).await;
        stage.record(Event::Restored(number, log.map_err(|error| error.to_string())));
    }
}

async fn restore(
    topic: &str,
    file: &[u8],
) -> Result<Vec<Stored>, Box<dyn std::error::Error + Send + Sync>> {
    let world = Simulation::start(1, |_| {}).await;
    let client = world.client();
    if let Some(failure) = client.admin().restore(file, |_| {}).await?.failures.pop() {
        return Err(failure.into());
    }
    let last_id = match client.admin().topic(topic).await {
        // Faults can keep a topic from being created until after its backup.
        Err(error) if error.kind() == ErrorKind::NotFound => 0,
        info => info?.last_id,
    };
    let (mut reader, mut log) = (client.read(topic).await?, Vec::new());
    for _ in 0..last_id {
        let delivery = reader.recv().await?;
        log.push(Stored {
            id: delivery.id(),
            tag: Tag::of(delivery.payload()),
            time: delivery.time(),
        });
    }
    Ok(log)
}

/// The rate is below the producers', so some of their messages wait and some are refused.
async fn limit(stage: &Stage, mut dice: Dice) {
    let mut set = async |rate, pause| {
        dice.pause(pause).await;
        let mut quota = Quota::new(&stage.topic);
        quota.max_message_rate = rate;
        stage
            .insist(&mut dice, async |client: Client| client.admin().set_quota(quota.clone()).await)
            .await;
    };
    let repeat = async {
        loop {
            set(Some(10), 40 * SECOND).await;
            set(None, 6 * SECOND).await;
        }
    };
    stage.healed.run_until_cancelled(Box::pin(repeat)).await;
    set(None, SECOND / 100).await;
    // A request that was given up during the faults can still arrive, and bring the quota back.
    tokio::time::sleep(3 * SECOND).await;
    set(None, SECOND / 100).await;
}
