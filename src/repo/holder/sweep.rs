//! Collects what failed attempts left. It deletes only keys that an attempt announced and that no commit has.

use std::collections::BTreeSet;

use futures::future::try_join3;

use super::fenced::Fenced;
use super::inventory::Inventory;
use super::key_set::may_claim_keys;
use crate::error::{Kind, Result, Tolerate};
use crate::model::keys;
use crate::repo::attempt::{self, Attempt};
use crate::repo::probe;

/// Deletes what failed attempts left. Everything is listed before
/// the write that proves the lease, so nothing of a later holder can be among it.
pub async fn leftovers(fenced: &Fenced, inventory: &mut Inventory) -> Result<()> {
    let ((), mut attempts, pages) = try_join3(
        probe::sweep(&fenced.repo),
        attempt::unfinished(&fenced.repo, &fenced.view().head),
        fenced.repo.transfer.list(keys::PAGES),
    )
    .await?;
    attempts.retain(|attempt| !fenced.lease.dropped_deltas.lock().contains_key(&attempt.id));
    let in_use = fenced.view().page_keys();
    if fenced.view().gap.is_some()
        || attempts.is_empty() && pages.iter().all(|page| in_use.contains(&page.key))
    {
        return Ok(());
    }
    let sweeps = fenced.view().head.sweeps.saturating_add(1);
    fenced
        .update(|head, commits| {
            head.sweeps = sweeps;
            for attempt in attempts
                .iter()
                .filter(|attempt| !attempt.plain.is_empty() && commits.iter().all(|c| c.id != attempt.id))
            {
                head.retire(attempt.step);
            }
        })
        .await?;
    let in_use: BTreeSet<_> = fenced.view().page_keys().into_iter().collect();
    fenced
        .delete_all(pages.into_iter().map(|page| page.key).filter(|key| !in_use.contains(key)).collect())
        .await?;
    // A delta's commit may have landed late. After the fence none can.
    let view = fenced.view();
    for attempt in attempts.iter().filter(|attempt| !view.head.has_delta(&attempt.id)) {
        collect(fenced, inventory, attempt).await.tolerate(Kind::Damaged)?;
    }
    Ok(())
}

async fn collect(fenced: &Fenced, inventory: &mut Inventory, attempt: &Attempt) -> Result<()> {
    let (view, transfer) = (fenced.view(), fenced.repo.transfer.clone());
    let mut keys: Vec<_> =
        transfer.list(&keys::blobs(&attempt.id)).await?.into_iter().map(|blob| blob.key).collect();
    if view.commit(&attempt.id).is_none() {
        keys.extend(
            attempt.plain.iter().filter(|path| !keys::is_reserved(path)).map(|path| path.as_str().to_owned()),
        );
        keys.push(keys::manifest(&attempt.id));
    }
    let owners =
        view.commits.iter().filter(|commit| may_claim_keys(commit, &attempt.name, attempt.step)).collect();
    let keys = inventory.unclaimed(keys, owners).await?;
    fenced.abort_uploads(attempt.large.clone()).await?;
    fenced.delete_all(keys).await?;
    fenced.delete(&keys::attempt(&attempt.id)).await?;
    inventory.attempts.retain(|other| other.id != attempt.id);
    Ok(())
}
