//! Tells a server of each install. Hooks run one at a time and beside the installs; a failed one is
//! tried again until a newer install takes its place. Names reach them only as variables or JSON.

use std::os::fd::AsFd;
use std::path::Path;
use std::process::Stdio;
use std::sync::Arc;

use nix::sys::signal::{Signal, killpg};
use nix::unistd::Pid;
use parking_lot::Mutex;
use tokio::sync::watch;
use tokio::time::{sleep, timeout};
use tokio_util::task::AbortOnDropHandle;
use tracing::Instrument;

use super::post::{Installed, Poster};
use crate::config::Settings;
use crate::error::{Error, IoContext, Kind, Result};
use crate::model::id::CommitId;
use crate::model::time::spoken;
use crate::retry::Backoff;

/// How often the hooks of the last install are tried before we exit without them.
const LAST_TRIES: u32 = 5;

pub struct Hooks {
    latest: watch::Sender<Option<Installed>>,
    working_on: Arc<Mutex<Option<CommitId>>>,
    runner: AbortOnDropHandle<Result<()>>,
}

impl Hooks {
    /// `None` if no hook is set.
    pub fn start(settings: &Arc<Settings>) -> Result<Option<Self>> {
        if settings.hook_command.is_none() && settings.hook_url.is_none() {
            return Ok(None);
        }
        let (latest, installs) = watch::channel(None);
        let working_on = Arc::<Mutex<_>>::default();
        let runner = Runner {
            settings: settings.clone(),
            poster: Poster::of(settings)?,
            installs,
            working_on: working_on.clone(),
        };
        Ok(Some(Self {
            latest,
            working_on,
            runner: AbortOnDropHandle::new(tokio::spawn(runner.run().in_current_span())),
        }))
    }

    pub fn announce(&self, installed: Installed) {
        self.latest.send_replace(Some(installed));
    }

    pub fn working_on(&self) -> Option<CommitId> {
        self.working_on.lock().clone()
    }

    pub async fn finish(self) -> Result<()> {
        drop(self.latest);
        self.runner.await.map_err(|cause| Error::new(Kind::Other, format!("the hooks stopped: {cause}")))?
    }
}

struct Runner {
    settings: Arc<Settings>,
    poster: Option<Poster>,
    installs: watch::Receiver<Option<Installed>>,
    working_on: Arc<Mutex<Option<CommitId>>>,
}

impl Runner {
    async fn run(mut self) -> Result<()> {
        let mut is_due = false;
        while is_due || self.installs.changed().await.is_ok() {
            // In one step, so that pruning sees the install as either the newest or in use.
            let installed = {
                let latest = self.installs.borrow_and_update();
                *self.working_on.lock() = latest.as_ref().map(|installed| installed.commit.clone());
                latest.clone()
            };
            let Some(installed) = installed else { continue };
            is_due = self.persist(&installed).await?;
            *self.working_on.lock() = None;
        }
        Ok(())
    }

    /// Says whether a newer install cut it short.
    async fn persist(&mut self, installed: &Installed) -> Result<bool> {
        let (mut backoff, mut has_run_command, mut last_tries) = (Backoff::default(), false, 0);
        loop {
            let Err(error) = self.try_once(installed, &mut has_run_command).await else {
                tracing::info!("the hook for {:?} has succeeded", installed.name);
                return Ok(false);
            };
            let error = error.context(format!("the hook for {:?} failed", installed.name));
            if last_tries >= LAST_TRIES {
                return Err(error);
            }
            tracing::warn!("{error}");
            let pause = backoff.fail();
            match timeout(pause, self.installs.changed()).await {
                Ok(Ok(())) => return Ok(true),
                Ok(Err(_)) => {
                    last_tries += 1;
                    sleep(pause).await;
                }
                Err(_) => {}
            }
        }
    }

    async fn try_once(&self, installed: &Installed, has_run_command: &mut bool) -> Result<()> {
        let limit = self.settings.hook_timeout;
        let late = |_| {
            Error::new(Kind::Other, format!("it took longer than {}", spoken(limit)))
                .remedy("raise --hook-timeout")
        };
        if let Some(line) = self.settings.hook_command.as_ref().filter(|_| !*has_run_command) {
            timeout(limit, run_command(line, installed)).await.map_err(late)??;
            *has_run_command = true;
        }
        match &self.poster {
            Some(poster) => timeout(limit, poster.post(installed)).await.map_err(late)?,
            None => Ok(()),
        }
    }
}

/// A hook's process group, which is killed unless the hook has ended by itself.
struct ProcessGroup(Option<u32>);

impl Drop for ProcessGroup {
    fn drop(&mut self) {
        // It may just have exited.
        let _ = self.0.map(|id| killpg(Pid::from_raw(id as i32), Signal::SIGKILL));
    }
}

async fn run_command(line: &str, installed: &Installed) -> Result<()> {
    let shell = Path::new("/bin/sh");
    let variables = installed
        .fields()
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
