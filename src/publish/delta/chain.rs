//! `--delta`: commits each save as a delta first, also while a full upload runs. A full upload of anything that is not
//! in the chain keeps deltas out until it ends, so followers get an older save after a newer one only if the trainer has
//! destroyed the newer before its full copy.

use std::convert::Infallible;
use std::sync::Arc;

use bytesize::ByteSize;
use tokio::sync::{Mutex, OwnedMutexGuard};
use tokio::time::Instant;

use super::base::{Base, Relation};
use super::plan;
use crate::error::{Kind, Result};
use crate::model::delta::LONGEST_CHAIN;
use crate::model::digest::Digest;
use crate::model::head::Head;
use crate::model::id::CommitId;
use crate::model::manifest::Manifest;
use crate::model::{habits, retention, series_id};
use crate::publish::find::moments::Moment;
use crate::publish::find::pin::Pinned;
use crate::publish::find::scans::Scans;
use crate::publish::send::compare::{self, Verdict};
use crate::publish::send::plan::{Placement, SendPlan};
use crate::publish::send::run_files::{Purpose, RunFilePlan};
use crate::publish::send::sender::FileSender;
use crate::publish::send::write_once;
use crate::publish::setup::Setup;
use crate::repo::{Attempt, Fenced, attempt, commit_delta};

#[derive(Clone)]
pub struct Deltas {
    setup: Setup,
    scans: Arc<Scans>,
    fenced: Fenced,
    memory: Arc<Mutex<ChainEnd>>,
}

#[derive(Default)]
pub struct ChainEnd {
    base: Option<Base>,
    /// The last checkpoint of which no delta was made, and the base that it was tried on.
    declined: Option<(Digest, CommitId)>,
}

/// A checkpoint that is in the bucket as this delta.
pub struct Original {
    pub pinned: Arc<Pinned>,
    pub manifest: Arc<Manifest>,
}

/// What may become of a checkpoint's full upload.
pub enum FullUpload {
    AsCopy(Original),
    /// No delta is made for as long as the value lives.
    Alone(OwnedMutexGuard<ChainEnd>),
    /// It is not a later save than the last delta. It waits for that delta's full copy, and is then compared with it.
    After,
    /// A later one has been committed as a delta, and is waiting.
    Overtaken,
}

/// A delta whose checkpoint is in the store, and whose run files have yet to follow.
pub struct SentDelta<'a> {
    pub manifest: Manifest,
    pub moment: Option<Arc<Moment>>,
    pub base: &'a Base,
    pub sender: &'a FileSender,
    pub attempt: &'a Attempt,
    pub started: Instant,
}

impl SentDelta<'_> {
    /// `None` if the chain has another end than in `seen`.
    pub async fn commit(self, setup: &Setup, fenced: &Fenced, seen: &Head) -> Result<Option<Arc<Manifest>>> {
        let (Self { mut manifest, moment, base, sender, attempt, started }, repo) = (self, &setup.repo);
        let run_files = RunFilePlan::new(setup, moment, Some(base.manifest.clone()), Purpose::Delta).await?;
        run_files.send(repo, sender, attempt, &mut manifest).await?;
        repo.integrations.before_commit(&mut manifest);
        let manifest = Arc::new(manifest);
        let Some(delta) = commit_delta(fenced, seen, &manifest).await? else { return Ok(None) };
        repo.transfer.vitals.deltas.add(1);
        let (bytes, summary) = (ByteSize(delta.stored_bytes), manifest.summary(started.elapsed()));
        tracing::info!(commit = %manifest.id, "committed {:?} as a delta of {bytes} ({summary})", manifest.name);
        Ok(Some(manifest))
    }
}

impl Deltas {
    pub fn new(setup: &Setup, scans: &Arc<Scans>, fenced: &Fenced) -> Self {
        Self { setup: setup.clone(), scans: scans.clone(), fenced: fenced.clone(), memory: Arc::default() }
    }

    /// Runs beside the publisher's loop.
    pub async fn serve(&self) -> Infallible {
        let mut pins = self.scans.pins();
        while pins.changed().await.is_ok() {
            let mut memory = self.memory.lock().await;
            let pinned = pins.borrow_and_update().upgrade();
            if let Some(pinned) = pinned {
                self.consider(&mut memory, &pinned).await;
            }
        }
        std::future::pending().await
    }

    /// Keeps deltas out for as long as the value lives. `None` while one is under way.
    pub fn try_pause(&self) -> Option<impl Drop + use<>> {
        self.memory.clone().try_lock_owned().ok()
    }

    /// Like `try_pause`, but it waits for a delta that is under way.
    pub async fn pause(&self) -> impl Drop + use<> {
        self.memory.clone().lock_owned().await
    }

    /// Sends its delta, if that is still to do.
    pub async fn before_full_upload(&self, pinned: &Arc<Pinned>) -> FullUpload {
        let mut memory = self.memory.clone().lock_owned().await;
        let relation = self.consider(&mut memory, pinned).await;
        let view = self.fenced.view();
        let in_chain = memory.base.as_ref().filter(|base| view.head.has_delta(&base.manifest.id));
        match (relation, in_chain, self.owed(&memory)) {
            (Relation::Earlier, ..) => FullUpload::Overtaken,
            (Relation::Same, Some(base), _) => {
                FullUpload::AsCopy(Original { pinned: pinned.clone(), manifest: base.manifest.clone() })
            }
            (Relation::NoSuccessor, _, Some(_)) => FullUpload::After,
            _ => FullUpload::Alone(memory),
        }
    }

    /// The last delta, if it has no full copy and one can be made.
    fn owed(&self, memory: &ChainEnd) -> Option<Original> {
        let (view, base) = (self.fenced.view(), memory.base.as_ref().filter(|base| !base.was_tried)?);
        view.head.ahead().last().filter(|last| last.commit.id == base.manifest.id)?;
        Some(Original { pinned: base.pinned.clone()?, manifest: base.manifest.clone() })
    }

    /// Also brings `memory.base` up to date with head.
    pub async fn relate(&self, memory: &mut ChainEnd, pinned: &Arc<Pinned>) -> Result<Relation> {
        let (view, checkpoint) = (self.fenced.view(), &pinned.checkpoint);
        memory.base.take_if(|base| view.head.chain_end().is_none_or(|end| end.id != base.manifest.id));
        let Some(end) = view.head.chain_end() else { return Ok(Relation::NoSuccessor) };
        let base = match &mut memory.base {
            Some(base) => base,
            vacant => {
                let manifest = self.setup.repo.delta_manifest(end).await?;
                vacant.insert(Base { manifest, pinned: None, was_tried: false })
            }
        };
        match &base.pinned {
            Some(held) if held.fingerprint == pinned.fingerprint => return Ok(Relation::Same),
            Some(held) if held.ticket > pinned.ticket => return Ok(Relation::Earlier),
            _ => {}
        }
        let is_behind =
            checkpoint.step < end.step || habits::has_gone_back(&checkpoint.counters, &end.counters);
        let is_apart =
            checkpoint.layout.name() != end.layout || series_id::are_apart(checkpoint.series(), end.series());
        if is_apart || is_behind {
            return Ok(Relation::NoSuccessor);
        }
        let is_successor = if checkpoint.name == end.name {
            let difference =
                compare::compare(&self.setup.repo.transfer, &self.setup.state, pinned, &base.manifest)
                    .await?;
            if difference.news().next().is_none() && !difference.is_partial && checkpoint.step == end.step {
                base.pinned = Some(pinned.clone());
                return Ok(Relation::Same);
            }
            matches!(difference.verdict(pinned, false), Verdict::Save)
        } else {
            end.step.is_some() && checkpoint.step > end.step && compare::namesake(&view, checkpoint).is_none()
        };
        let is_halted = retention::halt(&view.commits, &view.head).is_some();
        let may_go_ahead = is_successor && !is_halted && checkpoint.evidence.confirms();
        Ok(if may_go_ahead { Relation::Successor } else { Relation::NoSuccessor })
    }

    /// A failure costs followers time and nothing else: the full upload meets the same cause, and reports it.
    async fn consider(&self, memory: &mut ChainEnd, pinned: &Arc<Pinned>) -> Relation {
        let name = &pinned.checkpoint.name;
        match Box::pin(self.advance(memory, pinned)).await {
            Ok(Ok(relation)) => return relation,
            Ok(Err(why)) => tracing::info!("no delta for {name:?}: {why}"),
            Err(error) if matches!(error.kind, Kind::Changed | Kind::LeaseHeld) => {
                tracing::info!("no delta for {name:?}: {error}")
            }
            Err(error) => tracing::warn!("no delta for {name:?}: {error}"),
        }
        Relation::Successor
    }

    /// Commits a successor as a delta, or says why it gets none.
    async fn advance(&self, memory: &mut ChainEnd, pinned: &Arc<Pinned>) -> Result<Result<Relation, String>> {
        let (relation, view) = (self.relate(memory, pinned).await?, self.fenced.view());
        let Some(base) = memory.base.as_ref().filter(|_| relation == Relation::Successor) else {
            return Ok(Ok(relation));
        };
        // One place is for the delta that ties the chain to its full copy.
        if view.head.ahead().len() >= LONGEST_CHAIN - 1 {
            return Ok(Err(format!("{} deltas are waiting for a full copy", LONGEST_CHAIN - 1)));
        }
        let trial = Some((pinned.fingerprint, base.manifest.id.clone()));
        if std::mem::replace(&mut memory.declined, trial.clone()) == trial {
            return Ok(Ok(relation));
        }
        if let Some(why) = self.obstacle(pinned, &view.head).await? {
            return Ok(Err(why.into()));
        }
        // Once time is short, the link is for the full copy.
        let sent = self.setup.hurry.run_until_cancelled(self.send(base, pinned, &view.head)).await;
        Ok(sent.unwrap_or(Ok(Err("we have been told to stop".into())))?.map(|manifest| {
            memory.base = Some(Base { manifest, pinned: Some(pinned.clone()), was_tried: false });
            Relation::Same
        }))
    }

    async fn obstacle(&self, pinned: &Pinned, head: &Head) -> Result<Option<&'static str>> {
        let obstacles = [
            (head.finished, "the run had finished"),
            (pinned.checkpoint.carries.is_some(), "its trainer has removed the resume marker"),
            (!self.setup.state.is_writable(), "the state directory is read-only"),
        ];
        if let Some((_, why)) = obstacles.into_iter().find(|(holds, _)| *holds) {
            return Ok(Some(why));
        }
        // Only the full upload can tell a key that holds the same bytes, or a leftover of ours.
        for node in write_once::guarded(&self.setup.repo, pinned) {
            if self.setup.repo.transfer.stat(node.path.as_str()).await?.is_some() {
                return Ok(Some("one of its write-once keys exists"));
            }
        }
        Ok(None)
    }

    async fn send(
        &self,
        base: &Base,
        pinned: &Arc<Pinned>,
        seen: &Head,
    ) -> Result<Result<Arc<Manifest>, String>> {
        let (Setup { repo, state, .. }, started) = (&self.setup, Instant::now());
        let shortcuts = match plan::shortcuts(&repo.transfer, state, base, pinned).await? {
            Ok(shortcuts) => shortcuts,
            Err(why) => return Ok(Err(why)),
        };
        let transfer = repo.transfer.urgent();
        let plan =
            SendPlan::new(&transfer, pinned, CommitId::unique(), Placement::Delta, shortcuts, |_| true);
        attempt::announce(repo, &plan.attempt).await?;
        let committed = async {
            let sender = FileSender::new(&transfer, state);
            let (manifest, moment) = (sender.send(&plan).await?, self.scans.moment_of(&pinned.checkpoint));
            let sent = SentDelta { manifest, moment, base, sender: &sender, attempt: &plan.attempt, started };
            sent.commit(&self.setup, &self.fenced, seen).await
        };
        match committed.await {
            Err(error) if error.kind == Kind::LeaseHeld => {
                attempt::announce(repo, &plan.attempt).await.and(Err(error))
            }
            committed => Ok(committed?.ok_or("head has moved on".into())),
        }
    }

    /// The last delta, if it is to get a full copy.
    pub async fn awaiting_full_copy(&self) -> Option<Original> {
        self.owed(&*self.memory.lock().await)
    }

    /// If that delta is still waiting for its full copy, it now never gets one. `withdraw` runs first, with deltas kept out.
    pub async fn give_up_on(&self, id: &CommitId, withdraw: impl Future<Output = Result<()>>) -> Result<()> {
        let mut memory = self.memory.lock().await;
        if self.owed(&memory).is_some_and(|owed| owed.manifest.id == *id) {
            withdraw.await?;
            memory.base.iter_mut().for_each(|base| base.was_tried = true);
        }
        Ok(())
    }
}
