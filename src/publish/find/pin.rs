//! A complete checkpoint with its files held open, as far as the disk allows, so that rotation cannot take them. A rewrite
//! in place still can, and is then noticed; against a trainer that always wins that race, they are copied.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use bytesize::ByteSize;

use super::completeness::Observed;
use crate::disk::open_file::OpenFile;
use crate::disk::room::Room;
use crate::disk::state_dir::StateDir;
use crate::disk::{blocking, descriptors};
use crate::error::{Error, Kind, Result};
use crate::layout::Checkpoint;
use crate::model::digest::{self, Digest};
use crate::model::node::Node;
use crate::model::path::RelPath;
use crate::model::{limits, time};
use crate::transfer::Transfer;

pub struct Pinned {
    pub checkpoint: Checkpoint,
    pub fingerprint: Digest,
    /// The ticket of the scan that found it.
    pub ticket: u64,
    /// A file that some process is writing. No file is held then.
    pub open_for_writing: Option<RelPath>,
    root: PathBuf,
    room: Arc<Room>,
    files: BTreeMap<RelPath, Arc<OpenFile>>,
}

impl Pinned {
    /// Fails as `Changed` if a file is no longer as it was scanned.
    pub async fn hold(state: &StateDir, checkpoint: Checkpoint) -> Result<Self> {
        if checkpoint.members.len() > limits::ENTRIES {
            let message = format!("{:?} has more than {} files", checkpoint.name, limits::ENTRIES);
            return Err(Error::new(Kind::Other, message)
                .remedy("check that this is the checkpoint directory, or pack small files into archives"));
        }
        let mut pinned = Self::unheld(state, checkpoint);
        blocking(move || {
            pinned.room.note_save(pinned.checkpoint.bytes());
            let mut largest_first: Vec<_> = pinned.checkpoint.files().collect();
            largest_first.sort_by_key(|node| std::cmp::Reverse(node.stamp.size));
            let (mut files, budget) = (BTreeMap::new(), descriptors::per_checkpoint());
            for node in largest_first {
                let file = pinned.open(node)?;
                if file.has_writer() {
                    return Ok(Self { open_for_writing: Some(node.path.clone()), ..pinned });
                }
                if files.len() < budget {
                    files.insert(node.path.clone(), file);
                }
            }
            pinned.files = files;
            Ok(pinned)
        })
        .await
    }

    /// For a comparison that needs no protection from rotation.
    pub fn unheld(state: &StateDir, checkpoint: Checkpoint) -> Self {
        Self {
            fingerprint: checkpoint.fingerprint(),
            ticket: 0,
            open_for_writing: None,
            checkpoint,
            root: state.dir.clone(),
            room: state.room.clone(),
            files: BTreeMap::new(),
        }
    }

    /// Returns once any further write is sure to move a stamp. No byte may be read before.
    pub async fn await_next_tick(&self) {
        let latest = self.checkpoint.members.iter().map(|node| node.changed_ns).max().unwrap_or(0);
        tokio::time::sleep(time::CLOCK_TICKS.saturating_sub(time::known_age(latest))).await;
    }

    pub fn observed(&self, unchanged_for: Duration) -> Observed<'_> {
        Observed { open_for_writing: self.open_for_writing.as_ref(), unchanged_for, awaited: None }
    }

    pub fn member(&self, path: &RelPath) -> Option<&Node> {
        self.checkpoint.member(path)
    }

    pub fn holds(&self, path: &RelPath) -> bool {
        self.files.contains_key(path)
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

    /// It blocks if the file is not held open, as when the limit on open files was reached.
    pub fn open(&self, node: &Node) -> Result<Arc<OpenFile>> {
        match self.files.get(&node.path) {
            Some(file) => Ok(file.clone()),
            None => {
                let file = OpenFile::open(&self.checkpoint.place(node, &self.root), node.stamp)?;
                Ok(self.room.hold(file.inside(&self.root)?))
            }
        }
    }

    /// The identity of each file's bytes, as a commit would have it.
    pub async fn identities(
        self: &Arc<Self>,
        nodes: Vec<Node>,
        transfer: &Transfer,
    ) -> Result<BTreeMap<RelPath, Digest>> {
        let hashes = nodes.into_iter().map(|node| {
            let (pinned, block_size) =
                (self.clone(), digest::block_size_for(node.stamp.size, transfer.block_size));
            blocking(move || Ok((node.path.clone(), pinned.open(&node)?.checksums(block_size)?.identity())))
        });
        Ok(transfer.each(hashes.collect::<Vec<_>>()).await?.into_iter().collect())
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
            let spare = state.room.spare_bytes();
            let (limit, bytes) =
                (limit.unwrap_or(spare / 3), exposed.iter().map(|(_, file)| file.size()).sum());
            if bytes > limit.min(spare) {
                let fault = match bytes > spare {
                    true => "take the room for the next save".into(),
                    false => format!("exceed --spool-limit {}", ByteSize(limit)),
                };
                return Err(Error::new(Kind::Other, format!("a copy of {} would {fault}", ByteSize(bytes))));
            }
            let copy = |(path, file): (RelPath, Arc<OpenFile>)| {
                Ok((path, state.room.hold(file.duplicate(&state.spare_path()?)?)))
            };
            exposed.into_iter().map(copy).collect::<Result<Vec<_>>>()
        });
        self.files.extend(copies.await?);
        Ok(())
    }
}
