//! Commits a delta while the `Writer` may be busy with a full upload. It touches no plain key and takes no `.lock`. Its
//! attempt's record stays for as long as it is in head, so any later holder, of any release, can collect it.

use std::sync::Arc;
use std::time::Duration;

use super::{Attempt, Lease, Repo, Writer};
use crate::error::{Error, Kind, Result};
use crate::model::commit::{Commit, CommitId, Standing};
use crate::model::delta::Delta;
use crate::model::head::Head;
use crate::model::keys;
use crate::model::manifest::Manifest;

impl Attempt {
    /// It has no checkpoint's name, since it explains no plain key.
    pub fn for_delta() -> Self {
        Self::new(keys::PRIVATE, Some(0))
    }
}

impl Repo {
    /// Fails as `Changed` if the chain has another end than in `seen`. No sweep may run between the announcement and this.
    pub async fn commit_delta(
        &self,
        lease: &Lease,
        seen: &Head,
        attempt: &Attempt,
        manifest: &Arc<Manifest>,
    ) -> Result<Delta> {
        let overtaken = || Error::new(Kind::Changed, "head has moved on");
        let base = seen.chain_end().ok_or_else(overtaken)?;
        let commit = self.store_manifest(lease, manifest, Standing::Regular).await?;
        let delta = Delta {
            commit: Commit { sequence: seen.sequence, ..commit },
            base: base.id.clone(),
            stored_bytes: manifest.objects().map(|(_, sums)| sums.size).sum(),
        };
        let entered = lease.update(|head, _| {
            if head.has_delta(&attempt.id) {
                return Ok(());
            }
            if head.finished || head.chain_end().is_none_or(|end| end.id != base.id) {
                return Err(overtaken());
            }
            head.deltas.push(delta.clone());
            Ok(())
        });
        entered.await.map(|()| delta)
    }

    async fn delete_delta(self, id: CommitId) -> Result<()> {
        let blobs = self.transfer.list(&keys::blobs(&id)).await?.into_iter().map(|blob| blob.key);
        self.transfer.delete_all(blobs.chain([keys::manifest(&id)]).collect()).await?;
        self.transfer.delete(&keys::attempt(&id)).await
    }
}

impl Writer {
    /// Sends followers back to the newest full commit, for a trainer that will not continue from the deltas after it.
    pub async fn withdraw_deltas(&self) -> Result<()> {
        let view = self.view();
        let Some((last, newest)) = view.head.ahead().last().zip(view.head.newest.as_ref()) else {
            return Ok(());
        };
        let withdrawn = self.lease.update(|head, _| {
            head.withdraw_ahead();
            Ok(())
        });
        withdrawn.await?;
        tracing::warn!(
            "withdrawing {:?}, which reached the bucket only as a delta; the last full copy is {:?}",
            last.commit.name,
            newest.name
        );
        Ok(())
    }

    /// How long until `purge_deltas` has something to delete.
    pub(super) fn next_delta_purge(&self) -> Option<Duration> {
        self.lease.shed.lock().values().map(|since| self.grace().saturating_sub(since.elapsed())).min()
    }

    /// Deletes the deltas that left head a grace period ago. None ever returns to it, so this needs no fence.
    pub(super) async fn purge_deltas(&self) -> Result<()> {
        let grace = self.grace();
        let due: Vec<_> =
            self.lease.shed.lock().extract_if(.., |_, since| since.elapsed() >= grace).collect();
        self.repo
            .transfer
            .each(due.into_iter().map(|(id, _)| self.repo.clone().delete_delta(id)))
            .await
            .map(drop)
    }
}
