//! What we know of a side file beyond its bytes. It is written after them, and speaks only for the
//! version with its ETag, so a crash or another writer in between costs the checksums and nothing else.

use serde::{Deserialize, Serialize};

use super::limits;
use super::manifest::Checksums;
use super::path::RelPath;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Record {
    pub path: RelPath,
    pub etag: String,
    #[serde(flatten)]
    pub sums: Checksums,
    pub mode: u32,
    pub mtime_ns: i64,
    /// Head's count of rollbacks and resets at the upload.
    pub rewinds: u64,
    /// The uploader's run id.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub run: Option<String>,
}

impl Record {
    pub fn speaks_for(&self, etag: &str, size: u64) -> bool {
        let Checksums { block_size, sha256, .. } = &self.sums;
        self.etag == etag
            && self.sums.size == size
            && (1..=limits::MAX_PART_BYTES).contains(block_size)
            && size.div_ceil(*block_size) == sha256.len() as u64
    }
}
