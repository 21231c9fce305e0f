//! The holder's `.lock`, which keeps existing readers out while plain keys change. It is a courtesy to them and
//! excludes no writer; the lease does that.

use std::sync::Arc;
use std::time::Duration;

use super::fenced::Fenced;
use crate::error::Result;
use crate::model::keys;

pub struct Lock {
    fenced: Fenced,
    /// Whether `.lock` is known to be in the bucket.
    is_up: bool,
    holder: Arc<()>,
}

impl Lock {
    pub(super) fn new(fenced: &Fenced) -> Self {
        Self { fenced: fenced.clone(), is_up: false, holder: Arc::default() }
    }

    pub(super) fn is_up(&self) -> bool {
        self.is_up
    }

    /// How long to wait before the next commit, so that a polling reader finds no lock now and then.
    pub fn gap_owed(&self) -> Duration {
        self.fenced.repo.lock_keys.iter().map(|key| key.gap_owed(self.is_up)).max().unwrap_or_default()
    }

    /// Our own goes up first and down last, so after a crash it shows that the shared one may be up.
    pub(super) async fn raise(&mut self) -> Result<()> {
        if self.is_up { Ok(()) } else { self.raise_all_after(0).await }
    }

    async fn raise_all_after(&mut self, skipped: usize) -> Result<()> {
        for key in self.fenced.repo.lock_keys.iter().skip(skipped) {
            key.raise(&self.holder, self.fenced.at(&key.transfer).put(keys::LOCK, "")).await?;
        }
        self.is_up = true;
        Ok(())
    }

    pub(super) async fn lift(&mut self) -> Result<()> {
        self.is_up = false;
        for key in self.fenced.repo.lock_keys.iter().rev() {
            key.lift(&self.holder, self.fenced.at(&key.transfer).delete(keys::LOCK)).await?;
        }
        Ok(())
    }

    /// Takes over our prefix's `.lock` if it is in the bucket, whoever wrote it.
    pub(super) async fn sense(&mut self) -> Result<()> {
        let Some(own) = self.fenced.repo.lock_keys.first() else { return Ok(()) };
        self.is_up = false;
        if own.sense(&self.holder).await? { self.raise_all_after(1).await } else { Ok(()) }
    }
}
