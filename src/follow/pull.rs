//! One install. Unlike a follower it may meet a trainer's directory, so it overwrites no changed file,
//! and prunes only when told how many to keep.

use std::sync::Arc;

use tokio::time::sleep;

use super::Follower;
use crate::config::SyncSpec;
use crate::disk::state_dir::StateDir;
use crate::error::{Error, Kind, Result, Tolerate};
use crate::install::{Pruner, Spare};
use crate::model::manifest::Manifest;
use crate::repo::{Finder, Latest, Look, Repo, Source};

/// A pull that finds nothing makes no directory.
pub async fn pull(repo: &Repo, name: &str, spec: &SyncSpec) -> Result<Arc<Manifest>> {
    let mut latest = choose(repo, name).await?;
    let mut follower =
        Follower { spare: Spare::Changed, ..Follower::new(repo, Arc::new(StateDir::open(spec)?)) };
    while let Err(error) = follower.mirror(&latest).await {
        if !matches!(error.kind, Kind::Damaged | Kind::Changed) {
            return Err(error);
        }
        let failed = std::mem::replace(&mut latest, choose(repo, name).await?);
        if error.kind == Kind::Damaged
            && failed.source.as_ref().map(Source::id) == latest.source.as_ref().map(Source::id)
        {
            return Err(
                error.remedy("`ckpt-sync verify` shows which commits are whole; pull one with --checkpoint")
            );
        }
    }
    if repo.settings.retention.keep.is_some() {
        Pruner::new(&repo.settings).prune(&follower.state, &latest.pins).await?;
    }
    follower.progress.installed.ok_or_else(|| repo.no_checkpoint())
}

pub async fn holds_a_checkpoint(repo: &Repo) -> Result<bool> {
    Ok(choose(repo, "last").await.tolerate(Kind::NoCheckpoint)?.is_some())
}

async fn choose(repo: &Repo, name: &str) -> Result<Latest> {
    let (mut finder, mut is_announced) = (Finder::new(repo), false);
    let latest = loop {
        match finder.look().await? {
            Look::Seen(latest) => break latest,
            Look::Busy(why) if !std::mem::replace(&mut is_announced, true) => {
                tracing::info!("waiting for {}: {why}", repo.url())
            }
            Look::Busy(_) => sleep(repo.settings.poll).await,
        }
    };
    let is_newest = |source: &Source| ["last", source.name(), source.id().as_str()].contains(&name);
    if latest.source.as_ref().is_some_and(is_newest) {
        return Ok(latest);
    }
    if name == "last" {
        return Err(repo.no_checkpoint());
    }
    let source = match repo.view().await? {
        Some(view) if view.resolve(name).is_ok() || !matches!(latest.source, Some(Source::Foreign(_))) => {
            view.resolve(name)?.into()
        }
        _ => match &latest.source {
            Some(Source::Foreign(newest)) => {
                Source::Foreign(Arc::new(newest.earlier(name).ok_or_else(|| {
                    Error::new(
                        Kind::NoCheckpoint,
                        format!("{} holds no whole checkpoint named {name:?}", repo.url()),
                    )
                    .remedy("`ckpt-sync ls` lists them")
                })?))
            }
            _ => return Err(repo.no_checkpoint()),
        },
    };
    if matches!(&source, Source::Commit(commit) if commit.abandoned.is_some()) {
        tracing::warn!("{name:?} belongs to work that a rollback or a reset has abandoned");
    }
    Ok(Latest { source: Some(source), finished: false, ..latest })
}
