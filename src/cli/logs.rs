//! Logs and the progress bar, both on stderr. Only our own events are logged: the SDK's hold request
//! headers, and so credentials.

use std::io::{self, IsTerminal, Write};
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use parking_lot::Mutex;
use tokio_util::task::AbortOnDropHandle;
use tracing::Level;
use tracing_subscriber::filter::Targets;

use tracing_subscriber::prelude::*;

use super::simapp::Simapp;
use crate::config::{LogFormat, Settings};
use crate::error::{Error, log_error};
use crate::model::text::printable;
use crate::transfer::Meter;

static IS_FOR_MACHINES: AtomicBool = AtomicBool::new(false);
static TERMINATION_LOG: OnceLock<PathBuf> = OnceLock::new();
static BAR: Mutex<Option<ProgressBar>> = Mutex::new(None);

/// Writes above the progress bar, and drops what a closed pipe refuses.
struct Stderr;

impl Write for Stderr {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let write = || drop(io::stderr().write_all(bytes));
        BAR.lock().clone().map_or_else(write, |bar| bar.suspend(write));
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

pub fn start(settings: &Settings) {
    let ours =
        Targets::new().with_target(env!("CARGO_CRATE_NAME"), settings.log_level.unwrap_or(Level::INFO));
    let is_coloured =
        io::stderr().is_terminal() && std::env::var_os("NO_COLOR").is_none_or(|value| value.is_empty());
    let layer = tracing_subscriber::fmt::layer().with_writer(|| Stderr).with_target(false);
    let layer = match settings.log_format {
        LogFormat::Text => layer.with_ansi(is_coloured).boxed(),
        LogFormat::Simapp => layer.with_ansi(false).map_event_format(Simapp).boxed(),
        LogFormat::Json => layer.json().flatten_event(true).with_span_list(false).boxed(),
    };
    TERMINATION_LOG.get_or_init(|| settings.termination_log.clone());
    IS_FOR_MACHINES.store(settings.log_format != LogFormat::Text, Relaxed);
    tracing_subscriber::registry().with(layer).with(ours).init();
}

pub fn report(error: &Error, exit_code: u8) {
    // Kubernetes provides the file, and shows its text with the container's status.
    let file = TERMINATION_LOG
        .get()
        .and_then(|path| std::fs::File::options().write(true).truncate(true).open(path).ok());
    let _ = file.map(|mut file| writeln!(file, "{}", printable(&error.to_string())));
    if IS_FOR_MACHINES.load(Relaxed) {
        log_error!(error.kind, exit_code, "{error}");
    } else {
        let _ = Stderr.write_all(format!("error: {}\n", printable(&error.to_string())).as_bytes());
    }
}

/// Shows a bar, on a terminal, until it is dropped.
pub struct ProgressLine {
    _updates: AbortOnDropHandle<()>,
}

impl ProgressLine {
    pub fn show(meter: Arc<Meter>) -> Option<Self> {
        if !io::stderr().is_terminal() || IS_FOR_MACHINES.load(Relaxed) {
            return None;
        }
        let style = ProgressStyle::with_template(
            "{wide_bar} {binary_bytes}/{binary_total_bytes} {binary_bytes_per_sec} {eta}",
        )
        .ok()?;
        let bar = ProgressBar::new(0).with_style(style).with_finish(ProgressFinish::AndClear);
        *BAR.lock() = Some(bar.clone());
        let updates = tokio::spawn(async move {
            loop {
                if let (moved, planned @ 1..) = meter.progress() {
                    bar.set_length(planned);
                    bar.set_position(moved.min(planned));
                }
                tokio::time::sleep(Duration::from_millis(50)).await;
            }
        });
        Some(Self { _updates: AbortOnDropHandle::new(updates) })
    }
}

impl Drop for ProgressLine {
    fn drop(&mut self) {
        BAR.lock().take().inspect(|bar| bar.finish_and_clear());
    }
}
