//! What others may ask of a publishing sync, through all its starts. At most one trainer under `exec` is attended at a
//! time, so no restore happens under one.

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::sync::{Notify, watch};
use tokio::time::{sleep, timeout};

use crate::disk::state_dir::StateDir;
use crate::disk::{self, blocking, presence};
use crate::error::{Error, Kind, Result};
use crate::model::start::StartKind;
use crate::publish::{Handle, Trainer, TrainerState};
use crate::repo::Repo;

/// How long the end of one trainer's connection, or our last word on it, may take to arrive.
const HANDOVER: Duration = Duration::from_secs(2);
const BETWEEN_LOOKS: Duration = Duration::from_millis(100);

pub struct Control {
    pub repo: Repo,
    pub state: Arc<StateDir>,
    pub trainer: Trainer,
    /// Tells this boot and pod from any other.
    pub(super) boot: String,
    pub(super) first_start: StartKind,
    /// `None` while the publisher is starting. The path is the one to resume from.
    ready: watch::Sender<Option<(Handle, Option<PathBuf>)>>,
    restores: Notify,
    /// Locked for as long as an `exec` is attended.
    attended: tokio::sync::Mutex<()>,
    /// That `exec` has been told to stop, or its trainer has exited.
    is_exec_ending: AtomicBool,
    /// How many processes its launcher has.
    ranks: Mutex<Option<u64>>,
    failure: watch::Sender<Option<Error>>,
}

/// What an `exec` says as it connects.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct ExecArrival {
    /// Its trainer is about to start. Otherwise it has lost its connection, and its trainer runs on.
    pub restores: bool,
    #[serde(rename = "distrusts_quiet")]
    pub is_stopping: bool,
    /// How many processes the trainer has. Only `exec` sees the launcher that says so.
    pub ranks: Option<u64>,
    /// The directory's inode, since it may be mounted under another path in the container of `exec`.
    pub inode: Option<u64>,
}

/// Dropping it without `leave` means that we have lost the trainer.
pub struct Attended<'a> {
    control: &'a Control,
    _only_one: tokio::sync::MutexGuard<'a, ()>,
}

impl Attended<'_> {
    pub async fn leave(self) {
        self.control.trainer.set_unless_ended(TrainerState::Lost);
        self.control.record_attendance(self.control.trainer.state().may_be_killed()).await;
    }
}

impl Drop for Attended<'_> {
    fn drop(&mut self) {
        self.control.trainer.set_unless_ended(TrainerState::Lost);
    }
}

impl Control {
    /// `start` is `None` for a sidecar, which goes by whether it has run in this `boot` before.
    pub async fn new(
        repo: &Repo,
        state: &Arc<StateDir>,
        start: Option<StartKind>,
        boot: String,
    ) -> Result<Arc<Self>> {
        let (ledger, path) = (state.ledger(), state.path.clone());
        let start = start.unwrap_or(if ledger.boot.as_ref() == Some(&boot) {
            StartKind::Restart
        } else {
            StartKind::FirstInBoot
        });
        let has_exited = blocking(move || Ok(presence::has_exited(&path))).await?;
        let (ready, restores, attended, is_exec_ending, failure) = Default::default();
        Ok(Arc::new(Self {
            repo: repo.clone(),
            state: state.clone(),
            trainer: Trainer::at_start(start, &ledger, has_exited),
            boot,
            first_start: start,
            ranks: Mutex::new(ledger.ranks.filter(|_| start == StartKind::Restart && ledger.attended)),
            ready,
            restores,
            attended,
            is_exec_ending,
            failure,
        }))
    }

    pub(super) fn ranks(&self) -> Option<u64> {
        *self.ranks.lock()
    }

    /// A command whose ckpt-sync was killed has some seconds to end, and may save in them.
    pub(super) async fn outlast_earlier_command(&self) {
        if self.has_earlier_command().await {
            tracing::info!("waiting for an earlier command in {:?} to end", self.state.dir);
        }
        while self.has_earlier_command().await {
            sleep(BETWEEN_LOOKS).await;
        }
    }

    async fn has_earlier_command(&self) -> bool {
        let path = self.state.path.clone();
        blocking(move || Ok(presence::is_shown(&path))).await.unwrap_or(false)
    }

    pub(super) fn open(&self, handle: Handle, resume_from: Option<PathBuf>) {
        self.ready.send_replace(Some((handle, resume_from)));
    }

    pub fn is_ready(&self) -> bool {
        self.ready.borrow().is_some()
    }

    pub async fn when_ready(&self) -> (Handle, Option<PathBuf>) {
        let mut ready = self.ready.subscribe();
        loop {
            if let Some(ready) = ready.borrow_and_update().clone() {
                return ready;
            }
            // The sender is ours, so the channel cannot close.
            let _ = ready.changed().await;
        }
    }

    pub(super) async fn restore_asked(&self) {
        self.restores.notified().await;
    }

    pub fn note_exec_ending(&self) {
        self.is_exec_ending.store(true, Relaxed);
    }

    /// A trainer that is stopped together with us has a last save to hand over. One that runs on is not waited for.
    pub(super) async fn outlast_ending_exec(&self) {
        if timeout(HANDOVER, self.attended.lock()).await.is_err() && self.is_exec_ending.load(Relaxed) {
            tracing::info!("waiting for the trainer under `exec` to stop");
            drop(self.attended.lock().await);
        }
    }

    /// Notes in the ledger whether a trainer runs under `exec`, in case we restart and miss its death.
    async fn record_attendance(&self, attended: bool) {
        let (path, ranks) = (self.state.path.clone(), self.ranks());
        disk::best_effort(move || presence::forget_exit(&path)).await;
        let recorded = self.state.record(|ledger| (ledger.attended, ledger.ranks) = (attended, ranks)).await;
        recorded.unwrap_or_else(|error| tracing::warn!("{error}"));
    }

    /// Also returns the checkpoint that its trainer is to resume from.
    pub async fn attend(&self, arrival: ExecArrival) -> Result<(Attended<'_>, Option<PathBuf>)> {
        if self.first_start == StartKind::BeforeTrainer {
            return Err(Error::new(Kind::Usage, "this publisher runs a command of its own")
                .remedy("start it without `-- CMD`"));
        }
        let _only_one = self.await_turn(arrival.restores).await?;
        *self.ranks.lock() = arrival.ranks;
        if arrival.restores && !self.is_fresh_from_barrier(&self.when_ready().await.0) {
            self.ready.send_replace(None);
            self.restores.notify_one();
        }
        let (_, resume_from) = self.when_ready().await;
        self.state
            .record(|ledger| ledger.membership.iter_mut().for_each(|own| own.has_run_trainer = true))
            .await?;
        if arrival.restores {
            self.is_exec_ending.store(false, Relaxed);
            self.trainer.set(TrainerState::NotStarted);
        }
        self.trainer.set_unless_ended(if arrival.is_stopping {
            TrainerState::Stopping
        } else {
            TrainerState::Running
        });
        self.record_attendance(true).await;
        Ok((Attended { control: self, _only_one }, resume_from))
    }

    /// Whether no trainer has started since all the nodes restored. Another restore would restart the others'.
    fn is_fresh_from_barrier(&self, handle: &Handle) -> bool {
        self.state.ledger().membership.as_ref().is_some_and(|own| !own.has_run_trainer)
            && !handle.superseded().is_cancelled()
    }

    /// Resolves once the other nodes of the job start anew.
    pub async fn superseded(&self) {
        let mut ready = self.ready.subscribe();
        loop {
            let token =
                ready.borrow_and_update().as_ref().map(|(handle, _)| handle.superseded()).unwrap_or_default();
            if token.run_until_cancelled(ready.changed()).await.is_none() {
                return;
            }
        }
    }

    /// A trainer that still runs is either ending, or about to come back.
    async fn await_turn(&self, is_new: bool) -> Result<tokio::sync::MutexGuard<'_, ()>> {
        loop {
            let turn = timeout(HANDOVER, self.attended.lock()).await.map_err(|_| {
                Error::new(
                    Kind::LeaseHeld,
                    format!("another `ckpt-sync exec` is running a trainer in {:?}", self.state.dir),
                )
                .remedy("put `exec` around the launcher, not around each rank")
            })?;
            if !is_new || !self.has_earlier_command().await {
                return Ok(turn);
            }
            drop(turn);
            sleep(BETWEEN_LOOKS).await;
        }
    }

    pub async fn failed(&self) -> Option<Error> {
        self.failure.subscribe().wait_for(Option::is_some).await.ok()?.clone()
    }

    /// Tells an attending trainer that its work can no longer be published.
    pub(super) async fn fail(&self, error: &Error) {
        self.failure.send_replace(Some(error.clone()));
        drop(timeout(HANDOVER, self.attended.lock()).await);
    }
}
