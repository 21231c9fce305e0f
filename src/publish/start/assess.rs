//! Finds out how a starting publisher's directory stands to the bucket. It changes neither.

use std::sync::Arc;

use tokio::time::sleep;

use super::plan::{HeadFacts, Local, LocalFacts};
use crate::disk::ledger::Ledger;
use crate::disk::{self, blocking, watched, writers};
use crate::error::{Kind, Result, Tolerate};
use crate::layout::{Checkpoint, Layout, LocalTree, Status, Tree, files};
use crate::model::commit::{Commit, Standing};
use crate::model::evidence::Evidence;
use crate::model::head::Head;
use crate::model::node::{Node, NodeKind};
use crate::model::start::StartKind;
use crate::model::{keys, time};
use crate::publish::find::completeness;
use crate::publish::find::inspector::Inspected;
use crate::publish::find::pin::Pinned;
use crate::publish::send::compare::{self, Difference, Verdict};
use crate::publish::setup::Setup;
use crate::publish::trainer::TrainerFacts;
use crate::repo::{View, Writer};

pub async fn local(
    setup: &Setup,
    writer: &Writer,
    Inspected { tree, survey, .. }: &Inspected,
) -> Result<LocalFacts> {
    let (view, ledger) = (writer.view(), setup.state.ledger());
    let holds_data = |checkpoint: &&Checkpoint| {
        let is_known = |node: &Node| node.is_file() && ledger.known(&node.path).is_some();
        !checkpoint.layout.is_snapshot()
            || setup.is_push()
            || files::holds_weights(&checkpoint.members)
            || checkpoint.members.iter().any(is_known)
    };
    // Where no trainer can have died, fixed names that are not as a save leaves them are the user's doing.
    let unusual = survey
        .checkpoints()
        .next()
        .filter(|found| found.step.is_none() && found.status == Status::Unconfirmed && !ledger.interrupted);
    let latest = survey.current().or(unusual);
    let was_interrupted =
        ledger.interrupted || latest.is_some_and(|latest| has_begun_next_save(setup, latest));
    let (local, matched) = match latest.filter(holds_data) {
        Some(checkpoint) => identify(setup, writer, checkpoint, was_interrupted).await?,
        None => (Local::Nothing, None),
    };
    let mut continues = false;
    if let Some(newest) = &view.head.newest {
        // A crash may have come between the commit and the ledger.
        continues = newest.copy_of.iter().chain([&newest.id]).any(|id| ledger.continues_from(id))
            || holds_delta(&view, &ledger)
            || newest.source == setup.state.id && ledger.rewinds == view.head.rewinds;
        if let Some(base) =
            survey.checkpoints().find(|c| !continues && c.name == newest.name && c.status == Status::Earlier)
        {
            continues = against(setup, writer, base, newest)
                .await?
                .is_some_and(|(difference, _)| difference.news().next().is_none());
        }
    }
    let descends_from_the_run =
        ledger.base().is_some() || continues || matched.is_some_and(|commit| commit.abandoned.is_some());
    Ok(LocalFacts {
        checkpoint: local,
        has_named_checkpoint: survey.newest_complete().is_some_and(|found| !found.layout.is_snapshot()),
        is_blank: tree.nodes().iter().all(|node| keys::is_reserved(&node.path)),
        has_base: ledger.base().is_some(),
        continues,
        is_rewound: view.head.rewinds > ledger.rewinds && descends_from_the_run,
        was_interrupted,
        was_attended: ledger.attended,
        is_mixture: !ledger.installing.is_empty(),
        resumes_blindly: survey.current().is_some_and(|c| {
            c.layout == Layout::Numbered || c.layout.description().is_some() && c.state.is_empty()
        }),
    })
}

/// Whether the last trainer, however it ended, had written the note or the pointer that a save may begin with, and no weights after it.
fn has_begun_next_save(setup: &Setup, current: &Checkpoint) -> bool {
    let (ledger, watched) = (setup.state.ledger(), disk::in_place(|| watched::span(&setup.state)));
    let is_unsent = |node: &Node| ledger.content(&node.path, node.stamp).is_none() && !files::is_log(node);
    let was_watched =
        |node: &Node| watched.as_ref().is_some_and(|watched| watched.contains(&node.stamp.ctime_ns));
    let mut leaves = current.members.iter().filter(|node| node.kind != NodeKind::Directory);
    current.awaits_weights && leaves.any(|node| is_unsent(node) && was_watched(node))
}

pub fn head(setup: &Setup, head: &Head) -> HeadFacts {
    HeadFacts {
        has_newest: head.newest.is_some(),
        is_named: head.newest_step().is_some(),
        finished: head.finished,
        has_seed: setup.settings().init_from.is_some(),
        prefer: setup.settings().prefer,
        is_at_barrier: false,
    }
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
    was_interrupted: bool,
) -> Result<(Local, Option<Commit>)> {
    let (view, ledger) = (writer.view(), setup.state.ledger());
    let was_seen_complete = completeness::was_seen(checkpoint, &ledger)
        || checkpoint.evidence.confirms() && !was_doubted(setup, writer, checkpoint).await?;
    let has_work = |difference: &Difference| {
        let has_fixed_notes = checkpoint.layout.is_snapshot() || checkpoint.layout == Layout::Numbered;
        if !has_fixed_notes || setup.is_push() || !files::holds_weights(&checkpoint.members) {
            return difference.news().next().is_some();
        }
        // What a launcher or a logger leaves beside the weights is no training, but a save may begin with its JSON.
        let may_be_torn = was_interrupted
            && (!was_seen_complete || checkpoint.awaits_weights)
            && difference.changed.iter().any(|node| !files::is_log(node));
        may_be_torn || files::holds_more_than_notes(difference.news())
    };
    let mut namesakes: Vec<_> = view
        .kept()
        .filter(|commit| commit.name == checkpoint.name && commit.standing != Standing::Pending)
        .collect();
    namesakes.sort_by_key(|commit| std::cmp::Reverse((view.head.is_newest(&commit.id), commit.sequence)));
    let mut is_incomplete = false;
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
        is_incomplete |= matches!(verdict, Verdict::Incomplete(_));
    }
    let local = match () {
        () if ledger.is_synced(&checkpoint.members) => match ledger.held.last() {
            Some(held) if holds_delta(&view, &ledger) && held.name == checkpoint.name => {
                Local::Work { was_seen_complete: true }
            }
            _ => Local::Published,
        },
        () if is_incomplete => Local::Nothing,
        () if checkpoint.step
            < view.by_series().newest_of(checkpoint.series()).and_then(|newest| newest.step) =>
        {
            Local::Behind
        }
        () => Local::Work { was_seen_complete: was_seen_complete && !checkpoint.awaits_weights },
    };
    Ok((local, None))
}

/// Whether a snapshot that looks like the saves before it is one that the last publisher stored as pending. That one had
/// watched the saves since the last commit, and so knew more of the trainer's habits than one look can show.
async fn was_doubted(setup: &Setup, writer: &Writer, checkpoint: &Checkpoint) -> Result<bool> {
    let view = writer.view();
    let is_in_doubt = |last: &&Commit| {
        last.standing == Standing::Pending
            && checkpoint.step.is_none()
            && checkpoint.evidence == Evidence::Precedent
    };
    let Some(pending) = view.kept().max_by_key(|commit| commit.sequence).filter(is_in_doubt) else {
        return Ok(false);
    };
    let compared = against(setup, writer, checkpoint, pending).await?;
    Ok(compared.is_some_and(|(difference, _)| difference.is_only_logs_and_folders()))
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
    let difference = compare::compare(&setup.repo.transfer, &setup.state, &pinned, &manifest).await?;
    let verdict = difference.verdict(&pinned, true);
    Ok(Some((difference, verdict)))
}

/// Whether a file is open for writing, or has changed within `settle`. Logs do not count, since one may be our own.
pub async fn is_being_written(setup: &Setup, tree: &LocalTree) -> Result<bool> {
    if setup.start == StartKind::BeforeTrainer {
        return Ok(false);
    }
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

pub async fn look(setup: &Setup, head: &Head) -> Result<Inspected> {
    let mut found = setup.inspector(head).look(TrainerFacts::default()).await?;
    found.survey.lead_with(head.newest.as_ref().and_then(Commit::series));
    Ok(found)
}

/// A look at a directory in which nothing is being written.
pub async fn look_at_rest(setup: &Setup, head: &Head) -> Result<Inspected> {
    let mut has_warned = false;
    loop {
        let found = look(setup, head).await?;
        if !is_being_written(setup, &found.tree).await? {
            return Ok(found);
        }
        await_writer(setup, &mut has_warned).await;
    }
}

pub async fn await_writer(setup: &Setup, has_warned: &mut bool) {
    if !std::mem::replace(has_warned, true) {
        let dir = &setup.state.dir;
        tracing::warn!(
            "{dir:?} needs a restore, but something is writing there; start the trainer only once ckpt-sync is ready"
        );
    }
    sleep(setup.settings().poll).await;
}
