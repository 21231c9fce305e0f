//! Changes that survive a power cut whole or not at all.

use std::fs::{self, File};
use std::io::Write;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use nix::libc::O_NOFOLLOW;

use super::access;
use crate::error::{IoContext, Result};

pub fn sync_directory(dir: &Path) -> Result<()> {
    // The parent of a relative path of one name is empty.
    match File::open(Path::new(".").join(dir)).and_then(|handle| handle.sync_all()) {
        // Some network and FUSE file systems cannot sync a directory.
        Err(cause) if cause.kind() == std::io::ErrorKind::InvalidInput => Ok(()),
        // Whoever has removed it syncs the folder above.
        other => other.if_present("sync", dir).map(drop),
    }
}

/// Creates a directory and its missing parents, and syncs the entry of each.
pub fn create_directories(dir: &Path) -> Result<()> {
    let missing: Vec<_> = dir.ancestors().take_while(|ancestor| !ancestor.is_dir()).collect();
    fs::create_dir_all(dir).at("create the directory", dir)?;
    missing.iter().rev().for_each(|created| access::inherit_owner(created));
    missing.iter().filter_map(|created| created.parent()).try_for_each(sync_directory)
}

/// Users' files that we move here leave the folders whose modes guarded them, so only the owner may enter.
pub fn create_private_folder(folder: &Path) -> Result<()> {
    create_directories(folder).and_then(|()| access::close_folder(folder))
}

/// Only one process may write `path` this way at a time.
pub fn replace(path: &Path, bytes: &[u8]) -> Result<()> {
    let draft = path.with_extension("new");
    // We may be root in a user's directory, where a link could lead anywhere.
    let opened =
        File::options().write(true).create(true).truncate(true).custom_flags(O_NOFOLLOW).open(&draft);
    let mut file = opened.at("create", &draft)?;
    access::inherit_owner(&draft);
    file.write_all(bytes).and_then(|()| file.sync_all()).at("write", &draft)?;
    fs::rename(&draft, path).at("replace", path)?;
    path.parent().map_or(Ok(()), sync_directory)
}
