//! Figures that are looked up for each scrape, and not kept up to date.

use std::collections::BTreeMap;

use prometheus::{Gauge, GaugeVec, Histogram, HistogramOpts, Opts, Registry};

use super::LATENCY_BUCKETS;

/// A hub's gauges at one scrape. The hubs of one process add to the same ones.
#[derive(Debug, Default)]
pub struct Samples {
    pub(super) registry: Registry,
    gauges: BTreeMap<&'static str, GaugeVec>,
}

fn options(name: &str, help: &str) -> Opts {
    Opts::new(name, help).namespace("owlpost").const_label("server", "hub")
}

impl Samples {
    /// Adds `value` to a gauge. Every call with one name must have the same label names.
    pub fn add(&mut self, name: &'static str, help: &str, labels: &[(&str, &str)], value: f64) {
        self.gauge(name, help, labels).add(value);
    }

    /// Raises a gauge to `value`. That also suits what the hubs of one process have in common.
    pub fn raise(&mut self, name: &'static str, help: &str, labels: &[(&str, &str)], value: f64) {
        let gauge = self.gauge(name, help, labels);
        gauge.set(gauge.get().max(value));
    }

    /// Shows `timer`, unless another hub of this process has.
    pub fn show(&mut self, timer: &Timer) {
        let _ = self.registry.register(Box::new(timer.0.clone()));
    }

    fn gauge(&mut self, name: &'static str, help: &str, labels: &[(&str, &str)]) -> Gauge {
        let (names, values): (Vec<_>, Vec<_>) = labels.iter().copied().unzip();
        let make = || super::register(&self.registry, GaugeVec::new(options(name, help), &names));
        self.gauges.entry(name).or_insert_with(make).with_label_values(&values)
    }
}

/// A histogram of how long something takes in a hub's store.
#[derive(Clone, Debug)]
pub struct Timer(Histogram);

impl Timer {
    /// One that has timed nothing so far.
    pub fn new(name: &str, help: &str) -> Self {
        let options = HistogramOpts::from(options(name, help)).buckets(LATENCY_BUCKETS.into());
        Self(Histogram::with_opts(options).expect("the name is valid"))
    }

    /// Counts the time until the result is dropped.
    pub fn start(&self) -> impl Send + use<> {
        self.0.start_timer()
    }
}
