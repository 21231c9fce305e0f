//! What the settings add to a save: an alias, a marker that is carried over, and a refusal to write twice.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::Publisher;
use super::pin::Pinned;
use crate::disk::blocking;
use crate::error::{Error, Kind, Result, Tolerate};
use crate::model::manifest::{Manifest, Stored};
use crate::model::path::RelPath;
use crate::transfer::Downloader;

impl Publisher {
    pub(super) async fn add_extras(&self, mut manifest: Manifest, pinned: &Pinned) -> Result<Manifest> {
        if let Some((marker, newest)) =
            pinned.checkpoint.carries.as_ref().zip(self.writer.view().head.newest.as_ref())
            && let Some(before) = self.writer.inventory.manifest(newest).await.tolerate(Kind::Damaged)?
        {
            manifest.entries.extend(before.entries.iter().find(|entry| entry.path == *marker).cloned());
        }
        self.writer.fenced.repo.integrations.before_commit(&mut manifest);
        Ok(manifest)
    }

    /// Why the checkpoint may not be committed, if a write-once key of it holds other bytes.
    pub(super) async fn breaks_write_once(
        &self,
        pinned: &Arc<Pinned>,
        unchanged: &BTreeMap<RelPath, Stored>,
    ) -> Result<Option<Error>> {
        let repo = &self.writer.fenced.repo;
        for node in pinned
            .checkpoint
            .files()
            .filter(|node| repo.settings.write_once.matches_within(node.path.as_str()))
        {
            if unchanged.contains_key(&node.path) || self.writer.inventory.is_leftover(&node.path) {
                continue;
            }
            let Some(present) = repo.transfer.stat(node.path.as_str()).await? else { continue };
            let (owner, member) = (pinned.clone(), node.clone());
            if Downloader::new(&repo.transfer)
                .equals(&blocking(move || owner.open(&member)).await?, &present)
                .await?
                .is_none()
            {
                return Ok(Some(repo.written_once(&node.path)));
            }
        }
        Ok(None)
    }
}
