//! The keys that a prefix's commits have a claim to, whoever asks and whatever layout they were given.

use std::collections::BTreeSet;
use std::sync::Arc;

use crate::error::{Kind, Result, Tolerate};
use crate::layout::{Layout, ReservedPaths};
use crate::model::manifest::{Location, Manifest, Stored};
use crate::model::path::RelPath;
use crate::repo::{Repo, View};

/// Remembers the newest commit's manifest.
#[derive(Default)]
pub struct Claims {
    newest: Option<Arc<Manifest>>,
}

/// Which of the newest commit's run files count.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum RunFileClaim {
    /// For a reader of the plain keys alone.
    None,
    /// For an upload: those whose plain keys follow the commit.
    PlainKeys,
    /// For a reader that gets them with the commit. Those that it names as removed count too.
    All,
}

impl Claims {
    pub async fn add_to(
        &mut self,
        mut reserved: ReservedPaths,
        repo: &Repo,
        view: &View,
        claim: RunFileClaim,
    ) -> Result<ReservedPaths> {
        if self.newest.as_ref().is_none_or(|known| !view.head.is_newest(&known.id)) {
            self.newest = match &view.head.newest {
                Some(newest) => repo.shared_manifest(newest).await.tolerate(Kind::Damaged)?,
                None => None,
            };
        }
        if let Some(manifest) = &self.newest {
            reserved.add_manifest(manifest);
            let is_claimed = |stored: &Stored| {
                claim == RunFileClaim::All || claim == RunFileClaim::PlainKeys && stored.copied
            };
            let files = manifest
                .run_files()
                .filter(|entry| entry.file().is_some_and(is_claimed))
                .map(|entry| &entry.path);
            let removed = manifest.removed.iter().filter(|_| claim == RunFileClaim::All);
            files.chain(removed).for_each(|path| reserved.add_path(path));
        }
        view.head.ready_name.iter().chain(&view.head.finished_name).for_each(|name| reserved.add_path(name));
        for commit in &view.commits {
            reserved.add_name(&commit.name);
            reserved = Layout::named(&commit.layout).into_iter().fold(reserved, ReservedPaths::with);
        }
        Ok(reserved)
    }
}

/// The plain keys that hold a commit's only bytes, and that its name does not give away. It reads every manifest.
pub async fn unnamed_keys(repo: &Repo, view: &View) -> Result<BTreeSet<RelPath>> {
    let numbered: Vec<_> = view.commits.iter().filter(|commit| commit.step.is_some()).cloned().collect();
    let reads = numbered.into_iter().map(|commit| {
        let repo = repo.clone();
        async move {
            let manifest = repo.manifest(&commit).await.tolerate(Kind::Damaged)?;
            let files = manifest.iter().flat_map(|manifest| manifest.data_files());
            let unnamed = files.filter(|(entry, stored)| {
                stored.at == Location::Plain && !entry.path.belongs_to(&commit.name)
            });
            Ok(unnamed.map(|(entry, _)| entry.path.clone()).collect::<Vec<_>>())
        }
    });
    Ok(repo.transfer.each(reads).await?.into_iter().flatten().collect())
}
