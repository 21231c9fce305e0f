//! Uploads a delta and commits it. Pieces go up as the cores finish them, from files that have no name, so neither the
//! file's size nor a misleading sample costs memory.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use bytesize::ByteSize;
use futures::future::try_join;
use tokio::time::Instant;

use super::base::Base;
use super::plan::Plan;
use super::{Deltas, declined};
use crate::disk::open_file::OpenFile;
use crate::disk::state_dir::StateDir;
use crate::error::{Error, Kind, Result};
use crate::layout::Checkpoint;
use crate::model::digest::{self, Digest};
use crate::model::head::Head;
use crate::model::id::CommitId;
use crate::model::keys::Name;
use crate::model::limits::MAX_PART_BYTES;
use crate::model::manifest::{Checksums, Content, Entry, Location, Manifest, Patch, Piece, Stored};
use crate::model::node::Node;
use crate::model::path::RelPath;
use crate::patch::{self, Pair};
use crate::publish::pin::Pinned;
use crate::publish::upload::Upload;
use crate::repo::attempt;
use crate::transfer::{Transfer, Uploader};

impl Deltas {
    pub(super) async fn send(&self, base: &Base, pinned: &Arc<Pinned>, seen: &Head) -> Result<Arc<Manifest>> {
        let (checkpoint, started) = (&pinned.checkpoint, Instant::now());
        if checkpoint.carries.is_some() {
            return Err(declined("its trainer has removed the resume marker"));
        }
        if !self.state.is_writable() {
            return Err(declined("the state directory is read-only"));
        }
        if self.may_break_write_once(pinned).await? {
            return Err(declined("one of its write-once keys exists"));
        }
        let Plan { unchanged, patched } = self.plan(base, pinned).await?;
        let transfer = self.repo.transfer.urgent();
        let uploader = Uploader::new(&transfer);
        let is_whole = |node: &Node| !patched.contains_key(&node.path);
        let upload = Upload::plan_delta(&transfer, pinned.clone(), unchanged, is_whole);
        attempt::announce(&self.repo, &upload.attempt).await?;
        let committed = async {
            let patches = self.send_patches(&transfer, &upload.attempt.id, &pinned.checkpoint, &patched);
            let (mut manifest, patches) =
                try_join(upload.send(&transfer, &uploader, Arc::default()), patches).await?;
            manifest.entries.extend(patches);
            self.repo.integrations.before_commit(&mut manifest);
            let manifest = Arc::new(manifest);
            crate::repo::commit_delta(&self.lease, seen, &manifest)
                .await
                .and_then(|d| d.ok_or_else(|| declined("head has moved on")))
                .map(|delta| (delta, manifest))
        };
        let (delta, manifest) = match committed.await {
            // The new holder may have swept the record before the last piece landed.
            Err(error) if error.kind == Kind::LeaseHeld => {
                return attempt::announce(&self.repo, &upload.attempt).await.and(Err(error));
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
        Ok(manifest)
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

    /// All files' pieces wait in one queue, so that their number does not decide how many are open.
    async fn send_patches(
        &self,
        transfer: &Transfer,
        id: &CommitId,
        checkpoint: &Checkpoint,
        patched: &BTreeMap<RelPath, (Arc<Pair>, Patch)>,
    ) -> Result<Vec<Entry>> {
        let (mut jobs, mut files) = (Vec::new(), Vec::new());
        for (index, node) in checkpoint.members.iter().enumerate() {
            let Some((pair, patch)) = patched.get(&node.path) else { continue };
            let block_size = digest::block_size_for(node.stamp.size, transfer.part_size);
            let before = jobs.len();
            jobs.extend(
                patch::spans(node.stamp.size, block_size)
                    .enumerate()
                    .map(|(number, span)| (pair.clone(), span, block_size, Name::piece(id, index, number))),
            );
            files.push((node, patch, block_size, jobs.len() - before));
        }
        let (mut whole, state) = (transfer.clone(), self.state.clone());
        // One request for each piece leaves no unfinished upload behind.
        whole.part_size = MAX_PART_BYTES;
        let jobs = jobs.into_iter().map(move |job| send_piece(whole.clone(), state.clone(), job));
        let mut sent = transfer.each(jobs).await?.into_iter();
        let entry = |(node, patch, block_size, spans): (&Node, &Patch, u64, usize)| {
            let (sha256, pieces): (Vec<_>, Vec<_>) = sent.by_ref().take(spans).unzip();
            let at =
                Location::Patch(Patch { pieces: pieces.into_iter().flatten().collect(), ..patch.clone() });
            let sums = Checksums { size: node.stamp.size, block_size, sha256: sha256.concat() };
            checkpoint.entry(node, Content::File(Stored { sums, at, copied: false }))
        };
        Ok(files.into_iter().map(entry).collect())
    }
}

/// Gives the hashes of the span's blocks, and its piece if it needs one.
async fn send_piece(
    transfer: Transfer,
    state: Arc<StateDir>,
    (pair, span, block_size, object): (Arc<Pair>, Range<u64>, u64, Name),
) -> Result<(Vec<Digest>, Option<Piece>)> {
    let Range { start, end } = span;
    let diff = move || {
        let (mut file, diffed) =
            OpenFile::private(&state.spare_path()?, |piece| pair.diff(&span, block_size, piece))?;
        file.readers = pair.readers();
        Ok((file, diffed))
    };
    let (file, diffed) = transfer.compute(patch::WORKING_BYTES, diff).await?;
    if !diffed.differs {
        return Ok((diffed.sha256, None));
    }
    let (sums, _) = Uploader::new(&transfer).upload(&Arc::new(file), &object.object_key()).await?;
    let [sha256] = sums.sha256[..] else {
        return Err(
            Error::new(Kind::Other, "a piece of its patch is larger than 5 GiB").remedy("lower --part-size")
        );
    };
    Ok((diffed.sha256, Some(Piece { start, end, object, size: sums.size, sha256 })))
}
