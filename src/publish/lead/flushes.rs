//! A flush at the leader. It is answered only from a scan that began after it was made, and only once all that the scan
//! found is in the bucket, side files included.

use std::time::Duration;

use tokio::time::Instant;

use crate::error::Result;
use crate::model::account::NotSafe;
use crate::model::digest::Digest;
use crate::publish::find::scans::Scan;
use crate::publish::flush::FlushRequest;
use crate::side::{Rounds, Ticket};

/// How long an incomplete checkpoint may stand still, beyond `settle`, before a flush gives up on it.
const STILL_PATIENCE: Duration = Duration::from_secs(2);

/// How long a flush waits for one that keeps changing.
const BUSY_PATIENCE: Duration = Duration::from_secs(60);

/// How many further saves a last flush waits for: the one under way, and one that the trainer makes as it stops. A
/// trainer that runs on would always have another.
const LAST_SAVES: u64 = 2;

pub struct LeaderFlush {
    pub request: FlushRequest,
    /// The ticket of the first scan that began after the flush was asked for.
    ticket: u64,
    /// Its round of side files, once its checkpoint has been dealt with.
    pub round: Option<Ticket>,
    /// The incomplete checkpoint that it waits for, and since when that has stood still.
    still: Option<(Option<Digest>, Instant)>,
    /// Head's count of commits once all that its own scan found had been dealt with.
    sequence: Option<u64>,
}

/// How far the leader has come.
pub struct LeaderProgress<'a> {
    /// The latest scan whose current checkpoint has been dealt with.
    pub scan: &'a Scan,
    /// Head's count of commits.
    pub sequence: u64,
    pub is_uploading: bool,
    /// A later checkpoint is pinned, whether or not its upload has begun.
    pub has_next: bool,
    pub settle: Duration,
}

impl LeaderFlush {
    pub fn new(request: FlushRequest, ticket: u64) -> Self {
        Self { request, ticket, round: None, still: None, sequence: None }
    }

    /// Whether our trainer had ended well before this scan began.
    pub fn finishes_with(&self, scan: &Scan) -> bool {
        self.request.flush.is_after_exit() && self.request.flush.finish && scan.ticket >= self.ticket
    }

    /// How its side files fared, once its checkpoint and they have been dealt with.
    pub fn side_files(&mut self, now: &LeaderProgress, side: &Rounds) -> Option<Result<Vec<NotSafe>>> {
        let flush = self.request.flush;
        if now.scan.ticket < self.ticket {
            return None;
        }
        let commits = now.sequence.saturating_sub(*self.sequence.get_or_insert(now.sequence));
        let awaits_next = if flush.is_last() {
            commits < LAST_SAVES
        } else {
            !now.scan.unfinished.is_empty() && commits == 0
        };
        if now.has_next && awaits_next {
            // The side files that are written with that checkpoint need a later round.
            self.round = None;
            return None;
        }
        let is_due = !(flush.may_finish() && now.is_uploading)
            && (self.round.is_some() || self.patience(now, commits).is_zero());
        let round = is_due.then(|| *self.round.get_or_insert_with(|| side.ask()))?;
        side.final_outcome(round, flush.on_outage)
    }

    /// How much longer the incomplete checkpoint in the scan is worth waiting for.
    fn patience(&mut self, &LeaderProgress { scan, settle, .. }: &LeaderProgress, commits: u64) -> Duration {
        let flush = self.request.flush;
        if scan.unfinished.is_empty()
            || scan.failure.is_some()
            || scan.is_between_saves
            || flush.is_last() && commits >= LAST_SAVES
            || flush.is_after_exit() && !scan.is_settling
        {
            return Duration::ZERO;
        }
        self.still.take_if(|(before, _)| *before != scan.activity);
        let (_, since) = *self.still.get_or_insert((scan.activity, Instant::now()));
        let left = (settle + STILL_PATIENCE).saturating_sub(since.elapsed());
        match (flush.is_last(), scan.is_settling) {
            (true, true) => left,
            // Nobody tells a plain sidecar that its trainer is gone. Half a save that stands still is the only sign.
            (true, false) => (settle * 2).saturating_sub(since.elapsed()),
            (false, _) => left.min((settle + BUSY_PATIENCE).saturating_sub(self.request.asked.elapsed())),
        }
    }
}
