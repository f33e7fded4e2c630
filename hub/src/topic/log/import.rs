//! Reads an [export](super::export), and writes its topic to a new log.

use bytes::{Buf, Bytes, BytesMut};

use super::{
    entry,
    export::{CHANGE, HEAD, ITEM_HEADER_BYTES, MESSAGES},
    replay,
    rewrite::Rewriter,
};
use crate::{
    store::{Epochs, Level, MAX_ENTRY_BYTES, StoreError, record},
    stored::{ExportHead, head::Change as Stored},
    topic::state::TopicState,
};

fn ill_formed(why: &str) -> StoreError {
    StoreError::Damaged(format!("the topic's backup {why}"))
}

/// The kind and the size of the item that `bytes` start with, once all of it is there.
fn whole_item(mut bytes: &[u8]) -> Result<Option<(u8, usize)>, StoreError> {
    let (Ok(kind), Ok(length)) = (bytes.try_get_u8(), bytes.try_get_u32()) else { return Ok(None) };
    if length as usize > MAX_ENTRY_BYTES {
        return Err(ill_formed("has an entry that is too large"));
    }
    Ok((length as usize <= bytes.len()).then_some((kind, ITEM_HEADER_BYTES + length as usize)))
}

impl ExportHead {
    /// The head of the export whose first part this is.
    pub(crate) fn of(part: &[u8]) -> Result<Self, StoreError> {
        let Some((HEAD, size)) = whole_item(part)? else { return Err(ill_formed("has no head")) };
        let head: Self = record::decode("the backup", &part[ITEM_HEADER_BYTES..size])?;
        Level::from_stored(head.level).check("the backup")?;
        if head.epoch > Epochs::HIGHEST {
            Err(ill_formed("has an epoch that no store gives"))
        } else {
            Ok(head)
        }
    }
}

pub(crate) struct Importer {
    rewriter: Rewriter,
    /// `None` until the export has got to its checkpoint.
    state: Option<TopicState<()>>,
    pieces: Vec<Bytes>,
    /// The start of an item whose rest is in the next part.
    unread: BytesMut,
}

impl Importer {
    pub(crate) fn new(rewriter: Rewriter) -> Self {
        Self { rewriter, state: None, pieces: Vec::new(), unread: BytesMut::new() }
    }

    pub(crate) async fn add(&mut self, part: &[u8]) -> Result<(), StoreError> {
        self.unread.extend_from_slice(part);
        while let Some((kind, size)) = whole_item(&self.unread)? {
            let item = self.unread.split_to(size).freeze().slice(ITEM_HEADER_BYTES..);
            match kind {
                HEAD => {}
                MESSAGES | CHANGE => self.add_entry(item, kind == CHANGE).await?,
                _ => return Err(StoreError::UnknownField("the backup".into())),
            }
        }
        Ok(())
    }

    async fn add_entry(&mut self, bytes: Bytes, is_replayed: bool) -> Result<(), StoreError> {
        let (head, content) = entry::decode(bytes)?;
        if let Some(Stored::Batch(batch)) = &head.change {
            self.rewriter.add_batch(batch.clone(), content.clone()).await?;
        }
        if is_replayed {
            replay::apply(
                self.state.get_or_insert_with(|| TopicState::new(0)),
                head,
                content,
                &mut self.pieces,
            )?;
        }
        Ok(())
    }

    /// Makes the topic exist, as the import `id`.
    pub(crate) async fn finish(self, id: u64) -> Result<(), StoreError> {
        match self.state.filter(|_| self.unread.is_empty()) {
            Some(state) => self.rewriter.finish(&state, Some(id)).await,
            None => Err(ill_formed("is cut short")),
        }
    }
}
