//! `push`, `pull` and `flush`, and the limit that every one-shot command runs under.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use serde_json::json;
use tokio::time::sleep;

use super::logs::ProgressLine;
use super::output;
use crate::config::{Settings, SyncSpec};
use crate::daemon::{self, Signals, control};
use crate::disk::state_dir::{self, StateDir};
use crate::error::{Error, Kind, Result, Tolerate};
use crate::model::time::spoken;
use crate::publish::{Flush, Flushed, Leaseless, Mode, Setup};
use crate::repo::{Repo, choose};
use crate::retry::Retry;
use crate::transfer::{Budget, Meter, OnOutage};
use crate::{follow, install, session};

/// Runs `work` until `--timeout` or a signal ends it. If the store was failing by then, that is the error.
pub async fn limited<T>(
    settings: &Settings,
    meter: Option<&Meter>,
    work: impl Future<Output = Result<T>>,
) -> Result<T> {
    let mut signals = Signals::listen()?;
    let limit = settings.timeout.unwrap_or(Duration::MAX);
    tokio::select! {
        biased;
        outcome = work => outcome,
        signal = signals.next_stop() => Err(Error::new(Kind::TimedOut, format!("stopped by {signal} with work left"))),
        () = sleep(limit) => {
            let late = Error::new(Kind::TimedOut, format!("not done after {}", spoken(limit))).remedy("raise --timeout");
            Err(meter.and_then(Meter::blame).unwrap_or(late))
        }
    }
}

/// Like `limited`, and with a `--timeout` sits out an unreachable store until then.
pub async fn persist<T, F: Future<Output = Result<T>>>(repo: &Repo, work: impl Fn() -> F) -> Result<T> {
    let passing: &[_] = if repo.settings.timeout.is_some() { &[Kind::Unreachable] } else { &[] };
    let tries = Retry::Patiently(passing, &|_| ()).run(work);
    limited(&repo.settings, Some(&repo.transfer.meter), tries).await
}

pub async fn push(spec: &SyncSpec) -> Result<u8> {
    let nothing = |what: &str| Error::new(Kind::NoCheckpoint, format!("{:?} {what}", spec.dir));
    if !spec.dir.is_dir() {
        return Err(nothing("is not a directory")
            .with_kind(Kind::Usage)
            .remedy("name the directory that holds the checkpoints"));
    }
    let state = Arc::new(StateDir::open_if_possible(spec)?);
    let repo = session::open(&spec.url, &spec.settings, Budget::new(&spec.settings)).await?;
    let (progress, meter) = (ProgressLine::show(repo.transfer.meter.clone()), repo.transfer.meter.clone());
    let setup = Setup { repo, state, mode: Mode::Once, boot: daemon::boot_and_pod(), file_events: false };
    let (keeps_trying, mut held, mut running) = (spec.settings.timeout.is_some(), None, None);
    let flush =
        Flush { on_outage: if keeps_trying { OnOutage::Wait } else { OnOutage::Fail }, ..Flush::default() };
    let work = async {
        if !spec.settings.has_checkpoints() {
            return Leaseless::start(&setup).await?.flush(flush).await;
        }
        if !setup.holds_anything().await? {
            return Err(nothing("holds no checkpoint")
                .remedy("check the path; to upload any files as they are, add --layout files"));
        }
        let (publisher, handle) = setup.start(keeps_trying, &mut held).await?;
        let publisher = running.insert(publisher);
        let flushed = tokio::select! {
            flushed = handle.flush(flush) => flushed?,
            lost = publisher.serve() => lost.map(|never| match never {})?,
        };
        publisher.tidy(true).await.unwrap_or_else(|error| tracing::warn!("cannot prune: {error}"));
        Ok(flushed)
    };
    let flushed = limited(&spec.settings, Some(&meter), work).await;
    drop(progress);
    match (running, held) {
        (Some(publisher), _) => publisher.close(false).await,
        (None, Some(writer)) => writer.release().await,
        (None, None) => {}
    }
    match flushed? {
        Flushed { newest: None, unfinished: Some(why), .. } => {
            Err(nothing(&format!("holds no complete checkpoint: {why}"))
                .remedy("let the save end; to upload the files as they are, add --layout files"))
        }
        flushed => print_flushed(&spec.settings, flushed),
    }
}

fn print_flushed(settings: &Settings, flushed: Flushed) -> Result<u8> {
    let Flushed { newest, finished, left_out, .. } = flushed.complete()?;
    let value =
        json!({ "newest": newest.as_ref().map(output::commit), "finished": finished, "left_out": left_out });
    output::print(settings, value, newest.map(|commit| format!("{} {}", commit.id, commit.name)))
}

pub async fn pull(spec: &SyncSpec, name: Option<&str>, if_exists: bool) -> Result<u8> {
    let repo = session::open(&spec.url, &spec.settings, Budget::new(&spec.settings)).await?;
    let progress = ProgressLine::show(repo.transfer.meter.clone());
    if !spec.settings.has_checkpoints() {
        let files = match persist(&repo, async || follow::pull_side_files(&repo, spec).await).await {
            Err(error) if error.kind == Kind::NoCheckpoint && if_exists => 0,
            pulled => pulled?,
        };
        drop(progress);
        let path = state_dir::absolute(&spec.dir)?.to_string_lossy().into_owned();
        return output::print(
            &spec.settings,
            json!({ "installed": null, "side_files": files }),
            (files > 0).then_some(path),
        );
    }
    let pulled = persist(&repo, async || follow::pull(&repo, name, spec).await).await;
    drop(progress);
    let manifest = match pulled {
        // A mistyped name must not pass for a first run.
        Err(error)
            if error.kind == Kind::NoCheckpoint
                && if_exists
                && (name.is_none()
                    || choose::by_name(&repo, None).await.tolerate(Kind::NoCheckpoint)?.is_none()) =>
        {
            tracing::info!("nothing to pull: {}", error.message());
            return output::print(&spec.settings, json!({ "installed": null }), None);
        }
        pulled => pulled?,
    };
    let path = install::place_of(&state_dir::absolute(&spec.dir)?, &manifest.name, manifest.step)
        .to_string_lossy()
        .into_owned();
    let (files, bytes) = (manifest.files().count(), manifest.bytes());
    let installed = json!({ "id": manifest.id, "name": manifest.name, "step": manifest.step, "layout": manifest.layout, "files": files, "bytes": bytes, "path": path });
    output::print(&spec.settings, json!({ "installed": installed }), [path])
}

pub async fn flush(dir: &Path, finish: bool, settings: &Settings) -> Result<u8> {
    let state_dir = state_dir::locate(dir, settings.state_dir.as_deref())?;
    let flushed = limited(settings, None, control::flush(&state_dir, finish)).await?;
    flushed.left_out.iter().for_each(|why| tracing::warn!("leaving out a side file: {why}"));
    print_flushed(settings, flushed)
}
