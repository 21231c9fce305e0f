//! Lists what must be out of the trainer's sight before it resumes. It changes nothing.

use std::collections::BTreeSet;

use super::{Setup, vet};
use crate::disk::ledger::Ledger;
use crate::disk::watched;
use crate::install::Expendable;
use crate::layout::{Checkpoint, Layout, LocalTree, Survey, Tree, files};
use crate::model::keys;
use crate::model::node::Node;
use crate::model::path::RelPath;

/// Whether a checkpoint can stay where it is: it is whole, or is not the save after the current one.
pub fn is_at_rest(survey: &Survey) -> impl Fn(&Checkpoint) -> bool {
    let current = survey.current();
    move |checkpoint| {
        let is_rival =
            current.is_some_and(|current| current.layout.are_rivals(&current.name, &checkpoint.name));
        !is_rival
            && (checkpoint.is_complete()
                || current.is_some_and(|current| checkpoint.step.is_none() || checkpoint.step < current.step))
    }
}

pub fn state_files(tree: &LocalTree, survey: &Survey) -> impl Iterator<Item = RelPath> + use<> {
    let fixed = tree.nodes().iter().map(|node| &node.path).filter(|path| Layout::is_state(path));
    fixed.chain(survey.pointers()).cloned().collect::<BTreeSet<_>>().into_iter()
}

/// The files of the checkpoints that do not stay, and what a dead trainer left with them.
pub fn leftovers(
    tree: &LocalTree,
    survey: &Survey,
    ledger: &Ledger,
    stays: impl Fn(&Checkpoint) -> bool,
) -> Vec<RelPath> {
    let is_training = |node: &&Node| {
        !survey.layout.is_some_and(Layout::is_snapshot)
            || files::holds_more_than_notes([*node])
            || ledger.known(&node.path).is_some()
    };
    let going = survey.checkpoints.iter().filter(|checkpoint| !stays(checkpoint));
    let mut paths = Vec::new();
    for checkpoint in going {
        let members = checkpoint.members.iter().filter(is_training).map(|node| &node.path);
        paths.extend(members.chain(&checkpoint.debris).cloned());
    }
    // An emptied `checkpoint-1` would still be resumed from.
    let folders = paths
        .iter()
        .filter_map(|path| path.ancestors().last())
        .filter(|_| survey.layout.is_some_and(Layout::is_snapshot));
    let is_numbered = |folder: &RelPath| folder.file_name().ends_with(|c: char| c.is_ascii_digit());
    let numbered: BTreeSet<_> = folders.filter(is_numbered).collect();
    paths.splice(..0, numbered);
    // Coach trusts TensorFlow's state file over its own, and that may name what has just gone.
    let tensorflow_state =
        Layout::Tensorflow.state_path().filter(|_| survey.layout == Some(Layout::Coach) && !paths.is_empty());
    paths.extend(
        tensorflow_state
            .into_iter()
            .chain([keys::LOCK])
            .filter_map(|path| Some(tree.file(path)?.path.clone())),
    );
    paths
}

/// The data of the saves that a trainer left unfinished while we watched it.
pub fn half_saves(setup: &Setup, tree: &LocalTree, survey: &Survey) -> Expendable {
    let (ledger, Some(watched)) = (setup.state.ledger(), watched::span(&setup.state)) else {
        return Expendable::new();
    };
    let has_ended =
        |save: &Checkpoint| save.is_complete() && (save.is_signalled || vet::was_seen(save, &ledger));
    let mut files = Vec::new();
    for save in survey.checkpoints.iter().filter(|save| !has_ended(save)) {
        let drafts = save.debris.iter().filter_map(|path| tree.file(path.as_str()));
        let is_data = |node: &&Node| match save.layout.is_snapshot() {
            true => files::is_weights(node),
            false => files::holds_more_than_notes([*node]),
        };
        files.extend(save.files().chain(drafts).filter(is_data));
    }
    // One node's share is never a whole save.
    files.extend(files::weights(tree.nodes()).filter(|_| setup.repo.settings.has_shares()));
    files.retain(|node| {
        watched.contains(&node.stamp.ctime_ns) && ledger.content(&node.path, node.stamp).is_none()
    });
    files.into_iter().map(|node| (node.path.clone(), node.stamp)).collect()
}
