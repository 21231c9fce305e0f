//! Keeps a directory at the newest checkpoint: poll, stage, install, side files, `.ready`, `.finished`, hooks, prune.
//! `.finished` is never in the directory while a checkpoint is still to come.

mod deltas;
mod gate;
mod hooks;
mod post;
mod pull;

use std::sync::Arc;
use std::time::Duration;

use bytesize::ByteSize;
use tokio::time::{Instant, sleep, timeout};

use crate::disk::state_dir::StateDir;
use crate::disk::{blocking, durable};
use crate::error::{Error, Kind, Result, Tolerate, log_error};
use crate::install::{self, Audience, DirectoryPruner, InstallPlan, Selection, Spare};
use crate::model::digest::Digest;
use crate::model::id::CommitId;
use crate::model::manifest::Manifest;
use crate::model::{keys, series};
use crate::repo::{Finder, Latest, Look, OTHER_RUN, Repo, Source};
use crate::retry::{Backoff, UNTIL_REACHED};
use crate::side::handshake::Listener;
use crate::side::{Inbox, OnConflict};
use gate::{Gate, Passage};
use hooks::Hooks;
use post::Installed;
pub use pull::{pull, pull_side_files};

/// A damaged checkpoint costs a download to try again, so the pauses grow to this.
const LONGEST_PAUSE_FOR_DAMAGE: Duration = Duration::from_secs(300);

#[derive(Clone, Default)]
pub struct Progress {
    pub installed: Option<Arc<Manifest>>,
    /// A worker may start.
    pub is_ready: bool,
    pub finished: bool,
}

#[derive(Clone, Default)]
struct Followed {
    source: Option<CommitId>,
    /// A full copy may have other run files than its delta.
    run_files: Option<Digest>,
    /// The count of commits as of which the earlier checkpoints are here too.
    population: Option<u64>,
    /// The same for the newest of each other series.
    series: Option<u64>,
    /// `.ready` and `.finished` as they were last set for that source.
    markers: Option<(bool, bool)>,
}

pub struct Follower {
    repo: Repo,
    state: Arc<StateDir>,
    finder: Finder,
    pruner: DirectoryPruner,
    selection: Selection,
    hooks: Option<Hooks>,
    /// An install that the hooks have yet to hear of.
    unannounced: Option<Installed>,
    spare: Spare,
    progress: Progress,
    /// `None` until the prefix has been read once.
    mirrored: Option<Followed>,
    gate: Option<Gate>,
    has_ready_marker: bool,
    /// The count of commits at the last install.
    last_sequence: Option<u64>,
    /// Why an earlier checkpoint is missing from the population.
    damage: Option<Error>,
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
            pruner: DirectoryPruner::new(&repo.settings),
            selection: Selection::of(&repo.settings).with_run_files(&repo.settings, Audience::Worker),
            hooks: None,
            unannounced: None,
            spare: Spare::Edited,
            progress: Progress::default(),
            mirrored: None,
            gate: None,
            has_ready_marker: false,
            last_sequence: None,
            damage: None,
            damaged: None,
            busy: None,
        }
    }

    /// Follows for ever. Only a refusal at the first contact ends it, since that is a mistake in the set-up.
    pub async fn follow(&mut self, mut report: impl FnMut(&Progress)) -> Result<std::convert::Infallible> {
        self.hooks = Hooks::start(&self.repo.settings)?;
        self.start().await?;
        let (mut backoff, settings) = (Backoff::default(), self.repo.settings.clone());
        if !settings.has_checkpoints() {
            self.progress.is_ready = true;
            report(&self.progress);
        }
        loop {
            let has_news = settings.has_checkpoints() || settings.exit_on_finished;
            match if has_news { self.poll().await } else { Ok(()) } {
                Ok(()) => {
                    backoff.succeed();
                    self.note_vitals(None);
                    report(&self.progress);
                    let _ = timeout(settings.poll, self.gate_news()).await;
                }
                Err(error)
                    if self.mirrored.is_none() && matches!(error.kind, Kind::Refused | Kind::Usage) =>
                {
                    return Err(error);
                }
                Err(error) => {
                    self.note_vitals(Some(&error));
                    log_error!(error.kind, "the directory is not being updated: {error}");
                    sleep(backoff.fail()).await;
                }
            }
        }
    }

    async fn start(&mut self) -> Result<()> {
        let settings = self.repo.settings.clone();
        if settings.run_id.is_some() || !settings.handshake.is_empty() {
            // These may be an earlier run's, and it may be long until we know.
            install::withdraw_finished(&self.state).await?;
            install::set_marker(&self.state, keys::READY, false).await?;
        }
        UNTIL_REACHED.run(async || self.repo.create_bucket().await).await?;
        let listener = Listener::wait(&self.repo, &self.state).await?;
        let new_inbox = || Inbox::new(&self.repo, &self.state, OnConflict::TakeBucket);
        let mut inbox = new_inbox();
        if !settings.has_checkpoints() {
            inbox = UNTIL_REACHED
                .run(async || {
                    let mut inbox = new_inbox();
                    inbox.bring().await.map(|_| inbox)
                })
                .await?;
        }
        self.gate = Some(Gate::new(inbox.start(listener)));
        Ok(())
    }

    fn note_vitals(&self, failure: Option<&Error>) {
        let mut readings = self.repo.transfer.vitals.readings();
        let failure = failure.cloned().or_else(|| self.gate.as_ref()?.rounds.failure());
        // Between two tries of a damaged checkpoint, a poll succeeds.
        if failure.is_some() || readings.waiting_since.is_none() {
            readings.alarm = failure.map(|error| error.to_string());
        }
        readings.finished = self.progress.finished;
    }

    async fn gate_news(&self) {
        match &self.gate {
            Some(gate) => gate.news().await,
            None => std::future::pending().await,
        }
    }

    /// Brings the directory up to what the prefix holds now, taking nothing for granted.
    pub async fn catch_up(&mut self) -> Result<()> {
        self.finder.forget();
        self.poll().await?;
        let Some(gate) = &self.gate else { return Ok(()) };
        gate.rounds.complete().await?;
        self.poll().await
    }

    /// Returns once the hooks have run for the last install, or have failed for it a few times.
    pub async fn finish_hooks(&mut self) -> Result<()> {
        match self.hooks.take() {
            Some(hooks) => hooks.finish().await,
            None => Ok(()),
        }
    }

    pub fn is_ready(&self) -> bool {
        self.progress.is_ready
    }

    async fn poll(&mut self) -> Result<()> {
        let state = self.state.clone();
        if blocking(move || state.reclaim()).await? {
            tracing::warn!("{:?} was made anew; installing again", self.state.dir);
            self.forget_install();
            self.state.side.paths().iter().for_each(|path| self.state.side.forget(path));
        }
        let mut failed: Option<(CommitId, Error)> = None;
        loop {
            let look = self.finder.look().await?;
            self.repo.transfer.vitals.readings().polled = Some(Instant::now());
            let latest = match look {
                Look::Seen(latest) => latest,
                Look::Busy(why) => {
                    if self.busy.replace(why).is_none()
                        && (self.progress.installed.is_none() || why == OTHER_RUN)
                    {
                        tracing::info!("waiting for {}: {why}", self.repo.url());
                    }
                    return Ok(());
                }
            };
            self.busy = None;
            if let Some(full) = failed.as_ref().and_then(|_| self.full_before(&latest)) {
                self.mirror(&full).await.tolerate(Kind::Damaged)?;
            }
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

    fn forget_install(&mut self) {
        self.mirrored = self.mirrored.as_ref().map(|_| Followed::default());
    }

    async fn mirror(&mut self, latest: &Latest) -> Result<()> {
        self.bring(latest).await?;
        if self.mirrored.as_ref().is_some_and(|now| now.markers == Some((latest.ready, latest.finished))) {
            return Ok(());
        }
        let was_ready =
            latest.source.is_none() || self.progress.is_ready && (self.has_ready_marker || !latest.ready);
        match self.gate.as_mut().map_or(Passage::Open, |gate| gate.passage(latest, was_ready)) {
            Passage::Closed => Ok(()),
            passage => self.mark(latest, passage == Passage::Open).await,
        }
    }

    /// Installs what is new, and withdraws a `.finished` that no longer holds.
    async fn bring(&mut self, latest: &Latest) -> Result<()> {
        self.note_full_copies(latest).await?;
        let source = latest.source.as_ref().map(|source| source.id().clone());
        let run_files = latest.source.as_ref().and_then(|source| source.commit()?.run_files);
        let is_new = self
            .mirrored
            .as_ref()
            .is_none_or(|mirrored| (&mirrored.source, mirrored.run_files) != (&source, run_files));
        if is_new {
            let state = self.state.clone();
            blocking(move || durable::create_directories(&state.dir).and_then(|()| state.reclaim())).await?;
        }
        let ledger = self.state.ledger();
        let is_held = source.as_ref().map_or(ledger.base().is_none(), |id| ledger.continues_from(id));
        if !latest.finished && (is_new || self.progress.finished) || is_new && !is_held {
            self.progress.finished = false;
            install::withdraw_finished(&self.state).await?;
        }
        match latest.source.as_ref().filter(|_| is_new) {
            Some(source) => {
                let before = self.mirrored.as_ref().and_then(|mirrored| mirrored.source.clone());
                // From here on the directory may hold either checkpoint, or neither whole.
                self.forget_install();
                self.install(source, before, latest).await?;
            }
            None if self.mirrored.is_none() && self.repo.settings.has_checkpoints() => {
                tracing::info!("waiting for the first checkpoint at {}", self.repo.url());
            }
            None => {}
        }
        let mirrored = self.mirrored.get_or_insert_default();
        if is_new {
            *mirrored = Followed { source, run_files, ..Followed::default() };
        }
        let lacks_earlier = self.repo.settings.all && mirrored.population != Some(latest.sequence);
        if let Some(newest) = latest.source.as_ref().filter(|_| lacks_earlier) {
            self.damage =
                install::bring_population(&self.repo, &self.state, newest, &self.selection, self.spare)
                    .await?;
            mirrored.population = Some(latest.sequence);
        }
        // A link leads to one checkpoint.
        if latest.has_other_series
            && mirrored.series != Some(latest.sequence)
            && self.repo.settings.link.is_none()
        {
            let (view, ledger) = (self.repo.view().await?.unwrap_or_default(), self.state.ledger());
            let mut others = series::others(&view.commits, &view.head);
            others.retain(|commit| !ledger.held.iter().any(|held| held.is(&commit.id)));
            let brought =
                install::bring_series(&self.repo, &self.state, &view, others, (&self.selection, self.spare));
            self.damage = Box::pin(brought).await?.1.or(self.damage.take());
            mirrored.series = Some(latest.sequence);
        }
        Ok(())
    }

    async fn mark(&mut self, latest: &Latest, may_finish: bool) -> Result<()> {
        let is_ready =
            |source: &Source| latest.ready || self.repo.integrations.implies_ready(source.layout());
        self.has_ready_marker = latest.source.as_ref().is_some_and(is_ready);
        install::set_marker(&self.state, keys::READY, self.has_ready_marker).await?;
        self.progress.is_ready |= latest.source.is_some();
        if may_finish {
            install::set_marker(&self.state, keys::FINISHED, latest.finished).await?;
            if latest.finished && !self.progress.finished {
                tracing::info!("the run has finished");
            }
            self.progress.finished = latest.finished;
            self.mirrored.get_or_insert_default().markers = Some((latest.ready, latest.finished));
        }
        if let Some((hooks, installed)) = self.hooks.as_ref().zip(self.unannounced.take()) {
            hooks.announce(installed);
        }
        Ok(())
    }

    /// `before` is the commit that the directory is known to hold whole.
    async fn install(&mut self, source: &Source, before: Option<CommitId>, latest: &Latest) -> Result<()> {
        let (vitals, started) = (self.repo.transfer.vitals.clone(), Instant::now());
        vitals.readings().newest = Some(source.into());
        vitals.note_waiting();
        let verified = install::stage_source(&self.repo, &self.state, source, &self.selection).await?;
        let (manifest, downloaded) = (verified.manifest.clone(), verified.downloaded_bytes);
        let is_amendment = |installed: &Arc<Manifest>| {
            installed.has_save_of(&manifest) && installed.run_files_digest() != manifest.run_files_digest()
        };
        if before.is_some()
            && self.progress.installed.as_ref().is_some_and(is_amendment)
            && self.state.ledger().rewinds == latest.rewinds
        {
            verified.install_run_files(&self.state, self.spare, before.as_ref()).await?;
            tracing::info!(commit = %manifest.id, "installed the files beside {:?} anew", manifest.name);
            (vitals.readings().waiting_since, self.progress.installed) = (None, Some(manifest));
            return Ok(());
        }
        verified
            .install(
                &self.state,
                InstallPlan {
                    spare: self.spare,
                    keeps_twins: self.repo.settings.all,
                    link: self.repo.settings.link.clone(),
                    ..InstallPlan::default()
                },
            )
            .await?;
        self.state.record(|ledger| ledger.rewinds = latest.rewinds).await?;
        vitals.note_arrival(manifest.bytes(), started.elapsed());
        let between = self
            .last_sequence
            .replace(latest.sequence)
            .map_or(0, |last| latest.sequence.saturating_sub(last + 1));
        vitals.skipped.add(if self.repo.settings.all { 0 } else { between });
        let mut readings = vitals.readings();
        (readings.installed, readings.waiting_since) = (Some(source.into()), None);
        let downloaded =
            downloaded.map(|bytes| format!(" from a download of {}", ByteSize(bytes))).unwrap_or_default();
        tracing::info!(commit = %manifest.id, "installed {:?}{downloaded} ({})", manifest.name, manifest.summary(started.elapsed()));
        install::warn_if_unconfirmed(&manifest);
        self.unannounced = Some(Installed::of(&manifest, source.step(), &self.state.dir));
        self.progress.installed = Some(manifest);
        Ok(())
    }
}
