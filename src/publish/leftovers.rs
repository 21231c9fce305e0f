//! Lists what must be out of the trainer's sight before it resumes. It changes nothing.

use std::collections::BTreeSet;

use crate::disk::ledger::Ledger;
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
