//! Confirms a commit once evidence has come. Its bytes are in the bucket already, so that takes one write to head.

use std::sync::Arc;

use super::judge;
use super::prefix::HeldPrefix;
use crate::error::Result;
use crate::layout::{Checkpoint, Status, Succeeded};
use crate::model::commit::Standing;
use crate::model::evidence::Evidence;
use crate::model::id::CommitId;
use crate::model::manifest::Manifest;
use crate::publish::send::compare::Difference;
use crate::publish::setup::Setup;
use crate::repo::{CommitKind, Uploaded, View};

/// The unconfirmed commits of this run, each with its checkpoint as it was then. The trainer may have written over that
/// by the time that it proves to have been whole.
#[derive(Default)]
pub struct Unconfirmed(Vec<(CommitId, Checkpoint)>);

/// What can show that an earlier save was whole.
pub enum Proof<'a> {
    /// The trainer has gone on from it. With several nodes that speaks only for the leader's files.
    Succession(&'a Succeeded),
    /// These commits have all that a confirmed one after them has.
    LaterCommit(&'a [CommitId]),
}

impl Unconfirmed {
    pub fn note(&mut self, id: &CommitId, checkpoint: &Checkpoint) {
        self.0.retain(|(known, _)| known != id);
        self.0.push((id.clone(), checkpoint.clone()));
    }

    /// One that has proved whole.
    pub fn next(&mut self, view: &View, proof: Proof) -> Option<(CommitId, Checkpoint)> {
        self.0.retain(|(id, _)| {
            view.commit(id).is_some_and(|commit| {
                commit.is_current() && !commit.evidence.confirms() && commit.standing != Standing::Behind
            })
        });
        let ((id, checkpoint), evidence, status) = match proof {
            Proof::Succession(succeeded) => (
                self.0.iter().rfind(|(_, checkpoint)| succeeded.includes(checkpoint))?,
                Evidence::Succession,
                Status::Current,
            ),
            Proof::LaterCommit(proven) => {
                let has_later = |id| {
                    view.commit(id).is_some_and(|own| {
                        view.by_series()
                            .newest_of(own.series())
                            .is_some_and(|newest| newest.evidence.confirms())
                    })
                };
                (
                    self.0.iter().find(|(id, _)| proven.contains(id) && has_later(id))?,
                    Evidence::Precedent,
                    Status::Earlier,
                )
            }
        };
        Some((id.clone(), Checkpoint { evidence, status, ..checkpoint.clone() }))
    }

    pub fn rename(&mut self, old: &CommitId, new: &CommitId) {
        self.0.iter_mut().filter(|(id, _)| id == old).for_each(|(id, _)| id.clone_from(new));
    }

    pub fn forget(&mut self, id: &CommitId) {
        self.0.retain(|(known, _)| known != id);
    }
}

/// Gives the commit the evidence of the checkpoint that it was made from.
pub async fn confirm(
    setup: &Setup,
    prefix: &mut HeldPrefix,
    id: &CommitId,
    checkpoint: &Checkpoint,
) -> Result<()> {
    let view = prefix.writer.view();
    let Some(commit) = view.commit(id) else { return Ok(()) };
    let Some(manifest) = prefix.writer.inventory.sound_manifest(commit).await? else { return Ok(()) };
    let newest = view.by_series().newest_of(commit.series());
    let kind = match newest {
        _ if commit.standing == Standing::Behind => CommitKind::Behind,
        Some(newest) if newest.sequence > commit.sequence && newest.evidence.confirms() => {
            CommitKind::Backlog
        }
        Some(newest) if newest.step > commit.step && checkpoint.status != Status::Current => {
            CommitKind::Backlog
        }
        _ if view.head.is_newest(id) => CommitKind::Newest,
        _ => judge::kind_at_size(setup, &view, checkpoint, commit.bytes),
    };
    let manifest = Arc::new(Manifest { evidence: checkpoint.evidence.clone(), ..Manifest::clone(&manifest) });
    let is_progress = commit.standing == Standing::Pending;
    let confirmed = Uploaded { is_progress, ..Uploaded::new(setup.settings(), manifest, kind) };
    prefix.confirm(&confirmed).await?;
    judge::remember(
        setup,
        &confirmed.manifest,
        checkpoint,
        &Difference::default(),
        kind == CommitKind::Newest,
    )
    .await;
    if matches!(kind, CommitKind::Newest | CommitKind::Beside) && commit.run_files.is_some() {
        let recorded = setup.state.record(|ledger| ledger.adopt_run_files(&confirmed.manifest)).await;
        recorded.unwrap_or_else(|error| tracing::warn!("{error}"));
    }
    if kind == CommitKind::Newest {
        setup.repo.transfer.vitals.readings().waiting_since = None;
    }
    tracing::info!(commit = %id, "{:?} is now {}", commit.name, checkpoint.evidence);
    Ok(())
}
