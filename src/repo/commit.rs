//! The steps of a commit around its data: `.lock` and the announcement before; manifest, head, plain
//! keys and unlock after. The swap of head is the commit, and only `Uploaded` can reach it.

use std::sync::Arc;

use super::writer::may_share_keys;
use super::{Attempt, Lease, Repo, Writer};
use crate::disk::blocking;
use crate::error::{Error, Kind, Result};
use crate::layout::Checkpoint;
use crate::model::commit::{Commit, CommitId, Standing};
use crate::model::digest::Digest;
use crate::model::head::Head;
use crate::model::manifest::Manifest;
use crate::model::time::Timestamp;
use crate::model::{document, keys, limits, retention};
use crate::store::Condition;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    Newest,
    /// Older than the newest, and uploaded late.
    Backlog,
    /// Saved after the newest, with a lower step.
    Behind,
}

/// A manifest whose bytes are all in the store.
pub struct Uploaded {
    pub manifest: Arc<Manifest>,
    pub role: Role,
    /// Whether it shows that training goes on, and so withdraws `.finished`.
    pub is_progress: bool,
    /// Whether `.ready` goes up with it.
    pub ready: bool,
    /// The delta that it is the full copy of.
    pub copy_of: Option<CommitId>,
}

impl Writer {
    /// The role of the checkpoint that the trainer's state file names.
    pub fn role_of(&self, checkpoint: &Checkpoint) -> Role {
        let (view, step) = (self.view(), checkpoint.step);
        if view.head.newest.as_ref().is_some_and(|newest| checkpoint.layout.succeeds(&newest.layout)) {
            return Role::Newest;
        }
        let newest = view.head.newest_step();
        let has_caught_up =
            step == newest && step.is_some() && retention::is_halted(&view.commits, &view.head);
        if step < newest || has_caught_up { Role::Behind } else { Role::Newest }
    }

    /// Whether a checkpoint's bytes may live at its plain keys alone: no commit has had those keys,
    /// and no DELETE or copy can still be on its way to them.
    pub fn may_go_plain(&self, name: &str, step: Option<u64>, role: Role) -> bool {
        let view = self.view();
        role != Role::Behind
            && step > view.head.retired_step
            && view.gap.is_none()
            && view.commits.iter().all(|commit| !may_share_keys(commit, name, step))
    }

    pub async fn begin(&mut self, attempt: &Attempt, role: Role) -> Result<()> {
        if role == Role::Newest {
            self.raise_lock().await?;
        } else {
            self.lease.confirm().await?;
        }
        self.repo.announce(attempt).await
    }

    /// Swaps head. `conclude` must follow, and after an error `recover`.
    pub async fn commit(&mut self, uploaded: &Uploaded) -> Result<Commit> {
        let Uploaded { manifest, role, is_progress, ready, copy_of } = uploaded;
        let standing = if *role == Role::Behind { Standing::Behind } else { Standing::Regular };
        let commit = Commit {
            copy_of: copy_of.clone(),
            ..self.repo.store_manifest(&self.lease, manifest, standing).await?
        };
        self.enter(manifest, &commit, *role, |head| {
            head.team.iter_mut().for_each(|team| team.call = None);
            if *role == Role::Newest {
                head.finished &= !is_progress;
                head.ready |= *ready;
            }
        })
        .await
    }

    /// Brings the plain keys up to the commit, and lifts `.lock`.
    pub async fn conclude(&mut self, uploaded: &Uploaded) -> Result<()> {
        match uploaded.role {
            Role::Newest => self.mirror_to(Some(uploaded.manifest.clone())).await?,
            Role::Backlog => self.copy_quietly(&uploaded.manifest).await?,
            Role::Behind => {}
        }
        self.repo.transfer.delete(&keys::attempt(&uploaded.manifest.id)).await
    }

    /// Adds a commit to the catalog in the same write that displaces those in its way.
    pub(super) async fn enter(
        &mut self,
        manifest: &Manifest,
        commit: &Commit,
        role: Role,
        also: impl Fn(&mut Head),
    ) -> Result<Commit> {
        loop {
            let displaced =
                if role == Role::Behind { Vec::new() } else { self.make_way(manifest, true).await? };
            let entered = self.lease.update(|head, commits| {
                if commits.iter().any(|other| other.id == commit.id) {
                    return Ok(());
                }
                displaced.iter().try_for_each(|displaced| displaced.apply(head, commits))?;
                head.sequence = head.sequence.saturating_add(1);
                let commit = Commit { sequence: head.sequence, ..commit.clone() };
                if role == Role::Newest {
                    head.newest = Some(commit.clone());
                }
                commits.push(commit);
                also(head);
                Ok(())
            });
            match entered.await {
                Err(error) if error.kind == Kind::Changed => {}
                outcome => return outcome.map(|()| self.view().commit(&commit.id).unwrap_or(commit).clone()),
            }
        }
    }
}

impl Repo {
    /// The commit that this returns has yet to get its sequence number.
    pub(super) async fn store_manifest(
        &self,
        lease: &Lease,
        manifest: &Arc<Manifest>,
        standing: Standing,
    ) -> Result<Commit> {
        let described = manifest.clone();
        let (bytes, manifest_sha256) = blocking(move || {
            let refuse = |fault: String| {
                Error::new(Kind::Other, format!("cannot commit {:?}: {fault}", described.name))
            };
            described.validate().map_err(refuse)?;
            let bytes = document::encode(&*described)?;
            if bytes.len() as u64 > limits::MANIFEST_BYTES {
                return Err(refuse("its manifest is larger than 512 MiB".into())
                    .remedy("pack small files into archives"));
            }
            let sha256 = Digest::of(&bytes);
            Ok((bytes, sha256))
        })
        .await?;
        self.transfer.write(&keys::manifest(&manifest.id), bytes, Condition::Always).await?;
        Ok(Commit {
            id: manifest.id.clone(),
            sequence: 0,
            name: manifest.name.clone(),
            step: manifest.step,
            layout: manifest.layout.clone(),
            standing,
            created: Timestamp::now(),
            files: manifest.files().count() as u64,
            bytes: manifest.bytes(),
            manifest_sha256,
            source: lease.id().into(),
            best: manifest.best.clone(),
            shares: manifest.entries.iter().any(|entry| entry.shared),
            copy_of: None,
            abandoned: None,
            dropped: None,
        })
    }
}
