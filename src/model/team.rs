//! What the leader of a multi-node job tells the others, in head. A generation begins at a barrier where
//! every node has restored the same commit, and no share outlives its generation.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::commit::Commit;
use super::document::Link;
use super::id::CommitId;
use super::series_id::LEARNED;

/// Keeps head small however the missing ranks are scattered.
const MOST_RANGES: usize = 32;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Team {
    pub generation: String,
    pub nodes: u32,
    /// The nodes below this rank have a share in each checkpoint.
    pub savers: u32,
    /// The node that holds the lease: node 0 at first, and then the one on which the trainer writes its marker.
    #[serde(default)]
    pub leader: u32,
    /// The launcher's id, which a node must have to join.
    pub attempt: Option<String>,
    /// Head's count when it began. A rollback or a reset ends it.
    pub rewinds: u64,
    /// What every node restores.
    pub restore: Option<Commit>,
    /// With nothing to restore, the checkpoint of `init_from` that every node starts from.
    pub seed: Option<String>,
    /// Whether every node has passed the barrier.
    pub is_running: bool,
    pub call: Option<Call>,
    /// The name of the last checkpoint that was called in vain, and why. It may outlast the call of a later one.
    pub refused: Option<(String, String)>,
    /// The leader's trainer has exited, and no call will follow.
    pub has_ended: bool,
    /// The ranks that the barrier or the call waits for.
    pub missing: Ranks,
}

impl Team {
    /// What the last leader said of its own calls and its own trainer no longer holds.
    pub fn hand_to(&mut self, leader: u32) {
        (self.leader, self.call, self.refused, self.has_ended) = (leader, None, None, false);
    }

    /// All nodes but the leader.
    pub fn peers(&self) -> impl Iterator<Item = u32> + '_ {
        (0..self.nodes.min(super::limits::NODES)).filter(|rank| *rank != self.leader)
    }

    /// Whether this generation has made a commit.
    pub fn has_committed(&self, newest: Option<&Commit>) -> bool {
        // Other files beside it give a commit a new id, and no new place in the sequence.
        newest.map(|newest| newest.sequence) != self.restore.as_ref().map(|restored| restored.sequence)
    }

    /// Whether it has committed a known trainer's later step than it restored. Only a leader that has the marker does.
    pub fn has_committed_a_step(&self, newest: Option<&Commit>) -> bool {
        newest.filter(|newest| newest.layout != LEARNED).and_then(|newest| newest.step)
            > self.restore.as_ref().and_then(|restored| restored.step)
    }

    /// Whether the node has a share in each checkpoint. A leader beyond `savers` has one in place of node 0.
    pub fn saves(&self, rank: u32) -> bool {
        rank == self.leader || rank < self.savers && (rank > 0 || self.leader < self.savers)
    }
}

/// The checkpoint that is to be committed next.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Call {
    /// The id that the commit will have.
    pub id: CommitId,
    pub name: String,
    pub step: Option<u64>,
    pub layout: String,
    /// The names of what the leader has saved in step with it.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub parts: Vec<String>,
    /// It is of another series than the leading one, so a node may have no part in it, as with an export.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_beside: bool,
    /// The user has flushed the leader's directory, or the trainer has written `.finished` there.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_vouched: bool,
    /// The leader's trainer has written a marker or a pointer in this generation, so no higher rank need ask to lead.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub has_marker: bool,
    /// This checkpoint has been committed before, so only a share that has been written since counts.
    pub is_resave: bool,
    /// It is in an unconfirmed commit, and the call asks for what the same save has gained since.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_review: bool,
    /// Set once all the shares are known to make a whole. Nothing is uploaded before.
    pub order: Option<Link>,
}

/// Sorted ranges, each with both its ends. Past `MOST_RANGES` the last one also covers ranks that are not meant.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Ranks(Vec<(u32, u32)>);

impl Ranks {
    pub fn of(ascending: impl IntoIterator<Item = u32>) -> Self {
        let mut ranges: Vec<(u32, u32)> = Vec::new();
        for rank in ascending {
            let is_full = ranges.len() == MOST_RANGES;
            match ranges.last_mut() {
                Some((_, last)) if is_full || last.saturating_add(1) == rank => *last = rank,
                _ => ranges.push((rank, rank)),
            }
        }
        Self(ranges)
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn contains(&self, rank: u32) -> bool {
        self.0.iter().any(|(first, last)| (*first..=*last).contains(&rank))
    }

    /// The ranks below `nodes`. The bound keeps a damaged head from giving an endless list.
    pub fn below(&self, nodes: u32) -> impl Iterator<Item = u32> + '_ {
        (0..nodes.min(super::limits::NODES)).filter(|rank| self.contains(*rank))
    }
}

impl fmt::Display for Ranks {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let is_one = matches!(self.0[..], [(first, last)] if first == last);
        let range = |(first, last): &(u32, u32)| {
            if first == last { first.to_string() } else { format!("{first}-{last}") }
        };
        let ranges: Vec<_> = self.0.iter().map(range).collect();
        write!(f, "{} {}", if is_one { "node" } else { "nodes" }, ranges.join(", "))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ranks_are_said_in_ranges_and_none_is_lost_to_the_bound() {
        assert_eq!(Ranks::of([3]).to_string(), "node 3");
        assert_eq!(Ranks::of([1, 2, 3, 7]).to_string(), "nodes 1-3, 7");
        let scattered = Ranks::of((0..1000).step_by(2));
        assert!(
            scattered.0.len() == MOST_RANGES && (0..1000).step_by(2).all(|rank| scattered.contains(rank))
        );
    }
}
