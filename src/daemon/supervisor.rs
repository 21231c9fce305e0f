//! Decides when and how the syncs end. The command starts only when every sync is ready and the inputs are
//! in, and a stop that the command can save for is put off until that save is complete.

use std::ffi::OsString;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use nix::sys::signal::Signal;

use super::child::Child;
use super::drain::keep_saying;
use super::lifecycle::{self, Ending, Lifecycle};
use super::signals::{self, Signals, exit_code_for};
use crate::disk::state_dir::StateDir;
use crate::error::{Error, Kind};
use crate::model::time::{self, spoken};
use crate::repo::Repo;
use crate::side::inputs::Inputs;

/// How long the command has to save where no sync could see that save, and `save_timeout` is not set.
const UNSEEN_SAVE_TIME: Duration = Duration::from_secs(20);

pub struct Supervisor<'a> {
    pub life: &'a Lifecycle,
    pub signals: &'a mut Signals,
    pub repos: &'a [Repo],
    pub states: &'a [Arc<StateDir>],
    pub inputs: &'a Inputs,
    pub command: &'a [OsString],
}

impl Supervisor<'_> {
    /// Returns the command's exit code, unless we stopped it.
    pub async fn run(mut self) -> Option<u8> {
        let (code, ending) = match self.await_ready().await {
            Ok(()) if self.command.is_empty() => (None, self.idle().await),
            Ok(()) => self.run_command().await,
            Err(signal) => (signal.filter(|_| !self.command.is_empty()).map(exit_code_for), Ending::Stopped),
        };
        let life = self.life;
        let asks_again =
            code.map_or(life.outlived.is_cancelled(), |code| life.settings.rerun_on.contains(&code));
        life.end(ending, asks_again && !life.terminated.is_cancelled());
        loop {
            tokio::select! {
                () = life.all_left() => return code,
                signal = self.signals.next_stop() => life.terminate(signal),
            }
        }
    }

    /// Fails with the signal that ended the wait, if one did.
    async fn await_ready(&mut self) -> Result<(), Option<Signal>> {
        let life = self.life;
        // A trainer writes some of a worker's inputs, so they are fetched last; a publisher's can be missed early.
        let prepared = async {
            if life.has_only_publishers() {
                self.inputs
                    .check()
                    .await
                    .or_else(|error| if error.kind == Kind::Usage { Err(error) } else { Ok(()) })?;
            }
            life.let_syncs_start();
            life.syncs_ready().await;
            self.inputs.fetch(self.states).await
        };
        tokio::select! {
            biased;
            () = life.failed() => Err(None),
            prepared = prepared => prepared.map(|()| {
                life.report_inputs();
                tracing::info!("ready");
            }).map_err(|error| {
                life.fail(error);
                None
            }),
            signal = self.signals.next_stop() => {
                life.terminate(signal);
                Err(Some(signal))
            }
            waited = lifecycle::expiry(life.settings.timeout) => {
                let late = Error::new(Kind::TimedOut, format!("not ready after {}", spoken(waited))).remedy("see above for what it waited for, or raise --timeout");
                life.fail(self.repos.iter().find_map(|repo| repo.transfer.meter.blame()).or(self.inputs.blame()).unwrap_or(late));
                Err(None)
            }
        }
    }

    async fn idle(&mut self) -> Ending {
        tokio::select! {
            () = self.life.failed() => {}
            () = self.life.all_finished() => {}
            signal = self.signals.next_stop() => self.life.terminate(signal),
        }
        Ending::Stopped
    }

    async fn run_command(&mut self) -> (Option<u8>, Ending) {
        let (life, settings) = (self.life, &self.life.settings);
        let mut child = match Child::spawn(self.command, life) {
            Ok(child) => child,
            Err(error) => {
                life.fail(error);
                return (None, Ending::Stopped);
            }
        };
        let mut is_saving = false;
        let mut saved = pin!(await_save(life));
        let mut waiting = pin!(async {
            life.stopping.cancelled().await;
            keep_saying(|| "the command and all that it started to exit; Ctrl-C quits".into()).await
        });
        loop {
            tokio::select! {
                biased;
                signal = self.signals.next() => {
                    // Schedulers announce a preemption with other signals than SIGTERM too.
                    if signal != Signal::SIGWINCH {
                        life.note_signal(signal);
                    }
                    match settings.save_signal.filter(|_| signal == Signal::SIGTERM) {
                        // A scheduler that repeats itself must not cut the save short.
                        Some(_) if is_saving => {}
                        Some(save) if !life.terminated.is_cancelled() => {
                            tracing::info!("sending {save}, and waiting for the command to save");
                            life.ask_for_save(time::now_nanos() - time::CLOCK_TICKS.as_nanos() as i64);
                            is_saving = true;
                            child.signal(save);
                        }
                        _ => {
                            if signals::is_stop(signal) {
                                life.stopping.cancel();
                            }
                            child.forward(signal);
                        }
                    }
                    if signals::is_stop(signal) {
                        life.terminate(signal);
                    }
                }
                () = life.aborted.cancelled() => {
                    child.begin_to_stop();
                    return (Some(exit_code_for(Signal::SIGINT)), Ending::Killed);
                }
                exit = child.wait() => {
                    let ending = match exit {
                        _ if exit.was_killed => Ending::Killed,
                        _ if exit.code == 0 && life.signal().is_none() => Ending::Succeeded,
                        _ => Ending::Exited,
                    };
                    tracing::info!("the command exited with code {}", exit.code);
                    return (Some(exit.code), ending);
                }
                () = life.failed() => {
                    tracing::warn!("stopping the command, since its checkpoints can no longer be published");
                    child.stop().await;
                    return (None, Ending::Killed);
                }
                () = life.outlived.cancelled(), if !life.terminated.is_cancelled() => {
                    tracing::warn!("stopping the command, since the job's nodes are starting anew");
                    child.stop().await;
                    return (None, Ending::Killed);
                }
                () = &mut saved, if is_saving => {
                    is_saving = false;
                    life.stopping.cancel();
                    child.signal(Signal::SIGTERM);
                }
                never = &mut waiting => match never {},
            }
        }
    }
}

/// Resolves when the command, which has just been told to save, is to be stopped.
async fn await_save(life: &Lifecycle) {
    let limit = life.settings.save_timeout.or((!life.publishes_checkpoints()).then_some(UNSEEN_SAVE_TIME));
    tokio::select! {
        () = life.all_saved() => tracing::info!("the command has saved; stopping it"),
        never = keep_saying(|| "the command to save; --save-timeout sets a limit".into()) => match never {},
        waited = lifecycle::expiry(limit) => tracing::warn!(
            "no save came within {}; stopping the command. To fix: raise --save-timeout, and the grace period",
            spoken(waited)
        ),
    }
}
