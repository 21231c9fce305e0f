//! Cuts the writes to fixed names into saves, however long the pauses within one. A save is over when the trainer writes
//! one of its weights again, and what it wrote is then the model for the next. It does no I/O.

use std::collections::{BTreeMap, BTreeSet};

use super::likeness::{self, REMEMBERED_SAVES};
use super::missed_saves::{Ahead, MissedSaves};
use super::names::family;
use super::notes::{self, LatestSave, NoteWrites, OpeningNote};
use super::numbers;
use super::seen::Stamps;
use super::writes::{FileWrite, PAUSE_NS, Wholeness, Written, is_far_nearer};
use crate::model::habits::{FileKind, FileRole, Makeup};
use crate::model::node::{Node, Stamp};
use crate::model::path::RelPath;

/// Enough for two kinds of save in turn, such as the last and the best.
const REMEMBERED: usize = 2 * REMEMBERED_SAVES;

#[derive(Default)]
pub struct Rewrites {
    /// The last version of each file, and whether it is weights.
    seen: BTreeMap<RelPath, (Written, bool)>,
    /// The weights of the latest save.
    weights: BTreeMap<RelPath, Written>,
    notes: NoteWrites,
    /// The earlier saves, the latest first.
    pub before: Vec<Makeup>,
    /// The files as they were at the end of the last saves that the trainer is known to have gone on from.
    pub succeeded: Vec<Stamps>,
    /// The numbered weights of the last such save that had any.
    succeeded_numbered: Stamps,
    /// The files as they are now, if that is a confirmed save.
    pub confirmed: Option<Stamps>,
    /// A confirmed commit has the weights of the latest save.
    is_committed: bool,
    /// The trainer that wrote what we did not watch may be the one that runs now.
    may_continue: bool,
}

impl Rewrites {
    pub fn new(before: Vec<Makeup>, may_continue: bool) -> Self {
        Self { before, may_continue, ..Self::default() }
    }

    /// A file that is in the bucket when it first shows here is no write, and must not be learned as a save of its own.
    /// Each comes with whether it is weights, and with the step of its numbered save.
    pub fn take_as_seen(
        &mut self,
        files: &[(&Node, bool, Option<u64>)],
        is_committed: impl Fn(&Node) -> bool,
    ) {
        for &(node, is_weights, step) in files {
            if !self.seen.contains_key(&node.path) && is_committed(node) {
                let written = Written { step, ..Written::of(node, Wholeness::Closed) };
                self.seen.insert(node.path.clone(), (written, is_weights));
            }
        }
    }

    pub fn is_news(&self, node: &Node) -> bool {
        self.seen.get(&node.path).is_none_or(|(seen, _)| {
            seen.wholeness == Wholeness::UnderWay || !seen.stamp.is_same_write(node.stamp)
        })
    }

    /// Whether the trainer has begun another save since the one that wrote these numbered weights.
    pub fn has_gone_on_from(&self, weights: &[&Node]) -> bool {
        let is_in_it = |node: &&Node| {
            self.succeeded_numbered.get(&node.path).is_some_and(|stamp| stamp.is_same_write(node.stamp))
        };
        !weights.is_empty() && weights.iter().all(is_in_it)
    }

    pub fn note_commits(&mut self, is_confirmed: impl Fn(&RelPath, Stamp) -> bool) {
        self.is_committed = self.weights.iter().all(|(path, written)| is_confirmed(path, written.stamp));
    }

    /// The place in the order of writes at which the file was last noted.
    pub fn place_of(&self, path: &RelPath) -> u64 {
        self.seen.get(path).map_or(0, |(seen, _)| seen.place)
    }

    /// Takes in all that one look has found. `present` are the paths that it has listed.
    pub fn note(&mut self, mut writes: Vec<FileWrite>, present: &BTreeSet<&RelPath>) {
        writes.sort_by_key(|write| write.node.written_ns);
        let known = self.seen.iter().filter(|_| !writes.is_empty());
        let renamed: BTreeMap<_, _> =
            known.map(|(path, (seen, _))| ((seen.stamp.inode, seen.stamp.mtime_ns), path.clone())).collect();
        let (notes, weights): (Vec<_>, Vec<_>) = writes.into_iter().partition(|write| !write.is_weights);
        for write in notes {
            let written = self.describe(&write);
            let weights_ns =
                weights.iter().map(|write| write.node.written_ns).rfind(|at| *at < written.at_ns);
            self.notes.add(&write.node.path, written.clone(), weights_ns);
            self.seen.insert(write.node.path.clone(), (written, false));
        }
        let missed = MissedSaves::replay(self.finished(), &weights);
        let (mut others, mut previous) = (Vec::<&RelPath>::new(), None);
        for write in weights {
            let (path, written) = (&write.node.path, self.describe(&write));
            let from =
                renamed.get(&(written.stamp.inode, written.stamp.mtime_ns)).filter(|from| *from != path);
            // A first save may have been noted while its folder still had the name of a draft.
            let is_draft =
                |from: &&RelPath| from.ancestors().any(|folder| numbers::looks_temporary(folder.file_name()));
            if let Some(draft) = from.filter(is_draft).and_then(|from| self.weights.remove(from)) {
                self.weights
                    .insert(path.clone(), Written { step: written.step, stamp: written.stamp, ..draft });
            }
            if from.is_none() {
                let ahead = missed.is_ahead((path, &written), (&others, previous.as_ref()), &self.before);
                self.cut_before((path, &written), ahead, &missed, &others);
                if others.first().is_some_and(|other| !self.weights.contains_key(*other)) {
                    others.clear();
                }
                let begun = self.weights.get(path);
                let is_new = begun.map_or(written.is_new, |begun| begun.is_new);
                let may_be_ahead = ahead == Ahead::Perhaps && !others.is_empty()
                    || begun.is_some_and(|begun| begun.may_be_ahead);
                self.weights.insert(path.clone(), Written { is_new, may_be_ahead, ..written.clone() });
                self.is_committed = false;
                others.push(path);
                previous = written.before_ns.map(|_| (path, written.clone())).or(previous);
            }
            self.seen.insert(path.clone(), (written, true));
        }
        self.seen.retain(|path, _| present.contains(path) || self.weights.contains_key(path));
        self.notes.forget_all_but(present);
    }

    /// Begins another save if this write is of one. `others` are the files that this look has put in the latest so far.
    fn cut_before(
        &mut self,
        (path, written): (&RelPath, &Written),
        ahead: Ahead,
        missed: &MissedSaves,
        others: &[&RelPath],
    ) {
        let repeats = self.weights.get(path).is_some_and(|last| last.wholeness != Wholeness::UnderWay);
        if ahead == Ahead::ByTimesAlone {
            self.weights.clear();
        } else if ahead == Ahead::ByEvents || repeats && missed.follows_half_seen_save(path) {
            // A save that we saw only a part of must not become the model for the next.
            let is_kept = |other: &RelPath| missed.are_of_one_save(other, path) && others.contains(&other);
            let kept = self.weights.extract_if(.., |other, _| is_kept(other)).collect();
            self.begin_save(kept);
        } else {
            self.end_save_before(path, written);
        }
    }

    /// The weights that the trainer's latest save has closed. Those that may be ahead are taken to be so.
    fn finished(&self) -> impl Iterator<Item = &RelPath> {
        let has_any_ahead = self.weights.values().any(|written| written.may_be_ahead);
        let counts = move |written: &Written| {
            written.wholeness != Wholeness::UnderWay && written.may_be_ahead == has_any_ahead
        };
        self.weights.iter().filter(move |(_, written)| counts(written)).map(|(path, _)| path)
    }

    fn describe(&self, write: &FileWrite) -> Written {
        let earlier = self.seen.get(&write.node.path).map(|(seen, _)| seen);
        let before_ns = earlier.map_or(write.committed_ns, |seen| {
            if seen.wholeness == Wholeness::UnderWay { seen.before_ns } else { Some(seen.at_ns) }
        });
        // The ledger forgets a note that has changed since its commit.
        let may_have_been_committed = !write.is_watched && !self.before.is_empty();
        let is_usual_note = !write.is_weights
            && (notes::usual_role(&self.before, &write.node.path).is_some() || may_have_been_committed);
        let is_new = earlier.is_none() && !write.was_committed && !is_usual_note;
        Written {
            place: write.told.place.max(self.place_of(&write.node.path)),
            step: write.step,
            is_watched: write.is_watched,
            before_ns,
            is_new,
            ..Written::of(write.node, write.wholeness)
        }
    }

    /// Ends the latest save, if this write is the first of another.
    fn end_save_before(&mut self, path: &RelPath, next: &Written) {
        let kind = family(path.as_str());
        let is_other_step = |(other, written): (&RelPath, &Written)| {
            next.step.is_some()
                && written.step != next.step
                && (written.step.is_some() || family(other.as_str()) == kind)
        };
        // A save may write a file under a new name each time, such as a chunk of a replay buffer.
        let alike = self.weights.keys().filter(|other| family(other.as_str()) == kind).count() as u64;
        let usual = self.before.iter().find(|save| save.is_whole).and_then(|save| save.kinds.get(&kind));
        let has_enough = self.is_committed || next.is_new && usual.is_some_and(|usual| alike >= usual.count);
        let is_numbered_anew =
            has_enough && alike > 0 && next.step.is_none() && !self.weights.contains_key(path);
        let repeats = is_numbered_anew
            || self.weights.get(path).is_some_and(|last| !self.goes_on(&kind, last, next))
            || next.step.is_some() && self.weights.iter().any(is_other_step);
        let span = self.span();
        let is_of_earlier_run =
            !self.may_continue && next.is_watched && self.weights.values().all(|written| !written.is_watched);
        // Files that are new, and closer to the last version of this one than to the next, came late in that save.
        let came_late = self.weights.values().all(|written| written.is_new)
            && span.zip(next.before_ns).is_some_and(|((start, end), before_ns)| {
                before_ns < start && next.at_ns - end > start - before_ns
            });
        match span {
            Some(_) if is_of_earlier_run => self.end_save(&kind, next, false),
            Some(_) if repeats => self.end_save(&kind, next, true),
            Some(_) if came_late && !self.before.is_empty() => {
                let late = self.makeup(|_| true);
                late.weights().for_each(|(kind, file)| {
                    self.before[0].add(kind.clone(), FileKind { after_ms: i64::MAX, ..file.clone() })
                });
                self.note_gone_on();
                self.weights.clear();
            }
            _ => {}
        }
    }

    fn note_gone_on(&mut self) {
        let is_over = |written: &Written| written.is_watched && written.wholeness != Wholeness::UnderWay;
        let numbered = self.weights.iter().filter(|(_, written)| written.step.is_some() && is_over(written));
        let numbered: Stamps = numbered.map(|(path, written)| (path.clone(), written.stamp)).collect();
        if !numbered.is_empty() {
            self.succeeded_numbered = numbered;
        }
    }

    /// Whether the new version only continues the write that the last one was a part of. Where no open file can be seen,
    /// that shows only in a file that grows.
    fn goes_on(&self, kind: &str, last: &Written, next: &Written) -> bool {
        let usual = self.before.iter().filter(|save| save.is_whole).find_map(|save| save.kinds.get(kind));
        let grows = last.stamp.inode == next.stamp.inode && last.stamp.size < next.stamp.size;
        let was_short = usual
            .map_or(next.at_ns - last.at_ns < PAUSE_NS, |usual| likeness::is_short(last.stamp.size, usual));
        last.wholeness == Wholeness::UnderWay || last.wholeness == Wholeness::Closed && grows && was_short
    }

    fn span(&self) -> Option<(i64, i64)> {
        let times = || self.weights.values().map(|written| written.at_ns);
        times().min().zip(times().max())
    }

    /// The same without what only some saves add, such as the best or a rare copy. Notes are placed by this.
    fn usual_span(&self) -> Option<(i64, i64)> {
        let is_usual = |(path, written): &(&RelPath, &Written)| {
            let is_rare = |last: &Makeup| written.is_new && !last.kinds.contains_key(&family(path.as_str()));
            !(numbers::is_occasional(path.as_str())
                || has_number(path) && self.before.first().is_some_and(is_rare))
        };
        let times = || self.weights.iter().filter(is_usual).map(|(_, written)| written.at_ns);
        times().min().zip(times().max()).or_else(|| self.span())
    }

    /// `has_gone_on` says that the same trainer has made the `next` write, to a file of that kind.
    fn end_save(&mut self, kind: &str, next: &Written, has_gone_on: bool) {
        let begun = if has_gone_on { self.take_start_of_next(kind, next) } else { BTreeMap::new() };
        let next_ns = begun.values().map(|written| written.at_ns).min().unwrap_or(next.at_ns);
        // What has lain there since long before the file that is now written again is the trainer's input.
        let oldest_ns = next.before_ns.map_or(i64::MIN, |before_ns| before_ns.saturating_sub(PAUSE_NS));
        self.weights.retain(|_, written| written.is_watched || written.at_ns >= oldest_ns);
        let was_unnumbered =
            |(path, written): &(&RelPath, &Written)| written.step.is_none() && family(path.as_str()) == kind;
        if next.step.is_some() && self.weights.iter().filter(was_unnumbered).count() > 1 {
            self.notes.forget_earlier_saves();
        }
        let latest =
            LatestSave { before: &self.before, span: self.usual_span(), last_new_ns: self.last_new_ns() };
        let later = self.notes.take_those_of_next(latest, next_ns);
        let mut makeup = self.makeup(|_| true);
        let is_closed = self.weights.values().all(|written| written.wholeness != Wholeness::UnderWay);
        let lacks_start = begun.values().any(|written| written.may_be_ahead);
        let was_watched = has_gone_on
            && is_closed
            && !lacks_start
            && self.weights.values().all(|written| written.is_watched);
        makeup.is_whole = std::mem::take(&mut self.is_committed)
            || was_watched
            || likeness::compare(&makeup, &Vec::from_iter(&self.before), false).is_confirmed();
        if was_watched {
            let mut stamps = self.stamps();
            stamps.retain(|path, _| !begun.contains_key(path));
            self.succeeded.insert(0, stamps);
            self.note_gone_on();
            self.succeeded.truncate(REMEMBERED_SAVES);
        }
        self.before.insert(0, makeup);
        self.before.truncate(REMEMBERED);
        self.notes = later;
        self.begin_save(begun);
    }

    fn begin_save(&mut self, first_weights: BTreeMap<RelPath, Written>) {
        self.weights = first_weights;
        self.weights.values_mut().for_each(|written| written.may_be_ahead = false);
    }

    /// The last weights may be the first of the next save, if we began to watch in the middle of it, if a look came late, or
    /// if the trainer has begun to write them only now. The longest rest is then the one between the two saves.
    fn take_start_of_next(&mut self, kind: &str, next: &Written) -> BTreeMap<RelPath, Written> {
        let model = self.before.first().filter(|model| model.is_whole);
        // A save may do without a numbered file, and the next begin with one.
        let may_open = |path: &RelPath| {
            let own = family(path.as_str());
            let mut both =
                self.before.iter().filter_map(|save| save.kinds.get(&own).zip(save.kinds.get(kind)));
            own != kind && both.next().is_none_or(|(own, repeated)| own.after_ms < repeated.after_ms)
        };
        let may_move = |path: &RelPath, written: &Written| {
            !written.is_watched && model.is_none()
                || written.may_be_ahead
                || (written.step.is_some() || written.is_new && has_number(path)) && may_open(path)
                || written.is_new
                    && model.is_some_and(|model| !model.kinds.contains_key(&family(path.as_str())))
        };
        let mut by_time: Vec<_> = self.weights.iter().collect();
        by_time.sort_by_key(|(_, written)| std::cmp::Reverse(written.at_ns));
        let mut longest = (by_time.first().map_or(0, |(_, last)| next.at_ns - last.at_ns), i64::MAX);
        for pair in by_time
            .windows(2)
            .take_while(|pair| may_move(pair[0].0, pair[0].1) && Some(pair[0].1.at_ns) > next.before_ns)
        {
            longest = longest.max((pair[0].1.at_ns - pair[1].1.at_ns, pair[0].1.at_ns));
        }
        // Where a save opens with a new name each time, the next has opened before it writes any file again. A
        // name that comes right after the other files is rather that of a rank which was the last to finish.
        let opening = by_time.last().map(|(path, _)| family(path.as_str())).filter(|opening| opening != kind);
        let repeated_ns =
            by_time.iter().find(|(path, _)| family(path.as_str()) == kind).map(|(_, last)| last.at_ns);
        let reopens = |(path, written): &&(&RelPath, &Written)| {
            written.is_new
                && repeated_ns.is_some_and(|at| {
                    at < written.at_ns && !is_far_nearer(written.at_ns - at, next.at_ns - written.at_ns)
                })
                && Some(family(path.as_str())) == opening
        };
        let next_ns = by_time.iter().rfind(reopens).map_or(longest.1, |(_, written)| written.at_ns);
        self.weights.extract_if(.., |_, written| written.at_ns >= next_ns).collect()
    }

    /// What the latest save has written, of the files that `is_there`.
    pub fn makeup(&self, is_there: impl Fn(&RelPath) -> bool) -> Makeup {
        let (start_ns, mut makeup) = (self.span().map_or(0, |(start, _)| start), Makeup::default());
        let weights = self.weights.iter().map(|(path, written)| (path, written, FileRole::Weights));
        for (path, written, role) in
            weights.chain(self.notes.own(self.latest())).filter(|(path, ..)| is_there(path))
        {
            let (example, bytes, is_checked) =
                (path.as_str().into(), written.stamp.size, written.wholeness == Wholeness::Checked);
            // A note that we did not see written may be set-up, like all that comes before the weights.
            let is_placed = written.is_watched || role == FileRole::Weights;
            let after_ms =
                if is_placed { written.at_ns.saturating_sub(start_ns) / 1_000_000 } else { i64::MIN };
            makeup.add(
                family(path.as_str()),
                FileKind {
                    example,
                    count: 1,
                    bytes,
                    role,
                    after_ms,
                    is_checked,
                    is_numbered: written.step.is_some(),
                },
            );
        }
        likeness::learn_optional(&mut makeup, &Vec::from_iter(&self.before));
        makeup
    }

    /// All the weights, and the latest save's notes.
    pub fn stamps(&self) -> Stamps {
        let fixed = self
            .seen
            .iter()
            .filter(|(_, (seen, is_weights))| *is_weights && seen.step.is_none())
            .map(|(path, (seen, _))| (path, seen));
        let own = self
            .weights
            .iter()
            .chain(self.notes.own(self.latest()).map(|(path, written, _)| (path, written)));
        fixed.chain(own).map(|(path, written)| (path.clone(), written.stamp)).collect()
    }

    pub fn opening_note(&self) -> Option<OpeningNote<'_>> {
        self.notes.opening(self.latest())
    }

    fn latest(&self) -> LatestSave<'_> {
        LatestSave { before: &self.before, span: self.usual_span(), last_new_ns: self.last_new_ns() }
    }

    fn last_new_ns(&self) -> Option<i64> {
        let (_, end_ns) = self.usual_span()?;
        let is_new = |(path, written): &(&RelPath, &Written)| {
            written.is_new && written.step.is_none() && written.at_ns <= end_ns && has_number(path)
        };
        self.weights.iter().filter(is_new).map(|(_, written)| written.at_ns).max()
    }
}

fn has_number(path: &RelPath) -> bool {
    numbers::read("", path.as_str()).is_some()
}

#[cfg(test)]
mod tests;
