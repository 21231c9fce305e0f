//! Tells whether the files that one look finds are of several saves. File events can show it, when they are cut into saves
//! as a look after each of them would have done. A trainer may also open a file twice in one save, so the events count
//! only where they agree with the order of the saves before. It does no I/O.

use std::cmp::Ordering;
use std::collections::{BTreeMap, BTreeSet};

use super::names::family;
use super::writes::{FileWrite, LEAST_LAP_NS, Written};
use crate::model::habits::Makeup;
use crate::model::path::RelPath;

/// The place in the order of writes of one that has yet to end.
const STILL_OPEN: u64 = u64::MAX;

/// Whether a file is a save ahead of one that was written before it.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Ahead {
    No,
    /// It was opened before and after the other, and no earlier save shows which of the two comes first.
    Perhaps,
    ByEvents,
    ByTimesAlone,
}

#[derive(Default)]
pub struct MissedSaves<'a> {
    /// How many saves have begun since the last look, by the time of each file's present version.
    saves_begun: BTreeMap<&'a RelPath, usize>,
    repeated: BTreeSet<&'a RelPath>,
    /// The save of the last look has written a version that we never saw.
    has_unseen_end: bool,
}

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
        // A file that is closed twice in a row may have been reopened, or have ended one save and begun the next.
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
            if let Some(earlier) = missed.saves_begun.insert(path, begun) {
                missed.has_unseen_end |= earlier == 0;
                missed.repeated.insert(path);
            }
        }
        missed
    }

    /// `others` are the files that this look has put in the latest save so far, and `previous` the last one that it has
    /// found written anew. `before` are the earlier saves.
    pub fn is_ahead(
        &self,
        (path, written): (&RelPath, &Written),
        (others, previous): (&[&RelPath], Option<&(&RelPath, Written)>),
        before: &[Makeup],
    ) -> Ahead {
        let own_save = self.saves_begun.get(path);
        let is_earlier =
            |other: &&&RelPath| self.saves_begun.get(**other).is_some_and(|save| Some(save) < own_save);
        let mut earlier = others.iter().take_while(is_earlier).peekable();
        // The times mislead if the versions that we last saw of the two files were of different saves.
        let is_in_turn = |other: &RelPath| {
            let comes_later = usual_order(before, path, other).is_none_or(Ordering::is_gt);
            own_save.is_some()
                && (!self.repeated.contains(path) || self.are_of_one_save(path, other) && comes_later)
        };
        if previous.is_some_and(|(other, previous)| seems_ahead(written, previous) && !is_in_turn(other)) {
            return if earlier.peek().is_some() { Ahead::ByEvents } else { Ahead::ByTimesAlone };
        }
        let by_usual_order = |other: &&RelPath| match usual_order(before, path, other) {
            Some(Ordering::Less) => Ahead::ByEvents,
            Some(Ordering::Greater) => Ahead::No,
            Some(Ordering::Equal) | None => Ahead::Perhaps,
        };
        earlier.map(by_usual_order).max().unwrap_or(Ahead::No)
    }

    pub fn are_of_one_save(&self, path: &RelPath, other: &RelPath) -> bool {
        self.saves_begun.get(path) == self.saves_begun.get(other)
    }

    /// Whether the file comes after a save of which we saw only a part.
    pub fn follows_half_seen_save(&self, path: &RelPath) -> bool {
        self.has_unseen_end && self.saves_begun.get(path).is_some_and(|begun| *begun > 0)
    }
}

/// When the one file was written, against the other, in the latest of the saves that had both.
fn usual_order(saves: &[Makeup], path: &RelPath, other: &RelPath) -> Option<Ordering> {
    let (own, other) = (family(path.as_str()), family(other.as_str()));
    saves.iter().find_map(|save| Some(save.kinds.get(&own)?.after_ms.cmp(&save.kinds.get(&other)?.after_ms)))
}

/// Two ranks that only finish in another order than before are much closer in time than two saves.
fn seems_ahead(written: &Written, previous: &Written) -> bool {
    let Some((own_ns, other_ns)) = written.before_ns.zip(previous.before_ns) else { return false };
    let usual_ns = other_ns.saturating_sub(own_ns).saturating_mul(2).max(LEAST_LAP_NS);
    own_ns < other_ns && written.at_ns - previous.at_ns > usual_ns.min((previous.at_ns - other_ns) / 4)
}
