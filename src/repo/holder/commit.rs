//! Enters a commit in head. That swap is the commit, and it comes only after all its bytes and its manifest are in the store.

use std::sync::Arc;

use super::fenced::Fenced;
use super::inventory::Inventory;
use super::{displace, manifests};
use crate::error::Result;
use crate::model::commit::{Commit, Delta, Standing};
use crate::model::head::Head;
use crate::model::id::CommitId;
use crate::model::manifest::Manifest;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CommitKind {
    Newest,
    /// Older than the newest, and uploaded late.
    Backlog,
    /// Saved after the newest, with a lower step.
    Behind,
}

/// A manifest whose bytes are all in the store.
pub struct Uploaded {
    pub manifest: Arc<Manifest>,
    pub kind: CommitKind,
    /// Whether it shows that training goes on, and so withdraws `.finished`.
    pub is_progress: bool,
    /// Whether `.ready` goes up with it.
    pub ready: bool,
    /// The delta that it is the full copy of.
    pub copy_of: Option<CommitId>,
}

/// Adds a commit to the catalog in the same write that displaces those in its way.
pub(super) async fn enter(
    (fenced, inventory): (&Fenced, &mut Inventory),
    manifest: &Manifest,
    commit: &Commit,
    kind: CommitKind,
    also: impl Fn(&mut Head),
) -> Result<Commit> {
    loop {
        let displaced = match kind {
            CommitKind::Behind => Vec::new(),
            _ => displace::make_way(fenced, inventory, manifest, true).await?,
        };
        let entered = fenced.update_if(|head, commits| {
            if commits.iter().any(|other| other.id == commit.id) {
                return true;
            }
            if !displaced.iter().all(|displaced| displaced.apply(head, commits)) {
                return false;
            }
            head.sequence = head.sequence.saturating_add(1);
            let commit = commits.push_mut(Commit { sequence: head.sequence, ..commit.clone() });
            if kind == CommitKind::Newest {
                head.newest = Some(commit.clone());
            }
            also(head);
            true
        });
        if entered.await? {
            return Ok(fenced.view().commit(&commit.id).unwrap_or(commit).clone());
        }
    }
}

/// Commits a delta, while the `Writer` may be busy with a full upload. It touches no plain key and takes no `.lock`. Its
/// attempt's record stays for as long as it is in head, so any later holder, of any release, can collect it.
///
/// `None` if the chain has another end than in `seen`. No sweep may run between the announcement and this.
pub async fn commit_delta(fenced: &Fenced, seen: &Head, manifest: &Arc<Manifest>) -> Result<Option<Delta>> {
    let Some(base) = seen.chain_end() else { return Ok(None) };
    let delta = Delta {
        commit: Commit {
            sequence: seen.sequence,
            ..manifests::store(fenced, manifest, Standing::Regular).await?
        },
        base: base.id.clone(),
        stored_bytes: manifest.objects().map(|(_, sums)| sums.size).sum(),
    };
    let entered = fenced.update_if(|head, _| {
        if !head.finished && head.chain_end().is_some_and(|end| end.id == base.id) {
            head.deltas.push(delta.clone());
        }
        head.has_delta(&manifest.id)
    });
    Ok(entered.await?.then_some(delta))
}
