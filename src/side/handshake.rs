//! The follower's half of a handshake. The marker comes into the directory after its files, and leaves before they change.

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use tokio::time::{Instant, sleep};

use super::receive::ObjectVersion;
use super::rounds::{RoundOutcome, SideTask};
use crate::disk::state_dir::StateDir;
use crate::error::{Error, Kind, Result};
use crate::install;
use crate::model::path::RelPath;
use crate::model::time::spoken;
use crate::repo::Repo;
use crate::retry::Backoff;
use crate::store::Listed;

/// Often enough to show that we are alive, seldom enough to read the log.
const WAITING_LINE_EVERY: Duration = Duration::from_secs(10);

pub struct Listener {
    repo: Repo,
    state: Arc<StateDir>,
    /// The marker that the directory's files came with, and when that was made sure of.
    installed: Option<(Listed, Instant)>,
}

impl Listener {
    /// Returns once the handshake is in the directory. `None` if there is none to wait for.
    pub async fn wait(repo: &Repo, state: &Arc<StateDir>) -> Result<Option<Self>> {
        let Some(marker) = repo.settings.handshake.last() else { return Ok(None) };
        install::remove_file(state, marker).await?;
        let mut listener = Self { repo: repo.clone(), state: state.clone(), installed: None };
        let (place, limit, started) =
            (repo.url().place(marker.as_str()), repo.settings.handshake_timeout, Instant::now());
        let mut why = "the store has not answered".to_owned();
        let polls = async {
            // A reply to HEAD cannot tell a missing key from a missing bucket.
            let (mut has_listed, mut logged, mut backoff) = (false, None::<Instant>, Backoff::default());
            loop {
                let looked = async {
                    if !has_listed {
                        has_listed = repo.transfer.list(marker.as_str()).await.map(|_| true)?;
                    }
                    listener.look().await
                };
                let pause;
                (why, pause) = match looked.await {
                    Ok(None) => return Ok(()),
                    Ok(Some(why)) => (why, repo.settings.poll),
                    Err(error) if error.kind == Kind::Unreachable => (error.to_string(), backoff.fail()),
                    Err(error) => return Err(error),
                };
                if logged.is_none_or(|at| at.elapsed() >= WAITING_LINE_EVERY) {
                    let left = spoken(limit.saturating_sub(started.elapsed()));
                    tracing::info!("waiting for the handshake {place}, for another {left} at most: {why}");
                    logged = Some(Instant::now());
                }
                sleep(pause).await;
            }
        };
        match tokio::time::timeout(limit, polls).await {
            Ok(outcome) => outcome.map(|()| Some(listener)),
            Err(_) => Err(repo.transfer.meter.blame().unwrap_or_else(|| {
                Error::new(Kind::TimedOut, format!("no handshake at {place} after {}: {why}", spoken(limit)))
                    .remedy("check that the trainer has started, with the same URL and run id, or raise --handshake-timeout")
            })),
        }
    }

    /// Mirrors the handshake, and says why it is not there if it is not.
    async fn look(&mut self) -> Result<Option<String>> {
        let Some(marker) = self.repo.settings.handshake.last().cloned() else { return Ok(None) };
        let now = self.repo.transfer.stat(marker.as_str()).await?;
        // A store's times are whole seconds, so now and then an unchanged marker is not taken at its word.
        let is_fresh = |(known, at): &(Listed, Instant)| {
            Some(known) == now.as_ref() && at.elapsed() < self.repo.settings.side_interval
        };
        if self.installed.as_ref().is_some_and(is_fresh) {
            return Ok(None);
        }
        let why = match now {
            None => Some("it is not there yet".into()),
            Some(_) => match self.install().await {
                Err(error) if error.kind == Kind::Changed => Some(error.to_string()),
                outcome => outcome?,
            },
        };
        if why.is_some() && self.installed.take().is_some() {
            tracing::info!("the handshake {marker:?} has been withdrawn");
            install::remove_file(&self.state, &marker).await?;
        }
        Ok(why)
    }

    async fn install(&mut self) -> Result<Option<String>> {
        let (settings, state, transfer) = (self.repo.settings.clone(), &self.state, &self.repo.transfer);
        // The marker is seen before its files, and confirmed after them.
        let mut versions = Vec::new();
        for path in settings.handshake.iter().rev() {
            let Some(version) = ObjectVersion::at(&self.repo, path.as_str()).await? else {
                return Ok(Some(format!("{path:?} is not there")));
            };
            if settings.run_id.is_some()
                && version.record.as_ref().is_none_or(|record| record.run != settings.run_id)
            {
                return Ok(Some("the one that is there has another run id, or none".into()));
            }
            versions.insert(0, (path, version));
        }
        let Some((marker, last)) = versions.last() else { return Ok(None) };
        let is_known = |(path, version): &(&RelPath, ObjectVersion)| {
            state.side.get(path).is_some_and(|known| known.etag.as_ref() == Some(&version.listed.etag))
        };
        if self.installed.is_none() || !versions.iter().all(is_known) {
            let (scratch, mut drafts) = (state.scratch()?, Vec::new());
            for (index, (_, version)) in versions.iter().enumerate() {
                let draft = scratch.0.join(format!("file-{index}"));
                drafts.push((version.download(transfer, &draft).await?, draft));
            }
            for (_, version) in &versions {
                version.confirm(transfer).await?;
            }
            install::remove_file(state, marker).await?;
            for ((path, version), (sums, draft)) in versions.iter().zip(drafts) {
                version.install(state, path, draft, sums).await?;
            }
            state.side.save().await;
            tracing::info!("the handshake {marker:?} has arrived");
        }
        self.installed = Some((last.listed.clone(), Instant::now()));
        Ok(None)
    }
}

#[async_trait]
impl SideTask for Listener {
    fn purpose(&self) -> &'static str {
        "fetch the handshake"
    }

    async fn run(&mut self, _: bool) -> RoundOutcome {
        self.look().await.map(|_| Vec::new())
    }
}
