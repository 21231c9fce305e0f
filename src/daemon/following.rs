//! One follower. It starts after this process's publishers have restored, so that it never mirrors a
//! `.finished` that they are about to withdraw.

use std::sync::Arc;

use tokio::sync::Notify;

use super::lifecycle::Lifecycle;
use crate::disk::state_dir::StateDir;
use crate::error::{Error, Kind, Result};
use crate::follow::{Follower, Progress};
use crate::install;
use crate::repo::Repo;

pub async fn follow(life: &Lifecycle, index: usize, repo: Repo, state: Arc<StateDir>) -> Result<()> {
    let (mut follower, finished) = (Follower::new(&repo, state.clone()), Notify::new());
    let report = |progress: &Progress| {
        if let Some(manifest) = &progress.installed {
            life.report_ready(index, Some(install::place_of(&state.dir, &manifest.name, &manifest.layout)));
        }
        if progress.finished && repo.settings.exit_on_finished {
            finished.notify_one();
        }
    };
    let following = async {
        life.publishers_ready().await;
        follower.follow(report).await
    };
    let ending = async {
        life.ended().await;
        if life.is_fed_here(index) {
            life.publishers_left().await;
        }
    };
    let has_finished = tokio::select! {
        biased;
        () = finished.notified() => true,
        () = ending => false,
        refused = following => refused.map(|never| match never {})?,
    };
    if has_finished {
        return follower
            .has_installed()
            .then_some(())
            .ok_or_else(|| repo.no_checkpoint().context("the run has finished"));
    }
    if life.is_fed_here(index) && !life.terminated.is_cancelled() && life.failure().is_none() {
        tokio::select! {
            caught_up = follower.catch_up() => caught_up?,
            () = life.deadline() => return Err(Error::new(Kind::TimedOut, "time ran out before the last checkpoint was installed")),
        }
    }
    Ok(())
}
