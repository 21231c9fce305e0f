//! One node's share of a called checkpoint. It has no signal of its own, so it is offered once its files are
//! closed, whole and unchanged for `settle`, and delivered only if nothing has been written into it since.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use futures::future::try_join;
use tokio::time::Instant;

use crate::config::Settings;
use crate::disk::blocking;
use crate::disk::journal::Journal;
use crate::disk::ledger::{Held, HeldPath, Seat};
use crate::disk::state_dir::StateDir;
use crate::error::{Error, Kind, Result};
use crate::layout::shares::{self, Inspection};
use crate::layout::{Checkpoint, Layout, LocalTree, Rules, Status, SurveyContext, SurveyMemory, files};
use crate::model::digest::{self, Digest};
use crate::model::node::{Node, NodeKind};
use crate::model::path::RelPath;
use crate::model::share::{Answer, Delivery, Offer, Order};
use crate::model::team::Call;
use crate::model::time;
use crate::publish::pin::{Hold, Pinned};
use crate::publish::upload::Upload;
use crate::transfer::{Transfer, Uploader};

/// What is known of the trainer.
#[derive(Clone, Copy, Default)]
pub struct Trainer {
    pub exited: Option<Instant>,
    pub has_finished: bool,
    /// Since when it has been or may be killed.
    pub distrusted: Option<Instant>,
    /// When this process began. It cannot know how soon after an earlier write the trainer died.
    pub watched_ns: i64,
    /// The last change to its latest save, and since when that has been seen with no file open.
    pub closed: Option<(i64, Instant)>,
}

impl Trainer {
    /// A kill closes files and leaves their times, so those do not show how long a save has been over.
    pub async fn note_closed(&mut self, state: &StateDir, save: Checkpoint) -> Result<()> {
        let changed = last_change(&save);
        if self.closed.is_none_or(|(seen, _)| seen != changed) {
            let is_closed = matches!(Pinned::hold(state, save).await?, Hold::Pinned(_));
            self.closed = is_closed.then(|| (changed, Instant::now()));
        }
        Ok(())
    }
}

fn last_change(save: &Checkpoint) -> i64 {
    save.members.iter().map(|node| node.changed_ns).max().unwrap_or(0)
}

pub struct Share {
    pub pinned: Arc<Pinned>,
    inspection: Inspection,
    /// When it was first seen as it is pinned.
    since: Instant,
    is_settled: bool,
}

/// The directory without what was there at the barrier.
pub async fn written_since(state: &Arc<StateDir>, seat: &Seat) -> Result<LocalTree> {
    Ok(LocalTree::scan(state).await?.without(|node| seat.has_found(node)))
}

pub async fn inspect(
    state: &StateDir,
    settings: &Settings,
    tree: &LocalTree,
    share: &Checkpoint,
) -> Result<Result<Inspection, String>> {
    let (ledger, memory) = (state.ledger(), SurveyMemory::default());
    SurveyContext { tree, rules: Rules::of(settings), ledger: &ledger, memory: &memory }
        .inspect_share(share)
        .await
}

pub fn offer<'a>(
    fingerprint: Digest,
    members: impl Iterator<Item = &'a Node>,
    listed: BTreeSet<String>,
) -> Offer {
    let leaves = members.filter(|node| node.kind != NodeKind::Directory);
    let files = leaves.map(|node| (node.path.clone(), node.stamp.size)).collect();
    Offer { fingerprint, files, listed, unchecked: None, is_closed: false, has_finished: false }
}

/// A file in the checkpoint's folder that is not as it was pinned. One that rotation has taken is no news.
fn news(tree: &LocalTree, pinned: &Checkpoint) -> Option<RelPath> {
    let is_pinned = |node: &Node| {
        let index = pinned.members.binary_search_by(|member| member.path.cmp(&node.path));
        index.is_ok_and(|index| pinned.members[index].stamp.is_same_write(node.stamp))
    };
    let now = shares::find(tree, pinned.layout, &pinned.name)?;
    let written = now.files().find(|node| !is_pinned(node) && !files::is_log(node));
    written.map(|node| &node.path).or(now.debris.first()).cloned()
}

/// Weights that are as they were committed; or with no weights, any file if all are.
fn still_old<'a>(share: &'a Checkpoint, state: &StateDir) -> Option<&'a Node> {
    let ledger = state.ledger();
    let is_old = |node: &&Node| ledger.content(&node.path, node.stamp).is_some();
    files::weights(&share.members)
        .find(is_old)
        .or(share.files().next().filter(|_| ledger.vouches_for(&share.members)))
}

/// Fails as `Changed` if the save has gone on, or has begun again.
pub async fn check_unchanged(state: &Arc<StateDir>, seat: &Seat, pinned: &Checkpoint) -> Result<()> {
    check_unchanged_in(&written_since(state, seat).await?, pinned)
}

pub fn check_unchanged_in(tree: &LocalTree, pinned: &Checkpoint) -> Result<()> {
    match news(tree, pinned) {
        Some(path) => Err(Error::new(Kind::Changed, format!("{path:?} was written during the upload"))),
        None => Ok(()),
    }
}

impl Share {
    /// Brings `kept` up to the directory, and says what it allows.
    pub async fn answer(
        kept: &mut Option<Self>,
        call: &Call,
        (state, settings, tree): (&StateDir, &Settings, &LocalTree),
        trainer: Trainer,
    ) -> Result<Answer> {
        let has_later = shares::has_later(tree, &call.name);
        let is_closed = trainer.exited.is_some() || has_later;
        let lacking = |why: String| Ok(if is_closed { Answer::Passed(why) } else { Answer::Waiting(why) });
        let Some(layout) = Layout::chosen(settings.layout).or(Layout::named(&call.layout)) else {
            return Ok(Answer::Passed(format!(
                "it does not know the layout {:?}; give it the same `layout`",
                call.layout
            )));
        };
        let found =
            shares::find(tree, layout, &call.name).map(|share| Checkpoint { step: call.step, ..share });
        let stands = |share: &Self| match share.is_settled {
            true => {
                share.pinned.checkpoint.name == call.name && news(tree, &share.pinned.checkpoint).is_none()
            }
            false => found.as_ref().is_some_and(|now| now.fingerprint() == share.pinned.fingerprint),
        };
        let share = match (kept.take().filter(stands), found) {
            (Some(share), _) => kept.insert(share),
            (None, None) => return lacking("it has no file of it; if it never saves, set --savers".into()),
            (None, Some(Checkpoint { status: Status::Incomplete(fault), .. })) => return lacking(fault),
            (None, Some(ref found)) if let Some(old) = still_old(found, state).filter(|_| call.is_resave) => {
                return lacking(format!("it is being saved again, and {:?} is still the old one", old.path));
            }
            (None, Some(found))
                if let Some(fault) = shares::lacks_usual(tree, &found).filter(|_| !trainer.has_finished) =>
            {
                return lacking(fault);
            }
            (None, Some(found)) => {
                let pinned = match Pinned::hold(state, found).await? {
                    Hold::Pinned(pinned) => Arc::new(pinned),
                    Hold::Busy(why) => return Ok(Answer::Waiting(why)),
                };
                let inspection = match inspect(state, settings, tree, &pinned.checkpoint).await? {
                    Ok(inspection) => inspection,
                    Err(flaw) => return lacking(flaw),
                };
                pinned.outwait_clock().await;
                let share =
                    kept.insert(Self { pinned, inspection, since: Instant::now(), is_settled: false });
                if !has_later {
                    return Ok(Answer::Settling);
                }
                share
            }
        };
        let Pinned { checkpoint, fingerprint, .. } = &*share.pinned;
        let changed = last_change(checkpoint);
        let age = if has_later && changed >= trainer.watched_ns {
            time::known_age(changed)
        } else {
            Duration::ZERO
        };
        share.is_settled |= share.since.elapsed().max(age) >= settings.settle;
        if !share.is_settled {
            return Ok(Answer::Settling);
        }
        let closed =
            trainer.closed.filter(|(seen, _)| *seen == changed).map_or(share.since, |(_, since)| since);
        let quiet = closed.min(share.since).elapsed().max(age);
        let may_be_cut = trainer.distrusted.is_some_and(|since| quiet < since.elapsed() + settings.settle);
        Ok(Answer::Offers(Offer {
            unchecked: may_be_cut.then(|| share.inspection.unchecked.clone()),
            is_closed,
            has_finished: trainer.has_finished,
            ..offer(*fingerprint, checkpoint.members.iter(), share.inspection.listed.clone())
        }))
    }
}

pub struct Errand {
    pub transfer: Transfer,
    pub state: Arc<StateDir>,
    pub seat: Arc<Seat>,
    pub pinned: Arc<Pinned>,
    pub call: Call,
    pub order: Order,
    pub journal: Arc<Journal>,
}

impl Errand {
    pub async fn deliver(self) -> Result<Delivery> {
        let Self { transfer, state, seat, pinned, call, order, journal } = self;
        let is_ours = |node: &Node| order.is_sent_by(seat.rank, &node.path);
        let uploader = Uploader::new(&transfer);
        let upload = Upload::plan_share(&transfer, pinned.clone(), call.id, order.may_go_plain, is_ours);
        let twins: Vec<_> = pinned.checkpoint.files().filter(|node| !is_ours(node)).cloned().collect();
        let hashes = twins.clone().into_iter().map(|node| {
            let (pinned, block_size) =
                (pinned.clone(), digest::block_size_for(node.stamp.size, transfer.part_size));
            blocking(move || Ok(pinned.open(&node)?.checksums(block_size)?.identity()))
        });
        let (manifest, identities) =
            try_join(upload.send(&transfer, &uploader, journal), transfer.each(hashes)).await?;
        check_unchanged(&state, &seat, &pinned.checkpoint).await?;
        let stamps: BTreeMap<_, _> =
            pinned.checkpoint.members.iter().map(|node| (&node.path, node.stamp)).collect();
        let mut held = Held::new(&manifest, |path| stamps.get(path).copied());
        for (node, identity) in twins.iter().zip(&identities) {
            let known =
                HeldPath { stamp: node.stamp, content: Some(*identity), state: false, outside: false };
            held.paths.insert(node.path.clone(), known);
        }
        let noted = state
            .record(|ledger| ledger.seat.iter_mut().for_each(|seat| seat.delivered = Some(held.clone())));
        noted.await.unwrap_or_else(|error| tracing::warn!("{error}"));
        let twins = twins.into_iter().map(|node| node.path).zip(identities).collect();
        Ok(Delivery { fingerprint: pinned.fingerprint, entries: manifest.entries, twins })
    }
}
