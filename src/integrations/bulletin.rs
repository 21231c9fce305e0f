//! `--bulletin`: tells readers under another prefix that the alias has new bytes. As in Pipeline-PSRO's
//! `cloud_storage.py`, the alias's key is the body of the object, and with `_` for `/` its name.

use std::sync::Arc;

use parking_lot::Mutex;

use crate::config::StoreUrl;
use crate::error::{Error, Result};
use crate::model::id::CommitId;
use crate::model::manifest::Manifest;
use crate::transfer::{Transfer, Unfenced};

pub struct Bulletin {
    store: Unfenced,
    /// The prefix that has the alias.
    run: Arc<StoreUrl>,
    /// The commit that it was last posted for, or why that failed.
    posted: Mutex<Option<Result<CommitId>>>,
}

impl Bulletin {
    #[expect(clippy::disallowed_methods, reason = "its bytes are the same whoever writes them")]
    pub fn new(run: &Transfer, target: &Transfer) -> Self {
        Self { store: Unfenced::new(target), run: run.url.clone(), posted: Mutex::default() }
    }

    /// After a failure it is tried again with the next commit, and at the next check of the plain keys.
    pub async fn post(&self, newest: &Manifest) {
        let is_posted = matches!(&*self.posted.lock(), Some(Ok(id)) if *id == newest.id);
        let Some(alias) = newest.entries.iter().find(|entry| entry.alias && !is_posted) else { return };
        let key = self.run.full_key(alias.path.as_str());
        let posted = self.store.put(&format!("{}.txt", key.replace('/', "_")), key).await;
        let posted = posted.map_err(|error| error.context("cannot post the bulletin"));
        *self.posted.lock() = Some(posted.map(|_| newest.id.clone()));
    }

    pub fn failure(&self) -> Option<Error> {
        self.posted.lock().clone()?.err()
    }
}
