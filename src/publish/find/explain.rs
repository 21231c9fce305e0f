//! Single looks at a directory, by the rules that a publisher would apply. They change nothing and send no request.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use super::inspector::{Inspected, Inspector};
use super::pin::Pinned;
use super::{attach, completeness};
use crate::config::{Settings, SideFiles};
use crate::disk::state_dir::StateDir;
use crate::error::{Kind, Result, Tolerate};
use crate::install::Selection;
use crate::layout::{self, LocalTree, Rules, Series, Survey, SurveyContext, SurveyMemory, Tree, files};
use crate::model::head::Head;
use crate::model::node::Node;
use crate::model::start::StartKind;
use crate::publish::setup::Setup;
use crate::publish::trainer::TrainerFacts;

/// Each checkpoint that is not ready is marked with the reason that `completeness::check` gives.
pub async fn explain(state: &Arc<StateDir>, settings: &Settings) -> Result<(LocalTree, Survey)> {
    let ledger = state.ledger();
    let mut inspector = Inspector::new(state, Arc::new(settings.clone()), StartKind::Restart, &ledger);
    inspector.rules = Rules::by_ledger(settings, &ledger);
    let Inspected { tree, mut survey, circumstances } = inspector.look(TrainerFacts::default()).await?;
    for checkpoint in survey.checkpoints_mut().filter(|checkpoint| checkpoint.is_complete()) {
        let is_known = ledger.is_synced(&checkpoint.members);
        let unchanged_for = if is_known { Duration::MAX } else { checkpoint.known_age() };
        let pinned = Pinned::hold(state, checkpoint.clone()).await?;
        if let Some(why) =
            completeness::check(checkpoint, &circumstances, pinned.observed(unchanged_for)).reason()
        {
            checkpoint.mark_incomplete(why);
        }
    }
    survey.elect(inspector.rules.since_ns);
    Ok((tree, survey))
}

/// Whether the directory has a checkpoint, whole or not.
pub async fn holds_anything(state: &Arc<StateDir>, settings: &Settings) -> Result<bool> {
    let (tree, ledger) = (LocalTree::scan(state).await?, state.ledger());
    let rules = Rules { insist: true, ..Rules::by_ledger(settings, &ledger) };
    let context = SurveyContext { tree: &tree, rules, ledger: &ledger, memory: &SurveyMemory::default() };
    let survey = layout::survey(context).await.tolerate(Kind::Changed)?;
    Ok(survey.is_none_or(|survey| survey.checkpoints().next().is_some() || survey.trouble().is_some()))
}

/// Whether a publisher that was stopped here since the boot has left a checkpoint that it had not committed.
pub async fn holds_unsent_checkpoint(setup: &Setup) -> bool {
    let ledger = setup.state.ledger();
    if setup.start != StartKind::Restart || !ledger.interrupted {
        return false;
    }
    match setup.inspector(&Head::default()).look(TrainerFacts::default()).await {
        Ok(found) => found
            .survey
            .series
            .iter()
            .filter_map(Series::current)
            .any(|current| !ledger.is_synced(&current.members)),
        Err(error) => error.kind == Kind::Changed,
    }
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
    nodes.retain(|node| {
        selection.wants(&node.path) && !attach::is_attachment(&node.path, &settings.attach, root)
    });
    nodes
}

/// The links beside the checkpoints that travel with them.
pub fn links<'a>(tree: &'a LocalTree, survey: &Survey, settings: &Settings) -> Vec<&'a Node> {
    let (mut links, selection) = (survey.loose_links(tree), Selection::of(settings));
    links.retain(|node| settings.side_files != SideFiles::Off && selection.wants(&node.path));
    links
}
