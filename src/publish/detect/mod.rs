//! Watches the directory while uploads run, and keeps the newest complete checkpoint pinned until the
//! publisher takes it or a newer one replaces it. Every scan has a ticket, so a caller can wait for
//! one that began after it asked.

mod scanner;

use std::collections::HashSet;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use tokio::sync::{Notify, watch};
use tokio_util::task::AbortOnDropHandle;
use tracing::Instrument;

use super::flush::Flushed;
use super::pin::Pinned;
use super::vet::Lens;
use crate::disk::state_dir::StateDir;
use crate::error::Error;
use crate::layout::{Checkpoint, Layout};
use crate::model::digest::Digest;
use crate::model::node::Stamp;
use crate::side::Offer;
use crate::vitals::Vitals;
use scanner::Scanner;

#[derive(Clone, Default)]
pub struct Sighting {
    pub ticket: u64,
    pub ready: bool,
    /// The local `.finished`, if it was there before the scan began and is the trainer's last word.
    pub finished: Option<Stamp>,
    /// Complete checkpoints before the current one, oldest first.
    pub earlier: Vec<Checkpoint>,
    /// Why the newest thing in the directory is not a complete checkpoint.
    pub unfinished: Option<String>,
    /// Whether it will be one if it is only left alone.
    pub is_settling: bool,
    /// Whether it is meant to be so for hours.
    pub is_between_saves: bool,
    /// Changes whenever an unfinished checkpoint does.
    pub activity: Option<Digest>,
    pub failure: Option<Error>,
}

/// A sighting of which every checkpoint and marker is in the bucket.
pub struct Concluded {
    pub sighting: Arc<Sighting>,
    /// Of its current checkpoint.
    pub fingerprint: Option<Digest>,
    pub flushed: Flushed,
}

#[derive(Default)]
struct Board {
    tickets: u64,
    sighting: Arc<Sighting>,
    slot: Option<Arc<Pinned>>,
    /// The fingerprint that was last put in the slot.
    offered: Option<Digest>,
    offers_again: bool,
    /// It goes as soon as another checkpoint is pinned.
    concluded: Option<Concluded>,
    spools: bool,
    /// Whether a delta may yet be made against what is pinned now.
    keeps_bases: bool,
    insists: bool,
    /// How many flushes are under way that say that the trainer has ended well.
    finishers: usize,

    established: Option<Layout>,
    command_runs: bool,
    save_asked_ns: Option<i64>,
}

#[derive(Default)]
struct Shared {
    board: Mutex<Board>,
    asked: Notify,
    answered: Notify,
    /// When the latest checkpoint that was pinned was saved.
    saved_ns: watch::Sender<i64>,
    latest: watch::Sender<Weak<Pinned>>,
    offer: Arc<Mutex<Offer>>,
}

#[derive(Clone)]
pub struct Detector(Arc<Shared>);

impl Detector {
    /// It watches until the handle is dropped.
    pub fn spawn(
        state: Arc<StateDir>,
        vitals: Arc<Vitals>,
        lens: Lens,
        events: bool,
    ) -> (Self, AbortOnDropHandle<()>) {
        let shared = Arc::new(Shared::default());
        *shared.board.lock() = Board {
            established: lens.rules.established,
            insists: lens.rules.insist,
            keeps_bases: lens.settings.delta && !lens.rules.is_once,
            command_runs: lens.command_runs,
            ..Board::default()
        };
        shared.offer.lock().interrupted_ns = lens.was_interrupted.then_some(lens.rules.since_ns);
        let scanner = Scanner::new(shared.clone(), state, vitals, lens, events);
        (Self(shared), AbortOnDropHandle::new(tokio::spawn(scanner.run().in_current_span())))
    }

    /// `None` if the checkpoint that is pinned must wait, and with it the sighting that showed it.
    pub fn take(&self, must_wait: impl Fn(&Pinned) -> bool) -> Option<(Arc<Sighting>, Option<Arc<Pinned>>)> {
        let mut board = self.0.board.lock();
        (!board.slot.as_deref().is_some_and(must_wait)).then(|| (board.sighting.clone(), board.slot.take()))
    }

    /// Each checkpoint as it is pinned, whether or not it has been taken.
    pub fn pins(&self) -> watch::Receiver<Weak<Pinned>> {
        self.0.latest.subscribe()
    }

    pub fn has_pinned(&self) -> bool {
        self.0.board.lock().slot.is_some()
    }

    /// The size of the checkpoint that is pinned, unless it is this one.
    pub fn bytes_of_newer(&self, fingerprint: Digest) -> Option<u64> {
        let board = self.0.board.lock();
        board
            .slot
            .as_ref()
            .filter(|pinned| pinned.fingerprint != fingerprint)
            .map(|newer| newer.checkpoint.bytes())
    }

    /// Asks for a scan that offers the current checkpoint even if it has been offered before, and
    /// returns its ticket.
    pub fn rescan(&self) -> u64 {
        self.ask_for_scan(|board| board.offers_again = true)
    }

    /// The same, but it offers only what is new.
    pub fn look_again(&self) -> u64 {
        self.ask_for_scan(|_| ())
    }

    fn ask_for_scan(&self, prepare: impl FnOnce(&mut Board)) -> u64 {
        let mut board = self.0.board.lock();
        prepare(&mut board);
        self.0.asked.notify_one();
        board.tickets + 1
    }

    pub fn note_concluded(&self, concluded: Option<Concluded>) {
        let mut board = self.0.board.lock();
        let pinned = board.slot.as_ref().map(|pinned| pinned.fingerprint);
        board.concluded = concluded.filter(|concluded| pinned.is_none() || pinned == concluded.fingerprint);
    }

    /// The latest sighting, if it has that ticket or a later one, and no checkpoint or marker that is news.
    pub fn unchanged_since_concluded(&self, ticket: u64) -> Option<(Arc<Sighting>, Flushed)> {
        let board = self.0.board.lock();
        let (now, Concluded { sighting: then, flushed, .. }) = (&board.sighting, board.concluded.as_ref()?);
        let known: HashSet<_> = then.earlier.iter().map(Checkpoint::fingerprint).collect();
        let is_unchanged = now.ticket >= ticket
            && now.failure.is_none()
            && (now.ready, now.finished) == (then.ready, then.finished)
            && now.earlier.iter().all(|earlier| known.contains(&earlier.fingerprint()));
        is_unchanged.then(|| (now.clone(), flushed.clone()))
    }

    pub async fn changed(&self) {
        self.0.answered.notified().await;
    }

    /// From now on, checkpoints are copied as soon as they are seen.
    pub fn start_spooling(&self) {
        self.0.board.lock().spools = true;
    }

    pub fn stop_keeping_bases(&self) {
        self.0.board.lock().keeps_bases = false;
    }

    /// The user has said that there is a checkpoint here.
    pub fn insist(&self) {
        self.0.board.lock().insists = true;
    }

    /// No file is still to come, for as long as the value lives.
    pub fn finish(&self) -> impl Drop + use<> {
        struct Finisher(Detector);
        impl Drop for Finisher {
            fn drop(&mut self) {
                self.0.0.board.lock().finishers -= 1;
            }
        }
        self.0.board.lock().finishers += 1;
        Finisher(self.clone())
    }

    pub fn distrust_quiet(&self, distrusts: bool) {
        self.0.offer.lock().distrusts_quiet = distrusts;
    }

    pub fn note_trainer(&self, runs: bool) {
        self.0.board.lock().command_runs = runs;
    }

    /// Resolves once a checkpoint that was saved after that time is complete and pinned.
    pub async fn await_save(&self, asked_ns: i64) {
        self.0.board.lock().save_asked_ns = Some(asked_ns);
        self.0.asked.notify_one();
        // The sender is ours, so the channel cannot close.
        let _ = self.0.saved_ns.subscribe().wait_for(|saved| *saved >= asked_ns).await;
    }

    /// The side files, as of the latest scan that succeeded.
    pub fn offer(&self) -> Arc<Mutex<Offer>> {
        self.0.offer.clone()
    }

    pub fn establish(&self, layout: Layout) {
        self.0.board.lock().established = Some(layout);
    }
}
