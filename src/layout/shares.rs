//! Judges a checkpoint that lies on several disks. One node can judge only the files that it has; whether
//! any is missing is decided over all the shares together, as it would be for one directory.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::LazyLock;

use super::checkpoint::{Checkpoint, Form, Status};
use super::context::SurveyContext;
use super::kind::Layout;
use super::names::{self, family};
use super::numbers::{self, Meaning};
use super::precedent::{FileCounts, MODELS};
use super::tree::Tree;
use super::units::{self, Unit};
use super::{files, shards};
use crate::config::description::{BUILT_IN, Description};
use crate::error::Result;
use crate::formats::Shape;
use crate::model::manifest::Manifest;
use crate::model::node::{Node, NodeKind};
use crate::model::path::RelPath;

/// Whether its name says which save each node's files are of. Under a fixed name nothing does.
pub fn can_be_shared(checkpoint: &Checkpoint) -> bool {
    checkpoint.step.is_some() && matches!(checkpoint.form(), Form::Folder | Form::FileGroup)
}

/// What the tree has of the checkpoint, if that is any file at all. It has no signal, so it needs quiet.
pub fn find(tree: &dyn Tree, layout: Layout, name: &str) -> Option<Checkpoint> {
    let is_of_step =
        |save: &str| names::split(save).0 == names::split(name).0 && numbers(save) == numbers(name);
    let is_member = |node: &&Node| {
        node.path.is_at_or_inside(name)
            || group_of(&node.path) == Some(name)
            || layout == Layout::Numbered && save_of(&node.path, None).is_some_and(is_of_step)
    };
    let (drafts, members): (Vec<_>, Vec<_>) =
        tree.nodes().iter().filter(is_member).cloned().partition(|node| {
            node.is_file()
                && (names::is_draft(node)
                    || node.path.as_str().strip_prefix(name).is_some_and(shards::is_temporary))
        });
    let mut share = Checkpoint { needs_quiet: true, ..Checkpoint::new(layout, name, None, members) };
    share.status = match (drafts.first(), shards::stranger(&share.members)) {
        (Some(draft), _) => Status::Incomplete(format!("{:?} has not been renamed", draft.path)),
        (None, Some(fault)) => Status::Incomplete(fault),
        (None, None) => Status::Current,
    };
    if layout == Layout::Numbered {
        share.markers = files::possible_markers(&share.members);
    }
    share.debris = drafts.iter().map(|node| node.path.clone()).collect();
    (share.files().next().is_some() || !drafts.is_empty()).then_some(share)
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

/// Whether both are checkpoints of one series.
pub fn are_kin(name: &str, other: &str) -> bool {
    family(name) == family(other)
}

/// Those that put the saves of a series in order. A rank's is not among them.
fn numbers(name: &str) -> Vec<u128> {
    let (folder, last) = names::split(name);
    if let Some(read) = numbers::read(folder, last).filter(|_| names::parse_coach(last).is_none()) {
        return read.epoch.into_iter().chain(read.values).map(u128::from).collect();
    }
    name.split(|c: char| !c.is_ascii_digit()).filter_map(|digits| digits.parse().ok()).collect()
}

/// The checkpoint of Coach or TensorFlow that a file is named after, also while it is being written.
pub fn group_of(path: &RelPath) -> Option<&str> {
    let path = path.as_str();
    let name = || {
        let before_draft = path.split_once("_temp/").map(|(name, _)| name);
        let before_kind = [".data-", ".index", ".meta"]
            .into_iter()
            .find_map(|kind| path.rsplit_once(kind))
            .map(|(name, _)| name);
        before_draft
            .or(before_kind)
            .filter(|name| name.ends_with(|c: char| c.is_ascii_digit()) || name.ends_with(".ckpt"))
    };
    names::parse_coach(path).map(|(name, _)| name).or_else(name)
}

/// The checkpoint that a file is of: one of the series of `like`, or with none any that has a number.
pub fn save_of<'a>(path: &'a RelPath, like: Option<&str>) -> Option<&'a str> {
    let is_checkpoint = |name: &&str| match like {
        Some(like) => are_kin(name, like),
        None => names::split(name).1.contains(|c: char| c.is_ascii_digit()),
    };
    let folders = path.as_str().match_indices('/').map(|(end, _)| &path.as_str()[..end]);
    let (folder, last) = names::split(path.as_str());
    let is_numbered = |_: &&str| {
        numbers::read(folder, last).is_some_and(|read| like.is_some() || read.meaning > Meaning::Unsaid)
    };
    folders.chain(group_of(path).or(Some(path.as_str()).filter(is_numbered))).find(is_checkpoint)
}

/// The checkpoints of the series that have a file here, by their numbers.
fn series<'a>(tree: &'a dyn Tree, name: &str) -> BTreeMap<Vec<u128>, &'a str> {
    let files = tree.nodes().iter().filter(|node| node.is_file());
    let saves: BTreeSet<_> = files.filter_map(|node| save_of(&node.path, Some(name))).collect();
    saves.into_iter().map(|save| (numbers(save), save)).collect()
}

/// Whether the file is of an earlier checkpoint of the same series.
pub fn is_before(path: &RelPath, name: &str) -> bool {
    save_of(path, Some(name)).is_some_and(|save| numbers(save) < numbers(name))
}

pub fn has_later(tree: &dyn Tree, name: &str) -> bool {
    series(tree, name).last_key_value().is_some_and(|(highest, _)| *highest > numbers(name))
}

/// Whether the node has a share of an earlier save, which then shows what a whole share is made of.
pub fn has_earlier(tree: &dyn Tree, name: &str) -> bool {
    series(tree, name).first_key_value().is_some_and(|(lowest, _)| *lowest < numbers(name))
}

/// A kind of weights that the node's shares before this one ended up with. Those may have been committed too soon,
/// so no commit can be the model.
pub fn lacks_usual(tree: &dyn Tree, share: &Checkpoint) -> Option<String> {
    let (description, series) = (described(share.layout), series(tree, &share.name));
    let counts = |name: &str| {
        let is_of_it =
            |node: &&Node| save_of(&node.path, Some(name)).is_some_and(|save| numbers(save) == numbers(name));
        let weights = files::weights(tree.nodes()).filter(is_of_it);
        FileCounts::of(name, &weights.collect::<Vec<_>>(), description, false)
    };
    let before = series.range(..numbers(&share.name)).rev().take(MODELS);
    let models: Vec<_> = before.map(|(_, save)| counts(save)).collect();
    FileCounts::of(&share.name, &share.files().collect::<Vec<_>>(), description, false)
        .lacks(&Vec::from_iter(&models), |_| false)
}

/// The kind of file that it is, which is the same for each rank's.
pub fn kind_of(path: &RelPath) -> String {
    family(path.as_str())
}

#[derive(Default)]
pub struct Inspection {
    /// The paths that a share's indexes list.
    pub listed: BTreeSet<String>,
    /// Its files that no format shows to be whole.
    pub unchecked: BTreeSet<RelPath>,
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
            inspection.unchecked.extend((facts.shape != Shape::Whole).then(|| node.path.clone()));
        }
        Ok(Ok(inspection))
    }
}

/// All the shares of one checkpoint.
pub struct Whole<'a> {
    /// The leader's, which has the signal.
    pub checkpoint: &'a Checkpoint,
    /// Sorted by path.
    pub files: Vec<Node>,
    pub listed: BTreeSet<&'a str>,
}

/// What the latest checkpoints of this many nodes were made of.
#[derive(Default)]
pub struct Precedents(VecDeque<Precedent>);

struct Precedent {
    name: String,
    counts: FileCounts,
    is_committed: bool,
    is_confirmed: bool,
}

impl Precedents {
    pub fn learn_commit(&mut self, manifest: &Manifest, layout: Layout) {
        let own = manifest.data_files().filter(|(entry, _)| !entry.shared && !entry.attached);
        self.learn(&manifest.name, &own.map(|(entry, _)| entry.node()).collect::<Vec<_>>(), layout, true);
        self.0.iter_mut().take(1).for_each(|latest| latest.is_confirmed = manifest.evidence.confirms());
    }

    /// Remembers a checkpoint that had fewer files than those before. If the trainer now saves less, only that one is
    /// held back.
    pub fn learn_short(&mut self, whole: &Whole) {
        self.learn(&whole.checkpoint.name, &whole.files, whole.checkpoint.layout, false);
    }

    fn learn(&mut self, name: &str, files: &[Node], layout: Layout, is_committed: bool) {
        let description = described(layout);
        let counts = FileCounts::of(name, &Vec::from_iter(files), description, true);
        self.0.retain(|known| {
            are_kin(&known.name, name) && (known.name != name || known.is_committed && !is_committed)
        });
        self.0.push_front(Precedent { name: name.into(), counts, is_committed, is_confirmed: false });
        self.0.truncate(MODELS);
    }

    fn models<'a>(&'a self, name: &'a str) -> impl Iterator<Item = &'a FileCounts> {
        let is_model = move |known: &&Precedent| {
            are_kin(&known.name, name) && (known.name != name || known.is_committed)
        };
        self.0.iter().filter(is_model).map(|known| &known.counts)
    }

    /// Whether a confirmed commit shows what a whole save of the series is made of.
    pub fn has_model_for(&self, name: &str) -> bool {
        self.0.iter().any(|known| known.is_confirmed && are_kin(&known.name, name))
    }

    /// What the checkpoint lacks. It has at least `ranks` ranks, and after a run's good end it may be smaller
    /// than those before.
    pub fn shortfall(&self, whole: &Whole, ranks: u64, is_final: bool) -> Option<String> {
        let Whole { checkpoint, files, listed } = whole;
        let description = described(checkpoint.layout);
        if let Some(fault) =
            shards::fault(&checkpoint.name, files).filter(|_| checkpoint.layout.has_state_file())
        {
            return Some(fault);
        }
        let has = |path: &str| files.binary_search_by(|node| node.path.as_str().cmp(path)).is_ok();
        if let Some(absent) = listed.iter().find(|path| !has(path)) {
            return Some(format!("no node has {absent:?}, which its index lists"));
        }
        let is_own = |node: &&Node| {
            !checkpoint.shared.contains(&node.path) && !checkpoint.attached.contains_key(&node.path)
        };
        let unit = Unit::folder(&checkpoint.name, files.iter().filter(is_own).collect());
        let ranks = units::stated_ranks(&unit, description).or(Some(ranks));
        let indexed: BTreeSet<_> =
            listed.iter().map(|path| family(names::relative(unit.name, path))).collect();
        let models: Vec<_> = self.models(unit.name).filter(|_| !is_final).collect();
        units::missing_rank(&unit, description, ranks).or_else(|| {
            FileCounts::of(unit.name, &unit.members, description, false)
                .lacks(&models, |kind| !indexed.contains(kind))
        })
    }
}

/// The latest weights of a checkpoint: one of the series of `like`, or with none any that has a number.
/// In a series without weights, it is the latest file that is no log.
pub fn last_saved<'a>(tree: &'a dyn Tree, like: Option<&str>) -> Option<&'a Node> {
    let counts =
        |node: &&Node| node.is_file() && !files::is_log(node) && (like.is_some() || files::is_weights(node));
    let saved = tree.nodes().iter().filter(counts).filter(|node| save_of(&node.path, like).is_some());
    saved.max_by_key(|node| (files::is_weights(node), node.written_ns))
}

/// A layout that is code names no marker and no rank's file.
fn described(layout: Layout) -> &'static Description {
    static BLANK: LazyLock<Description> = LazyLock::new(Description::default);
    layout.description().unwrap_or(&BLANK)
}
