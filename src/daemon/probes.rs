//! Each sync as health checks see it. One is stuck when its thread, its disk or its
//! state file has stopped answering. The test sends no request, so no outage of the store can fail it.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::{Instant, sleep};

use crate::config::{Direction, StoreUrl, SyncSpec};
use crate::disk::blocking;
use crate::disk::state_dir::StateDir;
use crate::model::time::spoken;
use crate::vitals::{LeaseState, Vitals};

/// How many times a sync is tested within `stuck_after`.
const TESTS: u32 = 10;

pub type Probes = Arc<[Arc<Probe>]>;

pub struct Probe {
    pub direction: Direction,
    pub commits: bool,
    /// It follows checkpoints.
    loads: bool,
    pub url: StoreUrl,
    pub state: Arc<StateDir>,
    pub vitals: Arc<Vitals>,
    stuck_after: Duration,
    answered: Mutex<Instant>,
}

impl Probe {
    pub fn new(sync: &SyncSpec, state: &Arc<StateDir>, vitals: &Arc<Vitals>) -> Self {
        Self {
            direction: sync.direction,
            commits: sync.commits(),
            loads: sync.direction == Direction::Follow && sync.settings.has_checkpoints(),
            url: sync.url.clone(),
            state: state.clone(),
            vitals: vitals.clone(),
            stuck_after: sync.settings.stuck_after,
            answered: Mutex::new(Instant::now()),
        }
    }

    /// To be awaited on the sync's own thread.
    pub async fn keep_testing(&self) -> Infallible {
        loop {
            sleep(self.stuck_after / TESTS).await;
            let state = self.state.clone();
            // An error is an answer too, and the sync reports it.
            let _ = blocking(move || state.touch()).await;
            *self.answered.lock() = Instant::now();
        }
    }

    pub fn stuck(&self) -> Option<String> {
        let silence = self.answered.lock().elapsed();
        (silence > self.stuck_after)
            .then(|| format!("the sync of {:?} has been stuck for {}", self.state.dir, spoken(silence)))
    }

    /// Why a follower's server cannot be counted on to have whole weights of ours.
    pub fn not_loaded(&self) -> Option<String> {
        let readings = self.vitals.readings();
        let has_none = self.loads && readings.loaded.is_none();
        readings
            .load_failure
            .clone()
            .or(has_none.then(|| format!("nothing in {:?} has been loaded yet", self.state.dir)))
    }

    /// One line for `systemctl status`.
    pub fn summary(&self) -> String {
        let readings = self.vitals.readings().clone();
        let (checkpoint, verb) = match self.direction {
            Direction::Publish => (&readings.newest, "safe up to"),
            Direction::Follow => (&readings.installed, "installed"),
        };
        let state = match (checkpoint, readings.lease) {
            (_, LeaseState::Waiting) => "waiting for the lease".into(),
            (Some(checkpoint), _) => format!("{verb} {}", checkpoint.name),
            (None, _) if self.direction == Direction::Publish && !self.commits => {
                "mirroring side files".into()
            }
            (None, _) => "no checkpoint yet".into(),
        };
        let loaded = match &readings.loaded {
            _ if !self.loads || readings.installed.is_none() => String::new(),
            Some(loaded) => format!(", loaded {}", loaded.name),
            None => ", nothing loaded".into(),
        };
        let moving = if readings.waiting_since.is_some() { ", a newer one is on its way" } else { "" };
        let finished = if readings.finished { ", finished" } else { "" };
        let alarm = self
            .stuck()
            .or(readings.any_alarm())
            .map(|alarm| format!("ALARM: {alarm}; "))
            .unwrap_or_default();
        format!("{alarm}{state}{loaded}{moving}{finished}")
    }
}
