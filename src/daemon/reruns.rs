//! Decides whether everything starts again once the command has exited, and otherwise our exit code.

use std::time::Duration;

use nix::sys::signal::Signal;
use tokio::time::{Instant, timeout};

use super::signals::{Signals, exit_code_for};
use crate::error::Result;
use crate::publish::Ending;
use crate::publish::phase::RunEnd;
use crate::retry::Backoff;
use crate::session::Lifecycle;

/// A command that asks to run again sooner than this after its start gets a pause, which grows to this.
const BRIEF_RUN: Duration = Duration::from_secs(10);

pub struct Reruns {
    backoff: Backoff,
    started: Instant,
}

impl Default for Reruns {
    fn default() -> Self {
        Self { backoff: Backoff::up_to(BRIEF_RUN), started: Instant::now() }
    }
}

impl Reruns {
    /// Our exit code, from the command's; or `None`, after a pause, if all is to start again.
    pub async fn decide(
        &mut self,
        life: &Lifecycle,
        code: Option<u8>,
        signals: &mut Signals,
    ) -> Result<Option<u8>> {
        let code = match (code, life.failure()) {
            (Some(code @ 1..), Some(error)) => {
                error.log();
                return Ok(Some(code));
            }
            (_, Some(error)) => return Err(error),
            (code, None) => code.unwrap_or(0),
        };
        if self.started.elapsed() >= BRIEF_RUN {
            self.backoff.succeed();
        }
        if !life.runs_again()
            || life.terminated.is_cancelled()
            || timeout(self.backoff.fail(), signals.next_stop())
                .await
                .map(|signal| signals.stop(life, signal))
                .is_ok()
        {
            let was_preempted = life.has_command
                && !matches!(life.ended().await, RunEnd::Command { how: Ending::Succeeded, .. })
                && (code == 0 || life.terminated.is_cancelled());
            // To a scheduler 0 means that the job is done, although this trainer has only saved and stopped.
            let in_place_of_0 = (code == 0 && life.publishes_checkpoints())
                .then(|| exit_code_for(signals.during_command.unwrap_or(Signal::SIGTERM)));
            let preempted = life.settings.preempted_exit_code.or(in_place_of_0);
            return Ok(Some(preempted.filter(|_| was_preempted).unwrap_or(code)));
        }
        tracing::info!("running the command again");
        self.started = Instant::now();
        Ok(None)
    }
}
