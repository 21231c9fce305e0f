//! The one loop that tries an operation again. The single requests within it are retried by `transfer`.

use std::time::Duration;

use tokio::time::{Instant, sleep};

use crate::error::{Error, Kind, Result};

const FIRST_PAUSE: Duration = Duration::from_millis(500);

/// Short, so that work resumes soon after an outage ends.
const LONGEST_PAUSE: Duration = Duration::from_secs(5);

/// Which failures an operation is tried again after, and how.
#[derive(Clone, Copy)]
pub enum Retry<'a> {
    /// Up to this many times in all, with no pause.
    AtOnce(&'a [Kind], usize),
    /// Up to this many times in all, with this pause between them.
    Every(&'a [Kind], usize, Duration),
    /// For as long as it takes, with growing pauses. Each failure is handed to the function.
    Patiently(&'a [Kind], &'a (dyn Fn(&Error) + Sync)),
}

/// For a start, which sits out an unreachable store and a source that keeps changing.
pub const UNTIL_REACHED: Retry =
    Retry::Patiently(&[Kind::Unreachable, Kind::Changed], &|error| tracing::warn!("not ready yet: {error}"));

impl Retry<'_> {
    pub async fn run<T, F: Future<Output = Result<T>>>(self, attempt: impl Fn() -> F) -> Result<T> {
        let (mut tries, mut backoff) = (1, Backoff::default());
        loop {
            match (attempt().await, self) {
                (Err(error), Self::AtOnce(kinds, most)) if kinds.contains(&error.kind) && tries < most => {}
                (Err(error), Self::Every(kinds, most, pause))
                    if kinds.contains(&error.kind) && tries < most =>
                {
                    sleep(pause).await
                }
                (Err(error), Self::Patiently(kinds, report)) if kinds.contains(&error.kind) => {
                    report(&error);
                    sleep(backoff.fail()).await;
                }
                (outcome, _) => return outcome,
            }
            tries = tries.saturating_add(1);
        }
    }
}

/// The growing pause after each failure in a row, also for work that repeats for ever.
pub struct Backoff {
    longest: Duration,
    /// When the last failure was, and the pause after it.
    failed: Option<(Instant, Duration)>,
}

impl Default for Backoff {
    fn default() -> Self {
        Self::up_to(LONGEST_PAUSE)
    }
}

impl Backoff {
    pub fn up_to(longest: Duration) -> Self {
        Self { longest, failed: None }
    }

    /// Returns the pause.
    pub fn fail(&mut self) -> Duration {
        let pause = self.failed.map_or(FIRST_PAUSE, |(_, pause)| pause * 2).min(self.longest);
        self.failed = Some((Instant::now(), pause));
        pause
    }

    pub fn succeed(&mut self) {
        self.failed = None;
    }

    pub fn left(&self) -> Duration {
        self.failed.map_or(Duration::ZERO, |(at, pause)| pause.saturating_sub(at.elapsed()))
    }
}
