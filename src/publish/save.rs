//! Takes one pinned checkpoint through a commit, if it is news.

use std::cell::LazyCell;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use tokio::time::{Instant, timeout};

use super::compare::{Difference, Verdict, compare};
use super::pin::Pinned;
use super::team::{self, Muster};
use super::upload::Upload;
use super::{Publisher, vet};
use crate::config::ReadyWhen;
use crate::disk::journal::Journal;
use crate::disk::ledger::{Held, Ledger};
use crate::disk::state_dir::StateDir;
use crate::disk::{blocking, scan};
use crate::error::{Error, Kind, Result, Tolerate};
use crate::layout::{Checkpoint, files};
use crate::model::commit::{Commit, Standing};
use crate::model::head::Head;
use crate::model::keys;
use crate::model::manifest::{Location, Manifest, Stored};
use crate::model::node::{Node, Stamp};
use crate::model::path::RelPath;
use crate::model::time::{self, Timestamp};
use crate::repo::{CommitKind, Uploaded, View};
use crate::transfer::{KnownBlocks, Transfer, Uploader};

/// How often an upload that a newer checkpoint waits for is checked for progress.
const BETWEEN_LOOKS: Duration = Duration::from_millis(500);

pub enum Outcome {
    Done,
    Unvouched(String),
    /// It would put other bytes under a write-once key.
    Refused(Error),
    /// A newer checkpoint took its place when time was short, or before it could send followers back.
    Overtaken,
    /// Another node's share has been lacking since then, and may yet come.
    Awaiting {
        why: String,
        since: Instant,
    },
}

/// What earlier attempts at the checkpoint have sent, unless a commit or a sweep has come since.
pub fn journal_of(state: &StateDir, transfer: &Transfer, name: &str, head: &Head) -> Arc<Journal> {
    let scope = format!("{:?}", (transfer.url.to_string(), name, head.sequence, head.sweeps));
    Arc::new(Journal::open(state, &scope))
}

/// The version of this checkpoint that a new save would replace.
pub fn namesake<'a>(view: &'a View, checkpoint: &Checkpoint) -> Option<&'a Commit> {
    let is_namesake = |c: &&Commit| {
        c.name == checkpoint.name && c.layout == checkpoint.layout.name() && c.standing != Standing::Damaged
    };
    let namesakes = view.commits.iter().filter(|commit| commit.is_current()).filter(is_namesake);
    namesakes.max_by_key(|commit| (commit.standing == Standing::Behind, commit.sequence))
}

/// Whether it is current only because what came after it has been deleted or is being rewritten.
pub fn is_no_new_save(checkpoint: &Checkpoint, role: CommitKind, ledger: &Ledger, view: &View) -> bool {
    let is_elected = checkpoint.layout.description().is_some() && checkpoint.step.is_some();
    let is_older =
        |base: &Held| checkpoint.files().all(|node| Timestamp::from_nanos(node.stamp.ctime_ns) < base.since);
    let is_remnant =
        is_elected && checkpoint.step == view.head.newest_step() && namesake(view, checkpoint).is_none();
    (role == CommitKind::Behind || is_remnant) && ledger.vouches_for(&checkpoint.members)
        || role == CommitKind::Behind
            && is_elected
            && checkpoint.state.is_empty()
            && ledger.held.last().is_some_and(is_older)
}

impl Publisher {
    /// `delta` is the same checkpoint, if it has been committed as one.
    pub(super) async fn save(
        &mut self,
        pinned: &Arc<Pinned>,
        role: CommitKind,
        with_logs: bool,
        delta: Option<&Manifest>,
    ) -> Result<Outcome> {
        let amended = match self.muster(pinned, role).await? {
            Muster::Ended(outcome) => return Ok(outcome),
            Muster::Amends(previous) => Some(previous),
            Muster::Alone => None,
        };
        let (checkpoint, view, ledger) = (&pinned.checkpoint, self.writer.view(), self.state.ledger());
        let (transfer, is_ours) = (self.writer.fenced.repo.transfer.clone(), self.speaks_for(checkpoint));
        let (mut difference, mut is_resave) = (Difference::default(), false);
        let known = view
            .commits
            .iter()
            .rev()
            .filter(|commit| commit.is_resumable() && commit.name == checkpoint.name)
            .take(1);
        let mut candidates: Vec<_> = namesake(&view, checkpoint)
            .into_iter()
            .chain(known.filter(|commit| commit.step.is_some()))
            .collect();
        candidates.dedup_by_key(|commit| &commit.id);
        for commit in candidates
            .into_iter()
            .filter(|commit| !self.writer.inventory.is_suspect(&commit.id))
            .collect::<Vec<_>>()
        {
            let Some(manifest) = self.writer.inventory.manifest(commit).await.tolerate(Kind::Damaged)? else {
                continue;
            };
            difference = compare(&transfer, &self.state, pinned, &manifest).await?;
            difference.changed.retain(&is_ours);
            difference.gained.retain(&is_ours);
            match difference.verdict(pinned, with_logs) {
                Verdict::Known => {
                    if difference.is_partial && with_logs && checkpoint.layout.is_snapshot() {
                        tracing::info!(
                            "a deletion alone makes no commit; the next save will leave the deleted files out"
                        );
                    }
                    self.remember(&manifest, pinned, Some(&difference), view.head.is_newest(&commit.id))
                        .await;
                    return Ok(Outcome::Done);
                }
                Verdict::Unvouched(why) => return Ok(Outcome::Unvouched(why)),
                Verdict::Save => is_resave = true,
            }
        }
        if role != CommitKind::Backlog && is_no_new_save(checkpoint, role, &ledger, &view) {
            return Ok(Outcome::Done);
        }
        if checkpoint.layout.is_snapshot() && role == CommitKind::Behind {
            return Err(super::restore::wrong_layout(&self.writer));
        }

        if difference.unchanged.is_empty()
            && checkpoint.layout.description().is_none()
            && vet::outlives_state(checkpoint, checkpoint.vouched()).is_some()
        {
            tracing::warn!(
                "files of {:?} are newer than its state file; taking that for a copy, not for a save that died",
                checkpoint.name
            );
        }

        if !is_resave {
            difference.unchanged = self.unchanged_shared_files(pinned).await?;
        }
        if let Some(refusal) = self.breaks_write_once(pinned, &difference.unchanged).await? {
            return Ok(Outcome::Refused(refusal));
        }
        let started = Instant::now();
        let uploader = Uploader::reusing(&transfer, self.known_blocks(checkpoint, delta).await?);
        // A log or a result that is written after the end does not open the run again.
        let is_saved = |node: &&Node| !checkpoint.attached.contains_key(&node.path);
        let is_progress = !is_resave || files::holds_more_than_notes(difference.news().filter(is_saved));
        let may_go_plain = self.writer.may_go_plain(&checkpoint.name, checkpoint.step, role);
        let upload = Upload::plan(&transfer, pinned.clone(), difference.unchanged, may_go_plain, is_ours);
        let journal = journal_of(&self.state, &transfer, &checkpoint.name, &view.head);
        (self.attempt, self.is_in_doubt) = (Some(upload.attempt.clone()), true);
        self.writer.begin(&upload.attempt, role).await?;
        // A delta's files are being rewritten, so the save before it is current again. The rewrite may end first.
        let undone =
            view.head.delta_beyond(checkpoint.step).filter(|_| role == CommitKind::Newest && delta.is_none());
        let undone = undone.map(|last| last.id.clone());
        let gives_way = undone.is_some() && undone != self.gave_way_for;
        let overtaken = async {
            if !gives_way {
                self.hurry.cancelled().await;
            }
            // Nobody tells us how much time is left. An upload that is nearly done costs the newer one little,
            // and may be all that there is time for.
            let is_stuck = || transfer.longest_stall() >= self.writer.fenced.repo.settings.stall_timeout / 6;
            let is_worth_it = |newer: u64| gives_way || transfer.bytes_left() > newer / 2 || is_stuck();
            while !self.detector.bytes_of_newer(pinned.fingerprint).is_some_and(is_worth_it) {
                let _ = timeout(BETWEEN_LOOKS, self.detector.changed()).await;
            }
        };
        let manifest = tokio::select! {
            biased;
            sent = upload.send(&transfer, &uploader, journal.clone()) => sent?,
            () = overtaken => {
                self.gave_way_for = undone;
                return Ok(Outcome::Overtaken);
            }
        };
        let manifest = match amended {
            Some(previous) => team::carry_over(manifest, &previous),
            None => manifest,
        };
        self.seal(manifest, pinned, (role, is_progress, delta), &journal, started).await
    }

    /// Commits a manifest whose bytes are all in the store.
    pub(super) async fn seal(
        &mut self,
        manifest: Manifest,
        pinned: &Pinned,
        (role, is_progress, delta): (CommitKind, bool, Option<&Manifest>),
        journal: &Journal,
        started: Instant,
    ) -> Result<Outcome> {
        let (checkpoint, view, transfer) =
            (&pinned.checkpoint, self.writer.view(), self.writer.fenced.repo.transfer.clone());
        let uploaded = Uploaded {
            manifest: Arc::new(self.add_extras(manifest, pinned).await?),
            kind: role,
            is_progress,
            ready: self.writer.fenced.repo.settings.ready_when == ReadyWhen::FirstCommit,
            copy_of: delta.map(|delta| delta.id.clone()),
        };
        if view.head.finished && is_progress && role == CommitKind::Newest {
            self.outdate_finished(checkpoint).await?;
        }
        let commit = self.writer.commit(&uploaded).await?;
        if let Some(last) =
            view.head.delta_beyond(commit.step).filter(|_| self.writer.view().head.deltas.is_empty())
        {
            tracing::warn!(
                "withdrawing {:?}, which reached the bucket only as a delta; the last whole save on the disk is {:?}",
                last.name,
                commit.name
            );
        }
        journal.clear();
        self.attempt = None;
        self.detector.establish(checkpoint.layout);
        self.remember(&uploaded.manifest, pinned, None, role == CommitKind::Newest).await;
        self.writer.conclude(&uploaded).await?;
        self.is_in_doubt = false;
        transfer.vitals.note_arrival(uploaded.manifest.bytes(), started.elapsed());
        if role == CommitKind::Newest {
            transfer.vitals.readings().waiting_since = self.detector.has_pinned().then(Instant::now);
        }
        let late = match role {
            CommitKind::Newest => "",
            CommitKind::Backlog => ", an earlier checkpoint",
            CommitKind::Behind => ", but not as the newest",
        };
        tracing::info!(commit = %commit.id, "committed {:?}{late} ({})", commit.name, uploaded.manifest.summary(started.elapsed()));
        Ok(Outcome::Done)
    }

    /// Whether a file is ours to commit. Node 0 may have restored another node's, which that has since saved again.
    fn speaks_for<'a>(&self, checkpoint: &'a Checkpoint) -> impl Fn(&Node) -> bool + use<'a> {
        let (ledger, has_shares) = (self.state.ledger(), self.writer.fenced.repo.settings.has_shares());
        move |node| {
            let is_found = ledger.seat.as_ref().is_some_and(|seat| has_shares && seat.has_found(node));
            !is_found || checkpoint.shared.contains(&node.path)
        }
    }

    /// The blocks of the newest commit, and of the files that the delta sent whole.
    async fn known_blocks(
        &self,
        checkpoint: &Checkpoint,
        delta: Option<&Manifest>,
    ) -> Result<KnownBlocks<String>> {
        let (view, transfer, mut known_blocks) =
            (self.writer.view(), &self.writer.fenced.repo.transfer, KnownBlocks::default());
        let may_gain = transfer.can_reuse_keys()
            && checkpoint.files().any(|node| transfer.is_worth_reusing(node.stamp.size));
        let Some(newest) = view.head.newest.as_ref().filter(|_| may_gain) else { return Ok(known_blocks) };
        let manifest = self.writer.inventory.manifest(newest).await.tolerate(Kind::Damaged)?;
        for (entry, stored) in manifest.as_deref().into_iter().chain(delta).flat_map(Manifest::data_files) {
            if let Some(key) = stored.key(&entry.path).filter(|_| transfer.is_worth_reusing(stored.sums.size))
            {
                known_blocks.add(key, &stored.sums);
            }
        }
        Ok(known_blocks)
    }

    /// The fixed names that the newest commit already has, such as a `best.ckpt` that is still the best.
    async fn unchanged_shared_files(&self, pinned: &Arc<Pinned>) -> Result<BTreeMap<RelPath, Stored>> {
        let (view, shared) = (self.writer.view(), &pinned.checkpoint.shared);
        let newest = view
            .head
            .newest
            .as_ref()
            .filter(|newest| !shared.is_empty() && !self.writer.inventory.is_suspect(&newest.id));
        let Some(newest) = newest else { return Ok(BTreeMap::new()) };
        let Some(manifest) = self.writer.inventory.manifest(newest).await.tolerate(Kind::Damaged)? else {
            return Ok(BTreeMap::new());
        };
        let mut unchanged =
            compare(&self.writer.fenced.repo.transfer, &self.state, pinned, &manifest).await?.unchanged;
        unchanged
            .retain(|path, stored| newest.shares && shared.contains(path) && stored.at != Location::Plain);
        Ok(unchanged)
    }

    /// The trainer has gone on after its `.finished`, which counts again only once it is written anew.
    async fn outdate_finished(&self, checkpoint: &Checkpoint) -> Result<()> {
        let path = self.state.marker(keys::FINISHED);
        let marker = blocking(move || scan::inspect(&path)).await?.map(|marker| scan::stamp(&marker));
        let saved = checkpoint.nodes().map(|node| node.written_ns).max();
        let is_older = |marker: &Stamp| Some(time::to_steady(marker.mtime_ns.min(marker.ctime_ns))) < saved;
        let Some(marker) = marker.filter(is_older) else { return Ok(()) };
        self.state.record(|ledger| ledger.finished = Some(marker)).await
    }

    /// The files on disk that are known to be the commit's.
    fn held_of(&self, manifest: &Manifest, checkpoint: &Checkpoint, difference: Option<&Difference>) -> Held {
        let news: BTreeSet<_> =
            difference.into_iter().flat_map(Difference::news).map(|node| &node.path).collect();
        let (is_ours, ledger) = (self.speaks_for(checkpoint), self.state.ledger());
        let entries = LazyCell::new(|| manifest.by_path());
        let is_known = |node: &Node| {
            let stored = entries.get(&node.path).and_then(|entry| entry.file());
            stored
                .is_some_and(|stored| ledger.content(&node.path, node.stamp) == Some(stored.sums.identity()))
        };
        let is_same = |node: &&Node| !news.contains(&node.path) && (is_ours(node) || is_known(node));
        let stamps: BTreeMap<_, _> =
            checkpoint.nodes().filter(is_same).map(|node| (&node.path, node.stamp)).collect();
        Held::new(manifest, |path| stamps.get(path).copied())
    }

    /// A ledger that cannot be written costs only time later, so it stops no commit.
    async fn remember(
        &self,
        manifest: &Manifest,
        pinned: &Pinned,
        difference: Option<&Difference>,
        is_newest: bool,
    ) {
        let held = self.held_of(manifest, &pinned.checkpoint, difference);
        let recorded: Result<(), Error> = self
            .state
            .record(|ledger| {
                if ledger.held.iter().any(|known| known.commit == held.commit && known.paths == held.paths) {
                    return;
                }
                ledger.hold(held, is_newest);
            })
            .await;
        if let Err(error) = recorded {
            tracing::warn!("{error}");
        }
    }
}
