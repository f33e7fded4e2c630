//! Prints rows as an aligned table, or as a JSON object each.

use std::{
    io::{self, BufWriter, Write},
    time::{Duration, SystemTime},
};

use anyhow::{Context, Result};
use serde_json::{Map, Value};

/// A value as people read it, and as programs do.
pub(crate) struct Cell {
    text: String,
    json: Value,
}

pub(crate) trait Row {
    /// The keys in JSON. In capitals, and without their units, they head the table.
    const COLUMNS: &[&str];

    fn cells(&self) -> Vec<Cell>;
}

impl Cell {
    pub(crate) fn new(text: impl ToString, json: impl Into<Value>) -> Self {
        Self { text: text.to_string(), json: json.into() }
    }

    pub(crate) fn plain(value: impl ToString + Into<Value>) -> Self {
        Self::new(value.to_string(), value)
    }

    /// Quoted if its spaces would otherwise be lost among the table's.
    pub(crate) fn name(name: &str) -> Self {
        let is_plain = !name.contains(|c: char| c.is_whitespace() || c == '"');
        if is_plain { Self::plain(name) } else { Self::new(format!("{name:?}"), name) }
    }

    pub(crate) fn maybe<T>(value: Option<T>, cell: impl FnOnce(T) -> Self) -> Self {
        value.map_or(Self::new("-", Value::Null), cell)
    }

    pub(crate) fn bytes(bytes: u64) -> Self {
        let power = (bytes.max(1).ilog2() / 10).min(4);
        match power.checked_sub(1).map(|index| ["KiB", "MiB", "GiB", "TiB"][index as usize]) {
            _ if bytes == u64::MAX => Self::new("unlimited", Value::Null),
            Some(unit) => {
                Self::new(format!("{:.1} {unit}", bytes as f64 / 1024f64.powi(power as i32)), bytes)
            }
            None => Self::new(format!("{bytes} B"), bytes),
        }
    }

    pub(crate) fn duration(duration: Duration) -> Self {
        let rounded =
            if duration.as_secs() > 0 { Duration::from_secs(duration.as_secs()) } else { duration };
        match duration {
            Duration::MAX => Self::new("unlimited", Value::Null),
            _ => Self::new(humantime::format_duration(rounded), duration.as_secs_f64()),
        }
    }

    pub(crate) fn time(time: SystemTime) -> Self {
        Self::new(
            humantime::format_rfc3339_seconds(time),
            humantime::format_rfc3339_micros(time).to_string(),
        )
    }
}

pub(crate) fn print<R: Row>(rows: &[R], is_json: bool) -> Result<()> {
    let mut output = BufWriter::new(io::stdout().lock());
    let written =
        if is_json { write_json(&mut output, rows) } else { write_table(&mut output, rows) };
    match written.and_then(|()| output.flush()) {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
        written => written.context("cannot write to standard output"),
    }
}

fn write_json<R: Row>(output: &mut impl Write, rows: &[R]) -> io::Result<()> {
    rows.iter().try_for_each(|row| {
        let fields =
            R::COLUMNS.iter().zip(row.cells()).map(|(key, cell)| (key.to_string(), cell.json));
        writeln!(output, "{}", Value::Object(fields.collect::<Map<_, _>>()))
    })
}

fn write_table<R: Row>(output: &mut impl Write, rows: &[R]) -> io::Result<()> {
    let head =
        |key: &&str| key.trim_end_matches("_seconds").trim_end_matches("_bytes").to_uppercase();
    let texts = |row: &R| {
        row.cells().into_iter().map(|cell| cell.text.replace(char::is_control, " ")).collect()
    };
    let lines: Vec<Vec<String>> =
        [R::COLUMNS.iter().map(head).collect()].into_iter().chain(rows.iter().map(texts)).collect();
    let width =
        |column: usize| lines.iter().map(|line| line[column].chars().count()).max().unwrap_or(0);
    let widths: Vec<_> = (0..R::COLUMNS.len()).map(width).collect();
    lines.iter().try_for_each(|line| {
        let padded: Vec<_> =
            line.iter().zip(&widths).map(|(text, width)| format!("{text:width$}")).collect();
        writeln!(output, "{}", padded.join("  ").trim_end())
    })
}
