//! What a follower remembers of its server between runs. Losing it costs a wait for the store at the next start, and the
//! protection of a folder that the server may still be reading.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::{blocking, durable};
use crate::model::commit::CheckpointLabel;
use crate::model::document;
use crate::model::id::CommitId;

const FILE: &str = "served.json";
/// The first, the one that is being asked for, and the one before that.
const MOST_UNANSWERED: usize = 3;

/// A checkpoint as the hooks are told of it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Installed {
    /// In the directory, where it may be named for its id.
    pub name: String,
    pub path: String,
    pub commit: CommitId,
    pub label: CheckpointLabel,
}

/// What a follower was told to follow, and where to.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Subscription {
    pub dir: String,
    pub tag: Option<String>,
    pub run_id: Option<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Served {
    pub subscription: Subscription,
    /// The last install that workers were told of, and whether `.ready` came with it.
    pub installed: Option<(Installed, bool)>,
    /// The last one whose hooks have succeeded.
    pub loaded: Option<Installed>,
    /// Those that the server may have loaded since, oldest first: it was started on one, or a hook was cut off or failed after the load.
    pub unanswered: Vec<Installed>,
}

impl Served {
    /// Says whether it was among them before. A server that never answers must not fill the disk, so only the first and the latest stay.
    pub fn note_unanswered(&mut self, installed: &Installed) -> bool {
        let was_known = self.unanswered.iter().any(|known| known.name == installed.name);
        self.unanswered.extend((!was_known).then(|| installed.clone()));
        if self.unanswered.len() > MOST_UNANSWERED {
            self.unanswered.remove(1);
        }
        was_known
    }
}

#[derive(Clone)]
pub struct ServedFile {
    path: PathBuf,
    served: Arc<Mutex<Served>>,
    /// Locked while the file is being written.
    turn: Arc<Mutex<()>>,
}

impl ServedFile {
    /// A file that is missing or damaged counts as empty. It blocks.
    pub fn load(state_dir: &Path) -> Self {
        let path = state_dir.join(FILE);
        let served = std::fs::read(&path).ok().and_then(|bytes| document::decode(&bytes, FILE).ok());
        Self { path, served: Arc::new(Mutex::new(served.unwrap_or_default())), turn: Arc::default() }
    }

    pub fn get(&self) -> Served {
        self.served.lock().clone()
    }

    /// A full disk must not keep a server from its weights, so after an error the change only holds in memory.
    pub async fn record(&self, change: impl FnOnce(&mut Served)) {
        let before = self.get();
        change(&mut self.served.lock());
        if before == self.get() {
            return;
        }
        let file = self.clone();
        let written = blocking(move || {
            let _turn = file.turn.lock();
            durable::replace(&file.path, &document::encode(&file.get())?)
        });
        written.await.unwrap_or_else(|error| tracing::warn!("{error}"));
    }
}
