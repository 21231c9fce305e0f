//! A process that only passes signals on and reaps. One stands between us and the command, so that none of
//! the command's descendants outlives us; another stands in for us where we are started as PID 1.

use std::collections::BTreeMap;
use std::process::Command;
use std::time::{Duration, Instant};

use nix::errno::Errno;
use nix::libc::SI_KERNEL;
use nix::sys::prctl;
use nix::sys::signal::{SigSet, Signal, kill};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use nix::sys::wait::{WaitPidFlag, WaitStatus, waitpid};
use nix::unistd::{Pid, getpid, getppid};

use super::signals::{exit_code_for, is_ignored_by, is_stop};
use crate::config::SIGNALS;
use crate::error::{Error, Kind, Result};
use crate::model::time::spoken;

/// Tells the keeper to end everything. The kernel sends it when we die, and no user has a use for it.
pub const END_ALL: Signal = Signal::SIGPWR;
/// How long what we stop has between SIGTERM and SIGKILL: Docker's default.
const STOP_PATIENCE: Duration = Duration::from_secs(10);
/// A wait that is shorter than this needs no explanation.
const QUIET_WAIT: Duration = Duration::from_secs(1);
const BETWEEN_LOOKS: Duration = Duration::from_millis(10);

struct Keeper {
    child: Pid,
    signals: SignalFd,
    code: Option<u8>,
    died_of_signal: bool,
}

fn failed(cause: impl std::fmt::Display) -> Error {
    Error::new(Kind::Other, format!("cannot start and watch a process: {cause}"))
}

impl Keeper {
    /// The child inherits the blocked signals, and calls `unblock_signals`.
    fn start(mut command: Command) -> Result<Self> {
        let set: SigSet = SIGNALS.into_iter().chain([Signal::SIGCHLD, END_ALL]).collect();
        set.thread_block().map_err(failed)?;
        let signals = SignalFd::with_flags(&set, SfdFlags::SFD_CLOEXEC).map_err(failed)?;
        Ok(Self {
            child: Pid::from_raw(command.spawn().map_err(failed)?.id() as i32),
            signals,
            code: None,
            died_of_signal: false,
        })
    }

    /// Says whether any child is left.
    fn reap(&mut self) -> bool {
        loop {
            match waitpid(None, Some(WaitPidFlag::WNOHANG)) {
                Ok(WaitStatus::StillAlive) => return true,
                Ok(WaitStatus::Exited(id, code)) if id == self.child => self.code = Some(code as u8),
                Ok(WaitStatus::Signaled(id, signal, _)) if id == self.child => {
                    (self.code, self.died_of_signal) = (Some(exit_code_for(signal)), true)
                }
                // nix has no name for a real-time signal, but has reaped its victim.
                Err(Errno::EINVAL) if kill(self.child, None).is_err() => self.code = self.code.or(Some(1)),
                Err(Errno::ECHILD) => return false,
                _ => {}
            }
        }
    }

    /// The next signal and its sender, who is `None` for the terminal. `None` once the child has exited.
    fn next(&mut self) -> Option<(Signal, Option<Pid>)> {
        while self.reap() && self.code.is_none() {
            let Ok(Some(info)) = self.signals.read_signal() else { continue };
            let sender = (info.ssi_code != SI_KERNEL).then(|| Pid::from_raw(info.ssi_pid as i32));
            match Signal::try_from(info.ssi_signo as i32) {
                Ok(Signal::SIGCHLD) | Err(_) => {}
                Ok(signal) => return Some((signal, sender)),
            }
        }
        None
    }

    fn end_all(&mut self) {
        self.signal_all(Signal::SIGTERM);
        self.kill_all_after(STOP_PATIENCE);
    }

    fn kill_all_after(&mut self, patience: Duration) {
        let started = Instant::now();
        while self.reap() && started.elapsed() < patience + STOP_PATIENCE {
            if started.elapsed() >= patience {
                self.signal_all(Signal::SIGKILL);
            }
            std::thread::sleep(BETWEEN_LOOKS);
        }
    }

    /// Tells what the command has left behind to stop, and gives it all the time that it takes to save, unless
    /// there is a limit or we are told to end everything.
    fn outwait_all(&mut self, limit: Option<Duration>) -> Result<()> {
        let flags = SfdFlags::SFD_CLOEXEC | SfdFlags::SFD_NONBLOCK;
        let orders = SignalFd::with_flags(&END_ALL.into(), flags).map_err(failed)?;
        let (started, mut is_announced) = (Instant::now(), false);
        // A command that has handled the signal itself may leave a helper that never will.
        let mut awaited = descendants().filter(|_| !self.died_of_signal);
        awaited.iter_mut().for_each(|ids| ids.retain(|id| !is_ignored_by(id, Signal::SIGTERM)));
        self.signal_all(Signal::SIGTERM);
        while self.reap() && awaited.as_ref().is_none_or(|ids| ids.iter().any(|id| kill(*id, None).is_ok())) {
            if orders.read_signal().is_ok_and(|order| order.is_some()) {
                self.kill_all_after(STOP_PATIENCE);
                break;
            }
            if let Some(limit) = limit.filter(|limit| started.elapsed() >= *limit) {
                tracing::warn!(
                    "killing what the command started, after {}. To fix: raise or remove --save-timeout",
                    spoken(limit)
                );
                self.kill_all_after(Duration::ZERO);
                break;
            }
            if started.elapsed() >= QUIET_WAIT && !std::mem::replace(&mut is_announced, true) {
                let ids: Vec<_> = descendants().iter().flatten().map(Pid::to_string).collect();
                tracing::info!(
                    "the command has ended; waiting for the processes that it started ({})",
                    ids.join(", ")
                );
            }
            std::thread::sleep(BETWEEN_LOOKS);
        }
        Ok(())
    }

    fn signal_all(&self, signal: Signal) {
        let known =
            descendants().unwrap_or_else(|| self.code.is_none().then_some(self.child).into_iter().collect());
        // Each may just have exited.
        for id in known {
            let _ = kill(id, signal);
        }
    }
}

/// `None` where /proc is absent, or numbers the processes of another namespace.
fn descendants() -> Option<Vec<Pid>> {
    let own = getpid().as_raw();
    std::fs::read_link("/proc/self").ok().filter(|link| link.to_str() == Some(&own.to_string()))?;
    let mut children = BTreeMap::<i32, Vec<i32>>::new();
    for id in std::fs::read_dir("/proc")
        .ok()?
        .flatten()
        .filter_map(|entry| entry.file_name().to_str()?.parse().ok())
    {
        let stat = String::from_utf8_lossy(&std::fs::read(format!("/proc/{id}/stat")).unwrap_or_default())
            .into_owned();
        let parent =
            stat.rsplit_once(')').and_then(|(_, fields)| fields.split_whitespace().nth(1)?.parse().ok());
        children.entry(parent.unwrap_or(0)).or_default().push(id);
    }
    let (mut found, mut unvisited) = (Vec::new(), vec![own]);
    while let Some(parent) = unvisited.pop() {
        let own_children = children.remove(&parent).unwrap_or_default();
        found.extend(own_children.iter().copied().map(Pid::from_raw));
        unvisited.extend(own_children);
    }
    Some(found)
}

pub fn unblock_signals() {
    let _ = SigSet::empty().thread_set_mask();
}

/// Has the kernel kill this process with its keeper, after which nobody would insist on a SIGTERM. False if
/// the keeper is gone already.
pub fn is_tied_to(keeper: Pid) -> bool {
    let _ = prctl::set_pdeathsig(Signal::SIGKILL);
    getppid() == keeper
}

/// Runs the command for `parent`, and returns its exit code. If a signal of ours ends it, as it does a shell,
/// the trainer under it is waited for.
pub fn keep_command(
    command: Command,
    parent: Pid,
    save_timeout: Option<Duration>,
    rerun_on: &[u8],
) -> Result<u8> {
    prctl::set_child_subreaper(true).and(prctl::set_pdeathsig(END_ALL)).map_err(failed)?;
    if getppid() != parent {
        return Err(Error::new(Kind::Other, "ckpt-sync ended before the command could start"));
    }
    let (mut keeper, mut was_stopped, mut was_signalled) = (Keeper::start(command)?, false, false);
    while let Some((signal, sender)) = keeper.next() {
        was_stopped |= is_stop(signal);
        was_signalled |= signal != Signal::SIGWINCH && signal != END_ALL;
        // One that was sent to the whole process group has reached both of them already.
        match sender {
            _ if signal == END_ALL => keeper.end_all(),
            Some(sender) if sender == parent => drop(kill(keeper.child, signal)),
            Some(sender) if sender == keeper.child => drop(kill(parent, signal)),
            _ => {}
        }
    }
    let code = keeper.code.unwrap_or(1);
    if was_stopped || was_signalled && keeper.died_of_signal {
        keeper.outwait_all(save_timeout)?;
    } else if keeper.died_of_signal || rerun_on.contains(&code) {
        keeper.end_all();
    }
    Ok(code)
}

/// Runs the real ckpt-sync, and reaps what the container's other processes leave to PID 1. Reaping in the
/// same process would take the exit codes of hooks and credential helpers from those who wait for them.
pub fn keep_as_init(command: Command) -> Result<u8> {
    let mut keeper = Keeper::start(command)?;
    while let Some((signal, sender)) = keeper.next() {
        if sender.is_some() && signal != END_ALL {
            let _ = kill(keeper.child, signal);
        }
    }
    Ok(keeper.code.unwrap_or(1))
}
