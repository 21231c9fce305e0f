//! Sets a node's share against its own shares before it. Those may have been committed too soon, so no commit can be
//! the model, and they are remembered since the trainer may delete them.

use std::collections::{BTreeMap, BTreeSet};

use super::checkpoint::Checkpoint;
use super::files;
use super::precedent::{FileCounts, MODELS, SizeDoubt};
use super::save_names::{self, SaveNames, SaveOrder};
use super::tree::Tree;
use crate::config::description::Description;
use crate::model::node::Node;
use crate::model::path::RelPath;
use crate::model::series_id::line_of;

/// For each series, the weights of the latest shares that have been seen.
#[derive(Default)]
pub struct EarlierShares(BTreeMap<String, BTreeMap<SaveOrder, FileCounts>>);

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
            let is_kept =
                |(save, node): &(&str, &Node)| files::is_weights(node) && !save_names::is_draft(save, node);
            let now = counts(&Vec::from_iter(files.into_iter().filter(is_kept).map(|(_, node)| node)));
            // Rotation takes a save one file at a time.
            if known.get(&order).map_or(1, FileCounts::files) <= now.files() {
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

    fn before(&self, share: &Checkpoint) -> Vec<&FileCounts> {
        let known = self.0.get(&line_of(&share.name)).into_iter();
        let before = known.flat_map(|known| known.range(..save_names::order(&share.name)).rev());
        before.map(|(_, counts)| counts).take(MODELS).collect()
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
            .any(|(_, counts)| counts.files() > own)
            .then(|| "the trainer has begun to delete its files".into())
    }

    /// A kind of weights that they all have more of.
    pub fn lacks(&self, share: &Checkpoint) -> Option<String> {
        counts(&Vec::from_iter(share.files())).lacks(&self.before(share), |_| true)
    }

    /// `unproven` are its files that no format shows to be whole.
    pub fn likeness(
        &self,
        share: &Checkpoint,
        unproven: &BTreeSet<RelPath>,
        has_outlived: bool,
    ) -> ShareLikeness {
        let (own, models) = (counts(&Vec::from_iter(files::weights(&share.members))), self.before(share));
        let Some(last) = models.get(..1) else { return ShareLikeness::First };
        let gap = own.lacks(last, |_| true).map(SizeDoubt::Smaller);
        let doubt = gap.or_else(|| own.size_doubt(&models, "", unproven, has_outlived));
        doubt.map_or(ShareLikeness::Alike, ShareLikeness::Doubt)
    }
}
