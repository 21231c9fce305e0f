//! Pins change by compare-and-swap without the lease. The holder's next write then fails, and is
//! made again on the head that has the pin, so a commit is never both pinned and dropped.

use std::sync::Arc;

use super::holder::describe;
use super::prefix::Repo;
use crate::error::{Error, Kind, Result};
use crate::model::commit::{Commit, Standing};
use crate::model::head::Head;
use crate::model::keys;
use crate::model::manifest::Manifest;
use crate::transfer::Unfenced;

/// At 19 bytes each, these keep head a few KiB.
const MAX_PINS: usize = 256;

pub async fn set(repo: &Repo, name: &str, is_pinned: bool) -> Result<Commit> {
    loop {
        let version = repo.head().await?.ok_or_else(|| repo.no_checkpoint())?;
        let view = repo.view_of(version.head.clone(), &Default::default()).await?;
        let pinned_namesake =
            view.kept().rfind(|c| !is_pinned && c.name == name && view.head.pins.contains(&c.id));
        let commit = match pinned_namesake.map_or_else(|| view.resolve(name), Ok) {
            Err(_)
                if view.gap.is_some()
                    && repo.head_since(Some(&version)).await?.is_some_and(|now| now.etag != version.etag) =>
            {
                continue;
            }
            resolved => resolved?.clone(),
        };
        let mut head = version.head.clone();
        if head.pins.contains(&commit.id) == is_pinned {
            return Ok(commit);
        }
        head.pins.retain(|id| *id != commit.id);
        if is_pinned {
            pin(repo, &mut head, &commit)?;
        }
        if repo
            .swap(Some(&version), &mut head)
            .await?
            .is_some_and(|now| now.head.pins.contains(&commit.id) == is_pinned)
        {
            return Ok(commit);
        }
    }
}

pub fn pin(repo: &Repo, head: &mut Head, commit: &Commit) -> Result<()> {
    if head.pins.len() >= MAX_PINS {
        return Err(Error::new(Kind::Usage, format!("{} already has {MAX_PINS} pins", repo.url()))
            .remedy("unpin one, or keep checkpoints by rule with --keep-every"));
    }
    head.pins.push(commit.id.clone());
    Ok(())
}

/// Adds the full copy of a delta to the catalog, in the same way. It is pending, so it has no plain key and takes the place of
/// nothing. `also` makes another change in the same write, or refuses it.
pub async fn add_beside(
    repo: &Repo,
    manifest: &Arc<Manifest>,
    delta: &Commit,
    also: impl Fn(&mut Head, &Commit) -> Result<()>,
) -> Result<Commit> {
    let (bytes, commit) = describe(manifest, Standing::Pending, &delta.source).await?;
    let commit = Commit { created: delta.created, first_id: Some(delta.id.clone()), ..commit };
    #[expect(clippy::disallowed_methods, reason = "the key is the attempt's own")]
    Unfenced::new(&repo.transfer).put(&keys::manifest(&manifest.id), bytes).await?;
    loop {
        let version = repo.head().await?.ok_or_else(|| repo.no_checkpoint())?;
        let mut view = repo.view_of(version.head.clone(), &Default::default()).await?;
        if let Some(added) = view.commit(&commit.id) {
            return Ok(added.clone());
        }
        (view.head.sequence, view.head.has_pending) = (view.head.sequence.saturating_add(1), true);
        let added = view.commits.push_mut(Commit { sequence: view.head.sequence, ..commit.clone() });
        also(&mut view.head, added)?;
        repo.repage(&mut view).await?;
        repo.swap(Some(&version), &mut view.head).await?;
    }
}
