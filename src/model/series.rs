//! Where each series of a prefix stands. Head names the newest commit of one, which leads; the others' follow from the catalog.

use std::collections::HashMap;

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

/// The commit that a checkpoint of this series would come after.
pub fn newest_of<'a>(series: Option<SeriesId>, commits: &'a [Commit], head: &'a Head) -> Option<&'a Commit> {
    let newest = head.newest.as_ref()?;
    let Some(series) = series.filter(|series| newest.series().is_none_or(|own| !own.is_same(series))) else {
        return Some(newest);
    };
    let is_of_it =
        |commit: &&Commit| commit.is_resumable() && commit.series().is_some_and(|own| own.is_same(&series));
    commits.iter().filter(is_of_it).max_by_key(|commit| commit.resume_order())
}

/// The unconfirmed commits that no confirmed one of their series has come after, the latest first.
pub fn unconfirmed<'a>(commits: &'a [Commit], head: &'a Head) -> Vec<&'a Commit> {
    let is_last = |commit: &&Commit| {
        newest_of(commit.series(), commits, head)
            .is_none_or(|newest| newest.age_order() <= commit.age_order())
    };
    commits
        .iter()
        .rev()
        .filter(|commit| commit.is_current() && !commit.evidence.confirms())
        .filter(is_last)
        .collect()
}
