//! The one check of whether a checkpoint on disk is complete. It does no I/O. The scanner, a restore, another node's
//! share and `explain` all go by it, and differ only in what they have observed.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use crate::config::Settings;
use crate::disk::ledger::{Ledger, SeenComplete};
use crate::layout::{
    Checkpoint, LastStop, Layout, Rules, Status, Tree, files, is_report, rewritten, run_folder,
};
use crate::model::evidence::Evidence;
use crate::model::keys;
use crate::model::manifest::RunFileHabit;
use crate::model::node::{Node, Stamp};
use crate::model::path::RelPath;
use crate::publish::trainer::{Ending, TrainerFacts, TrainerState};

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Readiness {
    Complete,
    /// It will be complete if it is left alone for this much longer.
    Settling(String, Duration),
    /// It is meant to stay incomplete until the trainer next exits.
    BetweenSaves(String),
    Incomplete(String),
}

impl Readiness {
    /// Why it is not complete.
    pub fn reason(self) -> Option<String> {
        match self {
            Self::Complete => None,
            Self::Settling(why, _) | Self::BetweenSaves(why) | Self::Incomplete(why) => Some(why),
        }
    }
}

/// What holds for the whole directory at one look.
#[derive(Clone)]
pub struct Circumstances {
    pub settings: Arc<Settings>,
    pub rules: Rules,
    pub ledger: Arc<Ledger>,
    pub trainer: TrainerFacts,
    /// The trainer's own `.lock`.
    pub lock: Option<Node>,
    pub has_finished_marker: bool,
}

/// What it takes more than a listing to learn of one checkpoint.
#[derive(Clone, Copy, Default)]
pub struct Observed<'a> {
    pub open_for_writing: Option<&'a RelPath>,
    pub unchanged_for: Duration,
    /// A run file that belongs to it is still to come, for this long at most.
    pub awaited: Option<&'a (String, Duration)>,
}

/// The layout has judged its signal and its files' structure. This adds the rules that need memory or a clock.
pub fn check(checkpoint: &Checkpoint, now: &Circumstances, observed: Observed) -> Readiness {
    if let Status::Incomplete(why) = &checkpoint.status {
        return Readiness::Incomplete(why.clone());
    }
    if let Some(why) = awaits_resume_marker(checkpoint, now) {
        return Readiness::BetweenSaves(why);
    }
    let fault = locked(checkpoint, now)
        .or_else(|| match checkpoint.layout.has_state_file() {
            true => not_covered_by_state(checkpoint, &now.ledger, now.rules.since_ns),
            false => rewritten_since_seen(checkpoint, &now.ledger)
                .flatten()
                .or_else(|| ended_unseen(checkpoint, now)),
        })
        .or_else(|| observed.open_for_writing.map(is_open));
    if let Some(why) = fault {
        return Readiness::Incomplete(why);
    }
    if let Some((why, left)) = observed.awaited.filter(|_| !was_seen(checkpoint, &now.ledger)) {
        return Readiness::Settling(why.clone(), *left);
    }
    if !needs_quiet(checkpoint) || was_seen(checkpoint, &now.ledger) {
        return Readiness::Complete;
    }
    match now.settings.settle.saturating_sub(observed.unchanged_for) {
        Duration::ZERO => Readiness::Complete,
        left => Readiness::Settling(checkpoint.unsettled(now.settings.settle), left),
    }
}

/// A trainer that has died right after its signal may have yet to write a file that has always followed that. The
/// save is then only stored.
pub fn missing_late_file(checkpoint: &Checkpoint, tree: &dyn Tree, now: &Circumstances) -> Option<String> {
    let is_dead = match now.trainer.state {
        TrainerState::Ended(how) => how == Ending::Killed,
        _ => {
            now.rules.last_stop == LastStop::Interrupted
                && checkpoint.files().all(|node| node.changed_ns < now.rules.since_ns)
        }
    };
    let is_last = checkpoint.status == Status::Current
        && checkpoint.step.is_some()
        && (checkpoint.layout.description().is_some() || checkpoint.layout == Layout::Numbered);
    if !is_dead || !is_last || was_seen(checkpoint, &now.ledger) || now.ledger.is_synced(&checkpoint.members)
    {
        return None;
    }
    let (start_ns, home) = (checkpoint.written().start, run_folder(&checkpoint.name));
    let mut late = now
        .ledger
        .run_files
        .iter()
        .filter(|(path, known)| known.late >= RunFileHabit::SETTLED && run_folder(path.as_str()) == home);
    let is_outdated = |path: &RelPath| {
        !is_report(path.as_str())
            && tree.file(path.as_str()).is_some_and(|node| node.written_ns < start_ns || node.stamp.size == 0)
    };
    let (path, _) = late.find(|(path, known)| known.stamp.size > 0 && is_outdated(path))?;
    Some(format!("the trainer ended before it wrote {path:?}, as it did after the saves before"))
}

pub fn is_open(path: &RelPath) -> String {
    format!("{path:?} is open for writing")
}

/// A file that comes after the state file needs quiet.
fn needs_quiet(checkpoint: &Checkpoint) -> bool {
    let saved = checkpoint.members.iter().filter(|node| !checkpoint.attached.contains_key(&node.path));
    checkpoint.needs_quiet
        || checkpoint.layout.has_state_file() && written_after_state(checkpoint, saved).is_some()
}

/// The resume marker, if the checkpoint needs one and the trainer has not written it.
pub fn missing_resume_marker<'a>(checkpoint: &Checkpoint, now: &'a Circumstances) -> Option<&'a RelPath> {
    let marker = now.settings.resume_marker.as_ref().filter(|_| checkpoint.layout.is_snapshot())?;
    let has_ended =
        now.has_finished_marker || now.rules.is_final || checkpoint.files().any(|node| node.path == *marker);
    (!has_ended).then_some(marker)
}

/// The resume marker is the trainer's signal, unless the trainer may have been killed as it wrote on after that. Such a
/// trainer saves less when we ask it to than when it exits, so that save is not held to the others.
pub fn heed_resume_marker(checkpoint: &mut Checkpoint, now: &Circumstances) {
    let marker = now.settings.resume_marker.as_ref().and_then(|marker| checkpoint.member(marker));
    let is_new = marker.is_some_and(|marker| now.ledger.content(&marker.path, marker.stamp).is_none());
    let is_asked_for = now.settings.resume_marker.is_some() && was_asked_for(checkpoint, now);
    if checkpoint.layout.is_snapshot() && (is_new || is_asked_for) && !now.trainer.state.may_be_killed() {
        (checkpoint.evidence, checkpoint.status) = (Evidence::Signal, Status::Current);
        (checkpoint.awaits_weights, checkpoint.needs_quiet) = (false, true);
    }
}

/// A trainer with a resume marker saves as it exits, and may write on after the marker. Only a save that we asked for
/// counts without one.
fn awaits_resume_marker(checkpoint: &Checkpoint, now: &Circumstances) -> Option<String> {
    now.settings.resume_marker.as_ref().filter(|_| checkpoint.layout.is_snapshot())?;
    if was_seen(checkpoint, &now.ledger) || was_asked_for(checkpoint, now) {
        return None;
    }
    match missing_resume_marker(checkpoint, now) {
        Some(marker) => Some(format!("the trainer has not written {marker:?}")),
        None => now.trainer.state.is_yet_to_exit().then(|| "it is taken once the command has exited".into()),
    }
}

fn was_asked_for(checkpoint: &Checkpoint, now: &Circumstances) -> bool {
    now.trainer.save_asked_ns.is_some_and(|asked| saved_ns(checkpoint) >= asked)
}

/// When the trainer last wrote more than notes and logs into it.
pub fn saved_ns(checkpoint: &Checkpoint) -> i64 {
    let data = checkpoint.files().filter(|node| files::holds_more_than_notes([*node]) && node.stamp.size > 0);
    data.map(|node| node.changed_ns).max().unwrap_or(0)
}

pub fn seen_complete(checkpoint: &Checkpoint) -> SeenComplete {
    let data = checkpoint.final_files().map(|node| (node.path.clone(), node.stamp)).collect();
    SeenComplete { fingerprint: checkpoint.save_fingerprint(), state: state_stamps(checkpoint), data }
}

pub fn was_seen(checkpoint: &Checkpoint, ledger: &Ledger) -> bool {
    ledger.complete.as_ref().is_some_and(|seen| seen.fingerprint == checkpoint.save_fingerprint())
}

fn state_stamps(checkpoint: &Checkpoint) -> BTreeMap<RelPath, Stamp> {
    checkpoint.signals().map(|node| (node.path.clone(), node.stamp)).collect()
}

/// The first of the files that was written after the state file, which should have come last.
pub fn written_after_state<'a>(
    checkpoint: &Checkpoint,
    mut files: impl Iterator<Item = &'a Node>,
) -> Option<String> {
    let state = checkpoint.signals().max_by_key(|node| node.written_ns)?;
    files.find(|node| node.written_ns > state.written_ns).map(|node| rewritten(node, &state.path))
}

/// `None` unless it was seen complete with the signal that it has now.
fn rewritten_since_seen(checkpoint: &Checkpoint, ledger: &Ledger) -> Option<Option<String>> {
    let (seen, state) = (ledger.complete.as_ref()?, checkpoint.signals().next()?);
    let is_as_seen =
        |node: &Node| seen.state.get(&node.path).is_some_and(|stamp| stamp.is_same_write(node.stamp));
    let is_rewritten =
        |node: &&Node| seen.data.get(&node.path).is_some_and(|stamp| !stamp.is_same_write(node.stamp));
    checkpoint
        .signals()
        .all(is_as_seen)
        .then(|| checkpoint.final_files().find(is_rewritten).map(|node| rewritten(node, &state.path)))
}

fn ended_unseen(checkpoint: &Checkpoint, now: &Circumstances) -> Option<String> {
    let went_unwatched = now.rules.last_stop == LastStop::Interrupted
        && checkpoint.files().all(|node| node.changed_ns < now.rules.since_ns);
    (went_unwatched
        && !checkpoint.evidence.confirms()
        && !now.ledger.is_synced(&checkpoint.members)
        && !checkpoint.layout.is_snapshot()
        && !was_seen(checkpoint, &now.ledger))
    .then(|| "the trainer may have died in this save, and nothing shows that it ended".into())
}

fn locked(checkpoint: &Checkpoint, now: &Circumstances) -> Option<String> {
    let lock = now.lock.as_ref()?;
    // A snapshot is also changed by a deletion, which leaves no time behind.
    let is_older =
        !checkpoint.layout.is_snapshot() && checkpoint.nodes().all(|node| node.changed_ns < lock.changed_ns);
    (!was_seen(checkpoint, &now.ledger) && !is_older).then(|| format!("the trainer holds {}", keys::LOCK))
}

/// A state file speaks for the files as they were when it was written, and for no later write to them.
fn not_covered_by_state(checkpoint: &Checkpoint, ledger: &Ledger, since_ns: i64) -> Option<String> {
    let state = &checkpoint.state.first()?.node;
    if checkpoint.status == Status::Earlier {
        return written_after_state(checkpoint, checkpoint.final_files());
    }
    if let Some(verdict) = rewritten_since_seen(checkpoint, ledger) {
        return verdict;
    }
    // In a directory that we meet for the first time, the order of mtimes may be that of `cp -r`.
    ledger.boot.as_ref()?;
    let is_late = |node: &Node| node.written_ns > state.written_ns;
    // A writer that puts the state file first leaves all its files late, and we saw it begin.
    let went_unwatched = ledger.interrupted && state.changed_ns < since_ns;
    if checkpoint.final_files().all(is_late) && !went_unwatched {
        return None;
    }
    written_after_state(
        checkpoint,
        checkpoint.final_files().filter(|node| ledger.content(&node.path, node.stamp).is_none()),
    )
}
