//! One node's way through the barrier. It passes only that of a generation whose commit it has restored, and asks for a
//! new one if the others are already past theirs. Every file that it then holds is noted as older than the generation.

use tokio::time::{Instant, sleep};

use super::assess;
use super::plan::{self, HeadFacts, LocalFacts, StartPlan};
use super::restore::{self, Sources};
use crate::config::Place;
use crate::disk::ledger::Membership;
use crate::error::{Error, Kind, Result, Tolerate};
use crate::layout::{LocalTree, Tree};
use crate::model::head::Head;
use crate::model::node::NodeKind;
use crate::model::share::Message;
use crate::model::team::Team;
use crate::publish::alarm::Alarm;
use crate::publish::job;
use crate::publish::leader_link::LeaderLink;
use crate::publish::setup::Setup;
use crate::repo::View;

pub fn is_own(membership: &Membership, setup: &Setup, place: Place) -> bool {
    (membership.rank, membership.savers, &membership.attempt)
        == (place.rank, place.savers, &setup.settings().attempt)
}

/// The directory's part in this generation, if it has restored and no trainer has started since.
pub fn waiting_in(team: &Team, setup: &Setup, place: Place) -> Option<Membership> {
    let is_waiting = |known: &Membership| {
        known.generation == team.generation && !known.has_passed_barrier && is_own(known, setup, place)
    };
    setup.state.ledger().membership.clone().filter(is_waiting)
}

/// `None` if this node is to be the leader.
pub async fn as_member(setup: &Setup, place: Place, link: &mut LeaderLink) -> Result<Option<Membership>> {
    let (mut logged, mut damage) = (String::new(), None);
    let (started, mut alarm) = (Instant::now(), Alarm::default());
    loop {
        match link.look().await {
            Err(error) if setup.settings().create_bucket && error.kind != Kind::Unreachable => {
                setup.repo.create_bucket().await?;
                link.look().await?;
            }
            looked => looked?,
        }
        let leader = job::leader_of(link.head(), place);
        if leader == place.rank {
            return Ok(None);
        }
        // The leader needs no such wait: the lease holds a second one back.
        if !setup.has_rank.is_cancelled() {
            setup.has_rank.cancelled().await;
            continue;
        }
        let waits_for = match link.head().and_then(Head::live_team).cloned() {
            None => format!("node {leader} to start"),
            Some(team) if let Some(difference) = difference(&team, setup, place) => {
                format!("node {leader} to start anew: it had {difference}")
            }
            Some(team) => {
                let (message, waits_for) = match waiting_in(&team, setup, place) {
                    Some(waiting) if team.is_running => return pass_barrier(setup, waiting).await.map(Some),
                    Some(_) => (Message::Restored, "the other nodes to restore".into()),
                    None if team.is_running => (Message::Restarts, "the other nodes to start anew".into()),
                    None if let Some((_, fault)) =
                        damage.clone().filter(|(of, _)| *of == team.generation) =>
                    {
                        (Message::FoundDamage(fault), format!("node {leader} to choose another commit"))
                    }
                    None => {
                        let view = setup.repo.view().await?.unwrap_or_default();
                        damage = match Box::pin(restore(setup, place, &team, &view)).await {
                            Err(error) if error.kind == Kind::Damaged => {
                                error.log();
                                Some((team.generation, error.message().to_owned()))
                            }
                            restored => restored.map(|_| None)?,
                        };
                        continue;
                    }
                };
                let repeats = message != Message::Restored;
                link.say(&team.generation, message, repeats).await.tolerate(Kind::Unreachable)?;
                waits_for
            }
        };
        let is_late = started.elapsed() >= setup.settings().alarm_after;
        let note =
            |cause: Option<&str>| setup.repo.transfer.vitals.readings().alarm = cause.map(String::from);
        alarm.set(is_late.then(|| job::held_back(&waits_for)), note);
        if logged != waits_for {
            tracing::info!("waiting for {waits_for}");
            logged = waits_for;
        }
        sleep(job::poll_period(setup.settings())).await;
    }
}

/// Fails as `Damaged` if the job's commit is.
pub async fn restore(setup: &Setup, place: Place, team: &Team, view: &View) -> Result<Membership> {
    if team.seed.is_some() && setup.settings().init_from.is_none() {
        return Err(Error::new(
            Kind::Usage,
            format!("node {} starts from --init-from, which this node lacks", team.leader),
        )
        .remedy("give every node the same settings"));
    }
    let found = assess::look_at_rest(setup, &view.head).await?;
    let staged = match &team.restore {
        Some(commit) => Some(restore::stage(setup, &view.head, commit).await?),
        None => None,
    };
    let sources = Sources { staged, seed: team.seed.as_deref() };
    let resume_from = restore::directory(setup, view, &found, false, &plan_for(team, setup), sources).await?;
    let tree = LocalTree::scan(&setup.state).await?;
    let files = tree.nodes().iter().filter(|node| node.kind != NodeKind::Directory);
    let membership = Membership {
        generation: team.generation.clone(),
        rank: place.rank,
        savers: place.savers,
        leader: team.leader,
        attempt: team.attempt.clone(),
        found: files.map(|node| (node.path.clone(), node.stamp)).collect(),
        resume_from,
        has_passed_barrier: false,
        has_run_trainer: false,
        delivered: None,
    };
    setup
        .state
        .record(|ledger| (ledger.membership, ledger.rewinds) = (Some(membership.clone()), team.rewinds))
        .await?;
    Ok(membership)
}

pub fn plan_for(team: &Team, setup: &Setup) -> StartPlan {
    let (has_newest, has_seed) = (team.restore.is_some(), team.seed.is_some());
    let head = HeadFacts { has_newest, has_seed, is_at_barrier: true, ..HeadFacts::default() };
    plan::plan_start(&LocalFacts::default(), &head, setup.start)
}

pub async fn pass_barrier(setup: &Setup, waiting: Membership) -> Result<Membership> {
    let membership = Membership { has_passed_barrier: true, ..waiting };
    let recorded = setup.state.record(|ledger| {
        ledger.membership = Some(membership.clone());
        setup.note_ready(ledger);
    });
    recorded.await.map(|()| membership)
}

fn difference(team: &Team, setup: &Setup, place: Place) -> Option<String> {
    match () {
        () if team.nodes != place.nodes => Some(format!("--nodes {}", team.nodes)),
        () if team.savers != place.savers => Some(format!("--savers {}", team.savers)),
        () if team.attempt == setup.repo.settings.attempt => None,
        () => Some(team.attempt.as_ref().map_or("no --attempt".into(), |id| format!("--attempt {id:?}"))),
    }
}
