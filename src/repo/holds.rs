//! A slow reader's request that one commit be left in the store while it downloads. A hold only puts off the deletion of a
//! commit that is no longer kept, and it counts only for as long as its reader renews it.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use tokio::time::{Instant, sleep, timeout};

use super::prefix::Repo;
use crate::error::{Kind, Result, Tolerate};
use crate::model::id::{self, CommitId};
use crate::model::keys;
use crate::model::time::Timestamp;
use crate::store::{Etag, Listed};
use crate::transfer::Unfenced;

const RENEWAL: Duration = Duration::from_secs(30);
/// Three renewals in a row may fail.
const LAPSE: Duration = Duration::from_secs(120);
/// For a pruner that runs too briefly to see a hold lapse. S3 lets a client's clock be 15 minutes off.
const LAPSE_BY_THE_CLOCK: Duration = Duration::from_secs(20 * 60);
/// A hold that is not taken back only lapses later.
const RELEASE_PATIENCE: Duration = Duration::from_secs(2);

/// Runs `download` while the commit is held, or without a hold if we may not write. `directory` is the id of the reader's.
pub async fn holding<T>(
    repo: &Repo,
    directory: &str,
    commit: &CommitId,
    download: impl Future<Output = T>,
) -> T {
    #[expect(clippy::disallowed_methods, reason = "the key is this reader's own")]
    let (store, key) = (Unfenced::new(&repo.transfer), keys::hold(directory, commit));
    let renewals = async {
        while !store.put(&key, id::token()).await.is_err_and(|error| error.kind != Kind::Unreachable) {
            sleep(RENEWAL).await;
        }
    };
    let mut download = std::pin::pin!(download);
    tokio::select! {
        biased;
        () = renewals => download.await,
        outcome = &mut download => {
            let _ = timeout(RELEASE_PATIENCE, store.delete(&key)).await;
            outcome
        }
    }
}

/// Each hold's ETag, and since when it has had that.
#[derive(Default)]
pub struct HoldWatch(BTreeMap<String, (Etag, Instant)>);

impl HoldWatch {
    /// The commits that are held, and the keys of the holds that have lapsed.
    pub async fn look(&mut self, repo: &Repo) -> Result<(BTreeSet<CommitId>, Vec<String>)> {
        let listing = repo.transfer.list(keys::HOLDS).await.tolerate(Kind::Refused)?.unwrap_or_default();
        let (before, mut held, mut lapsed) = (std::mem::take(&mut self.0), BTreeSet::new(), Vec::new());
        for Listed { key, etag, modified_ns, .. } in listing {
            let known = before.get(&key).filter(|(known, _)| *known == etag);
            let since = known.map_or_else(Instant::now, |(_, since)| *since);
            if since.elapsed() >= LAPSE || Timestamp::from_nanos(modified_ns).age() >= LAPSE_BY_THE_CLOCK {
                lapsed.push(key);
            } else {
                held.extend(keys::held_commit(&key));
                self.0.insert(key, (etag, since));
            }
        }
        Ok((held, lapsed))
    }
}
