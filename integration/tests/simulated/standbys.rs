//! Who is promoted, when, and from where.

use owlpost::{Break, Client, EndReason, Mode, Subscription, admin::Page};
use owlpost_integration::{SimulatedCluster, Simulation, eventually, soon};
use tokio::time::{Instant, timeout};

use crate::support::*;

async fn stand_by(client: &Client) -> Subscription {
    client.subscribe("t", "s").mode(Mode::Standby).await.unwrap()
}

async fn gets_nothing(subscription: &mut Subscription) -> bool {
    timeout(10 * SECOND, subscription.recv()).await.is_err()
}

async fn standbys(client: &Client) -> u64 {
    client.admin().subscriptions("t", Page::default()).await.unwrap()[0].standbys
}

#[tokio::test(start_paused = true)]
async fn of_three_standbys_one_is_promoted_in_order_of_arrival_from_the_acknowledged_position() {
    let world = Simulation::start(1, |_| {}).await;
    let client = world.client();
    publish(&client, "t", 9, 1).await;
    let mut holder = stand_by(&client).await;
    let mut line = vec![stand_by(&client).await, stand_by(&client).await, stand_by(&client).await];
    assert!(!holder.is_standby() && line.iter().all(Subscription::is_standby));
    let mut fence = holder.recv().await.unwrap().fence();
    for acked in [2, 4, 6] {
        assert_eq!(standbys(&client).await, line.len() as u64);
        holder.recv().await.unwrap().ack();
        let _unacknowledged = holder.recv().await.unwrap();
        let closed = Instant::now();
        holder.close().await.unwrap();
        holder = line.remove(0);
        let first = holder.recv().await.unwrap();
        assert!(closed.elapsed() < SECOND / 100 && !holder.is_standby());
        assert_eq!(first.id(), acked + 1);
        assert!(std::mem::replace(&mut fence, first.fence()) < first.fence());
        for waiting in &mut line {
            assert!(gets_nothing(waiting).await);
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_standby_that_is_killed_goes_back_in_line_and_takes_up_after_its_killer() {
    let world = Simulation::start(1, |_| {}).await;
    let client = world.client();
    publish(&client, "t", 1, 1).await;
    let mut standby = stand_by(&client).await;
    let stale = standby.recv().await.unwrap();
    let mut killer = client.subscribe("t", "s").mode(Mode::CreateOrAttachOrKill).await.unwrap();
    assert!(gets_nothing(&mut standby).await && standby.is_standby());
    stale.ack();
    killer.recv().await.unwrap();
    killer.close().await.unwrap();
    assert_eq!(
        soon(standby.recv()).await.unwrap().id(),
        1,
        "an ack from before the takeover does not count"
    );
}

#[tokio::test(start_paused = true)]
async fn a_holder_keeps_its_subscription_through_a_handover_and_a_visit_and_loses_it_with_its_connection()
 {
    let mut cluster = SimulatedCluster::start(1, |_| {}).await;
    let [first, second] = patient_clients(&cluster);
    let (mut holder, mut standby) =
        (first.subscribe("t", "s").await.unwrap(), stand_by(&second).await);
    let owner = cluster.owner("t").await.unwrap();
    cluster.terminate(owner).await;
    assert_eq!(tokio::join!(gets_nothing(&mut standby), gets_nothing(&mut holder)), (true, true));
    second.subscribe("t", "s").mode(Mode::Admin).await.unwrap().close().await.unwrap();
    publish(&second, "t", 1, 1).await;
    let (is_waiting, got) = tokio::join!(gets_nothing(&mut standby), holder.recv());
    assert!(is_waiting && got.is_ok());

    first.redial();
    assert_eq!(soon(standby.recv()).await.unwrap().id(), 1);
    assert!(matches!(soon(holder.recv()).await, Err(Break::Killed)));
}

#[tokio::test(start_paused = true)]
async fn a_standby_takes_over_from_a_holder_that_is_interrupted_and_stays_away() {
    let world = Simulation::start(1, |_| {}).await;
    let client = world.client();
    publish(&client, "t", 3, 1).await;
    let mut holder = client.subscribe("t", "s").mode(Mode::CreateOrAttachOrKill).await.unwrap();
    let (mut standby, leaver, mut last) =
        (stand_by(&client).await, stand_by(&client).await, stand_by(&client).await);
    leaver.close().await.unwrap();
    eventually(async || (standbys(&client).await == 2).then_some(())).await;
    client.admin().seek("t", "s", owlpost::admin::Seek::Id(3)).await.unwrap();
    assert_eq!(soon(standby.recv()).await.unwrap().id(), 3);
    assert!(
        matches!(holder.recv().await, Err(Break::Interrupted(resume)) if resume.reason() == EndReason::Repositioned)
    );
    client.unsubscribe("t", "s").await.unwrap();
    assert!(matches!(soon(last.recv()).await, Err(Break::Deleted)));
}
