//! Work that is not reaching the bucket is never silent: it is logged when it begins, again every
//! minute, and written to head for `status`.

use std::time::Duration;

use tokio::time::Instant;

use crate::error::{Error, Kind, log_error};

const REMINDER: Duration = Duration::from_secs(60);

pub struct Alarm {
    effect: &'static str,
    /// The cause, and when it was last logged.
    raised: Option<(String, Instant)>,
}

impl Default for Alarm {
    fn default() -> Self {
        Self::saying("work is not reaching the bucket")
    }
}

impl Alarm {
    pub fn saying(effect: &'static str) -> Self {
        Self { effect, raised: None }
    }

    pub fn set(&mut self, cause: Option<Error>, note: impl FnOnce(Option<&str>)) {
        let kind = cause.as_ref().map_or(Kind::Other, |error| error.kind);
        let cause = cause.map(|error| error.to_string());
        note(cause.as_deref());
        self.raised = match (self.raised.take(), cause) {
            (Some((old, logged)), Some(new)) if old == new && logged.elapsed() < REMINDER => {
                Some((old, logged))
            }
            (_, Some(cause)) => {
                log_error!(kind, alarm = true, "{}: {cause}", self.effect);
                Some((cause, Instant::now()))
            }
            (old, None) => old.inspect(|_| tracing::info!(alarm = false, "the alarm is over")).and(None),
        };
    }
}
