//! Lists what must be out of the trainer's sight before it resumes. It changes nothing.

use std::cell::LazyCell;
use std::collections::BTreeSet;

use crate::config::Place;
use crate::disk::ledger::{Held, Ledger};
use crate::disk::{self, watched};
use crate::install::Expendable;
use crate::layout::{
    Checkpoint, Layout, LocalTree, Series, Status, Survey, Tree, family, files, is_report, save_names, shares,
};
use crate::model::keys;
use crate::model::node::Node;
use crate::model::path::RelPath;
use crate::publish::find::completeness;
use crate::publish::find::inspector::Inspected;
use crate::publish::job;
use crate::publish::setup::Setup;
use crate::repo::View;

/// Whether a checkpoint can stay where it is: it is whole, or is not the save after the current one of its series.
pub fn is_at_rest(survey: &Survey) -> impl Fn(&Checkpoint) -> bool {
    move |checkpoint| {
        let current = survey.series.iter().find(|series| series.holds(checkpoint)).and_then(Series::current);
        let is_rival =
            current.is_some_and(|current| current.layout.are_rivals(&current.name, &checkpoint.name));
        let is_users = checkpoint.step.is_none() && checkpoint.status == Status::Unconfirmed;
        !is_rival
            && (checkpoint.is_complete()
                || is_users
                || current.is_some_and(|current| checkpoint.step.is_none() || checkpoint.step < current.step))
    }
}

pub fn state_files<'a>(tree: &LocalTree, series: impl IntoIterator<Item = &'a Series>) -> Vec<RelPath> {
    let fixed = tree.nodes().iter().map(|node| &node.path).filter(|path| Layout::is_state(path)).cloned();
    let pointers = |series: &'a Series| {
        // The user's own pointer may be a link, which the commit that is restored may not have had yet.
        let own = series.checkpoints.iter().flat_map(|checkpoint| checkpoint.habits.pointers.keys());
        series.pointers().chain(own.filter(|path| tree.node(path.as_str()).is_some())).cloned()
    };
    Vec::from_iter(fixed.chain(series.into_iter().flat_map(pointers)).collect::<BTreeSet<_>>())
}

/// The files of the checkpoints that do not stay, and what a dead trainer left with them.
pub fn of(
    tree: &LocalTree,
    survey: &Survey,
    ledger: &Ledger,
    stays: impl Fn(&Checkpoint) -> bool,
) -> Vec<RelPath> {
    let committed = ledger.held.iter().flat_map(|held| held.paths.keys());
    let saved_kinds: LazyCell<BTreeSet<_>, _> =
        LazyCell::new(|| committed.map(|path| family(path.as_str())).collect());
    let with_weights = LazyCell::new(|| {
        let committed: Vec<_> = ledger.held.iter().flat_map(Held::files).collect();
        BTreeSet::from_iter(files::numbered_as_weights(&committed).map(|node| family(node.path.as_str())))
    });
    let is_training = |node: &&Node| {
        !survey.layout().is_some_and(Layout::is_snapshot)
            || files::holds_more_than_notes([*node])
            || ledger.known(&node.path).is_some()
            || with_weights.contains(&family(node.path.as_str()))
            || save_names::any_save_of(&node.path).is_some()
                && saved_kinds.contains(&family(node.path.as_str()))
    };
    let going = survey.checkpoints().filter(|checkpoint| !stays(checkpoint));
    let mut paths = Vec::new();
    for checkpoint in going {
        // The fixed names around a numbered save include the user's own files.
        let is_own =
            |node: &&Node| checkpoint.layout != Layout::Numbered || !checkpoint.shared.contains(&node.path);
        let members = checkpoint.members.iter().filter(is_training).filter(is_own).map(|node| &node.path);
        paths.extend(members.chain(&checkpoint.debris).cloned());
    }
    // An emptied `checkpoint-1` would still be resumed from.
    let folders = paths
        .iter()
        .filter_map(|path| path.ancestors().last())
        .filter(|_| survey.layout().is_some_and(Layout::is_snapshot));
    let is_numbered = |folder: &RelPath| folder.file_name().ends_with(|c: char| c.is_ascii_digit());
    let numbered: BTreeSet<_> = folders.filter(is_numbered).collect();
    paths.splice(..0, numbered);
    // So would a folder that the next save had only begun, beside a snapshot that stays.
    let snapshots = survey.checkpoints().filter(|checkpoint| checkpoint.layout.is_snapshot());
    let debris: Vec<_> = snapshots.flat_map(|snapshot| &snapshot.debris).collect();
    let folders: Vec<_> = debris.iter().filter(|path| tree.file(path.as_str()).is_none()).collect();
    let is_begun = |path: &&&RelPath| folders.iter().any(|folder| path.is_at_or_inside(folder.as_str()));
    paths.splice(..0, debris.iter().filter(is_begun).copied().cloned());
    // Or a note that bears the number of weights which never came.
    for snapshot in survey.checkpoints().filter(|found| found.layout.is_snapshot() && stays(found)) {
        let paired: BTreeSet<_> =
            files::numbered_as_weights(&snapshot.members).map(|node| &node.path).collect();
        let is_opening = |node: &&Node| {
            !paired.contains(&node.path)
                && ledger.known(&node.path).is_none()
                && !is_report(node.path.as_str())
                && !files::is_log(node)
                && with_weights.contains(&family(node.path.as_str()))
        };
        paths.extend(snapshot.files().filter(is_opening).map(|node| node.path.clone()));
    }
    let outdated = survey.layout().and_then(Layout::second_state_path).filter(|_| !paths.is_empty());
    paths.extend(
        outdated.into_iter().chain([keys::LOCK]).filter_map(|path| Some(tree.file(path)?.path.clone())),
    );
    paths
}

/// The data of the saves that a trainer left unfinished while we watched it.
pub fn half_saves(setup: &Setup, tree: &LocalTree, survey: &Survey) -> Expendable {
    let (ledger, Some(watched)) = (setup.state.ledger(), disk::in_place(|| watched::span(&setup.state)))
    else {
        return Expendable::new();
    };
    let has_ended = |save: &Checkpoint| {
        save.is_complete() && (save.evidence.confirms() || completeness::was_seen(save, &ledger))
    };
    let mut files = Vec::new();
    for save in survey.checkpoints().filter(|save| !has_ended(save)) {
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

/// What must go where there is no commit. Inputs, such as pretrained weights, stay.
pub fn uncommitted_shares(
    setup: &Setup,
    view: &View,
    Inspected { tree, survey, .. }: &Inspected,
) -> Vec<RelPath> {
    let ledger = &setup.state.ledger();
    let was_here = |node: &Node| ledger.membership.is_none() || ledger.was_at_barrier(node);
    let may_be_input = |checkpoint: &&Checkpoint| checkpoint.step.is_none() && ledger.base().is_none();
    let is_input = |checkpoint: &Checkpoint| may_be_input(&checkpoint) && checkpoint.files().all(was_here);
    let mut aside = of(tree, survey, ledger, is_input);
    // A share of no known layout makes one snapshot with the inputs beside it.
    let snapshots = survey.checkpoints().filter(may_be_input).filter(|found| found.layout.is_snapshot());
    let inputs = snapshots.flat_map(Checkpoint::files).filter(|node| was_here(node));
    let kept: BTreeSet<_> =
        inputs.flat_map(|node| node.path.ancestors().chain([node.path.clone()])).collect();
    aside.retain(|path| !kept.contains(path));
    aside.extend(
        state_files(tree, &survey.series).into_iter().filter(|_| !survey.checkpoints().any(is_input)),
    );
    // On a job's first start, the leader has made sure by itself that it holds no earlier training.
    let is_checked =
        |place: Place| ledger.membership.is_none() && job::leader_of(Some(&view.head), place) == place.rank;
    if setup
        .settings()
        .place
        .is_some_and(|place| place.savers > 1 && place.rank < place.savers && !is_checked(place))
    {
        aside.splice(..0, shares::named_folders(tree, was_here));
        let remnants = shares::remnants(tree, &aside, was_here);
        aside.splice(..0, remnants);
    }
    aside
}
