//! One publisher, from its start to its last upload. However it ends, it tries to leave no `.lock`
//! and no lease behind.

use std::sync::Arc;
use std::time::Duration;

use futures::FutureExt;
use tokio::sync::watch;
use tokio::time::{sleep, timeout};

use super::control::{self, Flusher};
use super::lifecycle::{Ending, Lifecycle};
use crate::disk::state_dir::StateDir;
use crate::error::{Error, Kind, Result};
use crate::publish::{self, Flush, Leaseless, Mode, Setup};
use crate::repo::Repo;
use crate::side;

/// How long the last upload sits out an outage when nobody has asked us to stop.
const OUTAGE_PATIENCE: Duration = Duration::from_secs(600);
/// The same after SIGTERM: within Kubernetes's default 30 seconds, so that the exit code says why.
const OUTAGE_PATIENCE_WHEN_TOLD: Duration = Duration::from_secs(20);
/// What is not pruned by then is left to the next publisher.
const PRUNING_PATIENCE: Duration = Duration::from_secs(20);

/// A pod has a host name of its own, and keeps it when one of its containers restarts.
pub fn boot_and_pod() -> String {
    let boot = std::fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default();
    format!("{} {}", boot.trim(), nix::unistd::gethostname().unwrap_or_default().to_string_lossy())
}

pub async fn publish(life: &Lifecycle, index: usize, repo: Repo, state: Arc<StateDir>) -> Result<()> {
    let (ready, when_ready) = watch::channel(None);
    let _control = control::serve(state.clone(), when_ready);
    let mode = if life.has_command { Mode::Supervisor } else { Mode::Sidecar };
    let (setup, mut held) = (Setup { repo, state, mode, boot: boot_and_pod(), file_events: true }, None);
    let announce = async |flusher: Flusher| {
        life.inputs_in().await;
        ready.send_replace(Some(flusher));
    };
    if !setup.repo.settings.has_checkpoints() {
        let Some(sync) = unless_ended(life, side::persist(async || Leaseless::start(&setup).await)).await?
        else {
            return Ok(());
        };
        let flusher = Flusher::Leaseless(sync);
        life.report_ready(index, None);
        unless_ended(life, announce(flusher.clone()).map(Ok)).await?;
        let is_at_rest = drain(life, index, &flusher, &setup.repo).await?;
        return setup.state.record(|ledger| ledger.interrupted = !is_at_rest).await;
    }
    let started = unless_ended(life, setup.start(true, &mut held)).await;
    let Ok(Some((mut publisher, handle))) = started else {
        if let Some(writer) = held {
            publish::release(writer).await;
        }
        return started.map(drop);
    };
    let flusher = Flusher::Publisher(handle.clone());
    life.report_ready(index, publisher.resume_from.clone());
    let hurry = async {
        life.terminated.run_until_cancelled(announce(flusher.clone())).await;
        life.terminated.cancelled().await;
        handle.hurry();
        std::future::pending().await
    };
    let outcome = tokio::select! {
        biased;
        outcome = drain(life, index, &flusher, &setup.repo) => outcome,
        lost = publisher.serve() => lost.map(|never| match never {}),
        never = hurry => never,
    };
    if outcome.is_ok() {
        let patience =
            if life.terminated.is_cancelled() { Duration::from_millis(500) } else { PRUNING_PATIENCE };
        if let Ok(Err(error)) = timeout(patience, publisher.tidy(false)).await {
            tracing::warn!("cannot prune: {error}");
        }
    }
    publisher.close(matches!(outcome, Ok(true))).await;
    outcome.map(drop)
}

async fn unless_ended<T>(life: &Lifecycle, start: impl Future<Output = Result<T>>) -> Result<Option<T>> {
    tokio::select! {
        biased;
        started = life.may_start().then(|()| start) => started.map(Some),
        _ = life.ended() => Ok(None),
    }
}

/// Waits for the end, and has all that is complete uploaded. Says whether no save was cut short.
async fn drain(life: &Lifecycle, index: usize, handle: &Flusher, repo: &Repo) -> Result<bool> {
    let stopping = async {
        life.terminated.cancelled().await;
        if let (Flusher::Publisher(handle), Some(asked_ns)) = (handle, life.save_asked_ns()) {
            life.stopping.run_until_cancelled(handle.await_save(asked_ns)).await;
            life.report_saved(index);
        }
    };
    tokio::select! {
        _ = life.ended() => {}
        // Only the command's exit will tell whether the signal cut a save short.
        () = stopping => handle.distrust_quiet(life.has_command),
    }
    let ending = life.ended().await;
    handle.distrust_quiet(ending == Ending::Killed);
    let is_commands_end = ending != Ending::Stopped
        && !life.terminated.is_cancelled()
        && !life.runs_again()
        && life.failure().is_none();
    let flush = Flush {
        finish: ending == Ending::Succeeded,
        finish_anyway: life.settings.finish_on_any_exit && is_commands_end,
        is_last: true,
        outage_patience: Some(OUTAGE_PATIENCE),
    };
    let meter = &repo.transfer.meter;
    let hopeless = async {
        life.terminated.cancelled().await;
        sleep(OUTAGE_PATIENCE_WHEN_TOLD).await;
        loop {
            match meter.failing() {
                Some((since, error)) if since >= OUTAGE_PATIENCE_WHEN_TOLD => return error,
                _ => sleep(Duration::from_millis(250)).await,
            }
        }
    };
    let late = || {
        Error::new(Kind::TimedOut, "time ran out")
            .remedy("raise --shutdown-timeout, and the grace period of the pod or unit")
    };
    let flushed = tokio::select! {
        biased;
        flushed = handle.flush(flush) => flushed,
        error = hopeless => Err(error),
        () = life.deadline() => Err(late()),
    };
    let flushed = flushed.map_err(|error| error.context("the last upload failed"))?;
    if ending == Ending::Succeeded {
        if flushed.newest.is_none() && flushed.unfinished.is_none() && repo.settings.has_checkpoints() {
            tracing::warn!("the command wrote no checkpoint; check the directory, or set --layout");
        }
        return flushed.complete().map(|_| true);
    }
    flushed.unfinished.iter().for_each(|why| tracing::warn!("left out: {why}"));
    Ok(ending != Ending::Killed && flushed.unfinished.is_none())
}
