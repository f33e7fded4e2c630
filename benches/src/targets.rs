//! The rows of the report: which figures are compared, and what ratio Owlpost aims for.

use Aim::{AtLeast, AtMost, Higher, Lower};

use crate::samples::Figures;

#[derive(Clone, Copy)]
pub(crate) enum Aim {
    AtLeast(f64),
    AtMost(f64),
    /// Only reported.
    Higher,
    Lower,
}

#[derive(Clone, Copy)]
pub(crate) struct Comparison {
    /// No two rows have the same.
    pub(crate) name: &'static str,
    pub(crate) ours: f64,
    pub(crate) reference: f64,
    pub(crate) aim: Aim,
}

/// The rows whose suites have run.
#[rustfmt::skip]
pub(crate) fn compare(figures: &Figures) -> Vec<Comparison> {
    let of = |name: &str| figures.get(name).copied();
    let all = |prefix: &'static str| figures.iter().filter(move |(name, _)| name.starts_with(prefix)).map(|(_, value)| *value);
    let (highest, lowest) = (|prefix| all(prefix).reduce(f64::max), |prefix| all(prefix).reduce(f64::min));
    let added = |name| Some(of(name)? - of("Owlpost, direct p50")?);
    let floor = || Some(of("Floor: fdatasync p50")? + 2.0 * of("Floor: round trip p50")?);
    let (publish, p50, p99) = (of("publish"), of("Owlpost, through the proxy p50"), of("Owlpost, through the proxy p99"));
    let tenfold = |name: &str| (of(&format!("{name} x10")), of(&format!("{name} x1")));
    let hundredfold = |name: &str| (of(&format!("{name} x100")), of(&format!("{name} x1")));
    [
        ("Publish 128 B, messages/s: JetStream's fastest way", (publish, highest("JetStream publishes")), AtLeast(10.0)),
        ("Publish 128 B, messages/s: JetStream's fastest way that syncs", (publish, highest("JetStream publishes, synced")), Higher),
        ("Publish 128 B, messages/s: JetStream at its default, singly", (publish, of("JetStream publishes, default, singly")), AtLeast(10.0)),
        ("Publish 128 B, messages/s: Redis, synced", (publish, of("publish, Redis")), AtLeast(4.0)),
        ("Publish 128 B over 1,000 topics, messages/s: one topic", (of("publish to 1,000 topics"), publish), AtLeast(0.5)),
        ("`pub --idempotency-key` of a file, lines/s: plain `pub`", (of("pub, keyed"), of("pub, plain")), AtLeast(0.25)),
        ("Publish 16 KiB, MB/s: the disk at its best", (of("large"), highest("disk")), AtLeast(0.9)),
        ("Publish 16 KiB, MB/s: JetStream, synced", (of("large"), of("large, synced JetStream")), Higher),
        ("Catch up, messages/s: JetStream", (of("catch up"), of("catch up, JetStream")), AtLeast(5.0)),

        ("Publish to delivery p50, µs: one sync and two round trips", (p50, floor()), AtMost(1.15)),
        ("Publish to delivery p50, µs: JetStream, synced", (p50, of("JetStream, synced p50")), AtMost(0.75)),
        ("Publish to delivery p99, µs: JetStream, synced", (p99, of("JetStream, synced p99")), AtMost(0.5)),
        ("Publish to delivery p50, µs: JetStream at its default", (p50, of("JetStream, default p50")), Lower),
        ("Latency that the proxy adds, µs: an HAProxy hop", (added("Owlpost, through the proxy p50"), added("Owlpost, through HAProxy p50")), AtMost(1.0)),
        ("p99 at 50,000 a second, µs: JetStream at its default", (of("Owlpost at 50,000 p99"), of("JetStream at 50,000 p99")), AtMost(1.0)),
        ("A quiet topic's p99 beside a bulk load, µs: JetStream at its default", (of("Owlpost beside bulk p99"), of("JetStream beside bulk p99")), AtMost(0.5)),

        ("Takeover p99, µs: the median round trip", (of("Takeover p99"), of("Round trip p50")), AtMost(10.0)),
        ("5,000 takeovers at once, ms: 5,000 fresh attaches", (of("mass takeover"), of("mass attach")), AtMost(2.0)),
        ("1,000 subscribers, deliveries/s: JetStream", (of("fan-out"), of("fan-out, JetStream")), AtLeast(10.0)),
        ("1,000 WebSockets, deliveries/s: Centrifugo's faster transport", (of("sockets"), highest("sockets, Centrifugo")), AtLeast(1.5)),
        ("KiB for each of 10,000 idle WebSockets: Centrifugo's smaller transport", (of("idle"), lowest("idle, Centrifugo")), AtMost(0.15)),

        ("100,000 topics, µs a delivery: 10,000", tenfold("topics, delivery"), AtMost(1.15)),
        ("100,000 topics, KiB each: 10,000", tenfold("topics, memory"), AtMost(1.5)),
        ("100,000 topics, KiB each: a goal of 4", (of("topics, memory x10"), Some(4.0)), AtMost(1.0)),
        ("100,000 topics, µs of start-up each: 10,000", tenfold("topics, start-up"), AtMost(1.5)),
        ("10,000 subscribers, µs a delivery: 1,000", tenfold("subscribers"), AtMost(1.5)),
        ("A backlog of 1,280 MiB, µs a delivery: 128 MiB", tenfold("backlog"), AtMost(1.5)),

        ("1,000,000 subscriptions, µs locked for an attach: 10,000", hundredfold("attach, lock"), AtMost(1.5)),
        ("The same, µs locked for an ack", hundredfold("ack, lock"), AtMost(1.5)),
        ("The same, µs locked for a part of a checkpoint", hundredfold("checkpoint, lock"), AtMost(1.5)),
        ("The same, µs locked in all for each attach, ack and detach", hundredfold("visit, lock"), AtMost(1.5)),
        ("The same, µs of the longest hold", hundredfold("longest lock"), Lower),
        ("1,000,000 subscriptions, bytes logged for an attach: 10,000", hundredfold("attach, bytes"), AtMost(1.5)),
        ("The same, bytes for an ack", hundredfold("ack, bytes"), AtMost(1.5)),
        ("The same, bytes for a part of a checkpoint", hundredfold("checkpoint, bytes"), AtMost(1.5)),
        ("The same, bytes in all for each attach, ack and detach", hundredfold("visit, bytes"), AtMost(1.5)),

        ("Publish over 100,000 subjects, messages/s: with no subject", (of("with subjects"), of("without subjects")), AtLeast(0.7)),
        ("The same, retained", (of("retained"), of("without subjects")), AtLeast(0.4)),
        ("Publish over 100,000 subjects, messages/s: JetStream's fast ingest", (of("with subjects"), of("with subjects, JetStream")), Higher),
        ("The same, retained: its key-value store", (of("retained"), of("retained, JetStream")), Higher),
        ("100,000 filtered subscriptions, µs a delivery: 1,000", hundredfold("filtered"), AtMost(1.5)),
        ("1,000 filtered subscriptions, µs a delivery: JetStream", (of("filtered x1"), of("filtered, JetStream")), Lower),
        ("One subject's 100 messages of 10,000,000 after a restart, ms: JetStream", (of("replay"), of("replay, JetStream")), AtMost(1.0)),
        ("The same, with the start-up", (of("restart and replay"), of("restart and replay, JetStream")), Lower),
        ("1,000,000 current values to a new reader, values/s: JetStream's faster way", (of("values"), highest("values, JetStream")), AtLeast(5.0)),
        ("Bytes for each of them, just after publishing: JetStream", (of("values, memory"), of("values, memory, JetStream")), AtMost(0.5)),
        ("The same, after a restart", (of("values, memory at rest"), of("values, memory at rest, JetStream")), AtMost(0.5)),
        ("From a closed socket to the clearing of its presence, ms: the grace and 100 ms", (of("presence"), Some(5100.0)), AtMost(1.0)),
        ("8 workers, messages/s: JetStream's pull consumer", (of("queue"), of("queue, JetStream")), AtLeast(5.0)),
        ("8 workers, messages/s: Redis's consumer group", (of("queue"), of("queue, Redis")), AtLeast(5.0)),
        ("The same with 10,000 subjects: JetStream", (of("queue with subjects"), of("queue with subjects, JetStream")), AtLeast(5.0)),
        ("The same with 10,000 subjects: Redis", (of("queue with subjects"), of("queue, Redis")), AtLeast(5.0)),
        ("1,000 workers, µs a message: 8", (of("queue with 1,000 workers").map(|rate| 1e6 / rate), of("queue").map(|rate| 1e6 / rate)), AtMost(1.5)),
        ("Beside 1,000,000 messages of a stuck subject, messages/s: without", (of("queue beside a stuck subject"), of("queue with subjects")), AtLeast(0.8)),
        ("The hub's MiB for those: a goal of 64", (of("stuck, memory"), Some(64.0)), AtMost(1.0)),
        ("Publish to an idle worker p50, µs: an exclusive subscriber", (of("To an idle worker p50"), of("To an exclusive subscriber p50")), AtMost(1.2)),
        ("A holder's close to its standby's first message p99, µs: the median round trip", (of("From a close to the standby p99"), of("A round trip p50")), AtMost(10.0)),
        ("MQTT, QoS 1 from 100 publishers to 100 subscribers, messages/s: Mosquitto", (of("pairs, Owlpost"), of("pairs, Mosquitto")), AtLeast(1.0)),
        ("MQTT, the same: NATS", (of("pairs, Owlpost"), of("pairs, NATS")), AtLeast(1.0)),
        ("MQTT, QoS 1 from one publisher to 1,000 subscribers, deliveries/s: Mosquitto", (of("broadcast, Owlpost"), of("broadcast, Mosquitto")), AtLeast(2.0)),
        ("MQTT, the same to 1,000: NATS", (of("broadcast, Owlpost"), of("broadcast, NATS")), AtLeast(2.0)),
        ("MQTT, the proxy's KiB for each of 10,000 idle connections: a goal of 10", (of("sessions, memory"), Some(10.0)), AtMost(1.0)),
        ("MQTT, ms until 10,000 sessions are back after their proxy is killed: their first connects", (of("sessions, back"), of("sessions, first")), AtMost(2.0)),
        ("Backup to a file, messages/s: catching up", (of("backup"), of("read for backup")), AtLeast(0.5)),
        ("Restore from it, messages/s: catching up", (of("restore"), of("read for backup")), AtLeast(0.5)),
        ("A quiet topic's p50 beside a tenant that is held to its rate, µs: alone", (of("Beside a tenant at its quota p50"), of("Alone p50")), Lower),
        ("A quiet topic's p99 beside that tenant, µs: alone", (of("Beside a tenant at its quota p99"), of("Alone p99")), Lower),
        ("The same p99: beside a tenant with no quota", (of("Beside a tenant at its quota p99"), of("Beside a tenant with none p99")), Lower),
        ("Ledger adds of 1 KiB, a second: the Java client", (of("adds"), of("adds, Java")), AtLeast(1.0)),
        ("Ledger adds of 1 KiB, µs of CPU each: the Java client", (of("CPU"), of("CPU, Java")), AtMost(0.25)),
        ("Clustered publish 128 B, MB/s: the ledger client", (of("clustered"), of("large adds")), AtLeast(0.7)),
        ("One frozen bookie, p99 µs: all healthy", (of("One bookie frozen p99"), of("Healthy p99")), AtMost(1.25)),
        ("One frozen bookie, the hub's MiB after 512 MiB: after 256 MiB", (of("frozen, later"), of("frozen, earlier")), AtMost(1.1)),
    ]
    .into_iter()
    .filter_map(|(name, (ours, reference), aim)| Some(Comparison { name, ours: ours?, reference: reference?, aim }))
    .collect()
}
