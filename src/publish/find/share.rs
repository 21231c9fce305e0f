//! What one node holds of a checkpoint. After a restart, files left by the previous attempt look like a new save, so each
//! node records what it holds at the barrier and never offers those.

use std::sync::Arc;

use crate::disk::state_dir::StateDir;
use crate::error::{Error, Kind, Result};
use crate::layout::save_names::SaveNames;
use crate::layout::shares::Inspection;
use crate::layout::{Checkpoint, LocalTree, Rules, SurveyContext, SurveyMemory, files};
use crate::model::digest::Digest;
use crate::model::node::{Node, NodeKind};
use crate::model::path::RelPath;
use crate::model::share::Offer;
use crate::publish::setup::Setup;

pub async fn written_since_barrier(state: &Arc<StateDir>) -> Result<LocalTree> {
    let ledger = state.ledger();
    Ok(LocalTree::scan(state).await?.without(|node| ledger.was_at_barrier(node)))
}

/// Checks the structure of the share's files. The inner error says why one of them is not whole.
pub async fn inspect(
    setup: &Setup,
    tree: &LocalTree,
    share: &Checkpoint,
) -> Result<Result<Inspection, String>> {
    let (ledger, memory) = (setup.state.ledger(), SurveyMemory::default());
    SurveyContext { tree, rules: Rules::of(setup.settings()), ledger: &ledger, memory: &memory }
        .inspect_share(share)
        .await
}

pub fn offer(fingerprint: Digest, share: &Checkpoint, Inspection { listed, unproven }: Inspection) -> Offer {
    let leaves = share.members.iter().filter(|node| node.kind != NodeKind::Directory);
    let files = leaves.map(|node| (node.path.clone(), node.stamp.size)).collect();
    Offer {
        fingerprint,
        files,
        listed,
        unproven,
        has_outlived: false,
        is_closed: false,
        evidence: share.evidence.clone(),
        has_gap: false,
        may_write_on: false,
        has_finished: false,
        overwrites: Vec::new(),
    }
}

/// Fails as `Changed` if the save has gone on, or has begun again. `names` are those by which the share was found, so
/// that a part which comes late under a name of its own counts too.
pub fn check_unchanged(tree: &LocalTree, names: &SaveNames, pinned: &Checkpoint) -> Result<()> {
    match news(tree, names, pinned) {
        Some(path) => Err(Error::new(Kind::Changed, format!("{path:?} was written during the upload"))),
        None => Ok(()),
    }
}

/// A file of the checkpoint that is not as it was pinned. One that rotation has taken is no news.
fn news(tree: &LocalTree, names: &SaveNames, pinned: &Checkpoint) -> Option<RelPath> {
    let is_pinned = |node: &Node| {
        let index = pinned.members.binary_search_by(|member| member.path.cmp(&node.path));
        index.is_ok_and(|index| pinned.members[index].stamp.is_same_write(node.stamp))
    };
    let now = names.find(tree)?;
    let written = now.files().find(|node| !is_pinned(node) && !files::is_log(node));
    written.map(|node| &node.path).or(now.debris.first()).cloned()
}
