//! What an upload under way tells followers, so that they can fetch its finished files before the commit. It is only a
//! hint: nothing is installed by it, and the manifest has the last word on every byte.

use serde::{Deserialize, Serialize};

use super::id::CommitId;
use super::keys::Name;
use super::manifest::Stored;
use super::path::RelPath;

/// An upload writes at most this many lists, and a follower reads no more.
pub const MOST_LISTS: u32 = 32;

/// The upload under way, as head has it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Uploading {
    pub id: CommitId,
    /// The size of all the files that it sends.
    pub bytes: u64,
    /// How many lists of finished files it has written.
    pub lists: u32,
}

impl Uploading {
    /// They lie among the attempt's objects, so that they are collected with those.
    pub fn list_keys(&self) -> impl Iterator<Item = String> + Send {
        (0..self.lists.min(MOST_LISTS)).map(|number| Name::sent_list(&self.id, number).object_key())
    }
}

/// The files that have been finished since the list before.
#[derive(Default, Serialize, Deserialize)]
pub struct SentList {
    pub files: Vec<SentFile>,
}

#[derive(Serialize, Deserialize)]
pub struct SentFile {
    pub path: RelPath,
    #[serde(flatten)]
    pub stored: Stored,
}
