//! Finds a run that carries on under another name at each start, such as in a new dated folder under Hydra or rsl_rl. Its
//! saves stay one series, so they are set against those before and pruned with them. A folder whose steps begin elsewhere,
//! or that follows a finished run, is another run.

use std::ops::RangeInclusive;

use super::checkpoint::{Checkpoint, Status};
use super::context::SurveyContext;
use super::survey::Series;
use super::{names, numbers};
use crate::disk::ledger::Held;
use crate::model::node::Node;
use crate::model::path::RelPath;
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
        let base = held.last().filter(|base| base.layout == LEARNED)?;
        let (line, step) = (line_of(&base.name), base.step?);
        let is_written_now = |node: &Node| {
            node.path.is_at_or_inside(&base.name) && node.is_file() && context.has_watched(node)
        };
        let was_there = || !context.tree.nodes().iter().any(is_written_now);
        let goes_on = !context.memory.lock().follows_finished_run && is_next(*steps.start(), base);
        let is_forgotten = base.habits.continues.is_some() && *key < *line && *steps.end() <= step;
        let is_redated = numbers::differ_by_date(key, &line) && (goes_on && was_there() || is_forgotten);
        (is_redated || is_other_ranks_share(context, key, base)).then_some(base)
    })
}

/// A save is named after one of the leader's files, and after a restart the leader may hold another rank's.
fn is_other_ranks_share(context: SurveyContext, key: &str, base: &Held) -> bool {
    let line = line_of(&base.name);
    let is_saved_here =
        |node: &Node| line_of(node.path.as_str()) == line && !context.ledger.was_at_barrier(node);
    context.holds_shares()
        && names::split(key).0 == names::split(&line).0
        && base.paths.keys().any(|path| line_of(path.as_str()) == key)
        && !context.tree.nodes().iter().any(is_saved_here)
}

/// Whether a trainer that has resumed from that commit would soon save this step.
fn is_next(step: u64, base: &Held) -> bool {
    let saved: Vec<_> = base.habits.saves.iter().map(|(step, _)| *step).collect();
    let stride = saved.windows(2).map(|pair| pair[0].abs_diff(pair[1])).max();
    match (base.step.and_then(|last| step.checked_sub(last)), stride) {
        // A trainer may begin by saving what it has loaded. Trials that each save once all have the same step too.
        (Some(0), stride) => stride.is_some(),
        (Some(ahead), stride) => stride.or(base.step).is_some_and(|stride| ahead / 2 <= stride),
        (None, _) => false,
    }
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
        if let Some((latest, before)) = current.split_last_mut() {
            for save in before {
                save.status = Status::Earlier;
                carry_on(save, latest);
            }
        }
        earlier.sort();
    }
    merged
}

/// Gives the latest checkpoint the fixed names of an earlier folder that its own lacks, such as what only a first start writes.
fn carry_on(earlier: &Checkpoint, latest: &mut Checkpoint) {
    let is_replaced = |path: &RelPath| {
        latest.members.iter().any(|own| numbers::differ_by_date(own.path.as_str(), path.as_str()))
    };
    let carried = earlier.shared.iter().filter(|path| !is_replaced(path));
    let carried = carried.filter_map(|path| earlier.member(path).filter(|node| node.is_file())).collect();
    latest.share(carried);
}
