//! Runs tasks beside the checkpoints, each at its interval and whenever someone asks. An answer comes only
//! from a round that began after the question, and a round that failed is repeated until one succeeds.

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use tokio::sync::watch;
use tokio::time::{Instant, timeout};
use tokio_util::task::AbortOnDropHandle;
use tracing::Instrument;

use crate::error::{Error, Kind, Result, log_error};
use crate::model::account::NotSafe;
use crate::retry::Backoff;
use crate::transfer::OnOutage;

/// How often a failure that goes on is logged again.
const REMINDER: Duration = Duration::from_secs(60);

/// How long `.ready` or a handshake waits for the side files that came before it.
pub const MARKER_PATIENCE: Duration = Duration::from_secs(10);

/// The files that a round left out.
pub type RoundOutcome = Result<Vec<NotSafe>>;

#[async_trait]
pub trait SideTask: Send + 'static {
    /// Completes "cannot …".
    fn purpose(&self) -> &'static str;

    /// `is_awaited` says that someone waits for it, so it need not be modest.
    async fn run(&mut self, is_awaited: bool) -> RoundOutcome;
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Ticket(u64);

#[derive(Clone, Copy, Default)]
struct Asked {
    latest: Ticket,
    awaited: Ticket,
}

/// The tasks run for as long as a clone of this lives.
#[derive(Clone)]
pub struct Rounds {
    asked: watch::Sender<Asked>,
    /// For each task, the last ticket that it has seen and how that round ended.
    answers: watch::Sender<Vec<(Ticket, RoundOutcome)>>,
    seen: watch::Receiver<Vec<(Ticket, RoundOutcome)>>,
    _tasks: Arc<Vec<AbortOnDropHandle<()>>>,
}

impl Rounds {
    pub(super) fn spawn(tasks: Vec<(Box<dyn SideTask>, Duration)>) -> Self {
        let asked = watch::Sender::new(Asked::default());
        let answers = watch::Sender::new(vec![(Ticket::default(), Ok(Vec::new())); tasks.len()]);
        let tasks = tasks.into_iter().enumerate().map(|(index, (task, interval))| {
            let answers = answers.clone();
            let answer = move |ticket, outcome| answers.send_modify(|all| all[index] = (ticket, outcome));
            AbortOnDropHandle::new(tokio::spawn(
                repeat(task, interval, asked.subscribe(), answer).in_current_span(),
            ))
        });
        Self { _tasks: Arc::new(tasks.collect()), seen: answers.subscribe(), asked, answers }
    }

    /// Has the next round come now.
    pub fn nudge(&self) {
        self.asked.send_modify(|asked| asked.latest.0 += 1);
    }

    pub fn ask(&self) -> Ticket {
        let mut ticket = Ticket::default();
        self.asked.send_modify(|asked| {
            asked.latest.0 += 1;
            (asked.awaited, ticket) = (asked.latest, asked.latest);
        });
        ticket
    }

    /// `None` until each task has had a round since the ticket.
    pub fn outcome(&self, ticket: Ticket) -> Option<RoundOutcome> {
        let answers = self.answers.borrow();
        let outcomes = answers.iter().map(|(_, outcome)| outcome.clone());
        answers
            .iter()
            .all(|(seen, _)| *seen >= ticket)
            .then(|| outcomes.collect::<Result<Vec<_>>>().map(|all| all.concat()))
    }

    /// What the last rounds left out.
    pub fn left_out(&self) -> Vec<NotSafe> {
        self.answers.borrow().iter().flat_map(|(_, outcome)| outcome.iter().flatten()).cloned().collect()
    }

    pub fn failure(&self) -> Option<Error> {
        self.outcome(Ticket::default())?.err()
    }

    /// Resolves once the ticket has an outcome.
    pub async fn answered(&self, ticket: Ticket) {
        // The sender is ours, so the channel cannot close.
        let _ = self.answers.subscribe().wait_for(|all| all.iter().all(|(seen, _)| *seen >= ticket)).await;
    }

    /// Like `outcome`, but an outage that is to be sat out is none yet.
    pub fn final_outcome(&self, ticket: Ticket, on_outage: OnOutage) -> Option<RoundOutcome> {
        let is_sat_out = |error: &Error| error.kind == Kind::Unreachable && on_outage == OnOutage::Wait;
        self.outcome(ticket).filter(|outcome| !outcome.as_ref().is_err_and(is_sat_out))
    }

    /// Resolves when a round has ended since this was last awaited.
    pub async fn next_answer(&mut self) {
        // The sender is ours, so the channel cannot close.
        let _ = self.seen.changed().await;
    }

    /// One round from now.
    pub async fn complete(&self) -> RoundOutcome {
        let ticket = self.ask();
        self.answered(ticket).await;
        self.outcome(ticket).unwrap_or(Ok(Vec::new()))
    }
}

async fn repeat(
    mut task: Box<dyn SideTask>,
    interval: Duration,
    mut asked: watch::Receiver<Asked>,
    answer: impl Fn(Ticket, RoundOutcome),
) {
    let (mut satisfied, mut pause, mut backoff) = (Ticket::default(), interval, Backoff::default());
    let mut logged: Option<Instant> = None;
    loop {
        if let Ok(Err(_)) = timeout(pause, asked.changed()).await {
            return;
        }
        let Asked { latest, awaited } = *asked.borrow_and_update();
        let outcome = task.run(awaited > satisfied).await;
        match &outcome {
            Ok(_) => {
                backoff.succeed();
                (satisfied, pause, logged) = (latest, interval, None);
            }
            Err(error) => {
                pause = if error.kind == Kind::Unreachable {
                    backoff.fail()
                } else {
                    backoff.fail().max(interval)
                };
                if error.kind != Kind::LeaseHeld && logged.is_none_or(|at| at.elapsed() >= REMINDER) {
                    log_error!(error.kind, "cannot {}: {error}", task.purpose());
                    logged = Some(Instant::now());
                }
            }
        }
        answer(latest, outcome);
    }
}
