//! How others ask a running publisher for something. It stays good when the publisher changes its role.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::{mpsc, oneshot};
use tokio::time::{Instant, sleep};
use tokio_util::sync::CancellationToken;

use super::find::scans::Scans;
use super::flush::{Flush, FlushRequest, Flushed};
use super::setup::Setup;
use crate::error::{Error, Kind, Result};
use crate::model::time;
use crate::side::{self, DirectoryWatch};

/// How long a last flush is left to the publisher, before we ask whether it needs the store at all.
const ANSWER_PATIENCE: Duration = Duration::from_secs(1);

#[derive(Clone)]
pub struct Handle {
    pub(super) setup: Setup,
    pub(super) scans: Arc<Scans>,
    pub(super) requests: mpsc::UnboundedSender<FlushRequest>,
}

impl Handle {
    pub async fn flush(&self, flush: Flush) -> Result<Flushed> {
        if !flush.is_last() || flush.finish {
            self.scans.insist();
        }
        let _heeded = self.scans.heed(flush);
        let stopped = || {
            Error::new(Kind::Changed, "the publisher stopped before the flush was done").remedy("see its log")
        };
        let (reply, answer) = oneshot::channel();
        self.requests.send(FlushRequest { flush, asked: Instant::now(), reply }).map_err(|_| stopped())?;
        tokio::select! {
            biased;
            answer = answer => answer.map_err(|_| stopped())?,
            flushed = self.nothing_to_send(flush), if flush.is_last() && !flush.may_finish() => flushed,
        }
    }

    /// Resolves if a new scan shows nothing that the bucket lacks. The publisher may be stuck on the store meanwhile.
    async fn nothing_to_send(&self, flush: Flush) -> Result<Flushed> {
        sleep(ANSWER_PATIENCE).await;
        let ticket = self.scans.look_again();
        loop {
            sleep(ANSWER_PATIENCE / 10).await;
            if let Some((scan, flushed)) = self.scans.unchanged_since_concluded(ticket)
                && (scan.unfinished.is_empty() || flush.is_after_exit() && !scan.is_settling)
                && !side::has_unsent(
                    DirectoryWatch::side_files(&*self.scans),
                    &self.setup.state,
                    &self.setup.repo.settings,
                )
                .await?
            {
                return Ok(flushed);
            }
        }
    }

    /// Resolves once a save after that time is complete, and safe from the trainer's exit. With side files alone there
    /// is no save to see, so it never does.
    pub async fn await_save(&self, asked_ns: i64) {
        let asked_ns = time::to_steady(asked_ns);
        self.setup.trainer.note_save_asked(asked_ns);
        self.scans.await_save(asked_ns).await;
    }

    /// It is cancelled once the other nodes of the job start anew.
    pub fn superseded(&self) -> CancellationToken {
        self.setup.superseded.clone()
    }
}
