//! The rules of completeness that need more than one look at a tree. A state file vouches for the
//! files as they were when it was written, and for no later write to them.

use std::collections::BTreeMap;
use std::time::Duration;

use crate::disk::ledger::{Ledger, SeenComplete};
use crate::disk::state_dir::StateDir;
use crate::disk::{blocking, writers};
use crate::error::Result;
use crate::layout::{self, Checkpoint, Layout, LocalTree, Rules, Status, Survey, Tree, files};
use crate::model::keys;
use crate::model::node::{Node, Stamp};
use crate::model::path::RelPath;
use crate::model::time::Timestamp;

/// What a look at the directory goes by.
#[derive(Clone, Copy)]
pub struct Lens {
    pub rules: Rules,
    pub settle: Duration,
    /// When we began to watch. Of a save before that we cannot know whether it was seen to end.
    pub since_ns: i64,
}

pub async fn look(state: &StateDir, lens: Lens) -> Result<(LocalTree, Survey)> {
    let tree = LocalTree::scan(state).await?;
    let mut survey = layout::survey(&tree, lens.rules).await?;
    let (ledger, root, lock) = (state.ledger(), state.dir.clone(), tree.file(keys::LOCK).cloned());
    blocking(move || {
        for checkpoint in survey.checkpoints.iter_mut().filter(|checkpoint| checkpoint.is_complete()) {
            if checkpoint.layout == Layout::Files && files::holds_weights(&checkpoint.members) {
                // A log never settles, and must not hold back the weights.
                let others = checkpoint.members.iter().filter(|node| node.is_file() && !files::is_log(node));
                let settled_at = others
                    .map(|node| node.stamp.ctime_ns)
                    .max()
                    .unwrap_or(0)
                    .saturating_add(lens.settle.as_nanos() as i64);
                let is_busy = |node: &Node| {
                    node.stamp.ctime_ns > settled_at
                        && Timestamp::from_nanos(node.stamp.ctime_ns).age() < lens.settle
                        || writers::is_open_for_writing(&node.path.under(&root))
                };
                checkpoint.members.retain(|node| !files::is_log(node) || !is_busy(node));
            }
            vet(checkpoint, &ledger, lock.as_ref(), lens.since_ns);
        }
        Ok((tree, survey))
    })
    .await
}

pub fn seen_complete(checkpoint: &Checkpoint) -> SeenComplete {
    let data = checkpoint.vouched().map(|node| (node.path.clone(), node.stamp)).collect();
    SeenComplete { fingerprint: checkpoint.save_fingerprint(), state: state_stamps(checkpoint), data }
}

pub fn was_seen(checkpoint: &Checkpoint, ledger: &Ledger) -> bool {
    ledger.complete.as_ref().is_some_and(|seen| seen.fingerprint == checkpoint.save_fingerprint())
}

fn state_stamps(checkpoint: &Checkpoint) -> BTreeMap<RelPath, Stamp> {
    checkpoint.state.iter().map(|state| (state.node.path.clone(), state.node.stamp)).collect()
}

/// The first of the files that was written after the state file that should vouch for it.
pub fn outlives_state<'a>(
    checkpoint: &Checkpoint,
    mut files: impl Iterator<Item = &'a Node>,
) -> Option<String> {
    let state = &checkpoint.state.iter().max_by_key(|state| state.node.stamp.mtime_ns)?.node;
    files.find(|node| node.stamp.mtime_ns > state.stamp.mtime_ns).map(|node| rewritten(node, &state.path))
}

fn rewritten(node: &Node, state: &RelPath) -> String {
    format!(
        "{:?} was written after {state:?}, as by a save that did not end; if it is whole, touch {state:?}",
        node.path
    )
}

fn vet(checkpoint: &mut Checkpoint, ledger: &Ledger, lock: Option<&Node>, since_ns: i64) {
    let fault = lock
        .and_then(|lock| locked(checkpoint, ledger, lock))
        .or_else(|| unvouched(checkpoint, ledger, since_ns));
    match fault {
        Some(fault) => checkpoint.mark_incomplete(fault),
        None => checkpoint.needs_quiet |= outlives_state(checkpoint, checkpoint.members.iter()).is_some(),
    }
}

fn locked(checkpoint: &Checkpoint, ledger: &Ledger, lock: &Node) -> Option<String> {
    // A snapshot is also changed by a deletion, which leaves no time behind.
    let is_older = checkpoint.layout != Layout::Files
        && checkpoint.nodes().all(|node| node.stamp.ctime_ns < lock.stamp.ctime_ns);
    (!was_seen(checkpoint, ledger) && !is_older).then(|| format!("the trainer holds {}", keys::LOCK))
}

fn unvouched(checkpoint: &Checkpoint, ledger: &Ledger, since_ns: i64) -> Option<String> {
    let state = &checkpoint.state.first()?.node;
    if checkpoint.status == Status::Earlier {
        return outlives_state(checkpoint, checkpoint.vouched());
    }
    let is_same_state = |seen: &&SeenComplete| {
        seen.state.get(&state.path).is_some_and(|stamp| stamp.is_same_write(state.stamp))
    };
    if let Some(seen) = ledger.complete.as_ref().filter(is_same_state) {
        let is_rewritten =
            |node: &&Node| seen.data.get(&node.path).is_some_and(|stamp| !stamp.is_same_write(node.stamp));
        return checkpoint.vouched().find(is_rewritten).map(|node| rewritten(node, &state.path));
    }
    // In a directory that we meet for the first time, the order of mtimes may be that of `cp -r`.
    ledger.boot.as_ref()?;
    let is_late = |node: &Node| node.stamp.mtime_ns > state.stamp.mtime_ns;
    // A writer that puts the state file first leaves all its files late, and we saw it begin.
    let went_unwatched = ledger.interrupted && state.stamp.ctime_ns < since_ns;
    if checkpoint.vouched().all(is_late) && !went_unwatched {
        return None;
    }
    outlives_state(
        checkpoint,
        checkpoint.vouched().filter(|node| ledger.content(&node.path, node.stamp).is_none()),
    )
}
