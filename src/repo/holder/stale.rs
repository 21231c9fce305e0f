//! Finds the plain keys that must go before a reader is pointed at a checkpoint.

use std::collections::BTreeSet;

use super::fenced::Fenced;
use super::inventory::Inventory;
use crate::error::{Kind, Result, Tolerate};
use crate::model::commit::Commit;
use crate::model::keys;
use crate::model::manifest::Manifest;
use crate::repo::side_records;

/// Plain keys that a reader would take for a part of `new`, or that the snapshot before it had:
/// those of its other versions, whether they were committed or only attempted.
pub async fn keys(
    fenced: &Fenced,
    inventory: &Inventory,
    old: Option<&Manifest>,
    new: Option<&Manifest>,
    is_check: bool,
) -> Result<Vec<String>> {
    let plain_keys = |manifest: &Manifest| {
        let plain = manifest.data_files().filter(|(entry, stored)| stored.has_plain_key() && !entry.shared);
        plain.map(|(entry, _)| entry.path.as_str().to_owned()).collect::<BTreeSet<_>>()
    };
    let mut stale = old.filter(|old| old.step.is_none()).map(plain_keys).unwrap_or_default();
    let shared = old.into_iter().flat_map(Manifest::plain_copies).filter(|(entry, _)| entry.shared);
    stale.extend(shared.map(|(entry, _)| entry.path.as_str().to_owned()));
    // Between checks, the versions of a fixed name before the last have been dealt with.
    if let Some(new) = new.filter(|new| new.step.is_some() || is_check) {
        let view = fenced.view();
        let is_other_version = |c: &&Commit| c.name == new.name && c.id != new.id && c.has_plain_keys();
        for commit in view.commits.iter().filter(is_other_version).collect::<Vec<_>>() {
            match old.filter(|old| old.id == commit.id) {
                Some(old) => stale.extend(plain_keys(old)),
                None => stale.extend(
                    fenced
                        .repo
                        .manifest(commit)
                        .await
                        .tolerate(Kind::Damaged)?
                        .iter()
                        .flat_map(|other| plain_keys(other)),
                ),
            }
        }
        let attempted = inventory
            .attempts
            .iter()
            .filter(|attempt| attempt.name == new.name)
            .flat_map(|attempt| &attempt.plain);
        stale.extend(attempted.filter(|path| !keys::is_reserved(path)).map(|path| path.as_str().to_owned()));
    }
    let wanted: BTreeSet<_> = new.into_iter().flat_map(Manifest::keys).collect();
    // An adopted commit has its bytes in objects by now, and its file must not pass for a part of the new version.
    let is_taken_for_part = |key: &str| {
        new.is_some_and(|new| {
            new.entries.iter().any(|entry| entry.state || entry.marker) && key.starts_with(&new.name)
        })
    };
    stale.retain(|key| {
        !wanted.contains(key)
            && (!inventory.found.contains(key) || inventory.found.is_adopted(key) && is_taken_for_part(key))
    });
    let mut stale = fenced.repo.transfer.find(stale).await?;
    side_records::spare_side_files(&fenced.repo, &mut stale).await?;
    Ok(stale.into_keys().collect())
}
