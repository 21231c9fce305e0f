//! What a save that has only just begun leaves in a snapshot. Until its numbers are known to be steps, a trainer's numbered
//! saves make one snapshot, and a trainer must not be sent from that to a save which is not there.

use std::cell::LazyCell;
use std::collections::BTreeSet;

use super::context::SurveyContext;
use super::likeness::LONGEST_PAUSE;
use super::{files, names, numbers, pointers};
use crate::error::Result;
use crate::model::node::{Node, NodeKind};
use crate::model::path::RelPath;
use crate::model::series_id::line_of;
use crate::model::text;

/// Each name that a save may have, among the weights and the folders around them, with those weights.
fn save_names(context: SurveyContext<'_>) -> impl Iterator<Item = (RelPath, &Node)> {
    files::weights(context.tree.nodes())
        .flat_map(|node| node.path.ancestors().chain([node.path.clone()]).map(move |name| (name, node)))
}

/// Takes out the folders that are named like those of the saves and were made after them, with what they hold. That is
/// nothing yet, or only notes that the last save had before its weights.
pub fn take_begun_folders(context: SurveyContext, members: &mut Vec<&Node>) -> Vec<RelPath> {
    let with_weights = LazyCell::new(|| save_names(context).map(|(name, _)| name).collect::<BTreeSet<_>>());
    let is_begun = |folder: &&&Node| {
        let path = folder.path.as_str();
        let ((parent, name), line) = (names::split(path), line_of(path));
        if numbers::read(parent, name).is_none() || with_weights.contains(&folder.path) {
            return false;
        }
        let alike = save_names(context).filter(|(name, _)| line_of(name.as_str()) == line);
        let Some((last, weights)) = alike.max_by_key(|(_, node)| node.written_ns) else { return false };
        let opened_last = |note: &Node| {
            let before =
                context.tree.file(&names::join(last.as_str(), names::relative(path, note.path.as_str())));
            before.is_some_and(|before| before.written_ns <= weights.written_ns)
                && !context.is_committed(note)
        };
        weights.written_ns <= folder.written_ns
            && members
                .iter()
                .filter(|node| node.path.is_inside(path))
                .all(|node| node.kind == NodeKind::Directory || opened_last(node))
    };
    let folders = members.iter().filter(|node| node.kind == NodeKind::Directory);
    let begun: Vec<_> = folders.filter(is_begun).map(|node| node.path.clone()).collect();
    let taken =
        members.extract_if(.., |node| begun.iter().any(|folder| node.path.is_at_or_inside(folder.as_str())));
    let notes: Vec<_> = taken.filter(|node| node.is_file()).map(|node| node.path.clone()).collect();
    [begun, notes].concat()
}

/// Whether the file is a note with a number that no weights have yet, where the last one like it was followed by weights
/// with its number.
pub fn is_opening_note(context: SurveyContext, note: &Node) -> bool {
    let number = |node: &Node| numbers::read("", node.path.as_str())?.values.last().copied();
    if files::is_saved(note) || numbers::is_report(note.path.as_str()) || number(note).is_none() {
        return false;
    }
    let (nodes, line) = (context.tree.nodes(), line_of(note.path.as_str()));
    let weights_of = |note: &Node| {
        let usual = files::weights(nodes).filter(|node| !numbers::is_occasional(node.path.as_str()));
        usual.filter(|node| number(node) == number(note)).map(|node| node.written_ns).min()
    };
    let alike =
        nodes.iter().filter(|node| node.is_file() && *node != note && line_of(node.path.as_str()) == line);
    let before = alike.max_by_key(|node| node.written_ns);
    weights_of(note).is_none() && before.is_some_and(|before| Some(before.written_ns) <= weights_of(before))
}

/// A pointer cannot be set right in a snapshot. So it is a gap if the trainer has emptied it, has written it for a save
/// that is not there yet, or has not moved it to one that is.
pub async fn misleading_pointer(context: SurveyContext<'_>) -> Result<Option<String>> {
    for pointer in context.tree.nodes().iter().filter(|node| pointers::may_point(node)) {
        let target = match &pointer.kind {
            NodeKind::Symlink(target) => target.clone(),
            NodeKind::File if pointer.stamp.size == 0 && was_emptied(context, pointer) => {
                return Ok(Some(format!("{:?} is empty", pointer.path)));
            }
            NodeKind::File if !files::is_log(pointer) => {
                let written = text::decode(&context.tree.read(pointer).await?).unwrap_or_default();
                pointers::last_name(&written).into()
            }
            _ => continue,
        };
        if misleads(context, pointer, &pointer.path.resolve(&target)) {
            return Ok(Some(format!("{:?} names another save than the last that was written", pointer.path)));
        }
    }
    Ok(None)
}

/// An empty file with another name, such as `.last_run`, may be meant so.
fn was_emptied(context: SurveyContext, pointer: &Node) -> bool {
    let is_numbered = |name: &RelPath| numbers::read("", name.file_name()).is_some();
    let had_text = context.ledger.known(&pointer.path).is_some_and(|known| known.stamp.size > 0);
    (had_text || pointers::WORDS.contains(&names::stem(pointer.path.file_name())))
        && save_names(context).any(|(name, _)| is_numbered(&name))
        && is_last_written(context, pointer)
}

fn is_last_written(context: SurveyContext, pointer: &Node) -> bool {
    files::weights(context.tree.nodes()).all(|node| node.written_ns <= pointer.written_ns)
}

fn misleads(context: SurveyContext, pointer: &Node, target: &str) -> bool {
    let line = line_of(target);
    let (named, others): (Vec<_>, Vec<_>) = save_names(context)
        .filter(|(name, _)| line_of(name.as_str()) == line)
        .partition(|(name, _)| name.as_str() == target);
    let Some(named_ns) = named.iter().map(|(_, node)| node.written_ns).max() else {
        return !others.is_empty() && is_last_written(context, pointer);
    };
    pointer.written_ns.abs_diff(named_ns) <= LONGEST_PAUSE.as_nanos() as u64
        && others.iter().any(|(_, node)| node.written_ns > pointer.written_ns.max(named_ns))
}
