//! Tells systemd when we are ready, that we are not stuck, and how far the run is safe. A start or a stop gets
//! more time only while bytes are moving.

use std::sync::Arc;
use std::time::Duration;

use sd_notify::NotifyState;
use tokio::sync::watch;
use tokio::time::timeout;
use tokio_util::task::AbortOnDropHandle;

use super::probes::Probes;
use crate::model::text::printable;
use crate::session::Lifecycle;

/// What systemd sets for us. A command that inherited them would speak in our name.
pub const VARIABLES: [&str; 3] = ["NOTIFY_SOCKET", "WATCHDOG_USEC", "WATCHDOG_PID"];
const TICK: Duration = Duration::from_millis(500);
/// How much time we ask for after the last byte has moved. It covers resending a stalled request, and syncing files.
const EXTENSION: Duration = Duration::from_secs(120);

pub fn serve(lives: watch::Receiver<Arc<Lifecycle>>, probes: Probes) -> Option<AbortOnDropHandle<()>> {
    std::env::var_os(VARIABLES[0])?;
    let tick = sd_notify::watchdog_enabled().map_or(TICK, |limit| TICK.min(limit / 3));
    Some(AbortOnDropHandle::new(tokio::spawn(async move {
        let (mut was_ready, mut was_stopping, mut moved, mut said) = (false, false, 0, String::new());
        loop {
            let life = lives.borrow().clone();
            let (is_ready, is_stopping) = (life.is_ready(), life.is_stopping());
            let status =
                printable(&probes.iter().map(|probe| probe.summary()).collect::<Vec<_>>().join(" | "));
            let status = if is_ready || was_ready { status } else { format!("starting: {status}") };
            let moved_before =
                std::mem::replace(&mut moved, probes.iter().map(|probe| probe.vitals.moved_bytes()).sum());
            let news = [
                (status != said, NotifyState::Status(&status)),
                (is_ready && !was_ready, NotifyState::Ready),
                (is_stopping && !was_stopping, NotifyState::Stopping),
                (probes.iter().all(|probe| probe.stuck().is_none()), NotifyState::Watchdog),
                (
                    moved > moved_before && (!was_ready || is_stopping),
                    NotifyState::ExtendTimeoutUsec(EXTENSION.as_micros() as u32),
                ),
            ];
            let news: Vec<_> = news.into_iter().filter_map(|(holds, state)| holds.then_some(state)).collect();
            match sd_notify::notify(&news) {
                Ok(()) => (was_ready, was_stopping, said) = (was_ready || is_ready, is_stopping, status),
                Err(cause) => tracing::debug!("cannot notify systemd: {cause}"),
            }
            let _ = timeout(tick, async {
                if is_ready { std::future::pending().await } else { life.ready().await }
            })
            .await;
        }
    })))
}
