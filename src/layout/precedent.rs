//! What a checkpoint must hold, by the trainer's word or by the checkpoints before it. No signal covers
//! another rank's late file, a save without a marker, or a copy to a bucket that was cut off.

use std::collections::BTreeMap;

use super::files;
use super::likeness::{self, ONE_WRITE_BYTES, SAME_SIZE_BYTES};
use super::names::{self, family};
use crate::config::description::Description;
use crate::model::node::Node;
use crate::model::path::RelPath;

/// Weights that come this long after the marker are no part of the save.
const LATEST_FILE_NS: i64 = 60_000_000_000;
/// How many earlier checkpoints one is set against. With two, a change in what the trainer saves holds back only one.
pub const MODELS: usize = 2;

#[derive(Clone)]
struct KindCount {
    example: String,
    count: u64,
    bytes: u64,
    are_notes: bool,
}

/// How many files of each kind a checkpoint has.
#[derive(Clone, Default)]
pub struct FileCounts {
    kinds: BTreeMap<String, KindCount>,
    ranks: u64,
    /// The notes that came after its marker, such as an evaluation's result. A save that lacks them is whole.
    pub late_notes: u64,
    /// We watched it being written.
    pub is_watched: bool,
}

/// Why the size of a file does not show that it is whole.
pub enum SizeDoubt {
    Smaller(String),
    /// It is larger than before, of a size that varies, or of a new kind.
    Other(String),
}

/// `file` is its path from the checkpoint's folder.
fn kind_of(name: &str, file: &str) -> String {
    let own_stem = names::stem(names::split(name).1);
    family(file.strip_prefix(own_stem).filter(|rest| rest.starts_with(['.', '-', '_'])).unwrap_or(file))
}

impl FileCounts {
    /// With `only_the_save`, files that were added long afterwards are left out.
    pub fn of(name: &str, files: &[&Node], description: &Description, only_the_save: bool) -> Self {
        let relative = |node: &&Node| names::relative(name, node.path.as_str()).to_owned();
        let markers =
            files.iter().filter(|node| only_the_save && description.marker.matches(&relative(node)));
        let marked_ns = markers.map(|node| node.written_ns).max();
        let mut counts = Self::default();
        for node in files.iter().filter(|node| !files::is_log(node)) {
            let example = relative(node);
            let is_ranked = description.ranks.matches(&example);
            counts.ranks += u64::from(is_ranked);
            let after_ns = marked_ns.map_or(0, |marked_ns| node.written_ns.saturating_sub(marked_ns));
            if !is_ranked && !files::is_weights(node) && after_ns > 0 {
                counts.late_notes += u64::from(after_ns <= LATEST_FILE_NS);
            } else if is_ranked || after_ns <= LATEST_FILE_NS {
                let kind = kind_of(name, &example);
                let kind = counts.kinds.entry(kind).or_insert(KindCount {
                    example,
                    count: 0,
                    bytes: 0,
                    are_notes: true,
                });
                kind.are_notes &= !files::holds_more_than_notes([*node]);
                (kind.count, kind.bytes) = (kind.count + 1, kind.bytes.saturating_add(node.stamp.size));
            }
        }
        counts
    }

    pub fn files(&self) -> u64 {
        self.kinds.values().map(|kind| kind.count).sum::<u64>() + self.late_notes
    }

    pub fn ranks(&self) -> u64 {
        self.ranks
    }

    /// Judges files that nothing else shows to be whole, by the size that their kind has in the first of the models. A
    /// launcher may outlive a worker that died in a write, so that excuses no file that has had one size so far.
    pub fn size_doubt<'a>(
        &self,
        models: &[&Self],
        name: &str,
        unproven: impl IntoIterator<Item = &'a RelPath>,
        has_outlived: bool,
    ) -> Option<SizeDoubt> {
        let doubt = |path: &RelPath| {
            let kind = kind_of(name, names::relative(name, path.as_str()));
            let own = self.kinds.get(&kind)?;
            let before: Vec<_> =
                models.iter().filter_map(|model| Some(model.kinds.get(&kind)?.bytes)).collect();
            let least =
                before.iter().min().map_or(0, |least| least - likeness::tolerance(&before, own.count));
            let may_vary = |usual: u64| before.iter().any(|bytes| *bytes != usual) && own.bytes >= least;
            let sizes = |usual| {
                format!("the files like {path:?} come to {}", likeness::compare_sizes(own.bytes, usual))
            };
            match before.first().copied() {
                _ if own.are_notes && (1..=ONE_WRITE_BYTES * own.count).contains(&own.bytes) => None,
                Some(usual) if own.bytes < usual && !may_vary(usual) => {
                    Some(SizeDoubt::Smaller(sizes(usual)))
                }
                _ if has_outlived => None,
                Some(usual) if (usual..=usual.saturating_add(SAME_SIZE_BYTES)).contains(&own.bytes) => None,
                Some(usual) => {
                    Some(SizeDoubt::Other(format!("{}, and the trainer may have died in one", sizes(usual))))
                }
                None => Some(SizeDoubt::Other(format!("the trainer may have died while it wrote {path:?}"))),
            }
        };
        unproven.into_iter().filter_map(doubt).max_by_key(|doubt| matches!(doubt, SizeDoubt::Smaller(_)))
    }

    /// Whether it has as many weights of each kind, and none that is smaller.
    pub fn has_all_of(&self, other: &Self) -> bool {
        other.kinds.iter().filter(|(_, full)| !full.are_notes).all(|(kind, full)| {
            self.kinds.get(kind).is_some_and(|own| own.count >= full.count && own.bytes >= full.bytes)
        })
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
