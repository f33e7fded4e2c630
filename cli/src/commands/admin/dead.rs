//! `admin dead`, `admin redrive` and `admin discard`.

use anyhow::Result;
use owlpost::{
    MessageId, SubscriberId, Topic,
    admin::{Admin, DeadLetter},
};
use owlpost_proxy::rows;
use serde_json::{Value, json};

use super::cells::{maybe, name, time};
use crate::{
    process,
    table::{Row, print},
};

impl Row for DeadLetter {
    const COLUMNS: &[&str] = &["id", "subject", "attempts", "died", "reason"];

    fn cells(&self) -> Vec<String> {
        vec![
            self.id.to_string(),
            maybe(self.message.subject().map(name)),
            self.attempts.to_string(),
            time(self.died),
            self.reason.clone(),
        ]
    }

    fn json(&self) -> Value {
        rows::dead_letter(self)
    }
}

pub(super) async fn list(
    admin: &Admin,
    topic: &Topic,
    name: &SubscriberId,
    mut after: MessageId,
    mut left: usize,
    is_json: bool,
) -> Result<()> {
    let mut table = Vec::new();
    while left > 0 {
        let mut page = admin.dead_letters(topic, name, after).await?;
        page.truncate(left);
        let Some(last) = page.last() else { break };
        (after, left) = (last.id, left - page.len());
        if is_json {
            print(&page, true)?;
        } else {
            // A table shows no payloads, and each would keep its page's in memory.
            page.iter_mut().for_each(|letter| {
                letter.message = letter
                    .message
                    .subject()
                    .map(|subject| owlpost::Message::default().with_subject(subject))
                    .unwrap_or_default()
            });
            table.extend(page);
        }
    }
    print(&table, is_json)
}

struct Cleared(&'static str, u64);

impl Row for Cleared {
    const COLUMNS: &[&str] = &[];

    fn cells(&self) -> Vec<String> {
        Vec::new()
    }

    fn json(&self) -> Value {
        json!({ self.0: self.1 })
    }
}

/// Says that `count` dead letters have been dealt with, as `verb` says.
pub(super) fn report(verb: &'static str, count: u64, is_json: bool) -> Result<()> {
    process::tell(format_args!("Dead letters {verb}: {count}."));
    if is_json { print(&[Cleared(verb, count)], true) } else { Ok(()) }
}
