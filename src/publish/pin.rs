//! A complete checkpoint with its files held open, so that rotation cannot take them. A rewrite in
//! place still can, and is then noticed; against a trainer that always wins that race, they are copied.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;

use bytesize::ByteSize;
use nix::sys::resource::{Resource, getrlimit};

use crate::disk::blocking;
use crate::disk::open_file::OpenFile;
use crate::disk::state_dir::StateDir;
use crate::error::{Error, IoContext, Kind, Result};
use crate::layout::Checkpoint;
use crate::model::digest::Digest;
use crate::model::limits;
use crate::model::node::Node;
use crate::model::path::RelPath;
use crate::model::time;

pub struct Pinned {
    pub checkpoint: Checkpoint,
    pub fingerprint: Digest,
    root: PathBuf,
    files: BTreeMap<RelPath, Arc<OpenFile>>,
}

#[expect(clippy::large_enum_variant, reason = "one is returned at a time, and none is stored")]
pub enum Hold {
    Pinned(Pinned),
    /// Why it is not complete after all.
    Busy(String),
}

/// Up to three checkpoints are held at once, and sockets and staged files need descriptors too.
fn descriptor_budget() -> usize {
    getrlimit(Resource::RLIMIT_NOFILE).map_or(256, |(soft, _)| (soft / 4) as usize)
}

impl Pinned {
    /// Fails as `Changed` if a file is no longer as it was scanned.
    pub async fn hold(state: &StateDir, checkpoint: Checkpoint) -> Result<Hold> {
        if checkpoint.members.len() > limits::ENTRIES {
            let message = format!("{:?} has more than {} files", checkpoint.name, limits::ENTRIES);
            return Err(Error::new(Kind::Other, message)
                .remedy("check that this is the checkpoint directory, or pack small files into archives"));
        }
        let root = state.dir.clone();
        blocking(move || {
            let mut largest_first: Vec<_> = checkpoint.members.iter().filter(|node| node.is_file()).collect();
            largest_first.sort_by_key(|node| std::cmp::Reverse(node.stamp.size));
            let (mut files, budget) = (BTreeMap::new(), descriptor_budget());
            for node in largest_first {
                let file = OpenFile::open(&checkpoint.place(node, &root), node.stamp)?;
                if file.has_writer() {
                    return Ok(Hold::Busy(format!("{:?} is open for writing", node.path)));
                }
                if files.len() < budget {
                    files.insert(node.path.clone(), Arc::new(file));
                }
            }
            Ok(Hold::Pinned(Self { fingerprint: checkpoint.fingerprint(), checkpoint, root, files }))
        })
        .await
    }

    /// For a comparison that needs no protection from rotation.
    pub fn unheld(state: &StateDir, checkpoint: Checkpoint) -> Self {
        Self {
            fingerprint: checkpoint.fingerprint(),
            checkpoint,
            root: state.dir.clone(),
            files: BTreeMap::new(),
        }
    }

    /// Returns once any further write is sure to move a stamp. No byte may be read before.
    pub async fn outwait_clock(&self) {
        let latest = self.checkpoint.members.iter().map(|node| node.stamp.ctime_ns).max().unwrap_or(0);
        tokio::time::sleep(time::CLOCK_TICKS.saturating_sub(time::known_age(latest))).await;
    }

    /// Blocks, for a file beyond the descriptor budget.
    pub fn open(&self, node: &Node) -> Result<Arc<OpenFile>> {
        match self.files.get(&node.path) {
            Some(file) => Ok(file.clone()),
            None => OpenFile::open(&self.checkpoint.place(node, &self.root), node.stamp).map(Arc::new),
        }
    }

    /// Swaps each file that the ledger does not vouch for with a private copy, if they fit the limit.
    pub async fn spool(mut self, state: &Arc<StateDir>, limit: Option<u64>) -> Result<Self> {
        let state = state.clone();
        blocking(move || {
            let ledger = state.ledger();
            let is_new = |node: &&Node| self.files.contains_key(&node.path) && ledger.content(&node.path, node.stamp).is_none();
            let new: Vec<_> = self.checkpoint.members.iter().filter(is_new).collect();
            let disk = nix::sys::statvfs::statvfs(&state.path).map_err(std::io::Error::from).at("inspect", &state.path)?;
            let limit = limit.unwrap_or(disk.blocks_available() as u64 * disk.fragment_size() as u64 / 3);
            let bytes: u64 = new.iter().map(|node| node.stamp.size).sum();
            if bytes > limit {
                tracing::warn!("{:?} is rewritten faster than it uploads, and a copy of {} would exceed --spool-limit {}", self.checkpoint.name, ByteSize(bytes), ByteSize(limit));
                return Ok(self);
            }
            let scratch = state.scratch()?;
            for node in new {
                let copy = self.open(node)?.duplicate(&scratch.0.join("copy"))?;
                self.files.insert(node.path.clone(), Arc::new(copy));
            }
            Ok(self)
        })
        .await
    }
}
