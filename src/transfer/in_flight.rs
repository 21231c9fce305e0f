//! The requests of one sync that are under way. Others can see from it how far they are, and whether one is stuck,
//! while the code that waits for them can do nothing else.

use std::collections::BTreeMap;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::Instant;

use super::pacer::Priority;
use crate::store::ByteCount;

struct OpenRequest {
    priority: Priority,
    /// The bytes that the present attempt has moved.
    moved: ByteCount,
    /// The most bytes that any attempt has been seen to move, and since when. Sending them again is no progress.
    furthest: (u64, Instant),
}

#[derive(Default)]
pub struct InFlight(Mutex<BTreeMap<u64, OpenRequest>>);

/// The request is under way until this is dropped.
pub struct RequestGuard<'a> {
    all: &'a InFlight,
    number: u64,
}

impl InFlight {
    pub fn enter(&self, priority: Priority) -> RequestGuard<'_> {
        let mut requests = self.0.lock();
        let number = requests.last_key_value().map_or(0, |(last, _)| last + 1);
        requests.insert(
            number,
            OpenRequest { priority, moved: ByteCount::default(), furthest: (0, Instant::now()) },
        );
        RequestGuard { all: self, number }
    }

    pub fn moved_bytes(&self, priority: Priority) -> u64 {
        let requests = self.0.lock();
        requests
            .values()
            .filter(|request| request.priority == priority)
            .map(|request| request.moved.bytes())
            .sum()
    }

    /// The longest that a request has made no progress. Progress is dated by the call that first sees it.
    pub fn longest_stall(&self) -> Duration {
        let stall = |request: &mut OpenRequest| {
            if request.moved.bytes() > request.furthest.0 {
                request.furthest = (request.moved.bytes(), Instant::now());
            }
            request.furthest.1.elapsed()
        };
        self.0.lock().values_mut().map(stall).max().unwrap_or_default()
    }
}

impl RequestGuard<'_> {
    pub fn next_attempt(&self) -> ByteCount {
        let moved = ByteCount::default();
        self.all.0.lock().entry(self.number).and_modify(|request| request.moved = moved.clone());
        moved
    }
}

impl Drop for RequestGuard<'_> {
    fn drop(&mut self) {
        self.all.0.lock().remove(&self.number);
    }
}

#[cfg(test)]
mod tests {
    use tokio::time::sleep;

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_request_is_stalled_until_it_gets_further_than_before() {
        let (all, minute) = (InFlight::default(), Duration::from_secs(60));
        let request = all.enter(Priority::Usual);
        request.next_attempt().add(100);
        assert_eq!(all.longest_stall(), Duration::ZERO);
        sleep(minute).await;
        let again = request.next_attempt();
        again.add(100);
        assert_eq!((all.longest_stall(), all.moved_bytes(Priority::Usual)), (minute, 100));
        again.add(1);
        assert_eq!(all.longest_stall(), Duration::ZERO);
        sleep(minute).await;
        drop(request);
        assert_eq!(all.longest_stall(), Duration::ZERO);
    }
}
