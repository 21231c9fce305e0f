//! Repeats a request that may yet succeed. A request times out by lack of progress, never by its
//! length, and its limit doubles after each timeout so that a slow link still gets through. A store that
//! asks us to slow down is asked again for as long as it does so.

use std::time::Duration;

use tokio::time::{Instant, sleep, timeout};

use super::handle::Transfer;
use crate::error::{Error, Kind, Result};
use crate::model::time::spoken;
use crate::store::ByteCount;

/// With 30% of requests failing, one request in two million fails this often in a row.
const ATTEMPTS: u32 = 12;
const FIRST_PAUSE: Duration = Duration::from_millis(25);
const LONGEST_PAUSE: Duration = Duration::from_secs(1);
/// The longest pause between tries of a throttled request. S3 takes minutes to scale a prefix, but a lease lasts only
/// 15 seconds.
const LONGEST_THROTTLED_PAUSE: Duration = Duration::from_secs(5);
/// Each takes twice as long as the last, so by default these are three and a half minutes.
const TIMEOUTS: u32 = 3;
/// Giving up on a part throws away the rest of its file, so a part sits out a longer outage.
pub const PART_PATIENCE: Duration = Duration::from_secs(120);

/// The limit on one attempt.
#[derive(Clone)]
pub struct Watchdog {
    pub moved: ByteCount,
    limit: Duration,
}

impl Watchdog {
    pub async fn guard<T>(&self, request: impl Future<Output = Result<T>>) -> Result<T> {
        let mut request = std::pin::pin!(request);
        loop {
            let moved = self.moved.bytes();
            match timeout(self.limit, &mut request).await {
                Ok(outcome) => return outcome,
                Err(_) if self.moved.bytes() != moved => {}
                Err(_) => {
                    return Err(Error::new(
                        Kind::TimedOut,
                        format!("no progress for {}", spoken(self.limit)),
                    ));
                }
            }
        }
    }
}

impl Transfer {
    /// For a request with no body to watch.
    pub(super) async fn retry<T, F: Future<Output = Result<T>>>(
        &self,
        key: &str,
        request: impl Fn() -> F,
    ) -> Result<T> {
        let request = &request;
        self.retry_watched(key, Duration::ZERO, |dog| async move { dog.guard(request()).await }).await
    }

    /// `attempt` puts each wait for the store under its watchdog.
    pub(super) async fn retry_watched<T, F: Future<Output = Result<T>>>(
        &self,
        key: &str,
        patience: Duration,
        attempt: impl Fn(Watchdog) -> F,
    ) -> Result<T> {
        let (mut started, mut failures, mut timeouts) = (Instant::now(), 0, 0);
        let (request, mut throttled) = (self.in_flight.enter(self.priority), 0);
        self.meter.asked();
        loop {
            let dog =
                Watchdog { moved: request.next_attempt(), limit: self.stall * (1 << timeouts.min(TIMEOUTS)) };
            self.vitals.requests.add(1);
            // Boxed because the SDK's futures are tens of KiB, and every caller would embed them.
            let error = match Box::pin(attempt(dog)).await {
                Err(error) if error.kind == Kind::Throttled => {
                    self.budget.slow_down();
                    self.meter.failed(&error.with_kind(Kind::Unreachable), true);
                    self.vitals.retries.add(1);
                    // The store is there, so the failures before this one were no outage.
                    (started, failures, throttled) = (Instant::now(), 0, throttled + 1);
                    // A hurried request, such as a renewal of the lease, keeps its pauses short.
                    pause(throttled, LONGEST_THROTTLED_PAUSE.min(self.stall / 6)).await;
                    continue;
                }
                Err(error) if error.kind == Kind::Unreachable => error,
                Err(error) if error.kind == Kind::TimedOut => {
                    timeouts += 1;
                    let error = error
                        .with_kind(Kind::Unreachable)
                        .context(format!("a request for {}", self.url.place(key)));
                    error
                        .remedy("check the network and the store; on a very slow link, raise --stall-timeout")
                }
                outcome => {
                    self.meter.answered();
                    return outcome;
                }
            };
            // One failure is routine, as when a server has just closed an idle connection.
            self.meter.failed(&error, failures > 0 || timeouts > 0);
            self.vitals.retries.add(1);
            failures += 1;
            if (failures >= ATTEMPTS || timeouts >= TIMEOUTS) && started.elapsed() >= patience {
                return Err(error);
            }
            pause(failures, LONGEST_PAUSE).await;
        }
    }
}

async fn pause(failures: u32, longest: Duration) {
    let pause = longest.min(FIRST_PAUSE * (1 << failures.min(ATTEMPTS)));
    sleep(pause.mul_f64(0.5 + fastrand::f64() / 2.0)).await;
}
