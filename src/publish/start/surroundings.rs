//! What a restore brings beside the checkpoint, and the markers that it takes away. It is called only while
//! no trainer can be running, but for `forget_last_run`, which says what it does otherwise.

use super::assess;
use crate::config::ReadyWhen;
use crate::disk::ledger::Ledger;
use crate::disk::{blocking, scan};
use crate::error::{Kind, Result, log_error};
use crate::install::{self, Selection, Spare};
use crate::layout::{Checkpoint, Layout, LocalTree, Series, files};
use crate::model::head::Head;
use crate::model::{keys, series, series_id};
use crate::publish::find::inspector::Inspector;
use crate::publish::find::{attach, moments};
use crate::publish::setup::Setup;
use crate::publish::trainer::TrainerFacts;
use crate::repo::{Source, View};
use crate::side::{Inbox, OnConflict};

/// `companions` are those that the checkpoint to resume from refers to, if there is such a checkpoint.
/// `had_save` says that the directory held one before the restore.
pub async fn bring(
    setup: &Setup,
    view: &View,
    companions: Option<Vec<String>>,
    had_save: bool,
) -> Result<()> {
    let (repo, state) = (&setup.repo, &setup.state);
    if let Some(mut companions) = companions {
        companions
            .extend(view.head.best.clone().filter(|best| view.resumable().iter().any(|c| c.name == *best)));
        companions.extend(Box::pin(bring_series(setup, view)).await?);
        install::bring_companions(repo, state, view, &companions).await?;
        if let Some(newest) = view.head.newest.as_ref().filter(|_| repo.settings.all) {
            install::bring_population(repo, state, &newest.into(), &Selection::default(), Spare::Changed)
                .await?;
        }
        order_folders(setup, view).await?;
        if !repo.settings.attach.is_empty() {
            let (tree, settings, root) =
                (LocalTree::scan(state).await?, repo.settings.clone(), state.dir.clone());
            blocking(move || attach::copy_out(&settings.attach, &tree, &root)).await?;
        }
    }
    let mut inbox = Inbox::new(repo, state, OnConflict::KeepLater);
    inbox.heeds_deletions = had_save;
    inbox.bring().await.map(drop)
}

/// For a directory that keeps its checkpoints. Where the trainer will resume from a commit, the files beside it go back to
/// that save.
pub async fn bring_run_files(setup: &Setup, view: &View) -> Result<()> {
    let ledger = setup.state.ledger();
    let leading =
        view.head.restorable_deltas().last().map(|delta| &delta.commit).or(view.head.newest.as_ref());
    let mut commits: Vec<_> = leading.into_iter().chain(series::others(&view.commits, &view.head)).collect();
    commits.retain(|commit| {
        commit.run_files.is_some() || leading == Some(commit) && !ledger.run_files.is_empty()
    });
    if commits.is_empty() {
        return Ok(());
    }
    let survey = assess::look(setup, &view.head).await?.survey;
    for commit in commits {
        let is_resumed = |found: &Checkpoint| {
            // A later save may have only added weights to a snapshot.
            let held = ledger.held.iter().find(|held| held.is(&commit.id) && held.step.is_none());
            found.name == commit.name
                && held.is_none_or(|held| held.has(moments::saved_files(found)))
                && found.files().filter(|node| files::is_saved(node)).all(|node| {
                    ledger.known(&node.path).is_none_or(|known| known.stamp.is_same_write(node.stamp))
                })
        };
        if survey.series.iter().filter_map(Series::current).any(is_resumed) {
            let source = Source::full_or_delta(&view.head, commit);
            match install::bring_run_files(&setup.repo, &setup.state, &source, leading == Some(commit)).await
            {
                // The directory has the checkpoint, which goes up again.
                Err(error) if error.kind == Kind::Damaged => {
                    log_error!(error.kind, "leaving the files beside {:?} as they are: {error}", commit.name)
                }
                brought => brought?,
            }
        }
    }
    Ok(())
}

/// Installs the newest commit of each series that the directory lacks, and returns the checkpoints that those refer to.
async fn bring_series(setup: &Setup, view: &View) -> Result<Vec<String>> {
    let mut wanted: Vec<_> =
        view.head.newest.iter().chain(series::others(&view.commits, &view.head)).collect();
    if wanted.len() < 2 {
        return Ok(Vec::new());
    }
    let (survey, settings) = (assess::look(setup, &view.head).await?.survey, setup.settings());
    wanted.retain(|commit| {
        let is_as_far = |found: &Checkpoint| {
            found.step >= commit.step && !series_id::are_apart(found.series(), commit.series())
        };
        // A node may hold no more of it than its share.
        let is_here = survey.checkpoints().any(|found| found.is_complete() && is_as_far(found))
            && !settings.has_shares();
        commit.step.is_some() && !is_here
    });
    let (installed, _) = install::bring_series(
        &setup.repo,
        &setup.state,
        view,
        wanted,
        (&Selection::for_restore(settings), Spare::Changed),
    )
    .await?;
    Ok(installed.iter().flat_map(|manifest| manifest.companions().cloned()).collect())
}

/// Hugging Face's Trainer rotates by the folders' mtimes, which a copy or another node's clock may have upset.
async fn order_folders(setup: &Setup, view: &View) -> Result<()> {
    let inspector =
        Inspector::new(&setup.state, setup.repo.settings.clone(), setup.start, &Ledger::default())
            .continuing(&view.head);
    if inspector.rules.established.is_some_and(|layout| layout.has_state_file() || layout == Layout::Files) {
        return Ok(());
    }
    let survey = inspector.look(TrainerFacts::default()).await?.survey;
    for series in &survey.series {
        let named = series.checkpoints.iter().filter(|c| c.step.is_some() && c.is_complete());
        install::order_in_time(&setup.state, named.map(|checkpoint| checkpoint.name.clone()).collect())
            .await?;
    }
    Ok(())
}

/// Keeps the local markers of a run with another id from going up again. Beside a trainer that may be
/// running, a `.finished` that is already in the bucket is only noted as old.
pub async fn forget_last_run(setup: &Setup, head: &Head, may_change: bool) -> Result<()> {
    let state = &setup.state;
    if may_change && head.ready && setup.repo.settings.ready_when == ReadyWhen::TrainerWrites {
        install::set_marker(state, keys::READY, false).await?;
    }
    match (head.finished, may_change) {
        (false, _) => Ok(()),
        (true, true) => install::withdraw_finished(state).await,
        (true, false) => {
            let path = state.marker(keys::FINISHED);
            let marker = blocking(move || scan::inspect(&path)).await?.as_ref().map(scan::stamp);
            state.record(|ledger| ledger.finished = marker).await
        }
    }
}
