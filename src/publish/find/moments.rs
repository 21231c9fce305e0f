//! Chooses which version of each run file belongs to each save. It is the one written nearest to the save, before or just
//! after it. Later, only new files and those that keep a pace of their own join it, until the directory is at rest.

use std::collections::{BTreeMap, HashSet};
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;

use super::departures::Departure;
use super::versions::{Version, Versions};
use crate::disk::ledger::{Held, Ledger};
use crate::layout::run_files::{self, GroupKind, Timing};
use crate::layout::{
    Checkpoint, LONGEST_PAUSE, Layout, files, has_word, is_occasional, is_report, run_folder,
};
use crate::model::account::NotSafe;
use crate::model::manifest::Manifest;
use crate::model::node::Node;
use crate::model::path::RelPath;

/// Each file of weights is set against each other, so a snapshot with more than this is not searched for copies.
const MOST_COMPARED: usize = 100;

#[derive(Clone)]
pub enum Recorded {
    Version(Arc<Version>, Fit),
    /// The commit keeps the version that it has.
    AsCommitted,
    /// We never saw the version of that save, and no other may stand in for it.
    Missed,
}

/// How a version came to be a save's.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Fit {
    Due,
    /// The trainer wrote it just after the save.
    Late,
    /// It is later than the save, and counts only where no commit of that save has a version.
    StandIn,
}

/// The run files of one save.
#[derive(Clone)]
pub struct Moment {
    pub name: String,
    /// The files that tell this save from another of its name.
    saved: Vec<Node>,
    /// When it was written. `None` for one that was committed before we began to watch.
    span: Option<Range<i64>>,
    pub seen: Instant,
    pub groups: BTreeMap<String, Recorded>,
    pub departed: BTreeMap<RelPath, Departure>,
    /// The earlier checkpoints that the trainer has spared. `None` where the save is no longer here to be set against them.
    pub spared: Option<Vec<String>>,
}

/// How one save stands at a scan.
#[derive(Clone, Copy)]
pub struct SaveStanding {
    /// The trainer has begun another in its series.
    pub has_later: bool,
    /// It is complete and a later one is too.
    pub is_earlier: bool,
    pub is_committed: bool,
}

/// What holds for all saves at a scan.
#[derive(Clone, Copy)]
pub struct ScanFacts {
    pub settle: Duration,
    /// The run has ended well, or the directory is being pushed.
    pub is_at_rest: bool,
    pub is_pushed: bool,
    /// The trainer has ended, or someone waits for a flush.
    pub is_awaited: bool,
    pub has_trainer_ended: bool,
    /// How much longer the latest export or new file has to be left alone.
    pub unsettled: Duration,
    /// No trainer ran before the first of these times or after the second, so a change then is the user's.
    pub trainer_span: (i64, i64),
}

impl ScanFacts {
    fn is_users(&self, changed_ns: i64) -> bool {
        changed_ns < self.trainer_span.0 || changed_ns > self.trainer_span.1
    }

    fn settle_ns(&self) -> i64 {
        i64::try_from(self.settle.as_nanos()).unwrap_or(i64::MAX)
    }
}

/// Those of a save's files that tell it from another.
fn dating_weights<'a>(nodes: impl Iterator<Item = &'a Node>, is_snapshot: bool) -> Vec<&'a Node> {
    let mut weights: Vec<_> = nodes.filter(|node| files::is_saved(node)).collect();
    // The best model may be written at any step, and so dates no save.
    if weights.iter().any(|node| !is_occasional(node.path.as_str())) {
        weights.retain(|node| !is_occasional(node.path.as_str()));
    }
    // Neither does a numbered copy of a fixed name, such as `model_3.pt` beside `model.pt`.
    let stems: Vec<_> = weights.iter().filter_map(|node| node.path.as_str().rsplit_once('.')).collect();
    let is_copy = |node: &Node| {
        let path = node.path.as_str();
        let added = |(stem, extension): &(&str, &str)| path.strip_prefix(stem)?.strip_suffix(extension);
        stems
            .iter()
            .filter_map(added)
            .any(|added| added.contains(|c: char| c.is_ascii_digit()) && !added.contains('/'))
    };
    if is_snapshot && weights.len() <= MOST_COMPARED {
        weights.retain(|node| !is_copy(node));
    }
    weights
}

pub fn saved_files(checkpoint: &Checkpoint) -> Vec<&Node> {
    let unattached = checkpoint.files().filter(|node| !checkpoint.attached.contains_key(&node.path));
    let weights = dating_weights(unattached, checkpoint.layout.is_snapshot());
    if weights.is_empty() {
        checkpoint.own_files().filter(|node| !files::is_log(node)).collect()
    } else {
        weights
    }
}

/// When the save was written. `saved` are its weights.
fn span_of(checkpoint: &Checkpoint, saved: &[Node], ledger: &Ledger) -> Option<Range<i64>> {
    let own: HashSet<_> = checkpoint.nodes().map(|node| &node.path).collect();
    let is_dating = |node: &&Node| {
        !checkpoint.layout.is_snapshot()
            && !files::is_log(node)
            && (checkpoint.layout != Layout::Numbered || !is_report(node.path.file_name()))
            && own.contains(&node.path)
    };
    // Fixed names may be of any age, so only the last of those dates a save, and those written over since the last commit.
    let has_fixed_names = checkpoint.layout.is_snapshot() || checkpoint.layout == Layout::Numbered;
    let last_ns = saved.iter().map(|node| node.written_ns).max().filter(|_| has_fixed_names);
    let is_rewritten =
        |node: &&Node| ledger.known(&node.path).is_some_and(|known| !known.stamp.is_same_write(node.stamp));
    let dating = || checkpoint.own_files().filter(is_dating).chain(saved.iter().filter(is_rewritten));
    let times = || dating().map(|node| node.written_ns).chain(last_ns);
    // A pointer may still be that of the save before.
    let signals = checkpoint.signals().filter(|node| !has_fixed_names && is_dating(node));
    let signals = signals.map(|node| node.written_ns).chain(checkpoint.signal_ns);
    // One that comes much later has been set right by a start or by the user.
    let latest_ns = times().max()?.saturating_add(LONGEST_PAUSE.as_nanos() as i64);
    Some(times().min()?..times().chain(signals.filter(|at_ns| *at_ns <= latest_ns)).max()?)
}

/// Whether no commit has had a version of it, as a run file or as one of a save's fixed names.
fn is_unknown(version: &Version, ledger: &Ledger) -> bool {
    let is_known =
        |node: &Node| ledger.run_files.contains_key(&node.path) || ledger.known(&node.path).is_some();
    !version.group.nodes.iter().any(is_known)
}

/// Whether it was written after all the weights of the last commit, and within that time of one of its files.
fn follows_last_commit(version: &Version, ledger: &Ledger, within_ns: i64) -> bool {
    let committed = ledger.held.last().map(Held::files).unwrap_or_default();
    let Some(written_ns) = version.group.nodes.iter().map(|node| node.stamp.mtime_ns).max() else {
        return false;
    };
    let after_ns = |node: &Node| written_ns.saturating_sub(node.stamp.mtime_ns);
    dating_weights(committed.iter(), false).into_iter().all(|node| after_ns(node) > 0)
        && committed.iter().any(|node| (1..within_ns).contains(&after_ns(node)))
}

/// The folder of the run that a checkpoint or a note belongs to, where a directory holds several runs.
pub fn own_folder(path: &str) -> Option<&str> {
    Some(run_folder(path)).filter(|folder| !folder.is_empty())
}

impl Moment {
    pub fn of_save(checkpoint: &Checkpoint, ledger: &Ledger) -> Self {
        let saved: Vec<_> = saved_files(checkpoint).into_iter().cloned().collect();
        let span = span_of(checkpoint, &saved, ledger);
        let mut moment = Self { saved, span, ..Self::unwatched(&checkpoint.name) };
        if ledger.held.iter().any(|held| moment.is_of_commit(held)) {
            moment.span = None;
        }
        moment
    }

    /// The same save with the later end that it has now, if the trainer has added its last notes or its signal since.
    pub fn extended(&self, checkpoint: &Checkpoint, ledger: &Ledger) -> Option<Self> {
        let (known, now) = (self.span.as_ref()?, span_of(checkpoint, &self.saved, ledger)?);
        let is_over = ledger.held.iter().any(|held| held.evidence.confirms() && self.is_of_commit(held));
        (now.end > known.end && !is_over).then(|| Self {
            span: Some(known.start..now.end),
            seen: Instant::now(),
            ..self.clone()
        })
    }

    /// For a commit whose own files are no longer a checkpoint here.
    pub fn of_commit(held: &Held) -> Self {
        Self {
            saved: held.files().into_iter().filter(files::is_saved).collect(),
            ..Self::unwatched(&held.name)
        }
    }

    fn unwatched(name: &str) -> Self {
        Self {
            name: name.into(),
            saved: Vec::new(),
            span: None,
            seen: Instant::now(),
            groups: BTreeMap::new(),
            departed: BTreeMap::new(),
            spared: None,
        }
    }

    /// When the save ended, if its version of that file has yet to be found. A commit that has the save and the file has settled that.
    pub fn end_if_undecided(&self, name: &str, ledger: &Ledger) -> Option<i64> {
        let is_decided = self.groups.contains_key(name)
            || ledger.run_files.contains_key(name) && self.was_committed(ledger);
        self.span.as_ref().filter(|_| !is_decided).map(|span| span.end)
    }

    pub fn is_of(&self, checkpoint: &Checkpoint) -> bool {
        let is_same =
            |(own, found): (&Node, &&Node)| own.path == found.path && own.stamp.is_same_write(found.stamp);
        self.name == checkpoint.name && {
            let found = saved_files(checkpoint);
            found.len() == self.saved.len() && self.saved.iter().zip(&found).all(is_same)
        }
    }

    pub fn is_of_commit(&self, held: &Held) -> bool {
        // A snapshot may have all that the one before it had, and a later save's weights too.
        let has_more =
            || held.step.is_none() && dating_weights(held.files().iter(), true).len() > self.saved.len();
        held.name == self.name && held.has(&self.saved) && !has_more()
    }

    /// Whether that commit has its weights, perhaps under another name.
    pub fn is_in(&self, manifest: &Manifest) -> bool {
        let entries = manifest.by_path();
        self.saved
            .iter()
            .all(|node| entries.get(&node.path).is_some_and(|entry| entry.mtime_ns == node.stamp.mtime_ns))
    }

    /// Under any name, since a first save may have passed for a snapshot.
    fn was_committed(&self, ledger: &Ledger) -> bool {
        ledger.held.iter().any(|held| held.has(&self.saved))
    }

    /// Takes the one of a group's versions, oldest first, that belongs to it. It is copied only if that changes it.
    pub fn offer<'a>(
        this: &mut Arc<Self>,
        name: &str,
        versions: impl Iterator<Item = &'a Arc<Version>>,
        (standing, now, ledger): (SaveStanding, &ScanFacts, &Ledger),
    ) {
        for version in versions {
            if let Some(chosen) = this.choose((name, version), standing, now, ledger) {
                Arc::make_mut(this).groups.insert(name.into(), chosen);
            }
        }
        if !this.groups.contains_key(name) {
            Arc::make_mut(this).groups.insert(name.into(), Recorded::AsCommitted);
        }
    }

    /// What it is to have of a group that has come to this version, or `None` to stay as it is.
    fn choose(
        &self,
        (name, version): (&str, &Arc<Version>),
        standing: SaveStanding,
        now: &ScanFacts,
        ledger: &Ledger,
    ) -> Option<Recorded> {
        let (recorded, take) = (self.groups.get(name), |fit| Some(Recorded::Version(version.clone(), fit)));
        let held = match recorded {
            Some(Recorded::Version(held, _)) if Arc::ptr_eq(held, version) => return None,
            Some(Recorded::Version(held, fit)) if held.group.nodes == version.group.nodes => {
                return take(*fit);
            }
            Some(Recorded::Version(held, _)) => Some(held),
            _ => None,
        };
        let (timing, is_last) = (run_files::timing(name, version.group.kind), !standing.has_later);
        let is_whole = !version.group.lacks_weights() || now.is_awaited;
        let mut is_nearest = false;
        if let Some(span) = self.span.as_ref().filter(|_| is_whole) {
            let after_ns = version.written_ns.saturating_sub(span.end);
            // A file that is written at every step must not be taken from the step after the save.
            is_nearest = held.is_none_or(|held| {
                run_files::is_nearer(span, version.written_ns, held.written_ns)
                    && after_ns < held.interval_ns / 2
            });
            let is_prompt = version.group.kind != GroupKind::Export || timing == Timing::WithSaves;
            if after_ns <= 0 {
                return take(Fit::Due);
            }
            if after_ns <= now.settle_ns() && is_prompt && !standing.is_earlier && is_nearest {
                return take(if timing == Timing::WithSaves { Fit::Late } else { Fit::Due });
            }
        }
        let is_new = held.is_none() && is_unknown(version, ledger);
        let is_quiet = now.is_awaited || now.unsettled.is_zero() && version.seen.elapsed() >= now.settle;
        // Any other file may be a part of the save that has begun.
        let is_apart = is_last || now.has_trainer_ended || is_occasional(name);
        let is_free = (is_new || timing == Timing::Own) && is_whole && is_quiet && is_apart;
        // A trainer may end some steps after its last save, and a resume from that save must not skip those.
        // Only a note's last version stays in the bucket then, so any other that was written once, at the end, is taken.
        let is_of_each_step =
            held.is_some_and(|held| version.written_ns.saturating_sub(version.interval_ns) > held.written_ns);
        let is_ahead = version.group.is_state()
            && !is_new
            && (held.is_none() || !is_nearest)
            && (version.group.kind == GroupKind::Note || is_of_each_step && !has_word(name, &["ema"]));
        let is_final = now.is_pushed || now.is_at_rest && !is_ahead;
        match recorded {
            None if standing.is_earlier && run_files::is_setup(name) => take(Fit::Due),
            None if standing.is_earlier => Some(Recorded::Missed),
            _ if standing.is_earlier => None,
            _ if is_free || is_last && (is_final || now.is_users(version.changed_ns())) => take(Fit::Due),
            None if version.group.nodes.iter().all(|node| ledger.has_run_file(node)) => take(Fit::StandIn),
            // The version of the save was gone before we could take it, and this one is the nearest that there is.
            None if !self.was_committed(ledger) && is_whole && timing == Timing::WithSaves && !is_new => {
                take(Fit::StandIn)
            }
            None => Some(Recorded::AsCommitted),
            Some(_) => None,
        }
    }

    fn unsent_versions<'a>(
        &'a self,
        ledger: &'a Ledger,
    ) -> impl Iterator<Item = (&'a String, &'a Arc<Version>)> {
        self.groups.iter().filter_map(|(name, recorded)| match recorded {
            Recorded::Version(version, Fit::Due | Fit::Late)
                if !version.group.nodes.iter().all(|node| ledger.has_run_file(node)) =>
            {
                Some((name, version))
            }
            _ => None,
        })
    }

    /// The names of the groups that no commit is known to have.
    pub fn unsent(&self, ledger: &Ledger) -> Vec<String> {
        self.unsent_versions(ledger).map(|(name, _)| name.clone()).collect()
    }

    /// Whether an export is among those, whose upload takes longer than a write to head.
    pub fn has_much_to_send(&self, ledger: &Ledger) -> bool {
        self.unsent_versions(ledger).any(|(_, version)| version.group.kind == GroupKind::Export)
    }

    /// Lets go of the versions that can no longer be read.
    pub fn forget(&mut self, is_spoiled: impl Fn(&Recorded) -> bool, standing: SaveStanding) {
        for (name, recorded) in
            self.groups.extract_if(.., |_, recorded| is_spoiled(recorded)).collect::<Vec<_>>()
        {
            if standing.is_committed
                || matches!(&recorded, Recorded::Version(version, _) if version.was_sent())
            {
                self.groups.insert(name, Recorded::AsCommitted);
            }
        }
    }

    /// Those of the `departed` files that are gone for this save too. `None` while deletions do not concern it.
    pub fn share_of(
        &self,
        departed: &BTreeMap<RelPath, Departure>,
        (is_first_look, standing): (bool, SaveStanding),
        now: &ScanFacts,
    ) -> Option<BTreeMap<RelPath, Departure>> {
        let is_just_saved = is_first_look && self.span.is_some();
        let has_no_trainer =
            now.is_at_rest || now.has_trainer_ended || is_first_look && now.trainer_span.0 > i64::MIN;
        let counts = |(path, departure): &(&RelPath, &Departure)| {
            **departure != Departure::DeletedByTrainer
                || is_just_saved
                || now.is_at_rest
                || self.departed.contains_key(*path)
        };
        let own = departed.iter().filter(counts).map(|(path, departure)| (path.clone(), *departure));
        (is_just_saved || !standing.has_later && has_no_trainer).then(|| own.collect())
    }

    /// Why its commit is to wait, and for how long at most: a file that has come just after the saves before has yet to
    /// come, or is being written.
    pub fn awaited(
        &self,
        known: &BTreeMap<String, Versions>,
        ledger: &Ledger,
        waited: Duration,
        settle: Duration,
    ) -> Option<(String, Duration)> {
        let span = self.span.as_ref()?;
        self.groups.keys().filter_map(|name| Some((name, known.get(name)?))).find_map(|(name, versions)| {
            let whole = versions.whole.as_ref()?;
            let was_late = || {
                let mut habits = whole.group.nodes.iter().filter_map(|node| ledger.run_files.get(&node.path));
                // A file that was one of the fixed names of the last save has no habit, but its time tells.
                let nearer_ns = span.start.saturating_sub(whole.written_ns).min(settle.as_nanos() as i64);
                habits.any(|habit| habit.late > 0) || follows_last_commit(whole, ledger, nearer_ns)
            };
            let is_outdated = run_files::timing(name, whole.group.kind) == Timing::WithSaves
                && whole.written_ns < span.start;
            let (why, quiet) = match &versions.later {
                _ if !is_outdated => return None,
                Some(later) if whole.group.kind == GroupKind::Export => {
                    (later.fault.why.clone(), later.seen.elapsed())
                }
                Some(later) => (later.fault.why.clone(), waited),
                None if was_late() => {
                    (format!("{name:?} has yet to be written, as it was after the save before"), waited)
                }
                None => return None,
            };
            Some((why, settle.saturating_sub(quiet))).filter(|(_, left)| !left.is_zero())
        })
    }

    /// What the directory has of a group that this save should have too, and has not.
    pub fn lacks(
        &self,
        name: &str,
        versions: &Versions,
        now: &ScanFacts,
        ledger: &Ledger,
    ) -> Option<NotSafe> {
        let held =
            if let Some(Recorded::Version(held, _)) = self.groups.get(name) { Some(held) } else { None };
        let is_due = |version: &Arc<Version>| {
            let is_new = held.is_none() && is_unknown(version, ledger);
            // A new file that never rests is state, and goes with the next save.
            is_new && version.interval_ns > now.settle_ns()
                || run_files::timing(name, version.group.kind) == Timing::Own
        };
        let is_recorded = |version: &Arc<Version>| {
            held.is_some_and(|held| held.group.nodes == version.group.nodes)
                || version.group.nodes.iter().all(|node| ledger.has_run_file(node))
        };
        match (&versions.later, &versions.whole) {
            (Some(later), whole) => {
                let is_stuck = now.has_trainer_ended && now.is_at_rest || later.is_lasting();
                (whole.as_ref().is_none_or(is_due) || is_stuck).then(|| later.fault.clone())
            }
            (None, Some(whole)) if is_due(whole) && !is_recorded(whole) => Some(NotSafe::uploading(name)),
            _ => None,
        }
    }
}
