//! One version of a file that the trainer writes over, as a look has found it.

use super::likeness::LONGEST_PAUSE;
use crate::model::node::{Node, Stamp};

pub const PAUSE_NS: i64 = LONGEST_PAUSE.as_nanos() as i64;
/// Processes that save side by side end within a few seconds of each other.
pub const LEAST_LAP_NS: i64 = 2_000_000_000;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Wholeness {
    /// It is open for writing, or cut off.
    UnderWay,
    Closed,
    /// Its own structure shows that it is whole.
    Checked,
}

/// A version of a file that has not been noted yet.
pub struct FileWrite<'a> {
    pub node: &'a Node,
    pub is_weights: bool,
    /// The step of the numbered save that it is in.
    pub step: Option<u64>,
    pub wholeness: Wholeness,
    /// It was made while we watched.
    pub is_watched: bool,
    /// An earlier version of it has been committed.
    pub was_committed: bool,
    /// When that one was written, unless the user may have put this one in its place.
    pub committed_ns: Option<i64>,
    pub told: ToldWrites,
}

/// What the kernel tells of the writes to one file.
#[derive(Default)]
pub struct ToldWrites {
    pub is_open: bool,
    /// How far the order of writes had got when the file was looked at.
    pub place: u64,
    /// The places of those that have ended since the version that was noted last, unless some may be forgotten.
    pub ended: Option<Vec<u64>>,
}

#[derive(Clone)]
pub struct Written {
    pub stamp: Stamp,
    pub at_ns: i64,
    pub step: Option<u64>,
    pub wholeness: Wholeness,
    pub is_watched: bool,
    /// When the version before it was written.
    pub before_ns: Option<i64>,
    pub is_new: bool,
    /// It may be of a later save than the weights before it.
    pub may_be_ahead: bool,
    /// How far the order of writes had got when it was noted.
    pub place: u64,
}

impl Written {
    pub fn of(node: &Node, wholeness: Wholeness) -> Self {
        let (stamp, at_ns) = (node.stamp, node.written_ns);
        Self {
            stamp,
            at_ns,
            step: None,
            wholeness,
            is_watched: false,
            before_ns: None,
            is_new: false,
            may_be_ahead: false,
            place: 0,
        }
    }
}

pub fn is_far_nearer(near_ns: i64, far_ns: i64) -> bool {
    near_ns < far_ns / 4
}
