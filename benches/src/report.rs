//! Gathers each round's figures, and writes the table, the JSON and the plots.

use std::{collections::BTreeMap, path::Path};

use anyhow::Result;
use hdrhistogram::Histogram;
use serde::Serialize;
use serde_json::json;

use crate::plot;

#[derive(Default)]
pub(crate) struct Samples {
    figures: BTreeMap<String, Vec<f64>>,
    /// For each plot, each curve's latencies over all rounds.
    plots: BTreeMap<&'static str, BTreeMap<String, Histogram<u64>>>,
}

#[derive(Serialize)]
pub(crate) struct Row {
    pub(crate) name: String,
    pub(crate) ours: f64,
    pub(crate) reference: f64,
    /// Ours over the reference.
    pub(crate) ratio: f64,
    /// The ratio to reach, from below or from above as `lower_is_better` says.
    pub(crate) target: Option<f64>,
    pub(crate) met: Option<bool>,
    pub(crate) lower_is_better: bool,
}

impl Samples {
    pub(crate) fn add(&mut self, name: &str, value: f64) {
        eprintln!("  {name}: {}", rounded(value));
        self.figures.entry(name.into()).or_default().push(value);
    }

    /// Adds the figures `NAME p50` and `NAME p99`, and a curve to `plot`.
    pub(crate) fn add_latency(&mut self, plot: &'static str, name: &str, micros: &Histogram<u64>) {
        self.add(&format!("{name} p50"), micros.value_at_quantile(0.5) as f64);
        self.add(&format!("{name} p99"), micros.value_at_quantile(0.99) as f64);
        let curves = self.plots.entry(plot).or_default();
        *curves.entry(name.into()).or_insert_with(owlpost_cli::load::histogram) += micros;
    }

    /// `None` if its suite has not run.
    pub(crate) fn median(&self, name: &str) -> Option<f64> {
        let mut values = self.figures.get(name)?.clone();
        values.sort_by(f64::total_cmp);
        Some(values[(values.len() - 1) / 2].midpoint(values[values.len() / 2]))
    }

    pub(crate) fn publish(&self, rows: &[Row], directory: &Path) -> Result<()> {
        println!(
            "| Measure | Owlpost | Reference | Ratio | Target | Met |\n|---|--:|--:|--:|--:|---|"
        );
        for Row { name, ours, reference, ratio, target, met, lower_is_better } in rows {
            let sign = if *lower_is_better { '≤' } else { '≥' };
            let target = target.map_or(String::new(), |target| format!("{sign} {target}"));
            let met = met.map_or("", |is_met| if is_met { "yes" } else { "**no**" });
            println!(
                "| {name} | {} | {} | {ratio:.2} | {target} | {met} |",
                rounded(*ours),
                rounded(*reference)
            );
        }
        let report = json!({ "rows": rows, "rounds": self.figures });
        std::fs::write(
            directory.join("report.json"),
            serde_json::to_string_pretty(&report)? + "\n",
        )?;
        for (name, curves) in &self.plots {
            plot::percentiles(&directory.join(format!("{name}.svg")), curves)?;
        }
        eprintln!("The report and the plots are in {}.", directory.display());
        Ok(())
    }
}

/// To three digits, which is more than two runs agree on.
fn rounded(value: f64) -> String {
    if value.abs() < 100.0 {
        return format!("{value:.*}", if value.abs() < 10.0 { 2 } else { 1 });
    }
    let unit = 10f64.powi(value.abs().log10() as i32 - 2);
    let digits = format!("{:.0}", (value / unit).round() * unit);
    let groups: Vec<_> = digits.as_bytes().rchunks(3).rev().map(String::from_utf8_lossy).collect();
    groups.join(",")
}
