//! Keeps a directory at the newest checkpoint: poll, stage, install, `.ready`, `.finished`, hooks, prune.
//! `.finished` is never in the directory while a checkpoint is still to come.

mod hooks;
mod post;
mod pull;

use std::sync::Arc;
use std::time::Duration;

use tokio::time::sleep;

use crate::disk::state_dir::StateDir;
use crate::disk::{blocking, durable};
use crate::error::{Error, Kind, Result};
use crate::install::{self, Plan, Pruner, Selection, Spare};
use crate::model::commit::CommitId;
use crate::model::keys;
use crate::model::manifest::Manifest;
use crate::repo::{Finder, Latest, Look, Repo, Source};
use crate::transfer::Backoff;
use hooks::{Hooks, Installed};
pub use pull::{holds_a_checkpoint, pull};

/// A damaged checkpoint costs a download to try again, so the pauses grow to this.
const LONGEST_PAUSE_FOR_DAMAGE: Duration = Duration::from_secs(300);

#[derive(Clone, Default)]
pub struct Progress {
    pub installed: Option<Arc<Manifest>>,
    pub finished: bool,
}

pub struct Follower {
    repo: Repo,
    state: Arc<StateDir>,
    finder: Finder,
    pruner: Pruner,
    selection: Selection,
    hooks: Option<Hooks>,
    /// An install that the hooks have yet to hear of.
    unannounced: Option<Installed>,
    spare: Spare,
    progress: Progress,
    /// The source that is installed, and the markers as they were last set.
    mirrored: Option<(Option<CommitId>, bool, bool)>,
    /// A source that failed its check, which is not tried on every poll.
    damaged: Option<(CommitId, Backoff)>,
    busy: Option<&'static str>,
}

impl Follower {
    pub fn new(repo: &Repo, state: Arc<StateDir>) -> Self {
        Self {
            repo: repo.clone(),
            state,
            finder: Finder::new(repo),
            pruner: Pruner::new(&repo.settings),
            selection: Selection::of(&repo.settings),
            hooks: None,
            unannounced: None,
            spare: Spare::Unknown,
            progress: Progress::default(),
            mirrored: None,
            damaged: None,
            busy: None,
        }
    }

    /// Follows for ever. Only a refusal at the first contact ends it, since that is a mistake in the set-up.
    pub async fn follow(&mut self, mut report: impl FnMut(&Progress)) -> Result<std::convert::Infallible> {
        self.hooks = Hooks::start(&self.repo.settings)?;
        let mut backoff = Backoff::default();
        loop {
            match self.poll().await {
                Ok(()) => {
                    backoff.succeed();
                    report(&self.progress);
                    sleep(self.repo.settings.poll).await;
                }
                Err(error)
                    if self.mirrored.is_none() && matches!(error.kind, Kind::Refused | Kind::Usage) =>
                {
                    return Err(error);
                }
                Err(error) => {
                    tracing::error!("the directory is not being updated: {error}");
                    sleep(backoff.fail()).await;
                }
            }
        }
    }

    /// Brings the directory up to what the prefix holds now, taking nothing for granted.
    pub async fn catch_up(&mut self) -> Result<()> {
        self.finder.forget();
        self.poll().await
    }

    /// Returns once the hooks have run for the last install, or have failed for it a few times.
    pub async fn finish_hooks(&mut self) -> Result<()> {
        match self.hooks.take() {
            Some(hooks) => hooks.finish().await,
            None => Ok(()),
        }
    }

    pub fn has_installed(&self) -> bool {
        self.progress.installed.is_some()
    }

    async fn poll(&mut self) -> Result<()> {
        let state = self.state.clone();
        if blocking(move || state.reclaim()).await? {
            tracing::warn!("{:?} was made anew; installing again", self.state.dir);
            self.mirrored = self.mirrored.as_ref().map(|_| (None, false, false));
        }
        let mut failed: Option<(CommitId, Error)> = None;
        loop {
            let latest = match self.finder.look().await? {
                Look::Seen(latest) => latest,
                Look::Busy(why) => {
                    if self.busy.replace(why).is_none() && self.progress.installed.is_none() {
                        tracing::info!("waiting for {}: {why}", self.repo.url());
                    }
                    return Ok(());
                }
            };
            self.busy = None;
            let id = latest.source.as_ref().map(|source| source.id().clone());
            // Bytes that are gone or different are no damage if their commit has been replaced meanwhile.
            if let Some((id, error)) = failed.take().filter(|(failed, _)| Some(failed) == id.as_ref()) {
                let mut backoff = self
                    .damaged
                    .take()
                    .filter(|(before, _)| *before == id)
                    .map_or(Backoff::up_to(LONGEST_PAUSE_FOR_DAMAGE), |(_, backoff)| backoff);
                backoff.fail();
                self.damaged = Some((id, backoff));
                return Err(error.remedy("`ckpt-sync verify` shows which commits are whole, and `ckpt-sync rollback` goes back to one"));
            }
            if self
                .damaged
                .as_ref()
                .is_some_and(|(damaged, backoff)| Some(damaged) == id.as_ref() && !backoff.left().is_zero())
            {
                return Ok(());
            }
            match (self.mirror(&latest).await, id) {
                (Err(error), Some(id)) if error.kind == Kind::Damaged => failed = Some((id, error)),
                (Err(error), _) if error.kind == Kind::Changed => sleep(self.repo.settings.poll).await,
                (outcome, _) => {
                    let in_use = self.hooks.as_ref().and_then(Hooks::working_on);
                    return outcome.and(self.pruner.prune(&self.state, &latest, in_use).await);
                }
            }
            self.finder.forget();
        }
    }

    async fn mirror(&mut self, latest: &Latest) -> Result<()> {
        let wanted =
            (latest.source.as_ref().map(|source| source.id().clone()), latest.ready, latest.finished);
        if self.mirrored.as_ref() == Some(&wanted) {
            return Ok(());
        }
        let is_new = self.mirrored.as_ref().is_none_or(|mirrored| mirrored.0 != wanted.0);
        let state = self.state.clone();
        blocking(move || durable::create_directories(&state.dir).and_then(|()| state.reclaim())).await?;
        let is_held = self.state.ledger().base() == wanted.0.as_ref();
        if !latest.finished || is_new && !is_held {
            self.progress.finished = false;
            install::withdraw_finished(&self.state).await?;
        }
        if let Some(source) = latest.source.as_ref().filter(|_| is_new) {
            // From here on the directory may hold either checkpoint, or neither whole.
            self.mirrored = self.mirrored.as_ref().map(|_| (None, false, false));
            self.install(source, latest.rewinds).await?;
        }
        install::set_marker(&self.state, keys::READY, latest.ready && latest.source.is_some()).await?;
        install::set_marker(&self.state, keys::FINISHED, latest.finished).await?;
        if let Some((hooks, installed)) = self.hooks.as_ref().zip(self.unannounced.take()) {
            hooks.announce(installed);
        }
        if latest.finished && !self.progress.finished {
            tracing::info!("the run has finished");
        } else if latest.source.is_none() && self.mirrored.is_none() {
            tracing::info!("waiting for the first checkpoint at {}", self.repo.url());
        }
        (self.progress.finished, self.mirrored) = (latest.finished, Some(wanted));
        Ok(())
    }

    async fn install(&mut self, source: &Source, rewinds: u64) -> Result<()> {
        let started = tokio::time::Instant::now();
        let verified = install::stage_source(&self.repo, &self.state, source, &self.selection).await?;
        let manifest = verified.manifest.clone();
        verified
            .install(
                &self.state,
                Plan { spare: self.spare, link: self.repo.settings.link.clone(), ..Plan::default() },
            )
            .await?;
        self.state.record(|ledger| ledger.rewinds = rewinds).await?;
        tracing::info!(commit = %manifest.id, "installed {:?} ({})", manifest.name, manifest.summary(started.elapsed()));
        self.unannounced = Some(Installed::of(&manifest, source.step(), &self.state.dir));
        self.progress.installed = Some(manifest);
        Ok(())
    }
}
