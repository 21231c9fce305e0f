//! Finds a run that carries on in a new dated folder at each start, as under Hydra or rsl_rl. Its saves stay one series,
//! so they are set against those before and pruned with them. A folder whose steps begin anew is another run.

use std::ops::RangeInclusive;

use super::checkpoint::Status;
use super::context::SurveyContext;
use super::numbers;
use super::survey::Series;
use crate::disk::ledger::Held;
use crate::model::series_id::{LEARNED, line_of};

/// The last commit of the run that the saves of this line belong to. They are at these `steps`.
pub fn last_commit<'a>(
    context: SurveyContext<'a>,
    key: &str,
    steps: RangeInclusive<u64>,
) -> Option<&'a Held> {
    let held = &context.ledger.held;
    let own = held.iter().filter(|held| line_of(&held.name) == key).max_by_key(|held| held.step);
    own.or_else(|| {
        let base = held.last().filter(|base| base.layout == LEARNED && base.evidence.confirms())?;
        let (line, step) = (line_of(&base.name), base.step?);
        let is_this_runs = |node| context.has_watched(node) && node.is_file();
        let was_there = !context
            .tree
            .nodes()
            .iter()
            .any(|node| node.path.is_at_or_inside(&base.name) && is_this_runs(node));
        // A trainer may begin by saving what it has loaded. Trials that each save once all have the same step too.
        let goes_on = *steps.start() > step || *steps.start() == step && base.habits.saves.len() > 1;
        let is_forgotten = base.habits.continues.is_some() && *key < *line && *steps.end() <= step;
        (numbers::differ_by_date(key, &line) && (was_there && goes_on || is_forgotten)).then_some(base)
    })
}

/// The line that the run began with, unless that is this one.
pub fn first_line(key: &str, last_commit: &Held) -> Option<String> {
    let first = last_commit.habits.continues.clone().unwrap_or_else(|| line_of(&last_commit.name));
    (first != key).then_some(first)
}

/// Makes one series of the folders of each such run, in which only the latest checkpoint stays current.
pub fn merge(all: Vec<Series>) -> Vec<Series> {
    let continues = |series: &Series| series.checkpoints.iter().any(|save| save.habits.continues.is_some());
    let (later, mut merged): (Vec<_>, Vec<_>) = all.into_iter().partition(continues);
    for series in later {
        let Some(earlier) = merged.iter_mut().find(|earlier| earlier.id() == series.id()) else {
            merged.push(series);
            continue;
        };
        earlier.checkpoints.extend(series.checkpoints);
        let mut current: Vec<_> =
            earlier.checkpoints.iter_mut().filter(|save| save.status == Status::Current).collect();
        current.sort_by_key(|save| (save.step, save.name.clone()));
        current.into_iter().rev().skip(1).for_each(|save| save.status = Status::Earlier);
        earlier.sort();
    }
    merged
}
