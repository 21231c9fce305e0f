//! All that a layout sees. A read gives the bytes of the listed version, or fails as `Changed`.

use std::ops::Range;
use std::path::PathBuf;
use std::sync::Arc;

use async_trait::async_trait;

use crate::disk::blocking;
use crate::disk::open_file::OpenFile;
use crate::disk::state_dir::StateDir;
use crate::error::{Error, Kind, Result};
use crate::model::limits;
use crate::model::node::Node;

#[async_trait]
pub trait Tree: Send + Sync {
    /// Sorted by path.
    fn nodes(&self) -> &[Node];

    /// Whether it lists folders, its times are those of the trainer's writes, and reads are cheap.
    fn is_local(&self) -> bool;

    /// Only for a range that the caller has bounded.
    async fn read_range(&self, node: &Node, range: Range<u64>) -> Result<Vec<u8>>;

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

pub struct LocalTree {
    root: PathBuf,
    nodes: Vec<Node>,
}

impl LocalTree {
    pub fn without(&self, is_left_out: impl Fn(&Node) -> bool) -> Self {
        Self {
            root: self.root.clone(),
            nodes: self.nodes.iter().filter(|node| !is_left_out(node)).cloned().collect(),
        }
    }

    pub async fn scan(state: &Arc<StateDir>) -> Result<Self> {
        let state = state.clone();
        blocking(move || Ok(Self { nodes: state.scan()?, root: state.dir.clone() })).await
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
