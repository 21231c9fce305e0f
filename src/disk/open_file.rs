//! One version of a file, held open so that deleting or renaming it takes nothing away. Bytes
//! read from it are of that version if `check` passes afterwards.

use std::fs::File;
use std::io::{self, Read, Seek};
use std::ops::Range;
use std::os::unix::fs::{FileExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use md5::{Digest as _, Md5};
use nix::libc;

use super::sink::Sink;
use super::{scan, writers};
use crate::error::{Error, IoContext, Kind, Result};
use crate::model::digest::{self, Digest, Hasher};
use crate::model::manifest::Checksums;
use crate::model::node::Stamp;

/// Large enough to make system calls cheap, small enough to stay in the processor's cache.
pub const CHUNK_BYTES: u64 = 256 * 1024;

pub struct OpenFile {
    file: File,
    path: PathBuf,
    stamp: Stamp,
    links: u64,
    /// A copy that only we have open.
    is_private: bool,
}

impl OpenFile {
    /// Fails as `Changed` unless the file is still the one that a scan saw with this stamp.
    pub fn open(path: &Path, stamp: Stamp) -> Result<Self> {
        Some(Self::open_any(path)?).filter(|file| file.stamp == stamp).ok_or_else(|| changed(path))
    }

    /// Whichever version is there now. Fails as `Changed` if no file is.
    pub fn open_any(path: &Path) -> Result<Self> {
        let opened = File::options().read(true).custom_flags(libc::O_NOFOLLOW | libc::O_NONBLOCK).open(path);
        let file = opened.if_present("read", path)?.ok_or_else(|| changed(path))?;
        let metadata = file.metadata().at("inspect", path)?;
        if !metadata.is_file() {
            return Err(changed(path));
        }
        Ok(Self {
            file,
            path: path.into(),
            stamp: scan::stamp(&metadata),
            links: metadata.nlink(),
            is_private: false,
        })
    }

    pub fn stamp(&self) -> Stamp {
        self.stamp
    }

    pub fn size(&self) -> u64 {
        self.stamp.size
    }

    /// Fails as `Changed` if the file may have been written since it was opened.
    pub fn check(&self) -> Result<()> {
        let metadata = self.file.metadata().at("inspect", &self.path)?;
        let now = scan::stamp(&metadata);
        if now == self.stamp {
            return Ok(());
        }
        // Unlinking, linking and renaming move the ctime too, and leave the bytes alone.
        let was_moved = metadata.nlink() != self.links
            || scan::inspect(&self.path)?.is_none_or(|at_path| at_path.ino() != self.stamp.inode);
        if now.is_same_write(self.stamp) && was_moved { Ok(()) } else { Err(changed(&self.path)) }
    }

    pub fn has_writer(&self) -> bool {
        !self.is_private && writers::has_writer(&self.file)
    }

    /// Like `check`, and also fails for a writer that has yet to move a timestamp, as mmap allows.
    pub fn check_closed(&self) -> Result<()> {
        if self.has_writer() { Err(changed(&self.path)) } else { self.check() }
    }

    /// A private copy at `spare` of as much as a growing file has now, and its stamp at that length.
    pub fn copy_so_far(path: &Path, spare: &Path) -> Result<(Self, Stamp)> {
        let growing = Self::open_any(path)?;
        let copy = growing.copy_to(spare)?;
        if copy.size() == growing.size() { Ok((copy, growing.stamp)) } else { Err(changed(path)) }
    }

    /// A private copy at `spare`, which no rewrite can reach. It is a reflink where the file system
    /// has them, and its space is freed when it is dropped.
    pub fn duplicate(&self, spare: &Path) -> Result<Self> {
        let copy = self.copy_to(spare)?;
        self.check_closed().map(|()| copy)
    }

    fn copy_to(&self, spare: &Path) -> Result<Self> {
        let (copy, _) = Self::private(spare, |copy| {
            (&self.file)
                .rewind()
                .and_then(|()| io::copy(&mut (&self.file).take(self.size()), copy))
                .at("write", spare)
        })?;
        Ok(Self { path: self.path.clone(), ..copy })
    }

    /// A file that is made at `spare` and has no name from then on, with what `fill` returns.
    pub fn private<T>(spare: &Path, fill: impl FnOnce(&mut File) -> Result<T>) -> Result<(Self, T)> {
        let mut file =
            File::options().read(true).write(true).create_new(true).open(spare).at("create", spare)?;
        std::fs::remove_file(spare).at("unlink", spare)?;
        let filled = fill(&mut file)?;
        let stamp = scan::stamp(&file.metadata().at("inspect", spare)?);
        Ok((Self { file, path: spare.into(), stamp, links: 0, is_private: true }, filled))
    }

    pub fn is_private(&self) -> bool {
        self.is_private
    }

    pub fn checksums(&self, block_size: u64) -> Result<Checksums> {
        let sha256 =
            digest::blocks(self.size(), block_size).map(|block| self.hash(block)).collect::<Result<_>>()?;
        self.check().map(|()| Checksums { size: self.size(), block_size, sha256 })
    }

    pub fn read(&self, range: Range<u64>) -> Result<Vec<u8>> {
        let mut bytes = vec![0; (range.end - range.start) as usize];
        self.read_into(range.start, &mut bytes).map(|()| bytes)
    }

    pub fn read_into(&self, offset: u64, buffer: &mut [u8]) -> Result<()> {
        self.whole(self.file.read_exact_at(buffer, offset))
    }

    pub fn hash(&self, range: Range<u64>) -> Result<Digest> {
        self.whole(hash_range(&self.file, range))
    }

    /// In hex, as S3 gives it for a part.
    pub fn md5(&self, range: Range<u64>) -> Result<String> {
        let mut hasher = Md5::new();
        self.whole(read_chunks(&self.file, range, |chunk, _| {
            hasher.update(chunk);
            Ok(())
        }))?;
        Ok(hex::encode(hasher.finalize()))
    }

    /// Writes the range to the same place in the sink, and gives the hash of what it wrote; or none, if this file
    /// cannot be read. Only the sink's failure is an error.
    pub fn copy_into(&self, sink: &Sink, range: Range<u64>) -> Result<Option<Digest>> {
        let mut hasher = Hasher::default();
        for chunk in digest::blocks(range.end - range.start, CHUNK_BYTES) {
            let offset = range.start + chunk.start;
            let Ok(bytes) = self.read(offset..range.start + chunk.end) else { return Ok(None) };
            hasher.update(&bytes);
            sink.append(&bytes, offset, range.start)?;
        }
        Ok(Some(hasher.finish()))
    }

    /// Stops at the first block that differs.
    pub fn matches(&self, sums: &Checksums) -> Result<bool> {
        if sums.size != self.size() {
            return Ok(false);
        }
        for (block, expected) in sums.blocks().zip(&sums.sha256) {
            if self.hash(block)? != *expected {
                return Ok(false);
            }
        }
        self.check().map(|()| true)
    }

    /// A read that ends early means that the file was cut.
    fn whole<T>(&self, read: io::Result<T>) -> Result<T> {
        match read {
            Err(cause) if cause.kind() == io::ErrorKind::UnexpectedEof => Err(changed(&self.path)),
            other => other.at("read", &self.path),
        }
    }
}

fn read_chunks(
    file: &File,
    range: Range<u64>,
    mut take: impl FnMut(&[u8], u64) -> io::Result<()>,
) -> io::Result<()> {
    let mut buffer = vec![0; CHUNK_BYTES.min(range.end - range.start) as usize];
    for offset in range.clone().step_by(CHUNK_BYTES as usize) {
        let chunk = &mut buffer[..CHUNK_BYTES.min(range.end - offset) as usize];
        file.read_exact_at(chunk, offset)?;
        take(chunk, offset)?;
    }
    Ok(())
}

pub fn hash_range(file: &File, range: Range<u64>) -> io::Result<Digest> {
    let mut hasher = Hasher::default();
    read_chunks(file, range, |chunk, _| {
        hasher.update(chunk);
        Ok(())
    })?;
    Ok(hasher.finish())
}

fn changed(path: &Path) -> Error {
    Error::new(Kind::Changed, format!("{path:?} changed while it was being read"))
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    fn opened(path: &Path) -> OpenFile {
        fs::write(path, "first").unwrap();
        // Lets the clock tick on kernels with coarse timestamps, as pinning does.
        std::thread::sleep(std::time::Duration::from_millis(20));
        OpenFile::open(path, scan::stamp(&fs::metadata(path).unwrap())).unwrap()
    }

    #[test]
    fn rotation_takes_nothing_away() {
        let dir = tempfile::tempdir().unwrap();
        let path = dir.path().join("w.pt");
        let file = opened(&path);
        fs::rename(&path, dir.path().join("w.pt.bak")).unwrap();
        fs::write(&path, "other").unwrap();
        file.check().unwrap();
        fs::remove_file(dir.path().join("w.pt.bak")).unwrap();
        assert!(file.matches(&Checksums::of(b"first")).unwrap());
    }

    #[test]
    fn a_rewrite_with_the_same_size_and_mtime_is_seen() {
        let dir = tempfile::tempdir().unwrap();
        let path = dir.path().join("w.pt");
        let file = opened(&path);
        let mtime = fs::metadata(&path).unwrap().modified().unwrap();
        fs::write(&path, "other").unwrap();
        File::open(&path).unwrap().set_modified(mtime).unwrap();
        assert_eq!(file.check().unwrap_err().kind, Kind::Changed);
    }
}
