//! Whether any process has a file open for writing. The kernel tells by refusing a read lease.
//! Where it cannot tell (another uid, a network file system), the answer is no.

use std::fs::File;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use nix::libc;

pub fn is_open_for_writing(path: &Path) -> bool {
    let file = File::options().read(true).custom_flags(libc::O_NOFOLLOW | libc::O_NONBLOCK).open(path);
    file.is_ok_and(|file| has_writer(&file))
}

#[cfg(target_os = "linux")]
#[allow(unsafe_code)]
pub fn has_writer(file: &File) -> bool {
    use std::os::fd::AsRawFd;

    /// From asm-generic/fcntl.h; the libc crate lacks it on glibc.
    const F_SETSIG: libc::c_int = 10;

    // SAFETY: nix has neither F_SETLEASE nor F_SETSIG. Both take a plain integer, and `file` keeps
    // the descriptor open.
    let control =
        |command, argument: libc::c_int| unsafe { libc::fcntl(file.as_raw_fd(), command, argument) };
    // A writer that arrives during the lease raises SIGIO, which would kill us. SIGURG is ignored.
    if control(F_SETSIG, libc::SIGURG) != 0 {
        return false;
    }
    if control(libc::F_SETLEASE, libc::F_RDLCK) == 0 {
        control(libc::F_SETLEASE, libc::F_UNLCK);
        return false;
    }
    // On NFS the same error means only that the server gave no delegation.
    nix::errno::Errno::last() == nix::errno::Errno::EAGAIN && is_local(file)
}

/// Whether this kernel sees every write to the file system, and its clock stamps them.
#[cfg(target_os = "linux")]
fn is_local(file: &File) -> bool {
    /// From linux/magic.h and OpenZFS: ext4, XFS, Btrfs, tmpfs, overlayfs, F2FS, ZFS.
    const LOCAL: [u32; 7] =
        [0xEF53, 0x5846_5342, 0x9123_683E, 0x0102_1994, 0x794C_7630, 0xF2F5_2010, 0x2FC1_2FC1];
    nix::sys::statfs::fstatfs(file).is_ok_and(|info| LOCAL.contains(&(info.filesystem_type().0 as u32)))
}

#[cfg(not(target_os = "linux"))]
pub fn has_writer(_: &File) -> bool {
    false
}
