//! The promise that whenever anything says "safe", a restore at that moment loses nothing.

use std::cell::RefCell;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::oneshot;
use tokio::time::{sleep, timeout};

use super::run_state::whole_export;
use super::script::LOG;
use super::truth::{Truth, files_of};
use crate::config::Direction;
use crate::error::Result;
use crate::model::keys;
use crate::publish::{Flush, Handle};
use crate::repo::{Repo, account};
use crate::session;
use crate::simulation::checker::{Verdict, ensure};
use crate::simulation::process::{self, Process};
use crate::simulation::trainer::read_files;
use crate::simulation::world::{World, up_to};

pub const EVENTS: &[&str] =
    &["flush that says safe", "exit that says safe", "status that says safe", "status that says not safe"];

/// `status` reads only the bucket, which hears of a save that has no upload yet after `settle`, and a request later.
const STATUS_LAG: Duration = Duration::from_secs(4);
/// A user gives up on a flush after this long.
const PATIENCE: Duration = Duration::from_secs(60);

async fn command<T: 'static>(
    world: &Arc<World>,
    role: &str,
    work: impl AsyncFnOnce(&Repo) -> Result<T> + 'static,
) -> Verdict<T> {
    let (reply, answer) = oneshot::channel();
    let _process = Process::command(world, role, async move |repo| {
        let _ = reply.send(work(repo).await);
        Ok(())
    });
    answer.await.unwrap().map_err(|error| format!("{role} has failed: {error}"))
}

/// Between two saves, the trainer may wait for a `flush` or a `status`.
pub async fn ask(world: &Arc<World>, truth: &RefCell<Truth>, dir: &Path, publisher: &Handle) -> Verdict {
    match fastrand::u8(..4) {
        0 => match timeout(PATIENCE, publisher.flush(Flush::default())).await {
            Ok(Ok(flushed)) if flushed.require_all().is_ok() => {
                world.count("flush that says safe");
                check_restore(world, truth, dir).await
            }
            _ => {
                world.count("flush that says not safe");
                Ok(())
            }
        },
        1 | 2 => {
            sleep(up_to(6000)).await;
            check_status(world, truth, dir).await
        }
        _ => Ok(()),
    }
}

async fn check_status(world: &Arc<World>, truth: &RefCell<Truth>, dir: &Path) -> Verdict {
    let saved = truth.borrow().last_saved_in(&read_files(dir), STATUS_LAG);
    let safe = command(world, "status", async |repo| {
        let Some(view) = repo.view().await? else { return Ok(None) };
        let is_locked = repo.transfer.stat(keys::LOCK).await?.is_some();
        let is_safe = view.head.newest.is_some() && account::of(repo, &view, is_locked).await?.is_empty();
        Ok(is_safe.then(|| Vec::from_iter(view.needed().into_iter().cloned())))
    });
    let Some(commits) = safe.await? else {
        world.count("status that says not safe");
        return Ok(());
    };
    world.count("status that says safe");
    let stored = commits.iter().rev().flat_map(|commit| files_of(world, commit)).collect();
    let version = truth.borrow().whole_in(&stored, None);
    ensure(version >= saved, || {
        format!("status says safe with version {version:?}, and the disk has {saved:?}")
    })
}

/// The trainer stands still meanwhile.
pub async fn check_restore(world: &Arc<World>, truth: &RefCell<Truth>, dir: &Path) -> Verdict {
    let copy = world.root.join(format!("pulled{}", world.facts.lock().trace.len()));
    let target = copy.clone();
    let pull = async move |repo: &Repo| {
        Box::pin(session::pull(repo, &process::spec(repo, Direction::Follow, &target), None, true))
            .await
            .map(drop)
    };
    command(world, "pull", pull).await?;
    let (had, restored) = (read_files(dir), read_files(&copy));
    let truth = &mut *truth.borrow_mut();
    let (saved, version) = (truth.last_saved_in(&had, Duration::ZERO), truth.whole_in(&restored, None));
    ensure(version >= saved, || format!("all is safe, and a restore has version {version:?} for {saved:?}"))?;
    ensure(whole_export(&restored) >= whole_export(&had), || {
        "all is safe, and a restore lacks the export".into()
    })?;
    ensure(version.is_none() || restored.get(LOG) == had.get(LOG), || {
        "all is safe, and a restore lacks lines of the log".into()
    })?;
    truth.check_run_state(world, &copy, None)
}
