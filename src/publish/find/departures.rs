//! Finds the files that were run files and are none now, and remembers which of those a trainer has deleted. A restore on
//! the same disk could otherwise not tell its deletions from the user's.

use std::collections::{BTreeMap, BTreeSet};

use crate::disk::state_dir::StateDir;
use crate::layout::run_files::{self, FileGroup, GroupKind};
use crate::layout::{LocalTree, Tree};
use crate::model::keys;
use crate::model::node::NodeKind;
use crate::model::path::RelPath;

/// Why a file that was a run file is none any more.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Departure {
    Deleted,
    /// It is state, which went while a trainer ran. The saves before that keep it.
    DeletedByTrainer,
    /// It travels in another way now, or not at all.
    Reclassified,
}

/// `was_just_in_use` says whether the scan before found the file, and no trainer had ended by then.
pub async fn find(
    groups: &BTreeMap<String, FileGroup>,
    state: &StateDir,
    tree: &LocalTree,
    was_just_in_use: impl Fn(&RelPath) -> bool,
) -> BTreeMap<RelPath, Departure> {
    let ledger = state.ledger();
    let present: BTreeSet<_> =
        groups.values().flat_map(|group| &group.nodes).map(|node| &node.path).collect();
    let gone: Vec<_> =
        state.side.sent().into_iter().filter(|node| tree.node(node.path.as_str()).is_none()).collect();
    let notes = run_files::groups(&Vec::from_iter(&gone), std::iter::empty(), |_| false).into_values();
    let notes = notes
        .filter(|group| group.kind == GroupKind::Note)
        .flat_map(|group| group.nodes)
        .map(|node| node.path);
    let known = ledger.run_files.keys().filter(|path| !present.contains(path)).cloned();
    let departure = |path: RelPath| {
        let is_trainers = ledger.run_files.get(&path).is_some_and(|known| {
            known.is_deleted_by_trainer || run_files::is_state(&path) && was_just_in_use(&path)
        });
        match tree.node(path.as_str()) {
            Some(node) if node.kind != NodeKind::Directory => (path, Departure::Reclassified),
            _ if is_trainers => (path, Departure::DeletedByTrainer),
            _ => (path, Departure::Deleted),
        }
    };
    let departed: BTreeMap<_, _> =
        known.chain(notes).filter(|path| !keys::is_reserved(path)).map(departure).collect();
    let is_trainers = |path: &RelPath| departed.get(path) == Some(&Departure::DeletedByTrainer);
    if ledger.run_files.iter().any(|(path, known)| known.is_deleted_by_trainer != is_trainers(path)) {
        let recorded = state.record(|ledger| {
            ledger
                .run_files
                .iter_mut()
                .for_each(|(path, known)| known.is_deleted_by_trainer = is_trainers(path))
        });
        recorded.await.unwrap_or_else(|error| tracing::warn!("{error}"));
    }
    departed
}
