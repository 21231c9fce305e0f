//! The paths that are, were or may become a part of a checkpoint, judged by name alone. None of them is
//! ever a side file, so a side file can neither overwrite a commit's bytes nor pass for half a save.

use std::collections::BTreeSet;

use super::checkpoint::Checkpoint;
use super::kind::Layout;
use super::numbers::{self, Meaning};
use super::{files, names};
use crate::config::description::{BUILT_IN, Description};
use crate::config::pattern::Pattern;
use crate::disk::ledger::Ledger;
use crate::model::manifest::Manifest;
use crate::model::node::Node;
use crate::model::path::RelPath;

#[derive(Clone, Default)]
pub struct ReservedPaths {
    layouts: Vec<Layout>,
    /// The names of checkpoints and of their files, each with `#` in place of its numbers.
    shapes: BTreeSet<String>,
    /// The last names of checkpoints in the same form. They are reserved in any folder but one of data, such as `rollouts`.
    last_shapes: BTreeSet<String>,
    paths: BTreeSet<String>,
}

fn shape(name: &str) -> String {
    let mut shape = String::new();
    for c in name.chars().map(|c| if c.is_ascii_digit() { '#' } else { c }) {
        if c != '#' || !shape.ends_with('#') {
            shape.push(c);
        }
    }
    shape
}

impl ReservedPaths {
    /// Reserves the names of every known trainer, for a directory whose layout is not known yet.
    pub fn of_any_trainer() -> Self {
        let layouts = Layout::CODED.into_iter().chain(BUILT_IN.iter().map(Layout::Described));
        Self { layouts: layouts.collect(), ..Self::default() }
    }

    pub fn of<'a>(
        layouts: impl Iterator<Item = Layout>,
        checkpoints: impl Iterator<Item = &'a Checkpoint>,
    ) -> Self {
        let mut reserved = Some(layouts.fold(Self::default(), Self::with))
            .filter(|known| !known.layouts.is_empty())
            .unwrap_or_else(Self::of_any_trainer);
        for checkpoint in checkpoints.filter(|checkpoint| !checkpoint.layout.is_snapshot()) {
            checkpoint.habits.parts.iter().chain([&checkpoint.name]).for_each(|name| reserved.add_name(name));
            let is_beside = |node: &&Node| {
                checkpoint.layout == Layout::Numbered
                    && names::split(node.path.as_str()).0 == names::split(&checkpoint.name).0
            };
            reserved
                .shapes
                .extend(checkpoint.own_files().filter(is_beside).map(|node| shape(node.path.as_str())));
            reserved.shapes.extend(checkpoint.attached.keys().map(|path| shape(path.as_str())));
        }
        reserved
    }

    pub fn with(mut self, layout: Layout) -> Self {
        if !self.layouts.contains(&layout) {
            self.layouts.push(layout);
        }
        self
    }

    pub fn add_name(&mut self, name: &str) {
        if name == files::NAME {
            return;
        }
        self.shapes.insert(shape(name));
        let last = shape(names::split(name).1);
        if last.contains('#') && last.contains(char::is_alphabetic) {
            self.last_shapes.insert(last);
        }
    }

    pub fn add_path(&mut self, path: &RelPath) {
        self.paths.insert(path.as_str().into());
    }

    /// Its files, and those that other numbered checkpoints would have in their place.
    pub fn add_manifest(&mut self, manifest: &Manifest) {
        for entry in manifest.saved().filter(|entry| entry.file().is_some() || entry.alias) {
            if manifest.step.is_some() && !entry.shared && !entry.path.belongs_to(&manifest.name) {
                self.shapes.insert(shape(entry.path.as_str()));
            }
            self.add_path(&entry.path);
        }
    }

    pub fn add_ledger(&mut self, ledger: &Ledger) {
        for held in &ledger.held {
            held.habits.parts.iter().chain([&held.name]).for_each(|name| self.add_name(name));
            let files = held.habits.saves.iter().flat_map(|(_, save)| save.kinds.values());
            self.shapes.extend(files.map(|file| shape(&file.example)));
        }
        ledger.installing.iter().for_each(|path| self.add_path(path));
    }

    pub fn holds(&self, path: &RelPath) -> bool {
        let text = path.as_str();
        let is_group = self.layouts.iter().any(|layout| layout.state_path().is_some());
        let ends = text.match_indices(|c| c == '/' || c == '.' && is_group).map(|(end, _)| end);
        let is_named = |start: &str| {
            self.shapes.contains(&shape(start))
                || self.last_shapes.contains(&shape(names::split(start).1))
                    && numbers::may_be_save(start, text, Meaning::Step)
        };
        Layout::is_state(path)
            || self.paths.contains(text)
            || ends.chain([text.len()]).any(|end| is_named(&text[..end]))
            || self.layouts.iter().any(|layout| is_named_by(*layout, path))
    }
}

fn is_named_by(layout: Layout, path: &RelPath) -> bool {
    let text = path.as_str();
    match layout {
        Layout::Coach => names::parse_coach(text).is_some() || names::frozen_graph_number(text).is_some(),
        Layout::Tensorflow => files::parse_shard(text).is_some() || text.ends_with(".index"),
        Layout::Files | Layout::Numbered => false,
        Layout::Described(description) => is_described_by(description, path),
    }
}

fn is_described_by(description: &Description, path: &RelPath) -> bool {
    let name = path.file_name();
    // `*_{step}` would take in TensorBoard's `version_0`.
    let is_telling = |pattern: &&Pattern| {
        let text = pattern.as_str();
        text.starts_with(char::is_alphabetic) && pattern.has_number("step") || text.contains('.')
    };
    let mut patterns =
        description.checkpoint.iter().filter(is_telling).chain(description.renamed_from.iter());
    let unfinished = description.unfinished.as_deref().and_then(|marker| marker.rsplit('}').next());
    patterns.any(|pattern| pattern.matches_within(path.as_str()))
        || description.with.matches(name)
        || description.pointer.as_deref() == Some(name)
        || description.pointer_copy.iter().take(1).any(|copy| copy.matches(name))
        || unfinished.is_some_and(|end| !end.is_empty() && path.as_str().ends_with(end))
}
