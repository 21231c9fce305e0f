//! Raises `.ready` and `.finished`, each after the checkpoint and the side files that the trainer wrote before it.
//! Nothing here waits; what is not due yet is looked at again.

use tokio::time::Instant;

use super::prefix::HeldPrefix;
use crate::error::Result;
use crate::model::node::Stamp;
use crate::side::{MARKER_PATIENCE, Rounds, Ticket};

/// The rounds of side files that the markers are waiting for.
#[derive(Default)]
pub struct Markers {
    ready: Option<(Ticket, Instant)>,
    finished: Option<(Ticket, Stamp)>,
}

/// The markers that are called for.
pub struct MarkersWanted {
    pub ready: bool,
    /// The trainer's own `.finished`.
    pub finished: Option<Stamp>,
    /// A flush asks for `.finished`, and its side files are up.
    pub is_told_to_finish: bool,
}

impl Markers {
    /// Says whether one is still owed.
    pub async fn raise(
        &mut self,
        prefix: &mut HeldPrefix,
        side: &Rounds,
        wanted: MarkersWanted,
    ) -> Result<bool> {
        let head = &prefix.writer.view().head;
        let (lacks_ready, written) = (
            wanted.ready && head.newest.is_some() && !head.ready,
            wanted.finished.filter(|_| !head.finished),
        );
        let finished = !head.finished && wanted.is_told_to_finish
            || written.is_some_and(|stamp| self.is_all_up(side, stamp));
        let ready = lacks_ready && (finished || self.may_raise_ready(side));
        if ready || finished {
            prefix.raise_markers(ready, finished).await?;
            self.ready = None;
        }
        if finished {
            tracing::info!("the run has finished");
        }
        Ok(lacks_ready && !ready || written.is_some() && !finished)
    }

    fn is_all_up(&mut self, side: &Rounds, marker: Stamp) -> bool {
        self.finished.take_if(|(_, stamp)| *stamp != marker);
        let (ticket, _) = *self.finished.get_or_insert_with(|| (side.ask(), marker));
        side.outcome(ticket).is_some_and(|outcome| outcome.is_ok())
    }

    fn may_raise_ready(&mut self, side: &Rounds) -> bool {
        let (ticket, since) = *self.ready.get_or_insert_with(|| (side.ask(), Instant::now()));
        side.outcome(ticket).is_some() || since.elapsed() >= MARKER_PATIENCE
    }

    pub fn rounds(&self) -> impl Iterator<Item = Ticket> {
        self.ready.map(|(ticket, _)| ticket).into_iter().chain(self.finished.map(|(ticket, _)| ticket))
    }
}
