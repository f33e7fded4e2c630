//! Values as people read them.

use std::time::{Duration, SystemTime};

pub(super) fn maybe(value: Option<impl ToString>) -> String {
    value.map_or("-".into(), |value| value.to_string())
}

pub(super) fn yes_or_no(is_so: bool) -> String {
    if is_so { "yes" } else { "no" }.into()
}

/// Quoted if its spaces would otherwise be lost among the table's.
pub(super) fn name(name: &str) -> String {
    let is_plain = !name.contains(|c: char| c.is_whitespace() || c == '"');
    if is_plain { name.into() } else { format!("{name:?}") }
}

pub(crate) fn size(bytes: u64) -> String {
    let power = (bytes.max(1).ilog2() / 10).min(4);
    match power.checked_sub(1).map(|index| ["KiB", "MiB", "GiB", "TiB"][index as usize]) {
        _ if bytes == u64::MAX => "unlimited".into(),
        Some(unit) => format!("{:.1} {unit}", bytes as f64 / 1024f64.powi(power as i32)),
        None => format!("{bytes} B"),
    }
}

pub(super) fn duration(duration: Duration) -> String {
    match duration.as_secs() {
        u64::MAX => "unlimited".into(),
        0 => humantime::format_duration(duration).to_string(),
        seconds => humantime::format_duration(Duration::from_secs(seconds)).to_string(),
    }
}

pub(super) fn time(time: SystemTime) -> String {
    humantime::format_rfc3339_seconds(time).to_string()
}
