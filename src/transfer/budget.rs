//! The queue that all transfers of a process wait in, first come first served.

use std::sync::Arc;

use tokio::sync::{Semaphore, SemaphorePermit};

use crate::config::Settings;
use crate::disk::open_file::CHUNK_BYTES;

/// A streamed body holds about this much, however long it is: a chunk at the disk, and the HTTP
/// client's buffers.
const STREAM_BYTES: u64 = 4 * CHUNK_BYTES;
/// The semaphore counts in KiB, so that any budget fits its 32 bits.
const UNIT: u64 = 1024;

/// How many of the queue's places all that must not delay a checkpoint may hold or wait for.
const MODEST_PLACES: usize = 2;

pub struct Budget {
    units: Semaphore,
    modest: Semaphore,
    /// What even an empty request takes, which makes the one semaphore limit their number too.
    least: u64,
    pub(super) concurrency: usize,
}

impl Budget {
    pub fn new(settings: &Settings) -> Arc<Self> {
        let units = settings.memory / UNIT;
        let least = (units / settings.concurrency as u64).max(1);
        let (units, modest) = (Semaphore::new(units as usize), Semaphore::new(MODEST_PLACES));
        Arc::new(Self { units, modest, least, concurrency: settings.concurrency })
    }

    pub(super) async fn take(&self, bytes: u64, is_modest: bool) -> [Option<SemaphorePermit<'_>>; 2] {
        let place = if is_modest { self.modest.acquire().await.ok() } else { None };
        let units = (bytes.saturating_mul(2).min(STREAM_BYTES) / UNIT).max(self.least);
        [place, self.units.acquire_many(units as u32).await.ok()]
    }
}
