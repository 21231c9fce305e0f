//! What a publisher and its socket share. At most one trainer attends at a time, so no restore happens
//! under one, and once one has died nothing that rests on quiet is committed until the next restore.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::{Notify, watch};
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;

use super::client::Remote;
use super::{Arrival, EXITED, Welcome, inode};
use crate::disk::presence;
use crate::disk::state_dir::StateDir;
use crate::error::{Error, Kind, Result};
use crate::publish::{Flush, Flushed, Handle, Leaseless, MemberHandle};
use crate::repo::Repo;

/// How long the end of one trainer's connection, or our last word on it, may take to arrive.
const HANDOVER: Duration = Duration::from_secs(2);

const BETWEEN_LOOKS: Duration = Duration::from_millis(100);

#[derive(Clone)]
pub enum Flusher {
    Publisher(Handle),
    Leaseless(Leaseless),
    Member(MemberHandle),
    /// A publisher in another process.
    Remote(Arc<Remote>),
}

impl Flusher {
    pub async fn flush(&self, flush: Flush) -> Result<Flushed> {
        match self {
            Self::Publisher(handle) => handle.flush(flush).await,
            Self::Leaseless(sync) => sync.flush(flush).await,
            Self::Member(handle) => handle.flush(flush).await,
            Self::Remote(remote) => remote.last_flush(flush).await,
        }
    }

    pub fn distrust_quiet(&self, distrusts: bool) {
        match self {
            Self::Publisher(handle) => handle.distrust_quiet(distrusts),
            Self::Leaseless(sync) => sync.distrust_quiet(distrusts),
            Self::Member(handle) => handle.distrust_quiet(distrusts),
            Self::Remote(remote) => remote.distrust_quiet(distrusts),
        }
    }

    /// With side files alone there is no save to see, so it never resolves.
    pub async fn await_save(&self, asked_ns: i64) {
        match self {
            Self::Publisher(handle) => handle.await_save(asked_ns).await,
            Self::Leaseless(_) => std::future::pending().await,
            Self::Member(handle) => handle.await_save(asked_ns).await,
            Self::Remote(remote) => remote.await_save(asked_ns).await,
        }
    }

    pub fn has_checkpoints(&self) -> bool {
        match self {
            Self::Publisher(_) | Self::Member(_) => true,
            Self::Leaseless(_) => false,
            Self::Remote(remote) => remote.has_checkpoints(),
        }
    }

    /// It is cancelled once the other nodes of the job start anew.
    pub fn outlived(&self) -> CancellationToken {
        match self {
            Self::Publisher(handle) => handle.outlived.clone(),
            Self::Member(handle) => handle.outlived.clone(),
            Self::Leaseless(_) | Self::Remote(_) => CancellationToken::new(),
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
    repo: Repo,
    has_command: bool,
    /// `None` while the publisher is starting. The path is the one to resume from.
    ready: watch::Sender<Option<(Flusher, Option<PathBuf>)>>,
    restores: Notify,
    seat: tokio::sync::Mutex<()>,
    trainer: Mutex<Trainer>,
    ranks: Mutex<Option<u64>>,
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
            self.desk.distrust_quiet(true);
        }
        self.desk.now().iter().for_each(|flusher| flusher.note_trainer(false));
    }
}

impl Desk {
    pub fn new(state: &Arc<StateDir>, repo: &Repo, has_command: bool, boot: &str) -> Arc<Self> {
        let ledger = state.ledger();
        let restarts_alone = !has_command && ledger.boot.as_deref() == Some(boot);
        let has_exited = state.path.join(EXITED).exists();
        let trainer = Trainer {
            // A trainer that is alive will say so.
            distrusts_quiet: restarts_alone && ledger.attended && !has_exited,
            is_unaccounted: restarts_alone && ledger.interrupted && !has_exited,
            is_ending: false,
        };
        Arc::new(Self {
            state: state.clone(),
            repo: repo.clone(),
            has_command,
            ready: watch::Sender::new(None),
            restores: Notify::new(),
            seat: Default::default(),
            trainer: Mutex::new(trainer),
            ranks: Mutex::new(ledger.ranks.filter(|_| restarts_alone && ledger.attended)),
            failure: watch::Sender::new(None),
        })
    }

    pub fn ranks(&self) -> Option<u64> {
        *self.ranks.lock()
    }

    /// A command whose ckpt-sync was killed has some seconds to end, and may save in them.
    pub async fn outlast_earlier_trainer(&self) {
        if presence::is_shown(&self.state.path) {
            tracing::info!("waiting for an earlier command in {:?} to end", self.state.dir);
        }
        while presence::is_shown(&self.state.path) {
            sleep(BETWEEN_LOOKS).await;
        }
    }

    pub fn open(&self, flusher: Flusher, resume_from: Option<PathBuf>) {
        self.ready.send_replace(Some((flusher, resume_from)));
    }

    /// The publisher is starting anew.
    pub fn close(&self) {
        self.ready.send_replace(None);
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
        let _ = std::fs::remove_file(self.state.path.join(EXITED));
        let ranks = self.ranks();
        if let Err(error) =
            self.state.record(|ledger| (ledger.attended, ledger.ranks) = (attended, ranks)).await
        {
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

    pub(super) async fn attend(&self, arrival: Arrival) -> Result<(Seat<'_>, Welcome)> {
        if self.has_command {
            return Err(Error::new(Kind::Usage, "this publisher runs a command of its own")
                .remedy("start it without `-- CMD`"));
        }
        if arrival.restores && arrival.inode != inode(&self.state.dir) {
            return Err(Error::new(
                Kind::Usage,
                format!("that is not the publisher's directory, which it calls {:?}", self.state.dir),
            )
            .remedy("give `exec` the same directory or volume"));
        }
        let _held = self.take_seat(arrival.restores).await?;
        *self.ranks.lock() = arrival.ranks;
        if arrival.restores && !self.is_fresh_from_barrier(&self.when_ready().await.0) {
            self.close();
            self.restores.notify_one();
        }
        let (flusher, resume_from) = self.when_ready().await;
        self.state.record(|ledger| ledger.seat.iter_mut().for_each(|seat| seat.is_used = true)).await?;
        flusher.note_trainer(true);
        self.distrust_quiet(arrival.distrusts_quiet);
        self.record_attendance(true).await;
        let welcome = Welcome {
            resume_from: resume_from.and_then(|path| Some(path.strip_prefix(&self.state.dir).ok()?.into())),
            has_checkpoints: self.repo.settings.has_checkpoints(),
            unused: self.repo.settings.of_command(),
        };
        Ok((Seat { desk: self, _held, has_left: false }, welcome))
    }

    /// Whether no trainer has started since all the nodes restored. Another restore would restart the others'.
    fn is_fresh_from_barrier(&self, flusher: &Flusher) -> bool {
        self.state.ledger().seat.as_ref().is_some_and(|seat| !seat.is_used)
            && !flusher.outlived().is_cancelled()
    }

    /// Resolves once the other nodes of the job start anew.
    pub(super) async fn outlived(&self) {
        let mut ready = self.ready.subscribe();
        loop {
            let token =
                ready.borrow_and_update().as_ref().map(|(flusher, _)| flusher.outlived()).unwrap_or_default();
            if token.run_until_cancelled(ready.changed()).await.is_none() {
                return;
            }
        }
    }

    /// A trainer that still runs is either ending, or about to come back for its seat.
    async fn take_seat(&self, is_new: bool) -> Result<tokio::sync::MutexGuard<'_, ()>> {
        loop {
            let seat = timeout(HANDOVER, self.seat.lock()).await.map_err(|_| {
                Error::new(
                    Kind::LeaseHeld,
                    format!("another `ckpt-sync exec` is running a trainer in {:?}", self.state.dir),
                )
                .remedy("put `exec` around the launcher, not around each rank")
            })?;
            if !is_new || !presence::is_shown(&self.state.path) {
                return Ok(seat);
            }
            drop(seat);
            sleep(BETWEEN_LOOKS).await;
        }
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
