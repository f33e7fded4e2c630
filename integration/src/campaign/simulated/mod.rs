//! A round on the simulated network and clock, with the faults that both kinds of storage share.

mod cluster;
mod embedded;

use std::{ops::DerefMut, sync::Arc, time::Duration};

use owlpost_hub::store::Level;

use super::{
    Clients, Dice, MqttDoor, Plan, Round,
    operator::Order,
    torment::{Part, Victim},
};
use crate::{Simulation, simulation::LinkFault};

/// Where the simulated hubs keep their logs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Storage {
    /// On one disk that forgets what was never synced.
    Embedded,
    /// On three bookies.
    Cluster,
}

/// Plays the round that belongs to `seed`. On a new single-threaded runtime with a paused clock, it is
/// the same each time.
pub async fn simulate(storage: Storage, seed: u64) -> Round {
    // Small segments, or no round would publish enough for an index of subjects.
    let (mut dice, mut world) = (
        Dice::new(seed),
        Simulation::without_hubs(seed, |config| config.index_segment_bytes = 1 << 10),
    );
    world.network.set_max_delay(Duration::from_millis(dice.pick(&[0, 2, 20])));
    world.max_clock_skew = Duration::from_secs(5);
    world.first_level = dice.pick(&[Level::FIRST, Level::NEWEST]);
    // With one, the topics share a log. With none, they have their own from the start.
    world.shards = dice.pick(&[0, 1, 1, 4]);
    let topics = ["a", "b"].map(String::from)[..dice.usize(1..=2)].into();
    let plan = Plan { topics, duration: Duration::from_secs(12), pace: Duration::from_millis(800) };
    match storage {
        Storage::Embedded => {
            super::play(&mut Simulated(embedded::start(world).await), &plan, &mut dice).await
        }
        Storage::Cluster => {
            super::play(&mut Simulated(cluster::start(world).await), &plan, &mut dice).await
        }
    }
}

/// The hubs and their storage.
trait Backend: DerefMut<Target = Simulation> {
    type Fault: std::fmt::Debug;

    fn choose(dice: &mut Dice) -> Self::Fault;

    fn part(fault: &Self::Fault) -> Option<Part>;

    async fn inflict(&mut self, fault: &Self::Fault, dice: &mut Dice);

    async fn mend(&mut self, fault: &Self::Fault);
}

struct Simulated<B>(B);

#[derive(Debug)]
enum Fault<B> {
    /// Nothing gets from the first host to the second, nor back if that is said.
    Partition {
        from: &'static str,
        to: &'static str,
        is_mutual: bool,
    },
    /// Strikes the connections that a host has now.
    Links(&'static str, LinkFault),
    /// Its connections are reset, or fall silent as when a machine dies.
    ProxyCrash(usize, LinkFault),
    ProxyShutdown(usize),
    Operator(Order),
    Backend(B),
}

/// How a host's peers learn of its end.
fn way_to_die(dice: &mut Dice) -> LinkFault {
    dice.pick(&[LinkFault::Reset, LinkFault::HalfOpen])
}

impl<B: Backend> Victim for Simulated<B> {
    type Fault = Fault<B::Fault>;

    const REST: Duration = Duration::ZERO;

    fn clients(&self) -> Clients {
        let (dialer, random) = (self.0.network.host(Simulation::CLIENTS), self.0.random.clone());
        Arc::new(move || {
            owlpost::Client::builder(Simulation::VIP).dialer(dialer.clone()).random(random.clone())
        })
    }

    fn mqtt_door(&self) -> MqttDoor {
        MqttDoor { dialer: self.0.dialer(), address: Simulation::MQTT_VIP.into(), token: None }
    }

    fn choose(&self, topics: &[String], dice: &mut Dice) -> Self::Fault {
        let (proxy, hub) = (dice.usize(..Simulation::PROXIES.len()), dice.pick(&Simulation::HUBS));
        let mut pair = [Simulation::PROXIES[proxy], dice.pick(&[Simulation::CLIENTS, hub])];
        dice.shuffle(&mut pair);
        match dice.usize(..14) {
            0..2 => Fault::Partition { from: pair[0], to: pair[1], is_mutual: dice.bool() },
            2 => Fault::Links(pair[0], way_to_die(dice)),
            3..5 => Fault::Links(pair[0], LinkFault::Held),
            5 => Fault::ProxyCrash(proxy, way_to_die(dice)),
            6 => Fault::ProxyShutdown(proxy),
            7..9 => Fault::Operator(Order::choose(&Simulation::HUBS, topics, dice)),
            _ => Fault::Backend(B::choose(dice)),
        }
    }

    fn part(fault: &Self::Fault) -> Option<Part> {
        match fault {
            Fault::ProxyCrash(proxy, _) | Fault::ProxyShutdown(proxy) => Some(("proxy", *proxy)),
            Fault::Backend(fault) => B::part(fault),
            _ => None,
        }
    }

    async fn inflict(&mut self, fault: &Self::Fault, dice: &mut Dice) {
        let network = self.0.network.clone();
        match *fault {
            Fault::Partition { from, to, is_mutual } => {
                network.set_partitioned(from, to, true);
                network.set_partitioned(to, from, is_mutual);
            }
            Fault::Links(host, fault) => network.strike(host, fault),
            Fault::ProxyCrash(proxy, fault) => self.0.crash_proxy(proxy, fault),
            Fault::ProxyShutdown(proxy) => self.0.terminate_proxy(proxy).await,
            Fault::Operator(ref order) => order.give(&operator(self)).await,
            Fault::Backend(ref fault) => self.0.inflict(fault, dice).await,
        }
    }

    async fn mend(&mut self, fault: &Self::Fault) {
        let network = self.0.network.clone();
        match *fault {
            Fault::Partition { from, to, .. } => {
                network.set_partitioned(from, to, false);
                network.set_partitioned(to, from, false);
            }
            Fault::Links(host, _) => network.release(host),
            Fault::ProxyCrash(proxy, _) | Fault::ProxyShutdown(proxy) => self.0.start_proxy(proxy),
            Fault::Operator(ref order) => order.withdraw(&operator(self)).await,
            Fault::Backend(ref fault) => self.0.mend(fault).await,
        }
    }
}

fn operator(victim: &impl Victim) -> owlpost::Client {
    victim.clients()().build().expect("a valid address")
}
