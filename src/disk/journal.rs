//! The files that an unfinished commit has already uploaded, one JSON line each. It is never synced:
//! a line that is lost or torn only means that a file is sent again.

use std::collections::HashMap;
use std::fs::{self, File};
use std::io::Write;
use std::path::PathBuf;

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::access;
use super::state_dir::StateDir;
use crate::model::manifest::Stored;
use crate::model::node::Stamp;
use crate::model::path::RelPath;

#[derive(Clone, Serialize, Deserialize)]
pub struct Sent {
    pub path: RelPath,
    pub stamp: Stamp,
    pub etag: String,
    pub stored: Stored,
}

#[derive(Default)]
pub struct Journal {
    earlier: HashMap<RelPath, Sent>,
    file: Option<(Mutex<File>, PathBuf)>,
}

impl Journal {
    /// Lines written under another `scope` are dropped.
    pub fn open(state: &StateDir, scope: &str) -> Self {
        let path = state.path.join("uploads.jsonl");
        let text = String::from_utf8_lossy(&fs::read(&path).unwrap_or_default()).into_owned();
        let lines = text.strip_prefix(scope).unwrap_or_default().lines();
        let earlier: HashMap<_, _> = lines
            .filter_map(|line| serde_json::from_str::<Sent>(line).ok())
            .map(|sent| (sent.path.clone(), sent))
            .collect();
        let start = || {
            let _ = fs::remove_file(&path);
            File::create_new(&path)?.write_all(scope.as_bytes()).map(|()| access::inherit_owner(&path))
        };
        let is_usable = state.is_writable() && (!earlier.is_empty() || start().is_ok());
        let file = is_usable.then(|| File::options().append(true).open(&path).ok()).flatten();
        Self { earlier, file: file.map(|file| (Mutex::new(file), path)) }
    }

    pub fn earlier(&self, path: &RelPath, stamp: Stamp) -> Option<&Sent> {
        self.earlier.get(path).filter(|sent| sent.stamp == stamp)
    }

    pub fn add(&self, sent: &Sent) {
        if let (Some((file, _)), Ok(line)) = (&self.file, serde_json::to_string(sent)) {
            let _ = file.lock().write_all(format!("\n{line}").as_bytes());
        }
    }

    pub fn clear(&self) {
        if let Some((_, path)) = &self.file {
            let _ = fs::remove_file(path);
        }
    }
}
