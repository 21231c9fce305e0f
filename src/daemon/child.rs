//! The command after `--`. It is started through a second run of this binary, which ties its life to
//! ours and gives it back the descriptor limit that we raised, so no trainer goes on unprotected.

use std::ffi::OsString;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::{Path, PathBuf};
use std::sync::OnceLock;
use std::time::Duration;

use nix::sys::resource::{Resource, getrlimit, setrlimit};
use nix::sys::signal::{Signal, kill};
use nix::unistd::{Pid, getpgrp, getppid, tcgetpgrp};

use crate::error::{Error, IoContext, Kind, Result};

/// The first argument of the second run.
pub const TRAMPOLINE: &str = "--exec-tethered";
pub const RESUME_FROM: &str = "CKPT_SYNC_RESUME_FROM";
/// How long a command that we stop has between SIGTERM and SIGKILL: Docker's default.
const STOP_PATIENCE: Duration = Duration::from_secs(10);

static INHERITED_DESCRIPTOR_LIMIT: OnceLock<u64> = OnceLock::new();

/// A pinned checkpoint takes a descriptor for each file.
pub fn raise_descriptor_limit() {
    if let Ok((soft, hard)) = getrlimit(Resource::RLIMIT_NOFILE) {
        INHERITED_DESCRIPTOR_LIMIT.get_or_init(|| soft);
        // Linux's default ceiling, and then macOS's. With neither, fewer files are pinned.
        let _ = [1 << 20, 10_240]
            .into_iter()
            .any(|most: u64| setrlimit(Resource::RLIMIT_NOFILE, soft.max(hard.min(most)), hard).is_ok());
    }
}

#[derive(Clone, Copy)]
pub struct Exit {
    pub code: u8,
    /// By a signal, as its status or a shell's exit code says; or with the 1 of an uncaught exception,
    /// which is also how launchers report a killed worker.
    pub was_killed: bool,
}

pub struct Child(tokio::process::Child);

impl Child {
    /// To be called on the main thread: the kernel signals the command when the calling thread ends.
    pub fn spawn(command: &[OsString], resume_from: Option<&Path>) -> Result<Self> {
        // This name holds even after an upgrade has replaced the file.
        let program = Some(PathBuf::from("/proc/self/exe")).filter(|link| link.exists());
        let program = program.map_or_else(std::env::current_exe, Ok).at("find", Path::new("ckpt-sync"))?;
        let limit = INHERITED_DESCRIPTOR_LIMIT.get().map_or(String::new(), u64::to_string);
        let mut second_run = tokio::process::Command::new(&program);
        second_run.args([TRAMPOLINE, &std::process::id().to_string(), &limit]).args(command);
        second_run
            .env(RESUME_FROM, resume_from.unwrap_or(Path::new("")))
            .spawn()
            .at("start", &program)
            .map(Self)
    }

    pub fn forward(&self, signal: Signal) {
        let is_foreground =
            || std::fs::File::open("/dev/tty").is_ok_and(|terminal| tcgetpgrp(terminal) == Ok(getpgrp()));
        // The terminal has sent a keystroke's signal to the command as well.
        if !(matches!(signal, Signal::SIGINT | Signal::SIGQUIT) && is_foreground()) {
            self.signal(signal);
        }
    }

    fn signal(&self, signal: Signal) {
        if let Some(id) = self.0.id() {
            // It may just have exited.
            let _ = kill(Pid::from_raw(id as i32), signal);
        }
    }

    pub async fn wait(&mut self) -> Exit {
        let status = self.0.wait().await.ok();
        let code = status
            .and_then(|status| status.code().or(status.signal().map(|signal| 128 + signal)))
            .unwrap_or(1) as u8;
        Exit { code, was_killed: matches!(code, 1 | 129..=192) }
    }

    pub async fn stop(&mut self) {
        self.signal(Signal::SIGTERM);
        if tokio::time::timeout(STOP_PATIENCE, self.wait()).await.is_err() {
            self.signal(Signal::SIGKILL);
            self.wait().await;
        }
    }
}

/// The second run. It returns only if the command cannot start, with a shell's exit code for that.
pub fn exec_tethered(arguments: &[OsString]) -> (u8, Error) {
    let [parent, limit, program, arguments @ ..] = arguments else {
        return (2, Error::new(Kind::Usage, format!("{TRAMPOLINE} is for ckpt-sync's own use")));
    };
    #[cfg(target_os = "linux")]
    let _ = nix::sys::prctl::set_pdeathsig(Signal::SIGTERM);
    if parent.to_str() != Some(&getppid().to_string()) {
        return (1, Error::new(Kind::Other, "ckpt-sync ended before the command could start"));
    }
    if let (Some(soft), Ok((_, hard))) =
        (limit.to_str().and_then(|text| text.parse().ok()), getrlimit(Resource::RLIMIT_NOFILE))
    {
        let _ = setrlimit(Resource::RLIMIT_NOFILE, soft, hard);
    }
    let cause = std::process::Command::new(program).args(arguments).exec();
    let error = Error::new(Kind::Other, format!("cannot run {program:?}: {cause}"));
    let code = if cause.kind() == std::io::ErrorKind::NotFound { 127 } else { 126 };
    (code, error.remedy("check the command's name and that it is executable; it is not run through a shell"))
}
