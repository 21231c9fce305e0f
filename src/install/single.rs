//! One file that belongs to no commit. It appears by one rename, and never through a link.

use std::fs::{File, Metadata, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use super::folder::Folder;
use super::inspect;
use crate::disk::open_file::OpenFile;
use crate::disk::state_dir::StateDir;
use crate::disk::{blocking, durable, scan};
use crate::error::{Error, IoContext, Kind, Result};
use crate::model::manifest::{Checksums, PERMISSION_BITS};
use crate::model::node::Stamp;
use crate::model::path::RelPath;

/// A file that is downloaded and not yet in place.
pub struct Draft {
    pub draft: PathBuf,
    pub mode: u32,
    /// The modes of the folders that lead to it, outermost first, for any that have to be made.
    pub folder_modes: Vec<u32>,
    pub mtime_ns: i64,
}

impl Draft {
    /// Gives the draft its mode, and its mtime unless that lies in the future.
    pub fn prepare(&self) -> Result<Stamp> {
        let mtime = (UNIX_EPOCH + Duration::from_nanos(self.mtime_ns.max(0) as u64)).min(SystemTime::now());
        let prepared = File::open(&self.draft).and_then(|file| {
            file.set_modified(mtime)?;
            file.set_permissions(Permissions::from_mode(self.mode & PERMISSION_BITS))?;
            file.metadata()
        });
        prepared.at("set the mode and time of", &self.draft).map(|metadata| scan::stamp(&metadata))
    }

    /// Renames it in, and returns its stamp. A file that is in the way is moved aside, unless we left it so or it has
    /// these same bytes.
    pub fn install(&self, state: &StateDir, path: &RelPath, sums: &Checksums) -> Result<Stamp> {
        let (mut folder, full) = (Folder::of(state), path.under(&state.dir));
        if !has_room_for(&state.dir, path)? {
            return Err(Error::new(
                Kind::Usage,
                format!("a folder, a link or a file is in the way of {full:?}"),
            )
            .remedy("move it away"));
        }
        durable::create_directories(&state.dir)?;
        for (index, ancestor) in path.ancestors().enumerate() {
            folder.create(&ancestor, self.folder_modes.get(index).copied())?;
        }
        let stamp = self.prepare()?;
        let is_unknown = |present: Metadata| !state.is_synced(path, scan::stamp(&present));
        if folder.inspect(path)?.is_some_and(is_unknown) && same_file(&full, sums).is_none() {
            folder.link_aside(path)?;
        }
        folder.put(&self.draft, path).and_then(|()| folder.finish()).map(|()| stamp)
    }
}

/// The file, if it has these bytes.
pub fn same_file(path: &Path, sums: &Checksums) -> Option<OpenFile> {
    OpenFile::open_any(path).ok().filter(|file| file.matches(sums).unwrap_or(false))
}

/// Whether the path is free or a file, and all that leads to it is free or a real directory.
pub fn has_room_for(root: &Path, path: &RelPath) -> Result<bool> {
    for ancestor in path.ancestors() {
        if inspect::within(root, &ancestor)?.is_some_and(|present| !present.is_dir()) {
            return Ok(false);
        }
    }
    Ok(inspect::within(root, path)?.is_none_or(|present| present.is_file()))
}

pub async fn remove_file(state: &StateDir, path: &RelPath) -> Result<()> {
    let (mut folder, path) = (Folder::of(state), path.clone());
    blocking(move || folder.remove(&path).and_then(|()| folder.sync())).await
}
