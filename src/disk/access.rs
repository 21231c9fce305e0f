//! Who may read a file, and whose it is. What we make of a user's file is open to no more people than that file was,
//! unless `read_access` says so, and what root makes in a user's directory belongs to that user.

use std::fs::{self, File, Metadata, Permissions};
use std::io;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, PermissionsExt, fchown, lchown};
use std::path::Path;

use nix::unistd::geteuid;

use crate::config::ReadAccess;
use crate::error::{IoContext, Result};

const READ: u32 = 0o4;
const ENTER: u32 = 0o1;
const GROUP_WRITE: u32 = 0o020;
const GROUP_AND_OTHERS: u32 = 0o077;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Readers {
    #[default]
    Anyone,
    /// The owner, and the group if there is one.
    Only { owner: u32, group: Option<u32> },
}

impl Readers {
    /// Who may read a file, or for a folder, who may reach what is in it.
    pub fn of(metadata: &Metadata) -> Self {
        let needed = if metadata.is_dir() { ENTER } else { READ };
        match [metadata.mode() >> 3, metadata.mode()].map(|bits| bits & needed != 0) {
            [true, true] => Self::Anyone,
            [for_group, _] => Self::Only { owner: metadata.uid(), group: for_group.then(|| metadata.gid()) },
        }
    }

    /// Those who may reach the file from `root` down, `root` included.
    pub fn reaching(file: &Path, root: &Path) -> Result<Self> {
        let mut folders = file.ancestors().skip(1).take_while(|folder| folder.starts_with(root));
        folders.try_fold(Self::Anyone, |readers, folder| {
            let metadata = fs::metadata(folder).if_present("inspect", folder)?;
            let unknown = Self::Only { owner: geteuid().as_raw(), group: None };
            Ok(readers.and(metadata.as_ref().map_or(unknown, Self::of)))
        })
    }

    /// Those who are in both, with the owner of the first.
    pub fn and(self, other: Self) -> Self {
        match (self, other) {
            (Self::Anyone, only) | (only, Self::Anyone) => only,
            (Self::Only { owner, group }, Self::Only { group: other, .. }) => {
                Self::Only { owner, group: group.filter(|_| group == other) }
            }
        }
    }

    /// A new file, which nobody else can open at any moment.
    pub fn create(self, path: &Path) -> io::Result<File> {
        let Self::Only { owner, group } = self else { return File::create_new(path) };
        let file = File::options().read(true).write(true).create_new(true).mode(0o600).open(path)?;
        // Only a member may give a file to a group, and only root to an owner. It stays ours alone otherwise.
        if group.is_some() && fchown(&file, None, group).is_ok() {
            file.set_permissions(Permissions::from_mode(0o640))?;
        }
        let _ = fchown(&file, Some(owner), None);
        Ok(file)
    }
}

/// The mode with which a file or a folder lets them read it. A group gets no right to write that was meant for another.
pub fn widened(mode: u32, is_folder: bool, access: Option<ReadAccess>) -> u32 {
    let bits = if is_folder { READ | ENTER } else { READ };
    match access {
        None => mode,
        Some(ReadAccess::Group(_)) => mode & !GROUP_WRITE | bits << 3,
        Some(ReadAccess::Everyone) => mode | bits << 3 | bits,
    }
}

/// Lets them read a file or a folder of ours. It changes nothing that lets them already, and follows no link.
pub fn grant(path: &Path, access: Option<ReadAccess>) -> Result<()> {
    let Some(to) = access else { return Ok(()) };
    let present = fs::symlink_metadata(path).if_present("inspect", path)?;
    let Some(present) = present.filter(|present| !present.is_symlink()) else { return Ok(()) };
    let is_open = match (Readers::of(&present), to) {
        (Readers::Only { group, .. }, ReadAccess::Group(wanted)) => group == Some(wanted),
        (readers, _) => readers == Readers::Anyone,
    };
    if is_open {
        return Ok(());
    }
    if let ReadAccess::Group(group) = to {
        lchown(path, None, Some(group)).at("change the group of", path).map_err(|error| {
            error.remedy(format!(
                "add ckpt-sync's user to the group {group} (supplementalGroups in Kubernetes, SupplementaryGroups= in systemd)"
            ))
        })?;
    }
    let mode = widened(present.mode(), present.is_dir(), access);
    fs::set_permissions(path, Permissions::from_mode(mode)).at("set the mode of", path)
}

/// Leaves a folder, if there is one, to its owner alone.
pub fn close_folder(path: &Path) -> Result<()> {
    let metadata = fs::symlink_metadata(path).if_present("inspect", path)?;
    if let Some(open) = metadata.filter(|folder| folder.is_dir() && folder.mode() & GROUP_AND_OTHERS != 0) {
        // File systems without modes refuse this, and have nothing to keep private.
        let _ = fs::set_permissions(path, Permissions::from_mode(open.mode() & !GROUP_AND_OTHERS));
    }
    Ok(())
}

/// As root, gives what we have just made to the owner of the folder that it is in.
pub fn inherit_owner(made: &Path) {
    give_to_owner_of(&Path::new(".").join(made.parent().unwrap_or(made)), made);
}

/// As root, gives what we have made to the owner of `folder`.
pub fn give_to_owner_of(folder: &Path, made: &Path) {
    let is_anothers = |folder: &Metadata| folder.uid() != 0;
    let Some(folder) = geteuid().is_root().then(|| fs::metadata(folder).ok()).flatten().filter(is_anothers)
    else {
        return;
    };
    // NFS and user namespaces may deny root this, and what it has made is no worse for the try.
    let _ = lchown(made, Some(folder.uid()), Some(folder.gid()));
}
