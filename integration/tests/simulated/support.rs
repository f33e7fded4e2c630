use std::time::Duration;

use owlpost::Client;
use owlpost_integration::Simulation;

pub(crate) const SECOND: Duration = Duration::from_secs(1);

pub(crate) fn patient_clients(world: &Simulation) -> [Client; 2] {
    [(); 2].map(|()| world.builder(Simulation::PROXY).deadline(80 * SECOND).build().unwrap())
}

pub(crate) fn client_of(world: &Simulation, hub: usize, deadline: Duration) -> Client {
    world.builder(Simulation::HUBS[hub]).deadline(deadline).build().unwrap()
}

pub(crate) fn seeds(default: u64) -> impl Iterator<Item = u64> {
    let count = std::env::var("CLUSTER_SEEDS").map_or(default, |count| count.parse().unwrap());
    (0..count).inspect(|seed| println!("seed {seed}"))
}

/// Publishes `count` messages of `bytes` each, one to a batch.
pub(crate) async fn publish(client: &Client, topic: &str, count: usize, bytes: usize) {
    for _ in 0..count {
        client.publish(topic, vec![0; bytes]).await.unwrap();
    }
}
