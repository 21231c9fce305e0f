//! The keeper where there are no subreapers and no signal on a parent's death, as on macOS. It only becomes
//! the command, which therefore outlives a ckpt-sync that is killed.

use std::os::unix::process::CommandExt;
use std::process::Command;
use std::time::Duration;

use nix::sys::signal::Signal;
use nix::unistd::Pid;

use crate::error::{Error, Kind, Result};

pub const END_ALL: Signal = Signal::SIGTERM;

pub fn unblock_signals() {}

pub fn is_tied_to(_: Pid) -> bool {
    true
}

pub fn keep_command(command: Command, _: Pid, _: Option<Duration>, _: &[u8]) -> Result<u8> {
    keep_as_init(command)
}

pub fn keep_as_init(mut command: Command) -> Result<u8> {
    Err(Error::new(Kind::Other, format!("cannot start the command: {}", command.exec())))
}
