//! The version that the next delta is made against. Its files are held open or copied, so rotation cannot take them;
//! after a restart they are looked for on the disk, and count only if their bytes are the commit's.

use std::sync::Arc;

use super::{Deltas, Memory};
use crate::disk::open_file::OpenFile;
use crate::disk::state_dir::StateDir;
use crate::error::Result;
use crate::model::manifest::{Manifest, Stored};
use crate::model::path::RelPath;
use crate::model::retention;
use crate::publish::compare::{Verdict, compare};
use crate::publish::pin::Pinned;
use crate::publish::save::namesake;

#[derive(Clone)]
pub struct Base {
    pub manifest: Arc<Manifest>,
    pub pinned: Option<Arc<Pinned>>,
    /// Whether its full upload has come to nothing.
    pub was_tried: bool,
}

/// How a checkpoint stands to the end of the chain.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Relation {
    Same,
    /// A later save, and a complete one.
    Successor,
    /// Anything that only the full upload's rules can judge: a part of it, a lower step, a change to logs.
    NoSuccessor,
    /// It was pinned before.
    Earlier,
}

impl Base {
    /// Blocks. `None` if it is gone or has been rewritten.
    pub fn open(&self, state: &StateDir, path: &RelPath) -> Option<Arc<OpenFile>> {
        let file = match &self.pinned {
            Some(pinned) => pinned.open(pinned.member(path).filter(|_| pinned.holds(path))?),
            None => OpenFile::open_any(&path.under(&state.dir))
                .and_then(|file| Ok(state.room.hold(file.inside(&state.dir)?))),
        };
        file.ok().filter(|file| file.check_closed().is_ok())
    }

    /// Blocks, and may read all of the file.
    pub fn vouches_for(&self, state: &StateDir, path: &RelPath, stored: &Stored, file: &OpenFile) -> bool {
        self.pinned.is_some()
            || state.ledger().content(path, file.stamp()) == Some(stored.sums.identity())
            || file.matches(&stored.sums).unwrap_or(false)
    }
}

impl Deltas {
    /// Also brings `memory.base` up to date with head.
    pub(super) async fn relate(&self, memory: &mut Memory, pinned: &Arc<Pinned>) -> Result<Relation> {
        let (view, checkpoint) = (self.lease.view(), &pinned.checkpoint);
        memory.base.take_if(|base| view.head.chain_end().is_none_or(|end| end.id != base.manifest.id));
        let Some(end) = view.head.chain_end() else { return Ok(Relation::NoSuccessor) };
        let base = match &mut memory.base {
            Some(base) => base,
            vacant => {
                let manifest = self.repo.delta_manifest(end).await?;
                vacant.insert(Base { manifest, pinned: None, was_tried: false })
            }
        };
        match &base.pinned {
            Some(held) if held.fingerprint == pinned.fingerprint => return Ok(Relation::Same),
            Some(held) if held.ticket > pinned.ticket => return Ok(Relation::Earlier),
            _ => {}
        }
        if checkpoint.layout.name() != end.layout || checkpoint.step < end.step {
            return Ok(Relation::NoSuccessor);
        }
        let is_successor = if checkpoint.name == end.name {
            let difference = compare(&self.repo.transfer, &self.state, pinned, &base.manifest).await?;
            if difference.news().next().is_none() && !difference.is_partial && checkpoint.step == end.step {
                base.pinned = Some(pinned.clone());
                return Ok(Relation::Same);
            }
            matches!(difference.verdict(pinned, false), Verdict::Save)
        } else {
            end.step.is_some() && checkpoint.step > end.step && namesake(&view, checkpoint).is_none()
        };
        let is_halted = retention::is_halted(&view.commits, &view.head);
        Ok(if is_successor && !is_halted { Relation::Successor } else { Relation::NoSuccessor })
    }
}
