//! Orders the full commits of a leader that may also send deltas. Saves may be skipped for a later one, but never the last.

use std::sync::Arc;

use super::judge;
use super::outcome::SaveOutcome;
use super::save::{Save, Saver};
use crate::error::{Kind, Result};
use crate::model::manifest::Manifest;
use crate::publish::delta::chain::{Deltas, FullUpload, Original};
use crate::publish::find::pin::Pinned;

/// Takes the trainer's current checkpoint through its delta, if it gets one, and its full commit.
pub async fn save_current(saver: &mut Saver, pinned: &Arc<Pinned>, with_logs: bool) -> Result<SaveOutcome> {
    let Some(deltas) = saver.deltas.clone() else { return save(saver, pinned, with_logs, None).await };
    match deltas.before_full_upload(pinned).await {
        FullUpload::Overtaken => Ok(SaveOutcome::Overtaken),
        FullUpload::After => of_last_delta(saver).await.map(|_| SaveOutcome::Overtaken),
        FullUpload::AsCopy(original) => copy(saver, &deltas, &original, with_logs).await,
        FullUpload::Alone(mut memory) => {
            let saved = save(saver, pinned, with_logs, None).await?;
            // This keeps hold of it as the next base, which would otherwise be looked for on the disk.
            let _ = deltas.relate(&mut memory, pinned).await;
            Ok(saved)
        }
    }
}

/// Says whether the last delta lacked a full copy, as when no complete save has come after it.
pub async fn of_last_delta(saver: &mut Saver) -> Result<bool> {
    let Some(deltas) = saver.deltas.clone() else { return Ok(false) };
    let Some(owed) = deltas.awaiting_full_copy().await else { return Ok(false) };
    let name = &owed.pinned.checkpoint.name;
    match copy(saver, &deltas, &owed, false).await {
        Err(error) if error.kind != Kind::Changed => return Err(error),
        Err(error) | Ok(SaveOutcome::Refused(error)) => tracing::warn!("{name:?} gets no full copy: {error}"),
        Ok(SaveOutcome::Incomplete(why) | SaveOutcome::Pending(why)) => {
            tracing::warn!("{name:?} gets no full copy: {why}")
        }
        Ok(_) => {}
    }
    Ok(true)
}

async fn copy(
    saver: &mut Saver,
    deltas: &Deltas,
    original: &Original,
    with_logs: bool,
) -> Result<SaveOutcome> {
    let saved = save(saver, &original.pinned, with_logs, Some(&original.manifest)).await;
    let may_fare_better = match &saved {
        Ok(outcome) => matches!(outcome, SaveOutcome::Overtaken),
        Err(error) => error.kind != Kind::Changed,
    };
    if !may_fare_better {
        // Done, and still without a copy: the bucket had these very bytes in full before.
        let is_needless = matches!(saved, Ok(SaveOutcome::Done));
        let withdraw =
            async { if is_needless { saver.prefix.writer.withdraw_deltas().await } else { Ok(()) } };
        deltas.give_up_on(&original.manifest.id, withdraw).await?;
    }
    saved
}

async fn save(
    saver: &mut Saver,
    pinned: &Arc<Pinned>,
    with_logs: bool,
    delta: Option<&Arc<Manifest>>,
) -> Result<SaveOutcome> {
    let kind = judge::kind_of(&saver.setup, &saver.prefix.writer.view(), &pinned.checkpoint);
    Box::pin(saver.save(Save { pinned, kind, with_logs, delta })).await
}
