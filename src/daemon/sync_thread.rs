//! Runs each sync as a task on a runtime of its own. A dead mount can hang any call, even the closing of a file, and it
//! then holds up only that sync's threads: the other syncs go on, and so does the handling of signals.

use std::sync::Arc;
use std::time::Duration;

use tokio::runtime::Runtime;
use tokio::sync::{mpsc, oneshot};
use tokio::time::timeout;
use tracing::{Instrument, Span};

use super::control;
use super::probes::Probe;
use crate::config::{Direction, Settings, SyncSpec};
use crate::disk::state_dir::StateDir;
use crate::error::{Error, Kind, Result};
use crate::model::start::StartKind;
use crate::repo::Repo;
use crate::session::{self, Control, Lifecycle};

/// The stack size of a main thread. An unoptimised build needs more than a thread's default.
const STACK_BYTES: usize = 8 * 1024 * 1024;
/// Renames that are under way may end, but a read that hangs must not hold up the exit.
const EXIT_PATIENCE: Duration = Duration::from_millis(500);

pub struct SyncThread {
    pub repo: Repo,
    pub probe: Arc<Probe>,
    /// The thread takes part in each run that is sent here, and exits when this is dropped.
    runs: mpsc::UnboundedSender<Arc<Lifecycle>>,
    exited: oneshot::Receiver<()>,
}

impl SyncThread {
    /// `index` is the sync's place among `all`.
    pub fn spawn(all: &[SyncSpec], index: usize, repo: Repo, state: Arc<StateDir>) -> Result<Self> {
        let failed = |cause| Error::new(Kind::Other, format!("cannot start threads: {cause}"));
        let (probe, span) =
            (Arc::new(Probe::new(&all[index], &state, &repo.transfer.vitals)), span(&all[index], all));
        let ((runs, lives), (on_exit, exited)) = (mpsc::unbounded_channel(), oneshot::channel());
        let (own_repo, own_probe) = (repo.clone(), probe.clone());
        let runtime = Runtime::new().map_err(failed)?;
        let thread = move || {
            runtime.block_on(Box::pin(take_part(lives, index, own_repo, &own_probe)).instrument(span));
            runtime.shutdown_timeout(EXIT_PATIENCE);
            drop(on_exit);
        };
        std::thread::Builder::new().stack_size(STACK_BYTES).spawn(thread).map_err(failed)?;
        Ok(Self { repo, probe, runs, exited })
    }

    pub fn start(&self, life: &Arc<Lifecycle>) {
        // If the thread is gone, its probe shows that.
        let _ = self.runs.send(life.clone());
    }

    pub async fn stop(self) {
        drop(self.runs);
        let _ = timeout(EXIT_PATIENCE * 2, self.exited).await;
    }
}

async fn take_part(
    mut lives: mpsc::UnboundedReceiver<Arc<Lifecycle>>,
    index: usize,
    mut repo: Repo,
    probe: &Probe,
) {
    let runs = async {
        while let Some(life) = lives.recv().await {
            let outcome = match probe.direction {
                Direction::Publish => publish(&life, index, &repo, &probe.state).await,
                Direction::Follow => session::follow(&life, index, &repo, &probe.state, |_| ()).await,
            };
            life.leave(index, outcome);
            repo.settings = Arc::new(Settings { require_empty: false, ..Settings::clone(&repo.settings) });
        }
    };
    tokio::select! {
        () = runs => {}
        never = probe.keep_testing() => match never {},
    }
}

async fn publish(life: &Lifecycle, index: usize, repo: &Repo, state: &Arc<StateDir>) -> Result<()> {
    let control =
        Control::new(repo, state, life.has_command.then_some(StartKind::BeforeTrainer), boot_and_pod())
            .await?;
    let _socket = control::serve(control.clone());
    session::publish(life, index, &control, true).await.map(drop)
}

/// A pod has a host name of its own, and keeps it when one of its containers restarts.
pub fn boot_and_pod() -> String {
    let boot = std::fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default();
    format!("{} {}", boot.trim(), nix::unistd::gethostname().unwrap_or_default().to_string_lossy())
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
