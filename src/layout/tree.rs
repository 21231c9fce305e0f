//! All that a layout sees. A read gives the bytes of the listed version, or fails as `Changed`.

use std::collections::BTreeSet;
use std::ops::Range;
use std::path::PathBuf;
use std::sync::Arc;

use async_trait::async_trait;

use crate::disk::open_file::OpenFile;
use crate::disk::state_dir::StateDir;
use crate::disk::watch::WriteEvents;
use crate::disk::write_order::WriteOrder;
use crate::disk::{blocking, writers};
use crate::error::{Error, Kind, Result};
use crate::model::limits;
use crate::model::node::Node;
use crate::model::path::RelPath;

#[async_trait]
pub trait Tree: Send + Sync {
    /// Sorted by path.
    fn nodes(&self) -> &[Node];

    /// Whether it lists folders, its times are those of the trainer's writes, and reads are cheap.
    fn is_local(&self) -> bool;

    /// Only for a range that the caller has bounded.
    async fn read_range(&self, node: &Node, range: Range<u64>) -> Result<Vec<u8>>;

    /// Those of the files that some process has open for writing, as far as that can be seen.
    async fn open_for_writing(&self, _paths: Vec<RelPath>) -> Result<BTreeSet<RelPath>> {
        Ok(BTreeSet::new())
    }

    /// The writes that have been finished by now, which may be more than the listing shows.
    async fn write_order(&self) -> Result<Arc<WriteOrder>> {
        Ok(Arc::default())
    }

    /// All that lies in the folder, at any depth. "" is the top.
    fn inside(&self, folder: &str) -> &[Node] {
        let (nodes, start) =
            (self.nodes(), if folder.is_empty() { String::new() } else { format!("{folder}/") });
        let from = &nodes[nodes.partition_point(|node| node.path.as_str() < start.as_str())..];
        &from[..from.partition_point(|node| node.path.as_str().starts_with(&start))]
    }

    async fn read(&self, node: &Node) -> Result<Vec<u8>> {
        self.read_range(node, 0..node.stamp.size).await
    }

    fn node(&self, path: &str) -> Option<&Node> {
        let nodes = self.nodes();
        nodes.binary_search_by(|node| node.path.as_str().cmp(path)).ok().map(|index| &nodes[index])
    }

    fn file(&self, path: &str) -> Option<&Node> {
        self.node(path).filter(|node| node.is_file())
    }

    async fn read_state(&self, node: &Node) -> Result<Vec<u8>> {
        if node.stamp.size > limits::STATE_FILE_BYTES {
            return Err(Error::new(
                Kind::Damaged,
                format!("the state file {:?} is larger than 4 MiB", node.path),
            )
            .remedy("if it is no state file, set --layout"));
        }
        self.read(node).await
    }
}

/// What is left of a tree once some layouts have taken their checkpoints.
pub(super) struct Subtree<'a> {
    whole: &'a dyn Tree,
    nodes: Vec<Node>,
}

impl<'a> Subtree<'a> {
    pub fn without(whole: &'a dyn Tree, taken: &BTreeSet<&RelPath>) -> Self {
        Self {
            whole,
            nodes: whole.nodes().iter().filter(|node| !taken.contains(&node.path)).cloned().collect(),
        }
    }
}

#[async_trait]
impl Tree for Subtree<'_> {
    fn nodes(&self) -> &[Node] {
        &self.nodes
    }

    fn is_local(&self) -> bool {
        self.whole.is_local()
    }

    async fn read_range(&self, node: &Node, range: Range<u64>) -> Result<Vec<u8>> {
        self.whole.read_range(node, range).await
    }

    async fn open_for_writing(&self, paths: Vec<RelPath>) -> Result<BTreeSet<RelPath>> {
        self.whole.open_for_writing(paths).await
    }

    async fn write_order(&self) -> Result<Arc<WriteOrder>> {
        self.whole.write_order().await
    }
}

pub struct LocalTree {
    root: PathBuf,
    nodes: Vec<Node>,
    events: WriteEvents,
}

impl LocalTree {
    pub fn without(&self, is_left_out: impl Fn(&Node) -> bool) -> Self {
        Self {
            root: self.root.clone(),
            events: self.events.clone(),
            nodes: self.nodes.iter().filter(|node| !is_left_out(node)).cloned().collect(),
        }
    }

    pub async fn scan(state: &Arc<StateDir>) -> Result<Self> {
        let state = state.clone();
        blocking(move || {
            Ok(Self { nodes: state.scan()?, root: state.dir.clone(), events: WriteEvents::default() })
        })
        .await
    }

    pub fn with_events(self, events: &WriteEvents) -> Self {
        Self { events: events.clone(), ..self }
    }
}

#[async_trait]
impl Tree for LocalTree {
    fn nodes(&self) -> &[Node] {
        &self.nodes
    }

    fn is_local(&self) -> bool {
        true
    }

    async fn open_for_writing(&self, paths: Vec<RelPath>) -> Result<BTreeSet<RelPath>> {
        let root = self.root.clone();
        if paths.is_empty() {
            return Ok(BTreeSet::new());
        }
        blocking(move || {
            Ok(paths.into_iter().filter(|path| writers::is_open_for_writing(&path.under(&root))).collect())
        })
        .await
    }

    async fn write_order(&self) -> Result<Arc<WriteOrder>> {
        let events = self.events.clone();
        blocking(move || Ok(events.order())).await
    }

    async fn read_range(&self, node: &Node, range: Range<u64>) -> Result<Vec<u8>> {
        let (path, stamp) = (node.path.under(&self.root), node.stamp);
        blocking(move || {
            let file = OpenFile::open(&path, stamp)?;
            let bytes = file.read(range)?;
            file.check().map(|()| bytes)
        })
        .await
    }
}
