//! A job of several nodes. Node 0 is an ordinary publisher that holds the lease and calls each checkpoint; the
//! others hold no lease and answer it. A share holds only files that were written after its generation's barrier.

mod barrier;
mod join;
mod lead;
mod member;
mod merge;
mod resume;
mod round;
mod share;
mod vigil;
mod waiting;

use std::time::Duration;

use super::{Mode, Setup};
use crate::config::{Place, Settings};
use crate::disk::ledger::Seat;
use crate::error::{Error, Kind};
use crate::model::head::Head;
use crate::model::team::Team;
pub(super) use barrier::{await_end_of, open};
pub(super) use lead::{Lead, Muster};
pub use member::{Member, MemberHandle};
pub(super) use merge::carry_over;
pub(super) use resume::leave_team;

/// S3 serves 5,500 reads a second under one prefix. All the nodes together ask for head 1,000 times at most.
const POLL_PER_NODE: Duration = Duration::from_millis(1);
/// Two reports in a row may be lost before node 0 gives up on an upload.
const BEATS_PER_TTL: u32 = 3;

fn poll_period(settings: &Settings, place: Place) -> Duration {
    settings.poll.max(POLL_PER_NODE * place.nodes)
}

/// The seat that a sidecar goes back to, since its trainer may be running.
fn kept_seat(setup: &Setup, place: Place) -> Option<Seat> {
    let ledger = setup.state.ledger();
    let restarts_alone = setup.mode == Mode::Sidecar && ledger.boot.as_ref() == Some(&setup.boot);
    ledger.seat.clone().filter(|seat| restarts_alone && seat.is_taken && is_own(seat, setup, place))
}

fn is_own(seat: &Seat, setup: &Setup, place: Place) -> bool {
    (seat.rank, seat.savers, &seat.attempt) == (place.rank, place.savers, &setup.repo.settings.attempt)
}

fn team_of<'a>(head: &'a Head, seat: &Seat) -> Option<&'a Team> {
    head.live_team().filter(|team| team.generation == seat.generation)
}

fn held_back(waits_for: impl std::fmt::Display) -> Error {
    Error::new(Kind::TimedOut, format!("the trainer cannot start: still waiting for {waits_for}"))
        .remedy("unless a long restore is under way, start every node with the same --nodes, --savers and --attempt; one that has exited for good must be started again too")
}

fn outlived(why: impl std::fmt::Display) -> Error {
    Error::new(Kind::Outlived, format!("{why}, so this trainer's saves can no longer be committed")).remedy(
        "restart every node's trainer and publisher, in a new pod or with a new --attempt; under `-- CMD` or `exec` that happens by itself",
    )
}
