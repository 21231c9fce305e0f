//! What a start comes to.

use std::collections::BTreeSet;
use std::path::PathBuf;

use crate::config::Place;
use crate::disk::ledger::Membership;
use crate::model::team::Team;
use crate::publish::leader_link::LeaderLink;
use crate::repo::Writer;

pub struct Started {
    pub duty: Duty,
    pub resume_from: Option<PathBuf>,
}

/// The part that this publisher is to play.
pub enum Duty {
    /// It has the lease.
    Lead(Box<LeaderStart>),
    Answer(Box<MemberStart>),
    SideFilesOnly,
}

pub struct LeaderStart {
    /// The names of the checkpoints that the directory has held so far.
    pub inherited: BTreeSet<String>,
    /// `None` for a single node.
    pub team: Option<Team>,
}

pub struct MemberStart {
    pub place: Place,
    pub membership: Membership,
    pub link: LeaderLink,
}

/// Holds the lease from the moment that it is taken, through every try at a start.
pub type LeaseSlot = tokio::sync::Mutex<Option<Writer>>;
