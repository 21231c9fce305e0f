//! Another node's start. It passes the barrier only of a generation whose commit it has restored, and asks
//! for a new one if the others are already past theirs.

use tokio::time::{Instant, sleep};

use super::vigil::Vigil;
use super::{held_back, is_own, kept_seat, poll_period, resume};
use crate::config::Place;
use crate::disk::ledger::Seat;
use crate::error::{Kind, Result, Tolerate};
use crate::model::head::Head;
use crate::model::share::Message;
use crate::model::team::Team;
use crate::publish::Setup;
use crate::publish::alarm::Alarm;

pub async fn join(setup: &Setup, place: Place, vigil: &mut Vigil) -> Result<Seat> {
    if let Some(seat) = kept_seat(setup, place) {
        return Ok(seat);
    }
    let (mut logged, mut damage) = (String::new(), None);
    let (started, mut alarm) = (Instant::now(), Alarm::default());
    loop {
        match vigil.look().await {
            // Node 0 is about to create it.
            Err(error) if setup.repo.settings.create_bucket && error.kind != Kind::Unreachable => {
                setup.repo.create_bucket().await?;
                vigil.look().await?;
            }
            looked => looked?,
        }
        let waits_for: String = match vigil.head().and_then(Head::live_team).cloned() {
            None => "node 0 to start".into(),
            Some(team) if let Some(difference) = difference(&team, setup, place) => {
                format!("node 0 to start anew: it had {difference}")
            }
            Some(team) => {
                let is_waiting = |seat: &Seat| {
                    seat.generation == team.generation && !seat.is_taken && is_own(seat, setup, place)
                };
                let (word, waits_for) = match setup.state.ledger().seat.clone().filter(is_waiting) {
                    Some(seat) if team.is_running => return resume::take(setup, seat).await,
                    Some(_) => (Message::Restored, "the other nodes to restore"),
                    None if team.is_running => (Message::Restarts, "the other nodes to start anew"),
                    None if let Some((_, fault)) =
                        damage.clone().filter(|(of, _)| *of == team.generation) =>
                    {
                        (Message::FoundDamage(fault), "node 0 to choose another commit")
                    }
                    None => {
                        damage = restore(setup, place, &team).await?.map(|fault| (team.generation, fault));
                        continue;
                    }
                };
                let repeats = word != Message::Restored;
                vigil.say(&team.generation, word, repeats).await.tolerate(Kind::Unreachable)?;
                waits_for.into()
            }
        };
        let is_late = started.elapsed() >= setup.repo.settings.alarm_after;
        let note =
            |cause: Option<&str>| setup.repo.transfer.vitals.readings().alarm = cause.map(String::from);
        alarm.set(is_late.then(|| held_back(&waits_for)), note);
        if logged != waits_for {
            tracing::info!("waiting for {waits_for}");
            logged = waits_for;
        }
        sleep(poll_period(&setup.repo.settings, place)).await;
    }
}

/// Returns the fault of a commit that is damaged.
async fn restore(setup: &Setup, place: Place, team: &Team) -> Result<Option<String>> {
    let view = setup.repo.view().await?.unwrap_or_default();
    match Box::pin(resume::restore(setup, place, team, &view)).await {
        Err(error) if error.kind == Kind::Damaged => {
            error.log();
            Ok(Some(error.message().into()))
        }
        restored => restored.map(|_| None),
    }
}

fn difference(team: &Team, setup: &Setup, place: Place) -> Option<String> {
    match () {
        () if team.nodes != place.nodes => Some(format!("--nodes {}", team.nodes)),
        () if team.savers != place.savers => Some(format!("--savers {}", team.savers)),
        () if team.attempt == setup.repo.settings.attempt => None,
        () => Some(team.attempt.as_ref().map_or("no --attempt".into(), |id| format!("--attempt {id:?}"))),
    }
}
