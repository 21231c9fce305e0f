//! Files, and then their marker, in that order on both sides. The marker is absent for as long as the files
//! are changing, and one that an earlier run left is withdrawn before anything else is done.

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use tokio::time::{Instant, sleep};
use tokio_util::task::AbortOnDropHandle;
use tracing::Instrument;

use super::outbox::SharedOutbox;
use super::receive::Version;
use super::rounds::{Chore, MARKER_PATIENCE, Outcome};
use super::send::Sender;
use crate::disk::state_dir::StateDir;
use crate::disk::{blocking, scan};
use crate::error::{Error, Kind, Result};
use crate::install;
use crate::model::keys;
use crate::model::node::{Node, NodeKind};
use crate::model::path::RelPath;
use crate::model::time::spoken;
use crate::repo::Repo;
use crate::store::Listed;
use crate::transfer::Backoff;

/// Often enough to show that we are alive, seldom enough to read the log.
const WAITING_LINE_EVERY: Duration = Duration::from_secs(10);

/// What a starting publisher knows of the program beside it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Neighbour {
    /// It is ours to start, so any marker is an earlier run's.
    NotStarted,
    /// It may have been quicker than we were.
    New,
    /// It ran on while we restarted.
    Same,
}

pub async fn withdraw(repo: &Repo, state: &Arc<StateDir>, neighbour: Neighbour) -> Result<()> {
    let Some(marker) = repo.settings.handshake.last() else { return Ok(()) };
    let was_sent =
        inspect(state, marker).await?.is_some_and(|node| state.side.vouches_for(marker, node.stamp));
    let is_this_run =
        repo.side_record(marker.as_str()).await?.is_none_or(|record| record.run == repo.settings.run_id);
    let is_current = neighbour == Neighbour::Same && is_this_run;
    if was_sent && is_current {
        return Ok(());
    }
    // Here first: after a crash in between, nothing would show that the local one is old.
    if neighbour == Neighbour::NotStarted || was_sent {
        install::remove_file(state, marker).await?;
    }
    take_down(repo, state, marker).await
}

async fn take_down(repo: &Repo, state: &StateDir, marker: &RelPath) -> Result<()> {
    state.side.forget(marker);
    repo.transfer.delete(marker.as_str()).await?;
    repo.transfer.delete(&keys::side_record(marker.as_str())).await
}

async fn inspect(state: &StateDir, path: &RelPath) -> Result<Option<Node>> {
    let full = path.under(&state.dir);
    let metadata = blocking(move || scan::inspect(&full)).await?.filter(|metadata| metadata.is_file());
    Ok(metadata.map(|metadata| scan::node(path.clone(), NodeKind::File, &metadata)))
}

pub(super) struct Announcer {
    pub sender: Sender,
    pub side_files: Option<SharedOutbox>,
    /// The upload of the side files that were written before the first marker.
    pub early_round: Option<AbortOnDropHandle<Outcome>>,
}

#[async_trait]
impl Chore for Announcer {
    fn purpose(&self) -> &'static str {
        "upload the handshake"
    }

    async fn run(&mut self, _: bool) -> Outcome {
        let Sender { repo, state, lease, .. } = &self.sender;
        let Some((marker, files)) = repo.settings.handshake.split_last() else { return Ok(Vec::new()) };
        let Some(last) = inspect(state, marker).await? else { return Ok(Vec::new()) };
        let is_known = |node: &Node| state.side.vouches_for(&node.path, node.stamp);
        let mut nodes = Vec::new();
        for path in files {
            match inspect(state, path).await? {
                Some(node) => nodes.push(node),
                None if is_known(&last) => {}
                None => {
                    return Err(Error::new(Kind::Usage, format!("{marker:?} is there, and {path:?} is not"))
                        .remedy("write the marker last, or take that file out of `handshake`"));
                }
            }
        }
        if is_known(&last) && nodes.iter().all(is_known) {
            return Ok(Vec::new());
        }
        if state.side.get(marker).is_some() {
            if let Some(lease) = lease {
                lease.confirm().await?;
            }
            take_down(repo, state, marker).await?;
        }
        if let Some(mut side_files) = self.side_files.clone().filter(|_| self.early_round.is_none()) {
            // It goes on if it takes longer, and its own chore reports a failure.
            let round = self.early_round.insert(AbortOnDropHandle::new(tokio::spawn(
                async move { side_files.run(true).await }.in_current_span(),
            )));
            let _ = tokio::time::timeout(MARKER_PATIENCE, round).await;
        }
        for node in nodes.into_iter().chain([last]) {
            if let Some(why) = self.sender.clone().send(node).await? {
                return Ok(vec![why]);
            }
        }
        state.side.save().await;
        tracing::info!("the handshake {marker:?} is up");
        Ok(Vec::new())
    }
}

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
            let Some(version) = Version::at(&self.repo, path.as_str()).await? else {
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
        let is_known = |(path, version): &(&RelPath, Version)| {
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
impl Chore for Listener {
    fn purpose(&self) -> &'static str {
        "fetch the handshake"
    }

    async fn run(&mut self, _: bool) -> Outcome {
        self.look().await.map(|_| Vec::new())
    }
}
