//! The version that the next delta is made against. Its files are held open or copied, so rotation cannot take them;
//! after a restart they are looked for on the disk, and count only if their bytes are the commit's.

use std::sync::Arc;

use crate::disk::open_file::OpenFile;
use crate::disk::state_dir::StateDir;
use crate::error::Result;
use crate::model::commit::Commit;
use crate::model::id::CommitId;
use crate::model::manifest::{Manifest, Stored};
use crate::model::path::RelPath;
use crate::publish::find::pin::Pinned;
use crate::repo::Repo;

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
    /// It was pinned before the base was.
    Earlier,
}

impl Base {
    /// `None` if the file is gone or has been rewritten. It blocks.
    pub fn open(&self, state: &StateDir, path: &RelPath) -> Option<Arc<OpenFile>> {
        let file = match &self.pinned {
            Some(pinned) => pinned.open(pinned.member(path).filter(|_| pinned.holds(path))?),
            None => OpenFile::open_any(&path.under(&state.dir))
                .and_then(|file| Ok(state.room.hold(file.inside(&state.dir)?))),
        };
        file.ok().filter(|file| file.check_closed().is_ok())
    }

    /// It blocks, and may read all of the file.
    pub fn has_bytes_of(&self, state: &StateDir, path: &RelPath, stored: &Stored, file: &OpenFile) -> bool {
        self.pinned.is_some()
            || state.ledger().content(path, file.stamp()) == Some(stored.sums.identity())
            || file.matches(&stored.sums).unwrap_or(false)
    }
}

/// The share that one node of several has sent last, with its manifest in the delta, in the full copy, or in both.
#[derive(Clone, Default)]
pub struct LastShare {
    pinned: Option<Arc<Pinned>>,
    manifests: Vec<Arc<Manifest>>,
}

impl LastShare {
    pub fn note(&mut self, pinned: &Arc<Pinned>, manifest: &Arc<Manifest>) {
        // A full copy that is tried again takes the place of the try before.
        let is_same = self.pinned.as_ref().is_some_and(|last| last.fingerprint == pinned.fingerprint);
        self.manifests.truncate(is_same.into());
        self.manifests.push(manifest.clone());
        self.pinned = Some(pinned.clone());
    }

    /// The manifests that have this same share.
    pub fn manifests_of(&self, pinned: &Pinned) -> &[Arc<Manifest>] {
        let is_same = self.pinned.as_ref().is_some_and(|last| last.fingerprint == pinned.fingerprint);
        if is_same { &self.manifests } else { &[] }
    }

    /// It reads the whole job's manifest only if that commit is not the one that it has sent.
    pub async fn as_base(&self, repo: &Repo, commit: &Commit) -> Result<Base> {
        let own = |id: &CommitId| self.manifests.iter().find(|manifest| manifest.id == *id);
        let manifest = match own(&commit.id) {
            Some(manifest) => manifest.clone(),
            None => repo.delta_manifest(commit).await?,
        };
        let pinned = own(&commit.id).or(own(commit.version())).and(self.pinned.clone());
        Ok(Base { manifest, pinned, was_tried: false })
    }
}
