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
    /// Tells versions apart. Its times may be of any clock, so they order nothing.
    pub stamp: Stamp,
    /// The mtime and the ctime by the steady clock, to be set against other files' and our own readings.
    pub written_ns: i64,
    pub changed_ns: i64,
}

impl Node {
    /// It takes the stamp's times as they are.
    pub fn new(path: RelPath, kind: NodeKind, mode: u32, stamp: Stamp) -> Self {
        Self { path, kind, mode, stamp, written_ns: stamp.mtime_ns, changed_ns: stamp.ctime_ns }
    }

    pub fn is_file(&self) -> bool {
        self.kind == NodeKind::File
    }
}
