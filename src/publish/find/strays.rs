//! Finds the weights that no commit and no side file takes, so that the account can name them.

use std::collections::BTreeSet;
use std::path::Path;
use std::time::Duration;

use tokio::time::Instant;
use walkdir::WalkDir;

use super::attach;
use super::completeness::Circumstances;
use crate::config::SideFiles;
use crate::disk::{self, scan, timeline};
use crate::install::Selection;
use crate::layout::{Survey, Tree, files, run_files};
use crate::model::account::{Cause, NotSafe};
use crate::model::node::{Node, NodeKind};
use crate::model::path::RelPath;

/// How far a link that is not followed is searched for new weights. It may lead to a dataset of millions of files.
const SEARCHED_DEPTH: usize = 2;
const SEARCHED_ENTRIES: usize = 1000;
const BETWEEN_SEARCHES: Duration = Duration::from_secs(30);

/// The weights that are named too much like a checkpoint to travel as side files, and are in none.
pub fn weights<'a>(
    tree: &'a dyn Tree,
    survey: &Survey,
    side_files: &[&Node],
    now: &Circumstances,
    root: &Path,
) -> Vec<&'a Node> {
    let Some(layout) = survey.layout().filter(|layout| !layout.is_snapshot()) else { return Vec::new() };
    let mut travelling: BTreeSet<&RelPath> = survey.members();
    travelling.extend(survey.checkpoints().flat_map(|checkpoint| &checkpoint.debris));
    travelling.extend(side_files.iter().map(|node| &node.path));
    let selection = Selection::of(&now.settings);
    let is_stray = |node: &&Node| {
        let name = node.path.file_name();
        !travelling.contains(&node.path)
            && !layout.description().is_some_and(|d| d.checkpoint.matches(name) && d.has_single_files())
            && files::may_travel_alone(node)
            && selection.wants(&node.path)
            && !layout.is_frozen_graph(&node.path)
            && !attach::is_attachment(&node.path, &now.settings.attach, root)
    };
    files::weights(tree.nodes()).filter(is_stray).collect()
}

/// Those of the `strays` that the trainer has written after its newest checkpoint. What it left behind earlier is no work.
pub fn not_safe(strays: &[&Node], survey: &Survey, now: &Circumstances) -> Vec<NotSafe> {
    let saved_ns = survey.checkpoints().map(|checkpoint| checkpoint.written().end).max();
    let is_work = |node: &&&Node| {
        now.settings.side_files != SideFiles::Off
            && Some(node.written_ns) > saved_ns
            && node.changed_ns >= now.rules.since_ns
            && now.ledger.content(&node.path, node.stamp).is_none()
    };
    let fault = "is in no checkpoint, and is named too much like one to travel beside them. To fix: rename it, or set --layout files";
    strays
        .iter()
        .filter(is_work)
        .map(|node| NotSafe::file(Cause::Incomplete, node.path.as_str(), fault))
        .collect()
}

/// The links that are not followed, and behind which the trainer has written weights.
#[derive(Default)]
pub struct LinkSearch {
    searched: Option<(Instant, Vec<RelPath>)>,
    found: Vec<NotSafe>,
}

impl LinkSearch {
    pub fn not_safe(&mut self, tree: &dyn Tree, now: &Circumstances, root: &Path) -> Vec<NotSafe> {
        let selection = Selection::of(&now.settings);
        let is_link = |node: &&Node| matches!(node.kind, NodeKind::Alien(_)) && selection.wants(&node.path);
        let links: Vec<_> = tree.nodes().iter().filter(is_link).map(|node| node.path.clone()).collect();
        let is_awaited = now.rules.is_vouched || now.trainer.ended_at.is_some();
        let is_fresh =
            |(at, known): &(Instant, _)| at.elapsed() < BETWEEN_SEARCHES && *known == links && !is_awaited;
        if !self.searched.as_ref().is_some_and(is_fresh) {
            let fault = "is a link to another disk, and new weights lie behind it. To fix: name the link like a checkpoint or \
                         `checkpoints`, or leave it out with --exclude";
            let has_news =
                |link: &&RelPath| disk::in_place(|| has_new_weights(root, link, now.rules.since_ns));
            self.found = links
                .iter()
                .filter(has_news)
                .map(|link| NotSafe::file(Cause::Link, link.as_str(), fault))
                .collect();
            self.searched = Some((Instant::now(), links));
        }
        self.found.clone()
    }
}

fn has_new_weights(root: &Path, link: &RelPath, since_ns: i64) -> bool {
    let entries =
        WalkDir::new(link.under(root)).max_depth(SEARCHED_DEPTH).into_iter().flatten().take(SEARCHED_ENTRIES);
    let node = |entry: walkdir::DirEntry| {
        let path = RelPath::new(entry.path().strip_prefix(root).ok()?.to_str()?).ok()?;
        let metadata = std::fs::metadata(entry.path()).ok().filter(|metadata| metadata.is_file())?;
        Some(timeline::dated_alone(scan::node(path, NodeKind::File, &metadata)))
    };
    entries.filter_map(node).any(|node| node.written_ns >= since_ns && run_files::is_model(&node))
}
