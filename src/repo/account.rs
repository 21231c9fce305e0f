//! The account as a reader of the bucket gets it: what the publisher last recorded, and what the bucket shows by itself.

use super::catalog::View;
use super::prefix::Repo;
use super::verify;
use crate::error::{Kind, Result};
use crate::model::account::{Account, Cause, NotSafe};
use crate::model::commit::Commit;

/// Each costs the reading of a manifest and a listing, and a sweep may have thousands.
const MOST_CHECKED: usize = 12;

/// `is_locked` says that `.lock` is up, which shows an upload sooner than head does.
pub async fn of(repo: &Repo, view: &View, is_locked: bool) -> Result<Account> {
    let (head, needed) = (&view.head, view.needed());
    let checks = needed.iter().take(MOST_CHECKED).map(|commit| loss(repo.clone(), Commit::clone(commit)));
    let lost = repo.transfer.each(checks.collect::<Vec<_>>()).await?.into_iter().flatten();
    let unconfirmed = needed
        .iter()
        .filter_map(|commit| Some(NotSafe::save(Cause::Unconfirmed, &commit.name, commit.evidence.doubt()?)));
    let is_uploading = is_locked
        && head.restorable_deltas().is_empty()
        && head.lease.is_some()
        && head.plain == head.newest
        && head.not_safe.is_empty();
    let uploading = is_uploading.then(NotSafe::later_save);
    let items = lost
        .chain(view.not_safe())
        .chain(head.not_safe.items.iter().cloned())
        .chain(unconfirmed)
        .chain(uploading);
    Ok(Account { more: head.not_safe.more, ..items.collect() })
}

async fn loss(repo: Repo, commit: Commit) -> Result<Option<NotSafe>> {
    let fault = match verify::presence(&repo, &commit).await {
        Err(fault) if fault.kind == Kind::Damaged => fault,
        present => return present.map(|()| None),
    };
    // It may have been pruned since head was read.
    let is_kept = repo.view().await?.is_some_and(|now| now.commit(&commit.id).is_some_and(Commit::is_kept));
    Ok(is_kept.then(|| {
        NotSafe::file(Cause::Damaged, &commit.name, &format!("cannot be restored: {}", fault.message()))
    }))
}
