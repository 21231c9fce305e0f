//! What the settings add to a save: an alias, a marker that is carried over, and a refusal to write twice.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::Publisher;
use super::pin::Pinned;
use crate::config::Settings;
use crate::disk::blocking;
use crate::error::{Error, Kind, Result, Tolerate};
use crate::model::manifest::{Content, Entry, Manifest, Stored};
use crate::model::path::RelPath;

/// The link that stands for the alias. It is `None` if the checkpoint has no file for it.
pub fn alias(manifest: &Manifest, settings: &Settings) -> Option<Entry> {
    let path =
        settings.alias.as_ref().filter(|alias| manifest.entries.iter().all(|entry| entry.path != **alias))?;
    let is_chosen = |(entry, _): &(&Entry, &Stored)| {
        settings.alias_of.as_ref().is_none_or(|of| of.matches_within(entry.path.as_str()))
    };
    let Some((original, _)) =
        manifest.data_files().filter(is_chosen).max_by_key(|(_, stored)| stored.sums.size)
    else {
        tracing::warn!("no file of {:?} matches --alias-of, so {path:?} is withdrawn", manifest.name);
        return None;
    };
    let target = "../".repeat(path.ancestors().count()) + original.path.as_str();
    let link = Entry::new(&original.node(), Content::Symlink { target });
    Some(Entry { path: path.clone(), shared: true, stands_in: true, alias: true, ..link })
}

impl Publisher {
    pub(super) async fn add_extras(&self, mut manifest: Manifest, pinned: &Pinned) -> Result<Manifest> {
        if let Some((marker, newest)) =
            pinned.checkpoint.carries.as_ref().zip(self.writer.view().head.newest.as_ref())
            && let Some(before) = self.writer.manifest(newest).await.tolerate(Kind::Damaged)?
        {
            manifest.entries.extend(before.entries.iter().find(|entry| entry.path == *marker).cloned());
        }
        manifest.entries.extend(alias(&manifest, &self.writer.repo.settings));
        Ok(manifest)
    }

    /// Why the checkpoint may not be committed, if a write-once key of it holds other bytes.
    pub(super) async fn breaks_write_once(
        &self,
        pinned: &Arc<Pinned>,
        unchanged: &BTreeMap<RelPath, Stored>,
    ) -> Result<Option<Error>> {
        let repo = &self.writer.repo;
        for node in pinned
            .checkpoint
            .files()
            .filter(|node| repo.settings.write_once.matches_within(node.path.as_str()))
        {
            if unchanged.contains_key(&node.path) || self.writer.is_leftover(&node.path) {
                continue;
            }
            let Some(present) = repo.transfer.stat(node.path.as_str()).await? else { continue };
            let (owner, member) = (pinned.clone(), node.clone());
            if repo.transfer.equals(&blocking(move || owner.open(&member)).await?, &present).await?.is_none()
            {
                return Ok(Some(repo.written_once(&node.path)));
            }
        }
        Ok(None)
    }
}
