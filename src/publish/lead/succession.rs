//! Moves the lead to the node on which the trainer's rank 0 runs, since a launcher may put that anywhere. That node has
//! the run's logs, exports and `.finished`, and shows itself by writing a marker or a pointer. Where several nodes write one, the
//! lowest rank leads. If a run ends well with no marker at all, the lead goes to a node that has new weights, unless we
//! have some. The lead moves by one write to head, and stays there for later generations.

use std::time::Duration;

use tokio::time::Instant;

use super::flushes::LeaderFlush;
use super::peers::Peers;
use crate::model::head::Head;
use crate::model::share::Message;
use crate::publish::find::scans::Scan;
use crate::publish::flush::FlushRequest;

#[derive(Default)]
pub struct Succession {
    /// Since when another node has been asking to lead.
    asked: Option<Instant>,
    /// The node that takes over. The choice never changes, since a write that names it may land even if it seemed to
    /// fail.
    successor: Option<u32>,
    /// When we first had a checkpoint to commit with no marker.
    first_unmarked: Option<Instant>,
}

impl Succession {
    /// The node that is to lead, which may be ours. Our own marker has `settle` to appear after that of a higher rank.
    /// `is_last_scan` says that our trainer had ended well before the scan.
    pub fn leader(&mut self, peers: &Peers, head: &Head, scan: &Scan, is_last_scan: bool) -> u32 {
        let mut asking = peers.saying(|message| *message == Message::HasMarker);
        let first = asking.next().filter(|rank| *rank < peers.rank || !peers.has_marker);
        self.asked = first.map(|_| self.asked.unwrap_or_else(Instant::now));
        let is_overdue = self.asked.is_some_and(|since| since.elapsed() >= peers.setup.settings().settle);
        let by_marker = first.filter(|rank| *rank < peers.rank || is_overdue && scan.ticket > 0);
        let has_nothing = is_last_scan
            && !peers.has_marker
            && !scan.has_own_weights
            && head.team.as_ref().is_some_and(|team| !team.has_committed(head.newest.as_ref()));
        let by_weights = peers
            .saying(|message| *message == Message::EndedWithoutMarker { has_weights: true })
            .next()
            .filter(|_| has_nothing && first.is_none());
        self.successor = self.successor.or(by_marker).or(by_weights);
        self.successor.unwrap_or(peers.rank)
    }

    /// Whether we know that the lead is ours to keep.
    pub fn is_settled(&self, peers: &Peers, head: &Head) -> bool {
        head.team.as_ref().filter(|_| !peers.all.is_empty()).is_none_or(|team| {
            self.asked.is_none() && (peers.has_marker || team.has_committed_a_step(head.newest.as_ref()))
        })
    }

    /// The nodes whose trainers may yet write the marker that is lacking here.
    pub fn candidates(&self, peers: &Peers, head: &Head) -> Vec<u32> {
        let has_ended = |message: &Message| {
            matches!(
                message,
                Message::EndedWithoutMarker { .. }
                    | Message::Exited { .. }
                    | Message::Restarts
                    | Message::Left { .. }
                    | Message::HasMore { has_exited: true }
            )
        };
        let may_write = |rank: &u32| !peers.reports.message(*rank).is_some_and(has_ended);
        let is_open = !self.is_settled(peers, head);
        peers.all.iter().copied().filter(|rank| is_open && may_write(rank)).collect()
    }

    /// Whether a flush waits for one of the candidates. A last flush does so for as long as one of their trainers runs.
    pub fn holds_back(&self, peers: &Peers, head: &Head, request: &FlushRequest, has_unsent: bool) -> bool {
        let (settings, candidates) = (peers.setup.settings(), self.candidates(peers, head));
        let is_heard = |rank: &u32| peers.reports.silence(*rank) < settings.node_patience();
        // After a crash, a long wait would only put off the restart.
        let is_worth_waiting = if peers.setup.has_crashed() {
            request.asked.elapsed() < time_to_hear(peers)
        } else {
            request.asked.elapsed() < settings.node_patience()
                || request.flush.is_last()
                    && settings.node_timeout.is_none()
                    && candidates.iter().any(is_heard)
        };
        let needs_them = has_unsent || request.flush.is_after_exit() && request.flush.finish;
        self.asked.is_some() || !candidates.is_empty() && needs_them && is_worth_waiting
    }

    /// Whether a checkpoint with no marker waits. As the first of a run, it may be only this node's part of a save whose
    /// marker another node has. A stop leaves no time to find out.
    pub fn doubts(&mut self, peers: &Peers, head: &Head, flushes: &[LeaderFlush]) -> bool {
        if head.newest.is_some()
            || peers.setup.hurry.is_cancelled()
            || self.candidates(peers, head).is_empty()
        {
            return false;
        }
        let is_held = |LeaderFlush { request, .. }: &LeaderFlush| {
            request.flush.is_after_exit() && self.holds_back(peers, head, request, false)
        };
        flushes.iter().any(is_held)
            || self.asked.is_some()
            || self.first_unmarked.get_or_insert_with(Instant::now).elapsed() < time_to_hear(peers)
    }
}

/// How long it takes another node to see a marker, and us to read its report.
fn time_to_hear(peers: &Peers) -> Duration {
    peers.setup.settings().scan + peers.pause() * 4
}
