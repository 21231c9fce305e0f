//! A whole directory as one checkpoint. It is incomplete while a file of a known format is torn, and
//! needs quiet unless a marker, or the order of earlier saves, shows that this save is over.

use std::collections::BTreeMap;

use super::structure::{ESCAPE, Flaw};
use super::{Checkpoint, Layout, Scene, Status, Survey, files, signals};
use crate::config::description::Description;
use crate::config::pattern::Patterns;
use crate::error::{Error, Kind, Result};
use crate::formats::Shape;
use crate::model::keys;
use crate::model::node::{Node, NodeKind, Stamp};
use crate::model::path::RelPath;

/// A torn file that is this much older than whole weights is a leftover, and no part of their save.
const LEFTOVER_NS: i64 = 60_000_000_000;

/// Notices a trainer whose every save is one file.
#[derive(Default)]
pub struct Rhythm {
    seen: BTreeMap<RelPath, Stamp>,
    /// The one file that changed last, and how many times in a row only it has.
    alone: Option<(RelPath, u32)>,
}

impl Rhythm {
    /// A file that is rewritten twice with nothing in between was a whole save the first time.
    fn is_solo(&mut self, files: &[&Node]) -> bool {
        let is_new =
            |node: &&&Node| self.seen.get(&node.path).is_none_or(|was| !was.is_same_write(node.stamp));
        match files.iter().filter(is_new).collect::<Vec<_>>()[..] {
            [] => return self.alone.as_ref().is_some_and(|(_, times)| *times >= 2),
            [only] => {
                let times =
                    self.alone.take().filter(|(path, _)| *path == only.path).map_or(0, |(_, times)| times);
                self.alone = files::is_weights(only).then(|| (only.path.clone(), times.saturating_add(1)));
            }
            _ => self.alone = None,
        }
        self.seen = files.iter().map(|node| (node.path.clone(), node.stamp)).collect();
        self.is_solo(files)
    }
}

pub async fn survey(scene: Scene<'_>, layout: Layout) -> Result<Survey> {
    let mut members = Vec::new();
    for node in scene.tree.nodes().iter().filter(|node| !keys::is_reserved(&node.path)) {
        match &node.kind {
            NodeKind::Unusable(why) => return Err(Error::new(Kind::Other, why)),
            NodeKind::Alien(_) => {}
            _ => members.push(node),
        }
    }
    if !members.iter().any(|node| node.is_file()) {
        return Ok(Survey::default());
    }
    let files: Vec<_> =
        members.iter().copied().filter(|node| node.is_file() && !files::is_log(node)).collect();
    let mut snapshot = Checkpoint::new(layout, files::NAME, None, members.into_iter().cloned().collect());
    (snapshot.status, snapshot.is_signalled) = (Status::Current, false);
    if let Some(flaw) = flaw(scene, layout, &files).await? {
        snapshot.mark_incomplete(format!("{flaw}; {ESCAPE}"));
    } else if let Some(description) = layout.description() {
        match ending(scene, description, &files).await? {
            Err(fault) => snapshot.mark_incomplete(fault),
            Ok(has_ended) => snapshot.is_signalled = has_ended,
        }
    }
    snapshot.needs_quiet = !snapshot.is_signalled;
    Ok(Survey { checkpoints: vec![snapshot], ..Survey::default() })
}

async fn flaw(scene: Scene<'_>, layout: Layout, files: &[&Node]) -> Result<Option<String>> {
    let is_unchecked = |node: &&Node| {
        scene.ledger.content(&node.path, node.stamp).is_none()
            && (scene.tree.is_local() || files::is_weights(node))
    };
    let flaws = scene.flaws(files.iter().copied().filter(is_unchecked).collect()).await?;
    let is_sound =
        |node: &&&Node| files::is_weights(node) && flaws.iter().all(|flaw| flaw.node.path != node.path);
    let saved =
        files.iter().filter(|_| !flaws.is_empty()).filter(is_sound).map(|node| node.stamp.mtime_ns).max();
    let counts = |flaw: &&Flaw| {
        let replaces = scene.ledger.known(&flaw.node.path).is_some_and(|known| {
            known.stamp.size > 0 && !(flaw.is_blank && flaw.node.stamp.size > 0 && layout == Layout::Files)
        });
        let is_leftover = Some(flaw.node.stamp.mtime_ns.saturating_add(LEFTOVER_NS)) < saved;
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
    scene: Scene<'_>,
    description: &Description,
    files: &[&Node],
) -> Result<Result<bool, String>> {
    let named = |patterns: &Patterns| -> Vec<&Node> {
        files.iter().copied().filter(|node| patterns.matches(node.path.file_name())).collect()
    };
    let (marked, markers) = (named(&description.written_before), named(&description.marker));
    if let Some(fault) = signals::unmarked(scene, marked.iter().copied(), &markers, description) {
        return Ok(Err(fault));
    }
    let is_solo = scene.memory.lock().rhythm.is_solo(files);
    let Some(last) = files.iter().max_by_key(|node| node.stamp.mtime_ns) else { return Ok(Ok(false)) };
    let is_checked = scene.rules.checks_formats && scene.facts(last).await?.shape == Shape::Whole;
    let ends_in_marker =
        markers.contains(last) || !marked.is_empty() && description.signs.matches(last.path.file_name());
    let is_sole_marker = markers.len() == 1 && (description.written_before.is_empty() || !marked.is_empty());
    Ok(Ok(ends_in_marker && is_sole_marker && (is_checked || markers.contains(last))
        || is_checked && (is_solo || repeats_last_commit(scene, last))))
}

/// Whether all the weights of the last commit have been rewritten, and the file that ended it has again come last.
fn repeats_last_commit(scene: Scene, last: &Node) -> bool {
    let Some(base) = scene.ledger.held.last().map(|held| held.files()) else { return false };
    let is_rewritten = |old: &Node| {
        scene.tree.file(old.path.as_str()).is_some_and(|now| !now.stamp.is_same_write(old.stamp))
    };
    let ended = base.iter().filter(|node| !files::is_log(node)).max_by_key(|node| node.stamp.mtime_ns);
    ended.is_some_and(|ended| ended.path == last.path && is_rewritten(ended))
        && files::weights(&base).all(is_rewritten)
}
