//! Lets callers through one after another, each keeping the next out for a time. One that gives up costs nothing.

use std::time::Duration;

use tokio::sync::Mutex;
use tokio::time::{Instant, sleep_until};

/// Idle time earns no burst, but a timer that is late by this much is made up for.
const TIMER_SLACK: Duration = Duration::from_millis(10);

pub struct Pacer {
    open_at: Mutex<Instant>,
    /// Where all but the first caller wait, so that an urgent one can pass them.
    queue: Mutex<()>,
}

impl Default for Pacer {
    fn default() -> Self {
        Self { open_at: Mutex::new(Instant::now()), queue: Mutex::default() }
    }
}

impl Pacer {
    /// `gap` is asked once it is the caller's turn.
    pub async fn pass(&self, priority: Priority, gap: impl FnOnce() -> Duration) {
        let _first = if priority == Priority::Urgent { None } else { Some(self.queue.lock().await) };
        let mut open_at = self.open_at.lock().await;
        if *open_at > Instant::now() {
            sleep_until(*open_at).await;
        } else {
            *open_at = Instant::now() - open_at.elapsed().min(TIMER_SLACK);
        }
        *open_at += gap();
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Priority {
    Modest,
    Usual,
    Urgent,
}
