//! Tries what a publisher needs from a store. Some stores accept a condition and ignore it, which
//! would let two publishers each believe that they hold the lease.

use std::time::Duration;

use super::Repo;
use crate::error::{Error, Kind, Result, Tolerate};
use crate::model::keys;
use crate::model::time::Timestamp;
use crate::store::{Condition, Etag};
use crate::transfer::Fetched;

/// A probe takes a second; one this old was left by a crash.
const ABANDONED_AFTER: Duration = Duration::from_secs(3600);

impl Repo {
    /// Writes, reads and deletes one key of its own.
    pub async fn probe(&self) -> Result<()> {
        let key = format!("{}probe-{}", keys::PROBES, keys::token());
        let outcome = self.try_conditions(&key).await;
        if outcome.as_ref().is_err_and(|error| error.kind == Kind::Unreachable) {
            return outcome;
        }
        outcome.and(self.transfer.delete(&key).await)
    }

    async fn try_conditions(&self, key: &str) -> Result<()> {
        let first = match self.write_expecting_success(key, "first", Condition::Absent).await {
            // A proxy that strips the header also breaks the signature, which reads as wrong credentials.
            Err(error)
                if error.kind == Kind::Refused
                    && self.transfer.write(key, "plain", Condition::Always).await.is_ok() =>
            {
                return Err(self.unfit(&format!(
                    "takes a plain write and refuses a conditional one ({})",
                    error.message()
                )));
            }
            written => written?,
        };
        if self.settings.single_writer {
            return Ok(());
        }
        let is_refused = async |condition| {
            Ok::<_, Error>(
                self.transfer.write(key, "wrong", condition).await.tolerate(Kind::Conflict)?.is_none(),
            )
        };
        if !is_refused(Condition::Absent).await? {
            return Err(self.unfit("ignores If-None-Match"));
        }
        self.write_expecting_success(key, "second", Condition::Matches(first.clone())).await?;
        if !is_refused(Condition::Matches(first)).await? {
            return Err(self.unfit("ignores If-Match"));
        }
        Ok(())
    }

    async fn write_expecting_success(
        &self,
        key: &str,
        text: &'static str,
        condition: Condition,
    ) -> Result<Etag> {
        if let Some(etag) = self.transfer.write(key, text, condition).await.tolerate(Kind::Conflict)? {
            return Ok(etag);
        }
        // The write may have lost to its own first try.
        let read_back = || async {
            match self.transfer.fetch(key, 1024, None).await? {
                Fetched::Found(bytes, etag) if bytes == text.as_bytes() => Ok(etag),
                _ => {
                    Err(self.unfit("refuses a conditional write that should succeed").with_kind(Kind::Other))
                }
            }
        };
        super::reread(read_back)
            .await
            .map_err(|error| if error.kind == Kind::Other { error.with_kind(Kind::Refused) } else { error })
    }

    fn unfit(&self, fault: &str) -> Error {
        Error::new(Kind::Refused, format!("the store at {} {fault}, so the lease cannot keep out a second writer", self.url()))
            .remedy("use a store and proxy that honour conditional writes, or pass --single-writer if nothing else writes this prefix")
    }

    pub(super) async fn sweep_probes(&self) -> Result<()> {
        let probes = self.transfer.list(keys::PROBES).await?.into_iter();
        let old = probes.filter(|probe| Timestamp::from_nanos(probe.modified_ns).age() > ABANDONED_AFTER);
        self.transfer.delete_all(old.map(|probe| probe.key).collect()).await
    }
}
