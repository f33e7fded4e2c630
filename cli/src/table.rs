//! Prints rows as an aligned table, or as a JSON object each.

use std::io::{self, BufWriter, Write};

use anyhow::{Context, Result};
use serde_json::Value;

pub(crate) trait Row {
    const COLUMNS: &[&str];

    fn cells(&self) -> Vec<String>;

    fn json(&self) -> Value;
}

pub(crate) fn print<R: Row>(rows: &[R], is_json: bool) -> Result<()> {
    let mut output = BufWriter::new(io::stdout().lock());
    let written = if is_json {
        rows.iter().try_for_each(|row| writeln!(output, "{}", row.json()))
    } else {
        write_table(&mut output, rows)
    };
    match written.and_then(|()| output.flush()) {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
        written => written.context("cannot write to standard output"),
    }
}

fn write_table<R: Row>(output: &mut impl Write, rows: &[R]) -> io::Result<()> {
    let head = R::COLUMNS.iter().map(|column| column.to_uppercase()).collect();
    let texts =
        |row: &R| row.cells().iter().map(|cell| cell.replace(char::is_control, " ")).collect();
    let lines: Vec<Vec<String>> = [head].into_iter().chain(rows.iter().map(texts)).collect();
    let width =
        |column: usize| lines.iter().map(|line| line[column].chars().count()).max().unwrap_or(0);
    let widths: Vec<_> = (0..R::COLUMNS.len()).map(width).collect();
    lines.iter().try_for_each(|line| {
        let padded: Vec<_> =
            line.iter().zip(&widths).map(|(text, width)| format!("{text:width$}")).collect();
        writeln!(output, "{}", padded.join("  ").trim_end())
    })
}
