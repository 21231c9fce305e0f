//! What a publisher and its socket share. At most one trainer attends at a time, so no restore happens
//! under one, and once one has died nothing that rests on quiet is committed until the next restore.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::{Notify, watch};
use tokio::time::timeout;

use super::Remote;
use crate::disk::state_dir::StateDir;
use crate::error::{Error, Kind, Result};
use crate::publish::{Flush, Flushed, Handle, Leaseless};

/// How long the end of one trainer's connection, or our last word on it, may take to arrive.
const HANDOVER: Duration = Duration::from_secs(2);

#[derive(Clone)]
pub enum Flusher {
    Publisher(Handle),
    Leaseless(Leaseless),
    /// A publisher in another process.
    Remote(Arc<Remote>),
}

impl Flusher {
    pub async fn flush(&self, flush: Flush) -> Result<Flushed> {
        match self {
            Self::Publisher(handle) => handle.flush(flush).await,
            Self::Leaseless(sync) => sync.flush(flush).await,
            Self::Remote(remote) => remote.last_flush(flush).await,
        }
    }

    pub fn distrust_quiet(&self, distrusts: bool) {
        match self {
            Self::Publisher(handle) => handle.distrust_quiet(distrusts),
            Self::Leaseless(sync) => sync.distrust_quiet(distrusts),
            Self::Remote(remote) => remote.distrust_quiet(distrusts),
        }
    }

    /// With side files alone there is no save to see, so it never resolves.
    pub async fn await_save(&self, asked_ns: i64) {
        match self {
            Self::Publisher(handle) => handle.await_save(asked_ns).await,
            Self::Leaseless(_) => std::future::pending().await,
            Self::Remote(remote) => remote.await_save(asked_ns).await,
        }
    }

    fn note_trainer(&self, runs: bool) {
        if let Self::Publisher(handle) = self {
            handle.note_trainer(runs);
        }
    }
}

#[derive(Default)]
struct Trainer {
    distrusts_quiet: bool,
    /// One may have run here while we were not watching, or have left half a save.
    is_unaccounted: bool,
    /// It has been told to stop, or has exited.
    is_ending: bool,
}

pub struct Desk {
    pub(super) state: Arc<StateDir>,
    has_command: bool,
    /// `None` while the publisher is starting. The path is the one to resume from.
    ready: watch::Sender<Option<(Flusher, Option<PathBuf>)>>,
    restores: Notify,
    seat: tokio::sync::Mutex<()>,
    trainer: Mutex<Trainer>,
    failure: watch::Sender<Option<Error>>,
}

/// A trainer's attendance. Dropping it without `leave` means that the trainer has died.
pub(super) struct Seat<'a> {
    desk: &'a Desk,
    _held: tokio::sync::MutexGuard<'a, ()>,
    has_left: bool,
}

impl Seat<'_> {
    pub async fn leave(mut self) {
        self.has_left = true;
        self.desk.record_attendance(self.desk.distrusts_quiet()).await;
    }
}

impl Drop for Seat<'_> {
    fn drop(&mut self) {
        if !self.has_left {
            tracing::warn!("the trainer under `exec` is gone, perhaps in the middle of a save");
            self.desk.distrust_quiet(true);
        }
        self.desk.now().iter().for_each(|flusher| flusher.note_trainer(false));
    }
}

impl Desk {
    pub fn new(state: &Arc<StateDir>, has_command: bool, boot: &str) -> Arc<Self> {
        let ledger = state.ledger();
        let restarts_alone = !has_command && ledger.boot.as_deref() == Some(boot);
        // A trainer that is alive will say so.
        let trainer = Trainer {
            distrusts_quiet: restarts_alone && ledger.attended,
            is_unaccounted: restarts_alone && ledger.interrupted,
            is_ending: false,
        };
        Arc::new(Self {
            state: state.clone(),
            has_command,
            ready: watch::Sender::new(None),
            restores: Notify::new(),
            seat: Default::default(),
            trainer: Mutex::new(trainer),
            failure: watch::Sender::new(None),
        })
    }

    pub fn open(&self, flusher: Flusher, resume_from: Option<PathBuf>) {
        self.ready.send_replace(Some((flusher, resume_from)));
    }

    pub(super) fn now(&self) -> Option<Flusher> {
        self.ready.borrow().as_ref().map(|(flusher, _)| flusher.clone())
    }

    pub(super) async fn when_ready(&self) -> (Flusher, Option<PathBuf>) {
        let mut ready = self.ready.subscribe();
        loop {
            if let Some(ready) = ready.borrow_and_update().clone() {
                return ready;
            }
            // The sender is ours, so the channel cannot close.
            let _ = ready.changed().await;
        }
    }

    /// Resolves when a trainer is about to start, and the publisher is to start anew for it.
    pub async fn restore_asked(&self) {
        self.restores.notified().await;
    }

    pub fn distrusts_quiet(&self) -> bool {
        self.trainer.lock().distrusts_quiet
    }

    pub fn is_attended(&self) -> bool {
        self.seat.try_lock().is_err()
    }

    pub(super) fn note_ending(&self) {
        self.trainer.lock().is_ending = true;
    }

    /// A trainer that is stopped together with us has a last save to hand over. One that runs on is not waited for.
    pub async fn outlast_ending_trainer(&self) {
        if timeout(HANDOVER, self.seat.lock()).await.is_err() && self.trainer.lock().is_ending {
            tracing::info!("waiting for the trainer under `exec` to stop");
            drop(self.seat.lock().await);
        }
    }

    /// For a publisher that restarts, and so misses the trainer's death.
    async fn record_attendance(&self, attended: bool) {
        if let Err(error) = self.state.record(|ledger| ledger.attended = attended).await {
            tracing::warn!("{error}");
        }
    }

    /// Says whether no save can have been cut short, and forgets it: a restore follows.
    pub fn settle_accounts(&self) -> bool {
        let Trainer { distrusts_quiet, is_unaccounted, .. } = std::mem::take(&mut *self.trainer.lock());
        !distrusts_quiet && !is_unaccounted
    }

    pub(super) fn distrust_quiet(&self, distrusts: bool) {
        self.trainer.lock().distrusts_quiet = distrusts;
        self.now().iter().for_each(|flusher| flusher.distrust_quiet(distrusts));
    }

    pub(super) fn note_last_flush(&self, flushed: &Flushed) {
        self.trainer.lock().is_unaccounted = flushed.unfinished.is_some();
    }

    pub(super) async fn attend(&self, restores: bool) -> Result<(Seat<'_>, Option<PathBuf>)> {
        if self.has_command {
            return Err(Error::new(Kind::Usage, "this publisher runs a command of its own")
                .remedy("start it without `-- CMD`"));
        }
        let _held = timeout(HANDOVER, self.seat.lock()).await.map_err(|_| {
            Error::new(
                Kind::LeaseHeld,
                format!("another `ckpt-sync exec` is running a trainer in {:?}", self.state.dir),
            )
            .remedy("put `exec` around the launcher, not around each rank")
        })?;
        if restores {
            self.when_ready().await;
            self.ready.send_replace(None);
            self.restores.notify_one();
        }
        let (flusher, resume_from) = self.when_ready().await;
        flusher.note_trainer(true);
        self.record_attendance(true).await;
        Ok((Seat { desk: self, _held, has_left: false }, resume_from))
    }

    pub(super) async fn failed(&self) -> Option<Error> {
        self.failure.subscribe().wait_for(Option::is_some).await.ok()?.clone()
    }

    /// Tells an attending trainer that its work can no longer be published.
    pub async fn fail(&self, error: &Error) {
        self.failure.send_replace(Some(error.clone()));
        drop(timeout(HANDOVER, self.seat.lock()).await);
    }
}
