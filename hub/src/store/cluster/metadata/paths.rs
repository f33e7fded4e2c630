//! Which ZooKeeper node holds which key.

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, percent_decode_str, utf8_percent_encode};

/// ZooKeeper refuses `/`, the names `.` and `..`, and several ranges of Unicode.
const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_');

#[derive(Clone, Debug)]
pub(super) struct Paths {
    root: String,
}

impl Paths {
    pub(super) fn new(root: &str) -> Self {
        Self { root: root.trim_end_matches('/').into() }
    }

    /// The folder with an ephemeral node for each member.
    pub(super) fn members(&self) -> String {
        format!("{}/hubs", self.root)
    }

    /// The folder of the keys that start as `key` does, up to its first `/`.
    pub(super) fn folder(&self, key: &str) -> String {
        format!("{}/{}", self.root, split(key).0)
    }

    pub(super) fn node(&self, key: &str) -> String {
        format!("{}/{}", self.folder(key), utf8_percent_encode(split(key).1, ESCAPED))
    }
}

fn split(key: &str) -> (&str, &str) {
    key.split_once('/').unwrap_or(("other", key))
}

/// The key of the node `name` in the folder of `prefix`. `None` for anything below such a node.
pub(super) fn key(prefix: &str, name: &str) -> Option<String> {
    let rest = percent_decode_str(name).decode_utf8().ok()?;
    (!name.contains('/')).then(|| format!("{prefix}{rest}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_topic_name_is_one_plain_node() {
        let paths = Paths::new("/owlpost/");
        assert_eq!(paths.node("logs/eu-west/a_b"), "/owlpost/logs/eu-west%2Fa_b");
        for topic in [".", "..", "/", "%2F", "a b", "🦉", "\u{e000}", "zookeeper"] {
            let (original, node) = (format!("logs/{topic}"), paths.node(&format!("logs/{topic}")));
            let name = node.strip_prefix("/owlpost/logs/").unwrap();
            assert!(name.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'%'));
            assert_eq!(key("logs/", name), Some(original));
        }
    }
}
