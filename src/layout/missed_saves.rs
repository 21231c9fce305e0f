//! Tells whether the files that one look finds are of several saves. File events show it, since they can be cut into saves
//! as a look after each write would have done. Without them only the files' times can. It does no I/O.

use std::collections::{BTreeMap, BTreeSet};

use super::names::family;
use super::writes::{FileWrite, LEAST_LAP_NS, Written};
use crate::model::habits::Makeup;
use crate::model::path::RelPath;

#[derive(Default)]
pub struct MissedSaves<'a> {
    /// How many saves have begun since the last look, by the time of each file's present version.
    saves_begun: BTreeMap<&'a RelPath, usize>,
    /// The save of the last look has written a version that we never saw.
    has_unseen_end: bool,
}

/// The place in the order of writes of one that has yet to end.
const STILL_OPEN: u64 = u64::MAX;

impl<'a> MissedSaves<'a> {
    /// `finished` are the files that the latest save had closed at the last look, and `writes` the new versions, oldest first.
    pub fn replay<'b>(finished: impl Iterator<Item = &'b RelPath>, writes: &[FileWrite<'a>]) -> Self {
        let (mut finished, mut order) = (BTreeSet::from_iter(finished), Vec::new());
        for write in writes.iter().filter(|write| write.step.is_none()) {
            let Some(ended) = &write.told.ended else { continue };
            let places = ended.iter().copied().chain(write.told.is_open.then_some(STILL_OPEN));
            order.extend(places.map(|place| (place, &write.node.path)));
        }
        order.sort_by_key(|(place, _)| *place);
        // A file that is written twice in a row may as well have been opened twice in one save.
        let is_ambiguous = order.windows(2).any(|pair| pair[0].1 == pair[1].1);
        if is_ambiguous || order.iter().all(|(place, _)| *place == STILL_OPEN) {
            return Self::default();
        }
        let (mut missed, mut begun) = (Self::default(), 0);
        for (_, path) in order {
            if finished.contains(path) {
                (begun, finished) = (begun + 1, BTreeSet::new());
            }
            finished.insert(path);
            missed.has_unseen_end |= missed.saves_begun.insert(path, begun) == Some(0);
        }
        missed
    }

    /// Whether the file is a save ahead of the `earlier` ones of this look. `model` is the save before.
    pub fn is_ahead(
        &self,
        (path, written): (&RelPath, &Written),
        earlier: &[(&RelPath, Written)],
        model: Option<&Makeup>,
    ) -> bool {
        let Some((other, _)) = earlier.last() else { return false };
        let Some((own_save, other_save)) = self.saves_begun.get(path).zip(self.saves_begun.get(other)) else {
            return seems_ahead(written, earlier);
        };
        // A trainer may make a file before the others, and fill it after them.
        let after_ms = |path: &RelPath| Some(model?.kinds.get(&family(path.as_str()))?.after_ms);
        let comes_later = after_ms(path).zip(after_ms(other)).is_some_and(|(own, other)| own > other);
        own_save > other_save && !comes_later
    }

    /// Whether the file comes after a save of which we saw only a part.
    pub fn follows_half_seen_save(&self, path: &RelPath) -> bool {
        self.has_unseen_end && self.saves_begun.get(path).is_some_and(|begun| *begun > 0)
    }
}

/// Two ranks that only finish in another order than before are much closer in time than two saves.
fn seems_ahead(written: &Written, earlier: &[(&RelPath, Written)]) -> bool {
    let Some(own_ns) = written.before_ns else { return false };
    let mut rewritten = earlier.iter().filter_map(|(_, other)| Some((other, other.before_ns?)));
    let Some((previous, other_ns)) = rewritten.next_back() else { return false };
    let usual_ns = other_ns.saturating_sub(own_ns).saturating_mul(2).max(LEAST_LAP_NS);
    own_ns < other_ns && written.at_ns - previous.at_ns > usual_ns.min((previous.at_ns - other_ns) / 4)
}
