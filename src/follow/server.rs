//! A follower's knowledge of the server that reads its directory: what it has been told to load, and which folders it may be
//! reading. A folder is in use from the moment that it is announced until the hook for a later one has succeeded.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::watch;
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;
use tokio_util::task::AbortOnDropHandle;
use tracing::Instrument;

use super::hooks::{HookRunner, Turns};
use super::requests::HookRequests;
use crate::disk::blocking;
use crate::disk::ledger::{Held, Ledger};
use crate::disk::served::{Installed, ServedFile, Subscription};
use crate::disk::state_dir::StateDir;
use crate::error::{Error, Kind, Result};
use crate::model::commit::CheckpointLabel;
use crate::model::manifest::Manifest;
use crate::repo::Repo;
use crate::vitals::Vitals;

/// How long an exit spends on resuming a server that a hook has paused.
const RESUME_PATIENCE: Duration = Duration::from_secs(5);

pub struct Server {
    served: ServedFile,
    subscription: Subscription,
    vitals: Arc<Vitals>,
    /// `None` if no hook is set. What is installed then counts as loaded.
    turns: Option<watch::Sender<Turns>>,
    runner: Mutex<Option<AbortOnDropHandle<Result<()>>>>,
    stop: CancellationToken,
}

impl Server {
    pub async fn start(repo: &Repo, state: &StateDir) -> Result<Self> {
        let (settings, vitals, path) =
            (repo.settings.clone(), repo.transfer.vitals.clone(), state.path.clone());
        let served = blocking(move || Ok(ServedFile::load(&path))).await?;
        let (requests, stop) = (HookRequests::of(&settings).await?, CancellationToken::new());
        let subscription = Subscription {
            dir: state.dir.to_string_lossy().into(),
            tag: settings.tag.clone(),
            run_id: settings.run_id.clone(),
        };
        // The server may have started anew too.
        vitals.readings().loaded = None;
        let turns = (requests.is_some() || settings.hook_command.is_some()).then(watch::Sender::default);
        let runner = turns.clone().map(|turns| {
            let (served, vitals, stop) = (served.clone(), vitals.clone(), stop.clone());
            let runner = HookRunner { settings, requests, turns, served, vitals, stop };
            AbortOnDropHandle::new(tokio::spawn(runner.run().in_current_span()))
        });
        Ok(Self { served, subscription, vitals, turns, runner: Mutex::new(runner), stop })
    }

    pub fn has_hooks(&self) -> bool {
        self.turns.is_some()
    }

    /// The hooks do not run again for a checkpoint that has only been given another id.
    pub async fn announce(&self, installed: Installed, has_ready_marker: bool) {
        match &self.turns {
            None => self.vitals.readings().loaded = Some(installed.label.clone()),
            Some(turns) => turns.send_modify(|turns| {
                let is_same = |wanted: &Installed| {
                    (&wanted.label.version, &wanted.path) == (&installed.label.version, &installed.path)
                };
                if !turns.wanted.as_ref().is_some_and(is_same) {
                    (turns.wanted, turns.is_due) = (Some(installed.clone()), true);
                    self.vitals.readings().is_loading = true;
                }
            }),
        }
        self.note_installed(installed, has_ready_marker).await;
    }

    async fn note_installed(&self, installed: Installed, has_ready_marker: bool) {
        let recorded = self.served.record(|served| {
            (served.subscription, served.installed) =
                (self.subscription.clone(), Some((installed, has_ready_marker)));
        });
        recorded.await;
    }

    /// The last install that was announced, in this run or an earlier one that followed the same, and whether `.ready` came with it.
    pub fn last_announced(&self) -> Option<(Installed, bool)> {
        let served = self.served.get();
        served.installed.filter(|_| served.subscription == self.subscription)
    }

    /// The names of the checkpoints that it may be reading, now or before the next announcement.
    pub fn in_use(&self) -> Vec<String> {
        let Some(turns) = &self.turns else { return Vec::new() };
        let (turns, served) = (turns.borrow(), self.served.get());
        let known = turns.wanted.iter().chain(&served.loaded).chain(&served.unanswered);
        known.map(|installed| installed.name.clone()).chain(turns.running.clone()).collect()
    }

    /// Returns once no hook reads a checkpoint that this one is written over, and none will before the next announcement.
    pub async fn make_way(&self, ledger: &Ledger, incoming: &Manifest, label: &CheckpointLabel) {
        let is_new = self.last_announced().is_none_or(|(last, _)| last.label.version != label.version);
        let Some(turns) = self.turns.as_ref().filter(|_| is_new) else { return };
        let is_overwritten =
            |held: &&Held| held.name == incoming.name || held.step.is_none() || incoming.step.is_none();
        let names: Vec<_> = ledger.held.iter().filter(is_overwritten).map(|held| held.name.clone()).collect();
        turns.send_modify(|turns| {
            turns.is_due &= turns.wanted.take_if(|wanted| names.contains(&wanted.name)).is_none()
        });
        let is_free = |turns: &Turns| turns.running.as_ref().is_none_or(|running| !names.contains(running));
        // The sender is ours, so the channel cannot close.
        drop(turns.subscribe().wait_for(is_free).await);
    }

    /// Waits for a try that is under way. If the server has not taken the checkpoint of that name, and still has an earlier one
    /// that `is_whole`, no other try follows and that one is returned.
    pub async fn give_up_on(&self, name: &str, is_whole: impl Fn(&Installed) -> bool) -> Option<Installed> {
        let (turns, mut earlier) = (self.turns.as_ref()?, None);
        drop(turns.subscribe().wait_for(|turns| turns.running.is_none()).await);
        turns.send_modify(|turns| {
            let served = self.served.get();
            let may_have_it = served.loaded.iter().chain(&served.unanswered).any(|own| own.name == name);
            earlier = served
                .unanswered
                .last()
                .cloned()
                .or(served.loaded)
                .filter(|own| is_whole(own) && !may_have_it && turns.running.is_none());
            if earlier.is_some() {
                (turns.wanted, turns.is_due) = (None, false);
            }
        });
        let has_ready_marker = self.served.get().installed.is_some_and(|(_, has_marker)| has_marker);
        self.note_installed(earlier.clone()?, has_ready_marker).await;
        earlier
    }

    /// Returns once the hooks have run for the last install, or have failed for it a few times.
    pub async fn finish(&self) -> Result<()> {
        let Some(turns) = &self.turns else { return Ok(()) };
        turns.send_modify(|turns| turns.is_last = true);
        self.runner_ended().await
    }

    /// Cuts a hook short, and leaves the server running.
    pub async fn stop(&self) {
        self.stop.cancel();
        if timeout(RESUME_PATIENCE, self.runner_ended()).await.is_err() {
            tracing::warn!("the server may still be paused; the next start resumes it");
        }
    }

    /// The runner goes on if this is dropped, so that `stop` can still wait for it.
    async fn runner_ended(&self) -> Result<()> {
        std::future::poll_fn(|cx| {
            let mut runner = self.runner.lock();
            let Some(task) = runner.as_mut() else { return std::task::Poll::Ready(Ok(())) };
            std::pin::Pin::new(task).poll(cx).map(|ended| {
                *runner = None;
                ended.map_err(|cause| Error::new(Kind::Other, format!("the hooks stopped: {cause}")))?
            })
        })
        .await
    }
}
