//! The shell hook. Names reach it only as variables, and nothing that it has started outlives a timeout.

use std::os::fd::AsFd;
use std::path::Path;
use std::process::Stdio;

use nix::sys::signal::{Signal, killpg};
use nix::unistd::Pid;

use super::requests::fields;
use crate::disk::served::Installed;
use crate::error::{Error, IoContext, Kind, Result};

/// A hook's process group, which is killed unless the hook has ended by itself.
struct ProcessGroup(Option<u32>);

impl Drop for ProcessGroup {
    fn drop(&mut self) {
        // It may just have exited.
        let _ = self.0.map(|id| killpg(Pid::from_raw(id as i32), Signal::SIGKILL));
    }
}

pub async fn run(line: &str, installed: &Installed) -> Result<()> {
    let shell = Path::new("/bin/sh");
    let variables = fields(installed)
        .map(|(field, text)| (format!("CKPT_SYNC_INSTALLED_{}", field.to_uppercase()), text));
    // Our stdout is for data.
    let log = std::io::stderr().as_fd().try_clone_to_owned().map_or(Stdio::null(), Stdio::from);
    let mut command = tokio::process::Command::new(shell);
    command.args(["-c", line]).envs(variables).stdin(Stdio::null()).stdout(log).process_group(0);
    let mut child = command.spawn().at("start", shell)?;
    let mut group = ProcessGroup(child.id());
    let status = child.wait().await.at("wait for", shell)?;
    group.0 = None;
    if status.success() {
        Ok(())
    } else {
        Err(Error::new(Kind::Other, format!("the command ended with {status}")))
    }
}
