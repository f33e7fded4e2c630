//! Where in ZooKeeper a ledger's record belongs.
//!
//! Bookies erase every ledger that they do not find at its path, so a guess here would lose data.

use crate::{Error, ErrorKind, LedgerId, error::Result};

const FACTORY_PACKAGE: &str = "org.apache.bookkeeper.meta.";

/// The first id that does not come from the 31-bit counter.
pub(super) const SHORT_ID_END: u64 = i32::MAX as u64;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Layout {
    Hierarchical,
    LongHierarchical,
}

impl Layout {
    /// Reads the cluster's `LAYOUT` node.
    pub(crate) fn parse(content: &[u8]) -> Result<Self> {
        let text = String::from_utf8_lossy(content);
        let factory = text.trim_end().strip_prefix("2\n");
        match factory.and_then(|factory| factory.strip_prefix(FACTORY_PACKAGE)) {
            Some("HierarchicalLedgerManagerFactory:1") => Ok(Self::Hierarchical),
            Some("LongHierarchicalLedgerManagerFactory:1") => Ok(Self::LongHierarchical),
            _ => {
                let why = format!(
                    "the cluster's layout is {text:.200?}, and only the hierarchical and \
                     long-hierarchical ones are supported"
                );
                Err(Error::new(ErrorKind::UnknownLayout, why))
            }
        }
    }

    pub(super) fn path(self, root: &str, LedgerId(id): LedgerId) -> String {
        let group = |index: u32| id / 10_000u64.pow(index) % 10_000;
        let tail = format!("{:04}/L{:04}", group(1), group(0));
        if self == Self::Hierarchical && id < SHORT_ID_END {
            format!("{root}/{:02}/{tail}", group(2))
        } else {
            format!("{root}/{:03}/{:04}/{:04}/{tail}", group(4), group(3), group(2))
        }
    }

    /// The inverse of [`path`](Self::path).
    pub(super) fn ledger_at(self, root: &str, path: &str) -> Option<LedgerId> {
        let id = LedgerId(path.strip_prefix(root)?.replace(['/', 'L'], "").parse().ok()?);
        (self.path(root, id) == path).then_some(id)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn paths_split_the_id_as_bookkeeper_does() {
        let path = |layout: Layout, id| layout.path("/l", LedgerId(id));
        assert_eq!(path(Layout::Hierarchical, 1_234_567), "/l/00/0123/L4567");
        assert_eq!(path(Layout::Hierarchical, 2_147_483_646), "/l/21/4748/L3646");
        assert_eq!(path(Layout::Hierarchical, 2_147_483_647), "/l/000/0000/0021/4748/L3647");
        assert_eq!(path(Layout::LongHierarchical, 1_234_567), "/l/000/0000/0000/0123/L4567");
    }

    #[test]
    fn an_unknown_layout_is_named() {
        let parse = |name| Layout::parse(format!("2\n{FACTORY_PACKAGE}{name}:1").as_bytes());
        assert_eq!(parse("HierarchicalLedgerManagerFactory").unwrap(), Layout::Hierarchical);
        let error = parse("FlatLedgerManagerFactory").unwrap_err();
        assert_eq!(error.kind(), ErrorKind::UnknownLayout);
        assert!(error.to_string().contains("FlatLedgerManagerFactory"), "{error}");
    }
}
