//! One node's share of a called checkpoint. It has no signal of its own, so it is offered once its files are closed, whole
//! and unchanged for `settle`, and the trainer holds no `.lock` over them.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;

use crate::disk::state_dir::StateDir;
use crate::error::Result;
use crate::layout::shares::{self, Inspection};
use crate::layout::{Checkpoint, Layout, LocalTree, files};
use crate::model::node::Node;
use crate::model::path::RelPath;
use crate::model::share::{Answer, Offer};
use crate::model::team::Call;
use crate::model::time;
use crate::publish::find::completeness::{self, Circumstances, Observed, Readiness};
use crate::publish::find::inspector::Inspector;
use crate::publish::find::pin::Pinned;
use crate::publish::find::share;
use crate::publish::send::write_once;
use crate::publish::setup::Setup;
use crate::publish::trainer::{Ending, TrainerFacts, TrainerState};

/// The share that was last asked for, and what has been seen of the latest save.
#[derive(Default)]
pub struct ShareWatch {
    held: Option<HeldShare>,
    /// The last change to the latest save, and since when that has been seen with no file open.
    closed: Option<(i64, Instant)>,
}

struct HeldShare {
    pinned: Arc<Pinned>,
    inspection: Inspection,
    /// When it was first seen as it is pinned.
    since: Instant,
    /// Once it is complete: its write-once files whose keys hold other bytes.
    overwrites: Option<Vec<RelPath>>,
}

fn last_change(save: &Checkpoint) -> i64 {
    save.members.iter().map(|node| node.changed_ns).max().unwrap_or(0)
}

/// Weights that are as they were committed; or with no weights, any file if all are.
fn still_old<'a>(share: &'a Checkpoint, state: &StateDir) -> Option<&'a Node> {
    let ledger = state.ledger();
    let is_old = |node: &&Node| ledger.content(&node.path, node.stamp).is_some();
    files::weights(&share.members)
        .find(is_old)
        .or(share.files().next().filter(|_| ledger.is_synced(&share.members)))
}

impl ShareWatch {
    pub fn pinned(&self) -> Option<&Arc<Pinned>> {
        self.held.as_ref().map(|held| &held.pinned)
    }

    pub fn let_go(&mut self) {
        self.held = None;
    }

    /// A kill closes files and leaves their times, so those do not show how long a save has been over.
    pub async fn note_closed(&mut self, state: &StateDir, save: Checkpoint) -> Result<()> {
        let changed = last_change(&save);
        if self.closed.is_none_or(|(seen, _)| seen != changed) {
            let is_closed = Pinned::hold(state, save).await?.open_for_writing.is_none();
            self.closed = is_closed.then(|| (changed, Instant::now()));
        }
        Ok(())
    }

    /// Brings the share up to the directory, and says what it allows.
    pub async fn answer(
        &mut self,
        setup: &Setup,
        inspector: &Inspector,
        call: &Call,
        tree: &LocalTree,
    ) -> Result<Answer> {
        let (trainer, settle) = (setup.trainer.facts(), setup.settings().settle);
        let has_later = shares::has_later(tree, &call.name);
        let (is_closed, has_finished) = (
            trainer.ended_at.is_some() || has_later,
            trainer.state == TrainerState::Ended(Ending::Succeeded),
        );
        let lacking = |why: String| Ok(if is_closed { Answer::Passed(why) } else { Answer::Waiting(why) });
        let Some(layout) = Layout::chosen(setup.settings().layout).or(Layout::named(&call.layout)) else {
            return Ok(Answer::Passed(format!(
                "it does not know the layout {:?}; give it the same `layout`",
                call.layout
            )));
        };
        let found =
            shares::find(tree, layout, &call.name).map(|share| Checkpoint { step: call.step, ..share });
        // The leader judges a share that a crash may have cut short, by what the other nodes hold.
        let now = inspector.circumstances(tree, TrainerFacts::default());
        self.held.take_if(|HeldShare { pinned, overwrites, .. }| match overwrites {
            Some(_) => {
                pinned.checkpoint.name != call.name
                    || share::check_unchanged(tree, &pinned.checkpoint).is_err()
            }
            None => found.as_ref().is_none_or(|found| found.fingerprint() != pinned.fingerprint),
        });
        let held = match (&mut self.held, found) {
            (Some(held), _) => held,
            (None, None) => return lacking("it has no file of it; if it never saves, set --savers".into()),
            (vacant, Some(found)) => {
                if let Some(fault) = shortfall(&found, &now, call, (&setup.state, tree), has_finished) {
                    // A lock that a later save has raised goes again.
                    return if now.lock.is_some() && trainer.ended_at.is_none() {
                        Ok(Answer::Waiting(fault))
                    } else {
                        lacking(fault)
                    };
                }
                let pinned = Arc::new(Pinned::hold(&setup.state, found).await?);
                if let Readiness::Incomplete(why) =
                    completeness::check(&pinned.checkpoint, &now, pinned.observed(Duration::ZERO))
                {
                    return Ok(Answer::Waiting(why));
                }
                let inspection = match share::inspect(setup, tree, &pinned.checkpoint).await? {
                    Ok(inspection) => inspection,
                    Err(flaw) => return lacking(flaw),
                };
                pinned.await_next_tick().await;
                let held =
                    vacant.insert(HeldShare { pinned, inspection, since: Instant::now(), overwrites: None });
                if !has_later {
                    return Ok(Answer::Settling);
                }
                held
            }
        };
        let (checkpoint, changed) = (&held.pinned.checkpoint, last_change(&held.pinned.checkpoint));
        // Of a write before this process began, it cannot know how soon afterwards the trainer died.
        let age = if has_later && changed >= inspector.rules.since_ns {
            time::known_age(changed)
        } else {
            Duration::ZERO
        };
        if held.overwrites.is_none() {
            match completeness::check(checkpoint, &now, held.pinned.observed(held.since.elapsed().max(age))) {
                Readiness::Complete => {
                    held.overwrites = Some(write_once::overwrites(&setup.repo, &held.pinned, |_| true).await?)
                }
                Readiness::Settling(..) => return Ok(Answer::Settling),
                other => return Ok(Answer::Waiting(other.reason().unwrap_or_default())),
            }
        }
        let closed = self.closed.filter(|(seen, _)| *seen == changed).map_or(held.since, |(_, since)| since);
        let quiet = closed.min(held.since).elapsed().max(age);
        let may_be_cut = trainer.in_danger_since.is_some_and(|since| quiet < since.elapsed() + settle);
        Ok(Answer::Offers(Offer {
            unchecked: may_be_cut.then(|| held.inspection.unchecked.clone()),
            is_closed,
            has_ended_share: has_later || shares::has_earlier(tree, &call.name),
            has_finished,
            overwrites: held.overwrites.clone().unwrap_or_default(),
            ..share::offer(held.pinned.fingerprint, checkpoint, held.inspection.listed.clone())
        }))
    }
}

/// What the listing alone shows to be wrong with the share.
fn shortfall(
    found: &Checkpoint,
    now: &Circumstances,
    call: &Call,
    (state, tree): (&StateDir, &LocalTree),
    has_finished: bool,
) -> Option<String> {
    if let Readiness::Incomplete(why) = completeness::check(found, now, Observed::default()) {
        return Some(why);
    }
    let old = still_old(found, state).filter(|_| call.is_resave);
    let old = old.map(|old| format!("it is being saved again, and {:?} is still the old one", old.path));
    old.or_else(|| shares::lacks_usual(tree, found).filter(|_| !has_finished))
}
