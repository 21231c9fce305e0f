//! Examines one node's share of a checkpoint that lies on several disks. A node can judge only the files that it has, so
//! whether any is missing is decided in `all_shares`.

use std::collections::{BTreeMap, BTreeSet};

use super::checkpoint::{Checkpoint, Form};
use super::context::SurveyContext;
use super::names::{self, family};
use super::numbers::{self, Meaning};
use super::save_names::{SaveNames, any_save_of, is_draft, numbered_names};
use super::tree::Tree;
use super::{contradictions, files, units};
use crate::config::description::BUILT_IN;
use crate::error::Result;
use crate::formats::Shape;
use crate::model::node::{Node, NodeKind};
use crate::model::path::RelPath;
use crate::model::series_id::line_of;

/// Whether its name says which save each node's files are of. Under a fixed name nothing does.
pub fn can_be_shared(checkpoint: &Checkpoint) -> bool {
    checkpoint.step.is_some() && matches!(checkpoint.form(), Form::Folder | Form::FileGroup)
}

/// The folders that are named as some trainer names its saves. Without the leader's files, a share may bear no other
/// sign. One without weights is what a kill left of a save or a rotation, unless it holds an input.
pub fn named_folders(tree: &dyn Tree, is_input: impl Fn(&Node) -> bool) -> BTreeSet<RelPath> {
    let patterns = BUILT_IN.iter().flat_map(|description| description.checkpoint.iter());
    let patterns: Vec<_> = patterns.filter(|pattern| units::is_telling(pattern)).collect();
    let is_named = |folder: &RelPath| {
        let name = folder.file_name();
        patterns.iter().any(|pattern| pattern.matches(name) && pattern.number("step", name).is_some())
    };
    let (folders, files): (Vec<_>, Vec<_>) =
        tree.nodes().iter().partition(|node| node.kind == NodeKind::Directory);
    let with_inputs: BTreeSet<_> =
        files.into_iter().filter(|node| is_input(node)).flat_map(|node| node.path.ancestors()).collect();
    let without_inputs =
        folders.into_iter().map(|node| node.path.clone()).filter(|folder| !with_inputs.contains(folder));
    files::weights(tree.nodes())
        .flat_map(|node| node.path.ancestors())
        .chain(without_inputs)
        .filter(is_named)
        .collect()
}

/// The names around a file that could be its save's, each with what its word says of its number.
fn possible_saves(file: &Node) -> impl Iterator<Item = (&str, Meaning)> {
    numbered_names(&file.path).filter_map(|name| {
        let (folder, last) = names::split(name);
        let meaning = numbers::read(folder, last)?.meaning;
        numbers::may_be_save(name, file.path.as_str(), meaning).then_some((name, meaning))
    })
}

/// What else was of the `saves` that are being moved aside, or of one that has only drafts, notes or a mark: the drafts, and the notes and
/// folders that are numbered in the same way. No input is among it.
pub fn remnants(tree: &dyn Tree, saves: &[RelPath], is_input: impl Fn(&Node) -> bool) -> Vec<RelPath> {
    fn counted(name: &str) -> Option<(&str, String)> {
        let (folder, last) = names::split(name);
        Some((folder, numbers::word_before(last, *numbers::read(folder, last)?.values.last()?)?))
    }
    let is_passing =
        |node: &&Node| node.is_file() && names::is_draft(node) || contradictions::is_unfinished_mark(node);
    let opens_save =
        |node: &&Node| node.is_file() && !files::is_log(node) && possible_saves(node).next().is_some();
    let firsts = tree.nodes().iter().filter(|node| (is_passing(node) || opens_save(node)) && !is_input(node));
    let begun = saves.iter().chain(firsts.map(|node| &node.path));
    let words: BTreeSet<_> = begun.flat_map(numbered_names).filter_map(counted).collect();
    let is_remnant = |node: &&Node| {
        let mut files =
            [*node].into_iter().chain(tree.inside(node.path.as_str())).filter(|node| node.is_file());
        counted(node.path.as_str()).is_some_and(|word| words.contains(&word))
            && !saves.contains(&node.path)
            && !files::is_log(node)
            && !files.any(&is_input)
    };
    tree.nodes().iter().filter(is_remnant).map(|node| node.path.clone()).collect()
}

/// The latest weights of each series whose name says that it counts steps, whether or not the leader has it too.
pub fn last_of_each_series(tree: &dyn Tree) -> impl Iterator<Item = &Node> {
    let mut latest = BTreeMap::<_, &Node>::new();
    for node in files::weights(tree.nodes()).filter(|node| !names::is_draft(node)) {
        let counted = possible_saves(node).find(|(_, meaning)| *meaning > Meaning::Unsaid);
        if let Some((save, _)) = counted.filter(|(save, _)| !is_draft(save, node)) {
            let known = latest.entry(line_of(save)).or_insert(node);
            *known = std::cmp::max_by_key(*known, node, |node| node.written_ns);
        }
    }
    latest.into_values()
}

/// The kind of file that it is, which is the same for each rank's.
pub fn kind_of(path: &RelPath) -> String {
    family(path.as_str())
}

#[derive(Clone, Default)]
pub struct Inspection {
    /// The paths that a share's indexes list.
    pub listed: BTreeSet<String>,
    /// Its files that no format shows to be whole.
    pub unproven: BTreeSet<RelPath>,
}

impl SurveyContext<'_> {
    /// Checks the structure of a share's files. The inner error says why one of them is not whole.
    pub async fn inspect_share(self, share: &Checkpoint) -> Result<Result<Inspection, String>> {
        if let Some(flaw) = self.first_flaw(share).await? {
            return Ok(Err(flaw));
        }
        let mut inspection = Inspection::default();
        for node in share.files() {
            let facts = if self.rules.checks_formats { self.facts(node).await? } else { Default::default() };
            let folder = names::split(node.path.as_str()).0;
            inspection.listed.extend(facts.siblings.iter().map(|name| names::join(folder, name)));
            inspection.unproven.extend((facts.shape != Shape::Whole).then(|| node.path.clone()));
        }
        Ok(Ok(inspection))
    }
}

/// The latest weights of a checkpoint: one of the series, or with none any that has a number.
/// In a series without weights, it is the latest file that is no log.
pub fn last_saved<'a>(tree: &'a dyn Tree, series: Option<&SaveNames>) -> Option<&'a Node> {
    let is_saved = |node: &&Node| match series {
        Some(series) => series.save_of(&node.path).is_some(),
        None => files::is_weights(node) && any_save_of(&node.path).is_some(),
    };
    let files = tree.nodes().iter().filter(|node| node.is_file() && !files::is_log(node));
    files.filter(is_saved).max_by_key(|node| (files::is_weights(node), node.written_ns))
}
