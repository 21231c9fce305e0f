//! Renames a verified commit into the directory. A new folder appears by one rename; a state file is
//! taken away before any file that it may name is touched, and put back after all of them are durable.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, Metadata, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use nix::fcntl::AT_FDCWD;
use nix::sys::stat::{UtimensatFlags, utimensat};
use nix::sys::time::TimeSpec;

use super::folder::{self, Folder, OWNER_ACCESS};
use super::stage::{Verified, Whereabouts};
use super::{inspect, link};
use crate::disk::ledger::{Held, HeldPath, HeldRunFile, Ledger};
use crate::disk::open_file::OpenFile;
use crate::disk::state_dir::StateDir;
use crate::disk::{access, durable, scan};
use crate::error::{Error, IoContext, Kind, Result};
use crate::layout::Layout;
use crate::model::manifest::{Content, Entry, PERMISSION_BITS};
use crate::model::node::Stamp;
use crate::model::path::RelPath;
use crate::model::{digest, limits, time};

/// Which of the files in the way are moved aside. The others are replaced or deleted.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub enum Spare {
    /// Those that we never installed, and those whose bytes a worker has changed.
    Edited,
    /// Those that we do not know, or that have been touched since we installed or published them.
    #[default]
    Changed,
    /// Every one, where the bucket cannot be counted on to have it.
    All,
}

pub(super) struct Installer {
    pub state: Arc<StateDir>,
    pub ledger: Arc<Ledger>,
    pub folder: Folder,
    pub spare: Spare,
    pub link: Option<PathBuf>,
}

impl Installer {
    /// Puts the run files in place, and returns what the ledger is to know of them. A new export appears by one rename.
    pub fn run_beside(mut self, verified: &Verified) -> Result<BTreeMap<RelPath, HeldRunFile>> {
        let (folders, leaves): (Vec<&Entry>, Vec<&Entry>) =
            verified.manifest.run_files().partition(|entry| entry.content == Content::Directory);
        let shift = shift_into_the_past(&leaves);
        let (scratch, mut stamps) = (self.state.scratch()?, Vec::new());
        for entry in &leaves {
            let (Prepared::InPlace(stamp) | Prepared::Arriving(stamp)) =
                self.prepare(entry, verified.files.get(&entry.path), &scratch.0, shift)?;
            stamps.push(stamp);
        }
        for folder in folders.iter().filter(|folder| folder.path.under(&scratch.0).is_dir()) {
            self.set_mode(
                &folder.path.under(&scratch.0),
                &Entry { mode: folder.mode | OWNER_ACCESS, ..Entry::clone(folder) },
            )?;
        }
        sync_tree(&scratch.0)?;
        for path in &verified.beside.stale {
            self.abandon(path)?;
            for folder in path.ancestors().collect::<Vec<_>>().iter().rev() {
                self.folder.remove_if_empty(folder)?;
            }
        }
        leaves.iter().try_for_each(|entry| self.merge(&entry.path, &scratch.0))?;
        self.folder.finish()?;
        let held = |(entry, was): (&&Entry, Stamp)| {
            // Renaming moves the ctime. A file that has already been rewritten is not recorded as ours.
            let now = self.folder.inspect(&entry.path).ok().flatten().as_ref().map(scan::stamp);
            let stamp = now.filter(|now| was.is_same_write(*now)).unwrap_or_default();
            (entry.path.clone(), HeldRunFile::of(entry, stamp))
        };
        Ok(leaves.iter().zip(stamps).map(held).collect())
    }

    pub fn run(
        mut self,
        verified: &Verified,
        mut stale: BTreeSet<RelPath>,
        mut later: BTreeSet<RelPath>,
    ) -> Result<Held> {
        let manifest = &verified.manifest;
        let mut entries: Vec<_> = manifest.saved().collect();
        entries.sort_by_key(|entry| (entry.stands_in, &entry.path));
        let staying = manifest.entries.iter().map(|entry| &entry.path).chain(verified.beside.standing.keys());
        for path in staying.flat_map(|path| path.ancestors().chain([path.clone()])) {
            stale.remove(&path);
            later.remove(&path);
        }
        let shift = shift_into_the_past(&entries);
        let scratch = self.state.scratch()?;
        let (mut stamps, mut arriving) = (BTreeMap::new(), Vec::new());
        for entry in &entries {
            match self.prepare(entry, verified.files.get(&entry.path), &scratch.0, shift)? {
                Prepared::InPlace(stamp) => drop(stamps.insert(&entry.path, stamp)),
                Prepared::Arriving(stamp) => {
                    stamps.insert(&entry.path, stamp);
                    arriving.push(*entry);
                }
            }
        }
        sync_tree(&scratch.0)?;
        let (state_files, mut data): (Vec<&Entry>, Vec<&Entry>) =
            arriving.into_iter().partition(|entry| entry.state || entry.marker);
        data.sort_by_key(|entry| entry.shared);

        let other_states: Vec<_> =
            stale.extract_if(.., Layout::is_state).chain(later.extract_if(.., Layout::is_state)).collect();
        other_states.iter().try_for_each(|path| self.clear(path))?;
        let ledger = self.ledger.clone();
        let is_marker = |path: &RelPath| ledger.known(path).is_some_and(|known| known.state);
        stale.extract_if(.., is_marker).try_for_each(|path| self.clear(&path))?;
        let overwrites = data
            .iter()
            .map(|entry| self.folder.inspect(&entry.path))
            .collect::<Result<Vec<_>>>()?
            .iter()
            .any(Option::is_some);
        let is_same_name =
            self.ledger.held.last().is_none_or(|base| base.name == manifest.name || base.step.is_none());
        let is_member = |path: &RelPath| path.belongs_to(&manifest.name) && path.as_str() != manifest.name;
        let own_leftovers: Vec<_> =
            later.extract_if(.., |path| is_member(path) || manifest.step.is_none()).collect();
        let disturbs_named = is_same_name && (!data.is_empty() || !stale.is_empty())
            || overwrites
            || !own_leftovers.is_empty();
        if disturbs_named && !self.state_names_bystander(manifest.name.as_str(), &state_files)? {
            state_files.iter().try_for_each(|entry| self.clear(&entry.path))?;
            self.folder.sync()?;
        }
        own_leftovers.iter().rev().try_for_each(|path| self.abandon(path))?;
        stale.iter().rev().try_for_each(|path| self.clear(path))?;
        data.iter().try_for_each(|entry| self.merge(&entry.path, &scratch.0))?;
        self.folder.sync()?;
        state_files.iter().try_for_each(|entry| self.merge(&entry.path, &scratch.0))?;
        self.folder.sync()?;
        if self.state.read_access.is_some() {
            // These may have been installed before access was given.
            let paths: BTreeSet<_> =
                entries.iter().flat_map(|entry| entry.path.ancestors().chain([entry.path.clone()])).collect();
            paths
                .iter()
                .try_for_each(|path| access::grant(&path.under(&self.state.dir), self.state.read_access))?;
        }
        if let Some(link) = &self.link {
            link::point(link, &manifest.name, &self.state.dir, &scratch.0)?;
        }
        later.extract_if(.., is_marker).try_for_each(|path| self.abandon(&path))?;
        later.iter().rev().try_for_each(|path| self.abandon(path))?;
        self.folder.finish()?;

        for entry in entries.iter().rev().filter(|entry| entry.content == Content::Directory) {
            if self.folder.inspect(&entry.path)?.is_some_and(|metadata| metadata.is_dir()) {
                self.set_attributes(&entry.path.under(&self.state.dir), entry, shift)?;
            }
        }
        // Renaming moves the ctime. A file that a worker has already rewritten is not recorded as ours.
        let stamp_of = |path: &RelPath| {
            let metadata = self.folder.inspect(path).ok()??;
            Some(scan::stamp(&metadata)).filter(|now| {
                !metadata.is_file()
                    || stamps
                        .get(path)
                        .is_some_and(|was| Stamp { inode: now.inode, ..*was }.is_same_write(*now))
            })
        };
        Ok(Held::new(manifest, stamp_of))
    }

    /// Whether each state file is still the one that we installed with a checkpoint of another name.
    fn state_names_bystander(&self, name: &str, state_files: &[&Entry]) -> Result<bool> {
        let Some(base) = self
            .ledger
            .held
            .last()
            .filter(|base| base.name != name && base.step.is_some() && self.ledger.installing.is_empty())
        else {
            return Ok(false);
        };
        for entry in state_files {
            let now = self.folder.inspect(&entry.path)?.map(|metadata| scan::stamp(&metadata));
            if now != base.paths.get(&entry.path).map(|known| known.stamp) {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// Builds the entry under `scratch`, unless the directory already has it.
    fn prepare(
        &self,
        entry: &Entry,
        file: Option<&Whereabouts>,
        scratch: &Path,
        shift: i64,
    ) -> Result<Prepared> {
        let (full, draft) = (entry.path.under(&self.state.dir), entry.path.under(scratch));
        let present = self.folder.inspect(&entry.path)?;
        let stamp = present.as_ref().map(scan::stamp);
        let make_parent =
            || fs::create_dir_all(draft.parent().unwrap_or(scratch)).at("create the directory of", &draft);
        match (&entry.content, file) {
            (_, Some(Whereabouts::InPlace(verified))) => {
                let metadata = present.filter(|_| stamp == Some(*verified));
                let metadata = metadata.ok_or_else(|| {
                    Error::new(Kind::Changed, format!("{full:?} changed during the install"))
                })?;
                if metadata.permissions().mode() & PERMISSION_BITS != self.mode_of(entry) {
                    self.set_mode(&full, entry)?;
                }
                return Ok(Prepared::InPlace(*verified));
            }
            (_, Some(Whereabouts::Staged(staged))) => {
                make_parent()?;
                fs::rename(staged, &draft).at("rename", staged)?;
                self.set_attributes(&draft, entry, shift)?;
            }
            (Content::Symlink { target }, None) if entry.stands_in && self.spare != Spare::Edited => {
                let original = RelPath::new(entry.path.resolve(target))
                    .map_err(|fault| Error::new(Kind::Damaged, fault))?;
                let is_drafted = inspect::within(scratch, &original)?.is_some();
                make_parent()?;
                folder::copy(if is_drafted { scratch } else { &self.state.dir }, &original, &draft)?;
            }
            (Content::Symlink { target }, None) => {
                if present.is_some()
                    && fs::read_link(&full).is_ok_and(|written| written.as_os_str() == target.as_str())
                {
                    return Ok(Prepared::InPlace(stamp.unwrap_or_default()));
                }
                make_parent()?;
                std::os::unix::fs::symlink(target, &draft).at("create the link", &draft)?;
                self.set_attributes(&draft, entry, shift)?;
            }
            _ if present.as_ref().is_some_and(Metadata::is_dir) => {
                return Ok(Prepared::InPlace(Stamp::default()));
            }
            _ => fs::create_dir_all(&draft).at("create the directory", &draft)?,
        }
        Ok(Prepared::Arriving(scan::stamp(&fs::symlink_metadata(&draft).at("inspect", &draft)?)))
    }

    fn mode_of(&self, entry: &Entry) -> u32 {
        access::widened(
            entry.mode & PERMISSION_BITS,
            entry.content == Content::Directory,
            self.state.read_access,
        )
    }

    fn set_mode(&self, path: &Path, entry: &Entry) -> Result<()> {
        fs::set_permissions(path, Permissions::from_mode(self.mode_of(entry))).at("set the mode of", path)?;
        access::grant(path, self.state.read_access)
    }

    fn set_attributes(&self, path: &Path, entry: &Entry, shift: i64) -> Result<()> {
        const NANOS: i64 = 1_000_000_000;
        let nanos = entry.mtime_ns.saturating_sub(shift);
        let mtime = TimeSpec::new(nanos.div_euclid(NANOS), nanos.rem_euclid(NANOS));
        let timed = utimensat(AT_FDCWD, path, &TimeSpec::UTIME_OMIT, &mtime, UtimensatFlags::NoFollowSymlink);
        timed.map_err(std::io::Error::from).at("set the time of", path)?;
        if matches!(entry.content, Content::Symlink { .. }) { Ok(()) } else { self.set_mode(path, entry) }
    }

    /// Moves in the outermost part of the path that the directory lacks.
    fn merge(&mut self, path: &RelPath, scratch: &Path) -> Result<()> {
        for part in path.ancestors().chain([path.clone()]) {
            let draft = part.under(scratch);
            let Some(arriving) = scan::inspect(&draft)? else { return Ok(()) };
            match self.folder.inspect(&part)? {
                Some(present) if present.is_dir() && arriving.is_dir() => continue,
                Some(present) if present.is_dir() => self.folder.move_aside(&part)?,
                Some(_) if arriving.is_dir() => self.clear(&part)?,
                Some(present) if self.spares(&part, &present) => self.folder.link_aside(&part)?,
                _ => {}
            }
            return self.folder.put(&draft, &part);
        }
        Ok(())
    }

    fn spares(&self, path: &RelPath, present: &Metadata) -> bool {
        match (self.spare, self.ledger.known(path)) {
            // A run file's own key is soon written over, so that is no copy to rely on.
            _ if self.state.side.is_synced(path, scan::stamp(present))
                && (self.spare == Spare::Edited || !self.ledger.run_files.contains_key(path)) =>
            {
                false
            }
            (Spare::Edited | Spare::Changed, _)
                if self.ledger.run_file_content(path, scan::stamp(present)).is_some() =>
            {
                false
            }
            (Spare::Edited, _) if self.ledger.is_left_by_install(path, scan::stamp(present)) => false,
            (Spare::All, _) | (_, None) => true,
            (Spare::Edited, Some(known)) => is_edited(&path.under(&self.state.dir), present, known),
            (Spare::Changed, Some(known)) => known.stamp != scan::stamp(present),
        }
    }

    fn clear(&mut self, path: &RelPath) -> Result<()> {
        match self.folder.inspect(path)? {
            Some(present) if !present.is_dir() && self.spares(path, &present) => self.folder.move_aside(path),
            _ => self.folder.remove(path),
        }
    }

    /// A folder is not moved whole, since it may hold what is someone else's. A worker's copy is nobody's work.
    fn abandon(&mut self, path: &RelPath) -> Result<()> {
        match self.folder.inspect(path)? {
            _ if self.spare == Spare::Edited => self.clear(path),
            Some(present) if present.is_dir() => self.folder.remove(path),
            _ => self.folder.move_aside(path),
        }
    }
}

/// A state file outside the checkpoint only names one, and Coach's workers write theirs anew after each load.
fn is_edited(file: &Path, present: &Metadata, known: &HeldPath) -> bool {
    if !present.is_file() || known.state && known.outside || known.stamp.is_same_write(scan::stamp(present)) {
        return false;
    }
    let block_size = digest::block_size_for(present.len(), limits::MIN_PART_BYTES);
    let content =
        || OpenFile::open_any(file).and_then(|file| file.checksums(block_size)).map(|sums| sums.identity());
    present.len() != known.stamp.size || content().ok() != known.content
}

enum Prepared {
    InPlace(Stamp),
    Arriving(Stamp),
}

/// Restored files keep their order in time, and none lies in the future.
fn shift_into_the_past(entries: &[&Entry]) -> i64 {
    entries.iter().map(|entry| entry.mtime_ns.saturating_sub(time::now_nanos())).fold(0, i64::max)
}

fn sync_tree(root: &Path) -> Result<()> {
    let folders = walkdir::WalkDir::new(root)
        .min_depth(1)
        .into_iter()
        .flatten()
        .filter(|entry| entry.file_type().is_dir());
    folders.into_iter().try_for_each(|folder| durable::sync_directory(folder.path()))
}
