//! What all the nodes of a job have in common. One is the leader: it holds the lease and calls each checkpoint. The
//! others hold no lease and answer it.

use std::time::Duration;

use crate::config::{Place, Settings};
use crate::disk::ledger::Membership;
use crate::error::{Error, Kind};
use crate::model::head::Head;
use crate::model::team::Team;

/// S3 serves 5,500 reads a second under one prefix. All the nodes together ask for head 1,000 times at most.
const POLL_PER_NODE: Duration = Duration::from_millis(1);

pub fn poll_period(settings: &Settings) -> Duration {
    settings.poll.max(POLL_PER_NODE * settings.place.map_or(1, |place| place.nodes))
}

/// The job in head, if the directory is part of its present generation.
pub fn team_of<'a>(head: &'a Head, membership: &Membership) -> Option<&'a Team> {
    head.live_team().filter(|team| team.generation == membership.generation)
}

/// The node that leads, or is to begin the next generation: the last leader, unless the job has changed its size.
pub fn leader_of(head: Option<&Head>, place: Place) -> u32 {
    let team = head.and_then(|head| head.team.as_ref());
    team.filter(|team| team.nodes == place.nodes && team.leader < place.nodes).map_or(0, |team| team.leader)
}

pub fn held_back(waits_for: impl std::fmt::Display) -> Error {
    Error::new(Kind::TimedOut, format!("the trainer cannot start: still waiting for {waits_for}"))
        .remedy("unless a long restore is under way, start every node with the same --nodes, --savers and --attempt; one that has exited for good must be started again too")
}

pub fn superseded(why: impl std::fmt::Display) -> Error {
    Error::new(Kind::Superseded, format!("{why}, so this trainer's saves can no longer be committed")).remedy(
        "restart every node's trainer and publisher, in a new pod or with a new --attempt; under `-- CMD` or `exec` that happens by itself",
    )
}
