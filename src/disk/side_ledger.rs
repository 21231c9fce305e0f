//! The side files that are known to be the same here and in the bucket. It is a file of its own, so that
//! no commit waits for it. Losing it costs a comparison of each file, never an upload of the same bytes.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::{blocking, durable};
use crate::model::document;
use crate::model::name_pattern::pattern;
use crate::model::node::{Node, NodeKind, Stamp};
use crate::model::path::RelPath;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct SyncedFile {
    pub stamp: Stamp,
    /// The ETag of the object that has the same bytes. An input has none.
    pub etag: Option<String>,
    /// Whether that object has a record, and so is not another program's.
    pub is_recorded: bool,
    /// It came down from the bucket, where another program may keep it up to date.
    #[serde(default)]
    pub is_received: bool,
    #[serde(default)]
    pub growth: Growth,
    /// This process has uploaded it.
    #[serde(skip)]
    pub is_of_this_run: bool,
}

/// How a log last changed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Growth {
    #[default]
    Unknown,
    Appended,
    /// It was written anew, and was no shorter for it.
    Rewritten,
}

impl SyncedFile {
    pub fn sent(stamp: Stamp, etag: String) -> Self {
        Self { is_received: false, is_of_this_run: true, ..Self::received(stamp, Some(etag), true) }
    }

    pub fn received(stamp: Stamp, etag: Option<String>, is_recorded: bool) -> Self {
        Self { stamp, etag, is_recorded, is_received: true, growth: Growth::Unknown, is_of_this_run: false }
    }
}

#[derive(Default, Serialize, Deserialize)]
struct Contents {
    url: String,
    files: BTreeMap<RelPath, SyncedFile>,
    /// Files that their writer may have died in, until they are written again.
    #[serde(default)]
    suspects: BTreeMap<RelPath, Stamp>,
    #[serde(skip)]
    is_dirty: bool,
}

pub struct SideLedger {
    contents: Arc<Mutex<Contents>>,
    /// `None` for a directory that we may only read. It is locked while the file is being written.
    file: Option<Arc<Mutex<PathBuf>>>,
}

impl SideLedger {
    pub(super) fn load(state_dir: &Path, url: &str, is_writable: bool) -> Self {
        let path = state_dir.join("side.json");
        let stored = std::fs::read(&path).ok().and_then(|bytes| document::decode(&bytes, "side.json").ok());
        let stored = stored.filter(|stored: &Contents| stored.url == url);
        let contents = stored.unwrap_or_else(|| Contents { url: url.into(), ..Contents::default() });
        Self { contents: Arc::new(contents.into()), file: is_writable.then(|| Arc::new(path.into())) }
    }

    pub fn get(&self, path: &RelPath) -> Option<SyncedFile> {
        self.contents.lock().files.get(path).cloned()
    }

    /// Whether the file's last version, or a file whose path differs only in its numbers, has had that size.
    pub fn is_usual_size(&self, path: &RelPath, size: u64) -> bool {
        let kind = pattern(path.as_str());
        self.contents
            .lock()
            .files
            .iter()
            .any(|(other, known)| known.stamp.size == size && pattern(other.as_str()) == kind)
    }

    pub fn is_input(&self, path: &RelPath) -> bool {
        self.get(path).is_some_and(|known| known.etag.is_none())
    }

    pub fn is_received(&self, path: &RelPath, stamp: Stamp) -> bool {
        self.get(path).is_some_and(|known| known.is_received && known.stamp.is_same_write(stamp))
    }

    /// The files that went up from here, as they were then.
    pub fn sent(&self) -> Vec<Node> {
        let contents = self.contents.lock();
        let sent = contents.files.iter().filter(|(_, known)| known.is_recorded && !known.is_received);
        sent.map(|(path, known)| Node::new(path.clone(), NodeKind::File, 0, known.stamp)).collect()
    }

    pub fn paths(&self) -> Vec<RelPath> {
        self.contents.lock().files.keys().cloned().collect()
    }

    /// Whether the file has not been written since we uploaded or installed it.
    pub fn is_synced(&self, path: &RelPath, stamp: Stamp) -> bool {
        self.contents.lock().files.get(path).is_some_and(|known| known.stamp.is_same_write(stamp))
    }

    pub fn note(&self, path: &RelPath, mirrored: SyncedFile) {
        let mut contents = self.contents.lock();
        contents.files.insert(path.clone(), mirrored);
        contents.suspects.remove(path);
        contents.is_dirty = true;
    }

    pub fn suspect(&self, path: &RelPath, stamp: Stamp) {
        let mut contents = self.contents.lock();
        contents.is_dirty |= contents.suspects.insert(path.clone(), stamp) != Some(stamp);
    }

    pub fn is_suspect(&self, path: &RelPath, stamp: Stamp) -> bool {
        self.contents.lock().suspects.get(path).is_some_and(|known| known.is_same_write(stamp))
    }

    pub fn forget(&self, path: &RelPath) {
        let mut contents = self.contents.lock();
        contents.is_dirty |= contents.files.remove(path).is_some();
    }

    pub async fn save(&self) {
        let Some(file) = self.file.clone().filter(|_| self.contents.lock().is_dirty) else { return };
        let contents = self.contents.clone();
        let saved = blocking(move || {
            let path = file.lock();
            let bytes = {
                let mut contents = contents.lock();
                contents.is_dirty = false;
                document::encode(&*contents)?
            };
            durable::replace(&path, &bytes)
        });
        saved.await.unwrap_or_else(|error| tracing::warn!("{error}"));
    }
}
