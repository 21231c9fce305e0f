//! The pause before a whole operation is tried again, after `transfer` has given up on a request.

use std::time::Duration;

use tokio::time::Instant;

const FIRST_PAUSE: Duration = Duration::from_millis(500);
/// Short, so that work resumes soon after an outage ends.
const LONGEST_PAUSE: Duration = Duration::from_secs(5);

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
