//! What follows once all of a sighting is in the bucket: its side files, then the markers that it calls for,
//! then the answers to flushes. Nothing here waits; what is not done yet is looked at again.

use tokio::time::Instant;

use super::Publisher;
use super::cycle::Cycle;
use super::detect::Concluded;
use super::flush::{Flushed, Waiter};
use crate::error::{Kind, Result};
use crate::model::node::Stamp;
use crate::side::{MARKER_PATIENCE, Ticket};
use crate::transfer::OnOutage;

/// The rounds of side files that markers are waiting for.
#[derive(Default)]
pub struct Pending {
    ready: Option<(Ticket, Instant)>,
    finished: Option<(Ticket, Stamp)>,
}

impl Publisher {
    pub(super) async fn conclude(&mut self, cycle: &mut Cycle) -> Result<()> {
        let settled = cycle.settled.clone();
        if settled.ticket < cycle.floor {
            return Ok(());
        }
        let damage = cycle.damage.as_ref().or(cycle.refusal.as_ref()).map(ToString::to_string);
        let trouble = cycle.unvouched.clone().or(damage);
        let unfinished = settled.unfinished.clone().or(trouble.clone());
        let mut answers: Vec<_> =
            (0..cycle.waiters.len()).map(|index| self.side_files_for(cycle, index)).collect();
        let view = self.writer.view();
        let may_finish = unfinished.is_none() && view.halt().is_none();
        let is_told = cycle.waiters.iter().zip(&answers).any(|(Waiter { flush, .. }, answer)| {
            matches!(answer, Some(Ok(_))) && (flush.finish && may_finish || flush.finish_anyway)
        });
        let written = settled.finished.filter(|marker| Some(*marker) != self.state.ledger().finished);
        let written = written.filter(|_| cycle.pending.is_none() && may_finish && !view.head.finished);
        let raises_finished =
            !view.head.finished && is_told || written.is_some_and(|stamp| self.is_all_up(cycle, stamp));
        let raises_ready = settled.ready
            && view.head.newest.is_some()
            && !view.head.ready
            && (raises_finished || self.may_raise_ready(cycle));
        if raises_ready || raises_finished {
            self.is_in_doubt = true;
            self.writer.mark(raises_ready.then_some(true), raises_finished.then_some(true)).await?;
            (self.is_in_doubt, cycle.markers.ready) = (false, None);
            if raises_finished {
                tracing::info!("the run has finished");
            }
        }
        let view = self.writer.view();
        let owes_marker = settled.ready && view.head.newest.is_some() && !view.head.ready
            || written.is_some() && !view.head.finished;
        if owes_marker && self.side.failure().is_none() {
            answers.fill(None);
        }
        let flushed = |left_out| Flushed {
            newest: view.head.newest.clone(),
            finished: view.head.finished,
            unfinished: unfinished.clone(),
            warning: view.halt().or(self
                .writer
                .fenced
                .repo
                .integrations
                .failure()
                .map(|error| error.to_string())),
            left_out,
        };
        if cycle.pending.is_none() {
            let is_all_in = !owes_marker && trouble.is_none();
            self.detector.note_concluded(is_all_in.then(|| Concluded {
                sighting: settled.clone(),
                fingerprint: cycle.saved,
                flushed: flushed(Vec::new()),
            }));
        }
        for (waiter, answer) in std::mem::take(&mut cycle.waiters).into_iter().zip(answers) {
            let Some(left_out) = answer else {
                cycle.waiters.push_back(waiter);
                continue;
            };
            let flushed = left_out.map(flushed);
            drop(waiter.reply.send(settled.failure.clone().or(cycle.refusal.clone()).map_or(flushed, Err)));
        }
        Ok(())
    }

    /// Answers those that have waited `node_timeout` for a node that has been missing since then.
    pub(super) fn turn_away_flushes(&self, cycle: &mut Cycle, why: &str, since: Instant) {
        let (view, settings) = (self.writer.view(), &self.writer.fenced.repo.settings);
        let limit = settings.node_patience();
        // After a crash here the other trainers only hang, and a wait would put off the restart.
        let may_yet_save = settings.node_timeout.is_none()
            && !self.detector.offer().lock().distrusts_quiet
            && self.lead.as_ref().is_some_and(|lead| lead.hears_missing_nodes(limit));
        for waiter in std::mem::take(&mut cycle.waiters) {
            if waiter.asked.max(since).elapsed() < limit || waiter.flush.is_last && may_yet_save {
                cycle.waiters.push_back(waiter);
                continue;
            }
            let (newest, finished, unfinished) =
                (view.head.newest.clone(), view.head.finished, Some(why.into()));
            drop(waiter.reply.send(Ok(Flushed {
                newest,
                finished,
                unfinished,
                warning: None,
                left_out: Vec::new(),
            })));
        }
    }

    /// How the waiter's side files fared, once its checkpoint and they have been dealt with.
    fn side_files_for(&self, cycle: &mut Cycle, index: usize) -> Option<Result<Vec<String>>> {
        let (waiter, settled) = (&mut cycle.waiters[index], &cycle.settled);
        if settled.ticket < waiter.ticket {
            return None;
        }
        let sequence = self.writer.view().head.sequence;
        if (cycle.pending.is_some() || self.detector.has_pinned()) && waiter.awaits_next(settled, sequence) {
            // The side files that are written with that checkpoint need a later round.
            waiter.side = None;
            return None;
        }
        let is_due = (!(waiter.flush.finish || waiter.flush.finish_anyway) || cycle.pending.is_none())
            && (waiter.side.is_some()
                || waiter.patience(settled, self.writer.fenced.repo.settings.settle, sequence).is_zero());
        let ticket = is_due.then(|| *waiter.side.get_or_insert_with(|| self.side.ask()))?;
        let waits = waiter.flush.on_outage == OnOutage::Wait;
        self.side
            .outcome(ticket)
            .filter(|outcome| !outcome.as_ref().is_err_and(|error| error.kind == Kind::Unreachable && waits))
    }

    fn is_all_up(&self, cycle: &mut Cycle, marker: Stamp) -> bool {
        let asked = cycle.markers.finished.filter(|(_, stamp)| *stamp == marker);
        let (ticket, _) = *cycle.markers.finished.insert(asked.unwrap_or_else(|| (self.side.ask(), marker)));
        self.side.outcome(ticket).is_some_and(|outcome| outcome.is_ok())
    }

    fn may_raise_ready(&self, cycle: &mut Cycle) -> bool {
        let (ticket, since) = *cycle.markers.ready.get_or_insert_with(|| (self.side.ask(), Instant::now()));
        self.side.outcome(ticket).is_some() || since.elapsed() >= MARKER_PATIENCE
    }

    /// The earliest round of side files that something waits for and that has not ended.
    pub(super) fn awaited_round(&self, cycle: &Cycle) -> Option<Ticket> {
        let Pending { ready, finished } = &cycle.markers;
        let tickets = cycle.waiters.iter().filter_map(|waiter| waiter.side);
        let tickets =
            tickets.chain(ready.map(|(ticket, _)| ticket)).chain(finished.map(|(ticket, _)| ticket));
        tickets.filter(|ticket| self.side.outcome(*ticket).is_none()).min()
    }
}
