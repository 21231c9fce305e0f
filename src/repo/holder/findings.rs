//! The reads that a new holder needs, made beside the write that takes the lease. They stand only if that write replaces
//! the very head that they went by, which shows that no other holder came between.

use std::sync::Arc;

use futures::future::{try_join, try_join3, try_join5};

use super::plain_contents::{self, PlainContents};
use crate::error::{Error, Result};
use crate::model::head::Head;
use crate::model::keys;
use crate::model::manifest::Manifest;
use crate::repo::attempt::{self, Attempt};
use crate::repo::catalog::View;
use crate::repo::foreign::{ForeignFinder, ForeignLook};
use crate::repo::foreign_keys::ForeignKeys;
use crate::repo::prefix::Repo;
use crate::repo::{probe, state_files};

pub struct PrefixFindings {
    pub(super) found: ForeignKeys,
    pub(super) attempts: Vec<Attempt>,
    pub(super) newest: Option<Arc<Manifest>>,
    pub(super) plain_keys: PlainContents,
    /// Whether a sweep would have anything to delete.
    pub(super) has_leftovers: bool,
}

/// `None` unless the prefix has no `.lock` and nothing new from another program. `view` has the commits of `head`.
pub async fn read(
    repo: &Repo,
    head: &Head,
    view: impl Future<Output = Arc<View>> + Clone,
) -> Result<Option<PrefixFindings>> {
    if !head.surveyed {
        return Ok(None);
    }
    let plain_keys = async {
        let newest = match &head.newest {
            Some(newest) => Some(repo.shared_manifest(newest).await?),
            None => None,
        };
        let plain = (head.plain.clone(), head.plain_etags);
        Ok::<_, Error>((plain_contents::read(repo, head, plain, newest.as_ref()).await?, newest))
    };
    // A head that has never been written is that of an empty prefix.
    let is_ours = async {
        Ok(match state_files::are_absent(head) {
            _ if head.token.is_empty() => true,
            false => state_files::are_ours(repo, head, &mut Default::default()).await?,
            true => matches!(
                ForeignFinder::default().look(repo, Some(&*view.clone().await)).await?,
                ForeignLook::Nothing(_)
            ),
        })
    };
    let leftovers =
        try_join3(attempt::unfinished(repo, head), probe::abandoned(repo), repo.transfer.list(keys::PAGES));
    let (plain_keys, is_ours, leftovers) = (Box::pin(plain_keys), Box::pin(is_ours), Box::pin(leftovers));
    let read = try_join5(
        plain_keys,
        is_ours,
        leftovers,
        ForeignKeys::read(repo, head),
        repo.transfer.stat(keys::LOCK),
    );
    let (((plain_keys, newest), is_ours, (attempts, probes, pages), found, lock), in_use) =
        try_join(read, async { Ok(view.clone().await.page_keys()) }).await?;
    let has_leftovers =
        !attempts.is_empty() || !probes.is_empty() || pages.iter().any(|page| !in_use.contains(&page.key));
    Ok((is_ours && lock.is_none()).then_some(PrefixFindings {
        found,
        attempts,
        newest,
        plain_keys,
        has_leftovers,
    }))
}
