//! What is done to real processes.

use std::{
    sync::{Arc, OnceLock},
    time::Duration,
};

use owlpost::{Client, TcpDialer};

use super::{
    Chaos,
    crowds::{Crowd, Never},
    hub_addresses,
};
use crate::{
    Balancer, LocalCluster, Server,
    campaign::{
        Clients, Dice, MqttDoor,
        operator::Order,
        torment::{Part, Victim},
    },
};

const STORAGE: [&str; 4] = ["zookeeper", "bookie-1", "bookie-2", "bookie-3"];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(in crate::campaign) enum Signal {
    Kill,
    Terminate,
    Freeze,
}

#[derive(Debug)]
pub(in crate::campaign) enum Fault {
    Proxy(usize, Signal),
    Hub(usize, Signal),
    StorageKilled(&'static str),
    StorageFrozen(&'static str),
    /// With the server that it has turned out to be.
    ZooKeeperLeaderKilled(OnceLock<&'static str>),
    BalancerKilled,
    /// The clients' present connections carry nothing, and then deliver it all late.
    Blackhole,
    /// Their requests get through, and their replies are lost.
    RepliesLost,
    Operator(Order),
    CrowdAtProxy(usize, Never),
    CrowdAtHub(usize),
}

impl Signal {
    async fn send(self, server: &mut Server) {
        match self {
            Self::Kill => server.kill().await,
            Self::Terminate => assert!(server.terminate().await.success(), "a shutdown has failed"),
            Self::Freeze => server.freeze(),
        }
    }

    async fn undo(self, server: &mut Server) {
        if self == Self::Freeze { server.thaw() } else { server.start_again().await }
    }
}

impl Chaos {
    fn storage(&self) -> &LocalCluster {
        self.cluster.as_ref().expect("only a cluster has such faults")
    }
}

impl Victim for Chaos {
    type Fault = Fault;

    const REST: Duration = Duration::from_millis(500);

    fn clients(&self) -> Clients {
        let (address, token) = (self.relays[0].address().to_owned(), self.token.clone());
        Arc::new(move || Client::builder(&address).token(&token))
    }

    fn mqtt_door(&self) -> MqttDoor {
        MqttDoor {
            dialer: Arc::new(TcpDialer),
            address: self.relays[1].address().into(),
            token: Some(self.token.clone()),
        }
    }

    fn choose(&self, topics: &[String], dice: &mut Dice) -> Fault {
        let (proxy, hub) = (dice.usize(..self.proxies.len()), dice.usize(..self.hubs.len()));
        let any = dice.pick(&[Signal::Kill, Signal::Kill, Signal::Terminate, Signal::Freeze]);
        let signal = |index| if index == 0 && self.spares_veterans { Signal::Freeze } else { any };
        let is_replicated = self.cluster.as_ref().is_some_and(|it| it.zookeeper().contains(','));
        match dice.usize(
            ..if is_replicated {
                22
            } else if self.cluster.is_some() {
                19
            } else {
                16
            },
        ) {
            0..3 => Fault::Proxy(proxy, signal(proxy)),
            3..7 => Fault::Hub(hub, signal(hub)),
            7 => Fault::Blackhole,
            8 => Fault::RepliesLost,
            9 => Fault::BalancerKilled,
            10..12 => Fault::Operator(Order::choose(&hub_addresses(&self.hubs), topics, dice)),
            12..15 => Fault::CrowdAtProxy(
                proxy,
                dice.pick(&[Never::Reads, Never::Finishes, Never::Authenticates]),
            ),
            15 => Fault::CrowdAtHub(hub),
            16 => Fault::StorageKilled(dice.pick(&STORAGE)),
            17..19 => Fault::StorageFrozen(dice.pick(&STORAGE)),
            _ => Fault::ZooKeeperLeaderKilled(OnceLock::new()),
        }
    }

    fn part(fault: &Fault) -> Option<Part> {
        match *fault {
            Fault::Proxy(index, _) | Fault::CrowdAtProxy(index, _) => Some(("proxy", index)),
            Fault::Hub(index, _) | Fault::CrowdAtHub(index) => Some(("hub", index)),
            Fault::StorageKilled(name) | Fault::StorageFrozen(name) => Some((name, 0)),
            Fault::ZooKeeperLeaderKilled(_) => Some(("zookeeper", 0)),
            Fault::BalancerKilled => Some(("balancer", 0)),
            Fault::Blackhole | Fault::RepliesLost => Some(("relay", 0)),
            Fault::Operator(_) => None,
        }
    }

    /// A bookie or a hub cannot start without ZooKeeper.
    fn is_mended_first(fault: &Fault) -> bool {
        matches!(
            fault,
            Fault::StorageKilled("zookeeper")
                | Fault::StorageFrozen("zookeeper")
                | Fault::ZooKeeperLeaderKilled(_)
        )
    }

    async fn inflict(&mut self, fault: &Fault, _: &mut Dice) {
        self.note_peak();
        match *fault {
            Fault::CrowdAtProxy(index, never) => {
                let crowd = Crowd::at_proxy(&self.proxies[index], never, &self.token);
                self.crowds.insert(("proxy", index), crowd);
            }
            Fault::CrowdAtHub(index) => {
                let crowd = Crowd::at_hub(hub_addresses(&self.hubs)[index]);
                self.crowds.insert(("hub", index), crowd);
            }
            Fault::Proxy(index, signal) => signal.send(&mut self.proxies[index]).await,
            Fault::Hub(index, signal) => signal.send(&mut self.hubs[index]).await,
            Fault::StorageKilled(name) => self.storage().kill(name).await,
            Fault::StorageFrozen(name) => self.storage().freeze(name),
            Fault::ZooKeeperLeaderKilled(ref killed) => {
                let leader = crate::eventually(async || self.storage().leader().await).await;
                self.storage().kill(killed.get_or_init(|| leader)).await;
            }
            Fault::BalancerKilled => self.haproxy.kill().await,
            Fault::Blackhole => self.relays.iter().for_each(Balancer::blackhole),
            Fault::RepliesLost => self.relays.iter().for_each(Balancer::hold_replies),
            Fault::Operator(ref order) => order.give(&self.operator()).await,
        }
    }

    async fn mend(&mut self, fault: &Fault) {
        match *fault {
            Fault::Proxy(index, signal) => signal.undo(&mut self.proxies[index]).await,
            Fault::Hub(index, signal) => signal.undo(&mut self.hubs[index]).await,
            Fault::StorageKilled(name) | Fault::StorageFrozen(name) => {
                if matches!(fault, Fault::StorageFrozen(_)) {
                    self.storage().thaw(name);
                }
                self.storage().start(name).await;
            }
            Fault::CrowdAtProxy(index, _) => drop(self.crowds.remove(&("proxy", index))),
            Fault::CrowdAtHub(index) => drop(self.crowds.remove(&("hub", index))),
            Fault::ZooKeeperLeaderKilled(ref killed) => {
                self.storage().start(killed.get().expect("it was inflicted")).await
            }
            Fault::BalancerKilled => self.haproxy.start_again(),
            Fault::Blackhole => self.relays.iter().for_each(Balancer::release),
            Fault::RepliesLost => self.relays.iter().for_each(Balancer::cut),
            Fault::Operator(ref order) => order.withdraw(&self.operator()).await,
        }
    }
}
