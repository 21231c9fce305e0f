//! Uploads a delta and commits it. Pieces go up as the cores finish them, from files that have no name, so neither the
//! file's size nor a misleading sample costs memory.

use std::collections::BTreeMap;
use std::sync::Arc;

use bytesize::ByteSize;
use futures::future::try_join;
use tokio::time::Instant;

use super::Deltas;
use super::base::Base;
use super::plan::Plan;
use crate::disk::open_file::OpenFile;
use crate::error::{Error, Kind, Result};
use crate::model::commit::CommitId;
use crate::model::delta::{Patch, Piece};
use crate::model::digest;
use crate::model::head::Head;
use crate::model::keys::Name;
use crate::model::limits::MAX_PART_BYTES;
use crate::model::manifest::{Checksums, Content, Location, Manifest, Stored};
use crate::model::node::Node;
use crate::patch::{self, Pair};
use crate::publish::extras;
use crate::publish::pin::Pinned;
use crate::publish::upload::Upload;

use crate::transfer::Transfer;

impl Deltas {
    /// `None` if the checkpoint is left to its full upload.
    pub(super) async fn send(
        &self,
        base: &Base,
        pinned: &Arc<Pinned>,
        seen: &Head,
    ) -> Result<Option<Arc<Manifest>>> {
        let (checkpoint, started) = (&pinned.checkpoint, Instant::now());
        if checkpoint.carries.is_some()
            || !self.state.is_writable()
            || self.may_break_write_once(pinned).await?
        {
            return Ok(None);
        }
        let Some(Plan { unchanged, patched }) = self.plan(base, pinned).await? else {
            tracing::info!("no delta for {:?}: too little of it is as in the commit before", checkpoint.name);
            return Ok(None);
        };
        // The meter is the full upload's.
        let transfer = self.repo.transfer.unmetered();
        let is_whole = |node: &Node| !patched.contains_key(&node.path);
        let upload = Upload::plan_delta(&transfer, pinned.clone(), unchanged, is_whole);
        self.repo.announce(&upload.attempt).await?;
        let members = checkpoint.members.iter().enumerate();
        let patches = members.filter_map(|(index, node)| {
            let ((pair, patch), id) = (patched.get(&node.path)?.clone(), upload.attempt.id.clone());
            Some(self.clone().send_patch(transfer.clone(), (id, index), node.stamp.size, pair, patch))
        });
        let committed = async {
            let patches = transfer.each(patches.collect::<Vec<_>>());
            let (mut manifest, patches) = try_join(upload.send(&transfer, Arc::default()), patches).await?;
            let patches: BTreeMap<_, _> = patches.into_iter().collect();
            let entry = |(index, stored): (usize, Stored)| {
                checkpoint.entry(&checkpoint.members[index], Content::File(stored))
            };
            manifest.entries.extend(patches.into_iter().map(entry));
            manifest.entries.extend(extras::alias(&manifest, &self.repo.settings));
            let manifest = Arc::new(manifest);
            self.repo
                .commit_delta(&self.lease, seen, &upload.attempt, &manifest)
                .await
                .map(|delta| (delta, manifest))
        };
        let (delta, manifest) = match committed.await {
            // A sweep may have taken the record before the last piece landed.
            Err(error) if error.kind == Kind::LeaseHeld || self.lease.view().head.sweeps != seen.sweeps => {
                return self.repo.announce(&upload.attempt).await.and(Err(error));
            }
            committed => committed?,
        };
        transfer.vitals.deltas.add(1);
        tracing::info!(
            commit = %manifest.id,
            "committed {:?} as a delta of {} ({})",
            manifest.name,
            ByteSize(delta.stored_bytes),
            manifest.summary(started.elapsed())
        );
        Ok(Some(manifest))
    }

    /// Only the full upload can tell a key that holds the same bytes, or a leftover of ours.
    async fn may_break_write_once(&self, pinned: &Pinned) -> Result<bool> {
        let is_guarded = |node: &&Node| self.repo.settings.write_once.matches_within(node.path.as_str());
        for node in pinned.checkpoint.files().filter(is_guarded).collect::<Vec<_>>() {
            if self.repo.transfer.stat(node.path.as_str()).await?.is_some() {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// For the checkpoint's member of that index, which it returns with the result.
    async fn send_patch(
        self,
        transfer: Transfer,
        (id, index): (CommitId, usize),
        size: u64,
        pair: Arc<Pair>,
        patch: Patch,
    ) -> Result<(usize, Stored)> {
        let block_size = digest::block_size_for(size, transfer.part_size);
        let pieces = patch::spans(size, block_size).enumerate().map(|(number, span)| {
            let (pair, state, object) = (pair.clone(), self.state.clone(), Name::piece(&id, index, number));
            let (start, end, mut transfer) = (span.start, span.end, transfer.clone());
            // One request for each piece leaves no unfinished upload behind.
            transfer.part_size = MAX_PART_BYTES;
            let diffed = transfer.compute(patch::WORKING_BYTES, move || {
                OpenFile::private(&state.scratch()?.0.join("piece"), |piece| {
                    pair.diff(&span, block_size, piece)
                })
            });
            async move {
                let (file, diffed) = diffed.await?;
                if !diffed.differs {
                    return Ok((diffed.sha256, None));
                }
                let (sums, _) = transfer.upload(&Arc::new(file), &object.object_key()).await?;
                let [sha256] = sums.sha256[..] else {
                    return Err(Error::new(Kind::Other, "a piece of its patch is larger than 5 GiB")
                        .remedy("lower --part-size"));
                };
                let piece = Piece { start, end, object, size: sums.size, sha256 };
                Ok((diffed.sha256, Some(piece)))
            }
        });
        let (sha256, pieces): (Vec<_>, Vec<_>) = transfer.each(pieces).await?.into_iter().unzip();
        let at = Location::Patch(Patch { pieces: pieces.into_iter().flatten().collect(), ..patch });
        Ok((
            index,
            Stored { sums: Checksums { size, block_size, sha256: sha256.concat() }, at, copied: false },
        ))
    }
}
