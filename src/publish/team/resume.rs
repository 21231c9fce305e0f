//! One node's restore at the barrier. Whatever it has of a later save is moved aside, since no other
//! node need have the rest, and every file that is left is noted as older than the generation.

use std::collections::BTreeSet;

use tokio::time::{Instant, sleep};

use crate::config::{Place, Prefer};
use crate::disk::ledger::{Ledger, Seat};
use crate::disk::staging::Staging;
use crate::error::{Error, Kind, Result};
use crate::install::{self, Selection};
use crate::layout::{Checkpoint, LocalTree, Survey, Tree, shares};
use crate::model::node::{Node, NodeKind};
use crate::model::path::RelPath;
use crate::model::team::Team;
use crate::model::{keys, time};
use crate::publish::assess::is_being_written;
use crate::publish::leftovers::{half_saves, leftovers, state_files};
use crate::publish::restore::install_over;
use crate::publish::surroundings::surround;
use crate::publish::{Mode, Setup, seed, vet};
use crate::repo::{Source, View};

/// Waits until nothing is being written.
pub async fn look(setup: &Setup, view: &View) -> Result<(LocalTree, Survey)> {
    let mut is_announced = false;
    loop {
        let lens = setup.lens(view, &setup.state.ledger(), time::steady_ns());
        let (tree, survey) = vet::look(&setup.state, &lens).await?;
        if setup.mode != Mode::Sidecar || !is_being_written(setup, &tree).await? {
            return Ok((tree, survey));
        }
        if !std::mem::replace(&mut is_announced, true) {
            tracing::warn!(
                "{:?} needs a restore, but something is writing there; start the trainer only once ckpt-sync is ready",
                setup.state.dir
            );
        }
        sleep(setup.repo.settings.poll).await;
    }
}

/// A directory that has never been part of the job may hold the only copy of earlier training.
pub async fn refuse_unknown_work(setup: &Setup, view: &View) -> Result<()> {
    let ledger = setup.state.ledger();
    if ledger.seat.is_some()
        || setup.repo.settings.prefer == Some(Prefer::Bucket)
        || seed::is_due(setup, view)
    {
        return Ok(());
    }
    let (_, survey) = look(setup, view).await?;
    let is_work = |checkpoint: &&Checkpoint| {
        let is_ahead = checkpoint.step > view.head.newest_step();
        let replaces = checkpoint.step.is_none() && view.head.newest.is_some() && ledger.base().is_some();
        (is_ahead || replaces) && !ledger.vouches_for(&checkpoint.members)
    };
    let Some(work) = survey.newest_complete().filter(is_work) else { return Ok(()) };
    let message = format!(
        "{:?} has {:?}, which {} lacks, and the nodes can start only from a commit",
        setup.state.dir,
        work.name,
        setup.repo.url()
    );
    Err(Error::new(Kind::Usage, message).remedy(
        "gather all its files in one directory and `ckpt-sync push` that, or pass --prefer bucket to move it aside",
    ))
}

/// Fails as `Damaged` if the team's commit is.
pub async fn restore(setup: &Setup, place: Place, team: &Team, view: &View) -> Result<Seat> {
    let (repo, state, started) = (&setup.repo, &setup.state, Instant::now());
    let (tree, survey) = look(setup, view).await?;
    let (mut resume_from, mut companions) = (None, None);
    if let Some(commit) = &team.restore {
        let selection = Selection::for_restore(&repo.settings);
        let verified = install::stage_source(repo, state, &Source::from(commit), &selection).await?;
        let manifest = install_over(setup, view, commit, verified, (&tree, &survey), true).await?;
        tracing::info!(commit = %commit.id, "restored {:?} ({})", commit.name, manifest.summary(started.elapsed()));
        resume_from = Some(install::place_of(&state.dir, &commit.name, commit.step));
        companions = Some(manifest.companions().cloned().collect());
    } else {
        install::set_marker(state, keys::READY, false).await?;
        let aside = uncommitted_saves(&tree, &survey, &state.ledger(), place);
        install::set_aside(state, aside, half_saves(setup, &tree, &survey)).await?;
        state.record(|ledger| ledger.held.clear()).await?;
        if let Some((url, choice)) = repo.settings.init_from.as_ref().zip(team.seed.as_deref()) {
            resume_from = Some(seed::fill(setup, url, Some(choice), Vec::new()).await?);
        } else if team.seed.is_some() {
            return Err(Error::new(Kind::Usage, "node 0 starts from --init-from, which this node lacks")
                .remedy("give every node the same settings"));
        }
    }
    surround(setup, view, companions).await?;
    install::withdraw_finished(state).await?;
    Staging::of(state).clear().await?;
    let tree = LocalTree::scan(state).await?;
    let found = tree.nodes().iter().filter(|node| node.kind != NodeKind::Directory);
    let seat = Seat {
        generation: team.generation.clone(),
        rank: place.rank,
        savers: place.savers,
        attempt: team.attempt.clone(),
        found: found.map(|node| (node.path.clone(), node.stamp)).collect(),
        resume_from,
        is_taken: false,
        is_used: false,
        delivered: None,
    };
    state.record(|ledger| (ledger.seat, ledger.rewinds) = (Some(seat.clone()), team.rewinds)).await?;
    Ok(seat)
}

/// What must go where there is no commit. Inputs, such as pretrained weights, stay.
fn uncommitted_saves(tree: &LocalTree, survey: &Survey, ledger: &Ledger, place: Place) -> Vec<RelPath> {
    let was_here = |node: &Node| ledger.seat.as_ref().is_none_or(|seat| seat.has_found(node));
    let may_be_input = |checkpoint: &&Checkpoint| checkpoint.step.is_none() && ledger.base().is_none();
    let is_input = |checkpoint: &Checkpoint| may_be_input(&checkpoint) && checkpoint.files().all(was_here);
    let mut aside = leftovers(tree, survey, ledger, is_input);
    // A share of no known layout makes one snapshot with the inputs beside it.
    let snapshots = survey.checkpoints.iter().filter(may_be_input).filter(|found| found.layout.is_snapshot());
    let inputs = snapshots.flat_map(Checkpoint::files).filter(|node| was_here(node));
    let kept: BTreeSet<_> =
        inputs.flat_map(|node| node.path.ancestors().chain([node.path.clone()])).collect();
    aside.retain(|path| !kept.contains(path));
    aside.extend(state_files(tree, survey).filter(|_| !survey.checkpoints.iter().any(is_input)));
    if (1..place.savers).contains(&place.rank) {
        aside.splice(..0, shares::named_folders(tree, was_here));
    }
    aside
}

/// From here on a trainer may be running.
pub async fn take(setup: &Setup, seat: Seat) -> Result<Seat> {
    let seat = Seat { is_taken: true, ..seat };
    let recorded = setup.state.record(|ledger| {
        ledger.attended &= setup.mode == Mode::Sidecar && ledger.boot.as_ref() == Some(&setup.boot);
        (ledger.seat, ledger.boot, ledger.interrupted) = (Some(seat.clone()), Some(setup.boot.clone()), true);
    });
    recorded.await.map(|()| seat)
}

/// For a single publisher in a directory that was one node's. What it saved last would pass for a whole checkpoint.
pub async fn leave_team(setup: &Setup, view: &View) -> Result<()> {
    let (state, ledger) = (&setup.state, setup.state.ledger());
    let Some(seat) = &ledger.seat else { return Ok(()) };
    if seat.savers > 1 && setup.repo.settings.prefer != Some(Prefer::Local) {
        if setup.mode == Mode::Once
            || setup.mode == Mode::Sidecar && ledger.boot.as_ref() == Some(&setup.boot)
        {
            let message = format!("{:?} holds one node's share of each checkpoint", state.dir);
            return Err(Error::new(Kind::Usage, message).remedy(
                "publish it with --nodes; if you have gathered all the shares in it, pass --prefer local",
            ));
        }
        let (tree, survey) = look(setup, view).await?;
        let is_restored = |checkpoint: &Checkpoint| checkpoint.files().all(|node| seat.has_found(node));
        let is_committed = |checkpoint: &Checkpoint| ledger.vouches_for(&checkpoint.members);
        let aside = leftovers(&tree, &survey, &ledger, |c| is_restored(c) || is_committed(c));
        install::set_aside(state, aside, half_saves(setup, &tree, &survey)).await?;
    }
    state.record(|ledger| ledger.seat = None).await
}
