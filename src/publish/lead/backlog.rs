//! Chooses the earlier checkpoints on disk that are worth a late upload. One that the bucket once had
//! and has pruned is never sent again.

use std::collections::{BTreeMap, BTreeSet};

use crate::disk::ledger::Ledger;
use crate::layout::Checkpoint;
use crate::model::commit::Standing;
use crate::model::digest::Digest;
use crate::model::{retention, time};
use crate::publish::send::compare;
use crate::repo::{CommitKind, Writer};

pub struct Backlog {
    /// The checkpoints whose upload has been tried.
    tried: BTreeSet<String>,
    /// The same for the current checkpoints of other series, which may be saved again.
    dealt_with: BTreeMap<String, Digest>,
    /// The checkpoints that were on disk at the start, or have been committed since. If the bucket lacks one of these,
    /// it may have been pruned on purpose.
    maybe_pruned: BTreeSet<String>,
}

impl Backlog {
    pub fn new(inherited: BTreeSet<String>) -> Self {
        Self { tried: BTreeSet::new(), dealt_with: BTreeMap::new(), maybe_pruned: inherited }
    }

    pub fn note_saved(&mut self, name: &str) {
        self.maybe_pruned.insert(name.into());
    }

    /// The first of a scan's `others` that has not been dealt with.
    pub fn next_other(&self, others: &[Checkpoint]) -> Option<Checkpoint> {
        others.iter().find(|other| self.dealt_with.get(&other.name) != Some(&other.fingerprint())).cloned()
    }

    /// The names of those of them that are yet to be committed.
    pub fn waiting_others(&self, others: &[Checkpoint], ledger: &Ledger) -> Vec<String> {
        let is_waiting = |other: &&Checkpoint| {
            self.dealt_with.get(&other.name) != Some(&other.fingerprint())
                && !ledger.is_synced(&other.members)
        };
        others.iter().filter(is_waiting).map(|other| other.name.clone()).collect()
    }

    pub fn has_tried(&self, name: &str) -> bool {
        self.tried.contains(name)
    }

    /// For when the bucket has lost commits.
    pub fn try_all_again(&mut self) {
        (self.tried, self.dealt_with) = Default::default();
    }

    /// For those that a new commit names. Retention may have dropped one before that.
    pub fn try_again(&mut self, kept: &[String]) {
        self.tried.retain(|name| !kept.contains(name));
    }

    /// The oldest of the `earlier` checkpoints that `current` names as `kept`, and that the bucket lacks.
    pub fn before(
        &mut self,
        writer: &Writer,
        current: &Checkpoint,
        earlier: &[Checkpoint],
        kept: &[String],
    ) -> Option<(Checkpoint, CommitKind)> {
        let (view, policy) = (writer.view(), writer.fenced.repo.settings.retention());
        let is_lacking = |earlier: &&Checkpoint| {
            kept.contains(&earlier.name)
                && !self.tried.contains(&earlier.name)
                && earlier.evidence.confirms()
                && earlier.step.is_some_and(|step| Some(step) < current.step)
                && !view.commits.iter().any(|commit| commit.name == earlier.name && commit.is_resumable())
        };
        let best = earlier.iter().find(is_lacking).filter(|_| view.gap.is_none() && view.halt().is_none())?;
        let kind = match view.by_series().newest_of(best.series()) {
            // Retention would drop it again before the commit that names it, so it goes up right after that.
            Some(newest) if best.step <= newest.step && !policy.has_no_rule() => return None,
            Some(newest) if best.step <= newest.step => CommitKind::Backlog,
            // It would take followers back from a delta, or cannot be resumed from.
            _ if !view.head.deltas.is_empty() || !best.may_resume => return None,
            Some(newest) if view.head.is_newest(&newest.id) => CommitKind::Newest,
            None if view.head.newest.is_none() => CommitKind::Newest,
            _ => return None,
        };
        if kind == CommitKind::Newest {
            self.tried.insert(best.name.clone());
        }
        Some((best.clone(), kind))
    }

    pub fn note_dealt_with(&mut self, name: &str, fingerprint: Digest) {
        self.dealt_with.insert(name.into(), fingerprint);
    }

    pub fn forget_others(&mut self) {
        self.dealt_with.clear();
    }

    pub fn note_tried(&mut self, name: String) {
        self.tried.insert(name);
    }

    /// Chooses among the `earlier` checkpoints that the bucket lacks: the best, or else the newest that retention would
    /// keep.
    pub fn next(&self, writer: &Writer, earlier: &[Checkpoint]) -> Option<Checkpoint> {
        let (view, policy) = (writer.view(), writer.fenced.repo.settings.retention());
        if earlier.is_empty() || view.gap.is_some() || retention::halt(&view.commits, &view.head).is_some() {
            return None;
        }
        let names = |is_abandoned| {
            view.commits
                .iter()
                .filter(|c| {
                    c.abandoned.is_some() == is_abandoned
                        && !matches!(c.standing, Standing::Pending | Standing::Damaged)
                })
                .map(|c| &c.name)
                .collect::<BTreeSet<_>>()
        };
        let (present, abandoned) = (names(false), names(true));
        let by_series = view.by_series();
        let newest = |checkpoint: &Checkpoint| by_series.newest_of(checkpoint.series());
        let is_kept = |checkpoint: &Checkpoint| {
            let by_trainer =
                newest(checkpoint).into_iter().flat_map(|newest| newest.best.iter().chain(&newest.spared));
            view.head.best.iter().chain(by_trainer).any(|kept| *kept == checkpoint.name)
        };
        let is_lacking = |checkpoint @ Checkpoint { name, step, .. }: &&Checkpoint| {
            let was_never_had = *step > view.head.retired_step
                || !self.maybe_pruned.contains(name)
                || abandoned.contains(name)
                || is_kept(checkpoint);
            was_never_had
                && !present.contains(name)
                && !self.tried.contains(name)
                && step.is_some()
                && checkpoint.evidence.confirms()
                && newest(checkpoint).is_some_and(|newest| *step <= newest.step)
        };
        let is_wanted = |checkpoint: &&Checkpoint| {
            let own = by_series.commits_of(checkpoint.series()).into_iter();
            let steps: BTreeSet<_> = own.map(|commit| commit.step).collect();
            let newer = steps
                .iter()
                .rev()
                .take(policy.keep.unwrap_or(0))
                .take_while(|step| **step > checkpoint.step)
                .count();
            let age = checkpoint.members.iter().map(|node| time::age(node.written_ns)).min();
            policy.has_no_rule()
                || !policy.reasons(newer, checkpoint.step.unwrap_or(0), age.unwrap_or_default()).is_empty()
        };
        let is_imported = |checkpoint: &&Checkpoint| {
            checkpoint.layout.description().is_some()
                && self.maybe_pruned.contains(&checkpoint.name)
                && writer.inventory.has_found(checkpoint)
        };
        let has_late_attachment = |checkpoint: &&Checkpoint| {
            let files = || (checkpoint.files().count() + checkpoint.state.len()) as u64;
            !checkpoint.attached.is_empty()
                && !self.tried.contains(&checkpoint.name)
                && checkpoint.step < view.head.newest_step()
                && compare::namesake(&view, checkpoint)
                    .is_some_and(|commit| commit.standing == Standing::Regular && commit.files < files())
        };
        let lacking =
            || earlier.iter().rev().filter(is_lacking).filter(|checkpoint| !is_imported(checkpoint));
        lacking()
            .find(|checkpoint| is_kept(checkpoint))
            .or_else(|| lacking().find(is_wanted))
            .or_else(|| earlier.iter().rev().find(has_late_attachment))
            .cloned()
    }
}
