//! Where each series of a prefix stands. Head names the newest commit of one, which leads; the others' follow from the catalog.

use std::collections::HashMap;
use std::sync::OnceLock;

use super::commit::Commit;
use super::head::Head;
use super::series_id::{SeriesId, numbered};

/// The commit to resume each numbered series from, but for the series of the newest commit. The latest comes first.
pub fn others<'a>(commits: impl IntoIterator<Item = &'a Commit>, head: &'a Head) -> Vec<&'a Commit> {
    let Some(newest) = &head.newest else { return Vec::new() };
    let all: Vec<_> =
        [newest].into_iter().chain(commits.into_iter().filter(|commit| commit.is_resumable())).collect();
    let numbers = numbered(all.iter().map(|commit| commit.series()));
    let mut latest = HashMap::<usize, &Commit>::new();
    for (commit, number) in all.iter().zip(&numbers).filter(|(_, number)| **number != numbers[0]) {
        let Some(number) = number else { continue };
        let known = latest.entry(*number).or_insert(commit);
        if commit.resume_order() > known.resume_order() {
            *known = commit;
        }
    }
    let mut others: Vec<_> = latest.into_values().collect();
    others.sort_by_key(|commit| std::cmp::Reverse(commit.sequence));
    others
}

/// The commits that a run may resume from, by series. A sweep may have thousands, so each is sorted in only once.
pub struct BySeries<'a> {
    commits: &'a [Commit],
    head: &'a Head,
    index: OnceLock<HashMap<String, Vec<&'a Commit>>>,
}

impl<'a> BySeries<'a> {
    pub fn new(commits: &'a [Commit], head: &'a Head) -> Self {
        Self { commits, head, index: OnceLock::new() }
    }

    /// One may be listed twice. A checkpoint that stands for the whole directory is of a series with all.
    pub fn commits_of(&self, series: Option<SeriesId>) -> Vec<&'a Commit> {
        let resumable = self.commits.iter().filter(|commit| commit.is_resumable());
        let Some(series) = series else { return resumable.collect() };
        let index = self.index.get_or_init(|| {
            let mut index = HashMap::<_, Vec<_>>::new();
            for commit in resumable {
                commit
                    .series()
                    .iter()
                    .flat_map(SeriesId::keys)
                    .for_each(|key| index.entry(key).or_default().push(commit));
            }
            index
        });
        series.keys().filter_map(|key| index.get(&key)).flatten().copied().collect()
    }

    /// The commit that a checkpoint of this series would come after.
    pub fn newest_of(&self, series: Option<SeriesId>) -> Option<&'a Commit> {
        let newest = self.head.newest.as_ref()?;
        match series.filter(|series| newest.series().is_none_or(|own| !own.is_same(series))) {
            None => Some(newest),
            series => self.commits_of(series).into_iter().max_by_key(|commit| commit.resume_order()),
        }
    }
}

/// The unconfirmed commits that no confirmed one of their series has come after, the latest first.
pub fn unconfirmed<'a>(commits: &'a [Commit], head: &'a Head) -> Vec<&'a Commit> {
    let by_series = BySeries::new(commits, head);
    let is_last = |commit: &&Commit| {
        by_series.newest_of(commit.series()).is_none_or(|newest| newest.age_order() <= commit.age_order())
    };
    commits
        .iter()
        .rev()
        .filter(|commit| commit.is_current() && !commit.evidence.confirms())
        .filter(is_last)
        .collect()
}
