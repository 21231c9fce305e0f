//! The last upload. It waits for the end, gives up on a store that stays away, and finishes the run only
//! as the command's exit says.

use std::pin::pin;
use std::time::Duration;

use tokio::time::sleep;

use super::control::{Desk, Flusher};
use super::lifecycle::{Ending, Lifecycle};
use crate::error::{Error, Kind, Result};
use crate::publish::Flush;
use crate::transfer::Meter;

/// How long the last upload sits out an outage when nobody has asked us to stop.
pub const OUTAGE_PATIENCE: Duration = Duration::from_secs(600);
/// The same after SIGTERM: within Kubernetes's default 30 seconds, so that the exit code says why.
const OUTAGE_PATIENCE_WHEN_TOLD: Duration = Duration::from_secs(20);

pub struct Drain<'a> {
    pub life: &'a Lifecycle,
    pub index: usize,
    pub flusher: &'a Flusher,
    pub meter: &'a Meter,
    /// What is known of a trainer that is not our command.
    pub desk: Option<&'a Desk>,
}

fn late() -> Error {
    Error::new(Kind::TimedOut, "time ran out")
        .remedy("raise --shutdown-timeout, and the grace period of the pod or unit")
}

impl Drain<'_> {
    /// Has all that is complete uploaded. Says whether no save was cut short.
    pub async fn run(self) -> Result<bool> {
        let Self { life, index, flusher, desk, .. } = self;
        let distrusts_quiet = || desk.is_some_and(Desk::distrusts_quiet);
        let stopping = async {
            life.terminated.cancelled().await;
            if let Some(asked_ns) = life.save_asked_ns() {
                life.stopping.run_until_cancelled(flusher.await_save(asked_ns)).await;
                life.report_saved(index);
            }
        };
        tokio::select! {
            _ = life.ended() => {}
            // Only the command's exit will tell whether the signal cut a save short.
            () = stopping => flusher.distrust_quiet(life.has_command || distrusts_quiet()),
        }
        let ending = life.ended().await;
        let mut deadline = pin!(life.deadline());
        if let Some(desk) = desk {
            tokio::select! {
                biased;
                () = desk.outlast_ending_trainer() => {}
                () = &mut deadline => return Err(late().context("the trainer under `exec` has not stopped")),
            }
        }
        let was_killed = ending == Ending::Killed || distrusts_quiet();
        flusher.distrust_quiet(was_killed);
        let is_commands_end = ending != Ending::Stopped
            && !life.terminated.is_cancelled()
            && !life.runs_again()
            && life.failure().is_none();
        let flush = Flush {
            finish: ending == Ending::Succeeded,
            finish_anyway: life.settings.finish_on_any_exit && is_commands_end,
            is_last: true,
            outage_patience: Some(OUTAGE_PATIENCE),
            has_exited: ending != Ending::Stopped,
        };
        let flushed = tokio::select! {
            biased;
            flushed = flusher.flush(flush) => flushed,
            error = self.hopeless() => Err(error),
            () = deadline => Err(late()),
        };
        let flushed = flushed.map_err(|error| error.context("the last upload failed"))?;
        if ending == Ending::Succeeded {
            if flushed.newest.is_none() && flushed.unfinished.is_none() && flusher.has_checkpoints() {
                tracing::warn!("the command wrote no checkpoint; check the directory, or set --layout");
            }
            return flushed.complete().map(|_| true);
        }
        flushed.unfinished.iter().for_each(|why| tracing::warn!("left out: {why}"));
        Ok(!was_killed && flushed.unfinished.is_none())
    }

    async fn hopeless(&self) -> Error {
        self.life.terminated.cancelled().await;
        outage(self.meter).await
    }
}

/// Resolves once the store has been failing for as long as we wait after SIGTERM, counted from this call.
pub async fn outage(meter: &Meter) -> Error {
    sleep(OUTAGE_PATIENCE_WHEN_TOLD).await;
    loop {
        match meter.failing() {
            Some((since, error)) if since >= OUTAGE_PATIENCE_WHEN_TOLD => return error,
            _ => sleep(Duration::from_millis(250)).await,
        }
    }
}
