//! A whole directory as one checkpoint. It is incomplete while a file of a known format is torn, and
//! needs quiet unless a marker, or the order of earlier saves, shows that this save is over.

use super::checkpoint::{Checkpoint, Status};
use super::context::SurveyContext;
use super::kind::Layout;
use super::structure::{ESCAPE, Flaw};
use super::survey::Survey;
use super::{files, signals};
use crate::config::description::Description;
use crate::config::pattern::Patterns;
use crate::error::{Error, Kind, Result};
use crate::formats::Shape;
use crate::model::keys;
use crate::model::node::{Node, NodeKind};

/// A torn file that is this much older than whole weights is a leftover, and no part of their save.
const LEFTOVER_NS: i64 = 60_000_000_000;

pub async fn survey(context: SurveyContext<'_>, layout: Layout) -> Result<Survey> {
    let mut members = Vec::new();
    for node in context.tree.nodes().iter().filter(|node| !keys::is_reserved(&node.path)) {
        match &node.kind {
            NodeKind::Unusable(why) => return Err(Error::new(Kind::Other, why)),
            NodeKind::Alien(_) => {}
            _ => members.push(node),
        }
    }
    if !members.iter().any(|node| node.is_file()) {
        return Ok(Survey::default());
    }
    let mut files: Vec<_> =
        members.iter().copied().filter(|node| node.is_file() && !files::is_log(node)).collect();
    let mut restless = context.memory.lock().ever_changing.find(&files, context.rules.settle);
    restless.retain(|_| !context.rules.is_final && files::holds_weights(context.tree.nodes()));
    members.retain(|node| !restless.contains(&node.path));
    files.retain(|node| !restless.contains(&node.path));
    let mut snapshot = Checkpoint::new(layout, files::NAME, None, members.into_iter().cloned().collect());
    snapshot.debris = restless.into_iter().collect();
    (snapshot.status, snapshot.is_signalled) = (Status::Current, false);
    if let Some(flaw) = flaw(context, layout, &files).await? {
        snapshot.mark_incomplete(format!("{flaw}; {ESCAPE}"));
    } else if let Some(description) = layout.description() {
        match ending(context, description, &files).await? {
            Err(fault) => snapshot.mark_incomplete(fault),
            Ok(has_ended) => snapshot.is_signalled = has_ended,
        }
    }
    snapshot.needs_quiet = !snapshot.is_signalled;
    Ok(Survey { checkpoints: vec![snapshot], ..Survey::default() })
}

async fn flaw(context: SurveyContext<'_>, layout: Layout, files: &[&Node]) -> Result<Option<String>> {
    let is_unchecked = |node: &&Node| {
        context.ledger.content(&node.path, node.stamp).is_none()
            && (context.tree.is_local() || files::is_weights(node))
    };
    let flaws = context.flaws(files.iter().copied().filter(is_unchecked).collect()).await?;
    let is_sound =
        |node: &&&Node| files::is_weights(node) && flaws.iter().all(|flaw| flaw.node.path != node.path);
    let saved = files.iter().filter(|_| !flaws.is_empty()).filter(is_sound).map(|node| node.written_ns).max();
    let counts = |flaw: &&Flaw| {
        let replaces = context.ledger.known(&flaw.node.path).is_some_and(|known| {
            known.stamp.size > 0 && !(flaw.is_blank && flaw.node.stamp.size > 0 && layout == Layout::Files)
        });
        let is_leftover = Some(flaw.node.written_ns.saturating_add(LEFTOVER_NS)) < saved;
        // Among files of no known trainer, an empty one may be meant so.
        let is_sole = saved.is_none() && flaw.node.stamp.size == 0;
        let is_telling =
            !flaw.is_blank || files::is_weights(flaw.node) && (layout != Layout::Files || is_sole);
        replaces || is_telling && !is_leftover
    };
    Ok(flaws.iter().find(counts).map(|flaw| flaw.reason.clone()))
}

/// Whether the save is known to be over, or why it is known not to be.
async fn ending(
    context: SurveyContext<'_>,
    description: &Description,
    files: &[&Node],
) -> Result<Result<bool, String>> {
    let named = |patterns: &Patterns| -> Vec<&Node> {
        files.iter().copied().filter(|node| patterns.matches(node.path.file_name())).collect()
    };
    let (marked, markers) = (named(&description.written_before), named(&description.marker));
    if let Some(fault) = signals::unmarked(context, marked.iter().copied(), &markers, description) {
        return Ok(Err(fault));
    }
    let Some(last) = files.iter().max_by_key(|node| node.written_ns) else { return Ok(Ok(false)) };
    let is_checked = context.rules.checks_formats && context.facts(last).await?.shape == Shape::Whole;
    let is_sole_marker = markers.len() == 1 && (description.written_before.is_empty() || !marked.is_empty());
    let is_export = is_checked && description.signs.matches(last.path.file_name());
    let save_pattern = &mut context.memory.lock().save_pattern;
    save_pattern.note_commit(context.ledger.held.last());
    let is_solo = save_pattern.is_solo(files);
    if is_checked && (is_solo || save_pattern.repeats_last_save(files, last)) {
        return Ok(Ok(true));
    }
    let is_marked = is_sole_marker && (markers.contains(last) || is_export && !marked.is_empty());
    let lacking = save_pattern.awaits(files, context.rules.settle).filter(|_| !context.rules.is_final);
    Ok(lacking.map_or(Ok(is_marked), |path| {
        Err(format!("{path:?} has not been rewritten, as it was by the last two saves"))
    }))
}
