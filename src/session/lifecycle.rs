//! What the syncs and their supervisor tell each other. Every fact here moves one way only, so a
//! waiter cannot miss one.

use std::path::PathBuf;
use std::time::Duration;

use tokio::sync::watch;
use tokio_util::sync::CancellationToken;

use crate::config::{Direction, Settings, SyncSpec};
use crate::error::{Error, Kind, Result};
use crate::publish::phase::RunEnd;

#[derive(Default)]
struct SyncFacts {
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

struct RunFacts {
    syncs: Vec<SyncFacts>,
    may_start: bool,
    has_inputs: bool,
    /// When the command was told to save.
    save_asked_ns: Option<i64>,
    /// Why no more time is to be spent on last work.
    given_up: Option<Error>,
    ending: Option<RunEnd>,
    runs_again: bool,
    failure: Option<Error>,
}

pub struct Lifecycle {
    pub settings: Settings,
    pub has_command: bool,
    /// We have been told to stop.
    pub terminated: CancellationToken,
    /// The command has been told to stop.
    pub stopping: CancellationToken,
    /// The other nodes of the job start anew, so the command must.
    pub superseded: CancellationToken,
    facts: watch::Sender<RunFacts>,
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
        let one = |sync: &SyncSpec| SyncFacts {
            publishes: sync.direction == Direction::Publish,
            commits: sync.commits(),

            is_fed_here: sync.direction == Direction::Follow
                && syncs.iter().any(|other| other.commits() && other.url == sync.url),
            exits_on_finished: sync.direction == Direction::Follow && sync.settings.exit_on_finished,
            ..SyncFacts::default()
        };
        Self::of(settings, syncs.iter().map(one).collect(), has_command)
    }

    /// For `push`, and for `exec`, whose publisher is another process.
    pub fn of_one_publisher(settings: &Settings, has_command: bool) -> Self {
        Self::of(
            settings,
            vec![SyncFacts { publishes: true, commits: true, ..SyncFacts::default() }],
            has_command,
        )
    }

    fn of(settings: &Settings, syncs: Vec<SyncFacts>, has_command: bool) -> Self {
        let facts = watch::Sender::new(RunFacts {
            syncs,
            may_start: false,
            has_inputs: settings.inputs.is_empty() && settings.optional_inputs.is_empty(),
            save_asked_ns: None,
            given_up: None,
            ending: None,
            runs_again: false,
            failure: None,
        });
        Self {
            settings: settings.clone(),
            has_command,
            terminated: CancellationToken::new(),
            stopping: CancellationToken::new(),
            superseded: CancellationToken::new(),
            facts,
        }
    }

    async fn until(&self, holds: impl FnMut(&RunFacts) -> bool) {
        // The sender is ours, so the channel cannot close.
        let _ = self.facts.subscribe().wait_for(holds).await;
    }

    pub fn report_ready(&self, index: usize, resume_from: Option<PathBuf>) {
        self.facts.send_if_modified(|facts| {
            let one = &mut facts.syncs[index];
            one.resume_from = resume_from;
            !std::mem::replace(&mut one.is_ready, true)
        });
    }

    pub fn report_state_dir(&self, index: usize, path: PathBuf) {
        self.facts.send_modify(|facts| facts.syncs[index].state_dir = Some(path));
    }

    pub fn state_dirs(&self) -> Vec<PathBuf> {
        self.facts.borrow().syncs.iter().filter_map(|one| one.state_dir.clone()).collect()
    }

    pub fn leave(&self, index: usize, outcome: Result<()>) {
        outcome.unwrap_or_else(|error| self.fail(error));
        self.facts.send_modify(|facts| facts.syncs[index].has_left = true);
    }

    /// The first failure decides the exit code.
    pub fn fail(&self, error: Error) {
        self.facts.send_modify(|facts| match &facts.failure {
            Some(_) => error.log(),
            None => facts.failure = Some(error),
        });
    }

    pub fn end(&self, ending: RunEnd, runs_again: bool) {
        self.facts.send_modify(|facts| (facts.ending, facts.runs_again) = (Some(ending), runs_again));
    }

    /// Whether the syncs and the command are to start again once they have ended.
    pub fn runs_again(&self) -> bool {
        self.facts.borrow().runs_again
    }

    pub fn has_only_publishers(&self) -> bool {
        self.facts.borrow().syncs.iter().all(|one| one.publishes)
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
        self.facts.send_modify(|facts| facts.syncs[index].has_saved = true);
    }

    /// Every publisher of checkpoints has seen the save, and there is one.
    pub async fn all_saved(&self) {
        let savers =
            |facts: &RunFacts| facts.syncs.iter().filter(|one| one.commits).map(|one| one.has_saved).min();
        self.until(|facts| savers(facts) == Some(true)).await;
    }

    pub fn report_side_files_only(&self, index: usize) {
        self.facts.send_modify(|facts| facts.syncs[index].commits = false);
    }

    pub fn publishes_checkpoints(&self) -> bool {
        self.facts.borrow().syncs.iter().any(|one| one.commits)
    }

    /// Ends the last work of every sync, as when the user quits.
    pub fn give_up(&self, why: Error) {
        self.facts.send_modify(|facts| facts.given_up = facts.given_up.take().or(Some(why)));
    }

    pub async fn given_up(&self) -> Error {
        self.until(|facts| facts.given_up.is_some()).await;
        self.facts.borrow().given_up.clone().unwrap_or_else(|| Error::new(Kind::TimedOut, "given up"))
    }

    pub fn failure(&self) -> Option<Error> {
        self.facts.borrow().failure.clone()
    }

    pub fn is_ready(&self) -> bool {
        self.facts.borrow().is_ready()
    }

    pub async fn ready(&self) {
        self.until(RunFacts::is_ready).await;
    }

    pub fn is_stopping(&self) -> bool {
        let facts = self.facts.borrow();
        self.terminated.is_cancelled() || facts.ending.is_some() && !facts.runs_again
    }

    pub fn is_fed_here(&self, index: usize) -> bool {
        self.facts.borrow().syncs[index].is_fed_here
    }

    /// The first publisher's of checkpoints, or with none the first follower's that has one.
    pub fn resume_from(&self) -> Option<PathBuf> {
        let facts = self.facts.borrow();
        facts
            .syncs
            .iter()
            .min_by_key(|one| (!one.commits, one.resume_from.is_none() && !one.commits))?
            .resume_from
            .clone()
    }

    pub async fn syncs_ready(&self) {
        self.until(RunFacts::are_ready).await;
    }

    pub async fn publishers_ready(&self) {
        self.until(|facts| facts.publishers().all(|one| one.is_ready)).await;
    }

    pub async fn publishers_left(&self) {
        self.until(|facts| facts.publishers().all(|one| one.has_left)).await;
    }

    /// Every follower that exits on `.finished` has, and there is one.
    pub async fn all_finished(&self) {
        let leavers = |facts: &RunFacts| {
            facts.syncs.iter().filter(|one| one.exits_on_finished).map(|one| one.has_left).min()
        };
        self.until(|facts| leavers(facts) == Some(true)).await;
    }

    pub fn has_left(&self, index: usize) -> bool {
        self.facts.borrow().syncs[index].has_left
    }

    pub async fn all_left(&self) {
        self.until(|facts| facts.syncs.iter().all(|one| one.has_left)).await;
    }

    pub async fn failed(&self) {
        self.until(|facts| facts.failure.is_some()).await;
    }

    pub async fn ended(&self) -> RunEnd {
        self.until(|facts| facts.ending.is_some()).await;
        self.facts.borrow().ending.unwrap_or(RunEnd::Stopped)
    }

    /// Resolves when the user's limit on last work is reached, counted from this call, or we give up.
    pub async fn deadline(&self) -> Error {
        let after_signal = async {
            self.terminated.cancelled().await;
            expiry(self.settings.shutdown_timeout).await
        };
        let late =
            |flag: &str| Error::new(Kind::TimedOut, "time ran out").remedy(format!("raise or remove {flag}"));
        tokio::select! {
            biased;
            _ = after_signal => late("--shutdown-timeout"),
            why = self.given_up() => why,
            _ = expiry(self.settings.timeout) => late("--timeout"),
        }
    }
}

impl RunFacts {
    fn publishers(&self) -> impl Iterator<Item = &SyncFacts> {
        self.syncs.iter().filter(|one| one.publishes)
    }

    fn is_ready(&self) -> bool {
        self.are_ready() && self.has_inputs && self.failure.is_none()
    }

    fn are_ready(&self) -> bool {
        self.syncs.iter().all(|one| one.is_ready || one.is_fed_here)
    }
}
