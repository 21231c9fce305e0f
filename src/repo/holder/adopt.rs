//! Taking over a prefix that another program wrote. Its newest checkpoint becomes a commit, and every
//! key found there is put on a list: none is ever pruned, and none is replaced before its bytes are safe.

use std::collections::BTreeSet;
use std::sync::Arc;

use tokio::time::sleep;

use super::commit;
use super::kind::CommitKind;
use super::lease::Claim;
use super::writer::Writer;
use super::{displace, key_set, manifests};
use crate::disk::staging::Staging;
use crate::error::{Kind, Result, Tolerate};
use crate::model::commit::Standing;
use crate::model::document::Link;
use crate::model::keys;
use crate::model::manifest::Manifest;
use crate::model::team::Ranks;
use crate::repo::attempt::{self, Attempt};
use crate::repo::foreign::{Foreign, ForeignFinder, ForeignLook};
use crate::repo::foreign_keys::ForeignKeys;
use crate::repo::listing::Listing;
use crate::repo::prefix::Repo;
use crate::repo::state_files;

/// Takes account of whatever another program has written, waiting while it holds its `.lock`.
/// What it downloads goes to `staging`, for the restore to use.
pub async fn survey(writer: &mut Writer, staging: Option<&Staging>) -> Result<()> {
    take_account(writer, staging, false).await
}

/// Like `survey`, but a `.lock` or data that makes no sense is no obstacle.
pub async fn survey_by_force(writer: &mut Writer) -> Result<()> {
    take_account(writer, None, true).await
}

/// Removes `.lock` once what it guards is in order. Another program's files are left as they are.
pub async fn unlock(writer: &mut Writer) -> Result<()> {
    if !writer.view().head.surveyed {
        return writer.plain_keys.lock.lift().await;
    }
    survey_by_force(writer).await?;
    writer.recover().await
}

async fn take_account(writer: &mut Writer, staging: Option<&Staging>, forced: bool) -> Result<()> {
    let view = writer.view();
    writer.inventory.found = ForeignKeys::read(&writer.fenced.repo, &view.head).await?;
    if view.head.surveyed
        && !state_files::are_absent(&view.head)
        && state_files::are_ours(&writer.fenced.repo, &view.head, &mut Default::default()).await?
    {
        return Ok(());
    }
    let repo = if forced { writer.fenced.repo.without_waits() } else { writer.fenced.repo.clone() };
    let (mut foreign_finder, mut is_announced) = (ForeignFinder::default(), false);
    loop {
        match foreign_finder.look(&repo, view.head.surveyed.then_some(&*view)).await? {
            ForeignLook::NoneWhole(_, error) if !forced => return Err(error),
            ForeignLook::Nothing(_) if view.head.surveyed => return Ok(()),
            ForeignLook::Nothing(listing) | ForeignLook::NoneWhole(listing, _) => {
                return record_found(writer, &listing).await;
            }
            ForeignLook::Found(foreign) => {
                if let Some(manifest) = foreign.download(staging, &|_| true).await.tolerate(Kind::Changed)? {
                    return adopt(writer, &foreign, manifest).await;
                }
            }
            ForeignLook::Busy(why) if !std::mem::replace(&mut is_announced, true) => {
                tracing::info!("waiting for {}: {why}", repo.url())
            }
            ForeignLook::Busy(_) => {}
        }
        writer.fenced.lease.confirm().await?;
        sleep(repo.settings.poll).await;
    }
}

async fn record_found(writer: &mut Writer, listing: &Listing) -> Result<()> {
    let found = list_found(writer, listing, None).await?;
    writer
        .fenced
        .update(|head, _| {
            (head.surveyed, head.found) = (true, found.clone());
        })
        .await
}

async fn adopt(writer: &mut Writer, foreign: &Foreign, manifest: Manifest) -> Result<()> {
    let found = list_found(writer, &foreign.listing, Some(&manifest)).await?;
    let is_safe_in_place =
        manifest.step > writer.view().head.retired_step && manifest.entries.iter().all(|entry| !entry.shared);
    let manifest = match is_safe_in_place {
        true => {
            let attempt = Attempt::new(&manifest.name, manifest.step);
            attempt::announce(&writer.fenced.repo, &attempt).await?;
            Arc::new(Manifest { id: attempt.id, ..manifest })
        }
        false => displace::move_to_objects(&writer.fenced, manifest, displace::Losses::Refused).await?,
    };
    let mut commit = manifests::store(&writer.fenced, &manifest, Standing::Adopted).await?;
    commit.source = "adopted".into();
    let uploaded = commit::Uploaded::new(&writer.fenced.repo.settings, manifest, CommitKind::Newest);
    let entered = commit::enter((&writer.fenced, &mut writer.inventory), &uploaded, &commit, |head| {
        (head.surveyed, head.found) = (true, found.clone());
        (head.ready, head.finished) = (foreign.listing.has(keys::READY), foreign.listing.has(keys::FINISHED));
    });
    entered.await?;
    tracing::info!(commit = %commit.id, "adopted {:?}, which another program wrote", commit.name);
    Ok(())
}

async fn list_found(
    writer: &mut Writer,
    listing: &Listing,
    adopted: Option<&Manifest>,
) -> Result<Option<Link>> {
    let view = writer.view();
    writer.inventory.found.adopted.extend(
        adopted.iter().flat_map(|manifest| &manifest.entries).map(|entry| entry.path.as_str().to_owned()),
    );
    let mut ours = BTreeSet::<u64>::new();
    for commit in &view.commits {
        ours.extend(
            writer
                .inventory
                .key_set(commit)
                .await
                .tolerate(Kind::Damaged)?
                .iter()
                .flat_map(|key_set| &key_set.all),
        );
    }
    let is_other = |key: &&String| {
        !keys::MARKERS.contains(&key.as_str())
            && !writer.inventory.found.adopted.contains(*key)
            && !ours.contains(&key_set::hash(key))
    };
    writer.inventory.found.other.extend(listing.objects.keys().filter(is_other).cloned());
    if writer.inventory.found.adopted.is_empty() && writer.inventory.found.other.is_empty() {
        return Ok(None);
    }
    writer.fenced.repo.write_linked("found", &writer.inventory.found).await.map(Some)
}

/// Does for a silent leader what it would do on its return, if it has left `.lock` up.
pub async fn unlock_for_absent_leader(repo: &Repo, leader: u32) -> Result<()> {
    if repo.transfer.stat(keys::LOCK).await?.is_none() {
        return Ok(());
    }
    let Some(mut writer) = Writer::acquire(repo, &Claim::once()).await.tolerate(Kind::LeaseHeld)? else {
        return Ok(());
    };
    tracing::warn!("node {leader} is silent; removing the .lock that it left");
    let unlocked = async {
        writer.fenced.lease.note_missing(Ranks::of([leader]));
        writer.fenced.update_team(|team| team.call = None).await?;
        survey(&mut writer, None).await?;
        writer.recover().await
    };
    let unlocked = unlocked.await;
    writer.release().await;
    unlocked
}
