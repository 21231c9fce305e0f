//! Finds the checkpoints that a trainer spares from its own rotation, such as its best few: those that are still here
//! although a later one of their series has been deleted.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use crate::disk::ledger::{Held, Ledger};
use crate::layout::{Series, Survey};
use crate::model::limits;

#[derive(Default)]
pub struct Rotation {
    /// By the key of each series, the steps of the complete saves of the last scan, and the highest that has gone.
    series: BTreeMap<String, (BTreeSet<u64>, Option<u64>)>,
}

impl Rotation {
    /// By the name of each series' current checkpoint, those that are spared, oldest first.
    pub fn spared(&mut self, survey: &Survey, ledger: &Ledger) -> BTreeMap<String, Vec<String>> {
        let mut committed = BTreeMap::<_, Vec<_>>::new();
        for held in &ledger.held {
            held.series()
                .iter()
                .flat_map(|id| id.keys().last())
                .for_each(|key| committed.entry(key).or_default().push(held));
        }
        let of_series = |series: &Series| {
            let (current, key) = (series.current()?, series.id()?.keys().last()?);
            let committed = committed.remove(&key).unwrap_or_default();
            Some((current.name.clone(), self.of_series(key, series, &committed)?))
        };
        survey.series.iter().filter_map(of_series).collect()
    }

    fn of_series(&mut self, key: String, series: &Series, committed: &[&Held]) -> Option<Vec<String>> {
        let current = series.current()?;
        let (seen, deleted) = self.series.entry(key).or_default();
        let present: BTreeSet<_> =
            series.checkpoints.iter().filter_map(|checkpoint| checkpoint.step).collect();
        // A save under a fixed name is written over, which says nothing of the others.
        let was_numbered =
            |step: &u64| committed.iter().all(|held| held.step != Some(*step) || is_numbered(&held.name));
        let known = seen.iter().copied().chain(committed.iter().filter_map(|held| held.step));
        let gone = known.filter(|step| !present.contains(step) && was_numbered(step));
        *deleted = gone.chain(*deleted).filter(|step| Some(*step) < current.step).max();
        let complete = || {
            series
                .checkpoints
                .iter()
                .filter(|checkpoint| checkpoint.is_complete() && is_numbered(&checkpoint.name))
        };
        *seen = complete().filter_map(|checkpoint| checkpoint.step).collect();
        let last = committed.iter().max_by_key(|held| held.step);
        // A trainer that resumes in a new folder never rotates the old one, and forgets which of its files were best.
        let is_elsewhere = |name: &str| Path::new(name).parent() != Path::new(&current.name).parent();
        let was_spared = |name: &String| match (&current.best_few, last) {
            (_, Some(last)) if is_elsewhere(name) => {
                last.best.iter().chain(&last.spared).any(|kept| kept == name)
            }
            (Some(few), _) => few.len() <= limits::SPARED && few.contains(name),
            (None, last) => last.is_some_and(|last| last.spared.contains(name)),
        };
        let spared = complete().filter(|earlier| {
            earlier.name != current.name
                && earlier.step.is_some()
                && (earlier.step < *deleted || was_spared(&earlier.name))
        });
        let mut names: Vec<_> = spared.map(|earlier| earlier.name.clone()).collect();
        names.drain(..names.len().saturating_sub(limits::SPARED));
        Some(names)
    }
}

fn is_numbered(name: &str) -> bool {
    name.rsplit('/').next().is_some_and(|last| last.contains(|c: char| c.is_ascii_digit()))
}
