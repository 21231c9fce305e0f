//! Node 0's start. It names a generation and its commit in one write to head, and lets no trainer start
//! before every node has restored that commit.

use std::time::Duration;

use futures::future::try_join;
use tokio::time::{Instant, sleep};

use super::lead::Lead;
use super::{held_back, is_own, kept_seat, outlived, poll_period, resume, team_of};
use crate::config::Place;
use crate::disk::ledger::Seat;
use crate::error::{Error, Kind, Result, Tolerate, log_error};
use crate::model::commit::Commit;
use crate::model::share::Message;
use crate::model::team::{Ranks, Team};
use crate::model::{id, time};
use crate::publish::alarm::Alarm;
use crate::publish::restore::{Restored, check_layout, no_whole_commit};
use crate::publish::surroundings::forget_last_run;
use crate::publish::{Setup, seed, vet};
use crate::repo::{Reports, Writer, rewind};

const WAITING_LINE_EVERY: Duration = Duration::from_secs(10);
const STARTED_ANEW: &str = "the job has started anew or been rolled back";

/// Resolves only for a sidecar that wants its seat back, once the seat's generation is over.
pub async fn await_end_of(setup: &Setup) -> Error {
    let Some(seat) = setup.repo.settings.place.and_then(|place| kept_seat(setup, place)) else {
        return std::future::pending().await;
    };
    loop {
        sleep(setup.repo.settings.poll).await;
        if setup.repo.head().await.is_ok_and(|now| now.is_some_and(|now| team_of(&now.head, &seat).is_none()))
        {
            return outlived(STARTED_ANEW);
        }
    }
}

/// Fails as `Outlived` where a trainer of an earlier generation may still be running.
pub async fn open(setup: &Setup, writer: &mut Writer, place: Place) -> Result<(Restored, Lead)> {
    check_layout(setup, writer)?;
    let view = writer.view();
    let is_waiting = |seat: &Seat| {
        !seat.is_taken
            && is_own(seat, setup, place)
            && team_of(&view.head, seat).is_some_and(|team| team.is_running)
    };
    let seat = match (kept_seat(setup, place), setup.state.ledger().seat.clone().filter(is_waiting)) {
        (Some(kept), _) => kept,
        (None, Some(waiting)) => resume::take(setup, waiting).await?,
        (None, None) => resume::take(setup, begin(setup, writer, place).await?).await?,
    };
    let view = writer.view();
    let team = team_of(&view.head, &seat).ok_or_else(|| outlived(STARTED_ANEW))?;
    let (_, survey) =
        vet::look(&setup.state, &setup.lens(&view, &setup.state.ledger(), time::steady_ns())).await?;
    let inherited = survey.checkpoints.into_iter().map(|checkpoint| checkpoint.name).collect();
    let restored = Restored { resume_from: seat.resume_from.clone(), inherited };
    Ok((restored, Lead::new(writer, place, team, seat).await?))
}

async fn begin(setup: &Setup, writer: &mut Writer, place: Place) -> Result<Seat> {
    resume::refuse_unknown_work(setup, &writer.view()).await?;
    writer.pruner.record_best(&mut writer.inventory).await?;
    let seat = match writer.view().head.newest {
        Some(_) => gather_at_newest_whole(setup, writer, place).await?,
        None => gather(setup, writer, place, None).await?,
    };
    let view = writer.view();
    if writer.is_new_run() {
        forget_last_run(setup, &view.head, true).await?;
    }
    writer.withdraw_deltas().await?;
    writer.claim_markers().await?;
    if writer.view().head.finished {
        writer.mark(None, Some(false)).await?;
    }
    let started = writer.fenced.update(|head, _| {
        head.restored = head.newest.as_ref().map(|newest| newest.id.clone());
        head.team.iter_mut().for_each(|team| team.is_running = true);
    });
    started.await?;
    tracing::info!("all {} nodes have restored", place.nodes);
    Ok(seat)
}

async fn gather_at_newest_whole(setup: &Setup, writer: &mut Writer, place: Place) -> Result<Seat> {
    let (view, mut damaged, mut first_fault) = (writer.view(), Vec::new(), None);
    for commit in view.resumable() {
        if !damaged.is_empty() {
            log_error!(Kind::Damaged, commit = %commit.id, "falling back to {:?}; the training since then is lost", commit.name);
            rewind::fall_back(writer, commit, &damaged).await.tolerate(Kind::Damaged)?;
        }
        if writer.view().head.is_newest(&commit.id) {
            match gather(setup, writer, place, Some(commit)).await {
                Err(error) if error.kind == Kind::Damaged => {
                    log_error!(error.kind, commit = %commit.id, "cannot restore {:?}: {error}", commit.name);
                    first_fault.get_or_insert(error);
                }
                outcome => return outcome,
            }
        }
        damaged.push(commit.id.clone());
    }
    Err(no_whole_commit(setup, &view, first_fault))
}

async fn gather(setup: &Setup, writer: &Writer, place: Place, restore: Option<&Commit>) -> Result<Seat> {
    let team = Team {
        generation: id::token(),
        nodes: place.nodes,
        savers: place.savers,
        attempt: setup.repo.settings.attempt.clone(),
        rewinds: writer.view().head.rewinds,
        restore: restore.cloned(),
        seed: if restore.is_none() { seed::choose(setup).await? } else { None },
        is_running: false,
        call: None,
        refused: None,
        has_ended: false,
        missing: Ranks::of(1..place.nodes),
    };
    writer.fenced.lease.note_missing(team.missing.clone());
    writer.fenced.update(|head, _| head.team = Some(team.clone())).await?;
    let view = writer.view();
    let own = Box::pin(resume::restore(setup, place, &team, &view));
    Ok(try_join(own, await_others(writer, place, &team)).await?.0)
}

/// It sits out an outage, since a new generation would cost every node another restore.
async fn await_others(writer: &Writer, place: Place, team: &Team) -> Result<()> {
    let (mut roll, mut logged) = (Reports::of(team), None::<Instant>);
    let (settings, started, mut alarm) = (&writer.fenced.repo.settings, Instant::now(), Alarm::default());
    loop {
        roll.refresh(&writer.fenced.repo).await.tolerate(Kind::Unreachable)?;
        for rank in 1..place.nodes {
            if let Some(Message::FoundDamage(fault)) = roll.message(rank) {
                return Err(Error::new(Kind::Damaged, format!("node {rank} reports {fault:?}")));
            }
        }
        let missing =
            Ranks::of((1..place.nodes).filter(|rank| roll.message(*rank) != Some(&Message::Restored)));
        writer.fenced.lease.note_missing(missing.clone());
        let is_late = !missing.is_empty() && started.elapsed() >= settings.alarm_after;
        alarm.set(is_late.then(|| held_back(&missing)), |cause| writer.fenced.lease.note_alarm(cause));
        if missing.is_empty() {
            return Ok(());
        }
        if logged.is_none_or(|logged| logged.elapsed() >= WAITING_LINE_EVERY) {
            tracing::info!("waiting for {missing} to start and restore");
            logged = Some(Instant::now());
        }
        sleep(poll_period(settings, place)).await;
    }
}
