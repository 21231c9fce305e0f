//! Runs any number of syncs, and perhaps a command, in one process. The command starts only when every
//! sync is ready, and the process ends only after the command has, and after a last upload.

mod child;
pub mod control;
mod following;
mod health;
mod lifecycle;
mod publishing;
mod signals;

use std::ffi::OsString;
use std::sync::Arc;

use futures::FutureExt;
use futures::future::{LocalBoxFuture, join, join_all};
use nix::sys::signal::Signal;
use tracing::{Instrument, Span};

use crate::config::{self, Direction, Settings, SyncSpec};
use crate::disk::state_dir::StateDir;
use crate::error::{Error, Kind, Result};
use crate::model::time::spoken;
use crate::repo::Repo;
use crate::transfer::Budget;
use child::Child;
pub use child::{TRAMPOLINE, exec_tethered, raise_descriptor_limit};
use lifecycle::{Ending, Lifecycle};
pub use publishing::boot_and_pod;
pub use signals::{Signals, exit_code_for};

/// Returns the exit code.
pub async fn run(settings: &Settings, syncs: &[SyncSpec], command: &[OsString]) -> Result<u8> {
    config::check_syncs(syncs)?;
    let mut signals = Signals::listen()?;
    let life = Arc::new(Lifecycle::new(settings, syncs, !command.is_empty()));
    let _health = match settings.listen {
        Some(address) => Some(health::serve(address, life.clone()).await?),
        None => None,
    };
    let (budget, mut repos, mut jobs) = (Budget::new(settings), Vec::new(), Vec::<LocalBoxFuture<()>>::new());
    for (index, sync) in syncs.iter().enumerate() {
        let repo = Repo::open(&sync.url, &sync.settings, budget.clone()).await?;
        let (state, life) = (Arc::new(StateDir::open(sync)?), &*life);
        repos.push(repo.clone());
        let job = match sync.direction {
            Direction::Publish => publishing::publish(life, index, repo, state).boxed_local(),
            Direction::Follow => following::follow(life, index, repo, state).boxed_local(),
        };
        jobs.push(
            job.map(move |outcome| life.leave(index, outcome)).instrument(span(sync, syncs)).boxed_local(),
        );
    }
    let (_, code) = join(join_all(jobs), supervise(&life, &mut signals, &repos, command)).await;
    match (code, life.failure()) {
        (Some(code @ 1..), Some(error)) => {
            tracing::error!("{error}");
            Ok(code)
        }
        (_, Some(error)) => Err(error),
        (code, None) => Ok(code.unwrap_or(0)),
    }
}

/// Says as much as it takes to tell this sync's log lines from the others'.
fn span(sync: &SyncSpec, all: &[SyncSpec]) -> Span {
    let has_twin = all.iter().filter(|other| other.direction == sync.direction).count() > 1;
    let dir = has_twin.then(|| tracing::field::debug(&sync.dir));
    match sync.direction {
        _ if all.len() == 1 => Span::none(),
        Direction::Publish => tracing::error_span!("publish", dir),
        Direction::Follow => tracing::error_span!("follow", dir),
    }
}

/// Decides when and how the syncs end. Returns the command's exit code, unless we stopped it.
async fn supervise(
    life: &Lifecycle,
    signals: &mut Signals,
    repos: &[Repo],
    command: &[OsString],
) -> Option<u8> {
    let (code, ending) = match await_ready(life, signals, repos).await {
        Ok(()) if command.is_empty() => (None, idle(life, signals).await),
        Ok(()) => run_command(life, signals, command).await,
        Err(signal) => (signal.filter(|_| !command.is_empty()).map(exit_code_for), Ending::Stopped),
    };
    life.end(ending);
    loop {
        tokio::select! {
            () = life.all_left() => return code,
            signal = signals.next_stop() => life.terminate(signal),
        }
    }
}

/// Fails with the signal that ended the wait, if one did.
async fn await_ready(life: &Lifecycle, signals: &mut Signals, repos: &[Repo]) -> Result<(), Option<Signal>> {
    tokio::select! {
        biased;
        () = life.failed() => Err(None),
        () = life.all_ready() => {
            tracing::info!("ready");
            Ok(())
        }
        signal = signals.next_stop() => {
            life.terminate(signal);
            Err(Some(signal))
        }
        waited = lifecycle::expiry(life.settings.timeout) => {
            let late = Error::new(Kind::TimedOut, format!("not ready after {}", spoken(waited))).remedy("see above for what it waited for, or raise --timeout");
            life.fail(repos.iter().find_map(|repo| repo.transfer.meter.blame()).unwrap_or(late));
            Err(None)
        }
    }
}

async fn idle(life: &Lifecycle, signals: &mut Signals) -> Ending {
    tokio::select! {
        () = life.failed() => {}
        () = life.all_finished() => {}
        signal = signals.next_stop() => life.terminate(signal),
    }
    Ending::Stopped
}

async fn run_command(life: &Lifecycle, signals: &mut Signals, command: &[OsString]) -> (Option<u8>, Ending) {
    let mut child = match Child::spawn(command, life.resume_from().as_deref()) {
        Ok(child) => child,
        Err(error) => {
            life.fail(error);
            return (None, Ending::Stopped);
        }
    };
    // Schedulers announce a preemption with other signals than SIGTERM too.
    let mut was_signalled = false;
    loop {
        tokio::select! {
            biased;
            signal = signals.next() => {
                was_signalled = true;
                child.forward(signal);
                if signals::is_stop(signal) {
                    life.terminated.cancel();
                }
            }
            exit = child.wait() => {
                let ending = match exit {
                    _ if exit.was_killed => Ending::Killed,
                    _ if exit.code == 0 && !was_signalled => Ending::Succeeded,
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
        }
    }
}
