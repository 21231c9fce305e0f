//! Pins change by compare-and-swap without the lease. The holder's next write then fails, and is
//! made again on the head that has the pin, so a commit is never both pinned and dropped.

use super::prefix::Repo;
use crate::error::{Error, Kind, Result};
use crate::model::commit::Commit;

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
        head.pins.extend(is_pinned.then(|| commit.id.clone()));
        if is_pinned && head.pins.len() > MAX_PINS {
            return Err(Error::new(Kind::Usage, format!("{} already has {MAX_PINS} pins", repo.url()))
                .remedy("unpin one, or keep checkpoints by rule with --keep-every"));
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
