//! One install. Unlike a follower it may meet a trainer's directory, so it overwrites no changed file,
//! and prunes only when told how many to keep.

use std::sync::Arc;

use tokio::time::sleep;

use super::Follower;
use crate::config::SyncSpec;
use crate::disk::state_dir::StateDir;
use crate::error::{Error, Kind, Result, Tolerate};
use crate::install::{self, Pruner, Spare};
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
        Pruner::new(&repo.settings).prune(&follower.state, &latest, None).await?;
    }
    let manifest = follower.progress.installed.ok_or_else(|| repo.no_checkpoint())?;
    let mut companions: Vec<_> = manifest.companions().cloned().collect();
    // Whoever pulls the newest whole may be about to resume from it.
    if name == "last" && follower.selection.is_whole() {
        if !companions.is_empty() {
            let view = repo.view().await?.unwrap_or_default();
            install::bring_companions(repo, &follower.state, &view, &companions).await?;
            companions.reverse();
            companions.push(manifest.name.clone());
            install::order_in_time(&follower.state, companions).await?;
        }
        install::warn_if_moved(&manifest, &follower.state.dir);
    }
    Ok(manifest)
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
    let best = latest.source.as_ref().and_then(Source::best).filter(|_| name == "best").map(String::from);
    let name = best.as_deref().unwrap_or(name);
    let is_newest = |source: &Source| ["last", source.name(), source.id().as_str()].contains(&name);
    if latest.source.as_ref().is_some_and(is_newest) {
        return Ok(latest);
    }
    let view = repo.view().await?.unwrap_or_default();
    let source = match view.resolve(name) {
        _ if name == "last" || latest.source.is_none() && view.commits.is_empty() => {
            return Err(repo.no_checkpoint());
        }
        Ok(commit) => commit.into(),
        Err(_) if name == "best" => {
            let error = Error::new(
                Kind::NoCheckpoint,
                format!("the trainer at {} names no checkpoint as its best", repo.url()),
            );
            return Err(error.remedy("have it track a metric, or choose a name from `ckpt-sync ls`"));
        }
        Err(absent) => repo.source_named(&view, name).await?.ok_or(absent)?,
    };
    if matches!(&source, Source::Commit(commit) if commit.abandoned.is_some()) {
        tracing::warn!("{name:?} belongs to work that a rollback or a reset has abandoned");
    }
    Ok(Latest { source: Some(source), finished: false, ..latest })
}
