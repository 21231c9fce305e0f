//! Finds the lines of saves that a trainer writes in step, such as an actor's and a critic's. Those are committed as one
//! checkpoint, so they can only come back at the same step.

use std::collections::BTreeMap;

use super::checkpoint::Status;
use super::context::SurveyContext;
use super::likeness::REMEMBERED_SAVES;
use super::seen::Begun;
use super::survey::Series;
use super::{names, numbers};
use crate::model::name_pattern::run_numbers;
use crate::model::series_id::line_of;

/// Groups the indexes of the lines, each given as one of its names and its saves. The first of a group gives its name to
/// the commit.
pub fn groups(context: SurveyContext, lines: &[(&str, Begun)]) -> Vec<Vec<usize>> {
    let histories: Vec<_> = lines.iter().map(|(name, begun)| history(context, name, begun)).collect();
    if lines.len() < 2 {
        return (0..lines.len()).map(|index| vec![index]).collect();
    }
    // What the last commit of each line holds beside it.
    let mut held: Vec<_> = context.ledger.held.iter().filter(|held| held.step.is_some()).collect();
    held.sort_by_key(|held| held.step);
    let committed: BTreeMap<_, _> =
        held.iter().map(|held| (line_of(&held.name), held.lines_beside())).collect();
    let first_committed: BTreeMap<_, _> =
        held.iter().rev().filter_map(|held| Some((line_of(&held.name), held.step?))).collect();
    let keys: Vec<_> = lines.iter().map(|(name, _)| line_of(name)).collect();
    let runs: Vec<_> = lines
        .iter()
        .map(|(name, _)| (numbers::run_folder(name), run_numbers(names::split(name).1)))
        .collect();
    // A line that came first in a save may have been committed before the rest, and then again as a part.
    let is_part = |key: &String| {
        let holds =
            |line: &String, other: &String| committed.get(line).is_some_and(|parts| parts.contains(other));
        committed.contains_key(key) && committed.keys().any(|other| holds(other, key) && !holds(key, other))
    };
    let mut order: Vec<_> = (0..lines.len()).collect();
    order.sort_by_cached_key(|index| {
        (
            !committed.contains_key(&keys[*index]),
            is_part(&keys[*index]),
            keys[*index].contains("optim"),
            histories[*index].first_key_value().map(|(step, begun)| (*step, *begun)),
        )
    });
    let mut groups: Vec<Vec<usize>> = Vec::new();
    for index in order {
        let has_held_it = |group: &[usize]| {
            committed.get(&keys[group[0]]).is_some_and(|parts| parts.contains(&keys[index]))
        };
        let joins = |group: &&mut Vec<usize>| {
            let (first, are_committed_together) = (group[0], has_held_it(group));
            let may_be_stages = context.rules.is_final
                && !are_committed_together
                && names::split(&keys[first]).0 != names::split(&keys[index]).0;
            // Only a line that began in the same save can be what the other's first commit had yet to get.
            let has_begun_apart = first_committed
                .get(&keys[first])
                .is_some_and(|step| Some(step) != histories[index].keys().next());
            // A restore brings every rank's files, and the leader goes on with only its own.
            let are_of_ranks = context.holds_shares()
                && are_committed_together
                && names::split(&keys[first]).0 == names::split(&keys[index]).0;
            runs[first] == runs[index]
                && (are_committed_together || !has_begun_apart)
                && (are_committed_together || !committed.contains_key(&keys[index]))
                && numbers::is_occasional(&keys[first]) == numbers::is_occasional(&keys[index])
                && (are_of_ranks || are_in_step(&histories[first], &histories[index]))
                && !(may_be_stages && is_second_stage(&histories[first], &histories[index]))
        };
        match groups.iter_mut().filter(joins).min_by_key(|group| !has_held_it(group)) {
            Some(group) => group.push(index),
            None => groups.push(vec![index]),
        }
    }
    groups
}

/// Makes one series of each group of a known trainer's that are saved in step.
pub fn join(context: SurveyContext, all: Vec<Series>) -> Vec<Series> {
    let begun = |series: &Series| {
        series
            .checkpoints
            .iter()
            .filter(|c| c.files().next().is_some())
            .filter_map(|c| Some((c.step?, c.written().start)))
            .collect()
    };
    let lines: Vec<_> = all
        .iter()
        .map(|series| (series.checkpoints.last().map_or("", |last| last.name.as_str()), begun(series)))
        .collect();
    let groups = groups(context, &lines);
    let mut all: Vec<_> = all.into_iter().map(Some).collect();
    let joined = groups
        .into_iter()
        .filter_map(|group| group.into_iter().filter_map(|index| all[index].take()).reduce(join_two));
    let mut joined: Vec<_> = joined.collect();
    joined.iter_mut().for_each(|series| series.elect(context.rules.since_ns));
    joined
}

fn join_two(mut first: Series, second: Series) -> Series {
    let reached = |series: &Series| {
        series
            .checkpoints
            .iter()
            .filter(|c| c.files().next().is_some())
            .filter_map(|c| Some((c.step?, c.name.clone())))
            .max()
    };
    let (first_reached, second_reached) = (reached(&first), reached(&second));
    let behind = |step: Option<u64>, other: &Option<(u64, String)>| {
        other
            .as_ref()
            .filter(|(last, _)| step > Some(*last))
            .map(|(_, name)| format!("it is saved in step with {name:?}, and that has not reached it"))
    };
    for mut part in second.checkpoints {
        match first.checkpoints.iter_mut().rfind(|own| own.step == part.step) {
            Some(own) => own.absorb(part),
            None => {
                part.status = Status::Incomplete(
                    behind(part.step, &first_reached).unwrap_or("the rest of its save is gone".into()),
                );
                first.checkpoints.push(part);
            }
        }
    }
    for own in &mut first.checkpoints {
        behind(own.step, &second_reached).into_iter().for_each(|why| own.mark_incomplete(why));
    }
    Series { trouble: first.trouble.or(second.trouble), ..Series::of(first.layout, first.checkpoints) }
}

/// The line's latest saves, with those that rotation has taken.
fn history(context: SurveyContext, name: &str, on_disk: &Begun) -> Begun {
    let (key, mut memory) = (line_of(name), context.memory.lock());
    let history = memory.begun.entry(key.clone()).or_insert_with(|| {
        let held = context
            .ledger
            .held
            .iter()
            .filter(|held| held.habits.parts.iter().chain([&held.name]).any(|name| line_of(name) == key));
        held.filter_map(|held| Some((held.step?, i64::MIN))).collect()
    });
    for (step, begun_ns) in on_disk {
        // Rotation makes a save look younger, as it deletes the first files.
        let known = history.entry(*step).or_insert(i64::MIN);
        *known = if *known == i64::MIN { *begun_ns } else { *known };
    }
    while history.len() > REMEMBERED_SAVES {
        history.pop_first();
    }
    history.clone()
}

/// The steps between the last two saves of a line.
pub fn interval(context: SurveyContext, key: &str) -> Option<u64> {
    let memory = context.memory.lock();
    let mut steps = memory.begun.get(key)?.keys().rev();
    Some(steps.next()? - steps.next()?)
}

/// Two stages in turn look like lines in step if the first saved once and the second twice, and the run may end there.
fn is_second_stage(first: &Begun, second: &Begun) -> bool {
    first.len() == 1 && second.len() == 2 && first.values().next() < second.values().next()
}

/// Whether both have saved at the same steps since the later one began, and in turn. One may be a save ahead.
fn are_in_step(a: &Begun, b: &Begun) -> bool {
    let Some(since) = a.keys().next().zip(b.keys().next()).map(|(a, b)| *a.max(b)) else { return false };
    let (a, b): (Vec<_>, Vec<_>) = (a.range(since..).collect(), b.range(since..).collect());
    let common = a.iter().zip(&b).take_while(|(a, b)| a.0 == b.0).count();
    let waits = |ahead: &[(&u64, &i64)], other: &[(&u64, &i64)]| {
        ahead.iter().skip(1).zip(other).all(|(next, own)| own.1 <= next.1 || *next.1 == i64::MIN)
    };
    common > 0 && a.len() + b.len() <= 2 * common + 1 && waits(&a, &b) && waits(&b, &a)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn saves_in_turn_are_in_step_and_stages_or_other_intervals_are_not() {
        let in_step = |a: &[(u64, i64)], b: &[(u64, i64)]| {
            are_in_step(&a.iter().copied().collect(), &b.iter().copied().collect())
        };
        assert!(in_step(&[(10, 1), (20, 3)], &[(10, 2), (20, 4)]));
        assert!(in_step(&[(10, 1), (20, 3), (30, 5)], &[(20, 4)]));
        assert!(!in_step(&[(10, 1), (20, 2), (30, 3)], &[(10, 4), (20, 5)]));
        assert!(!in_step(&[(10, 1), (20, 3), (30, 4)], &[(10, 2)]));
        assert!(!in_step(&[(10, 1), (20, 2), (30, 4), (40, 5)], &[(20, 3), (40, 6)]));
    }
}
