//! The last upload. It waits for the end, goes on until the work is safe or a limit of the user's is reached, and
//! finishes the run only as the command's exit says.

use std::convert::Infallible;
use std::pin::pin;
use std::time::Duration;

use bytesize::ByteSize;
use tokio::time::sleep;

use super::control::{Desk, Flusher};
use super::lifecycle::{Ending, Lifecycle};
use crate::error::Result;
use crate::model::time::spoken;
use crate::publish::Flush;
use crate::transfer::Transfer;

/// A wait that is shorter than this needs no explanation.
const FIRST_LINE_AFTER: Duration = Duration::from_secs(3);
const LINE_EVERY: Duration = Duration::from_secs(10);

/// Logs what we are waiting for, for as long as it is polled.
pub async fn keep_saying(awaited: impl Fn() -> String) -> Infallible {
    sleep(FIRST_LINE_AFTER).await;
    loop {
        tracing::info!("still waiting for {}", awaited());
        sleep(LINE_EVERY).await;
    }
}

pub struct Drain<'a> {
    pub life: &'a Lifecycle,
    pub index: usize,
    pub flusher: &'a Flusher,
    /// `None` where the publisher is another process.
    pub transfer: Option<&'a Transfer>,
    /// What is known of a trainer that is not our command.
    pub desk: Option<&'a Desk>,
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
                never = keep_saying(|| "the trainer under `exec` to stop".into()) => match never {},
                late = &mut deadline => return Err(late.context("the trainer under `exec` has not stopped")),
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
            has_exited: ending != Ending::Stopped,
            ..Flush::default()
        };
        let flushed = tokio::select! {
            biased;
            flushed = flusher.flush(flush) => flushed,
            never = keep_saying(|| format!("the last upload: {}", self.holdup())) => match never {},
            late = deadline => {
                let outage = self.transfer.and_then(|transfer| transfer.meter.blame());
                Err(outage.unwrap_or_else(|| late.context(self.holdup())))
            }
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

    fn holdup(&self) -> String {
        let Some(transfer) = self.transfer else { return "see the publisher's log".into() };
        let (stall, missing) = (transfer.longest_stall(), transfer.vitals.readings().missing.clone());
        match (transfer.meter.failing(), transfer.vitals.readings().alarm.clone(), transfer.bytes_left()) {
            (Some(error), ..) => error.to_string(),
            (_, Some(alarm), _) => alarm,
            _ if stall >= FIRST_LINE_AFTER => format!("the store has not answered for {}", spoken(stall)),
            (.., left @ 1..) => format!("{} left to send", ByteSize(left)),
            _ if !missing.is_empty() => format!("it needs the share of {missing}"),
            _ => {
                "a save is still being written, or side files or another node's share are on their way".into()
            }
        }
    }
}
