//! A file in staging that blocks are written into, in any order. It is locked while any handle to
//! it lives, so a write left over from a cancelled download cannot land after a later check.

use std::fs::{File, TryLockError};
use std::ops::Range;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use super::open_file::hash_range;
use crate::error::{Error, IoContext, Result};
use crate::model::digest::Digest;

pub struct Sink {
    pub file: File,
    pub path: PathBuf,
    /// How long the file was when it was opened: what an earlier download may have left.
    inherited: u64,
}

impl Sink {
    /// `None` while an earlier handle to the file lives.
    pub fn open(path: &Path, size: u64) -> Result<Option<Self>> {
        let file = File::options()
            .read(true)
            .write(true)
            .create(true)
            .truncate(false)
            .mode(0o600)
            .open(path)
            .at("create", path)?;
        match file.try_lock() {
            Ok(()) => {}
            Err(TryLockError::WouldBlock) => return Ok(None),
            Err(TryLockError::Error(cause)) => return Err(Error::io("lock", path, &cause)),
        }
        let inherited = file.metadata().at("inspect", path)?.len();
        if inherited > size {
            file.set_len(size).at("write", path)?;
        }
        Ok(Some(Self { file, path: path.into(), inherited }))
    }

    pub fn write(&self, bytes: &[u8], offset: u64) -> Result<()> {
        self.file.write_all_at(bytes, offset).at("write", &self.path)
    }

    pub fn may_hold(&self, block: &Range<u64>) -> bool {
        block.end <= self.inherited
    }

    pub fn hash(&self, block: Range<u64>) -> Result<Digest> {
        hash_range(&self.file, block).at("read", &self.path)
    }
}
