//! The bucket's `.lock`, which keeps existing readers out while plain keys change. It is a courtesy
//! to them and excludes no writer; the lease does that.

use std::time::Duration;

use tokio::time::Instant;

use super::Writer;
use crate::error::Result;
use crate::model::keys;
use crate::store::Condition;

/// DeepRacer looks for the lock once a second.
const GAP: Duration = Duration::from_millis(1250);
/// How long commits may follow one another before readers get a gap.
const BUSY_LIMIT: Duration = Duration::from_secs(5);

#[derive(Default)]
pub struct Lock {
    /// Whether `.lock` is known to be in the bucket.
    is_up: bool,
    /// When it first went up after the last full gap.
    busy_since: Option<Instant>,
    lifted: Option<Instant>,
}

impl Writer {
    /// How long to wait before the next commit, so that a polling reader finds no lock now and then.
    pub fn gap_owed(&self) -> Duration {
        match (self.lock.busy_since, self.lock.lifted) {
            (Some(since), Some(lifted)) if lifted - since >= BUSY_LIMIT => {
                GAP.saturating_sub(lifted.elapsed())
            }
            _ => Duration::ZERO,
        }
    }

    pub(super) async fn raise_lock(&mut self) -> Result<()> {
        if !self.lock.is_up {
            self.lease.confirm().await?;
            if self.lock.lifted.take().is_some_and(|lifted| lifted.elapsed() >= GAP) {
                self.lock.busy_since = None;
            }
            self.lock.busy_since.get_or_insert_with(Instant::now);
            self.repo.transfer.write(keys::LOCK, "", Condition::Always).await?;
            self.lock.is_up = true;
        }
        Ok(())
    }

    pub(super) async fn lift_lock(&mut self) -> Result<()> {
        self.lease.confirm().await?;
        self.lock.is_up = false;
        self.repo.transfer.delete(keys::LOCK).await?;
        self.lock.lifted = Some(Instant::now());
        Ok(())
    }

    /// Says whether `.lock` is in the bucket, whoever wrote it.
    pub(super) async fn sense_lock(&mut self) -> Result<bool> {
        self.lock.is_up = self.repo.transfer.stat(keys::LOCK).await?.is_some();
        Ok(self.lock.is_up)
    }

    pub(super) fn holds_lock(&self) -> bool {
        self.lock.is_up
    }
}
