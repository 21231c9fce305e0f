//! The publisher's loop. In order of urgency: recover, the newest checkpoint, earlier ones, markers,
//! answers to flushes, and housekeeping.

use std::collections::VecDeque;
use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use tokio::time::{Instant, sleep};

use super::Publisher;
use super::alarm::Alarm;
use super::backlog::Backlog;
use super::chores::CHECK_EVERY;
use super::conclude::Pending;
use super::detect::Sighting;
use super::flush::Waiter;
use super::pin::{Hold, Pinned};
use super::save::Outcome;
use crate::error::{Error, Kind, Result, log_error};
use crate::layout::Checkpoint;
use crate::model::digest::Digest;
use crate::repo::CommitKind;
use crate::retry::Backoff;

/// How often the alarm is looked at while nothing happens.
const IDLE_PAUSE: Duration = Duration::from_secs(1);

pub(super) struct Cycle {
    pub sighting: Arc<Sighting>,
    pub pending: Option<Arc<Pinned>>,
    /// The latest sighting of which the current checkpoint has been dealt with.
    pub settled: Arc<Sighting>,
    /// A sighting before this ticket showed a checkpoint that was then lost to a rewrite.
    pub floor: u64,
    pub waiters: VecDeque<Waiter>,
    backlog: Backlog,
    pub unvouched: Option<String>,
    pub incomplete_since: Option<Instant>,
    pub lost_races: u32,
    pub failure: Option<Error>,
    pub damage: Option<Error>,
    backoff: Backoff,
    pub chores: Backoff,
    /// When the prefix was last checked, and how long until the next time.
    pub checked: (Instant, Duration),
    /// Whether an earlier checkpoint goes before the next new one, so that a flush is not starved.
    owes_backlog: bool,
    /// Whether the last step left a call to the other nodes open.
    awaits_nodes: bool,
    alarm: Alarm,
    /// Why the current checkpoint may not be committed.
    pub refusal: Option<Error>,
    pub markers: Pending,
    /// The fingerprint of the last checkpoint that was committed, or found to be.
    pub saved: Option<Digest>,
}

impl Cycle {
    fn succeed(&mut self) {
        self.failure = None;
        self.backoff.succeed();
    }
}

impl Publisher {
    /// Ends only when the lease is lost.
    pub async fn serve(&mut self) -> Result<Infallible> {
        let (lease, deltas, detector) =
            (self.writer.fenced.lease.clone(), self.deltas.clone(), self.detector.clone());
        let deltas = async {
            match deltas {
                Some(deltas) => deltas.serve(&detector).await,
                None => std::future::pending().await,
            }
        };
        tokio::select! {
            biased;
            error = lease.lost() => Err(error),
            never = deltas => Ok(never),
            outcome = self.cycle() => outcome,
        }
    }

    async fn cycle(&mut self) -> Result<Infallible> {
        // A deposed holder's requests land soon after it wakes, so the first checks come early.
        let first_check = if self.writer.fenced.lease.was_contested {
            self.writer.fenced.repo.settings.lease_ttl.min(CHECK_EVERY)
        } else {
            CHECK_EVERY
        };
        let mut cycle = Cycle {
            sighting: Arc::default(),
            pending: None,
            settled: Arc::default(),
            floor: 1,
            waiters: VecDeque::new(),
            backlog: Backlog::new(std::mem::take(&mut self.inherited)),
            unvouched: None,
            incomplete_since: None,
            lost_races: 0,
            failure: None,
            damage: None,
            backoff: Backoff::default(),
            chores: Backoff::up_to(CHECK_EVERY),
            checked: (Instant::now(), first_check),
            owes_backlog: false,
            awaits_nodes: false,
            alarm: Alarm::default(),
            refusal: None,
            markers: Pending::default(),
            saved: None,
        };
        loop {
            self.gather(&mut cycle);
            let pause = match self.step(&mut cycle).await {
                Ok(pause) => pause,
                Err(error) if error.kind == Kind::LeaseHeld => return Err(error),
                Err(error) => self.note_failure(&mut cycle, error),
            };
            let cause = self.alarm_cause(&mut cycle);
            cycle.alarm.set(cause, |cause| self.writer.fenced.lease.note_alarm(cause));
            if cycle.pending.is_none() && cycle.lost_races == 0 && !self.detector.has_pinned() {
                self.writer.fenced.repo.transfer.vitals.readings().waiting_since = None;
            }
            if !pause.is_zero() {
                let round = self.awaited_round(&cycle);
                tokio::select! {
                    biased;
                    Some(waiter) = self.waiters.recv() => self.enlist(&mut cycle, waiter),
                    () = self.detector.changed(), if cycle.failure.is_none() => {}
                    () = self.side.answered(round.unwrap_or_default()), if round.is_some() && cycle.failure.is_none() => {}
                    () = sleep(pause) => {}
                }
            }
        }
    }

    fn enlist(&mut self, cycle: &mut Cycle, mut waiter: Waiter) {
        self.lead.iter_mut().for_each(|lead| lead.has_exited |= waiter.flush.has_exited);
        waiter.ticket = self.detector.rescan();
        cycle.waiters.push_back(waiter);
    }

    fn gather(&mut self, cycle: &mut Cycle) {
        while let Ok(waiter) = self.waiters.try_recv() {
            self.enlist(cycle, waiter);
        }
        cycle.waiters.retain(|waiter| !waiter.reply.is_closed());
        let is_called =
            |pinned: &&Arc<Pinned>| self.lead.as_ref().is_some_and(|lead| lead.is_calling(pinned));
        let called = cycle.pending.as_ref().filter(is_called).map(|called| &called.checkpoint.name);
        let taken = self.detector.take(|next| called.is_some_and(|called| *called != next.checkpoint.name));
        let (sighting, pinned) = taken.unwrap_or_else(|| (cycle.sighting.clone(), None));
        if let Some(pinned) = pinned {
            let is_passed_over =
                cycle.pending.as_ref().is_some_and(|old| old.fingerprint != pinned.fingerprint);
            self.writer.fenced.repo.transfer.vitals.skipped.add(is_passed_over.into());
            cycle.pending = Some(pinned);
        }
        cycle.sighting = sighting;
        if self.writer.fenced.repo.transfer.meter.take_failed() {
            cycle.checked.1 =
                cycle.checked.1.min(cycle.checked.0.elapsed() + self.writer.fenced.repo.settings.lease_ttl);
        }
    }

    /// Does the one most urgent thing, and returns how long there is nothing to do.
    async fn step(&mut self, cycle: &mut Cycle) -> Result<Duration> {
        if let Some(lead) = &mut self.lead {
            lead.tend(&self.writer, std::mem::take(&mut cycle.awaits_nodes), cycle.waiters.is_empty())
                .await?;
            if lead.knock().is_some() {
                self.outlived.cancel();
            }
        }
        if self.is_in_doubt || cycle.checked.0.elapsed() >= cycle.checked.1 {
            return self.check(cycle).await.map(|()| Duration::ZERO);
        }
        if cycle.pending.is_none() && self.copy_last_delta().await? {
            return Ok(Duration::ZERO);
        }
        if cycle.pending.is_none() {
            cycle.settled = cycle.sighting.clone();
        }
        if let Some(checkpoint) = self.lead.as_ref().and_then(|lead| lead.runners_up.last().cloned()) {
            return self.save_earlier(cycle, checkpoint, CommitKind::Newest).await;
        }
        let backlog = cycle.backlog.next(&self.writer, &cycle.settled.earlier);
        if backlog.is_none() {
            self.conclude(cycle).await?;
        }
        let is_best =
            backlog.as_ref().is_some_and(|earlier| self.writer.view().head.best() == Some(&earlier.name));
        let takes_backlog =
            cycle.pending.is_none() || (cycle.owes_backlog || is_best) && !self.hurry.is_cancelled();
        if let Some(checkpoint) = backlog.filter(|_| takes_backlog) {
            return self.save_earlier(cycle, checkpoint, CommitKind::Backlog).await;
        }
        let chores_in = self.do_chores(cycle).await?;
        let Some(pinned) = cycle.pending.clone() else {
            cycle.succeed();
            return Ok(if cycle.waiters.is_empty() { IDLE_PAUSE } else { IDLE_PAUSE / 10 }.min(chores_in));
        };
        // A flush offers that one again, and finding it unchanged takes no `.lock`.
        let is_news = cycle.saved != Some(pinned.fingerprint);
        if is_news && !self.writer.plain_keys.lock.gap_owed().is_zero() && !self.hurry.is_cancelled() {
            return Ok(self.writer.plain_keys.lock.gap_owed());
        }
        let saved = self.save_current(&pinned, !cycle.waiters.is_empty()).await;
        if let (Some(lead), Ok(outcome)) = (&mut self.lead, &saved) {
            lead.note_outcome(&pinned.checkpoint, outcome, &cycle.sighting.earlier, &self.writer.view().head);
        }
        match saved {
            Ok(Outcome::Overtaken) => return Ok(Duration::ZERO),
            Ok(Outcome::Awaiting { why, since }) => {
                let why = format!("{:?} is incomplete: {why}", pinned.checkpoint.name);
                self.turn_away_flushes(cycle, &why, since);
                cycle.unvouched = Some(why);
                return Ok(self.await_nodes(cycle));
            }
            Ok(Outcome::Unvouched(why)) => {
                cycle.unvouched = Some(format!("{:?} is incomplete: {why}", pinned.checkpoint.name))
            }
            Ok(Outcome::Refused(error)) => cycle.refusal = Some(error),
            Ok(Outcome::Done) => {
                cycle.succeed();
                cycle.refusal = None;
                // Workers that the first checkpoint wakes may need what the trainer wrote before it.
                if cycle.saved.replace(pinned.fingerprint).is_none() {
                    self.side.nudge();
                }
                cycle.backlog.note_saved(&pinned.checkpoint.name);
                (cycle.unvouched, cycle.lost_races, cycle.incomplete_since) = (None, 0, None);
                cycle.damage = cycle.damage.take().filter(|_| self.newest_is_suspect());
            }
            Err(error) if error.kind == Kind::Changed => {
                tracing::info!("discarding the upload of {:?}: {error}", pinned.checkpoint.name);
                (cycle.pending, cycle.lost_races) = (None, cycle.lost_races + 1);
                self.writer.fenced.repo.transfer.vitals.skipped.add(1);
                self.detector.start_spooling();
                cycle.floor = self.detector.rescan();
                return Ok(Duration::ZERO);
            }
            Err(error) => return Err(error),
        }
        (cycle.pending, cycle.settled, cycle.owes_backlog) =
            (None, cycle.sighting.clone(), !cycle.waiters.is_empty());
        Ok(Duration::ZERO)
    }

    /// Returns the pause until the next look at their answers.
    fn await_nodes(&self, cycle: &mut Cycle) -> Duration {
        cycle.succeed();
        cycle.awaits_nodes = true;
        self.lead
            .as_ref()
            .filter(|_| !self.is_in_doubt)
            .map_or(Duration::ZERO, |lead| lead.pause(&self.writer))
    }

    fn newest_is_suspect(&self) -> bool {
        self.writer
            .view()
            .head
            .newest
            .as_ref()
            .is_some_and(|newest| self.writer.inventory.is_suspect(&newest.id))
    }

    async fn save_earlier(
        &mut self,
        cycle: &mut Cycle,
        checkpoint: Checkpoint,
        role: CommitKind,
    ) -> Result<Duration> {
        let (name, was_owed) = (checkpoint.name.clone(), std::mem::take(&mut cycle.owes_backlog));
        let saved = match Pinned::hold(&self.state, checkpoint).await {
            Ok(Hold::Pinned(pinned)) => self.save(&Arc::new(pinned), role, false, None).await,
            Ok(Hold::Busy(why)) => Ok(Outcome::Unvouched(why)),
            Err(error) if error.kind == Kind::Changed => Err(error),
            Err(error) => Ok(Outcome::Unvouched(error.to_string())),
        };
        let tries_another = matches!(saved, Ok(Outcome::Unvouched(_))) && cycle.pending.is_none();
        match saved {
            Ok(Outcome::Overtaken) => return Ok(Duration::ZERO),
            Ok(Outcome::Awaiting { since, .. })
                if since.elapsed() < self.writer.fenced.repo.settings.node_patience() =>
            {
                cycle.owes_backlog = was_owed;
                return Ok(self.await_nodes(cycle));
            }
            Ok(Outcome::Done) => {}
            Ok(Outcome::Unvouched(why) | Outcome::Awaiting { why, .. }) => {
                tracing::warn!("leaving out the earlier checkpoint {name:?}: {why}")
            }
            Ok(Outcome::Refused(error)) => {
                log_error!(error.kind, "leaving out the earlier checkpoint {name:?}: {error}")
            }
            // Rotation took it, as is its right.
            Err(error) if error.kind == Kind::Changed => {}
            Err(error) => return Err(error),
        }
        if let Some(lead) = &mut self.lead {
            lead.runners_up.retain(|earlier| tries_another && earlier.name != name);
        }
        cycle.backlog.note_tried(name);
        Ok(Duration::ZERO)
    }

    /// Returns the pause before the next try.
    fn note_failure(&mut self, cycle: &mut Cycle, error: Error) -> Duration {
        if error.kind == Kind::Changed {
            return Duration::ZERO;
        }
        for waiter in std::mem::take(&mut cycle.waiters) {
            match waiter.flush.outlasts(&error) {
                true => cycle.waiters.push_back(waiter),
                false => drop(waiter.reply.send(Err(error.clone()))),
            }
        }
        cycle.failure = Some(error);
        cycle.backoff.fail()
    }
}
