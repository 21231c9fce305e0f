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
    /// Of the scan that found it.
    pub ticket: u64,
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
            Ok(Hold::Pinned(Self {
                fingerprint: checkpoint.fingerprint(),
                ticket: 0,
                checkpoint,
                root,
                files,
            }))
        })
        .await
    }

    /// For a comparison that needs no protection from rotation.
    pub fn unheld(state: &StateDir, checkpoint: Checkpoint) -> Self {
        Self {
            fingerprint: checkpoint.fingerprint(),
            ticket: 0,
            checkpoint,
            root: state.dir.clone(),
            files: BTreeMap::new(),
        }
    }

    /// Returns once any further write is sure to move a stamp. No byte may be read before.
    pub async fn outwait_clock(&self) {
        let latest = self.checkpoint.members.iter().map(|node| node.changed_ns).max().unwrap_or(0);
        tokio::time::sleep(time::CLOCK_TICKS.saturating_sub(time::known_age(latest))).await;
    }

    pub fn member(&self, path: &RelPath) -> Option<&Node> {
        let members = &self.checkpoint.members;
        members.binary_search_by(|node| node.path.cmp(path)).ok().map(|index| &members[index])
    }

    pub fn holds(&self, path: &RelPath) -> bool {
        self.files.contains_key(path)
    }

    /// Lets go of the smallest files, since a delta's base and its successor make five checkpoints of three.
    pub fn leave_room_for_deltas(&mut self) {
        let mut largest_first: Vec<_> = std::mem::take(&mut self.files).into_iter().collect();
        largest_first.sort_by_key(|(_, file)| std::cmp::Reverse(file.size()));
        self.files.extend(largest_first.into_iter().take(descriptor_budget() * 3 / 5));
    }

    /// Takes over the private copies that an earlier pin of the same save has.
    pub fn inherit_copies(&mut self, earlier: &Self) {
        if earlier.checkpoint.save_fingerprint() != self.checkpoint.save_fingerprint() {
            return;
        }
        for (path, copy) in earlier.files.iter().filter(|(_, file)| file.is_private()) {
            if self.member(path).is_some_and(|node| Some(node) == earlier.member(path)) {
                self.files.insert(path.clone(), copy.clone());
            }
        }
    }

    /// Blocks, for a file beyond the descriptor budget.
    pub fn open(&self, node: &Node) -> Result<Arc<OpenFile>> {
        match self.files.get(&node.path) {
            Some(file) => Ok(file.clone()),
            None => OpenFile::open(&self.checkpoint.place(node, &self.root), node.stamp).map(Arc::new),
        }
    }

    /// Swaps each file that is `at_risk` for a private copy, if they fit the limit. After an error it holds what it held.
    pub async fn spool(
        &mut self,
        state: &Arc<StateDir>,
        limit: Option<u64>,
        at_risk: impl Fn(&Checkpoint, &Node) -> bool,
    ) -> Result<()> {
        let at_risk = self.checkpoint.files().filter(|node| at_risk(&self.checkpoint, node));
        let held = at_risk.filter_map(|node| Some((node.path.clone(), self.files.get(&node.path)?.clone())));
        let (state, exposed): (_, Vec<_>) =
            (state.clone(), held.filter(|(_, file)| !file.is_private()).collect());
        if exposed.is_empty() {
            return Ok(());
        }
        let copies = blocking(move || {
            let disk = nix::sys::statvfs::statvfs(&state.path)
                .map_err(std::io::Error::from)
                .at("inspect", &state.path)?;
            let limit = limit.unwrap_or(disk.blocks_available() as u64 * disk.fragment_size() as u64 / 3);
            let bytes: u64 = exposed.iter().map(|(_, file)| file.size()).sum();
            if bytes > limit {
                let fault =
                    format!("a copy of {} would exceed --spool-limit {}", ByteSize(bytes), ByteSize(limit));
                return Err(Error::new(Kind::Other, fault));
            }
            let scratch = state.scratch()?;
            let copy = |(path, file): (RelPath, Arc<OpenFile>)| {
                Ok((path, Arc::new(file.duplicate(&scratch.0.join("copy"))?)))
            };
            exposed.into_iter().map(copy).collect::<Result<Vec<_>>>()
        });
        self.files.extend(copies.await?);
        Ok(())
    }
}
