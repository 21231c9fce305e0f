//! A single node's schedules, through which two operators keep moving a tag. Retention keeps little else, so most moves race
//! with the pruning of their commit, and the disasters bring the takeovers.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use tokio::task::spawn_local;
use tokio::time::sleep;
use tokio_util::task::AbortOnDropHandle;

use super::checker::{self, Verdict, ensure};
use super::link::Health;
use super::process::Process;
use super::schedule::{self, RESTART, SECOND};
use super::world::{Facts, Outcome, World, one_in, up_to};
use crate::config::Settings;
use crate::error::Kind;
use crate::model::commit::Commit;
use crate::model::fleet::{FleetMember, FollowerState};
use crate::model::head::Head;
use crate::model::id::CommitId;
use crate::model::{document, keys};
use crate::repo::tags::{NONE, TagChange};
use crate::session::{self, TagTarget};

const TAG: &str = "prod";
/// The role of the commands, and the name of the tag's follower.
const OPERATOR: &str = "tag";
const FOLLOWER: &str = "server";

const EVENTS: &[&str] = &[
    "tag moved",
    "tag moved back",
    "tag removed",
    "tag refused on its condition",
    "tag too late for its commit",
    "tagged commit stored anew",
    "delta rebuilt for a tag",
    "takeover under a tag",
    "commit kept for its tag alone",
];

#[test]
fn a_tagged_commit_is_never_lost_in_any_schedule() {
    super::run_all(run, 60, EVENTS);
}

fn run(seed: u64) -> Outcome {
    let create = |root: &_| {
        let mut world = schedule::perhaps_with_deltas(schedule::create(root, false));
        (world.settings.keep, world.settings.grace) = (Some(fastrand::usize(1..3)), Some(up_to(1500)));
        world
    };
    schedule::stage(seed, create, async |world| {
        let operators = [(); 2].map(|()| AbortOnDropHandle::new(spawn_local(operate(world.clone()))));
        let _follower = AbortOnDropHandle::new(spawn_local(keep_following(world.clone())));
        schedule::direct(world).await;
        for operator in operators.into_iter().filter(|_| world.facts.lock().violation.is_none()) {
            operator.await.unwrap();
        }
        sleep(15 * SECOND).await;
        let verdict = check_follower(world, &world.facts.lock());
        world.require(verdict);
    })
}

/// The follower dies now and then, at a request or in the middle of an install.
async fn keep_following(world: Arc<World>) {
    let (dir, tag, name) = (world.tagged_worker(), Some(TAG.to_string()), Some(FOLLOWER.to_string()));
    loop {
        let settings = Settings { tag: tag.clone(), name: name.clone(), ..world.settings.clone() };
        let follower = Process::follower_in(&world, dir.clone(), settings);
        match fastrand::u8(..3) {
            _ if world.facts.lock().is_calm => {}
            0 => follower.link.arm(fastrand::u32(1..100), Health::Dead),
            1 => drop(
                world.facts.lock().fuses.insert(dir.clone(), (fastrand::u32(1..20), follower.link.clone())),
            ),
            _ => {}
        }
        while !follower.is_over() && !world.facts.lock().is_calm {
            sleep(SECOND / 4).await;
        }
        if !follower.is_over() {
            follower.link.set(Health::Running);
            follower.link.until(|health| health == Health::Dead).await;
        }
        drop(follower);
        world.facts.lock().fuses.remove(&dir);
        sleep(RESTART).await;
    }
}

async fn operate(world: Arc<World>) {
    while !world.facts.lock().is_calm {
        let target = schedule::some_commit(&world);
        let now = version_of_tag(&world.facts.lock().memo.head);
        let expected = one_in(3).then(|| now.as_ref().map_or(NONE.into(), ToString::to_string));
        // The other operator, and retention, get their turn between the choice and the command.
        sleep(up_to(4000)).await;
        let (action, is_conditional) = (fastrand::u8(..10), expected.is_some());
        let command = Process::command(&world, OPERATOR, async move |repo| {
            let target = match (action, &target) {
                (0, _) => return TagChange::new(TAG, expected.as_deref()).remove(repo).await.map(drop),
                (1, _) => TagTarget::Previous,
                (2..=5, Some(id)) => TagTarget::Named(id),
                _ => TagTarget::Named("last"),
            };
            Box::pin(session::move_tag(repo, TAG, target, expected.as_deref())).await.map(drop)
        });
        let link = command.link.clone();
        if is_conditional {
            world.facts.lock().expected_tags.insert(link.name.clone(), now);
        }
        if one_in(6) {
            link.arm(fastrand::u32(1..15), Health::Dead);
        }
        let outcome = tokio::select! {
            biased;
            outcome = command.terminate() => outcome,
            () = link.until(|health| health == Health::Dead) => None,
        };
        match outcome.and_then(Result::err) {
            Some(error) if error.kind == Kind::Conflict => world.count("tag refused on its condition"),
            Some(error) if error.kind == Kind::NoCheckpoint && (2..=5).contains(&action) => {
                world.count("tag too late for its commit");
            }
            _ => {}
        }
    }
}

fn version_of_tag(head: &Head) -> Option<CommitId> {
    head.tags.get(TAG).map(|tag| tag.commit.version().clone())
}

/// After a write of head. That each kept commit has its bytes has been checked before.
pub fn check_tags(facts: &mut Facts, was: &Head, sender: &str) -> Verdict {
    let (memo, head) = (&facts.memo, &facts.memo.head);
    let (now, before) = (head.tags.get(TAG), was.tags.get(TAG));
    let moves = |head: &Head| head.tags.get(TAG).map(|tag| tag.moves.clone());
    let is_moved = moves(head) != moves(was);
    ensure(!is_moved || sender.starts_with(OPERATOR), || format!("{sender} moved a tag, or undid a move"))?;
    let expected = facts.expected_tags.get(sender).filter(|_| is_moved);
    ensure(expected.is_none_or(|expected| *expected == version_of_tag(was)), || {
        format!("{sender} moved a tag that was not where it expected")
    })?;
    let mut events = vec![("tag removed", is_moved && now.is_none())];
    if let Some(tag) = now {
        let kept = |id: &CommitId| memo.commits.iter().find(|commit| commit.id == *id && commit.is_kept());
        ensure(kept(&tag.commit.id) == Some(&tag.commit), || {
            "the tagged commit is not kept as the tag has it".into()
        })?;
        ensure(tag.previous.iter().all(|id| kept(id).is_some()), || "the tag cannot go back".into())?;
        let tokens: BTreeSet<_> = tag.moves.iter().map(|made| &made.token).collect();
        ensure(tokens.len() == tag.moves.len(), || "one move was made twice".into())?;
        let [version, earlier] = [now, before].map(|tag| memo.version_of(&tag?.commit));
        ensure(is_moved || version == earlier, || "the tag has other bytes, though nobody moved it".into())?;
        let has_outlived = |later: &Commit| !later.is_kept() && later.sequence > tag.commit.sequence;
        events.extend([
            ("tag moved", is_moved),
            ("tag moved back", is_moved && version < earlier),
            (
                "tagged commit stored anew",
                !is_moved && before.is_some_and(|old| old.commit.id != tag.commit.id),
            ),
            ("delta rebuilt for a tag", is_moved && head.sequence > was.sequence),
            ("takeover under a tag", head.epoch > was.epoch),
            ("commit kept for its tag alone", memo.commits.iter().any(has_outlived)),
        ]);
    }
    events
        .into_iter()
        .for_each(|(event, was_met)| *facts.tally.entry(event).or_default() += u64::from(was_met));
    Ok(())
}

/// At the end, the follower has the tagged bytes and says so.
fn check_follower(world: &World, facts: &Facts) -> Verdict {
    let Some(tag) = facts.memo.head.tags.get(TAG) else { return Ok(()) };
    let (has, wanted) =
        (checker::check_worker(world, facts, &world.tagged_worker())?, facts.memo.version_of(&tag.commit));
    ensure(has == wanted, || format!("the tag is on version {wanted:?}, and its follower has {has:?}"))?;
    let bytes = world.store.peek(&keys::follower_report(FOLLOWER)).ok_or("the follower has not reported")?;
    let member = FleetMember { report: document::decode(&bytes, "a report").unwrap(), age: Duration::ZERO };
    ensure(member.state(&facts.memo.head) == FollowerState::Current, || {
        format!("the follower says {member:?}")
    })
}
