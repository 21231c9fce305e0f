//! A limit of the whole process, divided among its syncs. Half is split evenly and half is common, so a
//! sync whose store has stalled cannot hold all of it, and a busy one still gets most.

use std::sync::Arc;

use tokio::sync::{OwnedSemaphorePermit, Semaphore};

pub struct Pool {
    own: Arc<Semaphore>,
    own_size: u64,
    common: Arc<Semaphore>,
}

impl Pool {
    /// Makes one pool for each sync. Each owns at least `least`, even where that exceeds the total.
    pub fn divide(total: u64, least: u64, syncs: usize) -> impl Iterator<Item = Self> {
        let semaphore = |permits: u64| Arc::new(Semaphore::new(permits as usize));
        let own_size = least.max(if syncs > 1 { total / 2 / syncs as u64 } else { total });
        let common = semaphore(total.saturating_sub(own_size * syncs as u64));
        (0..syncs).map(move |_| Self { own: semaphore(own_size), own_size, common: common.clone() })
    }

    /// Takes that amount, or all that the sync owns if that is less.
    pub async fn take(&self, amount: u64) -> Option<OwnedSemaphorePermit> {
        let amount = amount.min(self.own_size) as u32;
        tokio::select! {
            biased;
            own = self.own.clone().acquire_many_owned(amount) => own.ok(),
            common = self.common.clone().acquire_many_owned(amount) => common.ok(),
        }
    }
}
