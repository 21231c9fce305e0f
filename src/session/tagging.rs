//! One move of a tag. The version is chosen once, so a save that comes meanwhile is never tagged in its place, and it is
//! tagged only as a full commit whose objects are in the store.

use super::rebuild::store_delta_whole;
use crate::error::{Error, Kind, Result};
use crate::model::commit::{Commit, Standing};
use crate::repo::tags::{self, TagChange};
use crate::repo::{Repo, View, choose, verify};

/// A running publisher may sweep the prefix, or store the commit anew, while we work.
const TRIES: usize = 4;

#[derive(Clone, Copy)]
pub enum TagTarget<'a> {
    /// A checkpoint's name, a commit id, another tag, `best` or `last`.
    Named(&'a str),
    /// The commit that the tag was on before its last move.
    Previous,
}

/// `expected` is as in `TagChange`. Returns the commit that the tag is now on, and the one that it was on.
pub async fn move_tag(
    repo: &Repo,
    name: &str,
    target: TagTarget<'_>,
    expected: Option<&str>,
) -> Result<(Commit, Option<Commit>)> {
    let mut view = choose::view_with_best(repo).await?.ok_or_else(|| repo.no_checkpoint())?;
    let before = view.head.tags.get(name).map(|tag| tag.commit.clone());
    if before.is_none() && view.kept().chain(view.head.followed()).any(|commit| commit.name == name) {
        return Err(Error::new(
            Kind::Usage,
            format!("{name:?} is the name of a checkpoint, so it cannot be a tag's"),
        )
        .remedy("give the tag first and the checkpoint second"));
    }
    TagChange::new(name, expected).check(&view.head)?;
    let wanted = choose_commit(repo, &view, name, target)?.clone();
    let change = match target {
        // Two who go back at once must not undo each other.
        TagTarget::Previous => TagChange::new(name, before.as_ref().map(|commit| commit.version().as_str())),
        TagTarget::Named(_) => TagChange::new(name, expected),
    };
    for tries in 1.. {
        match try_move(repo, &view, &change, &wanted).await {
            Err(error) if matches!(error.kind, Kind::Damaged | Kind::Changed) && tries < TRIES => {
                view = repo.view().await?.unwrap_or_default();
            }
            Ok(Some(commit)) => return Ok((commit, before)),
            Ok(None) => break,
            Err(error) => return Err(error),
        }
    }
    Err(Error::new(Kind::NoCheckpoint, format!("{:?} was pruned before it could be tagged", wanted.name))
        .remedy("choose another from `ckpt-sync ls`"))
}

fn choose_commit<'v>(repo: &Repo, view: &'v View, name: &str, target: TagTarget) -> Result<&'v Commit> {
    match target {
        TagTarget::Named("last") => view.head.followed().ok_or_else(|| repo.no_checkpoint()),
        TagTarget::Named("best") => view.resolve_any(view.head.best().ok_or_else(|| choose::no_best(repo))?),
        TagTarget::Named(checkpoint) => view.resolve_any(checkpoint),
        TagTarget::Previous => {
            let tag = view.head.tags.get(name).ok_or_else(|| tags::absent(repo, &view.head, name))?;
            tag.previous.as_ref().and_then(|id| view.commit(id)).ok_or_else(|| {
                Error::new(
                    Kind::NoCheckpoint,
                    format!("the tag {name:?} has no earlier checkpoint to go back to"),
                )
                .remedy("name one from `ckpt-sync ls`")
            })
        }
    }
}

/// `None` if the bucket no longer has that version.
async fn try_move(
    repo: &Repo,
    view: &View,
    change: &TagChange<'_>,
    wanted: &Commit,
) -> Result<Option<Commit>> {
    let Some(full) = view.of_version(wanted.version()) else {
        if view.delta_named(wanted.id.as_str()).is_none() {
            return Ok(None);
        }
        let stored = store_delta_whole(repo, &view.head, wanted, |head, commit| change.apply(head, commit));
        return Box::pin(stored).await.map(Some);
    };
    let refuse = |error: Error| {
        error.context(format!("cannot tag {:?}", full.name)).remedy("choose another from `ckpt-sync ls`")
    };
    if full.standing == Standing::Damaged || view.head.damaged.contains(&full.id) {
        return Err(refuse(Error::new(Kind::Damaged, format!("the commit {} is damaged", full.id))));
    }
    verify::presence(repo, full)
        .await
        .map_err(|error| if error.kind == Kind::Damaged { refuse(error) } else { error })?;
    change.set(repo, wanted.version()).await
}
