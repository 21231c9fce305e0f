//! Uploads the side files that have changed since they were last uploaded or installed. A local deletion
//! removes nothing from the bucket.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use parking_lot::Mutex;

use super::capture::Caution;
use super::claims::Claims;
use super::handshake::Announcer;
use super::rounds::{Chore, Outcome, Rounds};
use super::send::Sender;
use crate::config::{Settings, SideFiles};
use crate::disk::state_dir::StateDir;
use crate::disk::{blocking, scan, timeline};
use crate::error::Result;
use crate::install::Selection;
use crate::layout::{LocalTree, Territory, Tree, files};
use crate::model::node::Node;
use crate::model::path::RelPath;
use crate::model::{keys, time};
use crate::repo::{Lease, Repo};

/// A look at the handshake's marker costs no request, so it can come sooner than `--poll`.
const HANDSHAKE_LOOK: Duration = Duration::from_millis(50);

/// What whoever watches the directory knows of it.
#[derive(Default)]
pub struct Offer {
    /// The files that are in no checkpoint, sorted by path. Without a lease, the directory is scanned instead.
    pub files: Vec<Node>,
    /// The trainer has been or may be killed.
    pub distrusts_quiet: bool,
    /// When we began to watch, if a trainer may have died here before that.
    pub interrupted_ns: Option<i64>,
}

/// Whether a round would have anything to upload. It sends no request.
pub fn has_unsent(offer: &Offer, state: &StateDir, settings: &Settings) -> bool {
    let selection = Selection::of(settings);
    let is_unsent = |path: &RelPath, stamp| !state.side.vouches_for(path, stamp);
    let has_changed = |path: &RelPath| {
        scan::inspect(&path.under(&state.dir))
            .map_or(true, |now| now.is_some_and(|now| is_unsent(path, scan::stamp(&now))))
    };
    settings.handshake.iter().any(has_changed)
        || settings.side_files != SideFiles::Off
            && offer.files.iter().any(|node| selection.wants(&node.path) && is_unsent(&node.path, node.stamp))
}

pub struct Outbox {
    sender: Sender,
    offer: Arc<Mutex<Offer>>,
    claims: Claims,
    /// What the last round left out, and what of that has been logged.
    left_out: BTreeSet<String>,
    logged: BTreeSet<String>,
}

impl Outbox {
    pub fn start(
        repo: &Repo,
        state: &Arc<StateDir>,
        lease: Option<Arc<Lease>>,
        offer: Arc<Mutex<Offer>>,
    ) -> Rounds {
        let settings = &repo.settings;
        let caution = Caution { checks_formats: settings.check_formats, ..Caution::default() };
        let sender =
            Sender { repo: repo.clone(), state: state.clone(), lease, caution, unnamed_keys: Arc::default() };
        let mut chores = Vec::<(Box<dyn Chore>, _)>::new();
        let outbox = (settings.side_files != SideFiles::Off).then(|| {
            let (left_out, logged) = Default::default();
            Arc::new(
                Self { sender: sender.clone(), offer, claims: Claims::default(), left_out, logged }.into(),
            )
        });
        if !settings.handshake.is_empty() {
            let announcer = Announcer { sender, side_files: outbox.clone(), early_round: None };
            chores.push((Box::new(announcer), settings.poll.min(HANDSHAKE_LOOK)));
        }
        chores.extend(outbox.map(|outbox| (Box::new(outbox) as _, settings.side_interval)));
        Rounds::spawn(chores)
    }

    async fn changed_files(&self) -> Result<Vec<Node>> {
        let (state, selection) = (self.sender.state.clone(), Selection::of(&self.sender.repo.settings));
        let is_alone = self.sender.lease.is_none();
        let mut offered = match self.sender.lease {
            Some(_) => self.offer.lock().files.clone(),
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
                selection.wants(&node.path) && !state.side.vouches_for(&node.path, node.stamp)
            });
            Ok(offered)
        })
        .await
    }

    /// So that a later start does not trust what this one will not.
    async fn note_suspects(&self, changed: &[Node], is_awaited: bool) {
        let before_ns = match &*self.offer.lock() {
            Offer { distrusts_quiet: true, .. } if is_awaited => i64::MAX,
            Offer { interrupted_ns, .. } => interrupted_ns.unwrap_or(i64::MIN),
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
        tokio::time::sleep(self.sender.repo.settings.settle.saturating_sub(youngest)).await;
        let offer = self.offer.lock();
        changed.retain(|node| offer.files.binary_search_by(|offered| offered.path.cmp(&node.path)).is_ok());
    }

    /// A file that a checkpoint has taken in since is no side file any more.
    async fn give_up(&self, territory: &Territory) -> Result<()> {
        let Sender { repo, state, .. } = &self.sender;
        for path in state.side.paths().into_iter().filter(|path| territory.holds(path)) {
            if state.side.get(&path).is_some_and(|known| known.is_recorded)
                && !repo.settings.handshake.contains(&path)
            {
                repo.transfer.delete(&keys::side_record(path.as_str())).await?;
                state.side.forget(&path);
            }
        }
        Ok(())
    }

    /// A file that is left out once is only being written.
    fn remark(&mut self, left_out: &[String], is_awaited: bool) {
        for why in left_out.iter().filter(|why| is_awaited || self.left_out.contains(*why)) {
            if self.logged.insert(why.clone()) {
                tracing::warn!("leaving out a side file: {why}");
            }
        }
        self.left_out = left_out.iter().cloned().collect();
        self.logged.retain(|why| self.left_out.contains(why));
    }
}

pub(super) type SharedOutbox = Arc<tokio::sync::Mutex<Outbox>>;

#[async_trait]
impl Chore for SharedOutbox {
    fn purpose(&self) -> &'static str {
        "upload side files"
    }

    async fn run(&mut self, is_awaited: bool) -> Outcome {
        let mut outbox = self.lock().await;
        let outcome = outbox.send(is_awaited).await;
        // A publisher raises the alarm itself.
        if outbox.sender.lease.is_none() {
            outbox.sender.repo.transfer.vitals.readings().alarm =
                outcome.as_ref().err().map(ToString::to_string);
        }
        outcome
    }
}

impl Outbox {
    async fn send(&mut self, is_awaited: bool) -> Outcome {
        let (mut sender, mut changed) = (self.sender.clone(), self.changed_files().await?);
        self.note_suspects(&changed, is_awaited).await;
        let view = match &sender.lease {
            _ if changed.is_empty() && (sender.lease.is_none() || sender.state.side.paths().is_empty()) => {
                return Ok(Vec::new());
            }
            // The keys that only the snapshot before had are being deleted.
            Some(lease) if !is_awaited && lease.is_leaving_snapshot() => return Ok(Vec::new()),
            Some(lease) => lease.view(),
            None => sender.repo.view().await?.unwrap_or_default().into(),
        };
        let territory = self.claims.add_to(Territory::default(), &sender.repo, &view).await?;
        let mut left_out = Vec::new();
        if sender.lease.is_some() {
            self.give_up(&territory).await?;
            // Until a commit has shown the layout, weights may be a checkpoint that it does not know.
            changed.retain(|node| view.head.newest.is_some() || !files::is_weights(node));
            if view.head.newest.is_none() && !is_awaited {
                self.outwait_first_save(&mut changed).await;
            }
        } else {
            let claimed = changed.iter().filter(|node| territory.holds(&node.path));
            left_out.extend(
                claimed
                    .map(|node| format!("{:?} is named like a file of the prefix's checkpoints", node.path)),
            );
        }
        changed.retain(|node| !territory.holds(&node.path));
        (sender.unnamed_keys, sender.caution.distrusts_quiet) =
            (Arc::default(), self.offer.lock().distrusts_quiet);
        if !is_awaited {
            (sender.repo.transfer, sender.caution.settle) =
                (sender.repo.transfer.modest(), sender.repo.settings.settle);
        }
        // One file's failure must not keep the others back.
        let sends = changed.into_iter().map(|node| {
            let sent = sender.clone().send(node);
            async { Ok(sent.await) }
        });
        let outcomes = sender.repo.transfer.each(sends).await?;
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
