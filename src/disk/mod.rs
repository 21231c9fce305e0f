//! Local files. Functions here block; async callers go through `blocking`.

pub mod access;
pub mod cgroup;
pub mod clock;
pub mod database;
pub mod descriptors;
pub mod durable;
pub mod journal;
pub mod ledger;
pub mod links;
pub mod open_file;
pub mod presence;
pub mod room;
pub mod scan;
pub mod served;
pub mod side_ledger;
pub mod sink;
pub mod staging;
pub mod state_dir;
pub mod timeline;
pub mod watch;
pub mod watched;
pub mod withheld;
pub mod write_order;
pub mod writers;

use tokio::runtime::{Handle, RuntimeFlavor};

use crate::error::{Error, Kind, Result};

/// For blocking work that borrows. The runtime's other tasks move to another thread meanwhile.
pub fn in_place<T>(work: impl FnOnce() -> T) -> T {
    match Handle::current().runtime_flavor() {
        RuntimeFlavor::CurrentThread => work(),
        _ => tokio::task::block_in_place(work),
    }
}

/// Like `blocking`, for work that has no failure to report.
pub async fn best_effort(work: impl FnOnce() + Send + 'static) {
    let _ = blocking(|| {
        work();
        Ok(())
    })
    .await;
}

/// Runs disk or hashing work off the async threads. A single-threaded runtime runs it in place,
/// which keeps a simulation's order of events a function of its seed.
pub async fn blocking<T: Send + 'static>(work: impl FnOnce() -> Result<T> + Send + 'static) -> Result<T> {
    if Handle::current().runtime_flavor() == RuntimeFlavor::CurrentThread {
        return work();
    }
    let outcome = tokio::task::spawn_blocking(work).await;
    outcome.map_err(|cause| Error::new(Kind::Other, format!("a disk task failed: {cause}")))?
}
