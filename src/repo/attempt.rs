//! An attempt is announced before it uploads anything, so that whoever holds the lease after a crash
//! can tell its leftovers from keys that someone else wrote.

use std::collections::BTreeSet;

use futures::future::try_join3;
use serde::{Deserialize, Serialize};

use super::writer::may_claim_keys;
use super::{Repo, Writer};
use crate::error::{Kind, Result, Tolerate};
use crate::model::commit::CommitId;
use crate::model::head::Head;
use crate::model::keys::{self, Name};
use crate::model::path::RelPath;
use crate::model::{document, limits};
use crate::store::Condition;

#[derive(Clone, Serialize, Deserialize)]
pub struct Attempt {
    pub id: CommitId,
    pub name: String,
    pub step: Option<u64>,
    /// The plain keys that it may write.
    pub plain: Vec<RelPath>,
    /// The keys that it may leave an unfinished multipart upload to.
    pub large: Vec<String>,
}

impl Attempt {
    pub fn new(name: &str, step: Option<u64>) -> Self {
        Self { id: CommitId::unique(), name: name.into(), step, plain: Vec::new(), large: Vec::new() }
    }

    pub fn blob(&self, index: usize) -> Name {
        Name::blob(&self.id, index)
    }
}

impl Repo {
    pub async fn announce(&self, attempt: &Attempt) -> Result<()> {
        self.transfer
            .write(&keys::attempt(&attempt.id), document::encode_sealed(attempt)?, Condition::Always)
            .await
            .map(drop)
    }

    /// Those that have not ended well, if none is under way, and those of deltas that `head` no longer has.
    pub(super) async fn list_attempts(&self, head: &Head) -> Result<Vec<Attempt>> {
        let mut attempts = Vec::new();
        let in_use: BTreeSet<_> = head.deltas.iter().map(|delta| keys::attempt(&delta.commit.id)).collect();
        for listed in self
            .transfer
            .list(keys::ATTEMPTS)
            .await?
            .into_iter()
            .filter(|listed| !in_use.contains(&listed.key))
        {
            let read = self.read_document::<Attempt>(&listed.key, None, limits::MANIFEST_BYTES).await;
            attempts.extend(
                read.tolerate(Kind::Damaged)?.filter(|attempt| keys::attempt(&attempt.id) == listed.key),
            );
        }
        Ok(attempts)
    }
}

impl Writer {
    /// Whether an upload of ours that never became a commit may have written the key.
    pub fn is_leftover(&self, path: &RelPath) -> bool {
        let view = self.view();
        let is_void = |attempt: &&Attempt| view.commits.iter().all(|commit| commit.name != attempt.name);
        self.attempts.iter().filter(is_void).any(|attempt| attempt.plain.contains(path))
            && !self.found.contains(path.as_str())
    }

    /// Frees the space of the multipart uploads that `recover` found unfinished. Finished files stay, for a
    /// new attempt to use.
    pub async fn abort_unfinished_uploads(&self) -> Result<()> {
        self.abort_uploads(self.attempts.iter().flat_map(|attempt| attempt.large.clone()).collect()).await
    }

    async fn abort_uploads(&self, keys: Vec<String>) -> Result<()> {
        let aborts = keys.into_iter().map(|key| {
            let (lease, transfer) = (self.lease.clone(), self.repo.transfer.clone());
            async move {
                lease.confirm().await?;
                transfer.abort_uploads(&key).await
            }
        });
        self.repo.transfer.each(aborts).await.map(drop)
    }

    /// Deletes what failed attempts left. Everything is listed before
    /// the write that proves the lease, so nothing of a later holder can be among it.
    pub async fn sweep(&mut self) -> Result<()> {
        let ((), mut attempts, pages) = try_join3(
            self.repo.sweep_probes(),
            self.repo.list_attempts(&self.view().head),
            self.repo.transfer.list(keys::PAGES),
        )
        .await?;
        attempts.retain(|attempt| !self.lease.shed.lock().contains_key(&attempt.id));
        let in_use = self.view().page_keys();
        if self.view().gap.is_some()
            || attempts.is_empty() && pages.iter().all(|page| in_use.contains(&page.key))
        {
            return Ok(());
        }
        let sweeps = self.view().head.sweeps.saturating_add(1);
        let fence = self.lease.update(|head, commits| {
            head.sweeps = sweeps;
            for attempt in attempts
                .iter()
                .filter(|attempt| !attempt.plain.is_empty() && commits.iter().all(|c| c.id != attempt.id))
            {
                head.retire(attempt.step);
            }
            Ok(())
        });
        fence.await?;
        let in_use: BTreeSet<_> = self.view().page_keys().into_iter().collect();
        self.repo
            .transfer
            .delete_all(pages.into_iter().map(|page| page.key).filter(|key| !in_use.contains(key)).collect())
            .await?;
        // A delta's commit may have landed late. After the fence none can.
        let view = self.view();
        for attempt in attempts.iter().filter(|attempt| !view.head.has_delta(&attempt.id)) {
            self.collect(attempt).await.tolerate(Kind::Damaged)?;
        }
        Ok(())
    }

    async fn collect(&mut self, attempt: &Attempt) -> Result<()> {
        let (view, transfer) = (self.view(), self.repo.transfer.clone());
        let mut keys: Vec<_> =
            transfer.list(&keys::blobs(&attempt.id)).await?.into_iter().map(|blob| blob.key).collect();
        if view.commit(&attempt.id).is_none() {
            keys.extend(
                attempt
                    .plain
                    .iter()
                    .filter(|path| !keys::is_reserved(path))
                    .map(|path| path.as_str().to_owned()),
            );
            keys.push(keys::manifest(&attempt.id));
        }
        let owners = view
            .commits
            .iter()
            .filter(|commit| may_claim_keys(commit, &attempt.name, attempt.step))
            .collect();
        let keys = self.unclaimed(keys, owners).await?;
        self.abort_uploads(attempt.large.clone()).await?;
        self.lease.confirm().await?;
        transfer.delete_all(keys).await?;
        transfer.delete(&keys::attempt(&attempt.id)).await?;
        self.attempts.retain(|other| other.id != attempt.id);
        Ok(())
    }
}
