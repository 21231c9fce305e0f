//! Runs any number of syncs, and perhaps a command, in one process. The command starts only when every
//! sync is ready, and the process ends only after the command has, and after a last upload.

mod child;
pub mod control;
mod drain;
mod exec;
mod following;
mod health;
#[cfg_attr(not(target_os = "linux"), path = "keeper_fallback.rs")]
mod keeper;
mod lifecycle;
mod metrics;
#[cfg(target_os = "linux")]
mod orphans;
mod probes;
#[cfg_attr(not(target_os = "linux"), expect(dead_code, reason = "most of it serves the keeper"))]
mod processes;
mod publishing;
mod signals;
mod stalls;
mod supervisor;
mod systemd;

use std::ffi::OsString;
use std::sync::Arc;
use std::time::Duration;

use futures::FutureExt;
use futures::future::{join, join_all};
use nix::sys::signal::Signal;
use tokio::sync::watch;
use tokio::time::{Instant, timeout};
use tracing::{Instrument, Span};

use crate::config::{self, Direction, Settings, SyncSpec};
use crate::disk::state_dir::StateDir;
use crate::error::Result;
use crate::retry::Backoff;
use crate::session;
use crate::side::inputs::Inputs;
use crate::transfer::Budget;
pub use child::{CommandSetup, TRAMPOLINE, raise_descriptor_limit, run_under_init};
pub use exec::exec;
pub use keeper::unblock_signals;
use lifecycle::{Ending, Lifecycle};
use probes::Probe;
pub use publishing::boot_and_pod;
pub use signals::Signals;
use signals::exit_code_for;
use supervisor::Supervisor;

/// A command that asks to run again sooner than this after its start gets a pause, which grows to this.
const BRIEF_RUN: Duration = Duration::from_secs(10);

/// Returns the exit code. There is at least one sync.
pub async fn run(settings: &Settings, syncs: &[SyncSpec], command: &[OsString]) -> Result<u8> {
    config::check_syncs(syncs)?;
    let mut signals = Signals::listen()?;
    let new_life = || Arc::new(Lifecycle::new(settings, syncs, !command.is_empty()));
    let lives = watch::Sender::new(new_life());

    let (mut repos, mut states) = (Vec::new(), Vec::new());
    for (sync, budget) in syncs.iter().zip(Budget::for_syncs(settings, syncs.len())) {
        let mut repo = session::open(&sync.url, &sync.settings, budget).await?;
        repo.share_locks_with(&repos);
        repos.push(repo);
        states.push(Arc::new(StateDir::open(sync)?));
    }
    let probe = |(index, sync): (usize, _)| Probe::new(sync, &states[index], &repos[index].transfer.vitals);
    let probes: Arc<[_]> = syncs.iter().enumerate().map(probe).collect();
    let _health = match settings.listen {
        Some(address) => Some(health::serve(address, lives.subscribe(), probes.clone()).await?),
        None => None,
    };
    let _systemd = systemd::serve(lives.subscribe(), probes.clone());
    let Some(first) = repos.first() else { return Ok(0) };
    let (inputs, mut reruns) = (Inputs::open(settings, &first.transfer).await?, Reruns::default());
    loop {
        let life = &*lives.borrow().clone();
        let jobs = syncs.iter().enumerate().map(|(index, sync)| {
            let (repo, state) = (repos[index].clone(), states[index].clone());
            let job = match sync.direction {
                Direction::Publish => publishing::publish(life, index, repo, state).boxed_local(),
                Direction::Follow => following::follow(life, index, repo, state).boxed_local(),
            };
            job.map(move |outcome| life.leave(index, outcome)).instrument(span(sync, syncs))
        });
        let supervisor = Supervisor {
            life,
            signals: &mut signals,
            repos: &repos,
            states: &states,
            inputs: &inputs,
            command,
        };
        let stalls = syncs
            .iter()
            .zip(&repos)
            .map(|(sync, repo)| stalls::watch(repo, sync.direction).instrument(span(sync, syncs)));
        let code = tokio::select! {
            _ = join_all(stalls) => None,
            (_, code) = join(join_all(jobs), supervisor.run()) => code,
            _ = join_all(probes.iter().map(Probe::keep_testing)) => None,
        };
        if let Some(code) = reruns.decide(life, code, &mut signals).await? {
            return Ok(code);
        }
        for repo in &mut repos {
            repo.settings = Arc::new(Settings { require_empty: false, ..Settings::clone(&repo.settings) });
        }
        lives.send_replace(new_life());
    }
}

struct Reruns {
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
    async fn decide(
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
                .map(|signal| life.terminate(signal))
                .is_ok()
        {
            let was_preempted = life.has_command
                && life.ended().await != Ending::Succeeded
                && (code == 0 || life.terminated.is_cancelled());
            // To a scheduler 0 means that the job is done, although this trainer has only saved and stopped.
            let in_place_of_0 = (code == 0 && life.publishes_checkpoints())
                .then(|| exit_code_for(life.signal().unwrap_or(Signal::SIGTERM)));
            let preempted = life.settings.preempted_exit_code.or(in_place_of_0);
            return Ok(Some(preempted.filter(|_| was_preempted).unwrap_or(code)));
        }
        tracing::info!("running the command again");
        self.started = Instant::now();
        Ok(None)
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
