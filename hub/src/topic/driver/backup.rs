//! Exports a topic while it is served, and imports one in place of a topic that does not exist.

use std::time::Duration;

use bytes::Bytes;
use owlpost_protocol::{
    EndReason, Error, ErrorKind, Reply,
    admin::{AdminReply, Import, TopicRequest},
};
use owlpost_server::Responder;
use prost::Message as _;
use tokio::{sync::mpsc, time::timeout};

use super::{
    admin::{self, Exit},
    locked::Locked,
    serving::{Serving, Usage, Work},
};
use crate::{
    store::{Level, StoreError},
    stored::{ExportCursor, ExportHead, to_micros},
    topic::log::{Importer, Rewriter},
};

/// For how long after its last request an export keeps the log from being trimmed, and an import is waited for.
const PATIENCE: Duration = Duration::from_secs(60);
/// An import sends one part at a time, and may repeat it.
const WAITING_PARTS: usize = 4;

/// A topic that is being imported takes no other requests.
pub(super) struct Importing {
    id: u64,
    /// `None` abandons it.
    parts: mpsc::Sender<(Option<Import>, Responder)>,
}

pub(super) type Parts = mpsc::Receiver<(Option<Import>, Responder)>;

/// Backups and restores go through more topics than a hub can have loaded.
fn unload_if_unused(topic: &Locked) -> Option<Exit> {
    topic
        .with("backup", |serving| serving.usage == Usage::Unused && serving.is_quiet(1))
        .then_some(Exit::Unload)
}

pub(super) async fn export(
    topic: &Locked,
    next: Bytes,
    exit: &mut Option<Exit>,
) -> Result<AdminReply, Error> {
    let (part, cursor) = topic.with("backup", |serving| {
        serving.check_open()?;
        serving.trims_from = serving.now() + to_micros(PATIENCE);
        if next.is_empty() {
            return Ok(serving.recorder.begin_export(serving.epoch, serving.now())?);
        }
        match ExportCursor::decode(next) {
            Ok(cursor) if cursor.generation == serving.state().first_epoch() => {
                Ok((Vec::new(), cursor))
            }
            Ok(_) => Err(Error::new(
                ErrorKind::Deleted,
                "the topic has been deleted and made again during its backup",
            )),
            Err(_) => Err(Error::new(ErrorKind::Invalid, "the place in the backup is ill-formed")),
        }
    })?;
    if !part.is_empty() {
        topic.log.durable(cursor.end - 1).await?;
    }
    let _turn = topic.environment.reads.acquire().await;
    let exported = cursor.read(&*topic.log, part).await.map_err(|error| match error {
        StoreError::NotHeld(_) => {
            Error::new(ErrorKind::Deleted, "retention has overtaken the backup")
        }
        error => error.into(),
    })?;
    if exported.next.is_empty() {
        *exit = unload_if_unused(topic);
    }
    let mut reply = AdminReply::default();
    reply.exported = Some(exported);
    Ok(reply)
}

/// Hands a request to the import that it belongs to, which it starts if the topic does not exist.
pub(super) fn route_import(serving: &mut Serving, request: TopicRequest, responder: Responder) {
    let (id, import) = match request {
        TopicRequest::Import(import) => (import.id, Some(import)),
        TopicRequest::AbandonImport(id) => (id, None),
        _ => return,
    };
    let refuse = |responder: Responder, kind, why: &str| responder.send(Err(Error::new(kind, why)));
    if serving.importing.is_none() {
        if let Err(error) = serving.check_open() {
            return responder.send(Err(error));
        } else if serving.state().retention().imported_as == Some(id) {
            return serving.work.push(Work::Imported(responder));
        } else if !serving.state().is_tentative() {
            return refuse(responder, ErrorKind::AlreadyExists, "it exists already");
        } else if import.as_ref().is_none_or(|import| import.offset > 0) {
            return refuse(responder, ErrorKind::NotFound, "its restore has been interrupted");
        }
        let (sender, parts) = mpsc::channel(WAITING_PARTS);
        serving.close(EndReason::Moved);
        serving.importing = Some(Box::new(Importing { id, parts: sender }));
        serving.work.push(Work::Import(parts));
    }
    match serving.importing.as_deref() {
        Some(importing) if importing.id == id => {
            if let Err(unsent) = importing.parts.try_send((import, responder)) {
                refuse(
                    unsent.into_inner().1,
                    ErrorKind::Unavailable,
                    "the topic is being restored",
                );
            }
        }
        _ => refuse(responder, ErrorKind::Busy, "it is being restored from another backup"),
    }
}

/// Answers an import that has finished, now or in an earlier run.
pub(super) fn confirm_import(topic: &Locked, responder: Responder) -> Option<Exit> {
    let reply =
        admin::describe(topic).map(|info| Reply::Admin(Box::new([info].into_iter().collect())));
    topic.with("backup", |serving| serving.answer(responder, reply));
    unload_if_unused(topic)
}

/// Writes the parts as they come. The topic is then released: to be loaded afresh, or else deleted.
pub(super) async fn import(topic: &Locked, mut parts: Parts) -> Exit {
    let (mut importer, mut received) = (None, 0);
    let exit = loop {
        let Ok(Some((import, responder))) = timeout(PATIENCE, parts.recv()).await else {
            break Exit::Deleted;
        };
        let Some(Import { id, offset, part, is_last }) = import else {
            responder.send(Ok(Reply::Admin(Box::default())));
            break Exit::Deleted;
        };
        let take = async {
            if offset < received {
                return Ok(false);
            } else if offset > received {
                return Err(Error::new(ErrorKind::Invalid, "a part of the backup is missing"));
            }
            let mut taking = match importer.take() {
                Some(importer) => importer,
                None => begin(topic, ExportHead::of(&part)?).await?,
            };
            taking.add(&part).await?;
            received += part.len() as u64;
            if is_last {
                taking.finish(id).await?
            } else {
                importer = Some(taking)
            }
            Ok(is_last)
        };
        let taken = take.await;
        responder.send(taken.clone().map(|_| Reply::Admin(Box::default())));
        match taken {
            Ok(false) => {}
            Ok(true) => break Exit::Unload,
            Err(_) => break Exit::Deleted,
        }
    };
    parts.close();
    while let Ok((_, responder)) = parts.try_recv() {
        responder.send(Err(Error::new(ErrorKind::Unavailable, "the topic is moving")));
    }
    exit
}

async fn begin(topic: &Locked, head: ExportHead) -> Result<Importer, Error> {
    let (writer, epoch, now) = topic
        .with("backup", |serving| (serving.recorder.give_up_log(), serving.epoch, serving.now()));
    if topic.environment.level.get() < Level::IMPORTS {
        return Err(Level::too_low_for("a restore"));
    }
    if epoch <= head.epoch {
        // The client tries again, and the topic that this makes has a lifted epoch.
        topic.environment.logs.lift_epochs_over(head.epoch).await?;
        return Err(Error::new(
            ErrorKind::Unavailable,
            "the store's epochs are being lifted over the backup's",
        ));
    }
    let shift = now.wrapping_sub(head.steady_micros) as i64;
    Ok(Importer::new(Rewriter::begin(writer, epoch, shift, head.dropped).await?))
}
