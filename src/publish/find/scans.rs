//! What the scanner and the rest of the publisher tell each other. The newest complete checkpoint stays pinned here
//! until the leader takes it or a newer one replaces it. Every scan has a ticket, so a caller can wait for one that began
//! after it asked.

use std::collections::HashSet;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use tokio::sync::{Notify, watch};

use super::completeness;
use super::moments::{Moment, Recorded};
use super::pin::Pinned;
use super::recorder::Moments;
use crate::error::Error;
use crate::layout::{Checkpoint, Layout, Rules, Succeeded, run_files};
use crate::model::account::{Cause, NotSafe};
use crate::model::digest::Digest;
use crate::model::node::{Node, Stamp};
use crate::publish::flush::{Flush, Flushed};
use crate::publish::trainer::Trainer;
use crate::side::DirectoryWatch;

#[derive(Clone, Default)]
pub struct Scan {
    pub ticket: u64,
    pub ready: bool,
    /// The local `.finished`, if the trainer wrote it before the scan began and has not saved since.
    pub finished: Option<Stamp>,
    /// Complete checkpoints before the current one, oldest first.
    pub earlier: Vec<Checkpoint>,
    /// What is to be committed beside the current checkpoint: that of each other series, and what is only worth storing.
    pub others: Vec<Checkpoint>,
    pub succeeded: Succeeded,
    pub moments: Moments,
    /// Why the newest thing in each series is not a complete checkpoint.
    pub unfinished: Vec<NotSafe>,
    /// Weights that travel in no way.
    pub strays: Vec<NotSafe>,
    /// Whether it will be one if it is only left alone.
    pub is_settling: bool,
    /// Whether it is meant to be so for hours.
    pub is_between_saves: bool,
    /// Changes whenever an unfinished checkpoint does.
    pub activity: Option<Digest>,
    /// See the methods of `Inspected`.
    pub has_own_marker: bool,
    pub has_own_weights: bool,
    pub failure: Option<Error>,
}

impl Scan {
    /// The same, but that one of the `others` has turned out to be incomplete.
    pub fn without_other(&self, name: &str, why: NotSafe) -> Self {
        let others = self.others.iter().filter(|other| other.name != name).cloned().collect();
        Self { others, unfinished: [&self.unfinished[..], &[why]].concat(), ..self.clone() }
    }
}

/// A scan of which every checkpoint and marker is in the bucket.
pub struct Concluded {
    pub scan: Arc<Scan>,
    /// The fingerprint of the scan's current checkpoint.
    pub fingerprint: Option<Digest>,
    pub flushed: Flushed,
}

#[derive(Default)]
struct ScanState {
    tickets: u64,
    scan: Arc<Scan>,
    slot: Option<Arc<Pinned>>,
    /// The fingerprint that was last put in the slot.
    offered: Option<Digest>,
    offers_again: bool,
    /// Cleared as soon as another checkpoint is pinned.
    concluded: Option<Concluded>,
    spools: bool,
    insists: bool,
    /// How many flushes are under way that say that the trainer has ended well.
    finishers: usize,
    /// How many the user has asked for.
    vouchers: usize,
    established: Option<Layout>,
    side_files: Vec<Node>,
    /// They are noted before the scan ends, and stay when one fails.
    moments: Moments,
    interrupted_before_ns: Option<i64>,
}

pub struct Scans {
    trainer: Trainer,
    shared: Mutex<ScanState>,
    asked: Notify,
    answered: Notify,
    /// When the latest save that is safe from the trainer's exit was made.
    saved_ns: watch::Sender<i64>,
    latest: watch::Sender<Weak<Pinned>>,
}

impl Scans {
    pub fn new(trainer: &Trainer) -> Self {
        let (shared, asked, answered, saved_ns, latest) = Default::default();
        Self { trainer: trainer.clone(), shared, asked, answered, saved_ns, latest }
    }

    /// Forgets what an earlier scanner found, so that a node that no longer leads answers no flush by it.
    pub fn clear(&self) {
        let mut shared = self.shared.lock();
        (shared.scan, shared.slot, shared.offered, shared.concluded) = Default::default();
    }

    /// Returns the new scan's ticket, and brings the rules up to what has been asked for.
    pub(super) fn begin(&self, rules: &mut Rules) -> u64 {
        let mut shared = self.shared.lock();
        if std::mem::take(&mut shared.offers_again) {
            shared.offered = None;
        }
        rules.established = shared.established.or(rules.established);
        (rules.insist, rules.is_final) = (rules.insist || shared.insists, shared.finishers > 0);
        rules.is_vouched = rules.is_once || shared.vouchers > 0;
        shared.tickets += 1;
        shared.tickets
    }

    /// Says whether the checkpoint has taken the place of another that was never taken.
    pub(super) fn end(&self, scan: Scan, pinned: Option<Arc<Pinned>>) -> bool {
        let mut shared = self.shared.lock();
        shared.scan = Arc::new(scan);
        self.answered.notify_one();
        let Some(pinned) = pinned else { return false };
        self.latest.send_replace(Arc::downgrade(&pinned));
        self.note_saved(completeness::saved_ns(&pinned.checkpoint));
        shared.offered = Some(pinned.fingerprint);
        shared.concluded.take_if(|concluded| concluded.fingerprint != Some(pinned.fingerprint));
        shared.slot.replace(pinned.clone()).is_some_and(|old| old.fingerprint != pinned.fingerprint)
    }

    pub(super) async fn until_asked(&self) {
        self.asked.notified().await;
    }

    pub(super) fn was_offered(&self, fingerprint: Digest) -> bool {
        self.shared.lock().offered == Some(fingerprint)
    }

    pub(super) fn spools(&self) -> bool {
        self.shared.lock().spools
    }

    pub(super) fn note_beside(&self, side_files: Vec<Node>, moments: Moments) {
        let mut shared = self.shared.lock();
        (shared.side_files, shared.moments) = (side_files, moments);
    }

    /// The run files of that save, as far as they are known by now.
    pub fn moment_of(&self, checkpoint: &Checkpoint) -> Option<Arc<Moment>> {
        self.shared.lock().moments.of(checkpoint)
    }

    /// Those of the side files that a round has `left_out` that a restore would miss. A note is in the commit, and a file
    /// that is no weights may well stay open until the run ends.
    pub fn missed(&self, mut left_out: Vec<NotSafe>) -> Vec<NotSafe> {
        let shared = self.shared.lock();
        let is_ending = shared.finishers > 0 || shared.scan.finished.is_some();
        left_out.retain(|item| {
            let is_note = shared.moments.all.iter().any(|moment| moment.groups.contains_key(&item.name));
            let index = shared.side_files.binary_search_by(|node| node.path.as_str().cmp(&item.name));
            let Ok(node) = index.map(|index| &shared.side_files[index]) else { return false };
            !is_note
                && (item.cause != Cause::Incomplete
                    || is_ending && !run_files::is_log(node)
                    || run_files::is_model(node))
        });
        left_out
    }

    pub fn note_interrupted(&self, before_ns: Option<i64>) {
        self.shared.lock().interrupted_before_ns = before_ns;
    }

    pub fn note_saved(&self, saved_ns: i64) {
        self.saved_ns.send_replace(saved_ns);
    }

    pub async fn await_save(&self, asked_ns: i64) {
        self.asked.notify_one();
        // The sender is ours, so the channel cannot close.
        let _ = self.saved_ns.subscribe().wait_for(|saved| *saved >= asked_ns).await;
    }

    /// `None` if the checkpoint that is pinned must wait, and with it the scan that showed it.
    pub fn take(&self, must_wait: impl Fn(&Pinned) -> bool) -> Option<(Arc<Scan>, Option<Arc<Pinned>>)> {
        let mut shared = self.shared.lock();
        (!shared.slot.as_deref().is_some_and(must_wait)).then(|| (shared.scan.clone(), shared.slot.take()))
    }

    /// Each checkpoint as it is pinned, whether or not it has been taken.
    pub fn pins(&self) -> watch::Receiver<Weak<Pinned>> {
        self.latest.subscribe()
    }

    pub fn has_pinned(&self) -> bool {
        self.shared.lock().slot.is_some()
    }

    /// The checkpoint that is pinned and has not been taken.
    pub fn waiting(&self) -> Option<Arc<Pinned>> {
        self.shared.lock().slot.clone()
    }

    /// The saves that have been made or begun since this one was pinned.
    pub fn saves_after(&self, checkpoint: &Checkpoint) -> Vec<NotSafe> {
        let shared = self.shared.lock();
        let next = shared.slot.iter().filter(|next| next.fingerprint != checkpoint.fingerprint());
        let next = next.map(|next| match next.checkpoint.name == checkpoint.name {
            true => NotSafe::later_save(),
            false => NotSafe::uploading(&next.checkpoint.name),
        });
        next.chain(shared.scan.unfinished.iter().cloned()).collect()
    }

    /// The size of the checkpoint that is pinned, unless it is this one.
    pub fn bytes_of_newer(&self, fingerprint: Digest) -> Option<u64> {
        let shared = self.shared.lock();
        shared
            .slot
            .as_ref()
            .filter(|pinned| pinned.fingerprint != fingerprint)
            .map(|newer| newer.checkpoint.bytes())
    }

    /// Asks for a scan that offers the current checkpoint even if it has been offered before, and
    /// returns its ticket.
    pub fn rescan(&self) -> u64 {
        self.ask_for_scan(|shared| shared.offers_again = true)
    }

    /// Like `rescan`, but the scan offers the current checkpoint only if it is new.
    pub fn look_again(&self) -> u64 {
        self.ask_for_scan(|_| ())
    }

    fn ask_for_scan(&self, prepare: impl FnOnce(&mut ScanState)) -> u64 {
        let mut shared = self.shared.lock();
        prepare(&mut shared);
        self.asked.notify_one();
        shared.tickets + 1
    }

    pub fn note_concluded(&self, concluded: Option<Concluded>) {
        let mut shared = self.shared.lock();
        let pinned = shared.slot.as_ref().map(|pinned| pinned.fingerprint);
        shared.concluded = concluded.filter(|concluded| pinned.is_none() || pinned == concluded.fingerprint);
    }

    /// The latest scan, if it has that ticket or a later one, and no checkpoint or marker that is news.
    pub fn unchanged_since_concluded(&self, ticket: u64) -> Option<(Arc<Scan>, Flushed)> {
        let shared = self.shared.lock();
        let (now, Concluded { scan: then, flushed, .. }) = (&shared.scan, shared.concluded.as_ref()?);
        let known: HashSet<_> =
            then.earlier.iter().chain(&then.others).map(Checkpoint::fingerprint).collect();
        let is_unchanged = now.ticket >= ticket
            && now.failure.is_none()
            && (now.ready, now.finished) == (then.ready, then.finished)
            && (&now.unfinished, &now.strays, &now.moments.not_safe)
                == (&then.unfinished, &then.strays, &then.moments.not_safe)
            && now
                .moments
                .all
                .iter()
                .all(|moment| then.moments.all.iter().any(|known| Arc::ptr_eq(known, moment)))
            && now.earlier.iter().chain(&now.others).all(|earlier| known.contains(&earlier.fingerprint()));
        is_unchanged.then(|| (now.clone(), flushed.clone()))
    }

    pub async fn changed(&self) {
        self.answered.notified().await;
    }

    /// From now on, checkpoints are copied as soon as they are seen.
    pub fn start_spooling(&self) {
        self.shared.lock().spools = true;
    }

    /// The user has said that there is a checkpoint here.
    pub fn insist(&self) {
        self.shared.lock().insists = true;
    }

    /// Whether the user's flush or the trainer's `.finished` says that no save is under way.
    pub fn is_vouched(&self) -> bool {
        let shared = self.shared.lock();
        shared.vouchers > 0 || shared.scan.finished.is_some()
    }

    /// Whether a flush is under way after a run that has ended well.
    pub fn is_finishing(&self) -> bool {
        self.shared.lock().finishers > 0
    }

    pub fn establish(&self, layout: Layout) {
        self.shared.lock().established = Some(layout);
    }

    /// For as long as the value lives, the scans go by what the flush says of the directory.
    pub fn heed(&self, flush: Flush) -> impl Drop {
        struct Heeded<'a>(&'a Scans, usize, usize);
        impl Drop for Heeded<'_> {
            fn drop(&mut self) {
                let mut shared = self.0.shared.lock();
                (shared.finishers, shared.vouchers) = (shared.finishers - self.1, shared.vouchers - self.2);
            }
        }
        let (finishes, vouches, mut shared) = (
            usize::from(flush.finish),
            usize::from(!flush.is_last() || flush.is_before_rerun),
            self.shared.lock(),
        );
        (shared.finishers, shared.vouchers) = (shared.finishers + finishes, shared.vouchers + vouches);
        Heeded(self, finishes, vouches)
    }
}

impl DirectoryWatch for Scans {
    fn side_files(&self) -> Vec<Node> {
        self.shared.lock().side_files.clone()
    }

    fn is_run_file(&self, path: &str) -> bool {
        let has_it = |moment: &Arc<Moment>| matches!(moment.groups.get(path), Some(Recorded::Version(..)));
        self.shared.lock().moments.all.iter().any(has_it)
    }

    fn trainer_may_be_killed(&self) -> bool {
        self.trainer.state().may_be_killed()
    }

    fn interrupted_before_ns(&self) -> Option<i64> {
        self.shared.lock().interrupted_before_ns
    }
}
