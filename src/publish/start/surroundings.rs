//! What a restore brings beside the checkpoint, and the markers that it takes away. It is called only while
//! no trainer can be running, but for `forget_last_run`, which says what it does otherwise.

use crate::config::ReadyWhen;
use crate::disk::ledger::Ledger;
use crate::disk::{blocking, scan};
use crate::error::Result;
use crate::install::{self, Selection, Spare};
use crate::layout::LocalTree;
use crate::model::head::Head;
use crate::model::keys;
use crate::publish::find::attach;
use crate::publish::find::inspector::Inspector;
use crate::publish::setup::Setup;
use crate::publish::trainer::TrainerFacts;
use crate::repo::View;
use crate::side::{Inbox, OnConflict};

/// `companions` are those that the checkpoint to resume from refers to, if there is such a checkpoint.
pub async fn bring(setup: &Setup, view: &View, companions: Option<Vec<String>>) -> Result<()> {
    let (repo, state) = (&setup.repo, &setup.state);
    if let Some(mut companions) = companions {
        companions
            .extend(view.head.best.clone().filter(|best| view.resumable().iter().any(|c| c.name == *best)));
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
    Inbox::new(repo, state, OnConflict::KeepLater).bring().await.map(drop)
}

/// Hugging Face's Trainer rotates by the folders' mtimes, which a copy or another node's clock may have upset.
async fn order_folders(setup: &Setup, view: &View) -> Result<()> {
    let inspector =
        Inspector::new(&setup.state, setup.repo.settings.clone(), setup.start, &Ledger::default())
            .continuing(&view.head);
    if inspector.rules.established.is_some_and(|layout| layout.description().is_none()) {
        return Ok(());
    }
    let survey = inspector.look(TrainerFacts::default()).await?.survey;
    let named = survey.checkpoints.iter().filter(|c| c.step.is_some() && c.is_complete());
    install::order_in_time(&setup.state, named.map(|checkpoint| checkpoint.name.clone()).collect()).await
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
