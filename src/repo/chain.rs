//! The cheapest way to a file of a commit that a chain of deltas leads to: from a version on the reader's disk, or from
//! one that the store has whole. Manifests are read only as far back as could make it cheaper.

use std::collections::HashMap;

use super::prefix::Repo;
use crate::error::{Error, Kind, Result, Tolerate};
use crate::model::commit::{Commit, Delta};
use crate::model::digest::Digest;
use crate::model::document::damaged;
use crate::model::id::CommitId;
use crate::model::keys;
use crate::model::manifest::{Location, Manifest, Patch, Stored};
use crate::model::path::RelPath;

pub struct Chain {
    /// The deltas that lead to the commit, the last first.
    pub(super) deltas: Vec<Delta>,
    pub full: Commit,
    /// How many of them come after the full commit.
    pub(super) ahead: usize,
}

impl Chain {
    pub fn commit(&self) -> &Commit {
        self.deltas.first().filter(|_| self.is_ahead()).map_or(&self.full, |delta| &delta.commit)
    }

    /// Whether the commit has no full copy.
    pub fn is_ahead(&self) -> bool {
        self.ahead > 0
    }
}

#[derive(Clone)]
pub enum Start<Place> {
    OnDisk(Place),
    InStore(RelPath, Stored),
}

pub struct Recipe<Place> {
    pub start: Start<Place>,
    /// Each with the size of the version that it makes, the last first.
    pub patches: Vec<(Patch, u64)>,
}

pub struct Navigator<'a, Place> {
    repo: &'a Repo,
    chain: &'a Chain,
    /// The files on the reader's disk, by their `Checksums::identity`.
    on_disk: HashMap<Digest, Place>,
    files: HashMap<CommitId, Result<HashMap<RelPath, Stored>>>,
}

fn files_of(manifest: &Manifest) -> HashMap<RelPath, Stored> {
    manifest.files().map(|(entry, stored)| (entry.path.clone(), stored.clone())).collect()
}

impl<'a, Place: Clone> Navigator<'a, Place> {
    /// `manifest` is that of the chain's commit.
    pub fn new(
        repo: &'a Repo,
        chain: &'a Chain,
        manifest: &Manifest,
        on_disk: HashMap<Digest, Place>,
    ) -> Self {
        Self { repo, chain, on_disk, files: [(manifest.id.clone(), Ok(files_of(manifest)))].into() }
    }

    /// Fails as `Damaged` if there is no way.
    pub async fn recipe(&mut self, path: &RelPath, wanted: &Stored) -> Result<Recipe<Place>> {
        let chain = self.chain;
        let (mut path, mut content) = (path.clone(), wanted.sums.identity());
        let (mut patches, mut spent, mut fault) = (Vec::new(), 0u64, None);
        // Each way's cost, how many of the patches it takes, and its start.
        let mut ways: Vec<(u64, usize, Start<Place>)> = Vec::new();
        for depth in 0.. {
            if let Some(place) = self.on_disk.get(&content) {
                ways.push((spent, depth, Start::OnDisk(place.clone())));
                break;
            }
            let in_store = |path: &RelPath, stored: Stored| {
                (spent.saturating_add(stored.sums.size), depth, Start::InStore(path.clone(), stored))
            };
            if depth == chain.ahead {
                ways.extend(
                    self.file(&chain.full, &path, &mut fault).await?.map(|stored| in_store(&path, stored)),
                );
            }
            let can_gain = ways.iter().all(|(cost, ..)| spent < *cost && !self.on_disk.is_empty());
            let Some(delta) = chain.deltas.get(depth).filter(|_| can_gain) else { break };
            match self.file(&delta.commit, &path, &mut fault).await? {
                Some(Stored { at: Location::Patch(patch), sums, .. }) => {
                    (path, content) = (patch.base.clone(), patch.base_content);
                    spent = spent.saturating_add(patch.bytes());
                    patches.push((*patch, sums.size));
                }
                whole => {
                    ways.extend(whole.map(|stored| in_store(&path, stored)));
                    break;
                }
            }
        }
        let Some((_, depth, start)) = ways.into_iter().min_by_key(|(cost, ..)| *cost) else {
            let place = self.repo.url().place(&keys::manifest(&chain.commit().id));
            return Err(fault.unwrap_or_else(|| damaged(&place, &format!("its base has no file {path:?}"))));
        };
        patches.truncate(depth);
        Ok(Recipe { start, patches })
    }

    /// The way from a part of an earlier version, for a file of a full commit. `part_of` finds what an unfinished download
    /// has left of a version, and its size. `None` unless the patches are smaller than that part.
    pub async fn head_start(
        &mut self,
        path: &RelPath,
        part_of: impl Fn(&RelPath, Digest) -> Option<(Place, u64)>,
    ) -> Result<Option<Recipe<Place>>> {
        let (chain, mut path, mut patches, mut spent) = (self.chain, path.clone(), Vec::new(), 0u64);
        for delta in chain.deltas.iter().filter(|_| !chain.is_ahead()) {
            let stored = self.file(&delta.commit, &path, &mut None).await?;
            let Some(Stored { at: Location::Patch(patch), sums, .. }) = stored else { break };
            let part = part_of(&patch.base, patch.base_content);
            (path, spent) = (patch.base.clone(), spent.saturating_add(patch.bytes()));
            patches.push((*patch, sums.size));
            if let Some((place, bytes)) = part {
                return Ok((spent < bytes).then_some(Recipe { start: Start::OnDisk(place), patches }));
            }
        }
        Ok(None)
    }

    /// A manifest that is gone or damaged closes one way, and is noted as the `fault`.
    async fn file(
        &mut self,
        commit: &Commit,
        path: &RelPath,
        fault: &mut Option<Error>,
    ) -> Result<Option<Stored>> {
        if !self.files.contains_key(&commit.id) {
            let read = match commit.id == self.chain.full.id {
                true => self.repo.manifest(commit).await,
                false => self.repo.delta_manifest(commit).await,
            };
            read.clone().tolerate(Kind::Damaged)?;
            self.files.insert(commit.id.clone(), read.map(|manifest| files_of(&manifest)));
        }
        let files = self.files[&commit.id].as_ref().inspect_err(|error| *fault = Some(Error::clone(error)));
        Ok(files.ok().and_then(|files| files.get(path).cloned()))
    }
}
