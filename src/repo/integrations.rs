//! The points at which the core calls on the conventions of particular tools, without knowing which they are.

use async_trait::async_trait;

use crate::error::{Error, Result};
use crate::model::head::Head;
use crate::model::manifest::Manifest;
use crate::transfer::Transfer;

#[async_trait]
pub trait Integrations: Send + Sync {
    /// The checkpoint that something other than the trainer now calls `best` or `last`, in a run of this layout.
    async fn name_for(&self, transfer: &Transfer, word: &str, layout: &str) -> Result<Option<String>>;

    /// What head is to record as `best`, before anything is pruned.
    async fn best(&self, transfer: &Transfer, head: &Head) -> Result<Option<String>>;

    /// May add entries for files that the manifest already has.
    fn before_commit(&self, manifest: &mut Manifest);

    /// The plain keys now agree with the newest commit. A failure here holds back no commit.
    async fn after_plain_keys(&self, newest: &Manifest);

    /// The last failure of `after_plain_keys`, for the alarm.
    fn failure(&self) -> Option<Error>;

    /// Whether a worker gets `.ready` with a checkpoint of this layout, although the prefix has none.
    fn implies_ready(&self, layout: &str) -> bool;
}
