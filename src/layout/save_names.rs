//! Tells which save a file is of by its name alone, since a node that holds only a share may have no marker or pointer.

use std::collections::{BTreeMap, BTreeSet};

use super::checkpoint::{Checkpoint, Status};
use super::kind::Layout;
use super::names::{self, family};
use super::numbers::{self, Meaning};
use super::tree::Tree;
use super::{contradictions, files, shards};
use crate::disk::ledger::{Held, Ledger};
use crate::model::name_pattern::{pattern, run_numbers};
use crate::model::node::Node;
use crate::model::path::RelPath;
use crate::model::series_id::line_of;

/// What a checkpoint and the other saves of its series are called on any node.
#[derive(Clone)]
pub struct SaveNames {
    layout: Layout,
    pub name: String,
    /// What is saved in step with it.
    parts: Vec<String>,
    /// Where an unknown trainer's saves under other names are parts too, since the leader may have no file like them.
    reach: Reach,
    /// The name patterns that this node has committed with another series.
    apart: BTreeSet<String>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Reach {
    Nowhere,
    Folder,
    Run,
}

impl SaveNames {
    /// It takes only the names that the checkpoint has.
    pub fn of(checkpoint: &Checkpoint) -> Self {
        let (name, parts) = (checkpoint.name.clone(), checkpoint.habits.parts.clone());
        Self { layout: checkpoint.layout, name, parts, reach: Reach::Nowhere, apart: BTreeSet::new() }
    }

    pub fn new(layout: Layout, name: &str, parts: &[String], reach: Reach, ledger: &Ledger) -> Self {
        let reach = if layout == Layout::Numbered { reach } else { Reach::Nowhere };
        let own = Self { layout, name: name.into(), parts: parts.into(), reach, apart: BTreeSet::new() };
        // After a restart the leader may call the same saves by another rank's file.
        let is_other = |held: &&Held| {
            let is_beside = |path: &&str| names::split(path).0 == names::split(&held.name).0;
            let mut saves =
                held.paths.keys().map(RelPath::as_str).filter(is_beside).chain([held.name.as_str()]);
            held.step.is_some() && !saves.any(|save| own.all().any(|name| are_kin(save, name)))
        };
        let paths = ledger.held.iter().filter(is_other).flat_map(|held| held.paths.keys());
        Self { apart: paths.flat_map(numbered_names).map(line_of).collect(), ..own }
    }

    /// Those of another save of the series.
    pub fn renamed(&self, name: &str) -> Self {
        let part = |part: &String| (!are_kin(part, name)).then(|| part.clone());
        Self {
            name: name.into(),
            parts: self.parts.iter().chain([&self.name]).filter_map(part).collect(),
            ..self.clone()
        }
    }

    fn all(&self) -> impl Iterator<Item = &str> {
        [&self.name].into_iter().chain(&self.parts).map(String::as_str)
    }

    /// The save of this series that a file is in.
    pub fn save_of<'a>(&self, path: &'a RelPath) -> Option<&'a str> {
        numbered_names(path)
            .find(|save| self.all().any(|name| are_kin(save, name)) || self.is_unnamed_part(save, path))
    }

    fn is_unnamed_part(&self, save: &str, file: &RelPath) -> bool {
        let ((folder, last), (own_folder, own_last)) = (names::split(save), names::split(&self.name));
        if self.reach == Reach::Nowhere || self.reach == Reach::Folder && folder != own_folder {
            return false;
        }
        let (Some(read), Some(own)) = (numbers::read(folder, last), numbers::read(own_folder, own_last))
        else {
            return false;
        };
        let word = |name, values: &[u64]| numbers::word_before(name, *values.last()?);
        let counts_alike =
            read.meaning > Meaning::Unsaid || word(last, &read.values) == word(own_last, &own.values);
        let may_be_save = numbers::may_be_save(save, file.as_str(), read.meaning);
        read.meaning == own.meaning
            && numbers::run_folder(save) == numbers::run_folder(&self.name)
            && run_numbers(last) == run_numbers(own_last)
            && numbers::is_occasional(save) == numbers::is_occasional(&self.name)
            && !self.apart.contains(&line_of(save))
            && (may_be_save && counts_alike || read == own && (may_be_save || folder == own_folder))
    }

    /// What the tree has of the checkpoint, if that is any file at all. It has no signal, so it needs quiet.
    pub fn find(&self, tree: &dyn Tree) -> Option<Checkpoint> {
        let (own, mut parts, mut members, mut drafts) =
            (order(&self.name), BTreeSet::new(), Vec::new(), Vec::new());
        for node in tree.nodes() {
            let named = node.path.is_at_or_inside(&self.name).then_some(self.name.as_str());
            let Some(save) = named.or_else(|| self.save_of(&node.path).filter(|save| order(save) == own))
            else {
                continue;
            };
            if is_draft(save, node) {
                drafts.extend(node.is_file().then(|| node.path.clone()));
            } else {
                parts.insert(save);
                members.push(node.clone());
            }
        }
        let mut share =
            Checkpoint { needs_quiet: true, ..Checkpoint::new(self.layout, &self.name, None, members) };
        let mark = share
            .files()
            .find(|node| self.layout == Layout::Numbered && contradictions::is_unfinished_mark(node));
        let fault = mark.map(contradictions::marked_unfinished).or_else(|| shards::stranger(&share.members));
        share.status = match (drafts.first(), fault) {
            (Some(draft), _) => Status::Incomplete(format!("{draft:?} has not been renamed")),
            (None, Some(fault)) => Status::Incomplete(fault),
            (None, None) => Status::Current,
        };
        if self.layout == Layout::Numbered {
            share.markers = files::possible_markers(&share.members);
        }
        share.habits.parts = parts.into_iter().filter(|part| *part != self.name).map(String::from).collect();
        share.debris = drafts;
        (share.files().next().is_some() || !share.debris.is_empty()).then_some(share)
    }

    /// The files of each save of the series, by its numbers, and each with the name of its folder or group.
    pub(super) fn saves<'a>(&self, tree: &'a dyn Tree) -> BTreeMap<SaveOrder, Vec<(&'a str, &'a Node)>> {
        let mut saves = BTreeMap::<_, Vec<_>>::new();
        for node in tree.nodes().iter().filter(|node| node.is_file()) {
            if let Some(save) = self.save_of(&node.path) {
                saves.entry(order(save)).or_default().push((save, node));
            }
        }
        saves
    }

    /// The share of a node that has no part in the series.
    pub fn nothing(&self) -> Checkpoint {
        Checkpoint::new(self.layout, &self.name, None, Vec::new())
    }

    /// Whether the trainer has gone on from the checkpoint. One part's next save does not show that, since each may
    /// have a writer of its own.
    pub fn has_later(&self, tree: &dyn Tree) -> bool {
        let (saves, own) = (self.saves(tree), order(&self.name));
        let later: Vec<_> = saves.iter().filter(|(order, _)| **order > own).map(|(_, files)| files).collect();
        let goes_on = |part: &str| later.iter().copied().flatten().any(|(save, _)| are_kin(save, part));
        let mut weights = saves.get(&own).into_iter().flatten().filter(|(_, node)| files::is_weights(node));
        later.len() > 1 || !later.is_empty() && weights.all(|(part, _)| goes_on(part))
    }
}

pub(super) fn is_draft(save: &str, node: &Node) -> bool {
    numbers::without_temporary(names::split(save).1).is_some()
        || node.is_file()
            && (names::is_draft(node)
                || node.path.as_str().strip_prefix(save).is_some_and(shards::is_temporary))
}

/// Whether both are checkpoints of one series.
pub fn are_kin(name: &str, other: &str) -> bool {
    let ((folder, last), (other_folder, other_last)) = (names::split(name), names::split(other));
    let run = |name| pattern(name).replace(|c: char| !c.is_ascii_digit(), "");
    folder == other_folder && family(last) == family(other_last) && run(last) == run(other_last)
}

/// The numbers that put the saves of a series in order. A rank's is not among them.
pub(super) type SaveOrder = Vec<u128>;

pub(super) fn order(name: &str) -> SaveOrder {
    let (folder, last) = names::split(name);
    if let Some(read) = numbers::read(folder, last).filter(|_| names::parse_coach(last).is_none()) {
        return read.epoch.into_iter().chain(read.values).map(u128::from).collect();
    }
    name.split(|c: char| !c.is_ascii_digit()).filter_map(|digits| digits.parse().ok()).collect()
}

/// The checkpoint of Coach or TensorFlow that a file is named after, also while it is being written.
fn group_of(path: &RelPath) -> Option<&str> {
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

/// The folders around a file, and then its group or the file itself: each that could be a save's name.
pub(super) fn numbered_names(path: &RelPath) -> impl Iterator<Item = &str> {
    let folders = path.as_str().match_indices('/').map(|(end, _)| &path.as_str()[..end]);
    let (folder, last) = names::split(path.as_str());
    let itself = || Some(path.as_str()).filter(|_| numbers::read(folder, last).is_some());
    let has_number = |name: &&str| names::split(name).1.contains(|c: char| c.is_ascii_digit());
    folders.filter(has_number).chain(group_of(path).or_else(itself))
}

/// The checkpoint that a file seems to be of, while no call has shown how the trainer names them.
pub fn any_save_of(path: &RelPath) -> Option<&str> {
    let (folder, last) = names::split(path.as_str());
    let says_so = || numbers::read(folder, last).is_some_and(|read| read.meaning > Meaning::Unsaid);
    numbered_names(path).find(|save| *save != path.as_str() || says_so())
}

/// Whether the file is of an earlier checkpoint of the same series.
pub fn is_before(path: &RelPath, name: &str) -> bool {
    numbered_names(path).any(|save| are_kin(save, name) && order(save) < order(name))
}

pub fn are_of_two_saves(path: &RelPath, other: &RelPath) -> bool {
    numbered_names(other).any(|save| numbered_names(path).any(|own| own != save && are_kin(own, save)))
}
