//! The keys that a prefix's commits have a claim to, whoever asks and whatever layout they were given.

use std::sync::Arc;

use crate::error::{Kind, Result, Tolerate};
use crate::layout::{Layout, Territory};
use crate::model::manifest::Manifest;
use crate::repo::{Repo, View};

/// Remembers the newest commit's manifest.
#[derive(Default)]
pub struct Claims {
    pub newest: Option<Arc<Manifest>>,
}

impl Claims {
    pub async fn add_to(&mut self, mut territory: Territory, repo: &Repo, view: &View) -> Result<Territory> {
        if self.newest.as_ref().is_none_or(|known| !view.head.is_newest(&known.id)) {
            self.newest = match &view.head.newest {
                Some(newest) => repo.manifest(newest).await.tolerate(Kind::Damaged)?,
                None => None,
            };
        }
        self.newest.iter().for_each(|manifest| territory.add_manifest(manifest));
        view.head.ready_name.iter().chain(&view.head.finished_name).for_each(|name| territory.add_path(name));
        for commit in &view.commits {
            territory.add_name(&commit.name);
            territory = Layout::named(&commit.layout).into_iter().fold(territory, Territory::with);
        }
        Ok(territory)
    }
}
