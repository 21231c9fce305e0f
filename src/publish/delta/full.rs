//! The full uploads of a publisher that sends deltas. Saves may be skipped for a later one, but never the last.

use std::sync::Arc;

use super::{Clearance, Deltas, Original};
use crate::error::{Kind, Result};
use crate::publish::Publisher;
use crate::publish::pin::Pinned;
use crate::publish::save::Outcome;

impl Publisher {
    /// Takes the trainer's current checkpoint through its delta, if it gets one, and its full commit.
    pub(in crate::publish) async fn save_current(
        &mut self,
        pinned: &Arc<Pinned>,
        with_logs: bool,
    ) -> Result<Outcome> {
        let Some(deltas) = self.deltas.clone() else {
            return Box::pin(self.save(pinned, self.writer.kind_of(&pinned.checkpoint), with_logs, None))
                .await;
        };
        match deltas.clear(pinned).await {
            Clearance::Overtaken => Ok(Outcome::Overtaken),
            Clearance::After => self.copy_last_delta().await.map(|_| Outcome::Overtaken),
            Clearance::AsCopy(original) => self.copy_in_full(&deltas, &original, with_logs).await,
            Clearance::Alone(mut memory) => {
                let saved =
                    Box::pin(self.save(pinned, self.writer.kind_of(&pinned.checkpoint), with_logs, None))
                        .await?;
                // This keeps hold of it as the next base, which would otherwise be looked for on the disk.
                let _ = deltas.relate(&mut memory, pinned).await;
                Ok(saved)
            }
        }
    }

    /// Says whether it lacked a full copy, as when no complete save has come after it.
    pub(in crate::publish) async fn copy_last_delta(&mut self) -> Result<bool> {
        let Some(deltas) = self.deltas.clone() else { return Ok(false) };
        let Some(owed) = deltas.owed(&*deltas.memory.lock().await) else { return Ok(false) };
        let name = &owed.pinned.checkpoint.name;
        match self.copy_in_full(&deltas, &owed, false).await {
            Err(error) if error.kind != Kind::Changed => return Err(error),
            Err(error) | Ok(Outcome::Refused(error)) => tracing::warn!("{name:?} gets no full copy: {error}"),
            Ok(Outcome::Unvouched(why)) => tracing::warn!("{name:?} gets no full copy: {why}"),
            Ok(_) => {}
        }
        Ok(true)
    }

    async fn copy_in_full(
        &mut self,
        deltas: &Deltas,
        original: &Original,
        with_logs: bool,
    ) -> Result<Outcome> {
        let Original { pinned, manifest } = original;
        let role = self.writer.kind_of(&pinned.checkpoint);
        let saved = Box::pin(self.save(pinned, role, with_logs, Some(manifest))).await;
        let may_fare_better = match &saved {
            Ok(outcome) => matches!(outcome, Outcome::Overtaken),
            Err(error) => error.kind != Kind::Changed,
        };
        if may_fare_better {
            return saved;
        }
        let mut memory = deltas.memory.lock().await;
        if deltas.owed(&memory).is_some_and(|owed| owed.manifest.id == manifest.id) {
            // Done, and still owed: the bucket had these very bytes in full before.
            if matches!(saved, Ok(Outcome::Done)) {
                self.writer.withdraw_deltas().await?;
            }
            memory.base.iter_mut().for_each(|base| base.was_tried = true);
        }
        saved
    }
}
