//! Whether what the leader holds of a checkpoint calls for the other nodes' shares.

use std::sync::Arc;

use super::judge;
use super::outcome::SaveOutcome;
use crate::error::{Error, Kind, Result};
use crate::layout::{Checkpoint, Layout, files, shares};
use crate::model::commit::Standing;
use crate::model::evidence::Evidence;
use crate::model::id::CommitId;
use crate::model::manifest::Manifest;
use crate::model::node::Node;
use crate::model::share::Offer;
use crate::model::team::Call;
use crate::publish::find::pin::Pinned;
use crate::publish::find::{completeness, share};
use crate::publish::send::compare;
use crate::publish::setup::Setup;
use crate::publish::trainer::TrainerState;
use crate::repo::{CommitKind, Writer};

pub enum OwnShare {
    Ends(SaveOutcome),
    /// The leader has only added files to a commit, which has this manifest.
    Amends(Arc<Manifest>),
    Needs(Box<CallToMake>),
}

pub struct CallToMake {
    pub call: Call,
    pub own: Offer,
    /// The unconfirmed commit that has our files already, if the call only asks what has come since.
    pub previous: Option<Arc<Manifest>>,
}

/// `may_have_news` says that an unconfirmed commit of it is worth another call.
pub async fn examine(
    setup: &Setup,
    writer: &Writer,
    pinned: &Pinned,
    kind: CommitKind,
    may_have_news: bool,
) -> Result<OwnShare> {
    let (checkpoint, view, ledger) = (&pinned.checkpoint, writer.view(), setup.state.ledger());
    let ends = |outcome| Ok(OwnShare::Ends(outcome));
    let own = || checkpoint.members.iter().filter(|node| !ledger.was_at_barrier(node));
    if !shares::can_be_shared(checkpoint) {
        return ends(if own().any(files::is_weights) {
            SaveOutcome::Refused(cannot_be_shared(checkpoint))
        } else {
            SaveOutcome::Done
        });
    }
    if !own().any(Node::is_file) {
        return ends(SaveOutcome::Done);
    }
    let namesake =
        compare::namesake(&view, checkpoint).filter(|commit| !writer.inventory.is_suspect(&commit.id));
    let previous = match namesake {
        Some(commit) => writer.inventory.sound_manifest(commit).await?.map(|manifest| manifest.as_of(commit)),
        None if kind != CommitKind::Backlog && judge::is_no_new_save(checkpoint, kind, &ledger, &view) => {
            return ends(SaveOutcome::Done);
        }
        None => None,
    };
    let mut is_resave = false;
    if let Some((commit, previous)) = namesake.zip(previous.as_ref()) {
        let entries = previous.by_path();
        let is_rewritten = |node: &&Node| {
            let entry = entries.get(&node.path).filter(|entry| !entry.shared && !entry.attached);
            // A file that another node sent has that node's mtime.
            let is_known = ledger.was_at_barrier(node) || ledger.content(&node.path, node.stamp).is_some();
            !is_known && entry.is_some_and(|entry| entry.mtime_ns != node.stamp.mtime_ns)
        };
        // In an earlier generation we may have held another rank's files, of a save that got no further.
        let is_other_save = !commit.evidence.confirms()
            && own().any(files::is_weights)
            && !own().any(|node| files::is_weights(node) && entries.contains_key(&node.path));
        is_resave = is_other_save || checkpoint.files().filter(is_rewritten).any(files::is_weights);
        match commit.evidence.doubt() {
            _ if is_resave => {}
            None => return Ok(OwnShare::Amends(previous.clone())),
            Some(_) if may_have_news => {}
            Some(why) if commit.standing == Standing::Pending => {
                return ends(SaveOutcome::Pending(why.into()));
            }
            Some(_) => return ends(SaveOutcome::Done),
        }
        if let Some(fault) =
            completeness::written_after_state(checkpoint, checkpoint.final_files().filter(is_rewritten))
                .filter(|_| is_resave)
        {
            return ends(SaveOutcome::Incomplete(fault));
        }
    }
    let tree = share::written_since_barrier(&setup.state).await?;
    let share = Checkpoint { members: own().cloned().collect(), ..checkpoint.clone() };
    let mut inspection = match share::inspect(setup, &tree, &share).await? {
        Ok(inspection) => inspection,
        Err(flaw) => return ends(SaveOutcome::Incomplete(flaw)),
    };
    let call = Call {
        id: CommitId::unique(),
        name: checkpoint.name.clone(),
        step: checkpoint.step,
        layout: checkpoint.layout.name().into(),
        parts: checkpoint.habits.parts.clone(),
        is_beside: !checkpoint.leads,
        is_vouched: false,
        has_marker: false,
        is_resave,
        is_review: previous.is_some() && !is_resave,
        order: None,
    };
    // A clean end yields to precedent, which after a restart only the commits of all nodes can give.
    let yields = checkpoint.layout == Layout::Numbered && checkpoint.evidence == Evidence::CleanEnd;
    inspection.unproven.retain(|_| yields || !checkpoint.evidence.confirms());
    // It has been left alone for `settle`, so a trainer that still runs has not died in it.
    let has_outlived = setup.trainer.state() == TrainerState::Running;
    let own = Offer { has_outlived, ..share::offer(pinned.fingerprint, &share, inspection) };
    Ok(OwnShare::Needs(Box::new(CallToMake { call, own, previous: previous.filter(|_| !is_resave) })))
}

fn cannot_be_shared(checkpoint: &Checkpoint) -> Error {
    let message = format!(
        "{:?}, of the {} layout, is no numbered folder or group of files, so nothing shows which of the other nodes' files are of the same save",
        checkpoint.name,
        checkpoint.layout.name()
    );
    Error::new(Kind::Usage, message).remedy(
        "if this node saves all of it, set --savers 1; otherwise save each step in a folder of its own",
    )
}
