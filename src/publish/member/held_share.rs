//! One node's share of a called checkpoint. It has no signal of its own, so it is offered once its files are closed, whole
//! and unchanged for `settle`, and the trainer holds no `.lock` over them.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;

use super::own_files::{NoteHistory, OwnNotes};
use crate::disk::ledger::Ledger;
use crate::disk::state_dir::StateDir;
use crate::error::Result;
use crate::layout::save_names::{Reach, SaveNames};
use crate::layout::shares::Inspection;
use crate::layout::{
    Checkpoint, EarlierShares, FIRST_SAVE, LONG_REST, Layout, LocalTree, ShareLikeness, SizeDoubt, Tree,
    files,
};
use crate::model::evidence::Evidence;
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
    /// The last change in the directory, and since when we have seen no other while we are to stop.
    still: Option<(Option<i64>, Instant)>,
    pub earlier: EarlierShares,
    pub history: NoteHistory,
}

/// `None` if this node does not know the layout.
pub fn names_in(setup: &Setup, call: &Call) -> Option<SaveNames> {
    let layout = Layout::chosen(setup.settings().layout).or(Layout::named(&call.layout))?;
    let reach = if call.is_beside { Reach::Folder } else { Reach::Run };
    Some(SaveNames::new(layout, &call.name, &call.parts, reach, &setup.state.ledger()))
}

/// How long the trainer is known to have lived after a save that has been seen closed for `quiet`. Beside a plain
/// sidecar only a log shows that.
fn outlived(trainer: TrainerFacts, tree: &LocalTree, changed_ns: i64, quiet: Duration) -> Duration {
    match (trainer.state, trainer.in_danger_since.or(trainer.ended_at)) {
        (_, Some(gone)) => quiet.saturating_sub(gone.elapsed()),
        (TrainerState::Running, _) => quiet,
        _ => {
            let logged_ns =
                tree.nodes().iter().filter(|node| files::is_log(node)).map(|log| log.changed_ns).max();
            let after_ns = logged_ns.map_or(0, |logged_ns| logged_ns.saturating_sub(changed_ns));
            Duration::from_nanos(after_ns.max(0) as u64).min(quiet)
        }
    }
}

struct HeldShare {
    pinned: Arc<Pinned>,
    inspection: Inspection,
    notes: OwnNotes,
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

    pub fn notes(&self) -> OwnNotes {
        self.held.as_ref().map(|held| held.notes.clone()).unwrap_or_default()
    }

    pub fn let_go(&mut self) {
        self.held = None;
    }

    /// A call that only reviews a commit leaves its share held.
    pub fn let_go_if_committed(&mut self, ledger: &Ledger) {
        self.held.take_if(|held| ledger.is_synced(&held.pinned.checkpoint.members));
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

    /// Whether the trainer has run on for minutes since the latest save.
    pub fn has_rested(&self, trainer: TrainerFacts, tree: &LocalTree) -> bool {
        self.closed
            .is_some_and(|(changed, since)| outlived(trainer, tree, changed, since.elapsed()) >= LONG_REST)
    }

    /// Nobody tells a plain sidecar that its trainer is gone. A directory that stands still after we have been told to
    /// stop is the only sign, and without it this node and the leader would wait for each other for ever.
    fn has_stood_still(&mut self, setup: &Setup, tree: &LocalTree) -> bool {
        if !setup.hurry.is_cancelled() || setup.trainer.state().is_yet_to_exit() {
            return false;
        }
        let changed = tree.nodes().iter().map(|node| node.changed_ns).max();
        self.still.take_if(|(seen, _)| *seen != changed);
        self.still.get_or_insert((changed, Instant::now())).1.elapsed() >= setup.settings().node_patience()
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
        let Some(names) = names_in(setup, call) else {
            return Ok(Answer::Passed(format!(
                "it does not know the layout {:?}; give it the same `layout`",
                call.layout
            )));
        };
        self.earlier.note(tree, &names);
        let has_later = names.has_later(tree);
        let is_closed = trainer.ended_at.is_some() || has_later || self.has_stood_still(setup, tree);
        let has_finished = trainer.state == TrainerState::Ended(Ending::Succeeded);
        let lacking = |why: String| Ok(if is_closed { Answer::Passed(why) } else { Answer::Waiting(why) });
        let has_no_part = || (call.is_beside && !self.earlier.has_any(&names)).then(|| names.nothing());
        let found =
            names.find(tree).or_else(has_no_part).map(|share| Checkpoint { step: call.step, ..share });
        // The leader judges a share that a crash may have cut short, by what the other nodes hold.
        let now = inspector.circumstances(tree, TrainerFacts::default());
        self.held.take_if(|HeldShare { pinned, overwrites, .. }| match overwrites {
            Some(_) => {
                pinned.checkpoint.name != call.name
                    || call.is_resave && still_old(&pinned.checkpoint, &setup.state).is_some()
                    || share::check_unchanged(tree, &names, &pinned.checkpoint).is_err()
            }
            None => found.as_ref().is_none_or(|found| found.fingerprint() != pinned.fingerprint),
        });
        let held = match (&mut self.held, found) {
            (Some(held), _) => held,
            (None, None) => return lacking("it has no file of it; if it never saves, set --savers".into()),
            (vacant, Some(found)) => {
                let deleted = || self.earlier.is_being_deleted(&found).filter(|_| has_later);
                let gap = || self.earlier.lacks(&found).filter(|_| !has_finished);
                if let Some(fault) = shortfall(&found, &now, call, &setup.state).or_else(gap).or_else(deleted)
                {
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
                let held = vacant.insert(HeldShare {
                    pinned,
                    inspection,
                    notes: OwnNotes::new(),
                    since: Instant::now(),
                    overwrites: None,
                });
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
            self.history.choose(setup, tree, checkpoint, &mut held.notes);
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
        let outlived = outlived(trainer, tree, changed, quiet);
        let has_outlived = outlived >= settle;
        let is_over = has_finished || call.is_vouched && !trainer.state.may_be_killed();
        let likeness = self.earlier.likeness(checkpoint, &held.inspection.unproven, has_outlived);
        let has_gap = matches!(likeness, ShareLikeness::Doubt(SizeDoubt::Smaller(_))) && !has_later;
        let evidence = match likeness {
            _ if has_later => Evidence::Succession,
            ShareLikeness::Alike => Evidence::Precedent,
            ShareLikeness::Doubt(SizeDoubt::Smaller(why)) => Evidence::Lacking(why),
            _ if outlived >= LONG_REST => Evidence::LongRest,
            _ if is_over => Evidence::CleanEnd,
            ShareLikeness::Doubt(SizeDoubt::Other(why)) => Evidence::Lacking(why),
            ShareLikeness::First => Evidence::Lacking(FIRST_SAVE.into()),
        };
        Ok(Answer::Offers(Offer {
            has_outlived,
            is_closed,
            evidence,
            has_gap,
            may_write_on: trainer.state.is_yet_to_exit(),
            has_finished,
            overwrites: held.overwrites.clone().unwrap_or_default(),
            ..share::offer(held.pinned.fingerprint, checkpoint, held.inspection.clone())
        }))
    }
}

/// What the listing alone shows to be wrong with the share.
fn shortfall(found: &Checkpoint, now: &Circumstances, call: &Call, state: &StateDir) -> Option<String> {
    if let Readiness::Incomplete(why) = completeness::check(found, now, Observed::default()) {
        return Some(why);
    }
    if call.is_resave {
        let old = still_old(found, state)?;
        return Some(format!("it is being saved again, and {:?} is still the old one", old.path));
    }
    let new = rewritten(found, &now.ledger).filter(|_| call.is_review)?;
    Some(format!("{:?} has been saved again, and the leader's files have not", new.path))
}

/// Weights that this node has committed in this generation, and written anew since.
pub fn rewritten<'a>(share: &'a Checkpoint, ledger: &Ledger) -> Option<&'a Node> {
    let is_own = |path: &RelPath| ledger.membership.as_ref().is_some_and(|own| !own.found.contains_key(path));
    files::weights(&share.members).find(|node| {
        is_own(&node.path)
            && ledger.known(&node.path).is_some()
            && ledger.content(&node.path, node.stamp).is_none()
    })
}
