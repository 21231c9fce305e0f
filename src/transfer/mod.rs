//! Moves bytes to and from a store. This is the only layer that retries a request, and all data
//! waits in one queue for one byte budget, which is taken before anything is read.

mod backoff;
mod budget;
mod copy;
mod donors;
mod download;
mod in_flight;
mod meter;
mod pacer;
mod parallel;
mod pool;
mod requests;
mod retry;
mod upload;
mod window;

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use crate::config::{Settings, StoreUrl};
use crate::error::Result;
use crate::store::Store;
use crate::vitals::Vitals;
pub use backoff::Backoff;
pub use budget::Budget;
use budget::Priority;
pub use donors::Donors;
pub use download::{Expected, READS};
use in_flight::InFlight;
pub use meter::Meter;
pub use requests::Fetched;

/// What a caller does once the retries of a request have not reached the store.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub enum OnOutage {
    #[default]
    Wait,
    Fail,
}

#[derive(Clone)]
pub struct Transfer {
    pub url: Arc<StoreUrl>,
    pub meter: Arc<Meter>,
    pub vitals: Arc<Vitals>,
    pub part_size: u64,
    store: Arc<dyn Store>,
    budget: Arc<Budget>,
    in_flight: Arc<InFlight>,
    stall: Duration,
    /// False where the user vouches for a single writer: conditions are then checked, not sent.
    sends_conditions: bool,
    priority: Priority,
    known_keys: Arc<Donors<String>>,
    known_files: Arc<Donors<PathBuf>>,
}

impl Transfer {
    pub fn new(store: Arc<dyn Store>, url: &StoreUrl, settings: &Settings, budget: Arc<Budget>) -> Self {
        Self {
            url: Arc::new(url.clone()),
            meter: Arc::default(),
            vitals: Arc::default(),
            part_size: settings.part_size,
            store,
            budget,
            in_flight: Arc::default(),
            stall: settings.stall_timeout,
            sends_conditions: !settings.single_writer,
            priority: Priority::Usual,
            known_keys: Arc::default(),
            known_files: Arc::default(),
        }
    }

    /// The same, with less patience for a silent request.
    pub fn hurried(&self, stall: Duration) -> Self {
        Self { stall: self.stall.min(stall), ..self.clone() }
    }

    /// The same, for work beside the checkpoints: it takes few places in the queue, and has a meter of its own.
    pub fn modest(&self) -> Self {
        Self { priority: Priority::Modest, meter: Arc::default(), ..self.clone() }
    }

    /// The same, for a delta: it passes what waits in the queue, and has a meter of its own.
    pub fn urgent(&self) -> Self {
        Self { priority: Priority::Urgent, meter: Arc::default(), ..self.clone() }
    }

    /// The longest that a request of this sync has been waiting for the store with no progress.
    pub fn longest_stall(&self) -> Duration {
        self.in_flight.longest_stall()
    }

    /// Of the bytes that the meter has planned.
    pub fn bytes_left(&self) -> u64 {
        let (moved, planned) = self.meter.progress();
        planned.saturating_sub(moved + self.in_flight.moved_bytes(self.priority))
    }

    pub fn keeps_modes(&self) -> bool {
        self.store.keeps_modes()
    }

    /// For another prefix, with the same budget, meter and patience.
    pub async fn to(&self, url: &StoreUrl, settings: &Settings) -> Result<Self> {
        Ok(Self {
            url: Arc::new(url.clone()),
            store: crate::store::open(url, settings).await?,
            ..self.clone()
        })
    }
}
