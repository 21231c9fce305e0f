//! Which keys a commit has, and which other commits may have the same.

use std::collections::BTreeSet;

use crate::model::commit::Commit;
use crate::model::digest::Digest;
use crate::model::manifest::{Location, Manifest};

/// A commit's keys as short hashes, so that thousands of commits fit in memory. A collision only
/// keeps a key or moves a commit without need.
#[derive(Default)]
pub struct KeySet {
    pub all: BTreeSet<u64>,
    /// Plain keys that hold the only copy of their bytes.
    pub sole: BTreeSet<u64>,
}

impl KeySet {
    pub fn of(manifest: &Manifest) -> Self {
        let sole = manifest.data_files().filter(|(_, stored)| stored.at == Location::Plain);
        Self {
            all: manifest.keys().map(|key| hash(&key)).collect(),
            sole: sole.map(|(entry, _)| hash(entry.path.as_str())).collect(),
        }
    }
}

pub fn hash(key: &str) -> u64 {
    Digest::of(key).short()
}

/// Whether two checkpoints can have a key in common. A layout gives each file of a named one to that name alone.
pub fn may_share_keys(commit: &Commit, name: &str, step: Option<u64>) -> bool {
    let extends = |long: &str, short: &str| {
        long.strip_prefix(short).is_some_and(|rest| !rest.starts_with(|c: char| c.is_ascii_digit()))
    };
    commit.step.is_none() || step.is_none() || extends(&commit.name, name) || extends(name, &commit.name)
}

/// Whether a commit may need a key of another checkpoint: as a plain key, or as the object of a fixed name.
pub fn may_claim_keys(commit: &Commit, name: &str, step: Option<u64>) -> bool {
    may_share_keys(commit, name, step) || commit.shares || commit.step == step
}
