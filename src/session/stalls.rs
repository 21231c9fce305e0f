//! Raises the alarm for a store that leaves a request waiting. The sync itself can do so only once the request
//! has failed, which takes minutes.

use std::convert::Infallible;
use std::time::Duration;

use tokio::time::sleep;

use crate::config::Direction;
use crate::error::{Error, Kind};
use crate::model::time::spoken;
use crate::publish::Alarm;
use crate::repo::Repo;

const BETWEEN_LOOKS: Duration = Duration::from_millis(500);
/// A healthy store may take this long on a busy machine, however soon the user wants to hear of a torn save.
const LEAST_STALL: Duration = Duration::from_secs(2);

pub async fn watch(repo: &Repo, direction: Direction) -> Infallible {
    let (transfer, limit) = (&repo.transfer, repo.settings.alarm_after.max(LEAST_STALL));
    let quiet = || match direction {
        Direction::Publish => Alarm::default(),
        Direction::Follow => Alarm::saying("the directory is not being updated"),
    };
    let stalled = Error::new(
        Kind::Unreachable,
        format!("a request to {} has made no progress for {}", repo.url(), spoken(limit)),
    )
    .remedy("check the network and the store; we keep trying");
    let mut alarm = quiet();
    loop {
        sleep(BETWEEN_LOOKS).await;
        let cause = (transfer.longest_stall() >= limit).then(|| stalled.clone());
        let mut readings = transfer.vitals.readings();
        if readings.alarm.is_some() {
            // The sync has raised its own alarm, and will say when that is over.
            (alarm, readings.stall) = (quiet(), None);
        } else {
            alarm.set(cause, |cause| readings.stall = cause.map(String::from));
        }
    }
}
