//! Makes the plain keys say what head says. A state file or marker is removed before any file that it names
//! is touched, and written after all of them; then come `.ready` and `.finished`, and `.lock` goes last.

use std::collections::BTreeMap;
use std::sync::Arc;

use futures::future::join;

use super::fenced::Fenced;
use super::inventory::Inventory;
use super::key_set::may_share_keys;
use super::lock::Lock;
use super::plain_contents::{self, PlainContents, keys_of_marker, seal};
use super::stale;
use crate::error::Result;
use crate::model::keys;
use crate::model::manifest::{Entry, Location, Manifest, Stored};
use crate::model::path::RelPath;
use crate::store::Etag;

type PlainCopy<'a> = (&'a Entry, &'a Stored);

pub struct PlainKeys {
    fenced: Fenced,
    pub lock: Lock,
}

impl PlainKeys {
    pub(super) fn new(fenced: &Fenced) -> Self {
        Self { fenced: fenced.clone(), lock: Lock::new(fenced) }
    }

    pub(super) async fn mirror(&mut self, inventory: &mut Inventory) -> Result<()> {
        let target = match &self.fenced.view().head.newest {
            Some(newest) => Some(inventory.manifest(newest).await?),
            None => None,
        };
        self.mirror_to(inventory, target).await
    }

    /// `target` is the newest commit's manifest.
    pub(super) async fn mirror_to(
        &mut self,
        inventory: &mut Inventory,
        target: Option<Arc<Manifest>>,
    ) -> Result<()> {
        if let Some(known) = inventory.plain_keys.take() {
            return self.correct(inventory, target, known, false).await;
        }
        let (view, Fenced { repo, lease, .. }) = (self.fenced.view(), &self.fenced);
        // After damage, `.lock` must still be lifted, so its answer is awaited in any case.
        let (sensed, now) = join(
            self.lock.sense(),
            Box::pin(plain_contents::read(repo, &view.head, lease.plain(), target.as_ref())),
        )
        .await;
        self.correct(inventory, target, sensed.and(now)?, true).await
    }

    /// `is_check` says that what the keys hold `now` has been read, and not remembered.
    pub(super) async fn correct(
        &mut self,
        inventory: &mut Inventory,
        target: Option<Arc<Manifest>>,
        mut now: PlainContents,
        is_check: bool,
    ) -> Result<()> {
        let view = self.fenced.view();
        let (newest, previous) = (view.head.newest.as_ref(), self.fenced.lease.plain().0);
        let wanted = target.as_deref();
        let state: BTreeMap<_, _> = wanted
            .into_iter()
            .flat_map(Manifest::state_files)
            .map(|(path, bytes)| (path.clone(), bytes.to_vec()))
            .collect();
        let copies = outdated_copies(&mut now, wanted);
        let stale = stale::keys(&self.fenced, inventory, now.manifest.as_deref(), wanted, is_check).await?;
        let moves_data = !copies.is_empty() || !stale.is_empty();
        if moves_data || now.state != state {
            self.lock.raise().await?;
        }
        if now.finished && !view.head.finished {
            now.finished = self.set_marker(inventory, keys::FINISHED, false).await?;
        }
        let names_untouched_files =
            previous.as_ref().zip(newest).is_some_and(|(old, new)| !may_share_keys(old, &new.name, new.step))
                && now.manifest.as_ref().is_some_and(|old| {
                    old.state_files().eq(now.state.iter().map(|(path, bytes)| (path, bytes.as_slice())))
                });
        for path in now
            .state
            .clone()
            .into_keys()
            .filter(|path| !state.contains_key(path) || moves_data && !names_untouched_files)
        {
            self.remove_state(inventory, path.as_str()).await?;
            now.state.remove(&path);
        }
        now.copies.extend(self.replace_plain_keys(inventory, wanted, copies, stale).await?);
        for (path, bytes) in state.iter().filter(|(path, bytes)| now.state.get(*path) != Some(bytes)) {
            inventory.rescue(path.as_str()).await?;
            self.fenced.put(path.as_str(), bytes.clone()).await?;
        }

        self.fenced.lease.note_plain(newest.cloned(), seal(&now.copies));
        if now.ready != view.head.ready {
            now.ready = self.set_marker(inventory, keys::READY, view.head.ready).await?;
        }
        if now.finished != view.head.finished {
            now.finished = self.set_marker(inventory, keys::FINISHED, view.head.finished).await?;
        }
        if self.lock.is_up() {
            self.lock.lift().await?;
        }
        if let Some(newest) = wanted {
            self.fenced.repo.integrations.after_plain_keys(newest).await;
        }
        inventory.plain_keys = Some(PlainContents { manifest: target, state, ..now });
        Ok(())
    }

    /// Writes the plain copies of a commit that is not the newest. No reader is kept out meanwhile, so it must share no
    /// key with the one that the state file names.
    pub(super) async fn copy_quietly(
        &mut self,
        inventory: &mut Inventory,
        manifest: &Manifest,
    ) -> Result<()> {
        let copies = manifest.plain_copies().filter(|(entry, _)| !entry.shared).collect();
        let stale = stale::keys(&self.fenced, inventory, None, Some(manifest), false).await?;
        self.replace_plain_keys(inventory, Some(manifest), copies, stale).await.map(drop)
    }

    /// A marker is absent for as long as the files of its checkpoint are changing.
    async fn replace_plain_keys(
        &mut self,
        inventory: &mut Inventory,
        target: Option<&Manifest>,
        copies: Vec<PlainCopy<'_>>,
        stale: Vec<String>,
    ) -> Result<Vec<(RelPath, Etag)>> {
        let (mut last, data): (Vec<_>, Vec<_>) =
            copies.into_iter().partition(|(entry, _)| entry.marker || entry.shared);
        if !data.is_empty() || !stale.is_empty() {
            last.retain(|(entry, _)| !entry.marker);
            for marker in target
                .into_iter()
                .flat_map(Manifest::plain_copies)
                .filter(|(entry, _)| entry.marker)
                .collect::<Vec<_>>()
            {
                self.remove_state(inventory, marker.0.path.as_str()).await?;
                last.push(marker);
            }
        }
        self.fenced.delete_all(stale).await?;
        let mut etags = self.copy_to_plain_keys(inventory, data).await?;
        etags.extend(self.copy_to_plain_keys(inventory, last).await?);
        Ok(etags)
    }

    async fn copy_to_plain_keys(
        &mut self,
        inventory: &mut Inventory,
        files: Vec<PlainCopy<'_>>,
    ) -> Result<Vec<(RelPath, Etag)>> {
        for (entry, _) in &files {
            inventory.rescue(entry.path.as_str()).await?;
        }
        let copy = |index: usize| {
            let fenced = self.fenced.clone();
            let (entry, stored) = files[index];
            let (path, original, at, size) =
                (entry.path.clone(), entry.original(), stored.at.clone(), stored.sums.size);
            async move {
                let etag = match at {
                    Location::Inline(bytes) => fenced.put(path.as_str(), bytes).await?,
                    Location::Object(name) => fenced.copy(&name.object_key(), path.as_str(), size).await?,
                    Location::Plain if original != path.as_str() => {
                        fenced.copy(&original, path.as_str(), size).await?
                    }
                    Location::Plain | Location::Patch(_) => Etag::new(),
                };
                Ok((path, etag))
            }
        };
        self.fenced.repo.transfer.each((0..files.len()).map(copy)).await
    }

    pub(super) async fn remove_state(&mut self, inventory: &mut Inventory, key: &str) -> Result<()> {
        inventory.rescue(key).await?;
        self.fenced.delete(key).await
    }

    async fn set_marker(&mut self, inventory: &mut Inventory, marker: &str, is_up: bool) -> Result<bool> {
        for key in keys_of_marker(&self.fenced.view().head, marker) {
            inventory.rescue(&key).await?;
            if is_up {
                self.fenced.put(&key, "").await?;
            } else {
                self.fenced.delete(&key).await?;
            }
        }
        Ok(is_up)
    }
}

/// Forgets the copies that `target` does not share, and lists those that it needs made.
fn outdated_copies<'a>(now: &mut PlainContents, target: Option<&'a Manifest>) -> Vec<PlainCopy<'a>> {
    let old = now.manifest.iter().flat_map(|manifest| manifest.plain_copies());
    let old: BTreeMap<_, _> = old.map(|(entry, stored)| (&entry.path, stored)).collect();
    let (mut known, mut outdated) = (std::mem::take(&mut now.copies), Vec::new());
    for (entry @ Entry { path, .. }, stored) in target.into_iter().flat_map(Manifest::plain_copies) {
        let is_same = old.get(path).is_some_and(|old| old.sums.sha256 == stored.sums.sha256);
        match known.remove_entry(path).filter(|_| is_same) {
            Some((path, etag)) => drop(now.copies.insert(path, etag)),
            None => outdated.push((entry, stored)),
        }
    }
    outdated
}
