//! Changes inside the synced directory. None of them follows a link that someone put there.

use std::collections::BTreeSet;
use std::fs::{self, DirBuilder, Metadata, Permissions};
use std::io::ErrorKind;
use std::os::unix::fs::{DirBuilderExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::aside::{Batch, Expendable};
use super::inspect;
use crate::config::ReadAccess;
use crate::disk::state_dir::StateDir;
use crate::disk::{access, blocking, durable};
use crate::error::{Error, IoContext, Kind, Result};
use crate::host;
use crate::layout::{Checkpoint, Layout};
use crate::model::manifest::PERMISSION_BITS;
use crate::model::node::{Node, NodeKind};
use crate::model::path::RelPath;

pub const OWNER_ACCESS: u32 = 0o700;

/// A copy and not a link, since from another file system Lightning writes through whatever `last.ckpt` is.
pub fn copy(root: &Path, original: &RelPath, to: &Path) -> Result<()> {
    let from = original.under(root);
    if !inspect::within(root, original)?.is_some_and(|metadata| metadata.is_file()) {
        return Err(Error::new(Kind::Damaged, format!("{from:?} is no file to make a copy of")));
    }
    fs::copy(&from, to).and_then(|_| fs::File::open(to)?.sync_all()).at("write", to)
}

/// One batch of changes. `sync` makes them durable.
pub struct Folder {
    root: PathBuf,
    read_access: Option<ReadAccess>,
    pub aside: Batch,
    touched: BTreeSet<PathBuf>,
    /// Read-only directories that had to be opened up, with the modes to give back.
    opened: Vec<(PathBuf, Permissions)>,
}

impl Folder {
    pub fn of(state: &StateDir) -> Self {
        Self {
            root: state.dir.clone(),
            read_access: state.read_access,
            aside: Batch::of(state),
            touched: BTreeSet::new(),
            opened: Vec::new(),
        }
    }

    pub fn inspect(&self, path: &RelPath) -> Result<Option<Metadata>> {
        inspect::within(&self.root, path)
    }

    /// The full path of an entry that is about to change.
    fn touch(&mut self, path: &RelPath) -> Result<PathBuf> {
        let full = path.under(&self.root);
        let parent = full.parent().unwrap_or(&self.root).to_owned();
        if self.touched.insert(parent.clone()) && parent != self.root {
            let permissions = fs::metadata(&parent).at("inspect", &parent)?.permissions();
            if permissions.mode() & OWNER_ACCESS != OWNER_ACCESS {
                fs::set_permissions(&parent, Permissions::from_mode(permissions.mode() | OWNER_ACCESS))
                    .at("open up", &parent)?;
                self.opened.push((parent, permissions));
            }
        }
        Ok(full)
    }

    pub fn put(&mut self, from: &Path, path: &RelPath) -> Result<()> {
        let to = self.touch(path)?;
        if nix::unistd::geteuid().is_root() || self.read_access.is_some() {
            for made in walkdir::WalkDir::new(from).follow_root_links(false).into_iter().flatten() {
                access::give_to_owner_of(&self.root, made.path());
                access::grant(made.path(), self.read_access)?;
            }
        }
        durable::rename_across(from, &to).at("install", &to)?;
        host::current().after_change(&self.root)
    }

    /// Makes a folder if it is missing, closed to those whom `mode` keeps out.
    pub fn create(&mut self, path: &RelPath, mode: Option<u32>) -> Result<()> {
        if self.inspect(path)?.is_some() {
            return Ok(());
        }
        let (full, mode) =
            (self.touch(path)?, mode.unwrap_or(PERMISSION_BITS) & PERMISSION_BITS | OWNER_ACCESS);
        DirBuilder::new().recursive(true).mode(mode).create(&full).at("create the directory", &full)?;
        access::give_to_owner_of(&self.root, &full);
        access::grant(&full, self.read_access)
    }

    /// A directory goes only if it is empty.
    pub fn remove(&mut self, path: &RelPath) -> Result<()> {
        let Some(metadata) = self.inspect(path)? else { return Ok(()) };
        let full = self.touch(path)?;
        match if metadata.is_dir() { fs::remove_dir(&full) } else { fs::remove_file(&full) } {
            Err(cause) if matches!(cause.kind(), ErrorKind::DirectoryNotEmpty | ErrorKind::NotADirectory) => {
                Ok(())
            }
            outcome => {
                outcome.if_present("delete", &full).and_then(|_| host::current().after_change(&self.root))
            }
        }
    }

    pub fn remove_if_empty(&mut self, folder: &RelPath) -> Result<()> {
        if self.inspect(folder)?.is_some_and(|present| present.is_dir()) {
            self.remove(folder)
        } else {
            Ok(())
        }
    }

    pub fn move_aside(&mut self, path: &RelPath) -> Result<()> {
        if self.inspect(path)?.is_none() {
            return Ok(());
        }
        let (from, to) = (self.touch(path)?, self.shelter(path)?);
        durable::rename_across(&from, &to).if_present("move aside", &from)?;
        host::current().after_change(&self.root)
    }

    /// Keeps a file that a rename is about to replace. It is linked and not moved, so that its name is never absent.
    pub fn link_aside(&mut self, path: &RelPath) -> Result<()> {
        let to = self.shelter(path)?;
        fs::hard_link(path.under(&self.root), to).or_else(|_| self.move_aside(path))
    }

    fn shelter(&mut self, path: &RelPath) -> Result<PathBuf> {
        let to = self.aside.place_for(path)?;
        self.touched.extend(to.parent().map(Into::into));
        Ok(to)
    }

    pub fn sync(&mut self) -> Result<()> {
        for (dir, permissions) in self.opened.drain(..).rev() {
            fs::set_permissions(&dir, permissions).if_present("set the mode of", &dir)?;
        }
        std::mem::take(&mut self.touched)
            .iter()
            .filter(|dir| dir.is_dir())
            .try_for_each(|dir| durable::sync_directory(dir))
    }

    /// The last `sync` of a batch that may have moved files aside.
    pub fn finish(&mut self) -> Result<()> {
        self.sync().map(|()| self.aside.close())
    }
}

/// Moves paths out of the trainer's sight, state files first.
pub async fn set_aside(state: &Arc<StateDir>, mut paths: Vec<RelPath>, expendable: Expendable) -> Result<()> {
    // A folder cannot be moved onto the one that was made for a file in it.
    paths.sort_by_cached_key(|path| (!Layout::is_state(path), path.ancestors().count()));
    let mut folder = Folder::of(state);
    folder.aside.expendable = expendable;
    blocking(move || paths.iter().try_for_each(|path| folder.move_aside(path)).and_then(|()| folder.finish()))
        .await
}

/// Makes the state file, or what stands in for `last.ckpt`, name a checkpoint that is already in the directory.
pub async fn point_at(state: &Arc<StateDir>, checkpoint: &Checkpoint) -> Result<()> {
    let (mut folder, scratch, files) = (Folder::of(state), state.scratch()?, checkpoint.state.clone());
    let (stand_in, root) = (checkpoint.stand_in.clone(), state.dir.clone());
    let original =
        RelPath::new(checkpoint.name.as_str()).ok().filter(|_| checkpoint.layout.has_single_files());
    blocking(move || {
        let draft = scratch.0.join("state");
        if let Some(Node { path, kind: NodeKind::Symlink(target), .. }) = stand_in {
            match original {
                Some(original) => copy(&root, &original, &draft)?,
                None => std::os::unix::fs::symlink(target, &draft).at("create the link", &draft)?,
            }
            if folder.inspect(&path)?.is_some() {
                folder.link_aside(&path)?;
            }
            folder.put(&draft, &path)?;
        }
        for file in files {
            durable::replace(&draft, &file.bytes)?;
            folder.put(&draft, &file.node.path)?;
        }
        folder.finish()
    })
    .await
}
