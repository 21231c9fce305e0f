//! The bucket's `.lock`, which keeps existing readers out while plain keys change. It is a courtesy
//! to them and excludes no writer; the lease does that. One that the publishers of a process share is
//! up for as long as any of them needs it.

use std::sync::{Arc, Weak};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::Instant;

use super::Writer;
use crate::config::StoreUrl;
use crate::error::Result;
use crate::model::keys;
use crate::store::Condition;
use crate::transfer::Transfer;

/// DeepRacer looks for the lock once a second.
const GAP: Duration = Duration::from_millis(1250);
/// How long commits may follow one another before readers get a gap.
const BUSY_LIMIT: Duration = Duration::from_secs(5);
/// How soon to look again whether the others have let go.
const WHILE_HELD: Duration = Duration::from_millis(100);

/// One `.lock` key.
pub struct Latch {
    pub(super) transfer: Transfer,
    /// Held across each request, so that a DELETE never overtakes another holder's PUT.
    turn: tokio::sync::Mutex<()>,
    usage: Mutex<Usage>,
}

#[derive(Default)]
struct Usage {
    /// A writer that is gone holds nothing.
    holders: Vec<Weak<()>>,
    /// When it first went up after the last full gap.
    busy_since: Option<Instant>,
    lifted: Option<Instant>,
}

impl Usage {
    fn is_held(&self) -> bool {
        self.holders.iter().any(|holder| holder.strong_count() > 0)
    }
}

impl Latch {
    pub(super) fn new(transfer: Transfer) -> Arc<Self> {
        Arc::new(Self { transfer, turn: Default::default(), usage: Mutex::default() })
    }

    pub fn url(&self) -> &StoreUrl {
        &self.transfer.url
    }

    async fn raise(&self, holder: &Arc<()>) -> Result<()> {
        let _turn = self.turn.lock().await;
        {
            let mut usage = self.usage.lock();
            if usage.lifted.take().is_some_and(|lifted| lifted.elapsed() >= GAP) {
                usage.busy_since = None;
            }
            usage.busy_since.get_or_insert_with(Instant::now);
            usage.holders.push(Arc::downgrade(holder));
        }
        self.transfer.write(keys::LOCK, "", Condition::Always).await.map(drop)
    }

    async fn lift(&self, holder: &Arc<()>) -> Result<()> {
        let _turn = self.turn.lock().await;
        self.usage.lock().holders.retain(|other| other.as_ptr() != Arc::as_ptr(holder));
        if !self.usage.lock().is_held() {
            self.transfer.delete(keys::LOCK).await?;
            self.usage.lock().lifted = Some(Instant::now());
        }
        Ok(())
    }

    /// Takes hold of it if it is up.
    async fn sense(&self, holder: &Arc<()>) -> Result<bool> {
        let _turn = self.turn.lock().await;
        let is_up = self.transfer.stat(keys::LOCK).await?.is_some();
        let holders = &mut self.usage.lock().holders;
        holders.retain(|other| other.as_ptr() != Arc::as_ptr(holder));
        holders.extend(is_up.then(|| Arc::downgrade(holder)));
        Ok(is_up)
    }

    fn gap_owed(&self, is_holder: bool) -> Duration {
        let usage = self.usage.lock();
        match (usage.busy_since, usage.lifted) {
            (Some(since), Some(lifted)) if lifted - since >= BUSY_LIMIT => {
                GAP.saturating_sub(lifted.elapsed())
            }
            (Some(since), None) if !is_holder && usage.is_held() && since.elapsed() >= BUSY_LIMIT => {
                WHILE_HELD
            }
            _ => Duration::ZERO,
        }
    }
}

#[derive(Default)]
pub struct Lock {
    /// Whether `.lock` is known to be in the bucket.
    is_up: bool,
    holder: Arc<()>,
}

impl Writer {
    /// How long to wait before the next commit, so that a polling reader finds no lock now and then.
    pub fn gap_owed(&self) -> Duration {
        self.repo.latches.iter().map(|latch| latch.gap_owed(self.lock.is_up)).max().unwrap_or_default()
    }

    /// Our own goes up first and down last, so after a crash it shows that the shared one may be up.
    pub(super) async fn raise_lock(&mut self) -> Result<()> {
        if !self.lock.is_up {
            self.lease.confirm().await?;
            for latch in &self.repo.latches {
                latch.raise(&self.lock.holder).await?;
            }
            self.lock.is_up = true;
        }
        Ok(())
    }

    pub(super) async fn lift_lock(&mut self) -> Result<()> {
        self.lease.confirm().await?;
        self.lock.is_up = false;
        for latch in self.repo.latches.iter().rev() {
            latch.lift(&self.lock.holder).await?;
        }
        Ok(())
    }

    /// Takes over our prefix's `.lock` if it is in the bucket, whoever wrote it.
    pub(super) async fn sense_lock(&mut self) -> Result<()> {
        let Some((own, shared)) = self.repo.latches.split_first() else { return Ok(()) };
        self.lock.is_up = false;
        if own.sense(&self.lock.holder).await? {
            for latch in shared {
                self.lease.confirm().await?;
                latch.raise(&self.lock.holder).await?;
            }
            self.lock.is_up = true;
        }
        Ok(())
    }

    pub(super) fn holds_lock(&self) -> bool {
        self.lock.is_up
    }
}
