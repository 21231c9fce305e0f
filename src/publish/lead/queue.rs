//! The checkpoints on their way from the scanner to a commit. Only the newest waits, and one that it replaces is skipped.

use std::sync::Arc;

use super::backlog::Backlog;
use super::save::Saver;
use crate::model::digest::Digest;
use crate::publish::find::pin::Pinned;
use crate::publish::find::scans::Scan;

#[derive(Default)]
pub struct Queue {
    pub latest: Arc<Scan>,
    /// The current checkpoint, until it has been dealt with.
    pub pending: Option<Arc<Pinned>>,
    /// The latest scan whose current checkpoint has been dealt with.
    pub done: Arc<Scan>,
    /// A scan before this ticket showed a checkpoint that was then lost to a rewrite.
    pub first_valid: u64,
    /// The fingerprint of the last checkpoint that was committed, or found to be.
    pub saved: Option<Digest>,
    /// Whether an earlier checkpoint goes before the next new one, so that a flush is not starved.
    pub owes_backlog: bool,
    /// Whether another series has had the last turn, so that neither starves the other.
    pub was_others_turn: bool,
}

impl Queue {
    /// The earlier checkpoints that a restore is to bring with the current one.
    pub fn kept_names(&self, Saver { scans, prefix, .. }: &Saver) -> Vec<String> {
        let Some(pinned) = &self.pending else {
            let view = prefix.writer.view();
            return view
                .head
                .newest
                .iter()
                .flat_map(|newest| newest.best.iter().chain(&newest.spared))
                .cloned()
                .collect();
        };
        let moment = scans.moment_of(&pinned.checkpoint);
        let spared = moment.iter().flat_map(|moment| moment.spared.iter().flatten());
        pinned.checkpoint.best.iter().chain(spared).cloned().collect()
    }

    /// The names of the checkpoints that a restore would need and that are yet to be committed.
    pub fn on_their_way(&self, saver: &Saver, backlog: &Backlog) -> Vec<String> {
        let (view, ledger) = (saver.prefix.writer.view(), saver.setup.state.ledger());
        let delta =
            view.head.restorable_deltas().last().map(|last| &last.commit).filter(|last| last.step.is_some());
        let waiting = saver.scans.waiting().filter(|next| Some(next.fingerprint) != self.saved);
        let current =
            self.pending.iter().chain(&waiting).map(|pinned| &pinned.checkpoint).filter(|current| {
                !ledger.is_synced(&current.members) && delta.is_none_or(|delta| delta.name != current.name)
            });
        let is_lacking = |name: &String| {
            self.latest.earlier.iter().any(|earlier| earlier.name == *name)
                && !backlog.has_tried(name)
                && !view.commits.iter().any(|commit| commit.name == *name && commit.is_resumable())
        };
        current
            .map(|current| current.name.clone())
            .chain(backlog.waiting_others(&self.latest.others, &ledger))
            .chain(self.kept_names(saver).into_iter().filter(is_lacking))
            .collect()
    }

    /// A checkpoint that the other nodes are being asked for gives way only to a new save of itself.
    pub fn take_scan(&mut self, Saver { setup, scans, peers, .. }: &Saver) {
        let called = self.pending.as_ref().filter(|pinned| peers.is_calling(pinned));
        let must_wait =
            |next: &Pinned| called.is_some_and(|called| called.checkpoint.name != next.checkpoint.name);
        let Some((scan, pinned)) = scans.take(must_wait) else { return };
        if scan.ticket != self.latest.ticket {
            self.latest = scan;
        }
        if let Some(pinned) = pinned {
            let passed_over = self.pending.replace(pinned.clone());
            setup
                .repo
                .transfer
                .vitals
                .skipped
                .add(passed_over.is_some_and(|old| old.fingerprint != pinned.fingerprint).into());
        }
    }
}
