//! The queue that all transfers of a process wait in, for a place in the window and for memory. It is first come first
//! served, but for deltas.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::time::Instant;

use super::pacer::Pacer;
use super::window::{Crowd, Way, Window};
use crate::config::Settings;
use crate::disk::open_file::CHUNK_BYTES;

/// A streamed body holds about this much, however long it is: a chunk at the disk, and the HTTP
/// client's buffer of up to 408 KiB.
const STREAM_BYTES: u64 = CHUNK_BYTES + 408 * 1024;
/// The semaphore counts in KiB, so that any budget fits its 32 bits.
const UNIT: u64 = 1024;

/// How many of the queue's places all that must not delay a checkpoint may hold or wait for.
const MODEST_PLACES: usize = 2;
/// Beside the window, for deltas alone: as many as a small model's patch has pieces.
const URGENT_PLACES: usize = 16;

/// So that a core has work while a job waits for the disk.
const JOBS_PER_CORE: usize = 2;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Priority {
    Modest,
    Usual,
    Urgent,
}

pub struct Budget {
    units: Arc<Semaphore>,
    all_units: u64,
    cores: Arc<Semaphore>,
    modest: Arc<Semaphore>,
    urgent: Arc<Semaphore>,
    places: Arc<Semaphore>,
    /// With how many places exist. Those beyond the window go as they come back.
    window: Mutex<(Window, usize)>,
    /// Those that have begun.
    running: AtomicUsize,
    starts: Pacer,
    /// In bytes a second.
    cap: Option<(u64, Pacer)>,
}

/// The right to run one transfer.
pub(super) struct Share {
    budget: Arc<Budget>,
    priority: Priority,
    place: Option<OwnedSemaphorePermit>,
    _others: [Option<OwnedSemaphorePermit>; 2],
    /// When it began, and the window then.
    since: Option<(Instant, usize)>,
}

impl Budget {
    pub fn new(settings: &Settings) -> Arc<Self> {
        let window = Window::new(settings.concurrency, settings.stall_timeout / 2);
        let (semaphore, size) = (|permits| Arc::new(Semaphore::new(permits)), window.size());
        let all_units = settings.memory.max(STREAM_BYTES) / UNIT;
        Arc::new(Self {
            units: semaphore(all_units as usize),
            all_units,
            cores: semaphore(JOBS_PER_CORE * std::thread::available_parallelism().map_or(1, usize::from)),
            modest: semaphore(MODEST_PLACES),
            urgent: semaphore(URGENT_PLACES.min(settings.concurrency)),
            places: semaphore(size),
            window: Mutex::new((window, size)),
            running: AtomicUsize::new(0),
            starts: Pacer::default(),
            cap: settings.bandwidth.map(|rate| (rate, Pacer::default())),
        })
    }

    pub(super) fn window(&self) -> usize {
        self.window.lock().0.size()
    }

    /// The right to work on a core, and to that much memory or all that there is.
    pub(super) async fn take_core(&self, bytes: u64) -> [Option<OwnedSemaphorePermit>; 2] {
        let core = self.cores.clone().acquire_owned().await.ok();
        [core, self.units.clone().acquire_many_owned((bytes / UNIT).min(self.all_units) as u32).await.ok()]
    }

    pub(super) async fn take(self: &Arc<Self>, bytes: u64, priority: Priority) -> Share {
        let acquire = async |semaphore: &Arc<Semaphore>| semaphore.clone().acquire_owned().await.ok();
        let (own, place) = match priority {
            Priority::Modest => (acquire(&self.modest).await, acquire(&self.places).await),
            Priority::Usual => (None, acquire(&self.places).await),
            Priority::Urgent => tokio::select! {
                biased;
                own = acquire(&self.urgent) => (own, None),
                place = acquire(&self.places) => (None, place),
            },
        };
        let units = bytes.saturating_mul(2).min(STREAM_BYTES) / UNIT;
        let units = self.units.clone().acquire_many_owned(units as u32).await.ok();
        Share { budget: self.clone(), priority, place, _others: [own, units], since: None }
    }
}

impl Share {
    /// Waits for its turn on the link. No request is open meanwhile, so none stalls.
    pub async fn begin(&mut self, way: Way, bytes: u64) {
        let budget = &self.budget;
        // Parts that start together end together, and the link would idle while the store syncs them all.
        if bytes > CHUNK_BYTES && self.since.is_none() {
            budget
                .starts
                .pass(self.priority, || {
                    budget.window.lock().0.spacing(way, bytes, budget.running.load(Relaxed))
                })
                .await;
        }
        if self.since.replace((Instant::now(), budget.window())).is_none() {
            budget.running.fetch_add(1, Relaxed);
        }
        if let Some((rate, cap)) = &budget.cap {
            cap.pass(self.priority, || Duration::from_secs_f64(bytes as f64 / *rate as f64)).await;
        }
    }

    /// For a transfer that has crossed the link.
    pub fn end(self, way: Way, bytes: u64) {
        let Some((since, size)) = self.since else { return };
        let (window, places) = &mut *self.budget.window.lock();
        // Places come back in bursts, and are not taken again at once.
        let was_full = self.budget.running.load(Relaxed) * 4 >= size;
        window.learn(way, bytes, since.elapsed(), Crowd { window: size, was_full });
        let new = window.size().saturating_sub(*places);
        self.budget.places.add_permits(new);
        *places += new;
    }
}

impl Drop for Share {
    fn drop(&mut self) {
        self.budget.running.fetch_sub(self.since.is_some().into(), Relaxed);
        let (window, places) = &mut *self.budget.window.lock();
        if let Some(place) = self.place.take_if(|_| *places > window.size()) {
            place.forget();
            *places -= 1;
        }
    }
}

#[cfg(test)]
mod tests {
    use futures::future::join_all;
    use tokio::time::sleep;

    use super::*;
    use crate::model::limits::MIB;

    /// The most that ran at once, and how long all took, of transfers that each take a second.
    async fn run(settings: Settings, transfers: usize) -> (usize, Duration) {
        let (budget, started) = (Budget::new(&settings), Instant::now());
        let transfer = async |_| {
            let mut share = budget.take(5 * MIB, Priority::Usual).await;
            share.begin(Way::Down, 5 * MIB).await;
            let running = budget.running.load(Relaxed);
            sleep(Duration::from_secs(1)).await;
            share.end(Way::Down, 5 * MIB);
            running
        };
        (join_all((0..transfers).map(transfer)).await.into_iter().max().unwrap(), started.elapsed())
    }

    #[tokio::test(start_paused = true)]
    async fn a_delta_passes_a_full_upload_that_waits_for_bandwidth() {
        let (budget, started) =
            (Budget::new(&Settings { bandwidth: Some(5 * MIB), ..Settings::standard(&[]) }), Instant::now());
        let send = async |bytes, priority| {
            budget.take(bytes, priority).await.begin(Way::Up, bytes).await;
            started.elapsed().as_secs()
        };
        let parts = join_all((0..30).map(|_| send(5 * MIB, Priority::Usual)));
        let (parts, pieces) =
            tokio::join!(biased; parts, join_all((0..16).map(|_| send(5 * MIB / 16, Priority::Urgent))));
        assert_eq!((pieces.into_iter().max(), parts.into_iter().max()), (Some(2), Some(30)));
    }

    #[tokio::test(start_paused = true)]
    async fn the_window_opens_until_a_setting_stops_it() {
        let standard = || Settings::standard(&[]);
        assert_eq!(run(Settings { concurrency: 40, ..standard() }, 500).await.0, 40);
        assert_eq!(run(Settings { memory: 50 * STREAM_BYTES, ..standard() }, 500).await.0, 50);
        let (_, took) = run(Settings { bandwidth: Some(10 * MIB), ..standard() }, 101).await;
        assert_eq!(took.as_secs(), 51);
    }
}
