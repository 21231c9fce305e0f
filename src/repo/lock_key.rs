//! One `.lock` key. One that the publishers of a process share is up for as long as any of them needs it.

use std::sync::{Arc, Weak};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::Instant;

use crate::config::StoreUrl;
use crate::error::Result;
use crate::model::keys;
use crate::store::Etag;
use crate::transfer::Transfer;

/// DeepRacer looks for the lock once a second.
const GAP: Duration = Duration::from_millis(1250);

/// How long commits may follow one another before readers get a gap.
const BUSY_LIMIT: Duration = Duration::from_secs(5);

/// How soon to look again whether the others have let go.
const WHILE_HELD: Duration = Duration::from_millis(100);

/// One `.lock` key.
pub struct LockKey {
    pub transfer: Transfer,
    /// Held across each request, so that a DELETE never overtakes another holder's PUT.
    turn: tokio::sync::Mutex<()>,
    usage: Mutex<Usage>,
}

impl LockKey {
    pub fn new(transfer: Transfer) -> Arc<Self> {
        Arc::new(Self { transfer, turn: Default::default(), usage: Mutex::default() })
    }

    pub fn url(&self) -> &StoreUrl {
        &self.transfer.url
    }

    pub async fn raise(&self, holder: &Arc<()>, put: impl Future<Output = Result<Etag>>) -> Result<()> {
        let _turn = self.turn.lock().await;
        {
            let mut usage = self.usage.lock();
            if usage.lifted.take().is_some_and(|lifted| lifted.elapsed() >= GAP) {
                usage.busy_since = None;
            }
            usage.busy_since.get_or_insert_with(Instant::now);
            usage.holders.push(Arc::downgrade(holder));
        }
        put.await.map(drop)
    }

    pub async fn lift(&self, holder: &Arc<()>, delete: impl Future<Output = Result<()>>) -> Result<()> {
        let _turn = self.turn.lock().await;
        self.usage.lock().holders.retain(|other| other.as_ptr() != Arc::as_ptr(holder));
        if !self.usage.lock().is_held() {
            delete.await?;
            self.usage.lock().lifted = Some(Instant::now());
        }
        Ok(())
    }

    /// Takes hold of it if it is up.
    pub async fn sense(&self, holder: &Arc<()>) -> Result<bool> {
        let _turn = self.turn.lock().await;
        let is_up = self.transfer.stat(keys::LOCK).await?.is_some();
        let holders = &mut self.usage.lock().holders;
        holders.retain(|other| other.as_ptr() != Arc::as_ptr(holder));
        holders.extend(is_up.then(|| Arc::downgrade(holder)));
        Ok(is_up)
    }

    pub fn gap_owed(&self, is_holder: bool) -> Duration {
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
