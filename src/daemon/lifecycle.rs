//! What the syncs and their supervisor tell each other. Every fact here moves one way only, so a
//! waiter cannot miss one.

use std::path::PathBuf;
use std::time::Duration;

use nix::sys::signal::Signal;
use tokio::sync::watch;
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use crate::config::{Direction, Settings, SyncSpec};
use crate::error::{Error, Kind, Result};

/// Wrappers such as `timeout` and `uv run` pass on a Ctrl-C that the terminal has also sent us.
const ECHO_TIME: Duration = Duration::from_millis(100);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ending {
    /// The command exited 0, and got no signal from us: the run has finished.
    Succeeded,
    /// The command exited by itself, in any other way.
    Exited,
    /// The command was killed or crashed, perhaps in the middle of a save.
    Killed,
    /// There is no command, or it never started.
    Stopped,
}

#[derive(Default)]
struct Member {
    publishes: bool,
    commits: bool,
    /// It follows a prefix that this process publishes, so it must not hold back the trainer.
    is_fed_here: bool,
    exits_on_finished: bool,
    is_ready: bool,
    resume_from: Option<PathBuf>,
    /// A publisher's.
    state_dir: Option<PathBuf>,
    has_saved: bool,
    has_left: bool,
}

struct Facts {
    members: Vec<Member>,
    may_start: bool,
    has_inputs: bool,
    /// When the command was told to save.
    save_asked_ns: Option<i64>,
    /// The latest signal that may have made the command end.
    signal: Option<Signal>,
    /// When we were first told to stop.
    terminated_at: Option<Instant>,
    ending: Option<Ending>,
    runs_again: bool,
    failure: Option<Error>,
}

pub struct Lifecycle {
    pub settings: Settings,
    pub has_command: bool,
    /// We have been told to stop.
    pub terminated: CancellationToken,
    /// And have passed that on to the command.
    pub stopping: CancellationToken,
    /// And then told again, from the keyboard.
    pub aborted: CancellationToken,
    /// The other nodes of the job start anew, so the command must.
    pub outlived: CancellationToken,
    facts: watch::Sender<Facts>,
}

/// Resolves after the limit, or never.
pub async fn expiry(limit: Option<Duration>) -> Duration {
    match limit {
        Some(limit) => tokio::time::sleep(limit).await,
        None => std::future::pending().await,
    }
    limit.unwrap_or_default()
}

impl Lifecycle {
    pub fn new(settings: &Settings, syncs: &[SyncSpec], has_command: bool) -> Self {
        let member = |sync: &SyncSpec| Member {
            publishes: sync.direction == Direction::Publish,
            commits: sync.commits(),

            is_fed_here: sync.direction == Direction::Follow
                && syncs.iter().any(|other| other.commits() && other.url == sync.url),
            exits_on_finished: sync.direction == Direction::Follow && sync.settings.exit_on_finished,
            ..Member::default()
        };
        Self::of(settings, syncs.iter().map(member).collect(), has_command)
    }

    /// Its one member stands for the publisher in the other process.
    pub fn for_exec(settings: &Settings) -> Self {
        Self::of(settings, vec![Member { publishes: true, commits: true, ..Member::default() }], true)
    }

    fn of(settings: &Settings, members: Vec<Member>, has_command: bool) -> Self {
        let facts = watch::Sender::new(Facts {
            members,
            may_start: false,
            has_inputs: settings.inputs.is_empty() && settings.optional_inputs.is_empty(),
            save_asked_ns: None,
            signal: None,
            terminated_at: None,
            ending: None,
            runs_again: false,
            failure: None,
        });
        Self {
            settings: settings.clone(),
            has_command,
            terminated: CancellationToken::new(),
            stopping: CancellationToken::new(),
            aborted: CancellationToken::new(),
            outlived: CancellationToken::new(),
            facts,
        }
    }

    async fn until(&self, holds: impl FnMut(&Facts) -> bool) {
        // The sender is ours, so the channel cannot close.
        let _ = self.facts.subscribe().wait_for(holds).await;
    }

    pub fn report_ready(&self, index: usize, resume_from: Option<PathBuf>) {
        self.facts.send_if_modified(|facts| {
            let member = &mut facts.members[index];
            member.resume_from = resume_from;
            !std::mem::replace(&mut member.is_ready, true)
        });
    }

    pub fn report_state_dir(&self, index: usize, path: PathBuf) {
        self.facts.send_modify(|facts| facts.members[index].state_dir = Some(path));
    }

    pub fn state_dirs(&self) -> Vec<PathBuf> {
        self.facts.borrow().members.iter().filter_map(|member| member.state_dir.clone()).collect()
    }

    pub fn leave(&self, index: usize, outcome: Result<()>) {
        outcome.unwrap_or_else(|error| self.fail(error));
        self.facts.send_modify(|facts| facts.members[index].has_left = true);
    }

    /// The first failure decides the exit code.
    pub fn fail(&self, error: Error) {
        self.facts.send_modify(|facts| match &facts.failure {
            Some(_) => error.log(),
            None => facts.failure = Some(error),
        });
    }

    pub fn end(&self, ending: Ending, runs_again: bool) {
        self.facts.send_modify(|facts| (facts.ending, facts.runs_again) = (Some(ending), runs_again));
    }

    /// Whether the syncs and the command are to start again once they have ended.
    pub fn runs_again(&self) -> bool {
        self.facts.borrow().runs_again
    }

    pub fn has_only_publishers(&self) -> bool {
        self.facts.borrow().members.iter().all(|member| member.publishes)
    }

    pub fn let_syncs_start(&self) {
        self.facts.send_modify(|facts| facts.may_start = true);
    }

    pub async fn may_start(&self) {
        self.until(|facts| facts.may_start).await;
    }

    pub fn report_inputs(&self) {
        self.facts.send_modify(|facts| facts.has_inputs = true);
    }

    pub async fn inputs_in(&self) {
        self.until(|facts| facts.has_inputs).await;
    }

    pub fn ask_for_save(&self, now_ns: i64) {
        self.facts.send_modify(|facts| facts.save_asked_ns = Some(now_ns));
    }

    pub fn save_asked_ns(&self) -> Option<i64> {
        self.facts.borrow().save_asked_ns
    }

    pub fn report_saved(&self, index: usize) {
        self.facts.send_modify(|facts| facts.members[index].has_saved = true);
    }

    /// Every publisher of checkpoints has seen the save, and there is one.
    pub async fn all_saved(&self) {
        let savers = |facts: &Facts| {
            facts.members.iter().filter(|member| member.commits).map(|member| member.has_saved).min()
        };
        self.until(|facts| savers(facts) == Some(true)).await;
    }

    pub fn report_side_files_only(&self, index: usize) {
        self.facts.send_modify(|facts| facts.members[index].commits = false);
    }

    pub fn publishes_checkpoints(&self) -> bool {
        self.facts.borrow().members.iter().any(|member| member.commits)
    }

    pub fn note_signal(&self, signal: Signal) {
        self.facts.send_modify(|facts| facts.signal = Some(signal));
    }

    pub fn signal(&self) -> Option<Signal> {
        self.facts.borrow().signal
    }

    pub fn terminate(&self, signal: Signal) {
        self.facts.send_modify(|facts| {
            let first = *facts.terminated_at.get_or_insert_with(Instant::now);
            if signal == Signal::SIGINT && first.elapsed() >= ECHO_TIME {
                self.aborted.cancel();
            }
        });
        self.terminated.cancel();
    }

    pub fn failure(&self) -> Option<Error> {
        self.facts.borrow().failure.clone()
    }

    pub fn is_ready(&self) -> bool {
        self.facts.borrow().is_ready()
    }

    pub async fn ready(&self) {
        self.until(Facts::is_ready).await;
    }

    pub fn is_stopping(&self) -> bool {
        let facts = self.facts.borrow();
        self.terminated.is_cancelled() || facts.ending.is_some() && !facts.runs_again
    }

    pub fn is_fed_here(&self, index: usize) -> bool {
        self.facts.borrow().members[index].is_fed_here
    }

    /// The first publisher's of checkpoints, or with none the first follower's that has one.
    pub fn resume_from(&self) -> Option<PathBuf> {
        let facts = self.facts.borrow();
        facts
            .members
            .iter()
            .min_by_key(|member| (!member.commits, member.resume_from.is_none() && !member.commits))?
            .resume_from
            .clone()
    }

    pub async fn syncs_ready(&self) {
        self.until(Facts::are_ready).await;
    }

    pub async fn publishers_ready(&self) {
        self.until(|facts| facts.publishers().all(|member| member.is_ready)).await;
    }

    pub async fn publishers_left(&self) {
        self.until(|facts| facts.publishers().all(|member| member.has_left)).await;
    }

    /// Every follower that exits on `.finished` has, and there is one.
    pub async fn all_finished(&self) {
        let leavers = |facts: &Facts| {
            facts.members.iter().filter(|member| member.exits_on_finished).map(|member| member.has_left).min()
        };
        self.until(|facts| leavers(facts) == Some(true)).await;
    }

    pub async fn all_left(&self) {
        self.until(|facts| facts.members.iter().all(|member| member.has_left)).await;
    }

    pub async fn failed(&self) {
        self.until(|facts| facts.failure.is_some()).await;
    }

    pub async fn ended(&self) -> Ending {
        self.until(|facts| facts.ending.is_some()).await;
        self.facts.borrow().ending.unwrap_or(Ending::Stopped)
    }

    /// Resolves when the user's limit on last work is reached, counted from this call, or the user quits.
    pub async fn deadline(&self) -> Error {
        let after_signal = async {
            self.terminated.cancelled().await;
            expiry(self.settings.shutdown_timeout).await
        };
        let late =
            |flag: &str| Error::new(Kind::TimedOut, "time ran out").remedy(format!("raise or remove {flag}"));
        tokio::select! {
            _ = after_signal => late("--shutdown-timeout"),
            () = self.aborted.cancelled() => Error::new(Kind::TimedOut, "stopped by a second Ctrl-C"),
            _ = expiry(self.settings.timeout) => late("--timeout"),
        }
    }
}

impl Facts {
    fn publishers(&self) -> impl Iterator<Item = &Member> {
        self.members.iter().filter(|member| member.publishes)
    }

    fn is_ready(&self) -> bool {
        self.are_ready() && self.has_inputs && self.failure.is_none()
    }

    fn are_ready(&self) -> bool {
        self.members.iter().all(|member| member.is_ready || member.is_fed_here)
    }
}

#[cfg(test)]
mod tests {
    use tokio::time::{sleep, timeout};

    use super::*;

    const WEEK: Duration = Duration::from_secs(7 * 24 * 3600);

    #[tokio::test(start_paused = true)]
    async fn by_default_only_a_second_ctrl_c_ends_the_last_upload() {
        let life = Lifecycle::for_exec(&Settings::standard(&[]));
        // One key press may reach us twice.
        [Signal::SIGINT; 2].into_iter().for_each(|signal| life.terminate(signal));
        sleep(ECHO_TIME).await;
        life.terminate(Signal::SIGTERM);
        assert!(timeout(WEEK, life.deadline()).await.is_err());
        life.terminate(Signal::SIGINT);
        assert!(timeout(WEEK, life.deadline()).await.is_ok());
    }
}
