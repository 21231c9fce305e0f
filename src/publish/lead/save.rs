//! Takes one pinned checkpoint through a commit: gather the other nodes' shares, plan, raise `.lock`, send, swap head,
//! and bring the plain keys up to it. A single node takes the same steps, and has nobody to wait for.

use std::convert::Infallible;
use std::future::pending;
use std::ops::ControlFlow;
use std::sync::Arc;
use std::time::Duration;

use futures::FutureExt;
use futures::future::maybe_done;
use tokio::time::{Instant, timeout};

use super::joint_delta::{JointDeltas, JointSave};
use super::judge::{self, News, Novelty};
use super::outcome::SaveOutcome;
use super::peers::Peers;
use super::prefix::HeldPrefix;
use super::shares::Shares;
use super::unconfirmed::{self, Unconfirmed};
use super::{deliveries, merge, progress};
use crate::disk::state_dir::StateDir;
use crate::disk::{blocking, scan};
use crate::error::{Error, Kind, Result, Tolerate};
use crate::layout::Checkpoint;
use crate::model::commit::Commit;
use crate::model::id::CommitId;
use crate::model::manifest::Manifest;
use crate::model::node::{Node, Stamp};
use crate::model::path::RelPath;
use crate::model::share::Order;
use crate::model::{keys, time};
use crate::publish::delta::chain::Deltas;
use crate::publish::find::pin::Pinned;
use crate::publish::find::scans::Scans;
use crate::publish::send::compare::Difference;
use crate::publish::send::plan::{Placement, Route, SendPlan};
use crate::publish::send::run_files::{Purpose, RunFilePlan};
use crate::publish::send::sender::{self, FileSender};
use crate::publish::send::write_once;
use crate::publish::setup::Setup;
use crate::repo::{CommitKind, Uploaded};
use crate::transfer::GoAhead;

/// How often an upload that a newer checkpoint waits for is checked for progress.
const BETWEEN_LOOKS: Duration = Duration::from_millis(500);

pub struct Saver {
    pub setup: Setup,
    pub scans: Arc<Scans>,
    pub prefix: HeldPrefix,
    pub peers: Peers,
    /// With `--delta`, the first is set where one node saves, and the second where several do.
    pub deltas: Option<Deltas>,
    pub joint_deltas: Option<JointDeltas>,
    /// The delta for whose sake an upload was given up. That happens once, or endless rewrites would stop all commits.
    pub gave_way_for: Option<CommitId>,
    pub unconfirmed: Unconfirmed,
}

#[derive(Clone, Copy)]
pub struct Save<'a> {
    pub pinned: &'a Arc<Pinned>,
    pub kind: CommitKind,
    /// A flush waits for it, so a change to a snapshot's logs counts too.
    pub with_logs: bool,
    /// The same checkpoint, if it has been committed as a delta.
    pub delta: Option<&'a Arc<Manifest>>,
}

impl Saver {
    pub async fn save(&mut self, save: Save<'_>) -> Result<SaveOutcome> {
        let (Save { pinned, kind, .. }, writer) = (save, &self.prefix.writer);
        let (shares, judged) = match Box::pin(self.peers.gather(writer, pinned, kind)).await? {
            ControlFlow::Continue(gathered) => gathered,
            ControlFlow::Break(outcome) => return Ok(outcome),
        };
        let Some(judged) = judged else {
            return Box::pin(self.save_shares(save, &shares, &pinned.checkpoint)).await;
        };
        let kind = if kind == CommitKind::Backlog {
            kind
        } else {
            judge::kind_at_size(&self.setup, &writer.view(), &judged, shares.bytes())
        };
        // The scanner knows only our own evidence, and so cannot say that this save is not safe.
        Ok(
            match (
                Box::pin(self.save_shares(Save { kind, ..save }, &shares, &judged)).await?,
                judged.evidence.doubt(),
            ) {
                (SaveOutcome::Done, Some(why)) if kind == CommitKind::Pending => {
                    SaveOutcome::Pending(why.into())
                }
                (outcome, _) => outcome,
            },
        )
    }

    /// The `checkpoint` is the one that is pinned, with the evidence of all its shares.
    async fn save_shares(
        &mut self,
        save: Save<'_>,
        shares: &Shares,
        checkpoint: &Checkpoint,
    ) -> Result<SaveOutcome> {
        let (Save { pinned, kind, with_logs, .. }, writer) = (save, &self.prefix.writer);
        let judged = match shares {
            Shares::Offered(_) => Novelty::News(News::default()),
            _ => Box::pin(judge::news(&self.setup, writer, pinned, kind, with_logs)).await?,
        };
        let judged = match (judged, shares) {
            // Our own files are only a part of that commit.
            (Novelty::Ends(SaveOutcome::Done), Shares::Amending(previous)) => {
                Novelty::Committed(previous.id.clone())
            }
            (judged, _) => judged,
        };
        let news = match judged {
            Novelty::News(news) => news,
            Novelty::Committed(id) => {
                return self.reconsider(&id, checkpoint).await.map(|()| SaveOutcome::Done);
            }
            Novelty::Ends(outcome) => return Ok(outcome),
        };
        let (started, is_progress, amends) = (Instant::now(), !news.is_only_notes, news.amends.clone());
        let (plan, order) = self.plan(save, shares, news);
        if let Some(path) = self.overwrites(&plan, shares, &order).await? {
            return Ok(SaveOutcome::Refused(self.setup.repo.written_once(&path)));
        }
        let joint_delta = match (shares, self.joint_deltas.as_mut().filter(|_| kind == CommitKind::Newest)) {
            (Shares::Offered(offered), Some(deltas)) => {
                let moment = self.scans.moment_of(&pinned.checkpoint);
                let joint = JointSave { pinned, checkpoint, moment, offered, order: &order };
                match deltas.send(&mut self.peers, &self.prefix.writer.fenced, joint).await? {
                    ControlFlow::Continue(delta) => delta,
                    ControlFlow::Break(outcome) => return Ok(outcome),
                }
            }
            _ => None,
        };
        let (save_or_copy, go_ahead) =
            (Save { delta: save.delta.or(joint_delta.as_ref()), ..save }, GoAhead::default());
        let sender = self.sender(save_or_copy).await?.held_until(go_ahead.clone());
        let fenced = self.prefix.writer.fenced.clone();
        // Followers want only the newest, and have a delta's files already.
        let is_awaited = kind == CommitKind::Newest && save_or_copy.delta.is_none();
        let mut sending =
            Box::pin(maybe_done(progress::send(&sender, &plan, is_awaited.then_some(&fenced), &go_ahead)));
        tokio::select! {
            biased;
            begun = self.prefix.begin(&plan.attempt, kind) => begun?,
            never = sending.as_mut().then(|()| pending::<Infallible>()) => match never {},
        }
        go_ahead.give();
        let own = async move {
            sending.as_mut().await;
            sending
                .as_mut()
                .take_output()
                .unwrap_or_else(|| Err(Error::new(Kind::Other, "the upload has no result")))
        };
        let manifest = match Box::pin(self.upload(save, own, &plan, shares, &order)).await? {
            ControlFlow::Continue(manifest) => manifest,
            ControlFlow::Break(outcome) => return Ok(outcome),
        };
        let mut manifest = Manifest { evidence: checkpoint.evidence.clone(), ..manifest };
        // These come last, so that a file which the trainer writes just after its signal is there by then.
        let run_files = Box::pin(self.run_files(save)).await?;
        Box::pin(run_files.send(&self.setup.repo, &sender, &plan.attempt, &mut manifest)).await?;
        let manifest = Box::pin(self.complete(checkpoint, manifest)).await?;
        if !manifest.evidence.confirms() {
            self.unconfirmed.note(&manifest.id, &pinned.checkpoint);
        }
        // Another node may have saved its share anew between two tries.
        let joint_delta = joint_delta.filter(|delta| delta.has_save_of(&manifest));
        let copy_of = save.delta.or(joint_delta.as_ref()).map(|delta| delta.id.clone());
        let uploaded = Uploaded {
            is_progress,
            amends,
            copy_of,
            repairs: self.same_checkpoint(&manifest),
            ..Uploaded::new(self.setup.settings(), Arc::new(manifest), kind)
        };
        let manifest = uploaded.manifest.clone();
        Box::pin(self.commit(&pinned.checkpoint, uploaded, sender, started)).await?;
        if let Some(deltas) = self.joint_deltas.as_mut().filter(|_| kind == CommitKind::Newest) {
            deltas.last.note(pinned, &manifest);
        }
        if matches!(kind, CommitKind::Newest | CommitKind::Beside) {
            run_files.remember(&self.setup.state, &manifest).await;
        }
        Ok(SaveOutcome::Done)
    }

    /// The commit that this directory has had with the very same files. It is sent again only if that commit is damaged.
    fn same_checkpoint(&self, manifest: &Manifest) -> Option<Commit> {
        let (view, ledger) = (self.prefix.writer.view(), self.setup.state.ledger());
        let held =
            ledger.held.iter().find(|held| held.name == manifest.name && held.has_files_of(manifest))?;
        view.kept().find(|commit| held.is(&commit.id)).cloned()
    }

    async fn run_files(&self, Save { pinned, kind, .. }: Save<'_>) -> Result<RunFilePlan> {
        let (writer, checkpoint) = (&self.prefix.writer, &pinned.checkpoint);
        let view = writer.view();
        let (purpose, base) = match kind {
            CommitKind::Backlog | CommitKind::Behind => (Purpose::Earlier, view.head.newest.as_ref()),
            CommitKind::Beside => (Purpose::Beside, view.by_series().newest_of(checkpoint.series())),
            CommitKind::Newest | CommitKind::Pending => (Purpose::Save, view.head.newest.as_ref()),
        };
        let may_pass_on = |base: &&Commit| {
            base.run_files.is_some()
                || !checkpoint.restless.is_empty()
                || base.step.is_none() && checkpoint.step.is_some()
        };
        let base = match base.filter(may_pass_on) {
            Some(base) => writer.inventory.sound_manifest(base).await?,
            None => None,
        };
        RunFilePlan::new(&self.setup, self.scans.moment_of(checkpoint), base, purpose).await
    }

    /// The bucket has the checkpoint already, perhaps with less evidence than there is now.
    async fn reconsider(&mut self, id: &CommitId, checkpoint: &Checkpoint) -> Result<()> {
        if self.prefix.writer.view().commit(id).is_none_or(|commit| commit.evidence.confirms()) {
            return Ok(());
        }
        if checkpoint.evidence.confirms() {
            Box::pin(unconfirmed::confirm(&self.setup, &mut self.prefix, id, checkpoint)).await?;
        } else {
            self.unconfirmed.note(id, checkpoint);
        }
        Ok(())
    }

    /// Which node sends each file, and how we send ours. The attempt lists the keys of all of them.
    fn plan(&self, Save { pinned, kind, .. }: Save, shares: &Shares, news: News) -> (SendPlan, Order) {
        let (checkpoint, transfer) = (&pinned.checkpoint, &self.setup.repo.transfer);
        let may_go_plain = self.prefix.writer.may_go_plain(&checkpoint.name, checkpoint.step, kind);
        let keeps_shares = self.joint_deltas.is_some() && kind == CommitKind::Newest;
        let order = Order { keeps_shares, ..Order::of(shares.offers(), may_go_plain) };
        let id = shares.call().map_or_else(CommitId::unique, |call| call.id.clone());
        let shortcuts =
            news.unchanged.into_iter().map(|(path, stored)| (path, Route::Unchanged(stored))).collect();
        let (may_be_ours, ledger) = (judge::is_ours(&self.setup, checkpoint), self.setup.state.ledger());
        let is_ours = |node: &Node| {
            if shares.call().is_some() { !ledger.was_at_barrier(node) } else { may_be_ours(node) }
        };
        let mut plan =
            SendPlan::new(transfer, pinned, id, Placement::of_full_commit(may_go_plain), shortcuts, is_ours);
        if let Shares::Offered(offered) = shares {
            offered.expect_in(&mut plan, &order, transfer);
        }
        (plan, order)
    }

    /// A write-once key that holds other bytes than some node is to send, and that is no leftover of ours.
    async fn overwrites(&self, plan: &SendPlan, shares: &Shares, order: &Order) -> Result<Option<RelPath>> {
        let inventory = &self.prefix.writer.inventory;
        let may_differ = |node: &Node| plan.sends(&node.path) && !inventory.is_leftover(&node.path);
        let own = write_once::overwrites(&self.setup.repo, &plan.pinned, may_differ).await?;
        let others = shares.of_peers().iter().flat_map(|(rank, offer)| {
            offer
                .overwrites
                .iter()
                .filter(|path| order.is_sent_by(*rank, path) && !inventory.is_leftover(path))
        });
        Ok(own.iter().chain(others).next().cloned())
    }

    /// It reuses the blocks of the newest commit, and of the files that the delta sent whole.
    async fn sender(&self, Save { pinned, delta, .. }: Save<'_>) -> Result<FileSender> {
        let (writer, transfer, mut earlier) = (&self.prefix.writer, &self.setup.repo.transfer, Vec::new());
        let head = &writer.view().head;
        if let Some(newest) =
            head.newest.as_ref().filter(|_| sender::may_reuse_blocks(transfer, &pinned.checkpoint))
        {
            earlier.extend(writer.inventory.manifest(newest).await.tolerate(Kind::Damaged)?);
            earlier.extend(delta.cloned());
        }
        FileSender::resuming(transfer, &self.setup.state, &pinned.checkpoint.name, head, &earlier).await
    }

    /// Returns the manifest once the bytes of every node are in the store.
    async fn upload(
        &mut self,
        save: Save<'_>,
        own: impl Future<Output = Result<Manifest>>,
        plan: &SendPlan,
        shares: &Shares,
        order: &Order,
    ) -> Result<ControlFlow<SaveOutcome, Manifest>> {
        let fenced = &self.prefix.writer.fenced;
        if let Shares::Offered(offered) = shares {
            return deliveries::collect(&mut self.peers, fenced, offered, order, plan, own).await;
        }
        // A delta's files are being rewritten, so the save before it is current again. The rewrite may end first.
        let view = fenced.view();
        let undone = view
            .head
            .delta_beyond(save.pinned.checkpoint.step)
            .filter(|_| save.kind == CommitKind::Newest && save.delta.is_none());
        let undone = undone.map(|last| last.id.clone());
        let own = tokio::select! {
            biased;
            sent = own => sent?,
            () = self.overtaken(save.pinned, undone.is_some() && undone != self.gave_way_for) => {
                self.gave_way_for = undone;
                return Ok(ControlFlow::Break(SaveOutcome::Overtaken));
            }
        };
        Ok(ControlFlow::Continue(match shares {
            Shares::Amending(previous) => merge::carry_over(own, previous),
            _ => own,
        }))
    }

    /// Resolves when a newer checkpoint is to take this upload's place: at once if it `gives_way`, and otherwise only
    /// when time is short. Nobody tells us how much is left. An upload that is nearly done costs the newer one little,
    /// and may be all that there is time for.
    async fn overtaken(&self, pinned: &Pinned, gives_way: bool) {
        if !gives_way {
            self.setup.hurry.cancelled().await;
        }
        let transfer = &self.setup.repo.transfer;
        let is_stuck = || transfer.longest_stall() >= self.setup.settings().stall_timeout / 6;
        let is_worth_it = |newer: u64| gives_way || transfer.bytes_left() > newer / 2 || is_stuck();
        while !self.scans.bytes_of_newer(pinned.fingerprint).is_some_and(is_worth_it) {
            let _ = timeout(BETWEEN_LOOKS, self.scans.changed()).await;
        }
    }

    /// Adds the resume marker that the trainer has removed, and what the integrations want.
    async fn complete(&self, checkpoint: &Checkpoint, mut manifest: Manifest) -> Result<Manifest> {
        let writer = &self.prefix.writer;
        if let Some((marker, newest)) = checkpoint.carries.as_ref().zip(writer.view().head.newest.as_ref())
            && let Some(before) = writer.inventory.manifest(newest).await.tolerate(Kind::Damaged)?
        {
            manifest.entries.extend(before.entries.iter().find(|entry| entry.path == *marker).cloned());
        }
        self.setup.repo.integrations.before_commit(&mut manifest);
        Ok(manifest)
    }

    async fn commit(
        &mut self,
        checkpoint: &Checkpoint,
        uploaded: Uploaded,
        sender: FileSender,
        started: Instant,
    ) -> Result<()> {
        let (&Uploaded { kind, is_progress, .. }, repo, view) =
            (&uploaded, self.setup.repo.clone(), self.prefix.writer.view());
        if view.head.finished && is_progress && kind == CommitKind::Newest {
            outdate_finished(&self.setup.state, checkpoint).await?;
        }
        // The upload may have taken long, and head must not say that all is safe once it has this commit.
        if kind == CommitKind::Newest {
            self.prefix.writer.fenced.lease.note_also(self.scans.saves_after(checkpoint));
        }
        let commit = self.prefix.commit(&uploaded).await?;
        if let Some(last) =
            view.head.delta_beyond(commit.step).filter(|_| self.prefix.writer.view().head.deltas.is_empty())
        {
            let (last, whole) = (&last.name, &commit.name);
            tracing::warn!(
                "withdrawing {last:?}, which reached the bucket only as a delta; the last whole save on the disk is {whole:?}"
            );
        }
        sender.forget().await;
        if kind == CommitKind::Newest {
            self.scans.establish(checkpoint.layout);
        }
        // The ledger would call the files of a pending commit safe.
        if kind != CommitKind::Pending {
            judge::remember(
                &self.setup,
                &uploaded.manifest,
                checkpoint,
                &Difference::default(),
                kind == CommitKind::Newest,
            )
            .await;
        }
        self.prefix.conclude(&uploaded).await?;
        repo.transfer.vitals.note_arrival(uploaded.manifest.bytes(), started.elapsed());
        if kind == CommitKind::Newest {
            repo.transfer.vitals.readings().waiting_since = self.scans.has_pinned().then(Instant::now);
        }
        let late = match kind {
            CommitKind::Newest | CommitKind::Beside => "",
            CommitKind::Backlog => ", an earlier checkpoint",
            CommitKind::Behind | CommitKind::Pending => ", but not as the newest",
        };
        let doubt =
            commit.evidence.doubt().map(|why| format!("; it is unconfirmed: {why}")).unwrap_or_default();
        tracing::info!(commit = %commit.id, "committed {:?}{late} ({}){doubt}", commit.name, uploaded.manifest.summary(started.elapsed()));
        Ok(())
    }
}

/// The trainer has gone on after its `.finished`, which counts again only once it is written anew.
async fn outdate_finished(state: &StateDir, checkpoint: &Checkpoint) -> Result<()> {
    let path = state.marker(keys::FINISHED);
    let marker = blocking(move || scan::inspect(&path)).await?.map(|marker| scan::stamp(&marker));
    let saved = checkpoint.nodes().map(|node| node.written_ns).max();
    let is_older = |marker: &Stamp| Some(time::to_steady(marker.mtime_ns.min(marker.ctime_ns))) < saved;
    let Some(marker) = marker.filter(is_older) else { return Ok(()) };
    state.record(|ledger| ledger.finished = Some(marker)).await
}
