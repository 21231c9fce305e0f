//! The scans behind a `Detector`. A checkpoint is offered only if a second look, after it is pinned, finds it the same.

use std::sync::{Arc, Weak};
use std::time::Duration;

use tokio::time::{Instant, sleep};

use super::{Shared, Sighting};
use crate::config::Settings;
use crate::disk::state_dir::StateDir;
use crate::disk::watch::Hints;
use crate::disk::{blocking, scan, watched};
use crate::error::{Error, Kind, Result};
use crate::layout::{Checkpoint, Layout, Status};
use crate::model::digest::Digest;
use crate::model::limits::MIB;
use crate::model::node::{Node, Stamp};
use crate::model::{keys, time};
use crate::publish::explain::side_files;
use crate::publish::fruitless::Fruitless;
use crate::publish::pin::{Hold, Pinned};
use crate::publish::remarks::Remarks;
use crate::publish::vet::{self, Lens};
use crate::vitals::Vitals;

/// Gathers the events of one save into one scan, and bounds the scans in a storm of them.
const LEAST_PAUSE: Duration = Duration::from_millis(5);
/// How soon to look again at a directory that changed during the look.
const UNSTEADY_PAUSE: Duration = Duration::from_millis(50);
/// A few seconds of a file server's time. Larger checkpoints are saved so seldom that an upload rarely meets their deletion.
const QUICK_COPY_BYTES: u64 = 1024 * MIB;

pub struct Scanner {
    shared: Arc<Shared>,
    state: Arc<StateDir>,
    settings: Arc<Settings>,
    vitals: Arc<Vitals>,
    lens: Lens,
    hints: Option<Hints>,
    /// As of the last scan.
    layout: Option<Layout>,
    /// Until when the current checkpoint must keep this fingerprint.
    quiet: Option<(Digest, Instant)>,
    /// Whether a writer has been seen since the last pin.
    has_seen_writer: bool,
    remarks: Remarks,
    fruitless: Fruitless,
    /// The latest, and those before it that are still in use.
    pins: Vec<Weak<Pinned>>,
}

impl Scanner {
    pub(super) fn new(
        shared: Arc<Shared>,
        state: Arc<StateDir>,
        vitals: Arc<Vitals>,
        lens: Lens,
        events: bool,
    ) -> Self {
        Self {
            layout: lens.rules.established,
            hints: events.then(|| Hints::new(&state.dir, &state.path)),
            settings: lens.settings.clone(),
            shared,
            state,
            vitals,
            lens,
            quiet: None,
            has_seen_writer: false,
            remarks: Remarks::default(),
            fruitless: Fruitless::default(),
            pins: Vec::new(),
        }
    }

    pub async fn run(mut self) {
        loop {
            let started = Instant::now();
            let mut sighting = Sighting::default();
            {
                let mut board = self.shared.board.lock();
                board.tickets += 1;
                if std::mem::take(&mut board.offers_again) {
                    board.offered = None;
                }
                sighting.ticket = board.tickets;
                (self.lens.rules.established, self.lens.rules.insist) = (board.established, board.insists);
                self.lens.rules.is_final = board.finishers > 0;
                (self.lens.command_runs, self.lens.save_asked_ns) = (board.command_runs, board.save_asked_ns);
            }
            self.lens.distrusts_quiet = self.shared.offer.lock().distrusts_quiet;
            let mut pause = self.settings.scan;
            let pinned = match self.scan(&mut sighting, &mut pause).await {
                Ok(pinned) => pinned,
                Err(error) if error.kind == Kind::Changed => {
                    (sighting.unfinished, sighting.is_settling, pause) =
                        (Some(error.to_string()), true, UNSTEADY_PAUSE);
                    sighting.activity = Some(Digest::of(sighting.ticket.to_le_bytes()));
                    None
                }
                Err(error) => {
                    (sighting.unfinished, sighting.failure) = (Some(error.to_string()), Some(error));
                    None
                }
            };
            self.post(sighting, pinned);
            let took = started.elapsed();
            let hinted = async {
                match &self.hints {
                    Some(hints) => hints.next().await,
                    None => std::future::pending().await,
                }
                // A large directory is scanned at most half the time.
                sleep(LEAST_PAUSE.max(took)).await;
            };
            tokio::select! {
                biased;
                () = self.shared.asked.notified() => {}
                () = sleep(pause) => {}
                () = hinted => {}
            }
        }
    }

    fn post(&mut self, sighting: Sighting, pinned: Option<Pinned>) {
        let mut board = self.shared.board.lock();
        board.sighting = Arc::new(sighting);
        if let Some(pinned) = pinned.map(Arc::new) {
            self.shared.latest.send_replace(Arc::downgrade(&pinned));
            self.pins.retain(|earlier| earlier.strong_count() > 0);
            self.pins.push(Arc::downgrade(&pinned));
            self.vitals.note_waiting();
            self.vitals
                .skipped
                .add(board.slot.as_ref().is_some_and(|old| old.fingerprint != pinned.fingerprint).into());
            board.offered = Some(pinned.fingerprint);
            board.concluded.take_if(|concluded| concluded.fingerprint != Some(pinned.fingerprint));
            self.shared.saved_ns.send_replace(vet::saved_ns(&pinned.checkpoint));
            board.slot = Some(pinned);
        }
        self.shared.answered.notify_one();
    }

    async fn scan(&mut self, sighting: &mut Sighting, pause: &mut Duration) -> Result<Option<Pinned>> {
        let (state, next_scan) =
            (self.state.clone(), (!self.lens.rules.is_once).then_some(self.settings.scan));
        let (was_replaced, finished, is_ready) = blocking(move || {
            next_scan.inspect(|time| watched::end_in(&state, *time));
            let marker = |usual| scan::inspect(&state.marker(usual));
            Ok((
                state.reclaim()?,
                marker(keys::FINISHED)?,
                marker(keys::READY)?.is_some_and(|ready| ready.is_file()),
            ))
        })
        .await?;
        if let Some(hints) = &mut self.hints {
            hints.follow_directory(was_replaced);
        }
        // A trainer may write on after its marker, and in a snapshot only its exit shows that it has not.
        let may_write_on = self.lens.command_runs && self.layout.is_none_or(Layout::is_snapshot);
        let is_last_word = |marker: &Stamp| !may_write_on && Some(*marker) != self.state.ledger().finished;
        sighting.finished = finished.as_ref().map(scan::stamp).filter(is_last_word);
        self.lens.rules.is_final |= sighting.finished.is_some();
        let (tree, mut survey) = vet::look(&self.state, &self.lens).await?;
        if std::mem::replace(&mut self.layout, survey.layout) != survey.layout
            && may_write_on
            && finished.is_some()
        {
            *pause = Duration::ZERO;
        }
        let side_files = side_files(&tree, &survey, &self.settings, &self.state.dir);
        self.remarks.make(&tree, &survey, &side_files, &self.lens, &self.state);
        self.fruitless.watch(&tree, &survey, self.settings.alarm_after);
        self.shared.offer.lock().files = side_files.into_iter().cloned().collect();
        let ledger = self.state.ledger();
        // What has been published and is no longer named, or is being rotated out, is no save under way.
        survey
            .checkpoints
            .retain(|c| c.is_complete() || c.files().next().is_none() || !ledger.vouches_for(&c.members));
        (sighting.ready, sighting.is_between_saves) = (is_ready, survey.is_between_saves);
        sighting.unfinished = survey.unfinished();
        sighting.activity = survey.checkpoints.last().map(Checkpoint::fingerprint);
        sighting.earlier =
            survey.checkpoints.iter().filter(|c| c.status == Status::Earlier).cloned().collect();
        let Some(current) = survey.current() else { return Ok(None) };
        let fingerprint = current.fingerprint();
        let distrusts_quiet = self.shared.offer.lock().distrusts_quiet;
        let offered = self.shared.board.lock().offered;
        if offered == Some(fingerprint) {
            return Ok(None);
        }
        let ticket = sighting.ticket;
        let mut hold_back = |reason: String| {
            sighting.unfinished = Some(format!("{:?} is incomplete: {reason}", current.name))
        };
        if current.needs_quiet && !vet::was_seen(current, &ledger) {
            if distrusts_quiet && !current.is_signalled {
                hold_back("the trainer was killed or crashed, perhaps in the middle of a save; one that saves on a signal should exit 0".into());
                return Ok(None);
            }
            let left = self.settle_left(current, ticket);
            if !left.is_zero() {
                // Otherwise the close that ends the wait would find the time already served.
                if self.has_seen_writer
                    && let Hold::Busy(reason) = Pinned::hold(&self.state, current.clone()).await?
                {
                    self.quiet = None;
                    hold_back(reason);
                    return Ok(None);
                }
                hold_back(current.unsettled(self.settings.settle));
                // No file event comes from a folder outside.
                let left = if self.settings.attach.is_empty() { left } else { left.min(UNSTEADY_PAUSE) };
                (sighting.is_settling, *pause) = (true, left.min(*pause));
                return Ok(None);
            }
        }
        let mut pinned = match Pinned::hold(&self.state, current.clone()).await? {
            Hold::Pinned(pinned) => pinned,
            Hold::Busy(reason) => {
                (self.quiet, self.has_seen_writer) = (None, true);
                hold_back(reason);
                return Ok(None);
            }
        };
        // A scan is not atomic: it may have listed the folder before a save ended, and read the state file after.
        let (_, again) = vet::look(&self.state, &self.lens).await?;
        if !again
            .checkpoints
            .iter()
            .any(|checkpoint| checkpoint.is_complete() && checkpoint.has_files_of(current))
        {
            return Err(Error::new(Kind::Changed, format!("{:?} is still changing", current.name)));
        }
        self.has_seen_writer = false;
        pinned.outwait_clock().await;
        pinned.ticket = sighting.ticket;
        if self.state.is_writable() {
            self.protect(&mut pinned).await?;
        }
        if let Err(error) =
            self.state.record(|ledger| ledger.complete = Some(vet::seen_complete(current))).await
        {
            tracing::warn!("{error}");
        }
        Ok(Some(pinned))
    }

    /// Copies what a rewrite could take from an upload, or from the next delta. Without a copy both may still succeed.
    async fn protect(&mut self, pinned: &mut Pinned) -> Result<()> {
        let (spools, keeps_bases) = {
            let board = self.shared.board.lock();
            (board.spools, board.keeps_bases)
        };
        // The trainer is furthest from deleting a checkpoint right after it has saved it, so it is read now.
        let spools = spools
            || self.state.room.open_files_block_deletion()
                && pinned.checkpoint.bytes() <= QUICK_COPY_BYTES
                && !self.lens.rules.is_once
                && !self.lens.rules.is_final;
        // The ledger vouches for a restored checkpoint, which the first delta needs all the same.
        let (is_first, ledger) = (self.pins.is_empty(), self.state.ledger());
        self.pins.iter().filter_map(Weak::upgrade).for_each(|earlier| pinned.inherit_copies(&earlier));
        let at_risk = |checkpoint: &Checkpoint, node: &Node| {
            let is_new = || ledger.content(&node.path, node.stamp).is_none();
            let has_fixed_name = checkpoint.step.is_none() || checkpoint.shared.contains(&node.path);
            spools && is_new() || keeps_bases && has_fixed_name && (is_first || is_new())
        };
        match pinned.spool(&self.state, self.settings.spool_limit, at_risk).await {
            Err(error) if error.kind != Kind::Changed => {
                tracing::warn!("{:?} may be rewritten while we need it: {error}", pinned.checkpoint.name);
                Ok(())
            }
            outcome => outcome,
        }
    }

    fn settle_left(&mut self, checkpoint: &Checkpoint, ticket: u64) -> Duration {
        let fingerprint = checkpoint.save_fingerprint();
        // A file server's clock may be behind ours, so only the first scan goes by the files' age.
        let age = || match checkpoint.nodes().map(|node| node.changed_ns).max() {
            Some(latest) if ticket == 1 => time::known_age(latest),
            _ => Duration::ZERO,
        };
        let earlier = self.quiet.filter(|(before, _)| *before == fingerprint).map(|(_, until)| until);
        let until = earlier.unwrap_or_else(|| Instant::now() + self.settings.settle.saturating_sub(age()));
        self.quiet = Some((fingerprint, until));
        until.saturating_duration_since(Instant::now())
    }
}
