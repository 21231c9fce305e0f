//! Finds the numbered folders and files of a trainer that no description knows, one line for each name pattern. A number
//! is a step if its word says so, or once it has been seen to rise while the earlier saves stayed untouched.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use super::context::SurveyContext;
use super::likeness::LONGEST_PAUSE;
use super::numbers::{self, Meaning, NameNumbers};
use super::{files, names};
use crate::model::keys;
use crate::model::name_pattern::{pattern, run_numbers};
use crate::model::node::{Node, NodeKind};
use crate::model::path::RelPath;
use crate::model::series_id::{LEARNED, line_of};

/// Numbers up to this are as often ranks or folds as steps.
const SMALL_NUMBER: u64 = 10;
/// Where the step begins anew with each epoch, each epoch counts for this many steps.
const STEPS_PER_EPOCH: u64 = 1_000_000_000;

/// What one line has at one step: a folder, a file, or one file for each rank.
#[derive(Clone, Default)]
pub struct SaveFiles<'a> {
    pub name: String,
    /// Sorted by path.
    pub nodes: Vec<&'a Node>,
    /// What has yet to be renamed.
    pub drafts: Vec<&'a Node>,
}

impl<'a> SaveFiles<'a> {
    pub fn files(&self) -> impl Iterator<Item = &'a Node> {
        self.nodes.iter().copied().filter(|node| node.is_file() && !files::is_log(node))
    }

    /// An empty folder may as well be what rotation has left.
    pub fn is_begun(&self) -> bool {
        self.files().next().is_some() || self.drafts.iter().any(|node| node.is_file())
    }

    /// From its first write to its last. A folder that has no file yet goes by its own time.
    pub fn written(&self) -> Range<i64> {
        let is_empty = self.files().next().is_none();
        let dated = self.files().chain(self.nodes.iter().chain(&self.drafts).copied().filter(|_| is_empty));
        let times: Vec<_> = dated.map(|node| node.written_ns).collect();
        times.iter().min().copied().unwrap_or(0)..times.iter().max().copied().unwrap_or(0)
    }

    pub fn absorb(&mut self, other: Self) {
        self.nodes.extend(other.nodes);
        self.nodes.sort_by_key(|node| &node.path);
        self.drafts.extend(other.drafts);
    }
}

pub struct SaveLine<'a> {
    pub key: String,
    pub parts: BTreeMap<u64, SaveFiles<'a>>,
    meaning: Meaning,
}

/// A folder or a file with a number in its name.
struct Numbered<'a> {
    node: &'a Node,
    /// Its path once it has been renamed.
    name: String,
    numbers: NameNumbers,
}

pub fn find(context: SurveyContext<'_>) -> Vec<SaveLine<'_>> {
    let mut by_line = BTreeMap::<_, Vec<_>>::new();
    for numbered in context.tree.nodes().iter().filter_map(numbered) {
        by_line.entry(line_of(&numbered.name)).or_default().push(numbered);
    }
    let lines = by_line.into_iter().map(|(key, all)| line(context, key, all));
    let (mut saves, mut others): (Vec<_>, Vec<_>) = lines.partition(|line| has_steps(context, line));
    // What has proved to be a step in one name of a run is one in its other names too.
    let counts = |line: &SaveLine| {
        let count = |(step, part): (&u64, &SaveFiles)| {
            (
                numbers::run_folder(&line.key).to_owned(),
                numbers::word_before(names::split(&part.name).1, *step),
                *step,
            )
        };
        line.parts.iter().map(count).collect::<BTreeSet<_>>()
    };
    let proven: BTreeSet<_> = saves.iter().filter(|_| !others.is_empty()).flat_map(counts).collect();
    let is_proven = |line: &mut SaveLine| {
        !proven.is_disjoint(&counts(line))
            && holds_data(line)
            && has_save(line)
            && !context.memory.lock().not_steps.contains(&line.key)
    };
    saves.extend(others.extract_if(.., is_proven));
    let with_data: BTreeSet<_> = saves
        .iter()
        .filter(|line| holds_data(line))
        .map(|line| names::split(&line.key).0.to_owned())
        .collect();
    others.extend(saves.extract_if(.., |line| {
        !holds_data(line)
            && with_data.contains(names::split(&line.key).0)
            && !has_committed_line(context, &line.key)
    }));
    drop_nested(&mut saves);
    others.into_iter().for_each(|other| attach(other, &mut saves));
    saves
}

fn numbered(node: &Node) -> Option<Numbered<'_>> {
    let (folder, name) = names::split(node.path.as_str());
    let is_data = node.is_file() && !files::is_log(node) && !files::is_media(node);
    if !is_data && node.kind != NodeKind::Directory
        || keys::is_reserved(&node.path)
        || !name.contains(|c: char| c.is_ascii_digit())
    {
        return None;
    }
    let name = numbers::without_temporary(name).unwrap_or_else(|| name.into());
    Some(Numbered { node, numbers: numbers::read(folder, &name)?, name: names::join(folder, &name) })
}

fn line<'a>(context: SurveyContext<'a>, key: String, mut all: Vec<Numbered<'a>>) -> SaveLine<'a> {
    let counts_finely = has_trailing_steps(context, &key, &all);
    let as_counted = |numbers: NameNumbers| match numbers.trailing.filter(|_| counts_finely) {
        Some(step) => NameNumbers { epoch: numbers.values.last().copied(), values: vec![step], ..numbers },
        None => numbers,
    };
    all.iter_mut().for_each(|one| one.numbers = as_counted(one.numbers.clone()));
    let value = |one: &Numbered, back: usize| one.numbers.values.iter().rev().nth(back).copied();
    let varies = |back: &usize| all.iter().any(|one| value(one, *back) != value(&all[0], *back));
    let back = (0..all.first().map_or(0, |one| one.numbers.values.len())).find(varies).unwrap_or(0);
    let mut by_epoch: Vec<_> = all.iter().filter_map(|one| one.numbers.epoch.zip(value(one, back))).collect();
    let held =
        || context.ledger.held.iter().filter(|held| !by_epoch.is_empty() && line_of(&held.name) == key);
    let was_counted = held().any(|held| held.step >= Some(STEPS_PER_EPOCH));
    let committed: Vec<_> = held()
        .filter_map(|held| as_counted(numbers::read("", names::split(&held.name).1)?).epoch.zip(held.step))
        .collect();
    by_epoch.extend(committed);
    by_epoch.sort();
    let counts_epochs =
        was_counted || by_epoch.windows(2).any(|pair| pair[0].0 < pair[1].0 && pair[0].1 >= pair[1].1);
    let mut parts = BTreeMap::<u64, SaveFiles>::new();
    for one in &all {
        let Some(step) = value(one, back) else {
            continue;
        };
        let epochs = one.numbers.epoch.filter(|_| counts_epochs).unwrap_or(0);
        let nodes = [one.node].into_iter().chain(context.tree.inside(one.node.path.as_str()));
        let is_draft =
            |node: &&Node| one.node.path.as_str() != one.name || node.is_file() && names::is_draft(node);
        let (drafts, nodes) = nodes.partition(is_draft);
        let part = parts.entry(step.saturating_add(epochs.saturating_mul(STEPS_PER_EPOCH))).or_default();
        if part.nodes.is_empty() {
            part.name.clone_from(&one.name);
        }
        part.absorb(SaveFiles { name: String::new(), nodes, drafts });
    }
    SaveLine { key, parts, meaning: all.first().map_or(Meaning::Unsaid, |one| one.numbers.meaning) }
}

/// Whether the trailing number is the step. Unlike a rank, it is never small, and unlike a score or a size, it
/// has been seen to rise within one value of the number before it.
fn has_trailing_steps(context: SurveyContext, key: &str, all: &[Numbered]) -> bool {
    if context.holds_shares() || all.iter().any(|one| one.numbers.trailing.is_none()) {
        return false;
    }
    let pair = |numbers: &NameNumbers| numbers.values.last().copied().zip(numbers.trailing);
    let (mut written, mut was_counted) = (BTreeMap::new(), false);
    for held in context.ledger.held.iter().filter(|held| line_of(&held.name) == key) {
        let (folder, name) = names::split(&held.name);
        let known = numbers::read(folder, name).as_ref().and_then(pair);
        was_counted |=
            known.is_some_and(|(_, trailing)| held.step.map(|step| step % STEPS_PER_EPOCH) == Some(trailing));
        written.extend(known.map(|pair| (pair, i64::MIN)));
    }
    written.extend(all.iter().filter_map(|one| Some((pair(&one.numbers)?, one.node.written_ns))));
    let (saves, settle_ns) = (Vec::from_iter(written), context.rules.settle.as_nanos() as i64);
    let neighbours = || saves.iter().zip(saves.iter().skip(1));
    let rises = saves.iter().all(|((_, trailing), _)| *trailing > SMALL_NUMBER)
        && neighbours().all(|(((a, before), _), ((b, after), _))| a != b || after - before > 1);
    let are_apart =
        neighbours().any(|(((a, _), a_ns), ((b, _), b_ns))| a == b && b_ns.saturating_sub(*a_ns) > settle_ns);
    was_counted || rises && are_apart
}

fn is_data(node: &Node) -> bool {
    let renamed = numbers::without_temporary(node.path.file_name()).and_then(|name| RelPath::new(name).ok());
    let renamed = renamed.map(|path| Node { path, ..node.clone() });
    let node = renamed.as_ref().unwrap_or(node);
    files::holds_more_than_notes([node]) && !files::is_media(node) && !files::is_marker(node)
}

fn holds_data(line: &SaveLine) -> bool {
    line.parts.values().any(|part| part.nodes.iter().chain(&part.drafts).any(|node| is_data(node)))
}

fn has_save(line: &SaveLine) -> bool {
    let is_save = |part: &SaveFiles| {
        let may_be = |node: &&Node| numbers::may_be_save(&part.name, node.path.as_str(), line.meaning);
        let counts = |node: &&Node| {
            is_data(node)
                || node.is_file()
                    && node.path.as_str().ends_with(".json")
                    && numbers::names_save(node.path.file_name())
        };
        part.nodes.iter().chain(&part.drafts).copied().filter(counts).any(|node| may_be(&node))
    };
    line.parts.values().any(is_save)
}

fn has_steps(context: SurveyContext, line: &SaveLine) -> bool {
    let is_committed = has_committed_line(context, &line.key);
    if !is_committed && !has_save(line) {
        return false;
    }
    let (mut memory, settle_ns) = (context.memory.lock(), context.rules.settle.as_nanos() as i64);
    if !context.holds_shares() && holds_several_runs(line, settle_ns)
        || context.ledger.held.last().is_some_and(|held| held.habits.not_steps.contains(&line.key))
    {
        memory.not_steps.insert(line.key.clone());
    }
    if line.meaning >= Meaning::Epoch {
        return !memory.not_steps.contains(&line.key);
    }
    let history = memory.rising.entry(line.key.clone()).or_default();
    let is_watched = |part: &SaveFiles| {
        part.files().chain(part.drafts.iter().copied()).any(|node| context.has_watched(node))
    };
    history.extend(
        line.parts
            .iter()
            .filter(|(_, part)| part.is_begun())
            .map(|(step, part)| (*step, (part.written(), is_watched(part)))),
    );
    // A save may have had another number, before its name was understood.
    let is_gone = |step: &u64, written: &Range<i64>| {
        line.parts.range(..step).next().is_none()
            && line.parts.values().all(|part| part.written() != *written)
    };
    history.retain(|step, (written, _)| line.parts.contains_key(step) || is_gone(step, written));
    let gone = history.keys().take_while(|step| !line.parts.contains_key(step)).count();
    for _ in 1..gone {
        history.pop_first();
    }
    let saves: Vec<_> =
        history.iter().map(|(step, (written, is_watched))| (*step, written.clone(), *is_watched)).collect();
    let is_folder = line
        .parts
        .values()
        .any(|part| part.nodes.first().is_some_and(|node| node.kind == NodeKind::Directory));
    let is_named = line.meaning == Meaning::Save && is_folder && numbers::names_save(&line.key);
    // A rank's file is written again by each save, and a step's is not once the next has come.
    let falls = saves
        .windows(2)
        .any(|pair| pair[0].2 && pair[1].2 && pair[0].1.start > pair[1].1.end.saturating_add(settle_ns));
    if !is_named && falls {
        memory.not_steps.insert(line.key.clone());
    }
    // Several nodes cannot share a snapshot, and ranks would begin with 0.
    let must_be_steps = context.holds_shares()
        && !saves.is_empty()
        && saves.iter().all(|(step, _, is_watched)| *step > 0 && *is_watched);
    !memory.not_steps.contains(&line.key)
        && (is_committed
            || is_named
            || must_be_steps
            || is_proven_in_another_run(context, line)
            || rises(&saves, line.meaning, gone > 0, settle_ns))
}

/// Whether a step has got a second name after the trainer had gone on from its first. Then some number that the pattern
/// leaves out tells runs apart, and the newest step does not stand for them all.
fn holds_several_runs(line: &SaveLine, settle_ns: i64) -> bool {
    let depth = line.key.split('/').count();
    let begun = |part: &SaveFiles| {
        let mut by_name = BTreeMap::<_, i64>::new();
        for node in part.files().filter(|node| is_data(node)) {
            let begun_ns = by_name.entry(node.path.as_str().split('/').nth(depth - 1)).or_insert(i64::MAX);
            *begun_ns = node.written_ns.min(*begun_ns);
        }
        by_name.values().min().copied().zip(by_name.values().max().copied())
    };
    let saves: Vec<_> = line.parts.values().filter_map(begun).collect();
    saves.iter().zip(saves.iter().skip(1)).any(|((first_ns, last_ns), (next_ns, _))| {
        first_ns < next_ns && last_ns.saturating_sub(*next_ns) > settle_ns
    })
}

/// `saves` are sorted by number. The first has been deleted if `has_rotated`.
fn rises(saves: &[(u64, Range<i64>, bool)], meaning: Meaning, has_rotated: bool, settle_ns: i64) -> bool {
    let strides: Vec<_> = saves.windows(2).map(|pair| pair[1].0 - pair[0].0).collect();
    let are_apart = saves.windows(2).all(|pair| pair[1].1.start.saturating_sub(pair[0].1.end) > settle_ns);
    let is_small = strides.contains(&1) || saves.iter().all(|(step, ..)| *step < SMALL_NUMBER);
    let may_be_folds = saves.iter().all(|(step, ..)| *step <= SMALL_NUMBER);
    // Steps come at about one interval from 0 on, and a handful of seeds such as 42, 123 and 456 do not.
    let intervals =
        || strides.iter().copied().chain(saves.first().map(|save| save.0).filter(|step| *step > 1));
    let is_even =
        intervals().min().zip(intervals().max()).is_some_and(|(least, most)| most - least <= least / 2);
    let may_be_seeds = !is_even && saves.len() <= SMALL_NUMBER as usize;
    let may_be_runs = meaning == Meaning::Unsaid && (may_be_folds || may_be_seeds);
    let is_regular =
        strides.len() > 1 && strides.iter().all(|stride| *stride == strides[0] && *stride >= SMALL_NUMBER);
    meaning == Meaning::Save && !is_small
        || is_regular
        || has_rotated && !strides.is_empty()
        || are_apart && strides.len() > usize::from(is_small) && !may_be_runs
}

/// Of two lines of which one lies inside the other, the outer is the save, unless its name may be that of a run.
fn drop_nested(lines: &mut Vec<SaveLine>) {
    let around = |line: &SaveLine| {
        let folders = line.key.match_indices('/').map(|(end, _)| line_of(&line.key[..end]));
        folders.collect::<Vec<_>>()
    };
    let holding: BTreeSet<_> =
        lines.iter().filter(|line| line.meaning > Meaning::Unsaid).flat_map(around).collect();
    lines.retain(|line| {
        !holding.contains(&line.key)
            || line.meaning > Meaning::Unsaid && numbers::is_plain(names::split(&line.key).1)
    });
    let keys: BTreeSet<_> = lines.iter().map(|line| line.key.clone()).collect();
    lines.retain(|line| !around(line).iter().any(|key| keys.contains(key)));
}

/// Gives the saves the files beside them that have their numbers, such as `meta_100.json`, if one was written with its
/// save. Such a file with no save is the first of the next one, or the last of one that is being rotated away.
fn attach<'a>(other: SaveLine<'a>, saves: &mut [SaveLine<'a>]) {
    let (folder, name) = names::split(&other.key);
    let is_with = |part: &SaveFiles, save: &SaveFiles| {
        part.written().start >= save.written().start.saturating_sub(LONGEST_PAUSE.as_nanos() as i64)
            && run_numbers(&part.name) == run_numbers(&save.name)
    };
    let is_owner = |line: &&mut SaveLine| {
        let (own_folder, own_name) = names::split(&line.key);
        own_folder == folder
            && !numbers::is_occasional(own_name)
            && other
                .parts
                .iter()
                .any(|(step, part)| line.parts.get(step).is_some_and(|save| is_with(part, save)))
    };
    let Some(owner) = saves.iter_mut().find(is_owner).filter(|_| !numbers::is_occasional(name)) else {
        return;
    };
    for (step, part) in other.parts {
        match owner.parts.get_mut(&step) {
            Some(save) => save.absorb(part),
            // A report or a log of data may well be numbered more finely than the saves.
            None if numbers::is_report(name) || part.files().any(is_data) && !numbers::names_model(name) => {}
            None => drop(owner.parts.insert(step, part)),
        }
    }
}

/// Whether the same names have proved to count steps in a folder that differs only in its numbers, such as a date.
fn is_proven_in_another_run(context: SurveyContext, line: &SaveLine) -> bool {
    let (folder, name) = names::split(&line.key);
    let is_alike = |(other_folder, other_name)| {
        name == pattern(other_name) && names::family(folder) == names::family(other_folder)
    };
    context.ledger.held.iter().any(|held| held.layout == LEARNED && is_alike(names::split(&held.name)))
}

fn has_committed_line(context: SurveyContext, key: &str) -> bool {
    let learned = context.ledger.held.iter().filter(|held| held.layout == LEARNED);
    let mut names = learned.flat_map(|held| held.habits.parts.iter().chain([&held.name]));
    names.any(|name| line_of(name) == key)
        || context
            .memory
            .lock()
            .expected
            .as_ref()
            .is_some_and(|(layout, name)| layout == LEARNED && line_of(name) == key)
}
