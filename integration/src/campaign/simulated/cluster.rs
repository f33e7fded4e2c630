//! Faults of single hubs and bookies.

use owlpost_ledger::BookieId;

use super::{Backend, Dice, Part, way_to_die};
use crate::{SimulatedCluster, Simulation, simulation::LinkFault};

pub(super) async fn start(world: Simulation) -> SimulatedCluster {
    SimulatedCluster::around(world).await
}

#[derive(Clone, Copy, Debug)]
pub(super) enum Fault {
    HubCrash(usize, LinkFault),
    HubShutdown(usize),
    /// The hub goes on serving while the others take its topics.
    CutFromZooKeeper(usize),
    CutFromBookies(usize),
    /// To everyone else, this is SIGSTOP.
    HubIsolated(usize),
    BookieStopped(usize),
    BookieFrozen(usize),
    /// The newest ledger is recovered from outside, as AutoRecovery may do.
    OutsideFence,
}

impl SimulatedCluster {
    fn bookie(&self, index: usize) -> BookieId {
        self.bookies.bookies().swap_remove(index)
    }

    fn set_isolated(&self, hub: usize, is_isolated: bool) {
        self.set_cut_from_bookies(hub, is_isolated);
        for other in Simulation::HUBS.iter().chain(&Simulation::PROXIES) {
            self.network.set_partitioned(Simulation::HUBS[hub], other, is_isolated);
            self.network.set_partitioned(other, Simulation::HUBS[hub], is_isolated);
        }
    }
}

impl Backend for SimulatedCluster {
    type Fault = Fault;

    fn choose(dice: &mut Dice) -> Fault {
        let (index, death) = (dice.usize(..3), way_to_die(dice));
        dice.pick(&[
            Fault::HubCrash(index, death),
            Fault::HubShutdown(index),
            Fault::CutFromZooKeeper(index),
            Fault::CutFromZooKeeper(index),
            Fault::CutFromBookies(index),
            Fault::HubIsolated(index),
            Fault::BookieStopped(index),
            Fault::BookieFrozen(index),
            Fault::OutsideFence,
        ])
    }

    fn part(fault: &Fault) -> Option<Part> {
        match *fault {
            Fault::HubCrash(hub, _)
            | Fault::HubShutdown(hub)
            | Fault::CutFromZooKeeper(hub)
            | Fault::CutFromBookies(hub)
            | Fault::HubIsolated(hub) => Some(("hub", hub)),
            Fault::BookieStopped(bookie) | Fault::BookieFrozen(bookie) => Some(("bookie", bookie)),
            Fault::OutsideFence => None,
        }
    }

    async fn inflict(&mut self, fault: &Fault, _: &mut Dice) {
        match *fault {
            Fault::HubCrash(hub, death) => {
                self.network.strike(Simulation::HUBS[hub], death);
                self.crash(hub);
            }
            Fault::HubShutdown(hub) => self.terminate(hub).await,
            Fault::CutFromZooKeeper(hub) => self.cut_from_zookeeper(hub),
            Fault::CutFromBookies(hub) => self.set_cut_from_bookies(hub, true),
            Fault::HubIsolated(hub) => {
                self.cut_from_zookeeper(hub);
                self.set_isolated(hub, true);
            }
            Fault::BookieStopped(bookie) => self.bookies.stop(&self.bookie(bookie)),
            Fault::BookieFrozen(bookie) => self.bookies.freeze(&self.bookie(bookie)),
            Fault::OutsideFence => {
                if let Some(ledger) = self.bookies.ledgers().pop() {
                    let outsider = self.ledger_client();
                    tokio::spawn(async move { outsider.recover(ledger).await });
                }
            }
        }
    }

    async fn mend(&mut self, fault: &Fault) {
        match *fault {
            Fault::HubCrash(hub, _) | Fault::HubShutdown(hub) => self.start_hub(hub).await,
            Fault::CutFromZooKeeper(hub) => self.mend_zookeeper(hub).await,
            Fault::CutFromBookies(hub) => self.set_cut_from_bookies(hub, false),
            Fault::HubIsolated(hub) => {
                self.set_isolated(hub, false);
                self.mend_zookeeper(hub).await;
            }
            Fault::BookieStopped(bookie) | Fault::BookieFrozen(bookie) => {
                self.bookies.start(&self.bookie(bookie))
            }
            Fault::OutsideFence => {}
        }
    }
}
