//! Sets a node's share against its own shares before it. Those may have been committed too soon, so no commit can be
//! the model, and they are remembered since the trainer may delete them.

use std::collections::{BTreeMap, BTreeSet};

use super::checkpoint::Checkpoint;
use super::kind::Layout;
use super::precedent::{FileCounts, MODELS, SizeDoubt};
use super::save_names::{self, SaveNames, SaveOrder};
use super::tree::Tree;
use super::writes::PAUSE_NS;
use super::{contradictions, files, numbers};
use crate::config::description::Description;
use crate::model::node::Node;
use crate::model::path::RelPath;
use crate::model::series_id::line_of;

/// For each series, the latest shares that have been seen.
#[derive(Default)]
pub struct EarlierShares(BTreeMap<String, BTreeMap<SaveOrder, SeenShare>>);

struct SeenShare {
    weights: FileCounts,
    /// The small files that came with the weights, such as the first rank's `meta.json`.
    notes: FileCounts,
}

impl SeenShare {
    fn of(all: Vec<&Node>) -> Self {
        let (weights, mut notes): (Vec<_>, Vec<_>) =
            all.into_iter().partition(|node| files::is_weights(node));
        let until_ns = weights.iter().map(|node| node.written_ns.saturating_add(PAUSE_NS)).max();
        notes.retain(|node| {
            Some(node.written_ns) <= until_ns
                && !(files::is_log(node)
                    || files::is_media(node)
                    || numbers::is_report(node.path.file_name()))
                && !contradictions::is_unfinished_mark(node)
        });
        Self { weights: counts(&weights), notes: counts(&notes) }
    }

    fn files(&self) -> (u64, u64) {
        (self.weights.files(), self.notes.files())
    }
}

/// What the earlier shares say of one.
pub enum ShareLikeness {
    First,
    Alike,
    Doubt(SizeDoubt),
}

fn counts(files: &[&Node]) -> FileCounts {
    FileCounts::of("", files, &Description::default(), false)
}

impl EarlierShares {
    pub fn note(&mut self, tree: &dyn Tree, series: &SaveNames) {
        let known = self.0.entry(line_of(&series.name)).or_default();
        for (order, files) in series.saves(tree) {
            let renamed = files.into_iter().filter(|(save, node)| !save_names::is_draft(save, node));
            let now = SeenShare::of(renamed.map(|(_, node)| node).collect());
            // Rotation takes a save one file at a time.
            if known.get(&order).map_or((1, 0), SeenShare::files) <= now.files() {
                known.insert(order, now);
            }
        }
        let oldest = known
            .range(..save_names::order(&series.name))
            .nth_back(MODELS - 1)
            .map(|(order, _)| order.clone());
        known.retain(|order, _| Some(order) >= oldest.as_ref());
    }

    pub fn has_any(&self, series: &SaveNames) -> bool {
        self.0.get(&line_of(&series.name)).is_some_and(|known| !known.is_empty())
    }

    fn before(&self, share: &Checkpoint) -> Vec<&SeenShare> {
        let known = self.0.get(&line_of(&share.name)).into_iter();
        let before = known.flat_map(|known| known.range(..save_names::order(&share.name)).rev());
        before.map(|(_, seen)| seen).take(MODELS).collect()
    }

    /// Why the trainer seems to have begun to delete the share: it has fewer weights than it had, or if it was not seen
    /// in time and is the first, than the next has.
    pub fn is_being_deleted(&self, share: &Checkpoint) -> Option<String> {
        let (known, own) =
            (self.0.get(&line_of(&share.name))?, files::weights(&share.members).count() as u64);
        let since = known.range(save_names::order(&share.name)..).take(if self.before(share).is_empty() {
            2
        } else {
            1
        });
        let mut since = since.filter(|_| share.files().next().is_some());
        since
            .any(|(_, seen)| seen.weights.files() > own)
            .then(|| "the trainer has begun to delete its files".into())
    }

    /// A kind of weights that they all have more of.
    pub fn lacks(&self, share: &Checkpoint) -> Option<String> {
        let models: Vec<_> = self.before(share).into_iter().map(|seen| &seen.weights).collect();
        counts(&Vec::from_iter(share.files())).lacks(&models, |_| true)
    }

    /// `unproven` are its files that no format shows to be whole.
    pub fn likeness(
        &self,
        share: &Checkpoint,
        unproven: &BTreeSet<RelPath>,
        has_outlived: bool,
    ) -> ShareLikeness {
        let own = counts(&Vec::from_iter(files::weights(&share.members)));
        let (models, mut notes): (Vec<_>, Vec<_>) =
            self.before(share).into_iter().map(|seen| (&seen.weights, &seen.notes)).unzip();
        let Some(last) = models.get(..1) else { return ShareLikeness::First };
        // A known trainer's notes are the leader's, and have a signal.
        notes.retain(|_| share.layout == Layout::Numbered);
        let lacks_note = || counts(&Vec::from_iter(share.files())).lacks(&notes, |_| true);
        let gap = own.lacks(last, |_| true).or_else(lacks_note).map(SizeDoubt::Smaller);
        let doubt = gap.or_else(|| own.size_doubt(&models, "", unproven, has_outlived));
        doubt.map_or(ShareLikeness::Alike, ShareLikeness::Doubt)
    }
}
