//! Draws latency against percentile.

use std::{collections::BTreeMap, path::Path};

use anyhow::Result;
use hdrhistogram::Histogram;
use plotters::prelude::*;

/// The horizontal axis counts nines: 2 is the 99th percentile.
const NINES: f64 = 3.0;
const STEPS: u32 = 90;

const COLOURS: [RGBColor; 8] = [
    RGBColor(120, 120, 120),
    RGBColor(0, 0, 0),
    RGBColor(86, 180, 233),
    RGBColor(0, 90, 178),
    RGBColor(0, 158, 115),
    RGBColor(230, 159, 0),
    RGBColor(213, 60, 0),
    RGBColor(204, 121, 167),
];

pub(crate) fn percentiles(file: &Path, curves: &BTreeMap<String, Histogram<u64>>) -> Result<()> {
    let quantile = |nines: f64| 1.0 - 0.1f64.powf(nines);
    let at =
        |micros: &Histogram<u64>, nines| micros.value_at_quantile(quantile(nines)).max(1) as f64;
    let least = curves.values().map(|micros| at(micros, 0.0)).fold(f64::MAX, f64::min);
    let most = curves.values().map(|micros| at(micros, NINES)).fold(0.0, f64::max);

    let page = SVGBackend::new(file, (860, 480)).into_drawing_area();
    page.fill(&WHITE)?;
    let mut chart = ChartBuilder::on(&page)
        .margin(20)
        .x_label_area_size(45)
        .y_label_area_size(70)
        .build_cartesian_2d(0.0..NINES, (least * 0.8..most * 2.0).log_scale())?;
    chart
        .configure_mesh()
        .x_labels(NINES as usize + 1)
        .x_label_formatter(&|nines| format!("{:.1}%", 100.0 * quantile(*nines)))
        .y_label_formatter(&|micros| format!("{micros:.0}"))
        .max_light_lines(0)
        .label_style(("sans-serif", 15))
        .x_desc("percentile")
        .y_desc("microseconds")
        .draw()?;
    for ((name, micros), colour) in curves.iter().zip(COLOURS.into_iter().cycle()) {
        let points = (0..=STEPS).map(|step| NINES * f64::from(step) / f64::from(STEPS));
        let style = colour.stroke_width(2);
        chart
            .draw_series(LineSeries::new(points.map(|nines| (nines, at(micros, nines))), style))?
            .label(name)
            .legend(move |(x, y)| PathElement::new([(x, y), (x + 20, y)], style));
    }
    let mut legend = chart.configure_series_labels();
    legend.position(SeriesLabelPosition::UpperLeft).label_font(("sans-serif", 15));
    legend.background_style(WHITE.mix(0.9)).draw()?;
    Ok(page.present()?)
}
