//! Runs a publisher through its phases. `publish::phase::next` decides; this only waits for events and carries out the
//! actions. Each wait is begun by an action and gives one event, so none is missed or seen twice.

use std::convert::Infallible;
use std::future::pending;
use std::path::PathBuf;
use std::task::Poll;

use async_trait::async_trait;
use futures::FutureExt;
use futures::future::LocalBoxFuture;

use super::lifecycle::Lifecycle;
use super::waiting::{self, keep_saying};
use crate::error::{Error, Result};
use crate::model::account::{Cause, NotSafe};
use crate::model::text::MOST_NAMED;
use crate::publish::phase::{self, Action, Event, Exit, Phase, RunEnd};
use crate::publish::{Ending, Flush, Flushed, TrainerState};
use crate::transfer::Transfer;

/// A publisher, in this process or under `exec` in another.
#[async_trait(?Send)]
pub trait Uploads {
    /// Returns once the trainer may start, with the checkpoint that it is to resume from.
    async fn start(&self) -> Result<Option<PathBuf>>;

    /// Resolves if a start that is no longer wanted need not go on for the sake of a last upload.
    async fn nothing_to_upload(&self) {}

    /// Resolves only with the failure that ends it.
    async fn serve(&self) -> Error;

    /// Resolves when a trainer is about to start, and the publisher is to start anew for it.
    async fn restore_asked(&self) {
        pending().await
    }

    async fn superseded(&self) {
        pending().await
    }

    fn hurry(&self) {}

    fn note_trainer(&self, state: TrainerState);

    async fn await_save(&self, asked_ns: i64);

    /// Resolves once no trainer under `exec` is on its way out.
    async fn outlast_exec(&self) {}

    async fn flush(&self, flush: Flush) -> Result<Flushed>;

    fn has_checkpoints(&self) -> bool;

    /// `None` where the publisher is another process.
    fn transfer(&self) -> Option<&Transfer> {
        None
    }
}

/// `index` is the sync's place in `life`.
pub async fn drive(life: &Lifecycle, index: usize, uploads: &dyn Uploads) -> Result<Exit> {
    let started = async move {
        match uploads.start().await {
            Ok(resume_from) => {
                life.report_ready(index, resume_from);
                Event::Started
            }
            Err(error) => Event::Failed(error),
        }
    };
    let (mut phase, mut waits) =
        (Phase::Starting, vec![started.boxed_local(), life.ended().map(Event::RunEnded).boxed_local()]);
    loop {
        let event = tokio::select! {
            biased;
            event = first_of(&mut waits) => event,
            never = explain(phase, uploads) => match never {},
        };
        let event = match (phase, event) {
            (Phase::LastUpload(RunEnd::Stopped | RunEnd::Command { .. }), Event::TimeRanOut(late)) => {
                let outage = uploads.transfer().and_then(|transfer| transfer.meter.blame());
                Event::TimeRanOut(outage.unwrap_or_else(|| late.context(holdup(uploads))))
            }
            (_, event) => event,
        };
        let (before, (after, actions)) = (phase, phase::next(phase, event));
        phase = after;
        for action in actions {
            if let Action::Close(exit) = action {
                return exit.inspect(|exit| remark(before, exit, uploads));
            }
            waits.extend(carry_out(action, life, index, uploads));
        }
    }
}

type Wait<'a> = LocalBoxFuture<'a, Event>;

/// Polls the waits in the order in which they were begun, so that a simulation repeats itself.
async fn first_of(waits: &mut Vec<Wait<'_>>) -> Event {
    std::future::poll_fn(|cx| {
        for index in 0..waits.len() {
            if let Poll::Ready(event) = waits[index].poll_unpin(cx) {
                drop(waits.remove(index));
                return Poll::Ready(event);
            }
        }
        Poll::Pending
    })
    .await
}

fn carry_out<'a>(
    action: Action,
    life: &'a Lifecycle,
    index: usize,
    uploads: &'a dyn Uploads,
) -> Vec<Wait<'a>> {
    let note = |state| {
        if life.has_command {
            uploads.note_trainer(state);
        }
    };
    match action {
        Action::Serve => {
            note(TrainerState::Running);
            let stop = life
                .terminated
                .cancelled()
                .map(|()| Event::StopRequested { save_asked_ns: life.save_asked_ns() });
            return vec![
                stop.boxed_local(),
                uploads.restore_asked().map(|()| Event::RestoreAsked).boxed_local(),
                uploads.superseded().map(|()| Event::Superseded).boxed_local(),
                uploads.serve().map(Event::Failed).boxed_local(),
            ];
        }
        Action::AwaitSave(asked_ns) => {
            let saved = life
                .stopping
                .run_until_cancelled(uploads.await_save(asked_ns))
                .inspect(move |_| life.report_saved(index));
            return vec![saved.map(|_| Event::SaveOver).boxed_local()];
        }
        Action::StartDeadline => return vec![life.deadline().map(Event::TimeRanOut).boxed_local()],
        Action::LookForUnsent => {
            return vec![uploads.nothing_to_upload().map(|()| Event::NothingToUpload).boxed_local()];
        }
        Action::AwaitExec => return vec![uploads.outlast_exec().map(|()| Event::ExecOver).boxed_local()],
        Action::Flush(flush) => {
            let flush =
                Flush { is_before_rerun: life.runs_again() && !life.superseded.is_cancelled(), ..flush };
            return vec![
                uploads.flush(flush).map(|flushed| Event::Flushed(flushed.map(Box::new))).boxed_local(),
            ];
        }
        Action::Hurry => uploads.hurry(),
        Action::NoteStopping => note(TrainerState::Stopping),
        Action::NoteEnd(RunEnd::Command { how, .. }) => note(TrainerState::Ended(how)),
        Action::NoteEnd(_) => note(TrainerState::NotStarted),
        Action::StopCommand if life.has_command => life.superseded.cancel(),
        Action::StopCommand | Action::Close(_) => {}
    }
    Vec::new()
}

async fn explain(phase: Phase, uploads: &dyn Uploads) -> Infallible {
    match phase {
        Phase::StartingToUpload(RunEnd::Push(_)) | Phase::LastUpload(RunEnd::Push(_)) => pending().await,
        Phase::StartingToUpload(_) => {
            keep_saying(|| "the store and the lease, for the last upload".into()).await
        }
        Phase::AwaitingExec(_) => keep_saying(|| "the trainer under `exec` to stop".into()).await,
        Phase::LastUpload(_) => keep_saying(|| format!("the last upload: {}", holdup(uploads))).await,
        _ => pending().await,
    }
}

fn holdup(uploads: &dyn Uploads) -> String {
    uploads.transfer().map_or("see the publisher's log".into(), waiting::holdup)
}

fn remark(last: Phase, exit: &Exit, uploads: &dyn Uploads) {
    match (last, exit) {
        (Phase::LastUpload(RunEnd::Command { how: Ending::Succeeded, .. }), Exit::Uploaded(flushed)) => {
            flushed.warning.iter().for_each(|warning| tracing::warn!("{warning}"));
            if flushed.newest.is_none() && uploads.has_checkpoints() {
                tracing::warn!("the command wrote no checkpoint; check the directory, or set --layout");
            }
        }
        (Phase::LastUpload(RunEnd::Push(_)), _) => {}
        (_, Exit::Uploaded(flushed)) => {
            for NotSafe { cause, why, .. } in flushed.not_safe.items.iter().take(MOST_NAMED) {
                let fate =
                    if *cause == Cause::Unconfirmed { "left out of the next restore" } else { "left out" };
                tracing::warn!("{fate}: {why}");
            }
        }
        _ => {}
    }
}
