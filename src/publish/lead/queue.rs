//! The checkpoints on their way from the scanner to a commit. Only the newest waits, and one that it replaces is skipped.

use std::sync::Arc;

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
