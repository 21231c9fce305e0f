//! What we know of a side file beyond its bytes. It is written after them, and speaks only for the
//! version with its ETag, so a crash or another writer in between costs the checksums and nothing else.

use serde::{Deserialize, Serialize};

use super::manifest::Checksums;
use super::node::{Node, NodeKind, Stamp};
use super::path::RelPath;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Record {
    pub path: RelPath,
    pub etag: String,
    #[serde(flatten)]
    pub sums: Checksums,
    pub mode: u32,
    /// The modes of the folders that lead to it, outermost first.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub folder_modes: Vec<u32>,
    pub mtime_ns: i64,
    /// It belongs to work that a rollback or a reset has left behind, and does not come back with a checkpoint.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub abandoned: bool,
    /// The uploader's run id.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub run: Option<String>,
}

impl Record {
    /// As a listing would show the file.
    pub fn node(&self) -> Node {
        let stamp = Stamp { size: self.sums.size, mtime_ns: self.mtime_ns, ..Stamp::default() };
        Node::new(self.path.clone(), NodeKind::File, self.mode, stamp)
    }

    pub fn speaks_for(&self, etag: &str, size: u64) -> bool {
        self.etag == etag && self.sums.size == size && self.sums.covers_size()
    }
}
