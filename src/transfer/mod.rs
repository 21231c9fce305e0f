//! Moves bytes to and from a store. This is the only layer that retries a request, and all data
//! waits in one queue for one byte budget, which is taken before anything is read.

mod backoff;
mod budget;
mod copy;
mod download;
mod meter;
mod requests;
mod retry;
mod upload;

use std::sync::Arc;
use std::time::Duration;

use tokio::task::JoinSet;

use crate::config::{Settings, StoreUrl};
use crate::error::{Error, Kind, Result};
use crate::store::Store;
use crate::vitals::Vitals;
pub use backoff::Backoff;
pub use budget::Budget;
pub use download::{Expected, READS};
pub use meter::Meter;
pub use requests::Fetched;

#[derive(Clone)]
pub struct Transfer {
    pub url: Arc<StoreUrl>,
    pub meter: Arc<Meter>,
    pub vitals: Arc<Vitals>,
    pub part_size: u64,
    store: Arc<dyn Store>,
    budget: Arc<Budget>,
    stall: Duration,
    /// False where the user vouches for a single writer: conditions are then checked, not sent.
    sends_conditions: bool,
    is_modest: bool,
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
            stall: settings.stall_timeout,
            sends_conditions: !settings.single_writer,
            is_modest: false,
        }
    }

    /// The same, with less patience for a silent request.
    pub fn hurried(&self, stall: Duration) -> Self {
        Self { stall: self.stall.min(stall), ..self.clone() }
    }

    /// The same, for work beside the checkpoints: it takes few places in the queue, and has a meter of its own.
    pub fn modest(&self) -> Self {
        Self { is_modest: true, meter: Arc::default(), ..self.clone() }
    }

    /// For another prefix, with the same budget, meter and patience.
    pub async fn to(&self, url: &StoreUrl, settings: &Settings) -> Result<Self> {
        Ok(Self {
            url: Arc::new(url.clone()),
            store: crate::store::open(url, settings).await?,
            ..self.clone()
        })
    }

    /// Runs jobs in parallel and gives their results in order. The first error cancels the rest.
    pub async fn each<T, Job>(
        &self,
        jobs: impl IntoIterator<Item = Job, IntoIter: Send> + Send,
    ) -> Result<Vec<T>>
    where
        T: Send + 'static,
        Job: Future<Output = Result<T>> + Send + 'static,
    {
        let (mut jobs, mut running, mut results) = (jobs.into_iter().enumerate(), JoinSet::new(), Vec::new());
        loop {
            for (index, job) in jobs.by_ref().take(self.budget.concurrency - running.len()) {
                running.spawn(async move { job.await.map(|result| (index, result)) });
            }
            let Some(joined) = running.join_next().await else { break };
            results.push(
                joined.map_err(|cause| Error::new(Kind::Other, format!("a transfer failed: {cause}")))??,
            );
        }
        results.sort_unstable_by_key(|(index, _)| *index);
        Ok(results.into_iter().map(|(_, result)| result).collect())
    }
}
