//! Tags change by compare-and-swap without the lease, as pins do. A tag is set only on a commit that the swapped head keeps,
//! so a commit is never both tagged and dropped.

use super::prefix::Repo;
use super::this_process;
use crate::error::{Error, Kind, Result};
use crate::model::commit::Commit;
use crate::model::head::Head;
use crate::model::id::{self, CommitId};
use crate::model::tag::{MOST_TAGS, Tag};
use crate::model::text::nearest;

/// As the value that a tag is expected to have, it says that the tag must not exist.
pub const NONE: &str = "none";

/// One command's change to one tag, however often it has to be tried.
pub struct TagChange<'a> {
    name: &'a str,
    /// A name or an id of the checkpoint that the tag must be on, or `NONE`.
    expected: Option<String>,
    token: String,
}

impl<'a> TagChange<'a> {
    pub fn new(name: &'a str, expected: Option<&str>) -> Self {
        Self { name, expected: expected.map(|text| text.trim_end_matches('/').into()), token: id::token() }
    }

    /// Fails as `Conflict` if the tag is not as expected.
    pub fn check(&self, head: &Head) -> Result<()> {
        let Some(expected) = &self.expected else { return Ok(()) };
        let now = match head.tags.get(self.name) {
            None if expected == NONE => return Ok(()),
            Some(Tag { commit, .. }) if commit.name == *expected || commit.has_id(expected) => return Ok(()),
            None => "does not exist".into(),
            Some(Tag { commit, .. }) => format!("is on {:?}, commit {}", commit.name, commit.id),
        };
        let message =
            format!("the tag {:?} {now}, and {expected:?} was expected, so nothing was changed", self.name);
        Err(Error::new(Kind::Conflict, message)
            .remedy(format!("see who has moved it with `ckpt-sync tag URL {}`, and try again", self.name)))
    }

    /// Puts the tag on the commit, which that head keeps.
    pub fn apply(&self, head: &mut Head, commit: &Commit) -> Result<()> {
        self.check(head)?;
        match head.tags.get(self.name) {
            // Its history, and the commit that it can go back to, stay as they are.
            Some(tag) if tag.commit.version() == commit.version() => return Ok(()),
            None if head.tags.iter().len() >= MOST_TAGS => {
                return Err(Error::new(Kind::Usage, format!("there are {MOST_TAGS} tags already")).remedy(
                    "remove one with `ckpt-sync untag`; to only keep a checkpoint, use `ckpt-sync pin`",
                ));
            }
            _ => {}
        }
        head.tags.set(self.name, commit, self.token.clone(), this_process::host());
        Ok(())
    }

    /// Puts the tag on the full commit of that version. `None` if no such commit is kept.
    pub async fn set(&self, repo: &Repo, version: &CommitId) -> Result<Option<Commit>> {
        let mut tried = None;
        loop {
            let base = repo.head().await?.ok_or_else(|| repo.no_checkpoint())?;
            let mut moves = base.head.tags.get(self.name).into_iter().flat_map(|tag| &tag.moves);
            if tried.is_some() && moves.any(|made| made.token == self.token) {
                return Ok(tried);
            }
            let view = repo.view_of(base.head.clone(), &Default::default()).await?;
            let Some(commit) = view.of_version(version) else {
                // The holder deletes a page once head has left it.
                if view.gap.is_some() && repo.head().await?.is_some_and(|now| now.etag != base.etag) {
                    continue;
                }
                return Ok(None);
            };
            let mut head = base.head.clone();
            self.apply(&mut head, commit)?;
            tried = Some(commit.clone());
            if head == base.head
                || repo.swap(Some(&base), &mut head).await?.is_some_and(|now| now.head.token == head.token)
            {
                return Ok(tried);
            }
        }
    }

    /// Returns the commit that the tag was on.
    pub async fn remove(&self, repo: &Repo) -> Result<Commit> {
        let mut removed: Option<Tag> = None;
        loop {
            let base = repo.head().await?.ok_or_else(|| repo.no_checkpoint())?;
            // A tag that has been made anew since our try has none of the moves that we saw.
            let is_gone = |removed: &&Tag| {
                let mut moves = base.head.tags.get(self.name).into_iter().flat_map(|tag| &tag.moves);
                !moves.any(|made| Some(&made.token) == removed.last_move())
            };
            if let Some(removed) = removed.as_ref().filter(is_gone) {
                return Ok(removed.commit.clone());
            }
            let mut head = base.head.clone();
            removed = Some(head.tags.remove(self.name).ok_or_else(|| absent(repo, &base.head, self.name))?);
            self.check(&base.head)?;
            repo.swap(Some(&base), &mut head).await?;
        }
    }
}

pub fn absent(repo: &Repo, head: &Head, name: &str) -> Error {
    let guess = nearest(name, head.tags.iter().map(|(name, _)| name.as_str()));
    let guess = guess.map(|guess| format!("did you mean {guess:?}? ")).unwrap_or_default();
    Error::new(Kind::NoCheckpoint, format!("{} has no tag {name:?}", repo.url()))
        .remedy(format!("{guess}`ckpt-sync tag URL {name} CHECKPOINT` makes it"))
}
