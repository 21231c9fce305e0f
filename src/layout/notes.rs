//! Tells which save each version of a small file belongs to, such as a `state.json` beside the weights. One that is written
//! between two saves may be the last file of the one or the first of the other, and must not be committed with the wrong one.

use std::collections::{BTreeMap, BTreeSet};

use super::names::family;
use super::numbers;
use super::writes::{LEAST_LAP_NS, PAUSE_NS, Wholeness, Written, is_far_nearer};
use crate::model::habits::{FileRole, Makeup};
use crate::model::path::RelPath;

/// A note that is written this often between two saves keeps its own time, as a count of steps does.
const RUNNING_WRITES: usize = 3;

#[derive(Default)]
pub struct NoteWrites(BTreeMap<RelPath, Note>);

struct Note {
    /// Its versions that no earlier save accounts for.
    writes: Vec<Written>,
    is_new: bool,
}

pub struct OpeningNote<'a> {
    pub path: &'a RelPath,
    pub written: &'a Written,
    /// The saves before have begun with it.
    pub is_usual: bool,
}

/// What the notes are placed by.
#[derive(Clone, Copy)]
pub struct LatestSave<'a> {
    /// When its first and its last weights were written, if it has any yet.
    pub span: Option<(i64, i64)>,
    /// When the last of its weights was written that has a new number, and so may be a save by itself.
    pub last_new_ns: Option<i64>,
    /// The earlier saves, the latest first.
    pub before: &'a [Makeup],
}

impl LatestSave<'_> {
    fn end_ns(self) -> i64 {
        self.span.map_or(i64::MIN, |(_, end)| end)
    }

    /// Whether a note that usually comes before the weights is too late to be theirs, so that we have missed its last write.
    fn is_out_of_turn(self, path: &RelPath, written: &Written) -> bool {
        let kind = family(path.as_str());
        let roles: Vec<_> = self.before.iter().filter_map(|save| Some(save.kinds.get(&kind)?.role)).collect();
        let is_habit = roles.len() > 1 && roles.iter().all(|role| *role == FileRole::EarlyNote);
        is_habit || self.span.is_some_and(|(_, end)| written.at_ns.saturating_sub(end) > LEAST_LAP_NS)
    }
}

pub fn usual_role(before: &[Makeup], path: &RelPath) -> Option<FileRole> {
    Some(before.first()?.kinds.get(&family(path.as_str()))?.role)
}

impl NoteWrites {
    /// `weights_ns` is the last write to weights before it. A version that was begun before that has been finished unseen.
    pub fn add(&mut self, path: &RelPath, written: Written, weights_ns: Option<i64>) {
        let note =
            self.0.entry(path.clone()).or_insert_with(|| Note { writes: Vec::new(), is_new: written.is_new });
        let was_begun = |last: &mut Written| {
            weights_ns <= Some(last.at_ns)
                && (last.wholeness == Wholeness::UnderWay || last.stamp.size == 0 && written.stamp.size > 0)
        };
        note.writes.pop_if(was_begun);
        note.writes.push(written);
        note.writes.drain(..note.writes.len().saturating_sub(RUNNING_WRITES));
    }

    pub fn forget_all_but(&mut self, present: &BTreeSet<&RelPath>) {
        self.0.retain(|path, _| present.contains(path));
    }

    /// Several saves have passed for one, so a note that each of them wrote would seem to keep its own time.
    pub fn forget_earlier_saves(&mut self) {
        for note in self.0.values_mut().filter(|note| note.writes.len() >= RUNNING_WRITES) {
            note.writes.remove(0);
        }
    }

    /// Takes out the versions that belong to the save whose weights begin at `next_ns`.
    pub fn take_those_of_next(&mut self, save: LatestSave, next_ns: i64) -> Self {
        let (end_ns, mut later) = (save.end_ns(), BTreeMap::new());
        for (path, note) in &mut self.0 {
            let role = usual_role(save.before, path);
            let has_own = note.writes.first().is_some_and(|first| first.at_ns <= end_ns)
                || !note.is_new && role.is_none();
            let is_nearer_next =
                |written: &Written| next_ns - written.at_ns < written.at_ns.saturating_sub(end_ns);
            let is_of_next = |written: &mut Written| match role {
                _ if written.at_ns >= next_ns => true,
                _ if written.at_ns <= end_ns => false,
                // The role may have been learned wrongly, from saves that followed each other at once.
                Some(_) if is_far_nearer(next_ns - written.at_ns, written.at_ns.saturating_sub(end_ns)) => {
                    true
                }
                Some(role) if has_own => role == FileRole::EarlyNote || is_nearer_next(written),
                Some(FileRole::EarlyNote) => is_nearer_next(written),
                _ => has_own && is_nearer_next(written),
            };
            if note.writes.len() < RUNNING_WRITES
                || role.is_some()
                || note.writes.last().is_some_and(|last| last.at_ns >= next_ns)
            {
                later.extend(
                    note.writes
                        .pop_if(is_of_next)
                        .map(|last| (path.clone(), Note { writes: vec![last], is_new: false })),
                );
            }
        }
        Self(later)
    }

    /// The notes of the latest save, each in the version that belongs to it.
    pub fn own<'a>(
        &'a self,
        save: LatestSave<'a>,
    ) -> impl Iterator<Item = (&'a RelPath, &'a Written, FileRole)> {
        let (start_ns, end_ns) = save.span.unwrap_or((i64::MAX, i64::MIN));
        self.0.iter().filter(|(path, _)| !numbers::is_report(path.as_str())).filter_map(
            move |(path, note)| {
                let role = usual_role(save.before, path);
                let is_own = |written: &&Written| match role {
                    Some(FileRole::LateNote) => written.at_ns >= save.last_new_ns.unwrap_or(start_ns),
                    Some(_) => written.at_ns <= end_ns || note.writes.len() == 1,
                    None => {
                        note.writes.len() < RUNNING_WRITES && written.at_ns.saturating_sub(end_ns) <= PAUSE_NS
                    // What was there before the first save is set-up, until another save writes it too.
                    && (written.at_ns >= start_ns || !note.is_new)
                    }
                };
                let own = note.writes.iter().rfind(is_own).filter(|_| end_ns > i64::MIN)?;
                Some((path, own, if own.at_ns > end_ns { FileRole::LateNote } else { FileRole::EarlyNote }))
            },
        )
    }

    /// The last note that has been written anew since the weights, and may be the first file of the next save.
    pub fn opening(&self, save: LatestSave) -> Option<OpeningNote<'_>> {
        let end_ns = save.end_ns();
        let opening = self.0.iter().filter(|(path, _)| !numbers::is_report(path.as_str())).filter_map(
            |(path, note)| {
                let (since, role) = (
                    note.writes.iter().filter(|written| written.at_ns > end_ns).count(),
                    usual_role(save.before, path),
                );
                let is_rewritten = note.writes.len() > 1
                    || !note.is_new && (role.is_none() || save.span.is_none())
                    || role.is_some()
                        && note.writes.last().is_some_and(|last| save.is_out_of_turn(path, last));
                let has_opened_before = role.is_some() || !note.is_new && note.writes.len() > since;
                ((1..RUNNING_WRITES).contains(&since) && is_rewritten && role != Some(FileRole::LateNote))
                    .then_some(OpeningNote {
                        path,
                        written: note.writes.last()?,
                        is_usual: has_opened_before,
                    })
            },
        );
        opening.max_by_key(|note| (note.is_usual, note.written.at_ns))
    }
}
