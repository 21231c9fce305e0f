//! `check`. It takes no lease and leaves no key behind, so it is safe beside a running job.

use nix::unistd::{AccessFlags, access};
use serde_json::json;

use super::once::limited;
use super::output;
use crate::config::{self, Direction, Settings, SyncSpec};
use crate::disk::state_dir;
use crate::error::{Error, IoContext, Kind, Result};
use crate::model::keys;
use crate::repo::probe;
use crate::session;
use crate::side::inputs::Inputs;
use crate::transfer::Budget;

pub async fn check(settings: &Settings, syncs: &[SyncSpec], offline: bool) -> Result<u8> {
    config::check_syncs(syncs)?;
    let (mut rows, mut values, mut first_failure) = (Vec::new(), Vec::new(), None);
    for sync in syncs {
        let failure = if offline { None } else { try_sync(sync).await.err() };
        let direction = sync.direction.to_string();
        let (dir, url) = (sync.dir.to_string_lossy().into_owned(), sync.url.to_string());
        values.push(json!({ "direction": direction, "dir": dir, "url": url, "error": failure.as_ref().map(Error::to_string) }));
        rows.push([if failure.is_some() { "FAILED" } else { "ok" }.into(), direction, dir, url]);
        match (&first_failure, failure) {
            (None, failure) => first_failure = failure,
            (Some(_), failure) => failure.iter().for_each(Error::log),
        }
    }
    output::print(
        settings,
        json!({ "ok": first_failure.is_none(), "offline": offline, "syncs": values }),
        output::table(rows),
    )?;
    first_failure.map_or(Ok(0), Err)
}

async fn try_sync(sync: &SyncSpec) -> Result<()> {
    let dir = state_dir::absolute(&sync.dir)?;
    let nearest = dir.ancestors().find(|ancestor| ancestor.exists()).unwrap_or(&dir);
    if !nearest.is_dir() {
        return Err(Error::new(Kind::Usage, format!("{nearest:?} is not a directory"))
            .remedy("name the checkpoint directory"));
    }
    access(nearest, AccessFlags::W_OK | AccessFlags::X_OK)
        .map_err(std::io::Error::from)
        .at("write to", nearest)?;
    let repo = session::open(&sync.url, &sync.settings, Budget::new(&sync.settings)).await?;
    let requests = async {
        repo.create_bucket().await?;
        repo.transfer.list(keys::HEAD).await?;
        repo.head().await?;
        if let Some(url) = sync.settings.init_from.as_ref().filter(|_| sync.commits()) {
            repo.other_run(url).await?.transfer.list(keys::HEAD).await?;
        }
        // A trainer may have yet to write a worker's.
        if sync.commits() {
            Inputs::open(&sync.settings, &repo.transfer).await?.check().await?;
        }
        if sync.direction == Direction::Publish { probe::run(&repo).await } else { Ok(()) }
    };
    limited(&sync.settings, Some(&repo.transfer.meter), requests).await
}
