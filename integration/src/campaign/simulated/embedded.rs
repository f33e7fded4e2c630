//! Faults of the one machine that has the hubs and the disk.

use std::{
    ops::{Deref, DerefMut},
    time::Duration,
};

use super::{Backend, Dice, Part, way_to_die};
use crate::{Simulation, simulation::LinkFault};

pub(super) struct Machine(Simulation);

/// The store is so small that each round seals segments, and can fill the disk.
pub(super) async fn start(mut world: Simulation) -> Machine {
    (world.store_config.segment_bytes, world.store_config.queue_bytes) = (32 << 10, 32 << 10);
    world.start_hubs().await;
    Machine(world)
}

#[derive(Clone, Copy, Debug)]
pub(super) enum Fault {
    /// The disk dies after so many more changes, and the machine a moment later.
    PowerCut(u64),
    /// The same, but only the process dies: what it has not synced stays in the kernel's cache.
    Kill(u64),
    /// The kernel keeps serving what it failed to write, and never tries again.
    FailedSync,
    Shutdown,
    FullDisk,
}

impl Backend for Machine {
    type Fault = Fault;

    fn choose(dice: &mut Dice) -> Fault {
        let changes = dice.u64(..12);
        let cut = Fault::PowerCut(changes);
        dice.pick(&[
            cut,
            cut,
            Fault::Kill(changes),
            Fault::FailedSync,
            Fault::Shutdown,
            Fault::FullDisk,
        ])
    }

    fn part(fault: &Fault) -> Option<Part> {
        Some((if matches!(fault, Fault::FullDisk) { "disk" } else { "machine" }, 0))
    }

    async fn inflict(&mut self, fault: &Fault, dice: &mut Dice) {
        match *fault {
            Fault::FullDisk => return self.disk.set_capacity(self.disk.used_bytes()),
            Fault::Shutdown => return self.terminate_hubs().await,
            Fault::PowerCut(changes) | Fault::Kill(changes) => self.disk.fail_after(changes),
            Fault::FailedSync => self.disk.fail_next_sync(),
        }
        let store = self.store.as_ref().expect("the store is open");
        let _ = tokio::time::timeout(Duration::from_millis(500), store.stopped()).await;
        dice.pause(Duration::from_millis(50)).await;
        let is_power_cut = matches!(fault, Fault::PowerCut(_));
        for hub in Simulation::HUBS {
            self.network
                .strike(hub, if is_power_cut { way_to_die(dice) } else { LinkFault::Reset });
        }
        if is_power_cut { self.cut_power().await } else { self.kill_hubs().await }
    }

    async fn mend(&mut self, fault: &Fault) {
        match fault {
            Fault::FullDisk => self.disk.set_capacity(u64::MAX),
            _ => self.start_hubs().await,
        }
    }
}

impl Deref for Machine {
    type Target = Simulation;

    fn deref(&self) -> &Simulation {
        &self.0
    }
}

impl DerefMut for Machine {
    fn deref_mut(&mut self) -> &mut Simulation {
        &mut self.0
    }
}
