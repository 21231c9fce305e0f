//! The folder for files that were in the way, in one batch for each change. It forgets half saves and unchanged files of
//! abandoned commits once they are old, and any other batch only when a later one has all of its bytes.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use walkdir::WalkDir;

use super::inspect;
use crate::disk::open_file::{CHUNK_BYTES, OpenFile};
use crate::disk::room::Room;
use crate::disk::state_dir::{ASIDE, StateDir};
use crate::disk::{durable, scan};
use crate::error::{IoContext, Result};
use crate::layout::family;
use crate::model::node::Stamp;
use crate::model::path::RelPath;
use crate::model::time::Timestamp;
use crate::model::{digest, document, id};

/// The last half save and the one before, which is enough to look into a crash that repeats.
const KEPT_BATCHES: usize = 2;
const INDEX: &str = "aside.json";

/// Files that nobody will miss, for as long as they have these stamps.
pub type Expendable = BTreeMap<RelPath, Stamp>;

#[derive(Default, Serialize, Deserialize)]
struct Index {
    /// Oldest first. A batch that is not listed, or a lost index, only means that files stay.
    batches: Vec<(RelPath, Expendable)>,
}

pub struct Batch {
    root: PathBuf,
    name: String,
    room: Arc<Room>,
    pub expendable: Expendable,
    /// The kinds of file that the trainer's committed saves have.
    saved_kinds: BTreeSet<String>,
    is_used: bool,
}

impl Batch {
    pub fn of(state: &StateDir) -> Self {
        let name = format!("at-{}-{}", Timestamp::now().to_string().replace(':', ""), &id::token()[..4]);
        let (root, room) = (state.path.join(ASIDE), state.room.clone());
        let ledger = state.ledger();
        let saved = ledger.held.iter().flat_map(|held| held.paths.keys());
        let saved_kinds = saved.map(|path| family(path.file_name())).collect();
        Self { root, name, room, saved_kinds, expendable: Expendable::new(), is_used: false }
    }

    /// Where the path goes, with its folder made.
    pub fn place_for(&mut self, path: &RelPath) -> Result<PathBuf> {
        let folder = self.root.join(&self.name);
        if !std::mem::replace(&mut self.is_used, true) {
            tracing::warn!(
                "moving {path:?}, and any other file in the way, to {folder:?}; delete that when you are sure"
            );
            durable::create_private_folder(&self.root)?;
        }
        let place = path.under(&folder);
        durable::create_directories(place.parent().unwrap_or(&folder)).map(|()| place)
    }

    /// A failure only leaves more in the folder.
    pub fn close(&self) {
        if self.is_used {
            self.trim().unwrap_or_else(|error| tracing::warn!("cannot tidy {:?}: {error}", self.root));
        }
    }

    fn trim(&self) -> Result<()> {
        let folder = self.root.join(&self.name);
        let is_expendable = |(path, stamp): &(RelPath, Stamp)| {
            self.expendable.get(path).is_some_and(|known| known.is_same_write(*stamp))
        };
        let own: Expendable = contents(&folder).into_iter().flatten().filter(is_expendable).collect();
        if !own.is_empty() {
            self.forget_old_batches(own.clone())?;
        }
        for earlier in self.batches_beside(&folder)? {
            let is_repeated = |(path, _): &(RelPath, Stamp)| {
                !own.contains_key(path)
                    && starts_with(&path.under(&folder), &path.under(&earlier)).unwrap_or(false)
            };
            if contents(&earlier).is_some_and(|files| files.iter().all(is_repeated)) {
                fs::remove_dir_all(&earlier).if_present("delete", &earlier)?;
            }
        }
        Ok(())
    }

    fn batches_beside(&self, folder: &Path) -> Result<Vec<PathBuf>> {
        let batches = fs::read_dir(&self.root).at("list", &self.root)?.flatten().map(|batch| batch.path());
        Ok(batches.filter(|batch| batch != folder && batch.is_dir()).collect())
    }

    fn forget_old_batches(&self, own: Expendable) -> Result<()> {
        let file = self.root.with_file_name(INDEX);
        let stored = fs::read(&file).ok().and_then(|bytes| document::decode(&bytes, INDEX).ok());
        let mut index: Index = stored.unwrap_or_default();
        self.room.note_save(own.values().map(|stamp| stamp.size).sum());
        index.batches.extend(RelPath::new(self.name.as_str()).map(|name| (name, own)));
        // Without us the trainer would have written over its half save, and needed no room beside it.
        while index.batches.len() > KEPT_BATCHES || !index.batches.is_empty() && self.room.spare_bytes() == 0
        {
            let (name, files) = index.batches.remove(0);
            let folder = name.under(&self.root);
            tracing::info!("deleting the half-saved or abandoned checkpoint in {folder:?}");
            let others = self.batches_beside(&folder)?;
            // The user may have put a file of their own beside the trainer's, which no other save has.
            let is_the_trainers = |(path, _): &(RelPath, Stamp)| {
                self.saved_kinds.contains(&family(path.file_name()))
                    || others.iter().any(|other| path.under(other).exists())
            };
            for (path, stamp) in files.into_iter().filter(is_the_trainers) {
                if inspect::within(&folder, &path)?.is_some_and(|now| scan::stamp(&now).is_same_write(stamp))
                {
                    self.delete(&path.under(&folder))?;
                }
            }
        }
        durable::replace(&file, &document::encode(&index)?)
    }

    /// Deletes the file, and the folders that this leaves empty.
    fn delete(&self, file: &Path) -> Result<()> {
        fs::remove_file(file).if_present("delete", file)?;
        file.ancestors().skip(1).find(|folder| *folder == self.root || fs::remove_dir(folder).is_err());
        Ok(())
    }
}

/// All but the folders, or `None` if something cannot be listed.
fn contents(batch: &Path) -> Option<Vec<(RelPath, Stamp)>> {
    let entries = WalkDir::new(batch)
        .into_iter()
        .filter(|entry| !entry.as_ref().is_ok_and(|entry| entry.file_type().is_dir()));
    let describe = |entry: walkdir::DirEntry| {
        let path = RelPath::new(entry.path().strip_prefix(batch).ok()?.to_str()?).ok()?;
        Some((path, scan::stamp(&entry.metadata().ok()?)))
    };
    entries.map(|entry| describe(entry.ok()?)).collect()
}

/// Whether `later` has all the bytes of `earlier`, as the same file or a longer log does.
fn starts_with(later: &Path, earlier: &Path) -> Result<bool> {
    let (earlier, later) = (OpenFile::open_any(earlier)?, OpenFile::open_any(later)?);
    if earlier.size() > later.size() || earlier.has_writer() {
        return Ok(false);
    }
    for chunk in digest::blocks(earlier.size(), CHUNK_BYTES) {
        if earlier.read(chunk.clone())? != later.read(chunk)? {
            return Ok(false);
        }
    }
    Ok(true)
}
