//! What a trainer needs beside the checkpoint that it resumes from: those that it refers to, and folders
//! in the order of their steps. A companion that is lost costs a warning, never the restore.

use std::fs::File;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use super::inspect;
use super::installer::Spare;
use super::place::InstallPlan;
use super::selection::Selection;
use super::stage::stage_source;
use crate::disk::blocking;
use crate::disk::ledger::Held;
use crate::disk::staging::Staging;
use crate::disk::state_dir::StateDir;
use crate::error::{Error, IoContext, Kind, Result, log_error};
use crate::model::manifest::Manifest;
use crate::model::path::RelPath;
use crate::repo::{Repo, Source, View, choose};

/// The gap between two folders' mtimes. It is large enough for the coarsest file system's clock.
const BETWEEN_FOLDERS: Duration = Duration::from_secs(2);

pub async fn bring_companions(
    repo: &Repo,
    state: &Arc<StateDir>,
    view: &View,
    names: &[String],
) -> Result<()> {
    for name in names {
        // A checkpoint of TensorFlow is only the start of its files' names.
        let (dir, paths) = (state.dir.clone(), [name.clone(), format!("{name}.index")]);
        let is_here = blocking(move || Ok(paths.iter().any(|path| dir.join(path).exists()))).await?;
        // A node may hold no more of it than its share.
        if is_here && !repo.settings.has_shares() {
            continue;
        }
        let Some(source) = choose::of_the_run(repo, view, name).await? else {
            if view.head.best() == Some(name) {
                tracing::warn!(
                    "the trainer's best checkpoint, {name:?}, never reached {} or was deleted",
                    repo.url()
                );
            }
            continue;
        };
        match stage_source(repo, state, &source, &Selection::for_restore(&repo.settings).for_companion())
            .await
        {
            Err(error) if matches!(error.kind, Kind::Damaged | Kind::Usage) => {
                log_error!(
                    error.kind,
                    "going on without {name:?}, which the newest checkpoint refers to: {error}"
                );
            }
            staged => {
                staged?.install(state, InstallPlan::default()).await?;
                tracing::info!("also restored {name:?}, which the newest checkpoint refers to");
            }
        }
    }
    Ok(())
}

/// Installs each earlier checkpoint of the run that the directory has never had, or as many as `keep` allows.
/// Returns the fault of one that is damaged.
pub async fn bring_population(
    repo: &Repo,
    state: &Arc<StateDir>,
    newest: &Source,
    selection: &Selection,
    spare: Spare,
) -> Result<Option<Error>> {
    let (mut damage, keep) = (None, repo.settings.keep.unwrap_or(usize::MAX));
    for source in choose::population(repo, newest).await?.into_iter().take(keep - 1) {
        let is_here = |held: &Held| {
            held.is(source.id())
                && (spare == Spare::Edited || held.paths.keys().any(|path| path.under(&state.dir).exists()))
        };
        if state.ledger().held.iter().any(is_here) {
            continue;
        }
        match stage_source(repo, state, &source, &selection.for_companion()).await {
            Err(error) if error.kind == Kind::Damaged => {
                // One that has been pruned meanwhile is no damage.
                if choose::population(repo, newest).await?.iter().any(|listed| listed.id() == source.id()) {
                    log_error!(error.kind, "going on without {:?}: {error}", source.name());
                    damage = Some(error);
                }
            }
            // The newest must not wait for those before it.
            Err(error) if error.is_disk_full => {
                log_error!(error.kind, "going on without {:?} and those before it: {error}", source.name());
                return Staging::of(state).clear().await.map(|()| Some(error));
            }
            Err(error) if error.kind == Kind::Usage => {
                tracing::warn!("going on without {:?}: {error}", source.name())
            }
            staged => {
                staged?.install(state, InstallPlan { spare, ..InstallPlan::default() }).await?;
                tracing::info!(commit = %source.id(), "also installed {:?}", source.name());
            }
        }
    }
    Ok(damage)
}

/// Moves back the mtime of each folder that is not older than the next, or lies in the future.
pub async fn order_in_time(state: &StateDir, oldest_first: Vec<String>) -> Result<()> {
    let dir = state.dir.clone();
    blocking(move || {
        let mut next = SystemTime::now();
        for path in oldest_first.into_iter().rev().filter_map(|name| RelPath::new(name).ok()) {
            let Some(folder) = inspect::within(&dir, &path)?.filter(|present| present.is_dir()) else {
                continue;
            };
            let full = path.under(&dir);
            next = match folder.modified().at("inspect", &full)? {
                mtime if mtime < next => mtime,
                _ => {
                    let earlier = next.checked_sub(BETWEEN_FOLDERS).unwrap_or(next);
                    let moved = File::open(&full).and_then(|folder| folder.set_modified(earlier));
                    if let Err(error) = moved.at("set the time of", &full) {
                        tracing::warn!("the trainer may rotate its checkpoints out of order: {error}");
                    }
                    earlier
                }
            };
        }
        Ok(())
    })
    .await
}

pub fn warn_if_moved(manifest: &Manifest, dir: &Path) {
    let is_same = |origin: &Path| origin == dir || dir.canonicalize().is_ok_and(|real| real == origin);
    if let Some(origin) = manifest.origin.as_deref().map(Path::new).filter(|origin| !is_same(origin)) {
        tracing::warn!(
            "{:?} was saved in {origin:?} and is now in {dir:?}. This trainer keeps absolute paths in its checkpoints, \
             so it may lose track of its best one and stop rotating the old ones. To fix: use the same path",
            manifest.name
        );
    }
}
