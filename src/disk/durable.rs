//! Changes that survive a power cut whole or not at all.

use std::fs::{self, File};
use std::io::{BufWriter, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use nix::libc::O_NOFOLLOW;

use super::access;
use crate::error::{IoContext, Result};
use crate::model::{id, keys};

/// Large enough that the ledger of a few hundred files is one write.
const BUFFER_BYTES: usize = 64 * 1024;

pub fn sync_directory(dir: &Path) -> Result<()> {
    // The parent of a relative path of one name is empty.
    match File::open(Path::new(".").join(dir)).and_then(|handle| handle.sync_all()) {
        // Some network and FUSE file systems cannot sync a directory.
        Err(cause) if cause.kind() == std::io::ErrorKind::InvalidInput => Ok(()),
        // Whoever has removed it syncs the folder above.
        other => other.if_present("sync", dir).map(drop),
    }
}

pub fn sync_file(path: &Path) -> Result<()> {
    File::options().write(true).open(path).and_then(|file| file.sync_all()).at("write", path)
}

/// Creates a directory and its missing parents, and syncs the entry of each.
pub fn create_directories(dir: &Path) -> Result<()> {
    let missing: Vec<_> = dir.ancestors().take_while(|ancestor| !ancestor.is_dir()).collect();
    if missing.is_empty() {
        return Ok(());
    }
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
    replace_with(path, |file| file.write_all(bytes))
}

pub fn replace_with(
    path: &Path,
    write: impl FnOnce(&mut BufWriter<File>) -> std::io::Result<()>,
) -> Result<()> {
    let draft = path.with_extension("new");
    // We may be root in a user's directory, where a link could lead anywhere.
    let opened =
        File::options().write(true).create(true).truncate(true).custom_flags(O_NOFOLLOW).open(&draft);
    let mut file = BufWriter::with_capacity(BUFFER_BYTES, opened.at("create", &draft)?);
    access::inherit_owner(&draft);
    write(&mut file)
        .and_then(|()| file.flush())
        .and_then(|()| file.get_ref().sync_all())
        .at("write", &draft)?;
    fs::rename(&draft, path).at("replace", path)?;
    path.parent().map_or(Ok(()), sync_directory)
}

/// Renames a file or a folder. To another disk it is first copied under a name that no scan lists, and so it still appears
/// whole or not at all.
pub fn rename_across(from: &Path, to: &Path) -> std::io::Result<()> {
    match fs::rename(from, to) {
        Err(cause) if cause.kind() == std::io::ErrorKind::CrossesDevices => {}
        renamed => return renamed,
    }
    let draft = to.with_file_name(keys::PRIVATE).join(id::token());
    fs::create_dir_all(to.with_file_name(keys::PRIVATE))?;
    let moved = copy_tree(from, &draft).and_then(|()| fs::rename(&draft, to));
    let gone = if moved.is_ok() { from } else { &draft };
    let removed = fs::remove_file(gone).or_else(|_| fs::remove_dir_all(gone));
    let _ = fs::remove_dir(to.with_file_name(keys::PRIVATE));
    moved.and(removed)
}

/// It keeps modes and mtimes, and syncs each file and folder.
fn copy_tree(from: &Path, to: &Path) -> std::io::Result<()> {
    let metadata = fs::symlink_metadata(from)?;
    if metadata.is_symlink() {
        return std::os::unix::fs::symlink(fs::read_link(from)?, to);
    }
    if metadata.is_dir() {
        fs::create_dir(to)?;
        fs::set_permissions(to, metadata.permissions())?;
        for entry in fs::read_dir(from)? {
            let name = entry?.file_name();
            copy_tree(&from.join(&name), &to.join(&name))?;
        }
    } else {
        fs::copy(from, to)?;
    }
    access::inherit_owner(to);
    let copy = File::open(to)?;
    copy.set_modified(metadata.modified()?).and_then(|()| copy.sync_all())
}
