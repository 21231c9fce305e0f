//! One item of a listing, of a local directory or of a prefix.

use serde::{Deserialize, Serialize};

use super::path::RelPath;

/// A local file whose stamp is unchanged has not been written: no program can set a ctime.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Stamp {
    pub inode: u64,
    pub size: u64,
    pub mtime_ns: i64,
    pub ctime_ns: i64,
}

impl Stamp {
    /// Equal but for the ctime, which linking, renaming and chmod move too.
    pub fn is_same_write(self, other: Self) -> bool {
        Self { ctime_ns: other.ctime_ns, ..self } == other
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum NodeKind {
    File,
    Directory,
    Symlink(String),
    /// Holds no data of this directory, such as a socket or a link that leads elsewhere.
    Alien(&'static str),
    /// May hold data, but cannot be read or named. The text gives the cause and the remedy.
    Unusable(String),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Node {
    pub path: RelPath,
    pub kind: NodeKind,
    pub mode: u32,
    pub stamp: Stamp,
}

impl Node {
    pub fn is_file(&self) -> bool {
        self.kind == NodeKind::File
    }
}
