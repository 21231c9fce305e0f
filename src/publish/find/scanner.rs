//! Watches the directory while uploads run. A checkpoint is offered only if a second look, after it is pinned, finds it
//! the same.

use std::collections::{HashMap, HashSet};
use std::sync::{Arc, Weak};
use std::time::Duration;

use tokio::time::{Instant, sleep};
use tokio_util::task::AbortOnDropHandle;
use tracing::Instrument;

use super::completeness::{self, Circumstances, Observed, Readiness};
use super::explain;
use super::inspector::{Inspected, Inspector};
use super::no_checkpoint::NoCheckpointWarning;
use super::pin::Pinned;
use super::recorder::{self, Recorder, RecorderInput};
use super::remarks::LayoutNotices;
use super::scans::{Scan, Scans};
use super::spot_check::{self, Spots};
use super::strays::{self, LinkSearch};
use crate::disk::watch::Hints;
use crate::disk::{self, blocking, scan, watched};
use crate::error::{Error, Kind, Result};
use crate::host;
use crate::layout::{Checkpoint, LONGEST_PAUSE, Layout, Status, Survey, Tree, files};
use crate::model::account::{Cause, NotSafe};
use crate::model::digest::Digest;
use crate::model::keys;
use crate::model::limits::MIB;
use crate::model::node::{Node, Stamp};
use crate::publish::setup::Setup;
use crate::publish::trainer::{TrainerFacts, TrainerState};

/// Gathers the events of one save into one scan, and bounds the scans in a storm of them.
const LEAST_PAUSE: Duration = Duration::from_millis(5);

/// How soon to look again at a directory that changed during the look.
const UNSTEADY_PAUSE: Duration = Duration::from_millis(50);

/// On a network file system, a checkpoint up to this size is copied, which takes a few seconds. Larger ones are saved
/// so seldom that the trainer rarely deletes one during its upload.
const QUICK_COPY_BYTES: u64 = 1024 * MIB;

pub struct Scanner {
    setup: Setup,
    scans: Arc<Scans>,
    inspector: Inspector,
    hints: Option<Hints>,
    /// The layout that the last scan found.
    layout: Option<Layout>,
    /// By name, each checkpoint's fingerprint, when it was first seen, and how old it was then.
    unchanged: HashMap<String, (Digest, Instant, Duration)>,
    /// Whether a writer has been seen since the last pin.
    has_seen_writer: bool,
    /// The trainer's exit, once that has been recorded as the end of the watch.
    watched_until: Option<Instant>,
    recorder: Recorder,
    links: LinkSearch,
    notices: LayoutNotices,
    no_checkpoint: NoCheckpointWarning,
    /// The latest, and those before it that are still in use.
    pins: Vec<Weak<Pinned>>,
    /// Those of the last scan, and since when they have been the same.
    spots: (Arc<Spots>, Instant),
}

impl Scanner {
    /// It watches until the handle is dropped.
    pub fn spawn(setup: &Setup, scans: &Arc<Scans>, inspector: Inspector) -> AbortOnDropHandle<()> {
        let (unchanged, recorder, links, notices, no_checkpoint, pins) = Default::default();
        let (setup, scans, layout) = (setup.clone(), scans.clone(), inspector.rules.established);
        let scanner = Self {
            setup,
            scans,
            inspector,
            hints: None,
            layout,
            unchanged,
            has_seen_writer: false,
            watched_until: None,
            recorder,
            links,
            notices,
            no_checkpoint,
            pins,
            spots: (Arc::default(), Instant::now()),
        };
        AbortOnDropHandle::new(tokio::spawn(scanner.run().in_current_span()))
    }

    async fn run(mut self) {
        let state = self.setup.state.clone();
        self.hints = self.setup.file_events.then(|| disk::in_place(|| Hints::new(&state.dir, &state.path)));
        self.inspector.events = self.hints.as_ref().map(|hints| hints.writes.clone()).unwrap_or_default();
        let other_events = host::current().file_events();
        loop {
            let (started, mut pause) = (Instant::now(), self.setup.settings().scan);
            let mut scan = Scan { ticket: self.scans.begin(&mut self.inspector.rules), ..Scan::default() };
            let pinned = self.scan(&mut scan, &mut pause).await.unwrap_or_else(|error| {
                let cause = if error.kind == Kind::Changed { Cause::Incomplete } else { Cause::Unreadable };
                scan.unfinished = vec![NotSafe::new(cause, "", error.to_string())];
                if error.kind == Kind::Changed {
                    (scan.is_settling, pause) = (true, UNSTEADY_PAUSE);
                    scan.activity = Some(Digest::of(scan.ticket.to_le_bytes()));
                } else {
                    scan.failure = Some(error);
                }
                None
            });
            let (pinned, vitals) = (pinned.map(Arc::new), &self.setup.repo.transfer.vitals);
            if let Some(pinned) = &pinned {
                self.pins.retain(|earlier| earlier.strong_count() > 0);
                self.pins.push(Arc::downgrade(pinned));
                vitals.note_waiting();
            }
            let took = started.elapsed();
            let is_at_rest = pause == self.setup.settings().scan && scan.failure.is_none();
            let rest =
                if is_at_rest { spot_check::rest(took, self.spots.1.elapsed()) } else { Duration::ZERO };
            vitals.skipped.add(self.scans.end(scan, pinned).into());
            let hinted = async {
                match &self.hints {
                    Some(hints) => hints.next().await,
                    None => other_events.notified().await,
                }
                // A large directory is scanned at most half the time.
                sleep(LEAST_PAUSE.max(took)).await;
            };
            tokio::select! {
                biased;
                () = self.scans.until_asked() => {}
                () = self.await_next_scan(pause, rest) => {}
                () = hinted => {}
            }
        }
    }

    /// Waits for one `pause`, and for more of them within `rest` while the spots stand still.
    async fn await_next_scan(&self, pause: Duration, rest: Duration) {
        let (since, trainer) = (Instant::now(), self.setup.trainer.state());
        sleep(pause).await;
        while since.elapsed() < rest
            && self.setup.trainer.state() == trainer
            && !self.setup.hurry.is_cancelled()
        {
            let (state, spots, is_watching) =
                (self.setup.state.clone(), self.spots.0.clone(), self.watched_until.is_none());
            let stand_still = blocking(move || {
                is_watching.then(|| watched::end_in(&state, pause));
                Ok(spots.stand_still())
            });
            if !stand_still.await.unwrap_or(false) {
                return;
            }
            sleep(pause).await;
        }
    }

    async fn scan(&mut self, scan: &mut Scan, pause: &mut Duration) -> Result<Option<Pinned>> {
        let trainer = self.setup.trainer.facts();
        // What changes after the trainer's exit is the user's doing.
        let next_scan = match trainer.ended_at {
            Some(ended_at) => {
                (self.watched_until.replace(ended_at) != Some(ended_at)).then_some(Duration::ZERO)
            }
            None => Some(*pause),
        };
        let (state, next_scan) = (self.setup.state.clone(), next_scan.filter(|_| !self.setup.is_push()));
        let attached =
            self.setup.settings().attach.iter().map(|attachment| state.dir.join(&attachment.folder));
        let folders = attached.chain([state.dir.clone()]).collect();
        let (was_replaced, spots, finished, is_ready) = blocking(move || {
            next_scan.inspect(|time| watched::end_in(&state, *time));
            let marker = |usual| scan::inspect(&state.marker(usual));
            Ok((
                state.reclaim()?,
                Spots::of_folders(folders),
                marker(keys::FINISHED)?,
                marker(keys::READY)?.is_some_and(|ready| ready.is_file()),
            ))
        })
        .await?;
        if let Some(hints) = &mut self.hints {
            disk::in_place(|| hints.follow_directory(was_replaced));
        }
        let (state, settings) = (&self.setup.state, self.setup.settings());
        // A trainer may write on after its marker, and in a snapshot only its exit shows that it has not.
        let may_write_on = trainer.state.is_yet_to_exit()
            && self.layout.is_none_or(|layout| layout.is_snapshot() || layout == Layout::Numbered);
        let is_last_word = |marker: &Stamp| !may_write_on && Some(*marker) != state.ledger().finished;
        scan.finished = finished.as_ref().map(scan::stamp).filter(is_last_word);
        self.inspector.rules.is_marked_finished = scan.finished.is_some();
        self.inspector.rules.is_final |= scan.finished.is_some();

        let mut found = self.inspector.look(trainer).await?;
        (scan.has_own_marker, scan.has_own_weights) = (found.has_own_marker(), found.has_own_weights());
        let Inspected { tree, survey, circumstances } = &mut found;
        let spots = spots.with_latest(tree.nodes(), &state.dir);
        if spots != *self.spots.0 {
            self.spots = (Arc::new(spots), Instant::now());
        }
        if std::mem::replace(&mut self.layout, survey.layout()) != survey.layout()
            && may_write_on
            && finished.is_some()
        {
            *pause = Duration::ZERO;
        }
        let side_files = explain::side_files(tree, survey, settings, &state.dir);
        let strays = strays::weights(tree, survey, &side_files, circumstances, &state.dir);
        self.notices.make(tree, survey, &strays, circumstances, state);
        scan.strays = strays::not_safe(&strays, survey, circumstances);
        scan.strays.extend(self.links.not_safe(tree, circumstances, &state.dir));
        self.no_checkpoint.watch(tree, survey, settings.alarm_after);

        // The trainer may have been killed during the look, which closes its files.
        (circumstances.ledger, circumstances.trainer) = (state.ledger(), self.setup.trainer.facts());
        let links = explain::links(tree, survey, settings);
        let groups = recorder::groups(survey, &[&side_files[..], &links].concat(), circumstances, state);
        let copied = groups.values().filter(|group| group.has_plain_copies()).flat_map(|group| &group.nodes);
        let copied: HashSet<_> = copied.map(|node| &node.path).collect();
        let side_files =
            side_files.into_iter().filter(|node| !copied.contains(&node.path)).cloned().collect();
        let pins: Vec<_> = self.pins.iter().filter_map(Weak::upgrade).collect();
        let input = RecorderInput {
            state,
            tree,
            survey,
            now: circumstances,
            pinned: &Vec::from_iter(pins.iter().map(|pinned| &pinned.checkpoint)),
            spools: self.scans.spools(),
            is_hurried: self.setup.hurry.is_cancelled() && !circumstances.trainer.state.is_yet_to_exit(),
        };
        scan.moments = Box::pin(self.recorder.update(groups, input)).await?;
        drop(pins);
        *pause = scan.moments.unsettled.map_or(*pause, |left| left.min(*pause));
        self.scans.note_beside(side_files, scan.moments.clone());
        // What has been published and is no longer named, or is being rotated out, is no save under way.
        let ledger = &circumstances.ledger;
        for series in &mut survey.series {
            series
                .checkpoints
                .retain(|c| c.is_complete() || c.files().next().is_none() || !ledger.is_synced(&c.members));
        }
        (scan.ready, scan.is_between_saves, scan.unfinished) =
            (is_ready, survey.is_between_saves, survey.unfinished());
        let lasts = survey.series.iter().filter_map(|series| series.checkpoints.last());
        scan.activity = lasts
            .map(Checkpoint::fingerprint)
            .reduce(|a, b| Digest::of([a.as_bytes(), b.as_bytes()].concat()));
        scan.earlier = survey.checkpoints().filter(|c| c.status == Status::Earlier).cloned().collect();
        scan.succeeded = std::mem::take(&mut survey.succeeded);
        let names = survey.names();
        self.unchanged.retain(|name, _| names.contains(name));
        self.offer_others(survey, circumstances, scan, pause);
        match survey.current().filter(|current| !self.scans.was_offered(current.fingerprint())) {
            Some(current) => self.pin_if_ready(current, circumstances, scan, pause).await,
            None => Ok(None),
        }
    }

    /// These are pinned only when their turn comes, since there may be a thousand.
    fn offer_others(&mut self, survey: &Survey, now: &Circumstances, scan: &mut Scan, pause: &mut Duration) {
        let is_last_chance = now.trainer.ended_at.is_some()
            || now.trainer.state == TrainerState::Unknown && self.setup.hurry.is_cancelled();
        let unconfirmed = survey
            .series
            .iter()
            .filter_map(|series| series.beyond_current().next().filter(|c| c.status == Status::Unconfirmed));
        for checkpoint in survey.others().iter().filter_map(|series| series.current()).chain(unconfirmed) {
            let unchanged_for = self.unchanged_for(checkpoint, scan.ticket);
            // The next save proves fixed names whole by writing over them, so those cannot wait for it.
            let is_at_risk = |node: &Node| {
                files::is_saved(node)
                    && (checkpoint.step.is_none() || checkpoint.shared.contains(&node.path))
                    && now.ledger.content(&node.path, node.stamp).is_none()
            };
            let is_due = checkpoint.is_complete()
                || is_last_chance
                || unchanged_for >= LONGEST_PAUSE
                || checkpoint.files().any(is_at_risk);
            match self.readiness(checkpoint, now, unchanged_for) {
                _ if !is_due => {}
                Readiness::Complete => scan.others.push(checkpoint.clone()),
                readiness => note_wait(checkpoint, readiness, now, scan, pause),
            }
        }
        scan.others.sort_by_key(|checkpoint| (!checkpoint.is_complete(), checkpoint.written().end));
    }

    async fn pin_if_ready(
        &mut self,
        current: &Checkpoint,
        now: &Circumstances,
        scan: &mut Scan,
        pause: &mut Duration,
    ) -> Result<Option<Pinned>> {
        let unchanged_for = self.unchanged_for(current, scan.ticket);
        let mut readiness = self.readiness(current, now, unchanged_for);
        // While a writer is about, its close must not find the time of quiet already served.
        if readiness == Readiness::Complete
            || self.has_seen_writer && matches!(readiness, Readiness::Settling(..))
        {
            let pinned = Pinned::hold(&self.setup.state, current.clone()).await?;
            let awaited = self.recorder.awaited(current, now, unchanged_for);
            readiness = completeness::check(
                current,
                now,
                Observed { awaited: awaited.as_ref(), ..pinned.observed(unchanged_for) },
            );
            if readiness == Readiness::Complete {
                return self.confirm(pinned, scan.ticket, now.trainer).await.map(Some);
            }
            if pinned.open_for_writing.is_some() {
                self.unchanged.remove(&current.name);
                self.has_seen_writer = true;
            }
        }
        note_wait(current, readiness, now, scan, pause);
        Ok(None)
    }

    fn readiness(&self, checkpoint: &Checkpoint, now: &Circumstances, unchanged_for: Duration) -> Readiness {
        let awaited = self.recorder.awaited(checkpoint, now, unchanged_for);
        completeness::check(
            checkpoint,
            now,
            Observed { unchanged_for, awaited: awaited.as_ref(), ..Observed::default() },
        )
    }

    /// A scan is not atomic: it may have listed the folder before a save ended, and read the state file after.
    async fn confirm(&mut self, mut pinned: Pinned, ticket: u64, trainer: TrainerFacts) -> Result<Pinned> {
        let again = self.inspector.look(trainer).await?.survey;
        if !again
            .checkpoints()
            .any(|checkpoint| checkpoint.is_complete() && checkpoint.has_files_of(&pinned.checkpoint))
        {
            return Err(Error::new(Kind::Changed, format!("{:?} is still changing", pinned.checkpoint.name)));
        }
        (self.has_seen_writer, pinned.ticket) = (false, ticket);
        pinned.await_next_tick().await;
        if self.setup.state.is_writable() {
            self.protect(&mut pinned).await?;
        }
        let seen = Some(completeness::seen_complete(&pinned.checkpoint));
        let recorded = self.setup.state.record(|ledger| ledger.complete = seen).await;
        recorded.unwrap_or_else(|error| tracing::warn!("{error}"));
        Ok(pinned)
    }

    /// Copies what a rewrite could take from an upload, or from the next delta. Without a copy both may still succeed.
    async fn protect(&mut self, pinned: &mut Pinned) -> Result<()> {
        let keeps_bases =
            self.setup.settings().delta && !self.setup.is_push() && !self.setup.hurry.is_cancelled();
        // The trainer is furthest from deleting a checkpoint right after it has saved it, so it is read now.
        let spools = self.scans.spools()
            || self.setup.state.room.open_files_block_deletion()
                && pinned.checkpoint.bytes() <= QUICK_COPY_BYTES
                && !self.inspector.rules.is_once
                && !self.inspector.rules.is_final;
        // A restored checkpoint needs no upload, but the first delta is made against it.
        let (is_first, ledger) = (self.pins.is_empty(), self.setup.state.ledger());
        self.pins.iter().filter_map(Weak::upgrade).for_each(|earlier| pinned.inherit_copies(&earlier));
        let at_risk = |checkpoint: &Checkpoint, node: &Node| {
            let is_new = || ledger.content(&node.path, node.stamp).is_none();
            let has_fixed_name = checkpoint.step.is_none() || checkpoint.shared.contains(&node.path);
            spools && is_new() || keeps_bases && has_fixed_name && (is_first || is_new())
        };
        match pinned.spool(&self.setup.state, self.setup.settings().spool_limit, at_risk).await {
            Err(error) if error.kind != Kind::Changed => {
                tracing::warn!("{:?} may be rewritten while we need it: {error}", pinned.checkpoint.name);
                Ok(())
            }
            outcome => outcome,
        }
    }

    fn unchanged_for(&mut self, checkpoint: &Checkpoint, ticket: u64) -> Duration {
        let fingerprint = checkpoint.save_fingerprint();
        // A file server's clock may be behind ours, so only the first scan goes by the files' age.
        let fresh = || {
            (fingerprint, Instant::now(), if ticket == 1 { checkpoint.known_age() } else { Duration::ZERO })
        };
        let known = self.unchanged.entry(checkpoint.name.clone()).or_insert_with(fresh);
        if known.0 != fingerprint {
            *known = fresh();
        }
        known.1.elapsed().saturating_add(known.2)
    }
}

/// Says in the scan why the checkpoint is not ready, and when to look again.
fn note_wait(
    checkpoint: &Checkpoint,
    readiness: Readiness,
    now: &Circumstances,
    scan: &mut Scan,
    pause: &mut Duration,
) {
    if let Readiness::Settling(_, left) = readiness {
        // No file event comes from a folder outside.
        let left = if now.settings.attach.is_empty() { left } else { left.min(UNSTEADY_PAUSE) };
        (scan.is_settling, *pause) = (true, left.min(*pause));
    }
    if checkpoint.is_complete() {
        scan.unfinished
            .extend(readiness.reason().map(|why| NotSafe::save(Cause::Incomplete, &checkpoint.name, &why)));
    }
}
