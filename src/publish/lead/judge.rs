//! Whether a pinned checkpoint is news to the bucket, and which of its files are. It writes only to the ledger.

use std::cell::LazyCell;
use std::collections::{BTreeMap, BTreeSet};
use std::ops::ControlFlow;
use std::sync::Arc;

use super::outcome::SaveOutcome;
use crate::disk::ledger::{Held, Ledger};
use crate::error::Result;
use crate::layout::{Checkpoint, files};
use crate::model::manifest::{Location, Manifest, Stored};
use crate::model::node::Node;
use crate::model::path::RelPath;
use crate::model::time::Timestamp;
use crate::publish::find::completeness;
use crate::publish::find::pin::Pinned;
use crate::publish::send::compare::{self, Difference, Verdict};
use crate::publish::setup::Setup;
use crate::repo::{CommitKind, View, Writer};

/// A checkpoint that is to be committed.
#[derive(Default)]
pub struct News {
    /// The files whose bytes an earlier commit has.
    pub unchanged: BTreeMap<RelPath, Stored>,
    /// Only a log or a result has been added to a committed checkpoint. That does not withdraw `.finished`.
    pub is_only_notes: bool,
}

/// Whether a file is ours to commit. The leader may have restored another node's, which that has since saved again.
pub fn is_ours<'a>(setup: &Setup, checkpoint: &'a Checkpoint) -> impl Fn(&Node) -> bool + use<'a> {
    let (ledger, has_shares) = (setup.state.ledger(), setup.settings().has_shares());
    move |node| !(has_shares && ledger.was_at_barrier(node)) || checkpoint.shared.contains(&node.path)
}

/// Whether it is current only because what came after it has been deleted or is being rewritten.
pub fn is_no_new_save(checkpoint: &Checkpoint, kind: CommitKind, ledger: &Ledger, view: &View) -> bool {
    let is_elected = checkpoint.layout.description().is_some() && checkpoint.step.is_some();
    let is_older =
        |base: &Held| checkpoint.files().all(|node| Timestamp::from_nanos(node.stamp.ctime_ns) < base.since);
    let is_remnant = is_elected
        && checkpoint.step == view.head.newest_step()
        && compare::namesake(view, checkpoint).is_none();
    (kind == CommitKind::Behind || is_remnant) && ledger.is_synced(&checkpoint.members)
        || kind == CommitKind::Behind
            && is_elected
            && checkpoint.state.is_empty()
            && ledger.held.last().is_some_and(is_older)
}

/// `with_logs` makes a change to a snapshot's logs alone news.
pub async fn news(
    setup: &Setup,
    writer: &Writer,
    pinned: &Arc<Pinned>,
    kind: CommitKind,
    with_logs: bool,
) -> Result<ControlFlow<SaveOutcome, News>> {
    let (checkpoint, view, ledger) = (&pinned.checkpoint, writer.view(), setup.state.ledger());
    let is_ours = is_ours(setup, checkpoint);
    let latest_version =
        view.commits.iter().rfind(|commit| commit.is_resumable() && commit.name == checkpoint.name);
    let mut versions: Vec<_> = compare::namesake(&view, checkpoint)
        .into_iter()
        .chain(latest_version.filter(|commit| commit.step.is_some()))
        .collect();
    versions.dedup_by_key(|commit| &commit.id);
    let mut resaved = None;
    for commit in versions {
        let Some(manifest) = writer.inventory.sound_manifest(commit).await? else { continue };
        let mut difference = compare::compare(&setup.repo.transfer, &setup.state, pinned, &manifest).await?;
        difference.changed.retain(&is_ours);
        difference.gained.retain(&is_ours);
        match difference.verdict(pinned, with_logs) {
            Verdict::Known => {
                if difference.is_partial && with_logs && checkpoint.layout.is_snapshot() {
                    tracing::info!(
                        "a deletion alone makes no commit; the next save will leave the deleted files out"
                    );
                }
                remember(setup, &manifest, checkpoint, &difference, view.head.is_newest(&commit.id)).await;
                return Ok(ControlFlow::Break(SaveOutcome::Done));
            }
            Verdict::Incomplete(why) => return Ok(ControlFlow::Break(SaveOutcome::Incomplete(why))),
            Verdict::Save => resaved = Some(difference),
        }
    }
    if kind != CommitKind::Backlog && is_no_new_save(checkpoint, kind, &ledger, &view) {
        return Ok(ControlFlow::Break(SaveOutcome::Done));
    }
    if checkpoint.layout.is_snapshot() && kind == CommitKind::Behind {
        return Err(setup.repo.has_numbered_checkpoints());
    }
    if resaved.as_ref().is_none_or(|difference| difference.unchanged.is_empty())
        && checkpoint.layout.description().is_none()
        && completeness::written_after_state(checkpoint, checkpoint.final_files()).is_some()
    {
        let name = &checkpoint.name;
        tracing::warn!(
            "files of {name:?} are newer than its state file; taking that for a copy, not for a save that died"
        );
    }
    let is_saved = |node: &&Node| !checkpoint.attached.contains_key(&node.path);
    Ok(ControlFlow::Continue(match resaved {
        Some(difference) => News {
            is_only_notes: !files::holds_more_than_notes(difference.news().filter(is_saved)),
            unchanged: difference.unchanged,
        },
        None => {
            News { unchanged: unchanged_shared_files(setup, writer, pinned).await?, is_only_notes: false }
        }
    }))
}

/// The fixed names that the newest commit already has, such as a `best.ckpt` that is still the best.
async fn unchanged_shared_files(
    setup: &Setup,
    writer: &Writer,
    pinned: &Arc<Pinned>,
) -> Result<BTreeMap<RelPath, Stored>> {
    let (view, shared) = (writer.view(), &pinned.checkpoint.shared);
    let Some(newest) = view.head.newest.as_ref().filter(|newest| newest.shares && !shared.is_empty()) else {
        return Ok(BTreeMap::new());
    };
    let Some(manifest) = writer.inventory.sound_manifest(newest).await? else { return Ok(BTreeMap::new()) };
    let mut unchanged =
        compare::compare(&setup.repo.transfer, &setup.state, pinned, &manifest).await?.unchanged;
    unchanged.retain(|path, stored| shared.contains(path) && stored.at != Location::Plain);
    Ok(unchanged)
}

/// Notes which files on disk are the commit's. A ledger that cannot be written costs only time later, so it stops no commit.
pub async fn remember(
    setup: &Setup,
    manifest: &Manifest,
    checkpoint: &Checkpoint,
    difference: &Difference,
    is_newest: bool,
) {
    let news: BTreeSet<_> = difference.news().map(|node| &node.path).collect();
    let (is_ours, ledger) = (is_ours(setup, checkpoint), setup.state.ledger());
    let entries = LazyCell::new(|| manifest.by_path());
    let is_known = |node: &Node| {
        let stored = entries.get(&node.path).and_then(|entry| entry.file());
        stored.is_some_and(|stored| ledger.content(&node.path, node.stamp) == Some(stored.sums.identity()))
    };
    let is_same = |node: &&Node| !news.contains(&node.path) && (is_ours(node) || is_known(node));
    let stamps: BTreeMap<_, _> =
        checkpoint.nodes().filter(is_same).map(|node| (&node.path, node.stamp)).collect();
    let held = Held::new(manifest, |path| stamps.get(path).copied());
    if !ledger.held.iter().any(|known| known.commit == held.commit && known.paths == held.paths) {
        let recorded = setup.state.record(|ledger| ledger.hold(held, is_newest)).await;
        recorded.unwrap_or_else(|error| tracing::warn!("{error}"));
    }
}
