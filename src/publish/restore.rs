//! Brings the directory and the bucket to a common base before the publisher reports ready. The
//! directory is changed only while no trainer can be running, and nothing in it is deleted.

use std::collections::BTreeSet;
use std::path::PathBuf;

use tokio::time::{Instant, sleep};

use super::assess::{assess, is_being_written};
use super::decide::{Action, Local, Situation, decide};
use super::vet;
use super::{Mode, Setup};
use crate::config::LayoutChoice;
use crate::disk::ledger::Ledger;
use crate::disk::staging::Staging;
use crate::error::{Error, Kind, Result, Tolerate};
use crate::install::{self, Plan, Spare};
use crate::layout::{Checkpoint, Layout, LocalTree, Survey, Tree, files};
use crate::model::commit::Commit;
use crate::model::keys;
use crate::model::node::Node;
use crate::model::path::RelPath;
use crate::repo::{Source, View, Writer};

pub struct Restored {
    pub resume_from: Option<PathBuf>,
    /// The names of the checkpoints that the directory has held so far.
    pub inherited: BTreeSet<String>,
}

pub async fn restore(setup: &Setup, writer: &mut Writer) -> Result<Restored> {
    if setup.repo.settings.layout == LayoutChoice::Files && writer.view().head.newest_step().is_some() {
        return Err(wrong_layout(writer));
    }
    let (state, mut is_announced) = (&setup.state, false);
    let (action, situation, tree, survey, mut untidy) = loop {
        let (tree, survey) = vet::look(state, setup.lens(writer)).await?;
        let situation = assess(setup, writer, &tree, &survey).await?;
        let action = decide(&situation);
        let wants_change = matches!(action, Action::Install { .. } | Action::Abandon);
        let untidy = leftovers(&tree, &survey, &state.ledger(), is_at_rest(&survey));
        let has_leftovers = situation.tidies() && !untidy.is_empty();
        let is_busy = situation.may_change
            && setup.mode == Mode::Sidecar
            && (wants_change || has_leftovers)
            && is_being_written(setup, &tree).await?;
        if !is_busy || !wants_change {
            break (
                action,
                Situation { may_change: situation.may_change && !is_busy, ..situation },
                tree,
                survey,
                untidy,
            );
        }
        if !std::mem::replace(&mut is_announced, true) {
            tracing::warn!(
                "{:?} needs a restore, but something is writing there; start the trainer only once ckpt-sync is ready",
                state.dir
            );
        }
        sleep(setup.repo.settings.poll).await;
    };
    let view = writer.view();
    let mut resumed = survey
        .current()
        .filter(|_| situation.local != Local::Nothing)
        .map(|checkpoint| install::place_of(&state.dir, &checkpoint.name, checkpoint.layout.name()));
    let mut restored =
        view.head.newest.clone().filter(|_| situation.may_change && matches!(situation.local, Local::Newest));
    match action {
        Action::Ask(why) => return Err(diverged(setup, &view, &survey, why)),
        Action::Continue if situation.tidies() => {
            let is_headless =
                survey.current().is_none() && untidy.iter().any(|path| path.as_str() != keys::LOCK);
            if is_headless {
                untidy.extend(state_files(&tree));
            }
            install::set_aside(state, untidy).await?;
            if let Some(earlier) = survey.newest_complete().filter(|_| is_headless) {
                tracing::warn!("the latest save did not end; resuming from {:?}", earlier.name);
                install::point_at(state, earlier).await?;
                resumed = Some(install::place_of(&state.dir, &earlier.name, earlier.layout.name()));
            }
        }
        Action::Continue => {}
        Action::Abandon => {
            let mut aside = leftovers(&tree, &survey, &Ledger::default(), |_| false);
            aside.extend(state_files(&tree).chain(tree.file(keys::READY).map(|node| node.path.clone())));
            install::set_aside(state, aside).await?;
            state.record(|ledger| ledger.held.clear()).await?;
            resumed = None;
        }
        Action::Install { discards_work } => {
            let commit = install_newest(setup, writer, &tree, &survey, discards_work).await?;
            resumed = Some(install::place_of(&state.dir, &commit.name, &commit.layout));
            restored = Some(commit);
        }
    }
    let starts_anew = setup.mode == Mode::Supervisor
        || matches!(action, Action::Install { .. } | Action::Abandon)
        || situation.may_change && view.head.finished;
    if starts_anew {
        install::withdraw_finished(state).await?;
        if view.head.finished {
            writer.mark(None, Some(false)).await?;
        }
    }
    if let Some(commit) = restored.filter(|commit| writer.view().head.restored.as_ref() != Some(&commit.id)) {
        let noted = writer.lease.update(|head, _| {
            head.restored = Some(commit.id.clone());
            Ok(())
        });
        noted.await?;
    }
    let accepted = survey
        .current()
        .filter(|c| action == Action::Continue && situation.local != Local::Nothing && !c.state.is_empty());
    let accepted = accepted.map(vet::seen_complete);
    if state.is_writable() {
        Staging::of(state).clear().await?;
    }
    state
        .record(|ledger| {
            ledger.rewinds = view.head.rewinds;
            // What the trainer resumes from must not look torn once the directory is known.
            ledger.complete = accepted.or(ledger.complete.take());
            if setup.mode != Mode::Once {
                (ledger.boot, ledger.interrupted) = (Some(setup.boot.clone()), true);
            }
        })
        .await?;
    Ok(Restored {
        resume_from: resumed,
        inherited: survey.checkpoints.into_iter().map(|checkpoint| checkpoint.name).collect(),
    })
}

pub fn wrong_layout(writer: &Writer) -> Error {
    Error::new(
        Kind::Usage,
        format!("{} holds numbered checkpoints, which a `files` snapshot cannot follow", writer.repo.url()),
    )
    .remedy("leave --layout at auto, use another prefix, or run `ckpt-sync reset`")
}

fn diverged(setup: &Setup, view: &View, survey: &Survey, why: &str) -> Error {
    let here = survey
        .newest_complete()
        .map_or("no checkpoint".into(), |checkpoint| format!("{:?}", checkpoint.name));
    let there = view.head.newest.as_ref().map_or("no checkpoint".into(), |commit| {
        format!("{:?} (commit {}, {})", commit.name, commit.id, commit.created)
    });
    let remedy = match setup.mode {
        Mode::Once => "pass --prefer local to upload it all the same",
        _ => {
            "stop the trainer, and pass --prefer local to publish the directory's, or --prefer bucket to move it aside and restore"
        }
    };
    Error::new(
        Kind::Usage,
        format!("{:?} has {here} and {} has {there}, and {why}", setup.state.dir, setup.repo.url()),
    )
    .remedy(remedy)
}

/// Whether a checkpoint can stay where it is: it is whole, or is not the save after the current one.
fn is_at_rest(survey: &Survey) -> impl Fn(&Checkpoint) -> bool {
    let current = survey.current().map(|current| current.step);
    move |checkpoint| {
        checkpoint.is_complete()
            || current.is_some_and(|current| checkpoint.step.is_none() || checkpoint.step < current)
    }
}

fn state_files(tree: &LocalTree) -> impl Iterator<Item = RelPath> {
    tree.nodes().iter().map(|node| &node.path).filter(|path| Layout::is_state(path)).cloned()
}

/// The files of the checkpoints that do not stay, and what a dead trainer left with them.
fn leftovers(
    tree: &LocalTree,
    survey: &Survey,
    ledger: &Ledger,
    stays: impl Fn(&Checkpoint) -> bool,
) -> Vec<RelPath> {
    let is_training = |node: &&Node| {
        survey.layout != Some(Layout::Files)
            || files::holds_more_than_notes([*node])
            || ledger.known(&node.path).is_some()
    };
    let going = survey.checkpoints.iter().filter(|checkpoint| !stays(checkpoint));
    let mut paths: Vec<_> = going
        .flat_map(|checkpoint| &checkpoint.members)
        .filter(is_training)
        .map(|node| node.path.clone())
        .collect();
    // Coach trusts TensorFlow's state file over its own, and that may name what has just gone.
    let tensorflow_state =
        Layout::Tensorflow.state_path().filter(|_| survey.layout == Some(Layout::Coach) && !paths.is_empty());
    paths.extend(
        tensorflow_state
            .into_iter()
            .chain([keys::LOCK])
            .filter_map(|path| Some(tree.file(path)?.path.clone())),
    );
    paths
}

/// Installs the newest commit that is whole, and makes it the newest.
async fn install_newest(
    setup: &Setup,
    writer: &mut Writer,
    tree: &LocalTree,
    survey: &Survey,
    discards_work: bool,
) -> Result<Commit> {
    let (state, view, started) = (&setup.state, writer.view(), Instant::now());
    let (mut damaged, mut first_fault) = (Vec::new(), None);
    for commit in view.resumable() {
        let verified = match install::stage_source(&setup.repo, state, &Source::from(commit)).await {
            Err(error) if error.kind == Kind::Damaged => {
                tracing::error!(commit = %commit.id, "cannot restore {:?}: {error}", commit.name);
                damaged.push(commit.id.clone());
                first_fault.get_or_insert(error);
                continue;
            }
            staged => staged?,
        };
        if !damaged.is_empty() {
            tracing::error!(commit = %commit.id, "falling back to {:?}; the training since then is lost", commit.name);
            writer.fall_back(commit, &damaged).await.tolerate(Kind::Damaged)?;
        }
        let ledger = state.ledger();

        let listed: BTreeSet<_> =
            view.commits.iter().filter(|other| other.is_resumable()).map(|other| &other.name).collect();
        let stays = |checkpoint: &Checkpoint| {
            let is_listed = listed.contains(&checkpoint.name);
            // Such as pretrained weights, which no trainer takes for its latest save.
            if checkpoint.step.is_none()
                && checkpoint.layout != Layout::Files
                && checkpoint.name != commit.name
            {
                return true;
            }
            checkpoint.step.is_some()
                && checkpoint.step < commit.step
                && (ledger.vouches_for(&checkpoint.members)
                    || checkpoint.is_complete() && (is_listed || !discards_work))
        };
        let mut aside = leftovers(tree, survey, &ledger, stays);
        aside.extend(state_files(tree).filter(|_| commit.step.is_some()));
        let base_is_safe = ledger
            .base()
            .and_then(|base| writer.view().commit(base).map(Commit::is_resumable))
            .unwrap_or(true);
        // Known files that stay in the bucket are replaced; only a snapshot lists them among its leftovers.
        aside.retain(|path| {
            !(base_is_safe
                && commit.step.is_none()
                && tree.file(path.as_str()).is_some_and(|node| ledger.content(path, node.stamp).is_some()))
        });
        let manifest = verified.manifest.clone();
        install::withdraw_finished(state).await?;
        verified
            .install(state, Plan { spare: if base_is_safe { Spare::Changed } else { Spare::All }, aside })
            .await?;
        tracing::info!(commit = %commit.id, "restored {:?} ({})", commit.name, manifest.summary(started.elapsed()));
        return Ok(commit.clone());
    }
    let fault = first_fault
        .or(view.gap.clone())
        .unwrap_or_else(|| Error::new(Kind::Damaged, "head lists no commit to resume from"));
    Err(fault
        .context(format!("no commit at {} is whole", setup.repo.url()))
        .remedy("repair the objects, or start over with `ckpt-sync reset`"))
}
