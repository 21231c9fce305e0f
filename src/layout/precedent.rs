//! What a checkpoint must hold, by the trainer's word or by the checkpoints before it. No signal covers
//! another rank's late file, a save without a marker, or a copy to a bucket that was cut off.

use std::collections::BTreeMap;

use super::files;
use super::names::{self, family};
use crate::config::description::Description;
use crate::model::node::Node;

/// A file that comes this long after the marker, such as an evaluation's result, is no part of the save.
const LATEST_FILE_NS: i64 = 60_000_000_000;
/// How many earlier checkpoints one is set against. With two, a change in what the trainer saves holds back only one.
pub const MODELS: usize = 2;

#[derive(Clone)]
struct FileKind {
    example: String,
    count: u64,
    bytes: u64,
}

/// How many files of each kind a checkpoint has.
#[derive(Clone, Default)]
pub struct Makeup {
    kinds: BTreeMap<String, FileKind>,
    ranks: u64,
}

impl Makeup {
    /// With `only_the_save`, files that were added long afterwards are left out.
    pub fn of(name: &str, files: &[&Node], description: &Description, only_the_save: bool) -> Self {
        let relative = |node: &&Node| names::relative(name, node.path.as_str()).to_owned();
        let markers =
            files.iter().filter(|node| only_the_save && description.marker.matches(&relative(node)));
        let until = markers.map(|node| node.written_ns.saturating_add(LATEST_FILE_NS)).max();
        let mut makeup = Self::default();
        for node in files.iter().filter(|node| !files::is_log(node)) {
            let example = relative(node);
            let is_ranked = description.ranks.matches(&example);
            makeup.ranks += u64::from(is_ranked);
            if is_ranked || until.is_none_or(|until| node.written_ns <= until) {
                let own_stem = names::stem(names::split(name).1);
                let kind = family(
                    example
                        .strip_prefix(own_stem)
                        .filter(|rest| rest.starts_with(['.', '-', '_']))
                        .unwrap_or(&example),
                );
                let kind = makeup.kinds.entry(kind).or_insert(FileKind { example, count: 0, bytes: 0 });
                (kind.count, kind.bytes) = (kind.count + 1, kind.bytes.saturating_add(node.stamp.size));
            }
        }
        makeup
    }

    pub fn files(&self) -> u64 {
        self.kinds.values().map(|kind| kind.count).sum()
    }

    pub fn ranks(&self) -> u64 {
        self.ranks
    }

    /// A kind of which each of the models has more. One of them alone may have had a file by chance, and
    /// so a change in what the trainer saves holds back one checkpoint and no more.
    pub fn lacks(&self, models: &[&Self], is_counted: impl Fn(&str) -> bool) -> Option<String> {
        let is_short_of = |name: &String, model: &Self| match (self.kinds.get(name), model.kinds.get(name)) {
            (_, None) => false,
            (None, Some(_)) => true,
            // How data is split over randomly named files varies, and their sum hardly does.
            (Some(own), Some(full)) if name.contains('*') => {
                own.count < full.count && own.bytes < full.bytes / 10 * 9
            }
            (Some(own), Some(full)) => own.count < full.count && is_counted(name),
        };
        let mut kinds = models.first()?.kinds.iter();
        let (name, full) = kinds.find(|(name, _)| models.iter().all(|model| is_short_of(name, model)))?;
        let own = self.kinds.get(name).map_or(0, |own| own.count);
        Some(format!(
            "it has {own} files like {:?}, where the checkpoint beside it has {}",
            full.example, full.count
        ))
    }
}
