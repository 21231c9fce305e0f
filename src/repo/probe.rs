//! Tries what a publisher needs from a store. Some stores accept a condition and ignore it, which
//! would let two publishers each believe that they hold the lease.

use std::time::Duration;

use super::prefix::{REREAD, Repo};
use crate::error::{Error, Kind, Result, Tolerate};
use crate::model::time::Timestamp;
use crate::model::{id, keys};
use crate::store::Etag;
use crate::transfer::{Fetched, Unfenced};

/// A probe takes a second; one this old was left by a crash.
const ABANDONED_AFTER: Duration = Duration::from_secs(3600);

/// Writes, reads and deletes one key of its own.
pub async fn run(repo: &Repo) -> Result<()> {
    let key = format!("{}probe-{}", keys::PROBES, id::token());
    let outcome = try_conditions(repo, &key).await;
    if outcome.as_ref().is_err_and(|error| error.kind == Kind::Unreachable) {
        return outcome;
    }
    outcome.and(store(repo).delete(&key).await)
}

async fn try_conditions(repo: &Repo, key: &str) -> Result<()> {
    let first = match write_expecting_success(repo, key, "first", None).await {
        // A proxy that strips the header also breaks the signature, which reads as wrong credentials.
        Err(error) if error.kind == Kind::Refused && store(repo).put(key, "plain").await.is_ok() => {
            return Err(unfit(
                repo,
                &format!("takes a plain write and refuses a conditional one ({})", error.message()),
            ));
        }
        written => written?,
    };
    if repo.settings.single_writer {
        return Ok(());
    }
    let is_refused = async |old| {
        Ok::<_, Error>(repo.transfer.swap(key, "wrong", old).await.tolerate(Kind::Conflict)?.is_none())
    };
    if !is_refused(None).await? {
        return Err(unfit(repo, "ignores If-None-Match"));
    }
    write_expecting_success(repo, key, "second", Some(&first)).await?;
    if !is_refused(Some(&first)).await? {
        return Err(unfit(repo, "ignores If-Match"));
    }
    Ok(())
}

async fn write_expecting_success(
    repo: &Repo,
    key: &str,
    text: &'static str,
    old: Option<&Etag>,
) -> Result<Etag> {
    if let Some(etag) = repo.transfer.swap(key, text, old).await.tolerate(Kind::Conflict)? {
        return Ok(etag);
    }
    // The write may have lost to its own first try.
    let read_back = || async {
        match repo.transfer.fetch(key, 1024, None).await? {
            Fetched::Found(bytes, etag) if bytes == text.as_bytes() => Ok(etag),
            _ => Err(unfit(repo, "refuses a conditional write that should succeed").with_kind(Kind::Other)),
        }
    };
    REREAD
        .run(read_back)
        .await
        .map_err(|error| if error.kind == Kind::Other { error.with_kind(Kind::Refused) } else { error })
}

fn unfit(repo: &Repo, fault: &str) -> Error {
    Error::new(Kind::Refused, format!("the store at {} {fault}, so the lease cannot keep out a second writer", repo.url()))
            .remedy("use a store and proxy that honour conditional writes, or pass --single-writer if nothing else writes this prefix")
}

pub async fn sweep(repo: &Repo) -> Result<()> {
    let probes = repo.transfer.list(keys::PROBES).await?.into_iter();
    let old = probes.filter(|probe| Timestamp::from_nanos(probe.modified_ns).age() > ABANDONED_AFTER);
    store(repo).delete_all(old.map(|probe| probe.key).collect()).await
}
#[expect(clippy::disallowed_methods, reason = "a probe's key is its own")]
fn store(repo: &Repo) -> Unfenced {
    Unfenced::new(&repo.transfer)
}
