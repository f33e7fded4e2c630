//! Rebuilds a topic's state from its latest checkpoint on.

use bytes::Bytes;

use super::{
    checkpoints::{Checkpoints, READ_WEIGHT},
    entry,
    history::READ_BYTES,
    writer::{MIN_ENTRY_WEIGHT, Writer},
};
use crate::{
    store::StoreError,
    stored::{Head, head::Change as Stored},
    topic::state::{Change, TopicState},
};

/// Applies to `state` what `writer`'s log holds, which must not be empty.
pub(super) async fn replay<L: Default>(
    state: &mut TopicState<L>,
    writer: &mut Writer,
) -> Result<Checkpoints, StoreError> {
    for last in writer.log.read(writer.end - 1, 0).await? {
        writer.checkpoint_position = entry::decode(last)?.0.checkpoint_position;
    }
    let (mut position, mut pieces) = (writer.checkpoint_position, Vec::new());
    let (mut checkpoints, mut is_restored) = (Checkpoints::default(), false);
    while position < writer.end {
        checkpoints.weight += if is_restored || checkpoints.bytes == 0 { READ_WEIGHT } else { 0 };
        for bytes in writer.log.read(position, READ_BYTES).await? {
            position += 1;
            let size = bytes.len() as u64;
            let (head, content) = entry::decode(bytes)?;
            match head.change {
                Some(Stored::Snapshot(_) | Stored::CheckpointPart(_) | Stored::Piece(_))
                    if !is_restored =>
                {
                    checkpoints.bytes += size;
                }
                _ => checkpoints.weight += size.max(MIN_ENTRY_WEIGHT),
            }
            let completes = !is_restored && head.checkpoint_position == writer.checkpoint_position;
            apply(state, head, content, &mut pieces)?;
            if completes {
                (is_restored, checkpoints.items) = (true, state.items());
            }
        }
    }
    if checkpoints.bytes == 0 {
        return Err(entry::damaged("it names a checkpoint that is not there"));
    }
    Ok(checkpoints)
}

/// `pieces` has those of a level 1 snapshot that have been seen so far.
pub(super) fn apply<L: Default>(
    state: &mut TopicState<L>,
    head: Head,
    content: Bytes,
    pieces: &mut Vec<Bytes>,
) -> Result<(), StoreError> {
    if let Some(forget) = head.forget {
        state.apply(Change::Forget(forget));
    }
    let stored = match head.change {
        Some(Stored::Piece(piece)) => {
            pieces.truncate(piece.index as usize);
            pieces.push(content.clone());
            if !piece.is_last {
                return Ok(());
            }
            entry::decode(std::mem::take(pieces).concat().into())?.0.change
        }
        Some(Stored::Batch(batch)) if batch.first_id != state.end().last_id + 1 => {
            let why = format!("message {} follows {}", batch.first_id, state.end().last_id);
            return Err(entry::damaged(why));
        }
        other => other,
    };
    let changes =
        entry::to_changes(stored.ok_or_else(|| entry::damaged("it has no change"))?, content)?;
    changes.into_iter().for_each(|change| state.apply(change));
    // The owner that loads the topic looks at every subscription anyway.
    state.take_woken();
    Ok(())
}
