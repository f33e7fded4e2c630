//! `owlpost check`.

use std::{
    io::{self, Write},
    path::Path,
    sync::Arc,
};

use anyhow::{Context, Result, ensure};
use owlpost_hub::{
    check::{Loss, Report, check},
    store::embedded::{Disk, OsDisk},
};

use crate::{args::CheckArgs, process};

pub(crate) async fn run(args: CheckArgs) -> Result<()> {
    let context = || format!("cannot check {}", args.data_dir.display());
    ensure!(args.data_dir.is_dir(), "{} is no directory", args.data_dir.display());
    let disk = OsDisk::read_only(&args.data_dir).with_context(context)?;
    let Some(target) = &args.salvage else {
        let report = check(&disk, None).await.with_context(context)?;
        print(&report)?;
        ensure!(
            report.is_whole(),
            "the directory is damaged; --salvage NEW-DIR writes what is whole to a new one"
        );
        return Ok(());
    };
    let report = salvage(&disk, &args.data_dir, target)
        .await
        .with_context(|| format!("cannot salvage to {}", target.display()))?;
    print(&report)?;
    process::tell(format_args!(
        "Salvaged. Start `owlpost standalone --data-dir {}`, and then the clients afresh.",
        target.display()
    ));
    Ok(())
}

/// The new directory gets its name only once it is whole.
async fn salvage(disk: &OsDisk, original: &Path, target: &Path) -> Result<Report> {
    let target = std::path::absolute(target)?;
    ensure!(!target.exists(), "it exists already");
    let folder = std::fs::canonicalize(target.parent().unwrap_or(Path::new("/")))?;
    ensure!(
        !folder.starts_with(std::fs::canonicalize(original)?),
        "it is inside the data directory"
    );
    let draft = tempfile::Builder::new().prefix(".owlpost-salvage-").tempdir_in(&folder)?;
    let report = check(disk, Some(Arc::new(OsDisk::new(draft.path())?) as Arc<dyn Disk>)).await?;
    std::fs::set_permissions(&draft, std::fs::metadata(original)?.permissions())?;
    std::fs::rename(&draft, &target)?;
    std::fs::File::open(folder)?.sync_all()?;
    Ok(report)
}

fn print(report: &Report) -> io::Result<()> {
    let mut output = io::stdout().lock();
    report.remarks.iter().try_for_each(|remark| writeln!(output, "Note: {remark}."))?;
    report.damage.iter().try_for_each(|damage| writeln!(output, "Damaged: {damage}."))?;
    for (topic, Loss { messages, changes, has_lost_state }) in &report.losses {
        let mut lost = |what: &str| writeln!(output, "Lost in topic {topic:?}: {what}.");
        for ids in messages {
            lost(&if ids.start() == ids.end() {
                format!("message {}", ids.start())
            } else {
                format!("messages {} to {}", ids.start(), ids.end())
            })?;
        }
        if *changes > 0 {
            lost(&format!(
                "up to {changes} changes of its subscriptions or settings, such as acks"
            ))?;
        }
        if *has_lost_state {
            lost(
                "a part of its checkpoint, with the subscriptions, current values and keys in that part",
            )?;
        }
        if topic.as_str().starts_with("lost+found/") {
            lost("its name")?;
        }
    }
    let verdict = match (report.is_whole(), report.losses.len()) {
        (true, _) => "Nothing is damaged.".into(),
        (false, count) => format!("Topics with a known loss: {count}."),
    };
    writeln!(output, "Topics: {}. Messages: {}. {verdict}", report.topics, report.messages)
}
