//! Subjects, and the filters that match them. The syntax is MQTT's.

use std::{fmt, str::FromStr, sync::Arc};

use crate::{
    Error, ErrorKind,
    limits::{MAX_FILTERS, MAX_FILTERS_BYTES, MAX_FILTERS_LEVELS, MAX_NAME_BYTES},
    names::check_text,
};

/// Checks a message's subject: 1 to 512 bytes of UTF-8, with no control character, `+` or `#`.
#[doc(hidden)]
pub fn check_subject(subject: &[u8]) -> Result<(), Error> {
    // The owner checks every message, and nearly every subject is plain ASCII.
    let is_plain = |byte: &u8| matches!(byte, b' '..=b'~') && !matches!(byte, b'+' | b'#');
    if (1..=MAX_NAME_BYTES).contains(&subject.len()) && subject.iter().all(is_plain) {
        return Ok(());
    }
    check_levels("subject", subject, |level, _| {
        level.contains(['+', '#']).then_some("`+` and `#` are for filters only")
    })
}

/// `fault` is told each level, and whether it is the last.
fn check_levels(
    what: &str,
    bytes: &[u8],
    fault: impl Fn(&str, bool) -> Option<&'static str>,
) -> Result<(), Error> {
    let invalid = |why| Err(Error::new(ErrorKind::Invalid, why));
    let text = match str::from_utf8(bytes) {
        Ok("") => return invalid(format!("the {what} is empty")),
        Ok(text) if text.len() <= MAX_NAME_BYTES => text,
        Ok(_) => return check_text(what, bytes).map(drop),
        Err(cause) => {
            return invalid(format!(
                "the {what} is not UTF-8, at byte {}",
                cause.valid_up_to() + 1
            ));
        }
    };
    let count = text.split('/').count();
    for (level, number) in text.split('/').zip(1..) {
        let control = level.contains(char::is_control).then_some("it has a control character");
        if let Some(why) = control.or_else(|| fault(level, number == count)) {
            return invalid(format!(
                "the {what} {text:?} is wrong at level {number}, {level:?}: {why}"
            ));
        }
    }
    Ok(())
}

/// Selects messages by their subjects, whose levels are divided by `/`.
///
/// `+` stands for one level, and a last `#` for any number of them, or none. A message without a subject
/// matches only `#`.
///
/// ```
/// use owlpost_protocol::Filter;
///
/// let filter = Filter::new("berlin/+/#")?;
/// assert!(filter.matches(Some("berlin/ada")) && filter.matches(Some("berlin/ada/speed")));
/// assert!(!filter.matches(Some("berlin")));
/// # Ok::<(), owlpost_protocol::Error>(())
/// ```
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Filter(Arc<str>);

impl Filter {
    /// Checks `filter`. The error, [`ErrorKind::Invalid`], names the level that is wrong.
    pub fn new(filter: impl AsRef<[u8]>) -> Result<Self, Error> {
        check_levels("filter", filter.as_ref(), |level, is_last| match level {
            "#" if !is_last => Some("`#` must be the last level"),
            "#" | "+" => None,
            _ => level.contains(['+', '#']).then_some("`+` and `#` must be a whole level"),
        })?;
        Ok(Self(String::from_utf8_lossy(filter.as_ref()).into()))
    }

    /// A filter that matches nothing, since no subject has a control character. No client can send it.
    #[doc(hidden)]
    pub fn nothing() -> Self {
        Self("\t".into())
    }

    /// The filter as text.
    pub fn as_str(&self) -> &str {
        &self.0
    }

    /// Whether it selects a message with `subject`.
    pub fn matches(&self, subject: Option<&str>) -> bool {
        self.matches_bytes(subject.map(str::as_bytes))
    }

    #[doc(hidden)]
    pub fn matches_bytes(&self, subject: Option<&[u8]>) -> bool {
        let Some(subject) = subject else { return self.matches_all() };
        let mut theirs = levels(subject);
        for ours in self.levels() {
            match (ours, theirs.next()) {
                (b"#", _) => return true,
                (_, Some(level)) if ours == b"+" || ours == level => {}
                _ => return false,
            }
        }
        theirs.next().is_none()
    }

    /// Whether it matches every message that `other` does.
    #[doc(hidden)]
    pub fn covers(&self, other: &Self) -> bool {
        let mut theirs = other.levels();
        for ours in self.levels() {
            match (ours, theirs.next()) {
                (b"#", _) => return true,
                (_, Some(level)) if level != b"#" && (ours == b"+" || ours == level) => {}
                _ => return false,
            }
        }
        theirs.next().is_none()
    }

    #[doc(hidden)]
    pub fn matches_all(&self) -> bool {
        &*self.0 == "#"
    }

    #[doc(hidden)]
    pub fn levels(&self) -> impl Iterator<Item = &[u8]> {
        levels(self.0.as_bytes())
    }

    /// Every subject that it matches is in this range, in the order of bytes.
    #[doc(hidden)]
    pub fn range(&self) -> std::ops::Range<Vec<u8>> {
        let (start, after) = match self.0.find(['+', '#']) {
            None => (&*self.0, 0),
            // `a/#` matches `a` too, and `0` follows `/`.
            Some(at @ 1..) if self.0[at..].starts_with('#') => (&self.0[..at - 1], b'0'),
            // No text has the byte 255.
            Some(at) => (&self.0[..at], u8::MAX),
        };
        start.into()..[start.as_bytes(), &[after]].concat()
    }
}

/// A subject's levels.
#[doc(hidden)]
pub fn levels(subject: &[u8]) -> impl Iterator<Item = &[u8]> + Clone {
    subject.split(|byte| *byte == b'/')
}

pub(crate) fn check_filters(filters: &[Filter]) -> Result<(), Error> {
    let sum = |size: fn(&Filter) -> usize| filters.iter().map(size).sum();
    for (what, count, limit) in [
        ("filters", filters.len(), MAX_FILTERS),
        ("bytes of filters", sum(|filter| filter.0.len()), MAX_FILTERS_BYTES),
        ("levels in the filters", sum(|filter| filter.levels().count()), MAX_FILTERS_LEVELS),
    ] {
        if count > limit {
            return Err(Error::new(
                ErrorKind::TooLarge,
                format!("there are {count} {what}; the limit is {limit}"),
            ));
        }
    }
    Ok(())
}

impl FromStr for Filter {
    type Err = Error;

    fn from_str(filter: &str) -> Result<Self, Error> {
        Self::new(filter)
    }
}

impl AsRef<str> for Filter {
    fn as_ref(&self) -> &str {
        &self.0
    }
}

impl fmt::Display for Filter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.0)
    }
}

impl fmt::Debug for Filter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(&*self.0, f)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Every text of up to three of these levels.
    fn all(levels: &[&str]) -> Vec<String> {
        let longer = |texts: &Vec<String>| {
            Some(
                texts
                    .iter()
                    .flat_map(|text| levels.iter().map(move |level| format!("{text}/{level}")))
                    .collect(),
            )
        };
        std::iter::successors(Some(levels.iter().map(ToString::to_string).collect()), longer)
            .take(3)
            .flatten()
            .collect()
    }

    #[test]
    fn wildcards_match_whole_levels() {
        let matches = |filter, subject| Filter::new(filter).unwrap().matches(subject);
        for (filter, subject) in
            [("a/+", "a/b"), ("a/+", "a/"), ("a/#", "a"), ("+/+", "/"), ("#", "é/b")]
        {
            assert!(matches(filter, Some(subject)), "{filter} {subject}");
        }
        for (filter, subject) in
            [("a/+", "a"), ("a/+", "a/b/c"), ("a/#", "ab"), ("a", "a/"), ("a", "A")]
        {
            assert!(!matches(filter, Some(subject)), "{filter} {subject}");
        }
        assert_eq!(["#", "+", "+/#"].map(|filter| matches(filter, None)), [true, false, false]);
    }

    #[test]
    fn covering_and_ranges_agree_with_matching() {
        let filters: Vec<_> =
            all(&["a", "", "+", "#"]).iter().filter_map(|text| Filter::new(text).ok()).collect();
        let subjects = all(&["a", "a.", "b", ""]);
        for filter in &filters {
            let matched = || subjects.iter().filter(|subject| filter.matches(Some(subject)));
            assert!(
                matched().all(|subject| filter.range().contains(&subject.clone().into_bytes())),
                "{filter}"
            );
            for wider in filters.iter().filter(|wider| wider.covers(filter)) {
                assert!(matched().all(|subject| wider.matches(Some(subject))), "{wider} {filter}");
                assert!(wider.matches(None) || !filter.matches(None), "{wider} {filter}");
            }
            assert!(filter.covers(filter));
        }
    }

    #[test]
    fn a_fault_is_refused_with_its_place() {
        for (filter, cause) in [
            ("a/#/b", "level 2, \"#\": `#` must be the last"),
            ("a/b/c+", "level 3"),
            ("a\n", "level 1"),
            ("", "empty"),
        ] {
            assert!(Filter::new(filter).unwrap_err().message().contains(cause), "{filter}");
        }
        for (subject, cause) in
            [(&b"a/+"[..], "level 2"), (b"ab\xff", "byte 3"), (&[b'x'; 513], "limit is 512")]
        {
            assert!(check_subject(subject).unwrap_err().message().contains(cause), "{subject:?}");
        }
        assert!(check_subject("zürich/東京 1".as_bytes()).is_ok());
    }
}
