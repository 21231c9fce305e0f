//! A file in staging that blocks are written into, in any order. It is locked while any handle to
//! it lives, so a write left over from a cancelled download cannot land after a later check.

use std::fs::{File, TryLockError};
use std::io;
use std::ops::Range;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use parking_lot::Mutex;

use super::open_file::{CHUNK_BYTES, OpenFile, hash_range};
use crate::error::{Error, IoContext, Result};
use crate::model::digest::{self, Digest, Hasher};

/// Long enough for a disk to write at full speed.
const PIECE_BYTES: u64 = 1024 * 1024;

pub struct Sink {
    pub file: File,
    pub path: PathBuf,
    /// How long the file was when it was opened: what an earlier download may have left.
    inherited: u64,
    /// The kernel lets one thread write to a file at a time, and the others would spin meanwhile.
    turn: Mutex<()>,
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
        Ok(Some(Self { file, path: path.into(), inherited, turn: Mutex::default() }))
    }

    pub fn write(&self, bytes: &[u8], offset: u64) -> Result<()> {
        let _turn = self.turn.lock();
        self.file.write_all_at(bytes, offset).at("write", &self.path)
    }

    /// A write that continues a run of them from `start`. At each piece's end it has the disk begin on that piece,
    /// and waits for the one before. So a run keeps two pieces unwritten at most, and the last sync is brief.
    pub fn append(&self, bytes: &[u8], offset: u64, start: u64) -> Result<()> {
        self.write(bytes, offset)?;
        let piece_at = |offset: u64| (offset - offset % PIECE_BYTES).max(start);
        let (earlier, full) = (piece_at(offset), piece_at(offset + bytes.len() as u64));
        if earlier == full {
            return Ok(());
        }
        write_back(&self.file, earlier..full, false)
            .and_then(|()| {
                write_back(&self.file, earlier.saturating_sub(2 * PIECE_BYTES).max(start)..earlier, true)
            })
            .at("write", &self.path)
    }

    /// Returns once the disk has taken the bytes. They are not durable before `durable::sync_file`.
    pub fn write_out(&self, bytes: &[u8]) -> Result<()> {
        self.write(bytes, 0)?;
        write_back(&self.file, 0..bytes.len() as u64, true).at("write", &self.path)
    }

    pub fn sync(&self) -> Result<()> {
        self.file.sync_all().at("write", &self.path)
    }

    pub fn grow_to(&self, size: u64) -> Result<()> {
        self.file.set_len(size).at("write", &self.path)
    }

    /// Has the kernel find pages for a write to come, within the size. A read does that on any number of cores, and a
    /// write on one at a time. It spoils `buffer`.
    pub fn prepare(&self, buffer: &mut [u8], offset: u64) -> Result<()> {
        self.file.read_at(buffer, offset).map(drop).at("read", &self.path)
    }

    pub fn may_hold(&self, block: &Range<u64>) -> bool {
        block.end <= self.inherited
    }

    pub fn hash(&self, block: Range<u64>) -> Result<Digest> {
        hash_range(block, |chunk, offset| self.file.read_exact_at(chunk, offset).at("read", &self.path))
    }

    /// Copies the range of the file to the same place, and gives the hash of what it wrote; or none, if the file
    /// cannot be read. Only the sink's failure is an error.
    pub fn copy_from(&self, file: &OpenFile, range: Range<u64>) -> Result<Option<Digest>> {
        let mut hasher = Hasher::default();
        for chunk in digest::blocks(range.end - range.start, CHUNK_BYTES) {
            let offset = range.start + chunk.start;
            let Ok(bytes) = file.read(offset..range.start + chunk.end) else { return Ok(None) };
            hasher.update(&bytes);
            self.append(&bytes, offset, range.start)?;
        }
        Ok(Some(hasher.finish()))
    }
}

/// It makes nothing durable. A failed write shows here, and then perhaps not at the sync, so it must be reported.
#[cfg(target_os = "linux")]
#[allow(unsafe_code)]
fn write_back(file: &File, range: Range<u64>, waits: bool) -> io::Result<()> {
    use nix::errno::Errno;
    use nix::libc;
    use std::os::fd::AsRawFd;

    // A length of 0 would mean the rest of the file.
    if range.is_empty() {
        return Ok(());
    }
    let flags = libc::SYNC_FILE_RANGE_WRITE | if waits { libc::SYNC_FILE_RANGE_WAIT_AFTER } else { 0 };
    // SAFETY: nix lacks sync_file_range. It takes plain integers, and `file` keeps the descriptor open.
    let status = unsafe {
        libc::sync_file_range(file.as_raw_fd(), range.start as _, (range.end - range.start) as _, flags)
    };
    match Errno::result(status) {
        // Sandboxes may lack it or forbid it.
        Ok(_) | Err(Errno::ENOSYS | Errno::EPERM | Errno::EINVAL | Errno::EOPNOTSUPP) => Ok(()),
        Err(errno) => Err(errno.into()),
    }
}

#[cfg(not(target_os = "linux"))]
fn write_back(_: &File, _: Range<u64>, _: bool) -> io::Result<()> {
    Ok(())
}
