//! Enters a commit in head. That swap is the commit, and it comes only after all its bytes and its manifest are in the store.

use std::sync::Arc;

use super::displace::Arrival;
use super::fenced::Fenced;
use super::inventory::Inventory;
use super::kind::CommitKind;
use super::{displace, manifests};
use crate::config::{ReadyWhen, Settings};
use crate::error::Result;
use crate::model::commit::{Commit, Delta, Standing};
use crate::model::head::Head;
use crate::model::id::CommitId;
use crate::model::manifest::Manifest;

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
    /// The version before it, if that has the same weights.
    pub amends: Option<CommitId>,
    /// The commit that has the same checkpoint and has been damaged. Its pins and tags pass to this one.
    pub repairs: Option<Commit>,
}

impl Uploaded {
    pub fn new(settings: &Settings, manifest: Arc<Manifest>, kind: CommitKind) -> Self {
        let ready = settings.ready_when == ReadyWhen::FirstCommit;
        Self { manifest, kind, is_progress: true, ready, copy_of: None, amends: None, repairs: None }
    }

    pub(super) fn set_markers(&self, head: &mut Head) {
        head.finished &= !(self.is_progress && matches!(self.kind, CommitKind::Newest | CommitKind::Beside));
        head.ready |= self.ready && self.kind == CommitKind::Newest;
    }
}

/// Adds a commit to the catalog in the same write that displaces those in its way.
pub(super) async fn enter(
    (fenced, inventory): (&Fenced, &mut Inventory),
    Uploaded { manifest, kind, repairs, .. }: &Uploaded,
    commit: &Commit,
    also: impl Fn(&mut Head),
) -> Result<Commit> {
    let (kind, repaired) = (*kind, repairs.as_ref().map(|old| &old.id));
    loop {
        let displaced = match kind.has_plain_keys() {
            true => displace::make_way(fenced, inventory, manifest, Arrival::Save { repaired }).await?,
            false => Vec::new(),
        };
        let entered = fenced.update_if(|head, commits| {
            if commits.iter().any(|other| other.id == commit.id) {
                return true;
            }
            repaired.into_iter().for_each(|old| head.pass_on_marks(old, &commit.id));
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

/// Gives a commit the evidence of its manifest, and the place in the catalog that this earns it.
pub(super) async fn confirm(
    (fenced, inventory): (&Fenced, &mut Inventory),
    confirmed: &Uploaded,
) -> Result<()> {
    let Uploaded { manifest, kind, .. } = confirmed;
    let is_pending =
        fenced.view().commit(&manifest.id).is_some_and(|commit| commit.standing == Standing::Pending);
    let arrival =
        if *kind == CommitKind::Backlog { Arrival::Return } else { Arrival::Save { repaired: None } };
    loop {
        let displaced = match is_pending && kind.has_plain_keys() {
            true => displace::make_way(fenced, inventory, manifest, arrival).await?,
            false => Vec::new(),
        };
        let entered = fenced.update_if(|head, commits| {
            if !displaced.iter().all(|displaced| displaced.apply(head, commits)) {
                return false;
            }
            for commit in
                commits.iter_mut().filter(|commit| commit.id == manifest.id && !commit.evidence.confirms())
            {
                (commit.evidence, commit.standing) = (manifest.evidence.clone(), kind.standing());
                // Followers look at the other series when this count rises.
                head.sequence = head.sequence.saturating_add(u64::from(is_pending && head.has_other_series));
                if *kind == CommitKind::Newest {
                    head.newest = Some(commit.clone());
                }
            }
            confirmed.set_markers(head);
            true
        });
        if entered.await? {
            return Ok(());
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
