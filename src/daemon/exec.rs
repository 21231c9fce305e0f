//! `exec`: a command, supervised as under `publish`, whose publisher is another process. It starts only after
//! a restore made for it, and its exit code is not 0 unless its last upload was made.

use std::ffi::OsString;
use std::path::Path;
use std::sync::Arc;

use futures::future::join;

use super::Reruns;
use super::control::{Flusher, Remote};
use super::drain::Drain;
use super::lifecycle::Lifecycle;
use super::signals::Signals;
use super::supervisor::Supervisor;
use crate::config::Settings;
use crate::disk::state_dir;
use crate::error::Result;
use crate::side::inputs::Inputs;

pub async fn exec(settings: &Settings, dir: &Path, command: &[OsString]) -> Result<u8> {
    let (mut signals, mut reruns, inputs) = (Signals::listen()?, Reruns::default(), Inputs::default());
    loop {
        let life = &Lifecycle::for_exec(settings);
        let remote = Arc::new(Remote::new(dir, life));
        let attended = async { life.leave(0, attend(life, dir, remote).await) };
        let supervisor =
            Supervisor { life, signals: &mut signals, repos: &[], states: &[], inputs: &inputs, command };
        let ((), code) = join(attended, supervisor.run()).await;
        if let Some(code) = reruns.decide(life, code, &mut signals).await? {
            return Ok(code);
        }
    }
}

async fn attend(life: &Lifecycle, dir: &Path, remote: Arc<Remote>) -> Result<()> {
    tracing::info!("waiting for the publisher at {:?} to restore", remote.state_dir()?);
    let (attendance, welcome) = tokio::select! {
        attended = remote.attend(true) => attended?,
        _ = life.ended() => return Ok(()),
    };
    for name in welcome.unused.iter().filter(|name| !life.settings.of_command().contains(name)) {
        tracing::warn!("the publisher's `{name}` has no effect on this command. To fix: give it to `exec`");
    }
    let dir = state_dir::absolute(dir)?;
    life.report_state_dir(0, remote.state_dir()?);
    life.report_ready(0, welcome.resume_from.map(|inside| dir.join(inside).components().collect()));
    if !welcome.has_checkpoints {
        life.report_side_files_only(0);
    }
    let flusher = Flusher::Remote(remote.clone());
    let drained = async {
        let drained = Drain { life, index: 0, flusher: &flusher, transfer: None, desk: None }.run().await;
        remote.leave();
        drained.map(drop)
    };
    futures::future::try_join(remote.stay(attendance), async { Ok(drained.await) }).await?.1
}
