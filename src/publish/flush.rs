//! Requests to a running publisher. A flush is answered only from a scan that began after it was
//! made, and only once all that the scan found is in the bucket.

use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use tokio::sync::{mpsc, oneshot};
use tokio::time::{Instant, sleep};
use tokio_util::sync::CancellationToken;

use super::detect::{Detector, Sighting};
use crate::config::Settings;
use crate::disk::state_dir::StateDir;
use crate::error::{Error, Kind, Result};
use crate::model::commit::Commit;
use crate::model::digest::Digest;
use crate::model::time;
use crate::side::{self, Ticket};
use crate::transfer::OnOutage;

/// How long an incomplete checkpoint may stand still, beyond `settle`, before a flush gives up on it.
const STILL_PATIENCE: Duration = Duration::from_secs(2);
/// How long a flush waits for one that keeps changing.
const BUSY_PATIENCE: Duration = Duration::from_secs(60);
/// How many further saves a last flush waits for: the one under way, and one that the trainer makes as it stops. A
/// trainer that runs on would always have another.
const LAST_SAVES: u64 = 2;
/// How long a last flush is left to the publisher, before we ask whether it needs the store at all.
const ANSWER_PATIENCE: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, Default)]
pub struct Flush {
    /// Puts `.finished` up afterwards, if nothing is left incomplete.
    pub finish: bool,
    /// Puts it up after the last complete checkpoint, whatever is left.
    pub finish_anyway: bool,
    /// Nothing else will upload what this leaves, so it has no limit of its own.
    pub is_last: bool,
    pub on_outage: OnOutage,
    /// The trainer is known to be gone.
    pub has_exited: bool,
}

impl Flush {
    /// Whether it goes on waiting after this failure. Someone may yet mend what a store refuses, such as expired keys.
    pub(super) fn outlasts(&self, failure: &Error) -> bool {
        match failure.kind {
            Kind::Unreachable | Kind::Conflict => self.on_outage == OnOutage::Wait,
            Kind::Refused => self.is_last,
            _ => false,
        }
    }

    pub(super) fn cut_short() -> Error {
        Error::new(Kind::Changed, "the publisher stopped before the flush was done").remedy("see its log")
    }
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Flushed {
    pub newest: Option<Commit>,
    pub finished: bool,
    /// Why something in the directory is not in the bucket.
    pub unfinished: Option<String>,
    /// Why what is in the bucket is not what its readers will get.
    pub warning: Option<String>,
    /// Why each side file that did not go up did not.
    #[serde(default)]
    pub left_out: Vec<String>,
}

impl Flushed {
    pub fn complete(self) -> Result<Self> {
        self.warning.iter().for_each(|warning| tracing::warn!("{warning}"));
        match &self.unfinished {
            Some(why) => Err(Error::new(Kind::TimedOut, format!("not everything is in the bucket: {why}"))),
            None => Ok(self),
        }
    }
}

pub(super) struct Waiter {
    pub flush: Flush,
    pub ticket: u64,
    pub reply: oneshot::Sender<Result<Flushed>>,
    pub asked: Instant,
    /// Its round of side files, once its checkpoint has been dealt with.
    pub side: Option<Ticket>,
    /// The incomplete checkpoint that it waits for, and since when that has stood still.
    still: Option<(Option<Digest>, Instant)>,
    /// Head's count of commits once all that its own scan found had been dealt with.
    sequence: Option<u64>,
}

impl Waiter {
    /// Whether to wait for a checkpoint that has become complete since this sighting. `sequence` is head's.
    pub fn awaits_next(&mut self, sighting: &Sighting, sequence: u64) -> bool {
        let commits = self.commits_seen(sequence);
        if self.flush.is_last { commits < LAST_SAVES } else { sighting.unfinished.is_some() && commits == 0 }
    }

    fn commits_seen(&mut self, sequence: u64) -> u64 {
        sequence.saturating_sub(*self.sequence.get_or_insert(sequence))
    }

    /// How much longer the incomplete checkpoint in this sighting is worth waiting for.
    pub fn patience(&mut self, sighting: &Sighting, settle: Duration, sequence: u64) -> Duration {
        let has_had_its_saves = self.commits_seen(sequence) >= LAST_SAVES;
        if sighting.unfinished.is_none()
            || sighting.failure.is_some()
            || sighting.is_between_saves
            || self.flush.is_last && (has_had_its_saves || self.flush.has_exited && !sighting.is_settling)
        {
            return Duration::ZERO;
        }
        let since = self
            .still
            .filter(|(before, _)| *before == sighting.activity)
            .map_or_else(Instant::now, |(_, since)| since);
        self.still = Some((sighting.activity, since));
        let left = (settle + STILL_PATIENCE).saturating_sub(since.elapsed());
        match (self.flush.is_last, sighting.is_settling) {
            (true, true) => left,
            // Nobody tells a plain sidecar that its trainer is gone. Half a save that stands still is the only sign.
            (true, false) => (settle * 2).saturating_sub(since.elapsed()),
            (false, _) => left.min((settle + BUSY_PATIENCE).saturating_sub(self.asked.elapsed())),
        }
    }
}

#[derive(Clone)]
pub struct Handle {
    pub(super) waiters: mpsc::UnboundedSender<Waiter>,
    pub(super) detector: Detector,
    pub(super) state: Arc<StateDir>,
    pub(super) settings: Arc<Settings>,
    pub(super) hurry: CancellationToken,
    /// Another node's trainer has restarted, so ours must.
    pub outlived: CancellationToken,
}

impl Handle {
    pub async fn flush(&self, flush: Flush) -> Result<Flushed> {
        if !flush.is_last || flush.finish {
            self.detector.insist();
        }
        if flush.is_last {
            self.detector.note_trainer(false);
        }
        let _finisher = flush.finish.then(|| self.detector.finish());
        let (reply, answer) = oneshot::channel();
        let waiter = Waiter {
            flush,
            ticket: 0,
            reply,
            asked: Instant::now(),
            side: None,
            still: None,
            sequence: None,
        };
        self.waiters.send(waiter).map_err(|_| Flush::cut_short())?;
        tokio::select! {
            biased;
            answer = answer => answer.map_err(|_| Flush::cut_short())?,
            flushed = self.nothing_to_send(flush), if flush.is_last && !flush.finish && !flush.finish_anyway => Ok(flushed),
        }
    }

    /// Resolves if a new scan shows nothing that the bucket lacks. The publisher may be stuck on the store meanwhile.
    async fn nothing_to_send(&self, flush: Flush) -> Flushed {
        sleep(ANSWER_PATIENCE).await;
        let ticket = self.detector.look_again();
        loop {
            sleep(ANSWER_PATIENCE / 10).await;
            if let Some((sighting, flushed)) = self.detector.unchanged_since_concluded(ticket)
                && (sighting.unfinished.is_none() || flush.has_exited && !sighting.is_settling)
                && !side::has_unsent(&self.detector.offer().lock(), &self.state, &self.settings)
            {
                return Flushed { unfinished: sighting.unfinished.clone(), ..flushed };
            }
        }
    }

    /// Resolves once a checkpoint that was saved after that time is complete, and safe from the trainer's exit.
    pub async fn await_save(&self, asked_ns: i64) {
        self.detector.await_save(time::to_steady(asked_ns)).await;
    }

    /// For a trainer under `exec`, whose exit we will hear of.
    pub fn note_trainer(&self, runs: bool) {
        self.detector.note_trainer(runs);
    }

    /// Time is short: from now on a newer checkpoint ends the upload of an older one that is not nearly done.
    pub fn hurry(&self) {
        self.hurry.cancel();
        self.detector.stop_keeping_bases();
    }

    /// While the trainer has been or may be killed, files at rest may be half a save.
    pub fn distrust_quiet(&self, distrusts: bool) {
        self.detector.distrust_quiet(distrusts);
    }
}
