//! `--delta`: commits each save as a delta first, also while a full upload runs. A full upload of anything that is not
//! in the chain keeps deltas out until it ends, so followers get an older save after a newer one only if the trainer has
//! destroyed the newer before its full copy.

mod base;
mod full;
mod plan;
mod send;

use std::convert::Infallible;
use std::sync::Arc;

use tokio::sync::{Mutex, OwnedMutexGuard};
use tokio_util::sync::CancellationToken;

use super::detect::Detector;
use super::pin::Pinned;
use crate::disk::state_dir::StateDir;
use crate::error::{Error, Kind, Result};
use crate::model::delta::LONGEST_CHAIN;
use crate::model::digest::Digest;
use crate::model::id::CommitId;
use crate::model::manifest::Manifest;
use crate::repo::{Fenced, Repo, Writer};
use base::{Base, Relation};

#[derive(Clone)]
pub struct Deltas {
    repo: Repo,
    lease: Fenced,
    state: Arc<StateDir>,
    /// From then on the link is for the full copy.
    hurry: CancellationToken,
    memory: Arc<Mutex<Memory>>,
}

#[derive(Default)]
struct Memory {
    base: Option<Base>,
    /// The last checkpoint of which no delta was made, and the base that it was tried on.
    declined: Option<(Digest, CommitId)>,
}

/// A checkpoint that is in the bucket as this delta.
struct Original {
    pinned: Arc<Pinned>,
    manifest: Arc<Manifest>,
}

/// What may become of a checkpoint's full upload.
enum Clearance {
    AsCopy(Original),
    /// No delta is made for as long as the value lives.
    Alone(OwnedMutexGuard<Memory>),
    /// It is no later save than the last delta, against whose full copy it must be judged.
    After,
    /// A later one has been committed as a delta, and is waiting.
    Overtaken,
}

/// Why a checkpoint gets no delta, where nothing has failed.
fn declined(why: impl Into<String>) -> Error {
    Error::new(Kind::Changed, why)
}

impl Deltas {
    pub fn new(writer: &Writer, state: Arc<StateDir>, hurry: CancellationToken) -> Self {
        Self {
            repo: writer.fenced.repo.clone(),
            lease: writer.fenced.clone(),
            state,
            hurry,
            memory: Arc::default(),
        }
    }

    /// Runs beside the publisher's loop.
    pub async fn serve(&self, detector: &Detector) -> Infallible {
        let mut pins = detector.pins();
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

    /// Sends its delta, if that is still to do.
    async fn clear(&self, pinned: &Arc<Pinned>) -> Clearance {
        let mut memory = self.memory.clone().lock_owned().await;
        let relation = self.consider(&mut memory, pinned).await;
        let view = self.lease.view();
        let in_chain = memory.base.as_ref().filter(|base| view.head.has_delta(&base.manifest.id));
        match (relation, in_chain, self.owed(&memory)) {
            (Relation::Earlier, ..) => Clearance::Overtaken,
            (Relation::Same, Some(base), _) => {
                Clearance::AsCopy(Original { pinned: pinned.clone(), manifest: base.manifest.clone() })
            }
            (Relation::NoSuccessor, _, Some(_)) => Clearance::After,
            _ => Clearance::Alone(memory),
        }
    }

    /// The last delta, if it has no full copy and one can be made.
    fn owed(&self, memory: &Memory) -> Option<Original> {
        let (view, base) = (self.lease.view(), memory.base.as_ref().filter(|base| !base.was_tried)?);
        view.head.ahead().last().filter(|last| last.commit.id == base.manifest.id)?;
        Some(Original { pinned: base.pinned.clone()?, manifest: base.manifest.clone() })
    }

    /// A failure costs followers time and nothing else: the full upload meets the same cause, and reports it.
    async fn consider(&self, memory: &mut Memory, pinned: &Arc<Pinned>) -> Relation {
        let name = &pinned.checkpoint.name;
        match Box::pin(self.advance(memory, pinned)).await {
            Ok(relation) => return relation,
            Err(error) if matches!(error.kind, Kind::Changed | Kind::LeaseHeld) => {
                tracing::info!("no delta for {name:?}: {error}")
            }
            Err(error) => tracing::warn!("no delta for {name:?}: {error}"),
        }
        Relation::Successor
    }

    async fn advance(&self, memory: &mut Memory, pinned: &Arc<Pinned>) -> Result<Relation> {
        let (relation, view) = (self.relate(memory, pinned).await?, self.lease.view());
        let Some(base) = memory.base.as_ref().filter(|_| relation == Relation::Successor) else {
            return Ok(relation);
        };
        // One place is for the delta that ties the chain to its full copy.
        if view.head.ahead().len() >= LONGEST_CHAIN - 1 {
            return Err(declined(format!("{} deltas are waiting for a full copy", LONGEST_CHAIN - 1)));
        }
        let trial = Some((pinned.fingerprint, base.manifest.id.clone()));
        if std::mem::replace(&mut memory.declined, trial.clone()) == trial {
            return Ok(relation);
        }
        if view.head.finished {
            return Err(declined("the run had finished"));
        }
        let sent = self.hurry.run_until_cancelled(self.send(base, pinned, &view.head)).await;
        let manifest = sent.ok_or_else(|| declined("we have been told to stop"))??;
        memory.base = Some(Base { manifest, pinned: Some(pinned.clone()), was_tried: false });
        Ok(Relation::Same)
    }
}
