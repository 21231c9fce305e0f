//! What becomes of the processes that a command leaves behind when a signal ends it, as it does a wrapper script. Each that
//! may be a trainer is waited for, and gets the signal unless it has had it: a second one could kill it in its save.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use nix::sys::signal::Signal;
use nix::unistd::{Pid, getpgid, getpgrp, getpid};

use super::processes::{Family, Handlers};
use super::signals::is_stop;

/// A signal to the whole group reaches the keeper twice within this time: by itself, and passed on by ckpt-sync.
const SAME_SIGNAL_TIME: Duration = Duration::from_secs(1);

/// A signal that the command has been sent.
pub struct Notice {
    pub signal: Signal,
    pub at: Instant,
    /// It went to our whole process group.
    was_broadcast: bool,
    /// How each descendant handled signals before we passed this one on.
    handlers: BTreeMap<Pid, Handlers>,
}

/// How the command met the signal.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Parent {
    Died,
    /// The command had a handler for the signal, so it may have passed it on.
    Handled,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Treatment {
    LeaveAlone,
    Await,
    SendAndAwait(Signal),
}

impl Notice {
    /// The notice that counts once this signal has come: the first to stop, or else the latest of any kind.
    pub fn after(earlier: Option<Self>, signal: Signal, is_broadcast: bool) -> Self {
        let stands =
            |old: &Self| is_stop(old.signal) || old.signal == signal && old.at.elapsed() < SAME_SIGNAL_TIME;
        let mut notice = earlier.filter(stands).unwrap_or_else(|| Self::of(signal));
        notice.was_broadcast |= is_broadcast && notice.signal == signal;
        notice
    }

    fn of(signal: Signal) -> Self {
        let descendants = Family::read().map(|family| family.descendants(getpid())).unwrap_or_default();
        let handlers = descendants.into_iter().map(|id| (id, Handlers::of(id))).collect();
        Self { signal, at: Instant::now(), was_broadcast: false, handlers }
    }

    /// Whether the process had a handler for the signal, as a trainer that saves on it has.
    pub fn was_heeded_by(&self, id: Pid) -> bool {
        self.handlers.get(&id).is_some_and(|before| before.catch(self.signal))
    }

    pub fn treatment(&self, orphan: Pid, family: &Family, parent: Parent) -> Treatment {
        let (signal, now) = (self.signal, Handlers::of(orphan));
        // A shell starts a background job with both of these ignored.
        let from_keyboard = [Signal::SIGINT, Signal::SIGQUIT];
        if from_keyboard.contains(&signal) && from_keyboard.into_iter().all(|key| now.ignore(key)) {
            let stops = parent == Parent::Died || now.catch(Signal::SIGTERM);
            return if stops { Treatment::SendAndAwait(Signal::SIGTERM) } else { Treatment::LeaveAlone };
        }
        let has_had_it = self.was_broadcast && getpgid(Some(orphan)) == Ok(getpgrp())
            // A handler often resets or ignores its signal first.
            || self.was_heeded_by(orphan) && !now.catch(signal);
        let is_part_of_the_stop = parent == Parent::Handled && !self.handlers.contains_key(&orphan);
        let may_save = self.was_heeded_by(orphan)
            || family.descendants(orphan).into_iter().any(|id| self.was_heeded_by(id));
        if has_had_it || is_part_of_the_stop {
            Treatment::Await
        } else if parent == Parent::Died || may_save {
            Treatment::SendAndAwait(signal)
        } else {
            // The command's exit code would not show that we had killed this one, perhaps in a write.
            Treatment::LeaveAlone
        }
    }
}
