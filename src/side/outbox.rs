//! Uploads the side files that have changed since they were last uploaded or installed. A local deletion
//! removes nothing from the bucket.

use std::collections::BTreeSet;
use std::sync::Arc;

use async_trait::async_trait;

use super::claims::{Claims, RunFileClaim};
use super::rounds::{RoundOutcome, SideTask};
use super::send::SideSender;
use crate::config::{Settings, SideFiles};
use crate::disk::state_dir::StateDir;
use crate::disk::{blocking, scan, timeline};
use crate::error::Result;
use crate::install::Selection;
use crate::layout::{LocalTree, ReservedPaths, Tree, files};
use crate::model::account::{Cause, NotSafe};
use crate::model::node::Node;
use crate::model::path::RelPath;
use crate::model::{keys, time};
use crate::repo::SideKeys;

/// What whoever watches the directory knows of it.
pub trait DirectoryWatch: Send + Sync {
    /// The files that are in no checkpoint, sorted by path. Without a lease, the directory is scanned instead.
    fn side_files(&self) -> Vec<Node>;

    /// Whether a commit takes the file, so that nothing is lost if it is left out here.
    fn is_run_file(&self, path: &str) -> bool;

    fn trainer_may_be_killed(&self) -> bool;

    /// When we began to watch, if a trainer may have died here before that.
    fn interrupted_before_ns(&self) -> Option<i64>;
}

/// Whether a round would have anything to upload. It sends no request.
pub async fn has_unsent(files: Vec<Node>, state: &Arc<StateDir>, settings: &Arc<Settings>) -> Result<bool> {
    let (state, settings) = (state.clone(), settings.clone());
    blocking(move || {
        let selection = Selection::of(&settings);
        let is_unsent = |path: &RelPath, stamp| !state.side.is_synced(path, stamp);
        let has_changed = |path: &RelPath| {
            scan::inspect(&path.under(&state.dir))
                .map_or(true, |now| now.is_some_and(|now| is_unsent(path, scan::stamp(&now))))
        };
        Ok(settings.handshake.iter().any(has_changed)
            || settings.side_files != SideFiles::Off
                && files.iter().any(|node| selection.wants(&node.path) && is_unsent(&node.path, node.stamp)))
    })
    .await
}

pub struct Outbox {
    sender: SideSender,
    watch: Arc<dyn DirectoryWatch>,
    claims: Claims,
    /// What the last round left out, and what of that has been logged.
    left_out: BTreeSet<NotSafe>,
    logged: BTreeSet<NotSafe>,
}

impl Outbox {
    pub fn shared(sender: &SideSender, watch: Arc<dyn DirectoryWatch>) -> SharedOutbox {
        let (claims, left_out, logged) = Default::default();
        Arc::new(Self { sender: sender.clone(), watch, claims, left_out, logged }.into())
    }

    async fn changed_files(&self) -> Result<Vec<Node>> {
        let (state, selection) = (self.sender.state.clone(), Selection::of(&self.sender.keys.repo.settings));
        let is_alone = self.sender.keys.fenced.is_none();
        let mut offered = match self.sender.keys.fenced {
            Some(_) => self.watch.side_files(),
            None => LocalTree::scan(&state)
                .await?
                .nodes()
                .iter()
                .filter(|node| files::may_travel_alone(node))
                .cloned()
                .collect(),
        };
        blocking(move || {
            // A publisher's scans see to this themselves.
            if is_alone {
                state.reclaim()?;
                state.withheld.log_news();
            }
            offered.retain_mut(|node| {
                // The offer may be as old as the last scan. One that cannot be inspected is tried, and so reported.
                if let Ok(Some(now)) = scan::inspect(&node.path.under(&state.dir)) {
                    let stamp = scan::stamp(&now);
                    if stamp != node.stamp {
                        *node = timeline::dated_alone(Node { stamp, ..node.clone() });
                    }
                }
                selection.wants(&node.path) && !state.side.is_synced(&node.path, node.stamp)
            });
            Ok(offered)
        })
        .await
    }

    /// Records the files that a trainer may have died in, so that a later start does not upload them either.
    async fn note_suspects(&self, changed: &[Node], is_awaited: bool) {
        let before_ns = match self.watch.trainer_may_be_killed() && is_awaited {
            true => i64::MAX,
            false => self.watch.interrupted_before_ns().unwrap_or(i64::MIN),
        };
        let side = &self.sender.state.side;
        files::weights(changed)
            .filter(|node| node.changed_ns < before_ns)
            .for_each(|node| side.suspect(&node.path, node.stamp));
        side.save().await;
    }

    /// A note may be the first file of the first save, and then stops being offered once the weights follow.
    async fn outwait_first_save(&self, changed: &mut Vec<Node>) {
        let notes = changed.iter().filter(|node| !files::is_log(node));
        let Some(youngest) = notes.map(|node| time::known_age(node.changed_ns)).min() else { return };
        tokio::time::sleep(self.sender.keys.repo.settings.settle.saturating_sub(youngest)).await;
        let still = self.watch.side_files();
        changed.retain(|node| still.binary_search_by(|offered| offered.path.cmp(&node.path)).is_ok());
    }

    /// A file that a checkpoint has taken in since is no side file any more.
    async fn give_up(&self, reserved: &ReservedPaths) -> Result<()> {
        let SideSender { keys: side_keys @ SideKeys { repo, .. }, state, .. } = &self.sender;
        for path in state.side.paths().into_iter().filter(|path| reserved.holds(path)) {
            if state.side.get(&path).is_some_and(|known| known.is_recorded)
                && !repo.settings.handshake.contains(&path)
            {
                side_keys.delete(&keys::side_record(path.as_str())).await?;
                state.side.forget(&path);
            }
        }
        Ok(())
    }

    /// A file that is left out once is only being written.
    fn remark(&mut self, left_out: &[NotSafe], is_awaited: bool) {
        for why in left_out.iter().filter(|why| is_awaited || self.left_out.contains(*why)) {
            if !self.watch.is_run_file(&why.name) && self.logged.insert(why.clone()) {
                tracing::warn!("leaving out a side file: {}", why.why);
            }
        }
        self.left_out = left_out.iter().cloned().collect();
        self.logged.retain(|why| self.left_out.contains(why));
    }
}

pub(super) type SharedOutbox = Arc<tokio::sync::Mutex<Outbox>>;

#[async_trait]
impl SideTask for SharedOutbox {
    fn purpose(&self) -> &'static str {
        "upload side files"
    }

    async fn run(&mut self, is_awaited: bool) -> RoundOutcome {
        let mut outbox = self.lock().await;
        let outcome = outbox.send(is_awaited).await;
        // A publisher raises the alarm itself.
        if outbox.sender.keys.fenced.is_none() {
            outbox.sender.keys.repo.transfer.vitals.readings().alarm =
                outcome.as_ref().err().map(ToString::to_string);
        }
        outcome
    }
}

impl Outbox {
    async fn send(&mut self, is_awaited: bool) -> RoundOutcome {
        self.sender.keys.tell_followers().await?;
        let (mut sender, mut changed) = (self.sender.clone(), self.changed_files().await?);
        self.note_suspects(&changed, is_awaited).await;
        let view = match &sender.keys.fenced {
            _ if changed.is_empty()
                && (sender.keys.fenced.is_none() || sender.state.side.paths().is_empty()) =>
            {
                return Ok(Vec::new());
            }
            // The keys that only the snapshot before had are being deleted.
            Some(fenced) if !is_awaited && fenced.lease.is_leaving_snapshot() => return Ok(Vec::new()),
            Some(fenced) => fenced.view(),
            None => sender.keys.repo.view().await?.unwrap_or_default().into(),
        };
        let reserved = self
            .claims
            .add_to(ReservedPaths::default(), &sender.keys.repo, &view, RunFileClaim::PlainKeys)
            .await?;
        let mut left_out = Vec::new();
        if sender.keys.fenced.is_some() {
            self.give_up(&reserved).await?;
            // Until a commit has shown the layout, weights may be a checkpoint that it does not know.
            changed.retain(|node| view.head.newest.is_some() || !files::is_weights(node));
            if view.head.newest.is_none() && !is_awaited {
                self.outwait_first_save(&mut changed).await;
            }
        } else {
            let claimed = changed.iter().filter(|node| reserved.holds(&node.path));
            left_out.extend(claimed.map(|node| {
                NotSafe::file(
                    Cause::Refused,
                    node.path.as_str(),
                    "is named like a file of the prefix's checkpoints",
                )
            }));
        }
        changed.retain(|node| !reserved.holds(&node.path));
        (sender.unnamed_keys, sender.rules.writer_may_be_killed) =
            (Arc::default(), self.watch.trainer_may_be_killed());
        if !is_awaited {
            (sender.keys, sender.rules.settle) = (sender.keys.modest(), sender.keys.repo.settings.settle);
        }
        // One file's failure must not keep the others back.
        let sends = changed.into_iter().map(|node| {
            let sent = sender.clone().send(node);
            async { Ok(sent.await) }
        });
        let outcomes = sender.keys.repo.transfer.each(sends).await?;
        // Before the ledger, so that after a crash in between the files are recorded and told of again.
        sender.keys.tell_followers().await?;
        sender.state.side.save().await;
        let sent = outcomes.iter().filter(|outcome| matches!(outcome, Ok(None))).count();
        if is_awaited && sent > 0 {
            tracing::info!("uploaded {sent} side file{}", if sent == 1 { "" } else { "s" });
        }
        left_out.extend(outcomes.into_iter().collect::<Result<Vec<_>>>()?.into_iter().flatten());
        self.remark(&left_out, is_awaited);
        Ok(left_out)
    }
}
