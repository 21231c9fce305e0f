//! Makes the plain keys say what head says. A state file or marker is removed before any file that it names
//! is touched, and written after all of them; then come `.ready` and `.finished`, and `.lock` goes last.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use futures::future::try_join;

use super::Writer;
use super::writer::may_share_keys;
use crate::error::{Kind, Result, Tolerate};
use crate::model::commit::{Commit, Standing};
use crate::model::digest::{Digest, Hasher};
use crate::model::manifest::{Entry, Location, Manifest, Stored};
use crate::model::path::RelPath;
use crate::model::{keys, limits};
use crate::store::{Condition, Etag};

/// What the plain keys hold.
#[derive(Default)]
pub struct Mirrored {
    /// The commit that they last agreed with.
    pub manifest: Option<Arc<Manifest>>,
    /// Those of its plain copies that are known to be right.
    copies: BTreeMap<RelPath, Etag>,
    state: BTreeMap<RelPath, Vec<u8>>,
    ready: bool,
    finished: bool,
}

type PlainCopy<'a> = (&'a Entry, &'a Stored);

fn seal(copies: &BTreeMap<RelPath, Etag>) -> Option<Digest> {
    let mut hasher = Hasher::default();
    copies.values().for_each(|etag| hasher.field(etag));
    (!copies.is_empty()).then(|| hasher.finish())
}

impl Writer {
    pub(super) async fn mirror(&mut self) -> Result<()> {
        let target = match &self.view().head.newest {
            Some(newest) => Some(self.manifest(newest).await?),
            None => None,
        };
        self.mirror_to(target).await
    }

    /// `target` is the newest commit's manifest.
    pub(super) async fn mirror_to(&mut self, target: Option<Arc<Manifest>>) -> Result<()> {
        let view = self.view();
        let (newest, previous) = (view.head.newest.as_ref(), self.lease.plain().0);
        let is_check = self.mirrored.is_none();
        let mut now = match self.mirrored.take() {
            Some(known) => known,
            None => self.inspect(target.as_ref()).await?,
        };
        let wanted = target.as_deref();
        let state: BTreeMap<_, _> = wanted
            .into_iter()
            .flat_map(Manifest::state_files)
            .map(|(path, bytes)| (path.clone(), bytes.to_vec()))
            .collect();
        let copies = now.outdated_copies(wanted);
        let stale = self.stale_keys(now.manifest.as_deref(), wanted, is_check).await?;
        let moves_data = !copies.is_empty() || !stale.is_empty();
        if moves_data || now.state != state {
            self.raise_lock().await?;
        }
        if now.finished && !view.head.finished {
            now.finished = self.set_marker(keys::FINISHED, false).await?;
        }
        let names_bystander =
            previous.as_ref().zip(newest).is_some_and(|(old, new)| !may_share_keys(old, &new.name, new.step))
                && now.manifest.as_ref().is_some_and(|old| {
                    old.state_files().eq(now.state.iter().map(|(path, bytes)| (path, bytes.as_slice())))
                });
        for path in now
            .state
            .clone()
            .into_keys()
            .filter(|path| !state.contains_key(path) || moves_data && !names_bystander)
        {
            self.remove_state(path.as_str()).await?;
            now.state.remove(&path);
        }
        self.bulletin.is_up &= copies.iter().all(|(entry, _)| !entry.alias);
        now.copies.extend(self.replace_plain_keys(wanted, copies, stale).await?);
        for (path, bytes) in state.iter().filter(|(path, bytes)| now.state.get(*path) != Some(bytes)) {
            self.rescue(path.as_str()).await?;
            self.lease.confirm().await?;
            self.repo.transfer.write(path.as_str(), bytes.clone(), Condition::Always).await?;
        }

        self.lease.note_plain(newest.cloned(), seal(&now.copies));
        if now.ready != view.head.ready {
            now.ready = self.set_marker(keys::READY, view.head.ready).await?;
        }
        if now.finished != view.head.finished {
            now.finished = self.set_marker(keys::FINISHED, view.head.finished).await?;
        }
        if self.holds_lock() {
            self.lift_lock().await?;
        }
        self.post_bulletin(wanted).await;
        self.mirrored = Some(Mirrored { manifest: target, state, ..now });
        Ok(())
    }

    /// Reads what the plain keys hold, and checks that the newest commit's objects are all there.
    async fn inspect(&mut self, target: Option<&Arc<Manifest>>) -> Result<Mirrored> {
        let (previous, sealed) = self.lease.plain();
        let manifest = match (previous, target) {
            (Some(previous), Some(target)) if previous.id == target.id => Some(target.clone()),
            (Some(previous), _) => self.repo.manifest(&previous).await.tolerate(Kind::Damaged)?,
            (None, _) => None,
        };
        self.sense_lock().await?;
        let (transfer, head) = (&self.repo.transfer, &self.view().head);
        let (ready, finished) = try_join(
            self.sense_marker(keys::READY, head.ready),
            self.sense_marker(keys::FINISHED, head.finished),
        )
        .await?;
        let mut now = Mirrored { manifest, ready, finished, ..Mirrored::default() };
        let mut paths: Vec<_> = target
            .into_iter()
            .chain(&now.manifest)
            .flat_map(|m| m.state_files())
            .map(|(path, _)| path.clone())
            .collect();
        paths.dedup();
        for path in paths {
            // One too large to read is as wrong as an empty one.
            let bytes =
                transfer.read(path.as_str(), limits::STATE_FILE_BYTES).await.tolerate(Kind::Damaged)?;
            now.state.extend(bytes.unwrap_or(Some(Vec::new())).map(|bytes| (path, bytes)));
        }
        let Some(target) = target else { return Ok(now) };
        let present = self.repo.check_presence(target).await?;
        if now.manifest.as_ref().is_some_and(|previous| previous.id == target.id) {
            let etags = target.plain_copies().filter_map(|(Entry { path, .. }, _)| {
                Some((path.clone(), present.get(path.as_str())?.etag.clone()))
            });
            now.copies = Some(etags.collect()).filter(|etags| seal(etags) == sealed).unwrap_or_default();
        }
        Ok(now)
    }

    /// Plain keys that a reader would take for a part of `new`, or that the snapshot before it had:
    /// those of its other versions, whether they were committed or only attempted.
    async fn stale_keys(
        &self,
        old: Option<&Manifest>,
        new: Option<&Manifest>,
        is_check: bool,
    ) -> Result<Vec<String>> {
        let plain_keys = |manifest: &Manifest| {
            let plain =
                manifest.data_files().filter(|(entry, stored)| stored.has_plain_key() && !entry.shared);
            plain.map(|(entry, _)| entry.path.as_str().to_owned()).collect::<BTreeSet<_>>()
        };
        let mut stale = old.filter(|old| old.step.is_none()).map(plain_keys).unwrap_or_default();
        let shared = old.into_iter().flat_map(Manifest::plain_copies).filter(|(entry, _)| entry.shared);
        stale.extend(shared.map(|(entry, _)| entry.path.as_str().to_owned()));
        // Between checks, the versions of a fixed name before the last have been dealt with.
        if let Some(new) = new.filter(|new| new.step.is_some() || is_check) {
            let view = self.view();
            let is_other_version =
                |c: &&Commit| c.name == new.name && c.id != new.id && c.standing != Standing::Behind;
            for commit in view.commits.iter().filter(is_other_version).collect::<Vec<_>>() {
                match old.filter(|old| old.id == commit.id) {
                    Some(old) => stale.extend(plain_keys(old)),
                    None => stale.extend(
                        self.repo
                            .manifest(commit)
                            .await
                            .tolerate(Kind::Damaged)?
                            .iter()
                            .flat_map(|other| plain_keys(other)),
                    ),
                }
            }
            let attempted = self
                .attempts
                .iter()
                .filter(|attempt| attempt.name == new.name)
                .flat_map(|attempt| &attempt.plain);
            stale.extend(
                attempted.filter(|path| !keys::is_reserved(path)).map(|path| path.as_str().to_owned()),
            );
        }
        let wanted: BTreeSet<_> = new.into_iter().flat_map(Manifest::keys).collect();
        // An adopted commit has its bytes in objects by now, and its file must not pass for a part of the new version.
        let is_taken_for_part = |key: &str| {
            new.is_some_and(|new| {
                new.entries.iter().any(|entry| entry.state || entry.marker) && key.starts_with(&new.name)
            })
        };
        stale.retain(|key| {
            !wanted.contains(key)
                && (!self.found.contains(key) || self.found.is_adopted(key) && is_taken_for_part(key))
        });
        let mut stale = self.repo.transfer.find(stale).await?;
        self.repo.spare_side_files(&mut stale).await?;
        Ok(stale.into_keys().collect())
    }

    /// For a commit that the state file does not name, and that shares no key with the one it does.
    pub(super) async fn copy_quietly(&mut self, manifest: &Manifest) -> Result<()> {
        let copies = manifest.plain_copies().filter(|(entry, _)| !entry.shared).collect();
        let stale = self.stale_keys(None, Some(manifest), false).await?;
        self.replace_plain_keys(Some(manifest), copies, stale).await.map(drop)
    }

    /// A marker is absent for as long as the files that it vouches for are changing.
    async fn replace_plain_keys(
        &mut self,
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
                self.remove_state(marker.0.path.as_str()).await?;
                last.push(marker);
            }
        }
        self.lease.confirm().await?;
        self.repo.transfer.delete_all(stale).await?;
        let mut etags = self.copy_to_plain_keys(data).await?;
        etags.extend(self.copy_to_plain_keys(last).await?);
        Ok(etags)
    }

    async fn copy_to_plain_keys(&mut self, files: Vec<PlainCopy<'_>>) -> Result<Vec<(RelPath, Etag)>> {
        for (entry, _) in &files {
            self.rescue(entry.path.as_str()).await?;
        }
        let copy = |index: usize| {
            let (transfer, lease) = (self.repo.transfer.clone(), self.lease.clone());
            let (entry, stored) = files[index];
            let (path, original, at, size) =
                (entry.path.clone(), entry.original(), stored.at.clone(), stored.sums.size);
            async move {
                lease.confirm().await?;
                let etag = match at {
                    Location::Inline(bytes) => {
                        transfer.write(path.as_str(), bytes, Condition::Always).await?
                    }
                    Location::Object(name) => transfer.copy(&name.object_key(), path.as_str(), size).await?,
                    Location::Plain if original != path.as_str() => {
                        transfer.copy(&original, path.as_str(), size).await?
                    }
                    Location::Plain | Location::Patch(_) => Etag::new(),
                };
                Ok((path, etag))
            }
        };
        self.repo.transfer.each((0..files.len()).map(copy)).await
    }

    pub(super) async fn remove_state(&mut self, key: &str) -> Result<()> {
        self.rescue(key).await?;
        self.lease.confirm().await?;
        self.repo.transfer.delete(key).await
    }
}

impl Mirrored {
    /// Forgets the copies that `target` does not share, and lists those that it needs made.
    fn outdated_copies<'a>(&mut self, target: Option<&'a Manifest>) -> Vec<PlainCopy<'a>> {
        let old = self.manifest.iter().flat_map(|manifest| manifest.plain_copies());
        let old: BTreeMap<_, _> = old.map(|(entry, stored)| (&entry.path, stored)).collect();
        let (mut known, mut outdated) = (std::mem::take(&mut self.copies), Vec::new());
        for (entry @ Entry { path, .. }, stored) in target.into_iter().flat_map(Manifest::plain_copies) {
            let is_same = old.get(path).is_some_and(|old| old.sums.sha256 == stored.sums.sha256);
            match known.remove_entry(path).filter(|_| is_same) {
                Some((path, etag)) => drop(self.copies.insert(path, etag)),
                None => outdated.push((entry, stored)),
            }
        }
        outdated
    }
}
