//! `exec`: a command, supervised as under `publish`, whose publisher is another process. It starts only after
//! a restore made for it, and its exit code is not 0 unless its last upload was made.

use std::ffi::OsString;
use std::path::Path;
use std::sync::Arc;

use futures::future::join;

use super::control::{Flusher, Remote};
use super::drain::Drain;
use super::lifecycle::Lifecycle;
use super::supervisor::Supervisor;
use super::{Reruns, Signals};
use crate::config::Settings;
use crate::error::Result;
use crate::side::inputs::Inputs;
use crate::transfer::Meter;

pub async fn exec(settings: &Settings, dir: &Path, command: &[OsString]) -> Result<u8> {
    let (mut signals, mut reruns, inputs) = (Signals::listen()?, Reruns::default(), Inputs::default());
    loop {
        let life = &Lifecycle::for_exec(settings);
        let remote = Arc::new(Remote::new(dir, settings.state_dir.as_deref(), settings.shutdown_timeout));
        let attended = async { life.leave(0, attend(life, remote).await) };
        let supervisor =
            Supervisor { life, signals: &mut signals, repos: &[], states: &[], inputs: &inputs, command };
        let ((), code) = join(attended, supervisor.run()).await;
        if let Some(code) = reruns.decide(life, code, &mut signals).await? {
            return Ok(code);
        }
    }
}

async fn attend(life: &Lifecycle, remote: Arc<Remote>) -> Result<()> {
    tracing::info!("waiting for the publisher to restore");
    let (attendance, resume_from) = tokio::select! {
        attended = remote.attend(true) => attended?,
        _ = life.ended() => return Ok(()),
    };
    life.report_ready(0, resume_from);
    let (flusher, meter) = (Flusher::Remote(remote.clone()), Meter::default());
    let drained = async {
        let drained = Drain { life, index: 0, flusher: &flusher, meter: &meter, desk: None }.run().await;
        remote.leave();
        drained.map(drop)
    };
    futures::future::try_join(remote.stay(attendance), async { Ok(drained.await) }).await?.1
}
