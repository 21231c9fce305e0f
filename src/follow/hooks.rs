//! Runs the hooks for each install, one at a time and beside the installs. A failed one is tried again until a newer install
//! takes its place. However a try ends, the requests that are marked `always` follow it.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::watch;
use tokio::time::{Instant, sleep, timeout};
use tokio_util::sync::CancellationToken;

use super::command;
use super::requests::{HookRequests, TryProgress};
use crate::config::Settings;
use crate::disk::served::{Installed, ServedFile};
use crate::error::{Error, Kind, Result, log_error};
use crate::model::time::spoken;
use crate::retry::{Backoff, Retry};
use crate::vitals::Vitals;

/// How often the hooks of the last install are tried before we exit without them.
const LAST_TRIES: u32 = 5;
/// Each try of a reload pauses the engine and empties its caches, so one that it has refused is repeated ever more seldom.
const LONGEST_PAUSE_FOR_REFUSAL: Duration = Duration::from_secs(60);
/// An engine that stays paused serves nobody, so it is asked to resume again at once.
const UNTIL_RESUMED: Retry =
    Retry::Every(&[Kind::Unreachable, Kind::Refused, Kind::TimedOut], 3, Duration::from_millis(200));
/// How often a failure that goes on is logged again.
const REMINDER: Duration = Duration::from_secs(60);

/// What the follower and the runner of its hooks tell each other.
#[derive(Default)]
pub struct Turns {
    /// The last install, unless it has been withdrawn.
    pub wanted: Option<Installed>,
    /// The hooks have yet to succeed for it.
    pub is_due: bool,
    /// The name of the checkpoint that a hook is reading now.
    pub running: Option<String>,
    /// No install will follow.
    pub is_last: bool,
}

pub struct HookRunner {
    pub settings: Arc<Settings>,
    pub requests: Option<HookRequests>,
    pub turns: watch::Sender<Turns>,
    pub served: ServedFile,
    pub vitals: Arc<Vitals>,
    /// Cuts a try short, and ends the runner.
    pub stop: CancellationToken,
}

/// The tries for one install.
struct Tries {
    of: Installed,
    has_run_command: bool,
    /// The server has been asked to resume, and has not.
    may_be_paused: bool,
    pauses: Backoff,
    pauses_for_refusal: Backoff,
    since_last_install: u32,
    began: Instant,
    logged: Option<(String, Instant)>,
}

impl HookRunner {
    pub async fn run(self) -> Result<()> {
        // The last run may have been killed while the server was paused, and the next install may be far off.
        if let Some((requests, cut_off)) = self.requests.as_ref().zip(self.served.get().unanswered.pop()) {
            let _ = timeout(self.settings.hook_timeout, requests.send_always(&cut_off)).await;
        }
        let (mut changes, mut tries) = (self.turns.subscribe(), None::<Tries>);
        while let Some(installed) = self.next_turn(&mut changes).await {
            tries.take_if(|tries| tries.of != installed);
            let now = tries.get_or_insert_with(|| Tries::of(installed));
            let Err(error) = self.try_once(now).await else {
                tries = None;
                continue;
            };
            if self.stop.is_cancelled() {
                break;
            }
            let error = error.context(format!("the hook for {:?} failed", now.of.name));
            let pause = self.note_failure(now, &error);
            now.since_last_install += u32::from(self.turns.borrow().is_last);
            if now.since_last_install > LAST_TRIES {
                return Err(error.with_kind(Kind::Other));
            }
            let was_last = now.since_last_install > 0;
            tokio::select! {
                _ = changes.wait_for(|turns| turns.wanted.as_ref() != Some(&now.of) || turns.is_last != was_last) => {}
                () = self.stop.cancelled() => {}
                () = sleep(pause) => {}
            }
        }
        Ok(())
    }

    /// `None` once there will be no other.
    async fn next_turn(&self, changes: &mut watch::Receiver<Turns>) -> Option<Installed> {
        loop {
            let is_worth_a_look = |turns: &Turns| turns.is_due || turns.is_last;
            drop(self.stop.run_until_cancelled(changes.wait_for(is_worth_a_look)).await?);
            let (mut turn, mut is_last) = (None, false);
            // In one step, so that pruning sees the install as either wanted or in use.
            self.turns.send_modify(|turns| {
                (turn, is_last) = (turns.wanted.clone().filter(|_| turns.is_due), turns.is_last);
                turns.running = turn.as_ref().map(|installed| installed.name.clone());
            });
            if turn.is_some() || is_last {
                return turn;
            }
        }
    }

    async fn try_once(&self, tries: &mut Tries) -> Result<()> {
        let (installed, mut progress) = (tries.of.clone(), TryProgress::Unsent);
        let mut may_have_it = false;
        self.served.record(|served| may_have_it = served.note_unanswered(&installed)).await;
        let told = self.stop.run_until_cancelled(self.tell(tries, &mut progress)).await;
        let told = told.unwrap_or_else(|| Err(Error::new(Kind::TimedOut, "we have been told to stop")));
        let resumed =
            match self.requests.as_ref().filter(|_| progress > TryProgress::Unsent || tries.may_be_paused) {
                Some(requests) => self.limited(UNTIL_RESUMED.run(|| requests.send_always(&installed))).await,
                None => Ok(()),
            };
        tries.may_be_paused = resumed.is_err();
        let recorded = self.served.record(|served| match (&told, &resumed) {
            (Ok(()), Ok(())) => (served.loaded, served.unanswered) = (Some(installed.clone()), Vec::new()),
            _ if progress == TryProgress::Taken => served.unanswered = vec![installed.clone()],
            // With no hook that has succeeded, the server has what it was started on.
            (Err(error), Ok(()))
                if error.kind != Kind::TimedOut
                    && !may_have_it
                    && (served.loaded.is_some() || served.unanswered.len() > 1) =>
            {
                served.unanswered.pop();
            }
            _ => {}
        });
        recorded.await;
        let outcome = told.and(resumed);
        self.turns.send_modify(|turns| {
            turns.running = None;
            if outcome.is_ok() {
                turns.is_due &= turns.wanted.as_ref() != Some(&installed);
                let mut readings = self.vitals.readings();
                (readings.loaded, readings.is_loading) = (Some(installed.label.clone()), turns.is_due);
                readings.load_failure = None;
            }
        });
        outcome.inspect(|()| tracing::info!("the hook for {:?} has succeeded", installed.name))
    }

    async fn tell(&self, tries: &mut Tries, progress: &mut TryProgress) -> Result<()> {
        if let Some(line) = self.settings.hook_command.as_ref().filter(|_| !tries.has_run_command) {
            self.limited(command::run(line, &tries.of)).await?;
            tries.has_run_command = true;
        }
        match &self.requests {
            Some(requests) => self.limited(requests.send_usual(&tries.of, progress)).await,
            None => Ok(()),
        }
    }

    async fn limited(&self, hook: impl Future<Output = Result<()>>) -> Result<()> {
        let limit = self.settings.hook_timeout;
        timeout(limit, hook).await.map_err(|_| {
            Error::new(Kind::TimedOut, format!("it took longer than {}", spoken(limit)))
                .remedy("raise --hook-timeout")
        })?
    }

    /// Raises the alarm, and returns the pause before the next try.
    fn note_failure(&self, tries: &mut Tries, error: &Error) -> Duration {
        let (text, is_last) = (error.to_string(), self.turns.borrow().is_last);
        let mut readings = self.vitals.readings();
        // A server starts only once we are ready, and listens some time after that.
        let may_be_starting = error.kind == Kind::Unreachable
            && readings.loaded.is_none()
            && readings.load_failure.is_none()
            && tries.began.elapsed() < self.settings.alarm_after;
        if may_be_starting {
            if tries.logged.replace((String::new(), Instant::now())).is_none() {
                tracing::info!("waiting for the server: {}", error.message());
            }
            return tries.pauses.fail();
        }
        if tries.logged.as_ref().is_none_or(|(said, at)| *said != text || at.elapsed() >= REMINDER) {
            log_error!(error.kind, alarm = true, "{text}");
            tries.logged = Some((text.clone(), Instant::now()));
        }
        readings.load_failure = Some(text);
        self.vitals.failed_loads.add(1);
        let is_costly = self.settings.reload.is_some() && error.kind == Kind::Refused && !tries.may_be_paused;
        if is_costly && !is_last { tries.pauses_for_refusal.fail() } else { tries.pauses.fail() }
    }
}

impl Tries {
    fn of(installed: Installed) -> Self {
        Self {
            of: installed,
            has_run_command: false,
            may_be_paused: false,

            pauses: Backoff::default(),
            pauses_for_refusal: Backoff::up_to(LONGEST_PAUSE_FOR_REFUSAL),
            since_last_install: 0,
            began: Instant::now(),
            logged: None,
        }
    }
}
