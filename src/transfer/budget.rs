//! The queue that all transfers of one sync wait in, for a place in the window and for memory. It is first come first
//! served, but for deltas. Each sync has a window of its own, since each may have another store.

use std::convert::Infallible;
use std::future::pending;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::time::{Instant, sleep};

use super::pacer::{Pacer, Priority};
use super::pool::Pool;
use super::window::{Crowd, FIRST, Way, Window};
use crate::config::Settings;
use crate::disk::descriptors;
use crate::disk::open_file::CHUNK_BYTES;
use crate::model::limits::MIN_PART_BYTES;
use crate::store::ByteCount;

/// A streamed body holds about this much, however long it is: a chunk at the disk, and the HTTP
/// client's buffer of up to 408 KiB.
const STREAM_BYTES: u64 = CHUNK_BYTES + 408 * 1024;
/// The semaphore counts in KiB, so that any budget fits its 32 bits.
const UNIT: u64 = 1024;

/// How many of the queue's places all that must not delay a checkpoint may hold or wait for.
const MODEST_PLACES: usize = 2;
/// Places outside the window that only deltas may take: as many as a small model's patch has pieces.
const URGENT_PLACES: usize = 16;

/// With two jobs, a core has work while one of them waits for the disk.
const JOBS_PER_CORE: usize = 2;

/// Jobs beyond the window, which open and sync their files while the others use the link.
const SPARE_JOBS: usize = 48;

/// After the store has asked us to slow down, the window does not grow for this long.
const CALM_TIME: Duration = Duration::from_secs(5);
/// The requests that were under way together are throttled together, and count as one.
const BETWEEN_HALVINGS: Duration = Duration::from_secs(1);

/// The share of a window that may start early at the end of a transfer, as found by benchmark. Parts of several blocks take
/// so long on one connection that a whole window of them does.
const LAST_ROUND: f64 = 0.4;

/// Half the time that one connection to S3 takes for a block.
const BETWEEN_SAMPLES: Duration = Duration::from_millis(25);

pub struct Budget {
    memory: Pool,
    concurrency: Pool,
    /// As many as the limit on open files allows.
    most_jobs: usize,
    cores: Arc<Semaphore>,
    /// Apart from `cores`: a part waits for one of these with its memory, and a job on a core waits for memory.
    hashers: Arc<Semaphore>,
    modest: Arc<Semaphore>,
    urgent: Arc<Semaphore>,
    places: Arc<Semaphore>,
    /// The window, and how many places exist now. After it shrinks, places are dropped as they are given back.
    window: Mutex<(Window, usize)>,
    /// Each transfer that has no place in the window, since it is among the last, holds a clone.
    beyond_window: Arc<()>,
    /// How many transfers have begun and not ended.
    running: AtomicUsize,
    starts: Pacer,
    /// The `bandwidth` limit, in bytes a second.
    cap: Option<(u64, Arc<Pacer>)>,
    /// When the window was last halved because the store asked for that.
    slowed: Mutex<Option<Instant>>,
}

/// The right to run one transfer.
pub(super) struct Permit {
    budget: Arc<Budget>,
    priority: Priority,
    place: Option<OwnedSemaphorePermit>,
    _others: [Option<OwnedSemaphorePermit>; 3],
    beyond_window: Option<Arc<()>>,
    begun: Option<Transferring>,
}

#[derive(Clone, Copy)]
struct Transferring {
    way: Way,
    bytes: u64,
    /// Transfers are compared by the time that they take for a block, however many they have.
    block_size: u64,
    at: Instant,
    window: usize,
}

impl Budget {
    /// For the only sync of a process.
    pub fn new(settings: &Settings) -> Arc<Self> {
        Self::for_syncs(settings, 1).swap_remove(0)
    }

    pub fn for_syncs(settings: &Settings, syncs: usize) -> Vec<Arc<Self>> {
        let semaphore = |permits| Arc::new(Semaphore::new(permits));
        let [cores, hashers] =
            [JOBS_PER_CORE * std::thread::available_parallelism().map_or(1, usize::from); 2].map(semaphore);
        let cap = settings.bandwidth.map(|rate| (rate, Arc::default()));
        let most_jobs = (descriptors::transfers() / syncs.max(1)).max(1);
        let budget = |(memory, concurrency)| {
            let window = Window::new(settings.concurrency.min(most_jobs), settings.stall_timeout / 2);
            let size = window.size();
            Arc::new(Self {
                memory,
                concurrency,
                most_jobs,
                cores: cores.clone(),
                hashers: hashers.clone(),
                modest: semaphore(MODEST_PLACES),
                urgent: semaphore(URGENT_PLACES.min(settings.concurrency).min(most_jobs)),
                places: semaphore(size),
                window: Mutex::new((window, size)),
                beyond_window: Arc::default(),
                running: AtomicUsize::new(0),
                starts: Pacer::default(),
                cap: cap.clone(),
                slowed: Mutex::default(),
            })
        };
        let memory = Pool::divide(settings.memory / UNIT, STREAM_BYTES / UNIT, syncs);
        memory.zip(Pool::divide(settings.concurrency as u64, 1, syncs)).map(budget).collect()
    }

    /// How many jobs of one caller may run at once.
    pub(super) fn jobs(&self) -> usize {
        let spare = if self.is_slowed() { 0 } else { SPARE_JOBS };
        self.most_jobs.min(self.window() + spare)
    }

    pub(super) fn slow_down(&self) {
        let mut slowed = self.slowed.lock();
        if slowed.is_none_or(|at| at.elapsed() >= BETWEEN_HALVINGS) {
            *slowed = Some(Instant::now());
            let (window, places) = &mut *self.window.lock();
            window.halve();
            *places -= self.places.forget_permits(places.saturating_sub(window.size()));
        }
    }

    fn is_slowed(&self) -> bool {
        self.slowed.lock().is_some_and(|at| at.elapsed() < CALM_TIME)
    }

    fn window(&self) -> usize {
        self.window.lock().0.size()
    }

    /// The right to work on a core, and to that much memory or all that there is.
    pub(super) async fn take_core(&self, bytes: u64) -> [Option<OwnedSemaphorePermit>; 2] {
        let core = self.cores.clone().acquire_owned().await.ok();
        [core, self.memory.take(bytes / UNIT).await]
    }

    /// The right to hash a part whose transfer has its permit.
    pub(super) async fn take_hasher(&self) -> Option<OwnedSemaphorePermit> {
        self.hashers.clone().acquire_owned().await.ok()
    }

    pub(super) async fn take(self: &Arc<Self>, bytes: u64, priority: Priority) -> Permit {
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
        let slot = self.concurrency.take(place.is_some().into()).await;
        let memory = self.take_memory(bytes).await;
        Permit {
            budget: self.clone(),
            priority,
            place,
            _others: [own, slot, memory],
            beyond_window: None,
            begun: None,
        }
    }

    /// Like `take`, for a transfer that only so many `more` follow. The last ones start together, whatever the window.
    /// They then end together, and the link is full until they do.
    pub(super) async fn take_near_end(
        self: &Arc<Self>,
        bytes: u64,
        priority: Priority,
        more: usize,
    ) -> Permit {
        let window = self.window();
        let last_round = if bytes > MIN_PART_BYTES { window } else { (window as f64 * LAST_ROUND) as usize };
        let is_among_last = more + Arc::strong_count(&self.beyond_window) <= last_round;
        if priority != Priority::Usual || window <= FIRST || self.is_slowed() || !is_among_last {
            return self.take(bytes, priority).await;
        }
        let beyond_window = Some(self.beyond_window.clone());
        let _others = [None, self.concurrency.take(1).await, self.take_memory(bytes).await];
        Permit { budget: self.clone(), priority, place: None, _others, beyond_window, begun: None }
    }

    async fn take_memory(&self, bytes: u64) -> Option<OwnedSemaphorePermit> {
        self.memory.take(bytes.saturating_mul(2).min(STREAM_BYTES) / UNIT).await
    }

    /// The most bytes that one request should send, if the link has shown its pace or `bandwidth` sets one. A part
    /// goes at the link's full speed, so under a cap it has one second's bytes at most.
    pub(super) fn quick_bytes(&self, block_size: u64) -> Option<u64> {
        let measured = self.window.lock().0.bytes_in_good_time(Way::Up, block_size);
        measured.into_iter().chain(self.cap.as_ref().map(|(rate, _)| *rate)).min()
    }

    fn learn(&self, way: Way, bytes: u64, took: Duration, window_then: usize) {
        // The time of a throttled transfer tells nothing of the link.
        if self.is_slowed() {
            return;
        }
        let (window, places) = &mut *self.window.lock();
        // Places come back in bursts, and are not taken again at once.
        let was_full = self.running.load(Relaxed) * 4 >= window_then;
        window.learn(way, bytes, took, Crowd { window: window_then, was_full });
        let new = window.size().saturating_sub(*places);
        self.places.add_permits(new);
        *places += new;
    }
}

impl Permit {
    /// Waits for its turn on the link. No request is open meanwhile, so none stalls.
    pub async fn begin(&mut self, way: Way, bytes: u64, block_size: u64) {
        let (budget, block_size) = (&self.budget, block_size.min(bytes));
        // Parts that start together end together, and the link would idle while the store syncs them all.
        if bytes > CHUNK_BYTES && self.begun.is_none() && self.beyond_window.is_none() {
            let spacing = || {
                let of_block = budget.window.lock().0.spacing(way, block_size, budget.running.load(Relaxed));
                of_block.mul_f64(bytes as f64 / block_size as f64)
            };
            budget.starts.pass(self.priority, spacing).await;
        }
        if self
            .begun
            .replace(Transferring { way, bytes, block_size, at: Instant::now(), window: budget.window() })
            .is_none()
        {
            budget.running.fetch_add(1, Relaxed);
        }
        if let Some((rate, cap)) = &budget.cap {
            cap.pass(self.priority, || Duration::from_secs_f64(bytes as f64 / *rate as f64)).await;
        }
    }

    /// Reports the blocks of a long transfer as they cross the link, so that the window need not wait for its end. The
    /// first one is left out, since the kernel's buffers may take all of it at once.
    pub async fn report_blocks(&self, moved: &ByteCount) -> Infallible {
        let Some(Transferring { way, block_size, .. }) =
            self.begun.filter(|begun| begun.bytes > 2 * begun.block_size)
        else {
            return pending().await;
        };
        let mut last: Option<(u64, Instant, usize)> = None;
        loop {
            sleep(BETWEEN_SAMPLES).await;
            let gained = moved.bytes() - last.map_or(0, |(bytes, ..)| bytes);
            if gained >= block_size {
                let crowd = self.budget.running.load(Relaxed).min(self.budget.window());
                if let Some((_, since, crowd)) = last.replace((moved.bytes(), Instant::now(), crowd)) {
                    self.budget.learn(
                        way,
                        block_size,
                        since.elapsed().mul_f64(block_size as f64 / gained as f64),
                        crowd,
                    );
                }
            }
        }
    }

    /// Reports a transfer that has crossed the link, so that the window can adapt.
    pub fn end(self) {
        if let Some(Transferring { way, bytes, block_size, at, window }) = self.begun {
            let share = if bytes > block_size { block_size as f64 / bytes as f64 } else { 1.0 };
            self.budget.learn(way, block_size, at.elapsed().mul_f64(share), window);
        }
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        self.budget.running.fetch_sub(self.begun.is_some().into(), Relaxed);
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
    use tokio::time::timeout;

    use super::*;
    use crate::model::limits::MIB;

    /// The most that ran at once, and how long all took, of transfers that each take a second.
    async fn run(settings: Settings, transfers: usize) -> (usize, Duration) {
        let (budget, started) = (Budget::new(&settings), Instant::now());
        let transfer = async |_| {
            let mut permit = budget.take(5 * MIB, Priority::Usual).await;
            permit.begin(Way::Down, 5 * MIB, 5 * MIB).await;
            let running = budget.running.load(Relaxed);
            sleep(Duration::from_secs(1)).await;
            permit.end();
            running
        };
        (join_all((0..transfers).map(transfer)).await.into_iter().max().unwrap(), started.elapsed())
    }

    #[tokio::test(start_paused = true)]
    async fn a_delta_passes_a_full_upload_that_waits_for_bandwidth() {
        let (budget, started) =
            (Budget::new(&Settings { bandwidth: Some(5 * MIB), ..Settings::standard(&[]) }), Instant::now());
        let send = async |bytes, priority| {
            budget.take(bytes, priority).await.begin(Way::Up, bytes, bytes).await;
            started.elapsed().as_secs()
        };
        let parts = join_all((0..30).map(|_| send(5 * MIB, Priority::Usual)));
        let (parts, pieces) =
            tokio::join!(biased; parts, join_all((0..16).map(|_| send(5 * MIB / 16, Priority::Urgent))));
        assert_eq!((pieces.into_iter().max(), parts.into_iter().max()), (Some(2), Some(30)));
    }

    #[tokio::test(start_paused = true)]
    async fn a_sync_that_gives_nothing_back_leaves_the_other_its_part() {
        let settings = Settings { concurrency: 8, memory: 8 * STREAM_BYTES, ..Settings::standard(&[]) };
        let mut held = [Vec::new(), Vec::new()];
        for (budget, held) in Budget::for_syncs(&settings, 2).iter().zip(&mut held) {
            while let Ok(permit) = timeout(Duration::from_secs(1), budget.take(MIB, Priority::Usual)).await {
                held.push(permit);
            }
        }
        assert_eq!(held.map(|shares| shares.len()), [6, 2]);
    }

    #[tokio::test(start_paused = true)]
    async fn a_part_that_has_the_memory_is_hashed_while_every_core_waits_for_memory() {
        let budget = Budget::new(&Settings { memory: 2 * MIB, ..Settings::standard(&[]) });
        let permit = budget.take(5 * MIB, Priority::Usual).await;
        let part = async {
            sleep(Duration::from_secs(1)).await;
            drop((budget.take_hasher().await, permit));
        };
        let diffs = join_all((0..1024).map(async |_| drop(budget.take_core(6 * MIB).await)));
        assert!(timeout(Duration::from_secs(5), async { tokio::join!(part, diffs) }).await.is_ok());
    }

    #[tokio::test(start_paused = true)]
    async fn throttling_halves_the_window_once_for_each_burst_until_it_is_over() {
        let budget = Budget::new(&Settings::standard(&[]));
        for expected in [8, 4, 4] {
            (0..10).for_each(|_| budget.slow_down());
            assert_eq!((budget.jobs(), budget.places.available_permits()), (expected, expected));
            sleep(BETWEEN_HALVINGS).await;
        }
        sleep(CALM_TIME).await;
        assert_eq!(budget.jobs(), 4 + SPARE_JOBS);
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
