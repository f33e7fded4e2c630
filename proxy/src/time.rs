//! Reads the times that people and programs write, for the routes and for the command.

use std::time::SystemTime;

use jiff::{ZonedDateTime, tz::TimeZone};
use owlpost::{Start, admin::Seek};

/// Each of these names is in use for zones that are hours apart.
const AMBIGUOUS_ZONES: [&str; 7] = ["ADT", "AST", "BST", "CST", "GST", "IST", "SST"];

/// Reads `earliest`, `latest`, a message id or a time. That is what `date -d` reads, or a span such as `2h ago`, and is
/// in UTC unless it has a zone.
pub fn parse_seek(text: &str, now: SystemTime) -> Result<Seek, String> {
    match (&*text.trim().to_lowercase(), text.trim().parse()) {
        ("earliest", _) => Ok(Seek::Earliest),
        ("latest", _) => Ok(Seek::Latest),
        (_, Ok(id)) => Ok(Seek::Id(id)),
        _ => parse_time(text, now).map(Seek::Time),
    }
}

/// Reads `earliest`, `latest`, `current`, a message id or a time, as [`parse_seek`] does.
pub fn parse_start(text: &str, now: SystemTime) -> Result<Start, String> {
    text.parse().or_else(|error: owlpost::Error| match text.trim().parse::<f64>() {
        Ok(_) => Err(error.message().into()),
        Err(_) => parse_time(text, now)
            .map(Start::Time)
            .map_err(|why| why.replace("`latest`,", "`latest`, `current`,")),
    })
}

fn parse_time(text: &str, now: SystemTime) -> Result<SystemTime, String> {
    let text = text.trim();
    let span = text.to_lowercase();
    if let Ok(length) = humantime::parse_duration(span.strip_suffix("ago").unwrap_or(&span)) {
        let time = now.checked_sub(length).filter(|_| span.ends_with("ago"));
        return time.ok_or_else(|| format!("{text:?} is a length of time; add `ago`"));
    }
    let mut words = text.split(|c: char| !c.is_ascii_alphabetic()).map(str::to_uppercase);
    if let Some(zone) = words.find(|word| AMBIGUOUS_ZONES.contains(&&**word)) {
        return Err(format!("{zone} names several time zones; give an offset such as +05:30"));
    }
    if text
        .split_whitespace()
        .any(|word| word.contains('/') && word.starts_with(|c: char| c.is_ascii_digit()))
    {
        return Err("a date with slashes can be read in two ways; write it as 2026-12-25".into());
    }
    // The library would take an empty text, or a stray letter, for the start of today.
    let read = || {
        let now = ZonedDateTime::new(now.try_into().ok()?, TimeZone::UTC);
        let time =
            parse_datetime::parse_datetime_at_date(now, text).ok().filter(|_| text.len() > 2)?;
        SystemTime::try_from(time.into_zoned()?).ok()
    };
    read().ok_or_else(|| {
        "expected a message id, `earliest`, `latest`, or a time such as 2026-12-25T08:00:00+01:00 or \
         '2h ago'; give a zone that is not known by name as an offset"
            .into()
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(text: &str) -> Result<String, String> {
        let now = humantime::parse_rfc3339("2026-12-29T12:00:00Z").unwrap();
        parse_time(text, now).map(|time| humantime::format_rfc3339_millis(time).to_string())
    }

    #[test]
    fn a_time_reads_the_same_however_it_is_printed() {
        for text in [
            "2026-12-29T03:36:04Z",
            "2026-12-29t03:36:04z",
            "2026-12-29 03:36:04",
            "2026-12-29T09:06:04+05:30",
            "2026-12-29T09:06:04+0530",
            "2026-12-28 19:36:04-08:00",
            "Tue Dec 29 04:36:04 CET 2026",
            "Mon Dec 28 10:36:04 PM EST 2026",
            "Tue Dec 29 06:36:04 +03 2026",
            "Tue Dec 29 03:36:04 2026",
            "Tue, 29 Dec 2026 04:36:04 +0100",
            "Tue, 29 Dec 2026 03:36:04 GMT",
            "Tue Dec 29 2026 09:06:04 GMT+0530 (India Standard Time)",
            "@1798515364",
            "8h 23m 56s ago",
            " 30236 Seconds Ago\r\n",
            "today 03:36:04",
        ] {
            assert_eq!(read(text).as_deref(), Ok("2026-12-29T03:36:04.000Z"), "{text}");
        }
        for text in ["2026-12-29T09:06:04.965+05:30", "2026-12-29T04:36:04,965000000+01:00"] {
            assert_eq!(read(text).as_deref(), Ok("2026-12-29T03:36:04.965Z"), "{text}");
        }
    }

    #[test]
    fn what_could_mean_two_times_is_refused_with_the_cause() {
        for (text, cause) in [
            ("Tue Dec 29 09:06:04 IST 2026", "several time zones"),
            ("12/11/2026 10:00", "two ways"),
            ("2h", "add `ago`"),
            ("", "expected"),
            ("a", "expected"),
            ("2026-02-30T00:00:00Z", "expected"),
            ("2026-12-29T09:06:04 05:30", "expected"),
        ] {
            assert!(read(text).unwrap_err().contains(cause), "{text}: {:?}", read(text));
        }
    }
}
