//! Checks of a commit's bytes in the store. They change no commit, and only note in head which are damaged.

use std::collections::{BTreeMap, BTreeSet};

use super::listing::Listing;
use super::prefix::Repo;
use super::side_records;
use crate::error::{Error, Kind, Result};
use crate::model::commit::Commit;
use crate::model::document::damaged;
use crate::model::head::Head;
use crate::model::id::CommitId;
use crate::model::keys;
use crate::model::manifest::{Checksums, Manifest};
use crate::store::Listed;
use crate::transfer::{Downloader, Expected, Transfer};

/// At 19 bytes each, these keep head a few KiB.
const MOST_NOTED: usize = 128;

/// Fails as `Damaged` unless each object is there with its size. Returns what it found of the
/// manifest's keys.
pub async fn check_presence(repo: &Repo, manifest: &Manifest) -> Result<BTreeMap<String, Listed>> {
    let present = repo.transfer.find(manifest.keys().collect()).await?;
    for (entry, stored) in manifest.data_files().chain(manifest.variants()) {
        let is_amiss = |key: &String| present.get(key).is_none_or(|listed| listed.size != stored.sums.size);
        if let Some(key) = stored.key(&entry.path).filter(is_amiss) {
            return Err(damaged(&repo.url().place(&key), "it is missing or has the wrong size"));
        }
    }
    Ok(present)
}

/// The same for a commit and its manifest.
pub async fn presence(repo: &Repo, commit: &Commit) -> Result<()> {
    check_presence(repo, &*repo.manifest(commit).await?).await.map(drop)
}

/// Notes in head which of the commits that were read are damaged, so that `status` says so and a publisher that has their
/// files sends them again. Like a pin, it needs no lease.
pub async fn note(repo: &Repo, verdicts: &[(CommitId, bool)]) -> Result<()> {
    while let Some(version) = repo.head().await? {
        let mut head = version.head.clone();
        head.damaged.retain(|id| verdicts.iter().all(|(read, _)| read != id));
        head.damaged.extend(verdicts.iter().filter(|(_, is_damaged)| *is_damaged).map(|(id, _)| id.clone()));
        head.damaged.truncate(MOST_NOTED);
        let is_noted =
            |now: &Head| now.damaged.iter().collect::<BTreeSet<_>>() == head.damaged.iter().collect();
        if is_noted(&version.head)
            || repo.swap(Some(&version), &mut head.clone()).await?.is_some_and(|now| is_noted(&now.head))
        {
            break;
        }
    }
    Ok(())
}

/// Whether a restore of the commit would fail, whatever has become of its plain copies.
pub async fn is_lost(repo: &Repo, commit: &Commit) -> Result<bool> {
    Ok(!read_through(repo, commit, false).await?.is_empty())
}

/// Reads every byte of the side files that have a record. Returns the fault of each that differs from it.
pub async fn side_files(repo: &Repo) -> Result<Vec<(String, Error)>> {
    let checks = Listing::take(&repo.transfer).await?.recorded.into_iter().map(|Listed { key, .. }| {
        let repo = repo.clone();
        async move {
            let Some(record) = side_records::read(&repo, &key).await? else { return Ok(None) };
            let speaks = async || {
                Ok::<_, Error>(
                    repo.transfer.stat(&key).await?.is_some_and(|now| record.speaks_for(&now.etag, now.size)),
                )
            };
            let fault = if speaks().await? {
                fault_of(repo.transfer.clone(), key.clone(), record.sums.clone()).await?
            } else {
                None
            };
            // A log may have grown meanwhile.
            Ok(if fault.is_some() && speaks().await? {
                fault.map(|fault| (key.clone(), fault))
            } else {
                None
            })
        }
    });
    Ok(repo.transfer.each(checks).await?.into_iter().flatten().collect())
}

/// Reads every byte of a commit, and of the newest also the plain copies and the state file. Of a delta it reads what that stores.
/// Returns each fault, or `None` if the commit has been dropped since `head` was read.
pub async fn commit(repo: &Repo, commit: &Commit, head: &Head) -> Result<Option<Vec<Error>>> {
    if head.has_delta(&commit.id) {
        let faults = read_delta(repo, commit).await?;
        let is_there =
            faults.is_empty() || repo.head().await?.is_some_and(|now| now.head.has_delta(&commit.id));
        return Ok(is_there.then_some(faults));
    }
    let faults = read_through(repo, commit, head.is_newest(&commit.id)).await?;
    if faults.is_empty() {
        return Ok(Some(faults));
    }
    let is_locked = repo.transfer.stat(keys::LOCK).await?.is_some();
    let now = repo.view().await?.unwrap_or_default();
    if !now.commit(&commit.id).is_some_and(Commit::is_kept) {
        return Ok(None);
    }
    // Plain keys may lag head only while a publisher is at work on them.
    let was_at_work = head.lease.is_some() && head.plain != head.newest || !now.head.is_newest(&commit.id);
    if head.is_newest(&commit.id) && (is_locked || was_at_work) {
        return read_through(repo, commit, false).await.map(Some);
    }
    Ok(Some(faults))
}

async fn read_through(repo: &Repo, commit: &Commit, with_plain_copies: bool) -> Result<Vec<Error>> {
    let manifest = match repo.manifest(commit).await {
        Err(fault) if fault.kind == Kind::Damaged => return Ok(vec![fault]),
        manifest => manifest?,
    };
    let mut reads = Vec::new();
    for (entry, stored) in manifest
        .files()
        .chain(manifest.variants())
        .chain(manifest.plain_copies().filter(|(entry, _)| entry.alias))
    {
        let copy =
            (with_plain_copies && (stored.copied || entry.alias)).then(|| entry.path.as_str().to_owned());
        for key in stored.key(&entry.path).filter(|_| !entry.alias).into_iter().chain(copy) {
            reads.push(fault_of(repo.transfer.clone(), key, stored.sums.clone()));
        }
    }
    Ok(repo.transfer.each(reads).await?.into_iter().flatten().collect())
}

async fn read_delta(repo: &Repo, commit: &Commit) -> Result<Vec<Error>> {
    let manifest = match repo.delta_manifest(commit).await {
        Err(fault) if fault.kind == Kind::Damaged => return Ok(vec![fault]),
        manifest => manifest?,
    };
    let reads: Vec<_> =
        manifest.objects().map(|(key, sums)| fault_of(repo.transfer.clone(), key, sums)).collect();
    Ok(repo.transfer.each(reads).await?.into_iter().flatten().collect())
}
async fn fault_of(transfer: Transfer, key: String, sums: Checksums) -> Result<Option<Error>> {
    // An empty file has no block whose read would miss it.
    if sums.size == 0 && transfer.stat(&key).await?.is_none_or(|listed| listed.size != 0) {
        return Ok(Some(damaged(&transfer.url.place(&key), "it is missing or has the wrong size")));
    }
    match Downloader::new(&transfer).download(&key, Expected::Checksums(&sums), None).await {
        Err(fault) if fault.kind == Kind::Damaged => Ok(Some(fault)),
        outcome => outcome.map(|_| None),
    }
}
