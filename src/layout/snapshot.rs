//! A whole directory as one checkpoint. It is incomplete while a file of a known format is torn.

use super::checkpoint::{Checkpoint, Status};
use super::context::SurveyContext;
use super::finding::Finding;
use super::kind::Layout;
use super::survey::Series;
use super::weigh;
use super::{files, fixed_names, next_save, passing, signals};
use crate::config::LayoutChoice;
use crate::config::description::Description;
use crate::config::pattern::Patterns;
use crate::error::{Error, Kind, Result};
use crate::formats::Shape;
use crate::model::evidence::Evidence;
use crate::model::keys;
use crate::model::node::{Node, NodeKind};

pub async fn series(context: SurveyContext<'_>, layout: Layout) -> Result<Series> {
    let mut members = Vec::new();
    for node in context.tree.nodes().iter().filter(|node| !keys::is_reserved(&node.path)) {
        match &node.kind {
            NodeKind::Unusable(why) => return Err(Error::new(Kind::Other, why)),
            NodeKind::Alien(_) => {}
            _ => members.push(node),
        }
    }
    let (mut debris, restless) = passing::take(context, None, &mut members).await?;
    if context.rules.choice != LayoutChoice::Files {
        debris.extend(next_save::take_begun_folders(context, &mut members));
    }
    if !members.iter().any(|node| node.is_file()) {
        return Ok(Series::of(layout, Vec::new()));
    }
    let files: Vec<_> =
        members.iter().copied().filter(|node| node.is_file() && !files::is_log(node)).collect();
    let members = members.into_iter().cloned().collect();
    let mut snapshot = Checkpoint {
        status: Status::Current,
        debris,
        restless,
        ..Checkpoint::new(layout, files::NAME, None, members)
    };
    let mut found = fixed_names::judge(context, &mut snapshot, None, &files).await?;
    if let Some(description) = layout.description() {
        found = match (is_marked(context, description, &files).await?, found) {
            (Err(fault), found) => found.and(Finding::Contradicted(fault)),
            (Ok(true), Finding::Open(_) | Finding::Confirmed(_)) => Finding::Confirmed(Evidence::Signal),
            (Ok(_), found) => found,
        };
    }
    snapshot.needs_quiet &= found != Finding::Confirmed(Evidence::Signal);
    weigh::apply(context, &mut snapshot, found, false);
    Ok(Series::of(layout, vec![snapshot]))
}

/// Whether the trainer's marker has ended the save, or why it is known not to have.
async fn is_marked(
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
    let Some(last) = files.iter().max_by_key(|node| (node.written_ns, markers.contains(node))) else {
        return Ok(Ok(false));
    };
    let is_checked = context.rules.checks_formats && context.facts(last).await?.shape == Shape::Whole;
    let is_sole_marker = markers.len() == 1 && (description.written_before.is_empty() || !marked.is_empty());
    let is_export = is_checked && description.signs.matches(last.path.file_name());
    Ok(Ok(is_sole_marker && (markers.contains(last) || is_export && !marked.is_empty())))
}
