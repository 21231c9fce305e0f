//! Tells the bucket how a named follower is doing, after each change and as a heartbeat. A report that cannot be written
//! holds up no install.

use std::convert::Infallible;
use std::time::Duration;

use tokio::time::{Instant, sleep, timeout};

use crate::error::{Kind, Result};
use crate::model::fleet::{FollowerReport, HEARTBEAT};
use crate::model::text::shortened;
use crate::repo::Repo;
use crate::repo::fleet::{self, ReportWriter};
use crate::retry::Backoff;

/// An install and a quick load then take one write, and a trainer that waits for them loses little.
const BETWEEN_LOOKS: Duration = Duration::from_millis(200);
/// A report that stays as it was only shows the follower as silent.
const LEAVING_PATIENCE: Duration = Duration::from_secs(2);
/// Enough for a failure's cause and its remedy.
const ALARM_BYTES: usize = 800;

pub struct Reporter {
    repo: Repo,
    name: String,
    directory: String,
    writer: ReportWriter,
}

impl Reporter {
    /// `None` for a follower with no name.
    pub fn of(repo: &Repo, directory: &str) -> Option<Self> {
        let name = repo.settings.name.clone().filter(|_| repo.settings.has_checkpoints())?;
        Some(Self { repo: repo.clone(), name, directory: directory.into(), writer: ReportWriter::default() })
    }

    fn report(&self) -> FollowerReport {
        let readings = self.repo.transfer.vitals.readings();
        FollowerReport {
            name: self.name.clone(),
            directory: self.directory.clone(),
            tag: self.repo.settings.tag.clone(),
            tag_move: readings.tag_move.clone(),
            installed: readings.installed.clone(),
            loaded: readings.loaded.clone(),
            is_loading: readings.is_loading,
            alarm: readings.any_alarm().map(|alarm| shortened(&alarm, ALARM_BYTES).into()),
            ..FollowerReport::default()
        }
    }

    pub async fn keep_reporting(&mut self) -> Infallible {
        let (mut written, mut refusals) = (None::<(FollowerReport, Instant)>, Backoff::up_to(HEARTBEAT * 10));
        let mut warning = None;
        loop {
            sleep(BETWEEN_LOOKS).await;
            let report = self.report();
            if written.as_ref().is_some_and(|(last, at)| *last == report && at.elapsed() < HEARTBEAT) {
                continue;
            }
            let outcome = self.write(&report, written.is_none()).await;
            let fault = match &outcome {
                Ok(false) => None,
                Ok(true) => Some(format!(
                    "another follower also reports as {:?}; give each a --name of its own",
                    self.name
                )),
                // The polls meet the same, and say so.
                Err(error) if error.kind == Kind::Unreachable => None,
                Err(error) => Some(format!(
                    "following without reports, so `status` will not show this follower: {}. To fix: let it write and delete keys under {}",
                    error.message(),
                    self.repo.url().place(".ckpt-sync/followers/")
                )),
            };
            if let Some(fault) = fault.filter(|fault| warning.as_ref() != Some(fault)) {
                tracing::warn!("{}", warning.insert(fault));
            }
            match outcome {
                Ok(_) => written = Some((report, Instant::now())),
                Err(error) if error.kind == Kind::Unreachable => sleep(self.repo.settings.poll).await,
                Err(_) => sleep(refusals.fail()).await,
            }
        }
    }

    async fn write(&mut self, report: &FollowerReport, is_first: bool) -> Result<bool> {
        let is_name_shared = self.writer.write(&self.repo, report).await?;
        if is_first && let Err(error) = fleet::delete_forgotten(&self.repo).await {
            tracing::info!("leaving the reports of followers that are gone: {}", error.message());
        }
        Ok(is_name_shared)
    }

    pub async fn leave(mut self) {
        let report = FollowerReport { has_left: true, ..self.report() };
        drop(timeout(LEAVING_PATIENCE, self.writer.write(&self.repo, &report)).await);
    }
}
