//! Work that is not reaching the bucket is never silent: it is logged when it begins, again every
//! minute, and written to head for `status`.

use std::time::Duration;

use tokio::time::Instant;

use super::cycle::Cycle;
use super::team::Lead;
use super::{Mode, Publisher};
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

/// One upload lost to a rewrite is normal; this many in a row mean that the trainer outruns us.
const LOST_RACES_FOR_ALARM: u32 = 3;

impl Publisher {
    pub(super) fn alarm_cause(&self, cycle: &mut Cycle) -> Option<Error> {
        let sighting = cycle.sighting.clone();
        let incomplete =
            sighting.unfinished.clone().filter(|_| !sighting.is_between_saves).or(cycle.unvouched.clone());
        cycle.incomplete_since =
            incomplete.as_ref().map(|_| cycle.incomplete_since.unwrap_or_else(Instant::now));
        let is_overdue = cycle
            .incomplete_since
            .is_some_and(|since| since.elapsed() >= self.writer.fenced.repo.settings.alarm_after);
        let outrun = || {
            "the trainer rewrites its files faster than they can be uploaded or copied. To fix: save less often, \
                         save under new names, or raise --spool-limit".to_owned()
        };
        let knock = self.lead.as_ref().and_then(Lead::knock);
        let failure = knock
            .as_ref()
            .or(cycle.failure.as_ref())
            .or(sighting.failure.as_ref())
            .or(cycle.damage.as_ref())
            .or(cycle.refusal.as_ref());
        let trainers =
            self.writer.view().halt().or_else(|| (cycle.lost_races >= LOST_RACES_FOR_ALARM).then(outrun));
        let cause = failure.cloned().or(trainers.map(|why| Error::new(Kind::Usage, why)));
        let cause = cause
            .or(incomplete.filter(|_| is_overdue).map(|why| Error::new(Kind::TimedOut, why)))
            .or_else(|| self.side.failure().or(self.writer.fenced.repo.integrations.failure()));
        // A one-shot command reports the same as its error.
        cause.filter(|_| self.mode != Mode::Once)
    }
}
