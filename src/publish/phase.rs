//! What a publisher does about each thing that can happen to it, from its start to its exit. It does no I/O:
//! `session::drive` brings the events and carries out the actions.
//!
//! SIGTERM never aborts an upload by itself. The trainer gets the signal and may save, and the publisher goes on
//! uploading. Once the trainer has exited, a last upload sends all that is complete, newest first. Then `.lock` is
//! removed and the lease given up. That is cut short only by a time limit that the user has set, Ctrl-C after the first
//! signal, a lost lease, a disk that has stopped answering, or an error that waiting cannot mend. The last commit then
//! stays the newest.

use super::flush::{Flush, FlushReason, Flushed};
use super::trainer::Ending;
use crate::error::{Error, Result};
use crate::model::account::NotSafe;
use crate::transfer::OnOutage;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Phase {
    /// Takes the lease and restores.
    Starting,
    /// Like `Starting`, but the run is already over, so the start goes on only if there is something to upload.
    StartingToUpload(RunEnd),
    /// Commits each checkpoint as it appears. It goes on doing so in all the phases below.
    Running,
    /// We are to stop, and the command has been sent `--save-signal` first.
    AwaitingSave,
    /// We are to stop, and the command has been told so.
    AwaitingExit,
    /// A trainer under `exec` that is being stopped together with us may yet hand over a save.
    AwaitingExec(RunEnd),
    LastUpload(RunEnd),
    Closed,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RunEnd {
    /// Our command has exited.
    Command { how: Ending, finishes_anyway: bool },
    /// We are to stop, and have no command or never started it.
    Stopped,
    /// `push` is over before it begins: it only uploads.
    Push(OnOutage),
}

#[derive(Debug)]
pub enum Event {
    Started,
    /// SIGTERM, SIGINT or SIGQUIT. With a time, the command was told to save then.
    StopRequested {
        save_asked_ns: Option<i64>,
    },
    /// The save that we asked for is complete, or the command has been told to stop without it.
    SaveOver,
    RunEnded(RunEnd),
    NothingToUpload,
    ExecOver,
    Flushed(Result<Box<Flushed>>),
    /// `exec` is about to start a trainer.
    RestoreAsked,
    /// The other nodes of the job start anew.
    Superseded,
    /// `--shutdown-timeout` or `--timeout` is over, or the user has quit.
    TimeRanOut(Error),
    /// The start has failed, or the lease is lost. Any other failure is tried again and raises the alarm.
    Failed(Error),
}

#[derive(Debug)]
pub enum Action {
    /// Lets the trainer start, and begins to commit.
    Serve,
    /// From now on no delta is made and nothing is pruned. A newer checkpoint ends the upload of an older one if that
    /// is stalled, or has more than half the newer one's size left to send. It never does if other nodes take part.
    Hurry,
    AwaitSave(i64),
    /// The signal may kill the trainer between two files, so from here on its time of rest is no evidence for a save.
    NoteStopping,
    NoteEnd(RunEnd),
    /// `--shutdown-timeout` and `--timeout` count from here.
    StartDeadline,
    LookForUnsent,
    AwaitExec,
    Flush(Flush),
    StopCommand,
    /// Abandons any upload that is under way, removes `.lock`, and gives up the lease.
    Close(Result<Exit>),
}

#[derive(Debug)]
pub enum Exit {
    Uploaded(Box<Flushed>),
    NeverStarted,
    /// The publisher starts again, to restore the directory for the next trainer.
    StartAgain,
}

pub fn next(phase: Phase, event: Event) -> (Phase, Vec<Action>) {
    use Phase::*;
    let close = |exit| (Closed, vec![Action::Close(exit)]);
    match (phase, event) {
        (Closed, _) => (Closed, Vec::new()),
        (_, Event::Failed(error)) => close(Err(error)),

        (Starting, Event::Started) => (Running, vec![Action::Serve]),
        (Starting, Event::RunEnded(end)) => {
            (StartingToUpload(end), vec![Action::StartDeadline, Action::LookForUnsent])
        }
        (StartingToUpload(_), Event::NothingToUpload) => close(Ok(Exit::NeverStarted)),
        (StartingToUpload(end), Event::Started) => {
            (AwaitingExec(end), vec![Action::Serve, Action::NoteEnd(end), Action::AwaitExec])
        }

        (Running, Event::RestoreAsked) => close(Ok(Exit::StartAgain)),
        (Running, Event::StopRequested { save_asked_ns: Some(asked_ns) }) => {
            (AwaitingSave, vec![Action::Hurry, Action::AwaitSave(asked_ns)])
        }
        (Running, Event::StopRequested { save_asked_ns: None }) => {
            (AwaitingExit, vec![Action::Hurry, Action::NoteStopping])
        }
        (AwaitingSave, Event::SaveOver) => (AwaitingExit, vec![Action::NoteStopping]),
        (_, Event::StopRequested { .. }) => (phase, vec![Action::Hurry]),
        (_, Event::Superseded) => (phase, vec![Action::StopCommand]),

        (Running | AwaitingSave | AwaitingExit, Event::RunEnded(end)) => {
            (AwaitingExec(end), vec![Action::StartDeadline, Action::NoteEnd(end), Action::AwaitExec])
        }
        (AwaitingExec(end), Event::ExecOver) => (LastUpload(end), vec![Action::Flush(last_flush(end))]),
        (LastUpload(end), Event::Flushed(flushed)) => close(judge(end, flushed).map(Exit::Uploaded)),

        (StartingToUpload(RunEnd::Push(_)), Event::TimeRanOut(late)) => close(Err(late)),
        (StartingToUpload(_), Event::TimeRanOut(late)) => {
            close(Err(late.context("the last upload could not begin")))
        }
        (AwaitingExec(_), Event::TimeRanOut(late)) => {
            close(Err(late.context("the trainer under `exec` has not stopped")))
        }
        (LastUpload(end), Event::TimeRanOut(late)) => close(judge(end, Err(late)).map(Exit::Uploaded)),

        // What is left was awaited by a phase that is over.
        _ => (phase, Vec::new()),
    }
}

/// We raise `.finished` for a command that has succeeded, or under `finish_on_any_exit`, and never for one that we were
/// told to stop. A `.finished` that the trainer writes itself is published either way.
fn last_flush(end: RunEnd) -> Flush {
    match end {
        RunEnd::Command { how, finishes_anyway } => {
            Flush { finish_anyway: finishes_anyway, ..Flush::after_exit(how == Ending::Succeeded) }
        }
        RunEnd::Stopped => Flush { reason: FlushReason::Shutdown, ..Flush::default() },
        RunEnd::Push(on_outage) => Flush { on_outage, ..Flush::default() },
    }
}

/// A save that was cut off is left out. That is a failure only after a command that claims to have succeeded. A sidecar that
/// is stopped fails for what would never have gone up.
fn judge(end: RunEnd, flushed: Result<Box<Flushed>>) -> Result<Box<Flushed>> {
    match (end, flushed) {
        (RunEnd::Push(_), flushed) => flushed,
        (_, Err(error)) => Err(error.context("the last upload failed")),
        (RunEnd::Command { how: Ending::Succeeded, .. }, Ok(flushed)) => {
            flushed.require_all().map(|()| flushed)
        }
        (RunEnd::Stopped, Ok(flushed)) => {
            let lasting =
                Flushed { not_safe: flushed.not_safe.without(NotSafe::may_pass), ..Flushed::default() };
            lasting.require_all().map(|()| flushed)
        }
        (_, flushed) => flushed,
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::error::Kind;
    use crate::model::account::Cause;

    const SIGTERM: Event = Event::StopRequested { save_asked_ns: None };

    fn ended(how: Ending) -> Event {
        Event::RunEnded(RunEnd::Command { how, finishes_anyway: false })
    }

    fn flushed(unfinished: Option<&str>) -> Event {
        Event::Flushed(Ok(Box::new(Flushed {
            not_safe: unfinished.map(|why| NotSafe::new(Cause::Incomplete, "", why)).into_iter().collect(),
            ..Flushed::default()
        })))
    }

    fn play(events: impl IntoIterator<Item = Event>) -> Vec<Action> {
        let (mut phase, mut all) = (Phase::Starting, Vec::new());
        for event in events {
            let actions;
            (phase, actions) = next(phase, event);
            all.extend(actions);
        }
        all
    }

    #[test]
    fn sigterm_waits_for_the_command_and_then_for_the_last_upload() {
        assert!(matches!(
            play([Event::Started, SIGTERM])[..],
            [Action::Serve, Action::Hurry, Action::NoteStopping]
        ));
        let stop = || [Event::Started, SIGTERM, ended(Ending::Exited), Event::ExecOver];
        assert!(matches!(play(stop())[..], [.., Action::Flush(Flush { finish: false, .. })]));
        let actions = play(stop().into_iter().chain([SIGTERM, flushed(Some("half a save"))]));
        assert!(matches!(
            actions[..],
            [.., Action::Flush(_), Action::Hurry, Action::Close(Ok(Exit::Uploaded(_)))]
        ));
    }

    #[test]
    fn a_command_that_succeeds_finishes_the_run_only_with_all_its_work() {
        let actions =
            play([Event::Started, ended(Ending::Succeeded), Event::ExecOver, flushed(Some("half a save"))]);
        assert!(matches!(
            actions[..],
            [.., Action::Flush(Flush { finish: true, .. }), Action::Close(Err(_))]
        ));
    }

    #[test]
    fn a_stop_during_the_start_still_uploads_what_is_unsent() {
        let stopped = || Event::RunEnded(RunEnd::Stopped);
        assert!(matches!(
            play([stopped(), Event::NothingToUpload])[..],
            [.., Action::Close(Ok(Exit::NeverStarted))]
        ));
        let actions = play([stopped(), Event::Started, Event::NothingToUpload, Event::ExecOver]);
        assert!(matches!(actions[..], [.., Action::AwaitExec, Action::Flush(_)]));
    }

    #[test]
    fn no_trainer_is_restored_for_once_we_are_stopping_and_time_running_out_is_a_failure() {
        assert!(matches!(
            play([Event::Started, SIGTERM, Event::RestoreAsked])[..],
            [.., Action::NoteStopping]
        ));
        let late = Event::TimeRanOut(Error::new(Kind::TimedOut, "late"));
        let actions =
            play([Event::Started, SIGTERM, ended(Ending::Killed), Event::ExecOver, late, flushed(None)]);
        assert!(matches!(actions[..], [.., Action::Flush(_), Action::Close(Err(_))]));
    }
}
