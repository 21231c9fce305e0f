//! What the holder knows of the keys in the prefix, and so which of them it may replace or delete.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use super::fenced::Fenced;
use super::key_set::{self, KeySet};
use super::plain_contents::PlainContents;
use crate::error::{Kind, Result, Tolerate};
use crate::layout::Checkpoint;
use crate::model::commit::Commit;
use crate::model::id::CommitId;
use crate::model::keys;
use crate::model::manifest::Manifest;
use crate::model::path::RelPath;
use crate::repo::attempt::Attempt;
use crate::repo::foreign_keys::ForeignKeys;

pub struct Inventory {
    fenced: Fenced,
    /// `None` while that is not certain.
    pub(super) plain_keys: Option<PlainContents>,
    pub(super) found: ForeignKeys,
    /// The attempts that had not ended well at the last recovery.
    pub(super) attempts: Vec<Attempt>,
    /// Commits that lack an object. Their files are uploaded again if they are still on disk.
    pub(super) suspects: BTreeSet<CommitId>,
    key_sets: BTreeMap<CommitId, Arc<KeySet>>,
}

impl Inventory {
    pub(super) fn new(fenced: &Fenced) -> Self {
        let (found, attempts, suspects, key_sets) = Default::default();
        Self { fenced: fenced.clone(), plain_keys: None, found, attempts, suspects, key_sets }
    }

    pub fn is_suspect(&self, id: &CommitId) -> bool {
        self.suspects.contains(id) || self.fenced.view().head.damaged.contains(id)
    }

    /// The manifest of a commit that is not known to be damaged.
    pub async fn sound_manifest(&self, commit: &Commit) -> Result<Option<Arc<Manifest>>> {
        if self.is_suspect(&commit.id) {
            Ok(None)
        } else {
            self.manifest(commit).await.tolerate(Kind::Damaged)
        }
    }

    pub async fn manifest(&self, commit: &Commit) -> Result<Arc<Manifest>> {
        match self.plain_keys.as_ref().and_then(|mirrored| mirrored.manifest.as_ref()) {
            Some(manifest) if manifest.id == commit.id => Ok(manifest.clone()),
            _ => self.fenced.repo.manifest(commit).await,
        }
    }

    pub(super) async fn key_set(&mut self, commit: &Commit) -> Result<Arc<KeySet>> {
        if let Some(known) = self.key_sets.get(&commit.id) {
            return Ok(known.clone());
        }
        let key_set = Arc::new(KeySet::of(&*self.manifest(commit).await?));
        self.key_sets.insert(commit.id.clone(), key_set.clone());
        Ok(key_set)
    }

    /// The keys that none of `owners` has, and that nobody else wrote. Fails as `Damaged` if what
    /// the owners have cannot be known.
    pub(super) async fn unclaimed(
        &mut self,
        mut keys: Vec<String>,
        owners: Vec<&Commit>,
    ) -> Result<Vec<String>> {
        keys.retain(|key| !self.found.contains(key));
        for owner in owners {
            let key_set = self.key_set(owner).await?;
            // One with no plain keys only names them, for the day that it is confirmed.
            let owned = |key: &str| {
                if owner.has_plain_keys() || key.starts_with(keys::PRIVATE) {
                    &key_set.all
                } else {
                    &key_set.sole
                }
            };
            keys.retain(|key| !owned(key).contains(&key_set::hash(key)));
        }
        Ok(keys)
    }

    /// Whether an upload of ours that never became a commit may have written the key.
    pub fn is_leftover(&self, path: &RelPath) -> bool {
        let view = self.fenced.view();
        let is_void = |attempt: &&Attempt| view.commits.iter().all(|commit| commit.name != attempt.name);
        self.attempts.iter().filter(is_void).any(|attempt| attempt.plain.contains(path))
            && !self.found.contains(path.as_str())
    }

    /// Whether another program had put a checkpoint of this run at these keys.
    pub fn has_found(&self, checkpoint: &Checkpoint) -> bool {
        self.fenced.view().head.rewinds == 0
            && checkpoint.files().all(|node| self.found.contains(node.path.as_str()))
    }

    /// Saves another program's bytes at this key. It must be called before a plain key is overwritten or a state file
    /// is removed.
    pub(super) async fn rescue(&mut self, key: &str) -> Result<()> {
        if !self.found.other.contains(key) || self.found.rescued.contains(key) {
            return Ok(());
        }
        let (transfer, shelter) = (&self.fenced.repo.transfer, keys::rescue(key));
        if transfer.stat(&shelter).await?.is_none()
            && let Some(listed) = transfer.stat(key).await?
        {
            self.fenced.preserve(key, &shelter, listed.size).await?;
            tracing::warn!(
                "another program wrote {}; its bytes are now at {}",
                transfer.url.place(key),
                transfer.url.place(&shelter)
            );
        }
        self.found.rescued.insert(key.into());
        Ok(())
    }

    pub(super) fn forget(&mut self, id: &CommitId) {
        self.key_sets.remove(id);
        self.suspects.remove(id);
    }
}
