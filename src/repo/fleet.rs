//! The followers' reports. Each follower writes only its own, so none needs a lease. A report's age is that of its key, so
//! a reader learns from one listing who is alive and reads only what has changed.

use std::collections::BTreeMap;

use super::prefix::Repo;
use crate::error::{Kind, Result, Tolerate};
use crate::model::fleet::{FORGOTTEN_AFTER, FleetMember, FollowerReport};
use crate::model::time::Timestamp;
use crate::model::{document, id, keys};
use crate::store::{Etag, Listed};
use crate::transfer::Unfenced;

/// A report takes under 2 KiB, unless a checkpoint has a very long name.
const REPORT_BYTES: u64 = 64 * 1024;
/// Each start adds one report at most, so any number above one keeps them from piling up.
const MOST_DELETED: usize = 4;

fn age(listed: &Listed) -> std::time::Duration {
    Timestamp::from_nanos(listed.modified_ns).age()
}

/// `None` if it is gone or damaged.
async fn read(repo: &Repo, key: &str) -> Result<Option<FollowerReport>> {
    let bytes = repo.transfer.read(key, REPORT_BYTES).await.tolerate(Kind::Damaged)?.flatten();
    Ok(bytes.and_then(|bytes| document::decode(&bytes, key).ok()))
}

/// The reports that have been read, each with the ETag that it was listed with.
#[derive(Default)]
pub struct FleetReader(BTreeMap<String, (Etag, Option<FollowerReport>)>);

impl FleetReader {
    /// In the order of their names.
    pub async fn look(&mut self, repo: &Repo) -> Result<Vec<FleetMember>> {
        let mut listing = repo.transfer.list(keys::FOLLOWER_REPORTS).await?;
        listing.retain(|listed| age(listed) < FORGOTTEN_AFTER);
        let is_known = |listed: &Listed| {
            self.0.get(&listed.key).is_some_and(|(etag, _)| !etag.is_empty() && *etag == listed.etag)
        };
        let reads =
            listing.iter().filter(|listed| !is_known(listed)).cloned().map(|Listed { key, etag, .. }| {
                let repo = repo.clone();
                async move { Ok((key.clone(), (etag, read(&repo, &key).await?))) }
            });
        let reads: Vec<_> = reads.collect();
        self.0.extend(repo.transfer.each(reads).await?);
        let member = |listed: &Listed| {
            Some(FleetMember { report: self.0.get(&listed.key)?.1.clone()?, age: age(listed) })
        };
        Ok(listing.iter().filter_map(member).collect())
    }
}

/// Writes one follower's report.
#[derive(Default)]
pub struct ReportWriter {
    /// What our last write gave the key.
    etag: Option<Etag>,
    /// A heartbeat has the same bytes as the report before it, so that readers need not read it.
    last: FollowerReport,
}

impl ReportWriter {
    /// Says whether another follower has written under the same name since our last write. Each write is conditional, so that one
    /// which lands late cannot bring back an old report.
    pub async fn write(&mut self, repo: &Repo, report: &FollowerReport) -> Result<bool> {
        if self.last != (FollowerReport { token: self.last.token.clone(), ..report.clone() }) {
            self.last = FollowerReport { token: id::token(), ..report.clone() };
        }
        let (key, mut report) = (keys::follower_report(&report.name), self.last.clone());
        let mut old = match &self.etag {
            Some(etag) => Some(etag.clone()),
            None => repo.transfer.stat(&key).await?.map(|listed| listed.etag),
        };
        loop {
            let swapped = repo.transfer.swap(&key, document::encode(&report)?, old.as_ref()).await;
            if let Some(etag) = swapped.tolerate(Kind::Conflict).tolerate(Kind::Missing)?.flatten() {
                self.etag = Some(etag);
                return Ok(report.is_name_shared);
            }
            old = repo.transfer.stat(&key).await?.map(|listed| listed.etag);
            let is_anothers = |other: FollowerReport| other.directory != report.directory && !other.has_left;
            report.is_name_shared |= self.etag.is_some() && read(repo, &key).await?.is_some_and(is_anothers);
            // The name is that follower's from now on.
            if report.is_name_shared && report.has_left {
                return Ok(false);
            }
        }
    }
}

/// Deletes a few of the reports that no reader shows any more.
pub async fn delete_forgotten(repo: &Repo) -> Result<()> {
    let listing = repo.transfer.list(keys::FOLLOWER_REPORTS).await?;
    let forgotten =
        listing.into_iter().filter(|listed| age(listed) >= FORGOTTEN_AFTER).map(|listed| listed.key);
    #[expect(clippy::disallowed_methods, reason = "no commit rests on a report")]
    Unfenced::new(&repo.transfer).delete_all(fastrand::choose_multiple(forgotten, MOST_DELETED)).await
}
