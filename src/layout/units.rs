//! Finds the folders and files that a description calls checkpoints, whole or not. A name alone is
//! not enough: a unit also holds a sign of its trainer, or is named like one that does.

use std::collections::{BTreeMap, BTreeSet};

use super::context::SurveyContext;
use super::kind::Layout;
use super::names::{family, is_draft, join, relative, split, stem};
use super::{contradictions, files};
use crate::config::LayoutChoice;
use crate::config::description::Description;
use crate::config::pattern::{Pattern, Patterns};
use crate::model::keys;
use crate::model::node::{Node, NodeKind};
use crate::model::path::RelPath;

pub struct Unit<'a> {
    pub name: &'a str,
    pub step: Option<u64>,
    /// Sorted by path. A folder's own node is among them, where the tree has one.
    pub members: Vec<&'a Node>,
    /// What the trainer will rename or delete.
    pub drafts: Vec<&'a Node>,
    /// The marker that says that it is being written or deleted.
    pub unfinished: Option<&'a Node>,
    pub is_folder: bool,
    /// It still has the temporary name that the trainer builds it under.
    pub is_temporary: bool,
    pub is_signed: bool,
}

impl<'a> Unit<'a> {
    /// A folder that is known to be a checkpoint.
    pub fn folder(name: &'a str, members: Vec<&'a Node>) -> Self {
        Self {
            name,
            step: None,
            members,
            drafts: Vec::new(),
            unfinished: None,
            is_folder: true,
            is_temporary: false,
            is_signed: true,
        }
    }

    pub fn files(&self) -> impl Iterator<Item = &'a Node> + Send {
        self.members.iter().copied().filter(|node| node.kind != NodeKind::Directory)
    }

    pub fn matching(&self, pattern: &Pattern) -> impl Iterator<Item = &'a Node> + Send {
        self.files().filter(|node| pattern.matches(relative(self.name, node.path.as_str())))
    }

    pub fn is(&self, node: &Node, patterns: &Patterns) -> bool {
        patterns.matches(relative(self.name, node.path.as_str()))
    }

    pub fn paths(&self) -> impl Iterator<Item = &'a RelPath> + Send {
        self.members.iter().chain(&self.drafts).map(|node| &node.path)
    }

    /// Whether a save of this trainer could have got just this far.
    pub fn may_be_begun(&self, description: &Description) -> bool {
        let fits = |node: &Node| {
            [&description.begins, &description.signs].iter().any(|known| self.is(node, known))
                || self.is_folder && !files::is_weights(node)
        };
        !description.begins.is_empty() && self.files().all(fits)
    }
}

/// The units of each folder, sorted by step.
pub fn by_folder<'a>(context: SurveyContext<'a>, description: &Description) -> Vec<Vec<Unit<'a>>> {
    let mut folders = BTreeMap::<_, Vec<_>>::new();
    find(context, description)
        .into_iter()
        .for_each(|unit| folders.entry(split(unit.name).0).or_default().push(unit));
    let counts_once = description.pointer.is_none() && description.latest.is_empty();
    folders.values_mut().filter(|_| counts_once).for_each(keep_one_count);
    folders.into_values().collect()
}

fn find<'a>(context: SurveyContext<'a>, description: &Description) -> Vec<Unit<'a>> {
    let mut units = named(context, description);
    if units.is_empty() {
        return units;
    }
    attach(context.tree.nodes(), description, &mut units);
    for unit in &mut units {
        let (folder, name) = split(unit.name);
        let marker =
            description.unfinished.as_ref().map(|m| m.replace("{name}", name).replace("{stem}", stem(name)));
        unit.unfinished = marker.and_then(|marker| context.tree.file(&join(folder, &marker)));
        let is_marked = unit.unfinished.is_some();
        unit.unfinished = unit.unfinished.or(unit
            .members
            .iter()
            .copied()
            .find(|node| contradictions::is_unfinished_mark(node)));
        unit.members.retain(|node| Some(*node) != unit.unfinished);
        unit.is_signed = description.signs.is_empty()
            || is_marked
            || description.latest.matches(name)
            || unit
                .members
                .iter()
                .any(|node| node.path.as_str() != unit.name && unit.is(node, &description.signs))
            || !unit.is_folder && description.signs.matches(name);
    }
    let signed: BTreeSet<_> = units.iter().filter(|unit| unit.is_signed).map(|unit| unit.name).collect();
    let ancestors = |name: &'a str| name.match_indices('/').map(move |(end, _)| &name[..end]);
    let around_signed: BTreeSet<_> = signed.iter().copied().flat_map(ancestors).collect();
    let mut families = context.memory.lock().families.get(&description.name).cloned().unwrap_or_default();
    let held = context.ledger.held.iter().filter(|held| held.layout == description.name);
    families.extend(signed.iter().copied().chain(held.map(|held| &*held.name)).map(family));
    let homes: BTreeSet<_> =
        signed.iter().filter(|_| !description.latest.is_empty()).map(|name| split(name).0).collect();
    let is_first = signed.is_empty() && context.rules.established.is_none_or(Layout::is_snapshot);
    let begun: BTreeSet<_> = signed.iter().map(|name| split(name).0).collect();
    let line = |unit: &Unit<'a>| (split(unit.name).0, family(unit.name));
    let of_other_trainers: BTreeSet<_> =
        units.iter().filter(|unit| !unit.is_signed && !unit.may_be_begun(description)).map(line).collect();
    let may_be_first = |unit: &Unit<'a>| match context.rules.choice {
        LayoutChoice::Auto => !begun.contains(split(unit.name).0) && !of_other_trainers.contains(&line(unit)),
        _ => is_first,
    };
    units.retain(|unit| {
        let is_kin = || {
            unit.step.is_some()
                && (families.contains(&family(unit.name)) || homes.contains(split(unit.name).0))
        };
        let is_inside =
            || ancestors(unit.name).any(|folder| signed.contains(folder) && !around_signed.contains(folder));
        !around_signed.contains(unit.name)
            && (unit.is_signed
                || !is_inside() && (is_kin() || may_be_first(unit) && unit.may_be_begun(description)))
    });
    units.sort_by_key(|unit| unit.step);
    units
}

/// `epoch_1` beside `step_300` counts something else, and would pass for a trainer that has started over.
fn keep_one_count(sorted: &mut Vec<Unit>) {
    let counts_epochs =
        |unit: &Unit| split(unit.name).1.contains("epoch") && !split(unit.name).1.contains("step");
    if sorted.iter().rfind(|unit| unit.is_signed).is_some_and(|highest| !counts_epochs(highest)) {
        sorted.retain(|unit| !counts_epochs(unit));
    }
}

/// A name such as `*{step}` says too little to go by alone.
pub fn is_telling(pattern: &Pattern) -> bool {
    !pattern.as_str().ends_with('*')
        && !pattern.as_str().starts_with("{,")
        && pattern.as_str().replace("{step}", "").contains(char::is_alphabetic)
}

/// Every folder and file with a name that the description gives.
fn named<'a>(context: SurveyContext<'a>, description: &Description) -> Vec<Unit<'a>> {
    let nodes = context.tree.nodes();
    let file_patterns: Vec<_> = description.checkpoint.iter().filter(|pattern| is_telling(pattern)).collect();
    let marker_suffix = description.unfinished.as_deref().and_then(|marker| marker.rsplit('}').next());
    let unit = |name, step, is_folder, is_temporary| Unit {
        step,
        is_folder,
        is_temporary,
        is_signed: false,
        ..Unit::folder(name, Vec::new())
    };
    let (mut folders, mut units) = (BTreeSet::new(), Vec::new());
    for node in nodes.iter().filter(|node| !keys::is_reserved(&node.path)) {
        let (path, name) = (node.path.as_str(), node.path.file_name());
        if node.kind == NodeKind::Directory {
            folders.insert(path);
        } else if !context.tree.is_local() {
            folders.extend(path.match_indices('/').map(|(end, _)| &path[..end]));
        }
        if node.is_file()
            && let Some(pattern) = file_patterns.iter().find(|pattern| pattern.matches(name))
            && !description.with.matches(name)
            && !is_draft(node)
            && description.pointer.as_deref() != Some(name)
            && !marker_suffix.is_some_and(|suffix| name.ends_with(suffix))
        {
            units
                .push(Unit { members: vec![node], ..unit(path, pattern.number("step", name), false, false) });
        }
    }
    for folder in folders {
        let name = split(folder).1;
        let temporary = description.renamed_from.iter().find(|pattern| pattern.matches(name));
        let Some(pattern) = temporary.or(description.checkpoint.iter().find(|pattern| pattern.matches(name)))
        else {
            continue;
        };
        let inside = context.tree.inside(folder);
        let (drafts, members) = context
            .tree
            .node(folder)
            .into_iter()
            .chain(inside)
            .partition(|node| node.is_file() && is_draft(node));
        units.push(Unit {
            members,
            drafts,
            ..unit(folder, pattern.number("step", name), true, temporary.is_some())
        });
    }
    units
}

/// Gives each `with` file to the unit beside it that has its step and the most of its name.
fn attach<'a>(nodes: &'a [Node], description: &Description, units: &mut [Unit<'a>]) {
    if description.with.is_empty() {
        return;
    }
    let mut neighbours: BTreeMap<_, Vec<usize>> = BTreeMap::new();
    for (index, unit) in units.iter().enumerate() {
        neighbours.entry((split(unit.name).0, unit.step)).or_default().push(index);
    }
    for node in nodes.iter().filter(|node| node.kind != NodeKind::Directory) {
        let path = node.path.as_str();
        let (folder, name) = split(path);
        let Some(step) = description.with.iter().find_map(|pattern| pattern.number("step", name)) else {
            continue;
        };
        let likeness = |index: &&usize| {
            let stem = stem(units[**index].name);
            let before_step = stem.rfind(&step.to_string()).map(|at| &stem[..at]);
            let shared = path.bytes().zip(stem.bytes()).take_while(|(a, b)| a == b).count();
            (path.starts_with(stem), before_step.is_some_and(|start| path.starts_with(start)), shared)
        };
        if let Some(&index) =
            neighbours.get(&(folder, Some(step))).and_then(|all| all.iter().max_by_key(likeness))
        {
            units[index].members.push(node);
            units[index].members.sort_by_key(|node| &node.path);
        }
    }
}

/// The number of ranks that the unit's own file names state.
pub fn stated_ranks(unit: &Unit, description: &Description) -> Option<u64> {
    let mut stating = description.ranks.iter().filter(|pattern| pattern.has_number("ranks"));
    stating.find_map(|pattern| {
        unit.files().find_map(|node| pattern.number("ranks", relative(unit.name, node.path.as_str())))
    })
}

/// A kind of file of which some ranks have written theirs and others have not.
pub fn missing_rank(unit: &Unit, description: &Description, ranks: Option<u64>) -> Option<String> {
    description.ranks.iter().find_map(|pattern| {
        let rank = |node: &Node| pattern.number("rank", relative(unit.name, node.path.as_str()));
        let found = unit.matching(pattern).count() as u64;
        let least = unit.matching(pattern).filter_map(rank).max().map(|highest| highest.saturating_add(1));
        let expected = ranks.max(least).filter(|expected| (1..*expected).contains(&found))?;
        Some(format!("{found} of {expected} ranks have written their {pattern:?}"))
    })
}
