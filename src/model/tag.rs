//! Names for commits, which head holds. A tag has a copy of its commit, so that a follower needs no other document to find
//! it, and it keeps the commit before too, so that a promotion can be undone.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::commit::{CheckpointLabel, Commit};
use super::id::CommitId;
use super::time::Timestamp;

/// A tag with all its moves takes about 2 KiB, and every follower reads head whenever it changes.
pub const MOST_TAGS: usize = 32;
const MOST_MOVES: usize = 10;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Tags(BTreeMap<String, Tag>);

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Tag {
    pub commit: Commit,
    /// The commit that it named before its last move.
    pub previous: Option<CommitId>,
    /// The latest comes first.
    pub moves: Vec<TagMove>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct TagMove {
    /// Unique to the move, so that a writer whose reply was lost does not make it twice.
    pub token: String,
    pub to: CheckpointLabel,
    pub at: Timestamp,
    pub host: String,
}

impl Tag {
    pub fn last_move(&self) -> Option<&String> {
        self.moves.first().map(|last| &last.token)
    }
}

impl Tags {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn get(&self, name: &str) -> Option<&Tag> {
        self.0.get(name)
    }

    pub fn iter(&self) -> impl ExactSizeIterator<Item = (&String, &Tag)> {
        self.0.iter()
    }

    /// The names of the tags that name the commit.
    pub fn on<'a>(&'a self, id: &'a CommitId) -> impl Iterator<Item = &'a str> {
        self.iter().filter(move |(_, tag)| tag.commit.id == *id).map(|(name, _)| name.as_str())
    }

    /// Whether the last move of some tag was away from the commit.
    pub fn has_left(&self, id: &CommitId) -> bool {
        self.0.values().any(|tag| tag.previous.as_ref() == Some(id))
    }

    pub fn set(&mut self, name: &str, commit: &Commit, token: String, host: String) {
        let (previous, mut moves) =
            self.0.remove(name).map(|tag| (Some(tag.commit.id), tag.moves)).unwrap_or_default();
        moves.insert(0, TagMove { token, to: commit.into(), at: Timestamp::now(), host });
        moves.truncate(MOST_MOVES);
        self.0.insert(name.into(), Tag { commit: commit.clone(), previous, moves });
    }

    pub fn remove(&mut self, name: &str) -> Option<Tag> {
        self.0.remove(name)
    }

    /// Follows a commit to its new id. `refresh` must come before head is written.
    pub fn rename(&mut self, old: &CommitId, new: &CommitId) {
        let ids = self.0.values_mut().flat_map(|tag| tag.previous.iter_mut().chain([&mut tag.commit.id]));
        ids.filter(|id| *id == old).for_each(|id| id.clone_from(new));
    }

    /// Makes each tag's copy of its commit the same as the catalog's.
    pub fn refresh(&mut self, commits: &[Commit]) {
        for tag in self.0.values_mut() {
            if let Some(commit) = commits.iter().find(|commit| commit.id == tag.commit.id) {
                tag.commit.clone_from(commit);
            }
        }
    }
}
