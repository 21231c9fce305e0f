//! All that a layout sees. A read gives the bytes of the listed version, or fails as `Changed`.

use std::path::PathBuf;

use async_trait::async_trait;

use crate::disk::open_file::OpenFile;
use crate::disk::state_dir::StateDir;
use crate::disk::{blocking, scan};
use crate::error::{Error, Kind, Result};
use crate::model::limits;
use crate::model::node::Node;

#[async_trait]
pub trait Tree: Send + Sync {
    /// Sorted by path.
    fn nodes(&self) -> &[Node];

    /// Only for a node whose size the caller has bounded.
    async fn read(&self, node: &Node) -> Result<Vec<u8>>;

    fn file(&self, path: &str) -> Option<&Node> {
        let nodes = self.nodes();
        let found = nodes.binary_search_by(|node| node.path.as_str().cmp(path));
        found.ok().map(|index| &nodes[index]).filter(|node| node.is_file())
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
    pub async fn scan(state: &StateDir) -> Result<Self> {
        let (root, private) = (state.dir.clone(), state.path.clone());
        blocking(move || Ok(Self { nodes: scan::scan(&root, &private)?, root })).await
    }
}

#[async_trait]
impl Tree for LocalTree {
    fn nodes(&self) -> &[Node] {
        &self.nodes
    }

    async fn read(&self, node: &Node) -> Result<Vec<u8>> {
        let (path, stamp) = (node.path.under(&self.root), node.stamp);
        blocking(move || {
            let file = OpenFile::open(&path, stamp)?;
            let bytes = file.read(0..stamp.size)?;
            file.check().map(|()| bytes)
        })
        .await
    }
}
