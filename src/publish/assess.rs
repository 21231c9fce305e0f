//! Finds out how a starting publisher's directory stands to the bucket. It changes neither.

use std::sync::Arc;

use tokio::time::sleep;

use super::compare::{Difference, Verdict, compare};
use super::decide::{Local, Situation};
use super::pin::Pinned;
use super::{Mode, Setup, seed, vet};
use crate::config::Prefer;
use crate::disk::ledger::Ledger;
use crate::disk::{blocking, writers};
use crate::error::{Kind, Result, Tolerate};
use crate::layout::{Checkpoint, LocalTree, Status, Survey, Tree, files};
use crate::model::commit::Commit;
use crate::model::node::Node;
use crate::model::{keys, time};
use crate::repo::{View, Writer};

pub async fn assess(setup: &Setup, writer: &Writer, tree: &LocalTree, survey: &Survey) -> Result<Situation> {
    let (view, ledger, prefer) = (writer.view(), setup.state.ledger(), setup.repo.settings.prefer);
    let holds_data = |checkpoint: &&Checkpoint| {
        let is_known = |node: &Node| node.is_file() && ledger.known(&node.path).is_some();
        !checkpoint.layout.is_snapshot()
            || setup.mode == Mode::Once
            || files::holds_weights(&checkpoint.members)
            || checkpoint.members.iter().any(is_known)
    };
    let (local, matched) = match survey.current().filter(holds_data) {
        Some(checkpoint) => identify(setup, writer, checkpoint).await?,
        None => (Local::Nothing, None),
    };
    let mut continues = false;
    if let Some(newest) = &view.head.newest {
        // A crash may have come between the commit and the ledger.
        continues = newest.copy_of.iter().chain([&newest.id]).any(|id| ledger.continues_from(id))
            || holds_delta(&view, &ledger)
            || newest.source == setup.state.id && ledger.rewinds == view.head.rewinds;
        if let Some(base) = survey
            .checkpoints
            .iter()
            .find(|c| !continues && c.name == newest.name && c.status == Status::Earlier)
        {
            continues = against(setup, writer, base, newest)
                .await?
                .is_some_and(|(difference, _)| difference.news().next().is_none());
        }
    }
    let descends_from_the_run =
        ledger.base().is_some() || continues || matched.is_some_and(|commit| commit.abandoned.is_some());
    let is_blank = tree.nodes().iter().all(|node| keys::is_reserved(&node.path));
    let is_mixture = !ledger.installing.is_empty();
    let is_first_start = ledger.boot.as_ref() != Some(&setup.boot) || is_blank || is_mixture;
    let is_rewound = view.head.rewinds > ledger.rewinds && descends_from_the_run;
    let is_told_to_restore = prefer == Some(Prefer::Bucket) && (!continues || is_rewound);
    let starts_a_fork = seed::is_due(setup, &view) && !ledger.attended;
    Ok(Situation {
        mode: setup.mode,
        prefer,
        may_change: setup.mode == Mode::Supervisor
            || setup.mode == Mode::Sidecar && (is_first_start || is_told_to_restore || starts_a_fork),
        has_newest: view.head.newest.is_some(),
        is_named: view.head.newest_step().is_some(),
        local,
        has_base: ledger.base().is_some(),
        continues,
        is_rewound,
        was_interrupted: ledger.interrupted,
        is_mixture,
        resumes_blindly: survey
            .current()
            .is_some_and(|c| c.layout.description().is_some() && c.state.is_empty()),
    })
}

/// Whether `pull` or `follow` has left a checkpoint here that the bucket has only as a delta.
fn holds_delta(view: &View, ledger: &Ledger) -> bool {
    view.head.ahead().iter().any(|delta| ledger.continues_from(&delta.commit.id))
}

/// What the directory's current checkpoint is, and the commit that it equals, if any.
async fn identify(
    setup: &Setup,
    writer: &Writer,
    checkpoint: &Checkpoint,
) -> Result<(Local, Option<Commit>)> {
    let (view, ledger) = (writer.view(), setup.state.ledger());
    let was_seen_complete = checkpoint.is_signalled || vet::was_seen(checkpoint, &ledger);
    let has_work = |difference: &Difference| {
        if !checkpoint.layout.is_snapshot()
            || setup.mode == Mode::Once
            || !files::holds_weights(&checkpoint.members)
        {
            return difference.news().next().is_some();
        }
        // What a launcher or a logger leaves beside the weights is no training, but a save may begin with its JSON.
        let may_be_torn = ledger.interrupted
            && !was_seen_complete
            && difference.changed.iter().any(|node| !files::is_log(node));
        may_be_torn || files::holds_more_than_notes(difference.news())
    };
    let mut namesakes: Vec<_> = view.kept().filter(|commit| commit.name == checkpoint.name).collect();
    namesakes.sort_by_key(|commit| std::cmp::Reverse((view.head.is_newest(&commit.id), commit.sequence)));
    let mut is_unvouched = false;
    for commit in namesakes {
        let Some((difference, verdict)) = against(setup, writer, checkpoint, commit).await? else { continue };
        if !has_work(&difference) {
            let local = match (view.head.is_newest(&commit.id), difference.is_partial) {
                (true, true) => Local::PartOfNewest,
                (true, false) => Local::Newest,
                (false, _) => Local::Published,
            };
            return Ok((local, Some(commit.clone())));
        }
        is_unvouched |= matches!(verdict, Verdict::Unvouched(_));
    }
    let local = match () {
        () if ledger.vouches_for(&checkpoint.members) => match ledger.held.last() {
            Some(held) if holds_delta(&view, &ledger) && held.name == checkpoint.name => {
                Local::Work { was_seen_complete: true }
            }
            _ => Local::Published,
        },
        () if is_unvouched => Local::Nothing,
        () if checkpoint.step < view.head.newest_step() => Local::Behind,
        () => Local::Work { was_seen_complete },
    };
    Ok((local, None))
}

/// `None` if the commit's manifest is damaged.
async fn against(
    setup: &Setup,
    writer: &Writer,
    checkpoint: &Checkpoint,
    commit: &Commit,
) -> Result<Option<(Difference, Verdict)>> {
    let Some(manifest) = writer.inventory.manifest(commit).await.tolerate(Kind::Damaged)? else {
        return Ok(None);
    };
    let pinned = Arc::new(Pinned::unheld(&setup.state, checkpoint.clone()));
    let difference = compare(&setup.repo.transfer, &setup.state, &pinned, &manifest).await?;
    let verdict = difference.verdict(&pinned, true);
    Ok(Some((difference, verdict)))
}

/// By an open file, or by a change within the settle time. Logs do not count: one may be our own.
pub async fn is_being_written(setup: &Setup, tree: &LocalTree) -> Result<bool> {
    let watched = |tree: &LocalTree| {
        tree.nodes().iter().filter(|node| node.is_file() && !files::is_log(node)).cloned().collect::<Vec<_>>()
    };
    let (before, ledger) = (watched(tree), setup.state.ledger());
    let paths: Vec<_> = before.iter().map(|node| node.path.under(&setup.state.dir)).collect();
    if blocking(move || Ok(paths.iter().any(|path| writers::is_open_for_writing(path)))).await? {
        return Ok(true);
    }
    let unknown = before.iter().filter(|node| ledger.content(&node.path, node.stamp).is_none());
    let left =
        unknown.map(|node| setup.repo.settings.settle.saturating_sub(time::known_age(node.changed_ns))).max();
    let Some(left) = left.filter(|left| !left.is_zero()) else { return Ok(false) };
    sleep(left).await;
    Ok(watched(&LocalTree::scan(&setup.state).await?) != before)
}
