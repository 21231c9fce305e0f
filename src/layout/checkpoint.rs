//! One checkpoint as a layout found it.

use super::{Layout, files};
use crate::model::commit::CommitId;
use crate::model::digest::{Digest, Hasher};
use crate::model::manifest::{Content, Entry, Manifest, Stored};
use crate::model::node::{Node, NodeKind};

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Status {
    /// Complete, and the one that the trainer would resume from.
    Current,
    /// Complete, and older than that.
    Earlier,
    Incomplete(String),
}

#[derive(Clone, Debug)]
pub struct StateFile {
    /// The file in the tree, which may name a later checkpoint.
    pub node: Node,
    /// What the file must hold to name this checkpoint wherever it is installed.
    pub bytes: Vec<u8>,
}

#[derive(Clone, Debug)]
pub struct Checkpoint {
    pub layout: Layout,
    pub name: String,
    /// None for a fixed name, which each save rewrites.
    pub step: Option<u64>,
    pub members: Vec<Node>,
    pub state: Vec<StateFile>,
    pub status: Status,
    /// The layout's signal is not enough: the files must also have been left alone for a while.
    pub needs_quiet: bool,
}

impl Checkpoint {
    /// Changes whenever the checkpoint may have.
    pub fn fingerprint(&self) -> Digest {
        self.fingerprint_of(self.nodes())
    }

    /// The same, but for logs beside a snapshot's weights, which come and go with their writers.
    pub fn save_fingerprint(&self) -> Digest {
        let ignores_logs = self.layout == Layout::Files && files::holds_weights(&self.members);
        self.fingerprint_of(
            self.nodes()
                .filter(|node| !ignores_logs || !files::is_log(node) && node.kind != NodeKind::Directory),
        )
    }

    fn fingerprint_of<'a>(&self, nodes: impl Iterator<Item = &'a Node>) -> Digest {
        let mut hasher = Hasher::default();
        hasher.field(self.layout.name());
        hasher.field(&self.name);
        for node in nodes {
            hasher.field(node.path.as_str());
            hasher.update(node.mode.to_le_bytes());
            // A directory's own stamp moves with every temporary file in it.
            if node.kind != NodeKind::Directory {
                let stamp = node.stamp;
                hasher.update([stamp.inode, stamp.size].map(u64::to_le_bytes).concat());
                hasher.update([stamp.mtime_ns, stamp.ctime_ns].map(i64::to_le_bytes).concat());
            }
        }
        hasher.finish()
    }

    /// Its members, and the state files if they name it.
    pub fn nodes(&self) -> impl Iterator<Item = &Node> + Send {
        let state = self.state.iter().filter(|_| self.status == Status::Current);
        self.members.iter().chain(state.map(|state| &state.node))
    }

    /// The files that the trainer finishes before it writes the state file. TensorFlow's Saver
    /// exports its graph afterwards.
    pub fn vouched(&self) -> impl Iterator<Item = &Node> + Send {
        let trails = |node: &Node| self.layout == Layout::Tensorflow && node.path.as_str().ends_with(".meta");
        self.members.iter().filter(move |node| !self.state.is_empty() && node.is_file() && !trails(node))
    }

    pub fn state_entries(&self) -> impl Iterator<Item = Entry> + Send {
        self.state.iter().map(|state| {
            let content = Content::File(Stored::inline(state.bytes.clone(), true));
            Entry { state: true, ..Entry::new(&state.node, content) }
        })
    }

    pub fn manifest(&self, id: CommitId, entries: Vec<Entry>) -> Manifest {
        Manifest { id, name: self.name.clone(), step: self.step, layout: self.layout.name().into(), entries }
    }

    pub fn bytes(&self) -> u64 {
        self.members.iter().filter(|node| node.is_file()).map(|node| node.stamp.size).sum()
    }

    /// Whether both are the same save, whatever the state file has named since.
    pub fn has_files_of(&self, other: &Self) -> bool {
        let is_same = |(a, b): (&Node, &Node)| {
            a.path == b.path && (a.kind == NodeKind::Directory || a.stamp == b.stamp)
        };
        self.name == other.name
            && self.members.len() == other.members.len()
            && self.members.iter().zip(&other.members).all(is_same)
    }

    pub fn is_complete(&self) -> bool {
        !matches!(self.status, Status::Incomplete(_))
    }

    pub fn mark_incomplete(&mut self, reason: String) {
        if self.is_complete() {
            self.status = Status::Incomplete(reason);
        }
    }
}
