//! One follower. It starts after this process's publishers have restored, so that it never mirrors a
//! `.finished` that they are about to withdraw.

use std::future::pending;
use std::sync::Arc;

use tokio::sync::Notify;

use super::lifecycle::Lifecycle;
use super::stalls;
use super::waiting::keep_saying;
use crate::config::Direction;
use crate::disk::state_dir::StateDir;
use crate::error::{Error, Result};
use crate::follow::{self, Follower, Progress, Reporter, Server};
use crate::install;
use crate::repo::Repo;

/// `observe` hears of each poll.
pub async fn follow(
    life: &Lifecycle,
    index: usize,
    repo: &Repo,
    state: &Arc<StateDir>,
    observe: impl FnMut(&Progress),
) -> Result<()> {
    let (server, mut reporter) = (Arc::new(Server::start(repo, state).await?), Reporter::of(repo, &state.id));
    let reporting = async {
        match &mut reporter {
            Some(reporter) => reporter.keep_reporting().await,
            None => pending().await,
        }
    };
    let serving_last = async {
        life.publishers_ready().await;
        if let Some(last) = follow::serve_last(repo, state, &server).await {
            life.report_ready(index, Some(last.path.into()));
        }
        pending().await
    };
    let outcome = tokio::select! {
        biased;
        outcome = Box::pin(follow_to_the_end(life, index, repo, state, &server, observe)) => outcome,
        never = stalls::watch(repo, Direction::Follow) => match never {},
        never = reporting => match never {},
        never = serving_last => never,
    };
    server.stop().await;
    if let Some(reporter) = reporter {
        reporter.leave().await;
    }
    outcome
}

async fn follow_to_the_end(
    life: &Lifecycle,
    index: usize,
    repo: &Repo,
    state: &Arc<StateDir>,
    server: &Arc<Server>,
    mut observe: impl FnMut(&Progress),
) -> Result<()> {
    let (mut follower, finished) = (Follower::new(repo, state.clone(), Some(server.clone())), Notify::new());
    let between_polls = Notify::new();
    let report = |progress: &Progress| {
        observe(progress);
        between_polls.notify_waiters();
        if progress.is_ready {
            let place =
                progress.installed.as_ref().map(|manifest| install::place_of_commit(&state.dir, manifest));
            life.report_ready(index, place);
        }
        // With a run id, no later run can bring the checkpoint that the command is waiting for.
        let is_hopeless = !progress.is_ready && life.has_command && repo.settings.run_id.is_some();
        if progress.finished && (repo.settings.exit_on_finished || is_hopeless) {
            finished.notify_one();
        }
    };
    let following = async {
        life.publishers_ready().await;
        follower.follow(report).await
    };
    let ending = async {
        life.ended().await;
        if !life.is_fed_here(index) && !life.runs_again() {
            return Ok(false);
        }
        life.publishers_left().await;
        // A cancelled install goes on renaming, so the last one may begin only between two polls.
        tokio::select! {
            biased;
            () = life.failed() => Ok(false),
            () = life.terminated.cancelled() => Ok(false),
            () = between_polls.notified() => Ok(!life.runs_again()),
            never = keep_saying(|| "the install of the last checkpoint".into()) => match never {},
            late = life.deadline() => if life.runs_again() { Ok(false) } else { Err(uninstalled(late)) },
        }
    };
    let catches_up = tokio::select! {
        biased;
        () = finished.notified() => None,
        catches_up = ending => Some(catches_up?),
        refused = following => refused.map(|never| match never {})?,
    };
    match catches_up {
        None if !follower.is_ready() => Err(repo.no_checkpoint().context("the run has finished")),
        Some(false) => Ok(()),
        None => tokio::select! {
            hooked = server.finish() => hooked,
            _ = life.ended() => Ok(()),
        },
        Some(true) => tokio::select! {
            caught_up = async { follower.catch_up().await.and(server.finish().await) } => caught_up,
            late = life.deadline() => Err(uninstalled(late)),
        },
    }
}

fn uninstalled(late: Error) -> Error {
    late.context("the last checkpoint was not installed")
}
