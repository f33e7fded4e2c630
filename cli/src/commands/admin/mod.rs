//! `owlpost admin`.

pub(super) mod cells;
mod dead;
mod quota;
mod rows;
mod seek;

use std::time::Duration;

use anyhow::Result;
use owlpost::{
    Client, Error,
    admin::{Admin, Bypass, Page, ProcedureInfo, Task},
};
use rows::RetentionOf;
use tokio::time::timeout;

use crate::{
    args::{AdminArgs, AdminCommand, Listing, Setting},
    process,
    table::print,
};

const PROGRESS_INTERVAL: Duration = Duration::from_millis(500);

pub(crate) async fn run(args: AdminArgs) -> Result<()> {
    let client = args.client.connect().await?;
    let result = carry_out(&client, &args).await;
    client.close().await;
    result
}

async fn carry_out(client: &Client, args: &AdminArgs) -> Result<()> {
    let (admin, json) = (&client.admin(), args.json);
    match &args.command {
        AdminCommand::Hubs => print(&admin.hubs().await?, json),
        AdminCommand::Topics(listing) => {
            print(&list(listing, |page| admin.topics(page), |t| &t.name).await?, json)
        }
        AdminCommand::Subscriptions { topic, listing } => {
            print(&list(listing, |page| admin.subscriptions(topic, page), |s| &s.name).await?, json)
        }
        AdminCommand::Quota(args) => quota::run(admin, args, json).await,
        AdminCommand::Takeovers => print(&admin.takeovers().await?, json),
        AdminCommand::Move { topic, to } => {
            perform(admin, Task::Move(topic.clone(), to.clone()), args).await
        }
        AdminCommand::Drain { hub, undo: false } => {
            perform(admin, Task::Drain(hub.clone()), args).await
        }
        AdminCommand::Drain { hub, undo: true } => print(&[admin.undrain(hub).await?], json),
        AdminCommand::Rebalance => perform(admin, Task::Rebalance, args).await,
        AdminCommand::Upgrade => {
            let hubs = admin.upgrade().await?;
            if let Some(level) = hubs.iter().find_map(|hub| hub.store_level) {
                process::tell(format_args!("The store is at level {level}."));
            }
            print(&hubs, json)
        }
        AdminCommand::Delete { topic } => perform(admin, Task::Delete(topic.clone()), args).await,
        AdminCommand::Unsubscribe { topic, name } => {
            client.unsubscribe(topic, name).await?;
            process::tell(format_args!("Deleted subscription {name:?} of {topic:?}."));
            Ok(())
        }
        AdminCommand::Seek { topic, name, to } => seek::run(admin, topic, name, *to, json).await,
        AdminCommand::Dead { topic, name, after, limit } => {
            dead::list(admin, topic, name, after.unwrap_or(0), limit.unwrap_or(usize::MAX), json)
                .await
        }
        AdminCommand::Redrive(it) => {
            dead::report("redriven", admin.redrive(&it.topic, &it.name, it.message).await?, json)
        }
        AdminCommand::Discard(it) => {
            dead::report("discarded", admin.discard(&it.topic, &it.name, it.message).await?, json)
        }
        AdminCommand::Retention { topic, max_age: age, max_size: size } => {
            let mut info = admin.topic(topic).await?;
            if age.is_some() || size.is_some() {
                let mut own = info.own_retention;
                own.max_age = age.map_or(own.max_age, |Setting(age)| age);
                own.max_bytes = size.map_or(own.max_bytes, |Setting(size)| size);
                info = admin.set_retention(topic, own).await?;
                process::tell(format_args!("Changed the retention of {topic:?}."));
            }
            print(&[RetentionOf(info)], json)
        }
        AdminCommand::Procedures { id: Some(id), .. } => {
            print(&[admin.procedure(*id).await?], json)
        }
        AdminCommand::Procedures { id: None, unfinished } => {
            let mut all = procedures(admin, 0).await?;
            all.retain(|procedure| !unfinished || procedure.finished.is_none());
            print(&all, json)
        }
        AdminCommand::Abort { id, only_queued } => {
            let root = root_of(admin, *id).await?;
            if *only_queued {
                admin.abort_if_queued(*id).await?
            } else {
                admin.abort(*id).await?
            }
            let info = if args.no_wait {
                admin.procedure(root).await?
            } else {
                follow(admin, root).await?
            };
            print(&[info], json)
        }
        AdminCommand::Bypass { id, wait, force, recursive } => {
            let (root, mut how) = (root_of(admin, *id).await?, Bypass::default());
            (how.wait, how.force, how.recursive) = (*wait, *force, *recursive);
            admin.bypass(*id, how).await?;
            print(&[admin.procedure(root).await?], json)
        }
    }
}

/// Fetches page after page, up to the limit.
async fn list<T, F>(
    listing: &Listing,
    fetch: impl Fn(Page) -> F,
    name: fn(&T) -> &str,
) -> Result<Vec<T>>
where
    F: Future<Output = Result<Vec<T>, Error>>,
{
    let first = Page::prefix(listing.prefix.clone().unwrap_or_default());
    let (mut rows, limit) = (Vec::new(), listing.limit.unwrap_or(usize::MAX));
    while rows.len() < limit {
        let after = rows.last().map(name).or(listing.after.as_deref()).unwrap_or_default();
        let mut page = first.clone().after(after);
        page.limit = (limit - rows.len()).min(page.limit as usize) as u32;
        match fetch(page).await? {
            page if page.is_empty() => break,
            page => rows.extend(page),
        }
    }
    Ok(rows)
}

async fn procedures(admin: &Admin, after: u64) -> Result<Vec<ProcedureInfo>> {
    let mut all: Vec<ProcedureInfo> = Vec::new();
    loop {
        match admin.procedures(all.last().map_or(after, |last| last.id)).await? {
            page if page.is_empty() => return Ok(all),
            page => all.extend(page),
        }
    }
}

/// A child is forgotten when its root ends, so that is the one to report on.
async fn root_of(admin: &Admin, mut id: u64) -> Result<u64> {
    while let Some(parent) = admin.procedure(id).await?.parent {
        id = parent;
    }
    Ok(id)
}

async fn perform(admin: &Admin, task: Task, args: &AdminArgs) -> Result<()> {
    let mut info = match &args.nonce {
        Some(nonce) => admin.submit_once(task, nonce).await?,
        None => admin.submit(task).await?,
    };
    if !args.no_wait {
        info = follow(admin, info.id).await?;
    }
    print(&[info.into_result()?], args.json)
}

/// Waits for a procedure, and tells of each change meanwhile.
async fn follow(admin: &Admin, id: u64) -> Result<ProcedureInfo> {
    let (mut result, mut last_news) = (std::pin::pin!(admin.wait(id)), String::new());
    loop {
        if let Ok(result) = timeout(PROGRESS_INTERVAL, &mut result).await {
            return Ok(result?);
        }
        let news = tokio::select! {
            result = &mut result => return Ok(result?),
            news = progress(admin, id) => news.unwrap_or_else(|error| format!("Procedure {id}: {error}")),
        };
        if news != last_news {
            process::tell(&news);
            last_news = news;
        }
    }
}

async fn progress(admin: &Admin, id: u64) -> Result<String> {
    let info = admin.procedure(id).await?;
    let mut children =
        procedures(admin, id).await?.into_iter().filter(|child| child.parent == Some(id));
    let of_child =
        || children.find_map(|child| Some(format!("procedure {}: {}", child.id, child.problem?)));
    let count = match info.children {
        0 => String::new(),
        all => format!(", {} of {all} topics moved", info.finished_children),
    };
    let problem =
        info.problem.or_else(of_child).map_or(String::new(), |problem| format!(" ({problem})"));
    Ok(format!("Procedure {id}, {}: {}{count}{problem}", info.description, info.status))
}
