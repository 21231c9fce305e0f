//! Brings the directory and the bucket to a common base before the publisher reports ready. The
//! directory is changed only while no trainer can be running, and nothing in it is deleted.

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::sync::Arc;

use tokio::time::{Instant, sleep};

use super::assess::{assess, is_being_written};
use super::decide::{Action, Local, Situation, decide};
use super::leftovers::{half_saves, is_at_rest, leftovers, state_files};
use super::surroundings::{forget_last_run, surround};
use super::{Mode, Setup, seed, vet};
use crate::config::LayoutChoice;
use crate::disk::ledger::Ledger;
use crate::disk::staging::Staging;
use crate::error::{Error, Kind, Result, Tolerate, log_error};
use crate::install::{self, InstallPlan, Selection, Spare, Verified};
use crate::layout::{Checkpoint, Layout, LocalTree, Survey, Tree, files};
use crate::model::commit::Commit;
use crate::model::manifest::Manifest;
use crate::model::node::Node;
use crate::model::{keys, time};
use crate::repo::{Source, View, Writer, rewind};

pub struct Restored {
    pub resume_from: Option<PathBuf>,
    /// The names of the checkpoints that the directory has held so far.
    pub inherited: BTreeSet<String>,
}

pub async fn restore(setup: &Setup, writer: &mut Writer) -> Result<Restored> {
    check_layout(setup, writer)?;
    let (state, mut is_announced) = (&setup.state, false);
    let settings = &setup.repo.settings;
    let is_fork = seed::is_due(setup, &writer.view());
    let seed = |situation: &Situation, survey: &Survey| {
        let is_blank = situation.local == Local::Nothing
            && survey.newest_complete().is_none_or(|c| c.layout.is_snapshot());
        let starts_over = is_fork || is_blank || situation.is_mixture || decide(situation) == Action::Abandon;
        settings.init_from.as_ref().filter(|_| situation.may_change && !situation.has_newest && starts_over)
    };
    let (action, situation, tree, survey, mut untidy) = loop {
        let (tree, survey) =
            vet::look(state, &setup.lens(&writer.view(), &state.ledger(), time::steady_ns())).await?;
        let situation = assess(setup, writer, &tree, &survey).await?;
        let action = decide(&situation);
        let wants_change =
            matches!(action, Action::Install { .. } | Action::Abandon) || seed(&situation, &survey).is_some();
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
        .map(|checkpoint| install::place_of(&state.dir, &checkpoint.name, checkpoint.step));
    let mut companions: Vec<_> = survey
        .current()
        .iter()
        .flat_map(|current| current.best.iter().chain(&current.needs))
        .cloned()
        .collect();
    let mut restored =
        view.head.newest.clone().filter(|_| situation.may_change && matches!(situation.local, Local::Newest));
    match action {
        Action::Ask(why) => return Err(diverged(setup, &view, &survey, why)),
        Action::Continue if situation.tidies() => {
            let is_headless =
                survey.current().is_none() && untidy.iter().any(|path| path.as_str() != keys::LOCK);
            if is_headless {
                untidy.extend(state_files(&tree, &survey));
            }
            install::set_aside(state, untidy, half_saves(setup, &tree, &survey)).await?;
            if let Some(earlier) = survey.newest_complete().filter(|_| is_headless) {
                tracing::warn!("the latest save did not end; resuming from {:?}", earlier.name);
                install::point_at(state, earlier).await?;
                resumed = Some(install::place_of(&state.dir, &earlier.name, earlier.step));
            } else if let Some(current) = survey.current().filter(|current| current.stand_in.is_some()) {
                install::point_at(state, current).await?;
            }
        }
        Action::Continue => {}
        Action::Abandon => {
            let mut aside = leftovers(&tree, &survey, &Ledger::default(), |_| false);
            aside.extend(state_files(&tree, &survey));
            // An export of the old run would be taken for a snapshot of the new one.
            let is_export = |node: &&Node| {
                state.side.vouches_for(&node.path, node.stamp) && !state.side.is_input(&node.path)
            };
            aside.extend(files::weights(tree.nodes()).filter(is_export).map(|node| node.path.clone()));
            state
                .side
                .paths()
                .iter()
                .filter(|path| !state.side.is_input(path))
                .for_each(|path| state.side.forget(path));
            install::set_marker(state, keys::READY, false).await?;
            install::set_aside(state, aside, half_saves(setup, &tree, &survey)).await?;
            state.record(|ledger| ledger.held.clear()).await?;
            (resumed, companions) = (None, Vec::new());
        }
        Action::Install { discards_work } => {
            let (commit, manifest) = install_newest(setup, writer, &tree, &survey, discards_work).await?;
            resumed = Some(install::place_of(&state.dir, &commit.name, commit.step));
            companions = manifest.companions().cloned().collect();
            restored = Some(commit);
        }
    }
    let has_work = action == Action::Continue && matches!(situation.local, Local::Work { .. });
    if situation.may_change && !has_work {
        writer.withdraw_deltas().await?;
    }
    if let Some(url) = seed(&situation, &survey) {
        // Where no publisher has run, weights under a fixed name are more likely an input than another run's save.
        let ledger = state.ledger();
        let is_input = |checkpoint: &Checkpoint| checkpoint.step.is_none() && ledger.complete.is_none();
        let aside = leftovers(&tree, &survey, &ledger, is_input);
        state.record(|ledger| ledger.rewinds = view.head.rewinds).await?;
        (resumed, companions) =
            (Some(seed::fill(setup, url, settings.init_checkpoint.as_deref(), aside).await?), Vec::new());
    }
    if situation.may_change {
        if resumed.is_some() {
            writer.pruner.record_best(&mut writer.inventory).await?;
        }
        surround(setup, &writer.view(), resumed.is_some().then_some(companions)).await?;
    }
    if writer.is_new_run() {
        forget_last_run(setup, &view.head, situation.may_change).await?;
    }
    writer.claim_markers().await?;
    let starts_anew = setup.mode == Mode::Supervisor
        || matches!(action, Action::Install { .. } | Action::Abandon)
        || seed(&situation, &survey).is_some()
        || situation.may_change && view.head.finished;
    if starts_anew {
        install::withdraw_finished(state).await?;
        if view.head.finished {
            writer.mark(None, Some(false)).await?;
        }
    }
    if let Some(commit) = restored.filter(|commit| writer.view().head.restored.as_ref() != Some(&commit.id)) {
        let noted = writer.fenced.update(|head, _| {
            head.restored = Some(commit.id.clone());
        });
        noted.await?;
    }
    let accepted = survey
        .current()
        .filter(|c| action == Action::Continue && situation.local != Local::Nothing && c.is_signalled)
        .filter(|_| seed(&situation, &survey).is_none());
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
                ledger.attended &= setup.mode == Mode::Sidecar && ledger.boot.as_ref() == Some(&setup.boot);
                (ledger.boot, ledger.interrupted) = (Some(setup.boot.clone()), true);
            }
        })
        .await?;
    Ok(Restored {
        resume_from: resumed,
        inherited: survey.checkpoints.into_iter().map(|checkpoint| checkpoint.name).collect(),
    })
}

pub fn check_layout(setup: &Setup, writer: &Writer) -> Result<()> {
    let view = writer.view();
    let Some(newest) = view.head.newest.as_ref().filter(|newest| newest.step.is_some()) else {
        return Ok(());
    };
    match setup.repo.settings.layout {
        LayoutChoice::Files => Err(wrong_layout(writer)),
        LayoutChoice::Auto if Layout::named(&newest.layout).is_none() => {
            let message = format!(
                "{} holds checkpoints of the layout {:?}, which is not built in",
                writer.fenced.repo.url(),
                newest.layout
            );
            Err(Error::new(Kind::Usage, message)
                .remedy("give its description in `layout`, as for the run that wrote them"))
        }
        _ => Ok(()),
    }
}

pub fn wrong_layout(writer: &Writer) -> Error {
    Error::new(
        Kind::Usage,
        format!(
            "{} holds numbered checkpoints, which a `files` snapshot cannot follow",
            writer.fenced.repo.url()
        ),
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

/// Installs the newest commit that is whole, and makes it the newest.
async fn install_newest(
    setup: &Setup,
    writer: &mut Writer,
    tree: &LocalTree,
    survey: &Survey,
    discards_work: bool,
) -> Result<(Commit, Arc<Manifest>)> {
    let (state, view, started) = (&setup.state, writer.view(), Instant::now());
    let (mut damaged, mut first_fault) = (Vec::new(), None);
    for commit in view.resumable() {
        let verified =
            match install::stage_source(&setup.repo, state, &Source::from(commit), &Selection::default())
                .await
            {
                Err(error) if error.kind == Kind::Damaged => {
                    log_error!(error.kind, commit = %commit.id, "cannot restore {:?}: {error}", commit.name);
                    damaged.push(commit.id.clone());
                    first_fault.get_or_insert(error);
                    continue;
                }
                staged => staged?,
            };
        if !damaged.is_empty() {
            log_error!(Kind::Damaged, commit = %commit.id, "falling back to {:?}; the training since then is lost", commit.name);
            rewind::fall_back(writer, commit, &damaged).await.tolerate(Kind::Damaged)?;
        }
        let manifest =
            install_over(setup, &writer.view(), commit, verified, (tree, survey), discards_work).await?;
        tracing::info!(commit = %commit.id, "restored {:?} ({})", commit.name, manifest.summary(started.elapsed()));
        return Ok((commit.clone(), manifest));
    }
    Err(no_whole_commit(setup, &view, first_fault))
}

pub fn no_whole_commit(setup: &Setup, view: &View, first_fault: Option<Error>) -> Error {
    let fault = first_fault
        .or(view.gap.clone())
        .unwrap_or_else(|| Error::new(Kind::Damaged, "head lists no commit to resume from"));
    fault
        .context(format!("no commit at {} is whole", setup.repo.url()))
        .remedy("repair the objects, or start over with `ckpt-sync reset`")
}

/// Installs it, and moves aside what the trainer would take for a later save.
pub async fn install_over(
    setup: &Setup,
    view: &View,
    commit: &Commit,
    verified: Verified,
    (tree, survey): (&LocalTree, &Survey),
    discards_work: bool,
) -> Result<Arc<Manifest>> {
    let (state, ledger) = (&setup.state, setup.state.ledger());
    let listed: BTreeSet<_> =
        view.commits.iter().filter(|other| other.is_resumable()).map(|other| &other.name).collect();
    let stays = |checkpoint: &Checkpoint| {
        let is_listed = listed.contains(&checkpoint.name);
        // Such as pretrained weights, which no trainer takes for its latest save.
        if checkpoint.step.is_none() && !checkpoint.layout.is_snapshot() && checkpoint.name != commit.name {
            return true;
        }
        checkpoint.step.is_some()
            && (checkpoint.step < commit.step || checkpoint.step == commit.step && !checkpoint.may_resume)
            && !checkpoint.layout.are_rivals(&checkpoint.name, &commit.name)
            && (ledger.vouches_for(&checkpoint.members)
                || checkpoint.is_complete() && (is_listed || !discards_work))
    };
    let mut aside = leftovers(tree, survey, &ledger, stays);
    aside.extend(state_files(tree, survey).filter(|_| commit.step.is_some()));
    let base_is_safe =
        ledger.base().and_then(|base| view.commit(base).map(Commit::is_resumable)).unwrap_or(true);
    // Known files that stay in the bucket are replaced; only a snapshot lists them among its leftovers.
    aside.retain(|path| {
        !(base_is_safe
            && commit.step.is_none()
            && tree.file(path.as_str()).is_some_and(|node| ledger.content(path, node.stamp).is_some()))
    });
    let manifest = verified.manifest.clone();
    install::withdraw_finished(state).await?;
    verified
        .install(
            state,
            InstallPlan {
                spare: if base_is_safe { Spare::Changed } else { Spare::All },
                aside,
                expendable: half_saves(setup, tree, survey),
                keeps_twins: setup.repo.settings.all,
                ..InstallPlan::default()
            },
        )
        .await?;
    install::warn_if_moved(&manifest, &state.dir);
    Ok(manifest)
}
