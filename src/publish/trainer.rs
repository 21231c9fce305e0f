//! The one owner of what we know about the trainer. The session and the control socket tell it what they see, and all
//! else only reads it.

use std::sync::Arc;

use parking_lot::Mutex;
use tokio::time::Instant;

use crate::disk::ledger::Ledger;
use crate::model::start::StartKind;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ending {
    /// It exited 0, and got no signal from us: the run has finished.
    Succeeded,
    /// It exited 0 after a signal, or with a code of `rerun_on`.
    Exited,
    /// It may have been killed in the middle of a save. Launchers turn a death into any code, so no other one says more.
    Killed,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum TrainerState {
    /// Nobody tells us of it, as beside a plain sidecar.
    #[default]
    Unknown,
    /// It starts once we are ready.
    NotStarted,
    Running,
    /// It has been told to stop. Only its exit will show whether that cut a save short.
    Stopping,
    /// Its `exec` is gone without a word, or has not come back since we restarted.
    Lost,
    Ended(Ending),
}

impl TrainerState {
    /// Whether it may still write, and we will hear of its exit.
    pub fn is_yet_to_exit(self) -> bool {
        matches!(self, Self::NotStarted | Self::Running | Self::Stopping)
    }

    /// Whether nothing shows that it may be, or have been stopped, in the middle of a save. One that is not our command
    /// may start at any moment.
    pub fn is_at_rest(self, is_our_command: bool) -> bool {
        !self.may_be_killed() && (!self.is_yet_to_exit() || is_our_command && self == Self::NotStarted)
    }

    /// If so, files that are closed and at rest may be half a save.
    pub fn may_be_killed(self) -> bool {
        matches!(self, Self::Stopping | Self::Lost | Self::Ended(Ending::Killed))
    }
}

/// All that is known at one moment.
#[derive(Clone, Copy, Debug, Default)]
pub struct TrainerFacts {
    pub state: TrainerState,
    /// Since when `state.may_be_killed()` has held.
    pub in_danger_since: Option<Instant>,
    pub ended_at: Option<Instant>,
    /// When it was told to save, by the steady clock.
    pub save_asked_ns: Option<i64>,
    /// It ran while we were not watching, or its last upload left something out.
    may_have_left_half_a_save: bool,
}

#[derive(Clone, Default)]
pub struct Trainer(Arc<Mutex<TrainerFacts>>);

impl Trainer {
    /// `has_exited` says that an `exec` has left word of a clean exit while no publisher was there.
    pub fn at_start(start: StartKind, ledger: &Ledger, has_exited: bool) -> Self {
        let went_unwatched = start == StartKind::Restart && !has_exited;
        let trainer = Self::default();
        trainer.note_left_out(went_unwatched && ledger.interrupted);
        trainer.set(match start {
            StartKind::BeforeTrainer => TrainerState::NotStarted,
            _ if went_unwatched && ledger.attended => TrainerState::Lost,
            _ => TrainerState::Unknown,
        });
        trainer
    }

    pub fn facts(&self) -> TrainerFacts {
        *self.0.lock()
    }

    pub fn state(&self) -> TrainerState {
        self.facts().state
    }

    pub fn set(&self, state: TrainerState) {
        let mut facts = self.0.lock();
        let since = |before: Option<Instant>| before.unwrap_or_else(Instant::now);
        facts.in_danger_since = state.may_be_killed().then(|| since(facts.in_danger_since));
        facts.ended_at = matches!(state, TrainerState::Ended(_)).then(|| since(facts.ended_at));
        facts.state = state;
    }

    /// Sets the state unless the trainer has exited meanwhile, since reports can arrive out of order.
    pub fn set_unless_ended(&self, state: TrainerState) {
        if self.facts().ended_at.is_none() {
            self.set(state);
        }
    }

    pub fn note_save_asked(&self, asked_ns: i64) {
        self.0.lock().save_asked_ns = Some(asked_ns);
    }

    pub fn note_left_out(&self, left_something_out: bool) {
        self.0.lock().may_have_left_half_a_save = left_something_out;
    }

    /// Forgets the last trainer, and says whether it is known to have left no save unfinished.
    pub fn expect_another(&self) -> bool {
        let last = std::mem::take(&mut *self.0.lock());
        self.set(TrainerState::NotStarted);
        !last.state.may_be_killed() && !last.may_have_left_half_a_save
    }
}
