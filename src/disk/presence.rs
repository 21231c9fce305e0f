//! Shows that a command still runs in a directory, whoever has died meanwhile: its keeper holds a lock on
//! the state directory. Where locks do not work, it shows nothing.

use std::fs::{File, TryLockError};
use std::path::Path;

/// It lasts as long as the file is open.
pub fn show(state_dir: &Path) -> Option<File> {
    File::open(state_dir).ok().filter(|folder| folder.lock_shared().is_ok())
}

pub fn is_shown(state_dir: &Path) -> bool {
    File::open(state_dir).is_ok_and(|folder| matches!(folder.try_lock(), Err(TryLockError::WouldBlock)))
}

/// Left by an `exec` whose trainer has ended well, until a publisher has heard that.
const EXITED: &str = "exited";

/// If it fails, the last save is only held back.
pub fn note_exit(state_dir: &Path) {
    let _ = std::fs::write(state_dir.join(EXITED), "");
}

pub fn has_exited(state_dir: &Path) -> bool {
    state_dir.join(EXITED).exists()
}

pub fn forget_exit(state_dir: &Path) {
    let _ = std::fs::remove_file(state_dir.join(EXITED));
}
