//! One look at a directory, by the rules that a publisher would apply. It changes nothing.

use std::path::Path;
use std::sync::Arc;

use super::attach::is_attachment;
use super::pin::{Hold, Pinned};
use super::vet::{self, Lens};
use crate::config::{Settings, SideFiles};
use crate::disk::state_dir::StateDir;
use crate::error::Result;
use crate::install::Selection;
use crate::layout::{LocalTree, Rules, Survey, Tree, files};
use crate::model::node::Node;
use crate::model::time;

pub async fn explain(state: &Arc<StateDir>, settings: &Settings) -> Result<(LocalTree, Survey)> {
    let ledger = state.ledger();
    let rules = Rules::by_ledger(settings, &ledger);
    let lens = Lens::new(rules, Arc::new(settings.clone()));
    let (tree, mut survey) = vet::look(state, &lens).await?;
    for checkpoint in survey.checkpoints.iter_mut().filter(|checkpoint| checkpoint.is_complete()) {
        let is_fresh = checkpoint.nodes().any(|node| time::known_age(node.changed_ns) < settings.settle);
        let is_known = vet::was_seen(checkpoint, &ledger) || ledger.vouches_for(&checkpoint.members);
        if let Hold::Busy(reason) = Pinned::hold(state, checkpoint.clone()).await? {
            checkpoint.mark_incomplete(reason);
        } else if checkpoint.needs_quiet && is_fresh && !is_known {
            checkpoint.mark_incomplete(checkpoint.unsettled(settings.settle));
        }
    }
    survey.elect(rules.since_ns);
    Ok((tree, survey))
}

/// The files that travel by themselves under these settings.
pub fn side_files<'a>(
    tree: &'a LocalTree,
    survey: &Survey,
    settings: &Settings,
    root: &Path,
) -> Vec<&'a Node> {
    let mut nodes = match settings.side_files {
        SideFiles::Off => Vec::new(),
        _ if settings.has_checkpoints() => survey.side_files(tree),
        _ => tree.nodes().iter().filter(|node| files::may_travel_alone(node)).collect(),
    };
    let selection = Selection::of(settings);
    nodes.retain(|node| selection.wants(&node.path) && !is_attachment(&node.path, &settings.attach, root));
    nodes
}
