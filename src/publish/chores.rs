//! What the publisher does between uploads: it checks the plain keys against head, prunes, and collects leftovers.

use std::time::Duration;

use tokio::time::Instant;

use super::cycle::Cycle;
use super::delta::Deltas;
use super::{Mode, Publisher};
use crate::error::{Kind, Result};

/// How often the plain keys are checked against head. It costs about seven requests.
pub const CHECK_EVERY: Duration = Duration::from_secs(300);

impl Publisher {
    pub(super) async fn check(&mut self, cycle: &mut Cycle) -> Result<()> {
        let was_in_doubt = std::mem::replace(&mut self.is_in_doubt, true);
        match self.writer.recover().await {
            Err(error) if error.kind == Kind::Damaged => {
                cycle.damage = Some(error);
                self.detector.rescan();
            }
            outcome => cycle.damage = outcome.map(|()| None)?,
        }
        if self.attempt.is_some() {
            self.writer.abort_unfinished_uploads().await?;
        }
        self.wants_sweep |= was_in_doubt;
        let is_due = cycle.checked.0.elapsed() >= cycle.checked.1;
        cycle.checked =
            (Instant::now(), if is_due { CHECK_EVERY.min(cycle.checked.1 * 2) } else { cycle.checked.1 });
        (self.is_in_doubt, self.attempt) = (false, None);
        self.wants_sweep |= is_due;
        Ok(())
    }

    /// Returns how long until there is more to do. A failure here endangers no work, so it raises no alarm.
    pub(super) async fn do_chores(&mut self, cycle: &mut Cycle) -> Result<Duration> {
        if !cycle.chores.left().is_zero() || self.hurry.is_cancelled() || self.mode == Mode::Once {
            return Ok(Duration::MAX);
        }
        // A sweep would delete what a new attempt can still use.
        let is_idle = cycle.pending.is_none() && cycle.sighting.ticket > 0 && !cycle.sighting.is_settling;
        match self.tidy(is_idle).await {
            Ok(()) => cycle.chores.succeed(),
            Err(error) if error.kind == Kind::LeaseHeld => return Err(error),
            Err(error) => {
                tracing::warn!("cannot prune: {error}");
                cycle.chores.fail();
                self.is_in_doubt = true;
                return Err(error.with_kind(Kind::Changed));
            }
        }
        Ok(self.writer.pruner.next_purge(&self.writer.inventory).unwrap_or(Duration::MAX))
    }

    pub async fn tidy(&mut self, may_sweep: bool) -> Result<()> {
        self.writer.pruner.drop_unkept(&mut self.writer.inventory).await?;
        while !self.writer.pruner.purge(&mut self.writer.inventory).await?.is_empty()
            && self.mode == Mode::Once
        {}
        // A sweep would take a delta that is under way for a leftover.
        if may_sweep
            && self.wants_sweep
            && let pause @ (None | Some(Some(_))) = self.deltas.as_ref().map(Deltas::try_pause)
        {
            self.writer.sweep().await?;
            self.wants_sweep = false;
            drop(pause);
        }
        Ok(())
    }
}
