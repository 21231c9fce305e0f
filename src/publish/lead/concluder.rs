//! What comes after a scan's checkpoints, in this order: the side files, the markers, and the answers to flushes. So
//! neither `.finished` nor a flush is ever ahead of the bucket.

use tokio::time::Instant;

use super::flushes::{LeaderFlush, LeaderProgress};
use super::markers::{Markers, MarkersWanted};
use super::problems::Problems;
use super::queue::Queue;
use super::save::Saver;
use super::succession::Succession;
use crate::error::{Error, Result};
use crate::model::account::{Cause, NotSafe};
use crate::publish::find::scans::Concluded;
use crate::publish::flush::{FlushRequest, Flushed};
use crate::side::{Rounds, Ticket};

pub struct Concluder {
    pub side: Rounds,
    markers: Markers,
    pub flushes: Vec<LeaderFlush>,
    /// Whether the flush after our trainer's exit has come.
    pub has_last_flush: bool,
}

impl Concluder {
    pub fn new(side: Rounds) -> Self {
        Self { side, markers: Markers::default(), flushes: Vec::new(), has_last_flush: false }
    }

    pub fn is_flushing(&self) -> bool {
        !self.flushes.is_empty()
    }

    /// `ticket` is that of the first scan after it.
    pub fn accept(&mut self, request: FlushRequest, ticket: u64) {
        self.has_last_flush |= request.flush.is_after_exit();
        self.flushes.push(LeaderFlush::new(request, ticket));
    }

    /// Gives the error to the flushes that do not wait it out.
    pub fn fail(&mut self, error: &Error) {
        for waiting in self.flushes.extract_if(.., |waiting| !waiting.request.flush.outlasts(error)) {
            waiting.request.answer(Err(error.clone()));
        }
    }

    pub fn take_requests(&mut self) -> Vec<FlushRequest> {
        // The flush after the trainer's exit is now the next role's to answer.
        self.has_last_flush &= self.flushes.is_empty();
        self.flushes.drain(..).map(|waiting| waiting.request).collect()
    }

    /// The first round of side files that a flush or a marker waits for.
    pub fn awaited_round(&self) -> Option<Ticket> {
        let rounds = self.flushes.iter().filter_map(|waiting| waiting.round).chain(self.markers.rounds());
        rounds.filter(|ticket| self.side.outcome(*ticket).is_none()).min()
    }

    /// Answers the flushes that have waited `node_timeout` for a node that has been missing since then.
    pub fn turn_away(&mut self, Saver { setup, peers, prefix, .. }: &Saver, why: &NotSafe, since: Instant) {
        let (view, limit) = (prefix.writer.view(), setup.settings().node_patience());
        // After a crash, a wait would only put off the restart.
        let may_yet_save = setup.settings().node_timeout.is_none()
            && !setup.has_crashed()
            && peers.hears_missing_nodes(limit);
        let is_over = |LeaderFlush { request, .. }: &mut LeaderFlush| {
            request.asked.max(since).elapsed() >= limit && !(request.flush.is_last() && may_yet_save)
        };
        for waiting in self.flushes.extract_if(.., is_over) {
            waiting.request.answer(Ok(Flushed {
                not_safe: [why.clone()].into_iter().collect(),
                ..Flushed::as_of(&view.head)
            }));
        }
    }

    /// Runs once a scan's checkpoints are all in the bucket. It sends the side files, raises the markers, and then
    /// answers the flushes.
    pub async fn conclude(
        &mut self,
        Saver { setup, scans, prefix, peers, .. }: &mut Saver,
        queue: &Queue,
        problems: &Problems,
        succession: &Succession,
    ) -> Result<()> {
        let (scan, view, is_uploading) = (queue.done.clone(), prefix.writer.view(), queue.pending.is_some());
        let finishing =
            self.flushes.iter().map(|waiting| &waiting.request).find(|request| request.flush.finish);
        let may_come = |request: &FlushRequest| {
            scan.moments.has_shards && request.asked.elapsed() < setup.settings().node_patience()
        };
        let shards = finishing.and_then(|request| peers.unsent_shards(may_come(request)));
        let awaits_shards = shards.as_ref().is_some_and(|shards| shards.cause == Cause::Uploading);
        let doubt = peers.doubt().filter(|_| scans.is_finishing()).or(shards);
        let has_shortfall = problems.shortfall().next().is_some() || doubt.is_some();
        let has_unfinished = has_shortfall || !scan.unfinished.is_empty();
        let (sequence, settle) = (view.head.sequence, setup.settings().settle);
        let now = LeaderProgress {
            scan: &scan,
            sequence,
            is_uploading,
            has_next: is_uploading || scans.has_pinned(),
            settle,
        };
        let side_files = |waiting: &mut LeaderFlush| {
            let request = &waiting.request;
            let awaits_exits = request.flush.is_last()
                && peers.may_have_more()
                && !setup.has_crashed()
                && request.asked.elapsed() < setup.settings().node_patience();
            let is_held = awaits_exits
                || awaits_shards
                || succession.holds_back(peers, &view.head, request, has_unfinished);
            waiting.side_files(&now, &self.side).filter(|_| !is_held)
        };
        let mut answers: Vec<_> = self.flushes.iter_mut().map(side_files).collect();
        let not_safe =
            problems.account(&scan, &view, scans.missed(self.side.left_out()).into_iter().chain(doubt));
        let may_finish = not_safe.is_empty();
        if answers.iter().any(Option::is_some) && !is_uploading {
            prefix.record(&not_safe).await?;
        }
        let mut done = self.flushes.iter().zip(&answers).filter(|(_, answer)| matches!(answer, Some(Ok(_))));
        let wanted = MarkersWanted {
            ready: scan.ready,
            finished: scan.finished.filter(|marker| {
                Some(*marker) != setup.state.ledger().finished && !is_uploading && may_finish
            }),
            is_told_to_finish: done.any(|(waiting, _)| {
                waiting.request.flush.finish && may_finish || waiting.request.flush.finish_anyway
            }),
        };
        let owes_marker = self.markers.raise(prefix, &self.side, wanted).await?;
        if owes_marker && self.side.failure().is_none() {
            answers.fill(None);
        }
        let view = prefix.writer.view();
        let warning = setup.repo.integrations.failure().map(|error| error.to_string());
        let flushed = Flushed { not_safe, warning, ..Flushed::as_of(&view.head) };
        if !is_uploading {
            // With a concluded scan, a last flush that has nothing to send is answered outside this loop. That must
            // not happen while the lead may yet move.
            let may_wait = !succession.is_settled(peers, &view.head) && !self.flushes.is_empty();
            let is_all_in = !owes_marker && !has_shortfall && !may_wait && !peers.may_have_more();
            scans.note_concluded(is_all_in.then(|| Concluded {
                scan: scan.clone(),
                fingerprint: queue.saved,
                flushed: flushed.clone(),
            }));
        }
        for (waiting, answer) in std::mem::take(&mut self.flushes).into_iter().zip(answers) {
            match (answer, scan.failure.as_ref().or(problems.refusal.as_ref())) {
                (None, _) => self.flushes.push(waiting),
                (Some(_), Some(error)) => waiting.request.answer(Err(error.clone())),
                (Some(left_out), None) => {
                    let left_out = left_out.map(|items| items.into_iter().map(|item| item.why).collect());
                    waiting.request.answer(left_out.map(|left_out| Flushed { left_out, ..flushed.clone() }))
                }
            }
        }
        Ok(())
    }
}
