//! Reads keys, certificates and tokens, and notices when their files change.

use std::{
    fs::{self, File},
    io::Read,
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use owlpost::Token;
use tokio::signal::unix::{SignalKind, signal};

const MAX_FILE_BYTES: u64 = 4 << 20;

/// Contents are compared, since the times of files that Kubernetes swaps in tell nothing.
const POLL_INTERVAL: Duration = Duration::from_secs(1);

pub(crate) fn read(path: &Path) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    File::open(path)
        .and_then(|file| file.take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes))
        .with_context(|| format!("cannot read {}", path.display()))?;
    ensure!(bytes.len() as u64 <= MAX_FILE_BYTES, "{} is larger than 4 MiB", path.display());
    Ok(bytes)
}

pub(crate) fn read_token(path: &Path) -> Result<Token> {
    Token::new(String::from_utf8_lossy(&read(path)?))
        .with_context(|| format!("in {}", path.display()))
}

/// The files that `paths` name: each itself, or those in it that are not hidden.
pub(crate) fn files(paths: &[PathBuf]) -> Result<Vec<PathBuf>> {
    let mut files = Vec::new();
    for path in paths {
        if !path.is_dir() {
            files.push(path.clone());
            continue;
        }
        for entry in
            fs::read_dir(path).with_context(|| format!("cannot list {}", path.display()))?
        {
            let entry = entry?;
            if entry.path().is_file() && !entry.file_name().as_encoded_bytes().starts_with(b".") {
                files.push(entry.path());
            }
        }
    }
    files.sort();
    Ok(files)
}

fn contents(paths: &[PathBuf]) -> Option<Vec<(PathBuf, Vec<u8>)>> {
    let with_content = |path: PathBuf| read(&path).ok().map(|bytes| (path, bytes));
    files(paths).ok()?.into_iter().map(with_content).collect()
}

/// Makes something with `start` from what `load` reads in `paths`. Whenever they change, and at
/// SIGHUP, it loads again and lets `apply` bring that thing up to date. If the loading fails, it stays.
pub(crate) fn load_and_follow<T: Clone + Send + 'static, L: Send + 'static>(
    what: &'static str,
    paths: Vec<PathBuf>,
    load: impl Fn() -> Result<L> + Send + 'static,
    start: impl FnOnce(L) -> Result<T>,
    apply: impl Fn(&T, L) + Send + 'static,
) -> Result<T> {
    // Read first, so that a change during the loading is not missed.
    let mut known = contents(&paths);
    let (in_use, mut hang_up) = (start(load()?)?, signal(SignalKind::hangup())?);
    let shared = in_use.clone();
    tokio::spawn(async move {
        loop {
            let is_asked = tokio::time::timeout(POLL_INTERVAL, hang_up.recv()).await.is_ok();
            tokio::task::block_in_place(|| {
                let found = contents(&paths);
                if found == known && !is_asked {
                    return;
                }
                known = found;
                match load() {
                    Ok(loaded) => {
                        apply(&shared, loaded);
                        tracing::info!("reloaded {what}");
                    }
                    Err(error) => tracing::warn!("still using the former {what}: {error:#}"),
                }
            });
        }
    });
    Ok(in_use)
}
