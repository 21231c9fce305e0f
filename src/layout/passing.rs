//! Takes out of a save's fixed names the files that are no part of it: drafts, and those that keep a pace of their own.
//! The second kind become run files, so no save waits for one, and none is committed with a later version of one.

use super::context::SurveyContext;
use super::fixed_names::Beside;
use super::run_files::{self, GroupKind, Timing};
use super::writes::LEAST_LAP_NS;
use super::{databases, files, names, numbers};
use crate::config::LayoutChoice;
use crate::error::Result;
use crate::model::node::Node;
use crate::model::path::RelPath;
use crate::model::time;

/// Returns each of the two kinds.
pub async fn take(
    context: SurveyContext<'_>,
    beside: Option<&Beside<'_>>,
    nodes: &mut Vec<&Node>,
) -> Result<(Vec<RelPath>, Vec<RelPath>)> {
    let rules = context.rules;
    let is_draft =
        |node: &mut &Node| node.is_file() && names::is_draft(node) && rules.choice != LayoutChoice::Files;
    let drafts = nodes.extract_if(.., is_draft).map(|node| node.path.clone()).collect();
    let files: Vec<_> = nodes.iter().copied().filter(|node| node.is_file() && !files::is_log(node)).collect();
    let databases = files.iter().filter(|node| is_database(node)).map(|node| node.path.clone());
    let open = context.tree.open_for_writing(databases.collect()).await?;
    let all: Vec<_> = files.iter().chain(beside.iter().flat_map(|beside| &beside.weights)).copied().collect();
    let is_usual = |node: &&Node| {
        files::is_weights(node) && !is_database(node) && !numbers::is_occasional(node.path.as_str())
    };
    let weights: Vec<_> = all.iter().copied().filter(is_usual).collect();
    let has_fixed_weights = files.iter().any(is_usual);
    let was_recorded = |node: &Node| {
        context.ledger.run_files.contains_key(&node.path) && (is_database(node) || !files::is_weights(node))
    };
    let keeps_own_pace = |node: &Node| {
        context.memory.lock().ever_changing.get("").is_some_and(|at_top| at_top.holds(node))
            || run_files::is_report(node)
            || !weights.is_empty() && is_best(node, beside.is_some())
            || is_state(node)
                && (has_moved_on(context, node, &weights, beside)
                    || follows_signal(node, beside)
                    || !has_fixed_weights && precedes_save(node, &weights))
    };
    let known = files.iter().filter(|node| was_recorded(node) || rules.has_run_files && keeps_own_pace(node));
    let known: Vec<_> = known.map(|node| node.path.clone()).chain(open).collect();
    let scope = beside.map_or("", |beside| beside.scope);
    let mut restless = context.memory.lock().ever_changing.entry(scope.into()).or_default().find(
        &all,
        known.into_iter(),
        rules.settle,
    );
    let has_weights = files::weights(context.tree.nodes()).any(|node| !is_database(node));
    // A picture is no run file, so it returns to the save once the trainer has ended.
    let returns =
        |path: &RelPath| rules.is_final && context.tree.file(path.as_str()).is_some_and(files::is_media);
    restless.retain(|path| has_weights && !returns(path));
    nodes.retain(|node| !restless.contains(&node.path));
    Ok((drafts, restless.into_iter().collect()))
}

/// Before the first save, so that a file which is written at every step is known by then.
pub fn watch(context: SurveyContext) {
    let files = context.tree.nodes().iter().filter(|node| node.is_file() && !files::is_log(node));
    let mut memory = context.memory.lock();
    memory.ever_changing.entry(String::new()).or_default().find(
        &Vec::from_iter(files),
        std::iter::empty(),
        context.rules.settle,
    );
}

fn is_database(node: &Node) -> bool {
    databases::database_of(node.path.as_str()).is_some()
}

fn is_state(node: &Node) -> bool {
    !files::is_weights(node) && run_files::timing(node.path.as_str(), GroupKind::Note) == Timing::WithSaves
}

/// Whether it is of the best model. In a snapshot, a single such file stays one of the fixed names.
fn is_best(node: &Node, is_beside_numbered: bool) -> bool {
    let path = node.path.as_str();
    numbers::has_word(if is_beside_numbered { path } else { names::split(path).0 }, &["best"])
}

/// Whether it is named as state, and came just before all the weights of a numbered save. It then shows nothing
/// about their end, and the next save writes over it before that has begun.
fn precedes_save(note: &Node, weights: &[&Node]) -> bool {
    let begun_ns = weights.iter().map(|node| node.written_ns).min();
    run_files::is_state(&note.path)
        && begun_ns.is_some_and(|at| (0..LEAST_LAP_NS).contains(&at.saturating_sub(note.written_ns)))
}

fn follows_signal(note: &Node, beside: Option<&Beside>) -> bool {
    let signal_ns = beside.and_then(|beside| beside.signal_ns);
    signal_ns.is_some_and(|at| (1..LEAST_LAP_NS).contains(&note.written_ns.saturating_sub(at)))
}

/// Whether the note has been rewritten long after the committed `weights`, and those are asked for all the same: by a flush,
/// by the end of a run that would resume from it, or as a numbered save that has passed for a snapshot. Otherwise it may be
/// the first file of the next save, and is held back as that.
fn has_moved_on(context: SurveyContext, note: &Node, weights: &[&Node], beside: Option<&Beside>) -> bool {
    let rules = context.rules;
    let Some(known) = context.ledger.known(&note.path).filter(|_| !context.is_committed(note)) else {
        return false;
    };
    let is_later = |saved_ns: i64| {
        let before_ns = saved_ns.saturating_sub(time::to_steady(known.stamp.mtime_ns));
        note.written_ns.saturating_sub(saved_ns) > before_ns.max(rules.settle.as_nanos() as i64)
    };
    let was_snapshot = beside.is_some() && context.ledger.held.last().is_some_and(|held| held.step.is_none());
    let is_resumed_from = run_files::is_state(&note.path) && !rules.is_once;
    let is_asked_for = if rules.is_final { is_resumed_from } else { rules.is_vouched };
    (is_asked_for || was_snapshot)
        && weights.iter().all(|node| context.is_committed(node))
        && weights.iter().map(|node| node.written_ns).max().is_some_and(is_later)
}
