//! Moves the lead to the node on which the trainer writes its marker, since a launcher may put the trainer's rank 0
//! anywhere. That node also has the run's logs, exports and `.finished`. Where several nodes write markers, the lowest
//! rank leads. The lead moves by one write to head, and stays there for later generations.

use tokio::time::Instant;

use super::peers::Peers;
use crate::model::head::Head;
use crate::model::share::Message;
use crate::publish::find::scans::Scan;
use crate::publish::flush::FlushRequest;

pub struct Succession {
    /// Our own trainer has written a marker in this generation.
    has_marker: bool,
    /// Head's count of commits when we began to lead.
    first_sequence: u64,
    /// Since when another node has been asking to lead.
    asked: Option<Instant>,
}

impl Succession {
    pub fn new(head: &Head) -> Self {
        Self { has_marker: false, first_sequence: head.sequence, asked: None }
    }

    /// The node to hand the lead to. Our own marker has `settle` to appear after that of a higher rank.
    pub fn successor(&mut self, peers: &Peers, scan: &Scan) -> Option<u32> {
        self.has_marker |= scan.has_own_marker;
        let mut asking = peers.saying(|message| *message == Message::HasMarker);
        let first = asking.next().filter(|rank| *rank < peers.rank || !self.has_marker);
        self.asked = first.map(|_| self.asked.unwrap_or_else(Instant::now));
        let is_overdue = self.asked.is_some_and(|since| since.elapsed() >= peers.setup.settings().settle);
        first.filter(|rank| *rank < peers.rank || is_overdue && scan.ticket > 0)
    }

    /// Whether we know that the lead is ours to keep.
    pub fn is_settled(&self, peers: &Peers, head: &Head) -> bool {
        peers.all.is_empty()
            || self.asked.is_none() && (self.has_marker || head.sequence != self.first_sequence)
    }

    /// Whether a flush waits, since another node may yet show that it has the marker that is lacking here.
    pub fn holds_back(&self, peers: &Peers, head: &Head, request: &FlushRequest, has_unsent: bool) -> bool {
        let (settings, trainer) = (peers.setup.settings(), peers.setup.trainer.state());
        // After a crash here the other trainers only hang, and a long wait would put off the restart.
        let patience = if trainer.may_be_killed() {
            settings.settle + peers.pause() * 4
        } else {
            settings.node_patience()
        };
        let has_ended = |message: &Message| {
            matches!(message, Message::EndedWithoutMarker | Message::Restarts | Message::Left { .. })
        };
        let may_be_elsewhere = !self.is_settled(peers, head)
            && peers.saying(has_ended).count() < peers.all.len()
            && (has_unsent
                || request.flush.is_after_exit() && (request.flush.finish || !settings.has_shares()));
        self.asked.is_some() || may_be_elsewhere && request.asked.elapsed() < patience
    }
}
