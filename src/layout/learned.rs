//! Makes checkpoints of the numbered saves that no description knows. Each is one step's folders and files, and the newest
//! of a series also has the fixed names around it, as they were at that save.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use super::checkpoint::{Checkpoint, Status};
use super::context::SurveyContext;
use super::finding::Finding;
use super::fixed_names::{self, Beside};
use super::kind::Layout;
use super::lines::{self, SaveFiles, SaveLine};
use super::numbers::Meaning;
use super::pointers::OwnPointer;
use super::survey::Series;
use super::weigh;
use super::{continuation, files, in_step, names, numbered, numbers, passing, pointers, run_files};
use crate::error::Result;
use crate::model::evidence::Evidence;
use crate::model::habits::{FileRole, Makeup};
use crate::model::keys;
use crate::model::node::{Node, NodeKind};
use crate::model::series_id::line_of;

/// Lines that are saved in step. Each save comes with the names of its other parts.
pub struct Joined<'a> {
    key: String,
    saves: BTreeMap<u64, (SaveFiles<'a>, Vec<String>)>,
}

impl Joined<'_> {
    pub fn parts(&self) -> impl Iterator<Item = &SaveFiles<'_>> {
        self.saves.values().map(|(save, _)| save)
    }

    /// All that a pointer may call each save by.
    fn names(&self) -> Vec<(&str, Option<u64>)> {
        let mut all = Vec::new();
        for (step, (save, _)) in &self.saves {
            let paths = save.nodes.iter().map(|node| node.path.as_str());
            let beside =
                paths.filter(|path| *path != save.name && names::split(path).0 == names::split(&save.name).0);
            all.extend([save.name.as_str()].into_iter().chain(beside).map(|name| (name, Some(*step))));
        }
        all
    }

    fn bytes(&self) -> u64 {
        self.parts().map(|save| save.files().map(|node| node.stamp.size).sum()).max().unwrap_or(0)
    }
}

pub fn find(context: SurveyContext<'_>) -> Vec<Joined<'_>> {
    let lines = lines::find(context);
    let begun = |line: &SaveLine| {
        let written = line.parts.iter().filter(|(_, part)| part.is_begun());
        written.map(|(step, part)| (*step, part.written().start)).collect()
    };
    let named: Vec<_> = lines.iter().map(|line| (line.key.as_str(), begun(line))).collect();
    let join = |group: Vec<usize>| {
        let mut saves = BTreeMap::<_, (SaveFiles, Vec<String>)>::new();
        for (step, part) in group.iter().flat_map(|index| &lines[*index].parts) {
            let (save, others) = saves.entry(*step).or_insert_with(|| {
                (SaveFiles { name: part.name.clone(), ..SaveFiles::default() }, Vec::new())
            });
            others.extend((save.name != part.name).then(|| part.name.clone()));
            save.absorb(part.clone());
        }
        Joined { key: lines[group[0]].key.clone(), saves }
    };
    in_step::groups(context, &named).into_iter().map(join).collect()
}

/// `awaited` says of some folders which trainer's signal they may yet get. `has_fixed_names` is false beside a known
/// trainer, where all else is a side file.
pub async fn series(
    context: SurveyContext<'_>,
    all: &[Joined<'_>],
    awaited: &BTreeMap<String, String>,
    has_fixed_names: bool,
) -> Result<Vec<Series>> {
    let mut pointers = Vec::new();
    for joined in all {
        pointers.push(pointers::find(context, None, &joined.names()).await?);
    }
    let saved: BTreeSet<_> = all
        .iter()
        .flat_map(Joined::parts)
        .flat_map(|save| save.nodes.iter().chain(&save.drafts).copied())
        .chain(pointers.iter().flatten().map(|pointer| &pointer.node))
        .map(|node| &node.path)
        .collect();
    let is_fixed = |node: &&Node| {
        let is_link = matches!(node.kind, NodeKind::Symlink(_)) && !keys::is_reserved(&node.path);
        let is_file =
            node.is_file() && files::may_travel_alone(node) && !files::is_log(node) && !files::is_media(node);
        has_fixed_names && !saved.contains(&node.path) && (is_link || is_file)
    };
    let homes = homes(context, all);
    let written = |index: &&usize| all[**index].parts().map(|save| save.written().end).max();
    let latest_dated =
        homes.values().max_by_key(written).filter(|index| numbers::is_dated(&all[**index].key));
    let mut fixed = vec![Vec::new(); all.len()];
    for node in context.tree.nodes().iter().filter(is_fixed) {
        let path = node.path.as_str();
        let folders = path.rmatch_indices('/').map(|(end, _)| &path[..end]).chain([""]);
        let run = numbers::run_folder(path);
        let mut in_its_run = folders.take_while(|folder| folder.len() >= run.len());
        // A pointer above the dated folders names the latest, and what came with its commit from an earlier one stays with it.
        let is_of_latest = |index: &&usize| match run {
            "" => pointers::may_point(node),
            _ => {
                context.is_committed(node)
                    && numbers::differ_by_date(run, numbers::run_folder(&all[**index].key))
            }
        };
        let above = || latest_dated.filter(is_of_latest);
        if let Some(index) = in_its_run.find_map(|folder| homes.get(folder)).or_else(above) {
            fixed[*index].push(node);
        }
    }
    let (mut series, lines) = (Vec::new(), all.iter().map(|joined| joined.key.as_str()).collect());
    for (index, (joined, mut fixed)) in all.iter().zip(fixed).enumerate() {
        drop_running_data(context, joined, &mut fixed);
        numbered::forget_other_series(context, &joined.key, &lines);
        let home = homes.iter().find(|(_, owner)| **owner == index).map(|(home, _)| *home);
        series.push(
            Box::pin(one(context, joined, &pointers[index], home.map(|home| (home, fixed)), awaited)).await?,
        );
    }
    let has_state = |series: &Series| {
        series.checkpoints.iter().any(|save| save.rewrites_fixed_names() || !save.restless.is_empty())
    };
    let runs: BTreeSet<_> = all
        .iter()
        .zip(&series)
        .filter(|(_, series)| has_state(series))
        .map(|(joined, _)| numbers::run_folder(&joined.key))
        .collect();
    for (joined, series) in all.iter().zip(&mut series) {
        let yields_lead = runs.contains(numbers::run_folder(&joined.key)) && !has_state(series);
        series.checkpoints.iter_mut().for_each(|checkpoint| checkpoint.yields_lead = yields_lead);
    }
    Ok(continuation::merge(series))
}

/// Takes out the numbered data that is written between the saves, such as each step's rollouts. That would keep every save
/// from coming to rest, so it travels as side files. Data that comes once with each save, such as a replay buffer, stays.
fn drop_running_data(context: SurveyContext, joined: &Joined, fixed: &mut Vec<&Node>) {
    let numbered = |node: &Node| {
        node.path.ancestors().chain([node.path.clone()]).find_map(|name| {
            let (folder, last) = names::split(name.as_str());
            let read = numbers::read(folder, last).filter(|read| read.meaning >= Meaning::Epoch)?;
            let is_data = !numbers::may_be_save(name.as_str(), node.path.as_str(), read.meaning);
            Some((line_of(name.as_str()), *read.values.last()?)).filter(|_| is_data)
        })
    };
    let held = context.ledger.held.iter().filter(|held| line_of(&held.name) == joined.key);
    let committed = held.flat_map(|held| held.habits.saves.iter().map(|(step, _)| *step));
    let saves: BTreeSet<_> = joined.saves.keys().copied().chain(committed).collect();
    let (newest, before) = (saves.last().copied(), saves.iter().nth_back(1).copied());
    let found: Vec<_> = fixed.iter().map(|node| numbered(node)).collect();
    let is_between = |(_, step): &&(String, u64)| before < Some(*step) && Some(*step) < newest;
    let finer: BTreeSet<_> = found.iter().flatten().filter(is_between).map(|(line, _)| line).collect();
    let mut runs = found
        .iter()
        .map(|data| data.as_ref().is_some_and(|(line, step)| Some(*step) > newest || finer.contains(line)));
    let kinds =
        fixed.extract_if(.., |_| runs.next() == Some(true)).map(|node| names::family(node.path.as_str()));
    let kinds: BTreeSet<_> = kinds.collect();
    if !finer.is_empty() {
        context.memory.lock().running_data.extend(kinds);
    }
}

/// The series that the fixed names in each folder go with: the only one of a run, or else the one that has had them, or
/// else the one that is seen to save most often, or else the largest in that folder.
fn homes<'a>(context: SurveyContext, all: &'a [Joined]) -> BTreeMap<&'a str, usize> {
    let mut by_run = BTreeMap::<_, Vec<_>>::new();
    all.iter()
        .enumerate()
        .for_each(|(index, joined)| by_run.entry(numbers::run_folder(&joined.key)).or_default().push(index));
    let with_fixed_names = context.ledger.held.iter().filter(|held| !held.habits.rewrites.is_empty());
    let had_them: BTreeSet<_> = with_fixed_names.map(|held| line_of(&held.name)).collect();
    let mut homes = BTreeMap::new();
    for (run, mut indexes) in by_run {
        let is_usual = |index: &usize| !numbers::is_occasional(&all[*index].key);
        indexes.sort_by_cached_key(|index| {
            let joined = &all[*index];
            let interval = in_step::interval(context, &joined.key).filter(|_| !context.rules.is_once);
            (is_usual(index), had_them.contains(&joined.key), interval.map(Reverse), joined.bytes())
        });
        let folders: BTreeSet<_> = indexes
            .iter()
            .filter(|index| is_usual(index))
            .map(|index| line_of(names::split(&all[*index].key).1))
            .collect();
        let are_alike = folders.len() < indexes.iter().filter(|index| is_usual(index)).count();
        let home = |index: &usize| if are_alike { names::split(&all[*index].key).0 } else { run };
        homes.extend(indexes.iter().map(|index| (home(index), *index)));
    }
    homes
}

async fn one(
    context: SurveyContext<'_>,
    joined: &Joined<'_>,
    found: &[OwnPointer],
    home: Option<(&str, Vec<&Node>)>,
    awaited: &BTreeMap<String, String>,
) -> Result<Series> {
    let pointed = found.iter().filter_map(|pointer| Some((pointer.step?, pointer.node.written_ns))).collect();
    let mut judged = numbered::judge(context, &joined.key, &joined.saves, &pointed).await?;
    for (checkpoint, found) in &mut judged {
        // A pointer or a marker of its own shows that it is not half of that trainer's save.
        let has_signal = checkpoint.habits.saves.last().is_some_and(|(_, own)| own.has_signal);
        if let (Finding::Open(_), Some(why), false) = (&*found, awaited.get(&checkpoint.name), has_signal) {
            *found = Finding::AwaitsSignal(why.clone());
        }
    }
    if let Some((last, _)) = judged.last_mut() {
        last.signal_ns = signal_ns(last, found);
    }
    // An earlier save no longer has the fixed names as they were.
    let (mut may_fall_back, mut noted_ns) = (true, None);
    let mut fixed = Vec::new();
    if let Some(((scope, mut nodes), (last, finding))) = home.zip(judged.last_mut()) {
        // Until the newest save has weights, the fixed names still go with the one before it.
        let saves = joined.saves.iter().rev().filter(|(step, _)| Some(**step) <= last.step);
        let mut weights =
            saves.map(|(step, (save, _))| (*step, numbered::weights(&save.files().collect::<Vec<_>>())));
        let (step, weights) = weights.find(|(_, weights)| !weights.is_empty()).unwrap_or_default();
        let beside = Beside { scope, step, weights: weights.clone(), signal_ns: last.signal_ns };
        (_, last.restless) = passing::take(context, Some(&beside), &mut nodes).await?;
        last.best = best(&nodes, &joined.names());
        last.share(nodes.clone());
        let files: Vec<_> = nodes.iter().copied().filter(|node| node.is_file()).collect();
        let of_fixed_names = fixed_names::judge(context, last, Some(beside), &files).await?;
        // A trainer that only now and then keeps a numbered copy goes on under its fixed names.
        let has_gone_on = last.step == Some(step)
            && context
                .memory
                .lock()
                .rewrites
                .get(scope)
                .is_some_and(|saves| saves.has_gone_on_from(&weights));
        if has_gone_on && matches!(finding, Finding::Open(_) | Finding::AwaitsSignal(_)) {
            *finding = Finding::Confirmed(Evidence::Succession);
            let stamps = last.own_files().map(|node| (node.path.clone(), node.stamp)).collect();
            context.memory.lock().whole_saves.push(stamps);
        }
        *finding = finding.clone().and(of_fixed_names);
        let saves = last.habits.rewrites.values().flatten();
        let rewritten: BTreeSet<_> = saves
            .flat_map(|save| save.kinds.values())
            .filter(|file| file.role != FileRole::Weights)
            .map(|file| file.example.as_str())
            .collect();
        let has_moved_on = |node: &&Node| {
            (files::is_saved(node) || rewritten.contains(node.path.as_str())) && !context.is_committed(node)
        };
        may_fall_back = !files.iter().any(has_moved_on);
        // A note may open each save although no two saves have shown that yet.
        let is_rewritten = |node: &&&Node| {
            (context.ledger.known(&node.path).is_some() || run_files::is_fixed_state(node))
                && !context.is_committed(node)
                && !numbers::is_report(node.path.as_str())
        };
        noted_ns = files.iter().filter(is_rewritten).map(|node| node.written_ns).max();
        fixed = nodes;
    }
    let (mut checkpoints, mut has_confirmed) = (Vec::new(), false);
    for (mut checkpoint, finding) in judged {
        weigh::apply(context, &mut checkpoint, finding, has_confirmed);
        has_confirmed |= checkpoint.is_complete() && checkpoint.evidence.confirms();
        checkpoints.push(checkpoint);
    }
    let last = checkpoints.len().saturating_sub(1);
    let has_its_fixed_names = |index: &usize| {
        *index == last || may_fall_back && noted_ns <= Some(checkpoints[*index].written().end)
    };
    if let Some(index) = checkpoints.iter().rposition(Checkpoint::is_complete).filter(has_its_fixed_names) {
        let (best, mut rewrites) =
            (checkpoints[last].best.clone(), checkpoints[last].habits.rewrites.clone());
        // The first of these stands for the commit's own save, and so must not be the half that has come after it.
        let is_later = |save: &Makeup| {
            save.weights()
                .any(|(_, file)| checkpoints[last].own_files().any(|node| node.path.as_str() == file.example))
        };
        rewrites.values_mut().for_each(|saves| saves.retain(|save| index == last || !is_later(save)));
        let current = &mut checkpoints[index];
        (current.status, current.best, current.habits.rewrites) = (Status::Current, best, rewrites);
        current.awaits_weights |= index < last;
        current.share(fixed);
    }
    // Those before it are of no use without evidence, and must not pass for the run's latest work.
    for earlier in checkpoints.iter_mut().take(last).filter(|earlier| earlier.status != Status::Current) {
        if let Some(why) = earlier.evidence.doubt().map(String::from) {
            earlier.status = Status::Incomplete(why);
        }
    }
    pointers::give(found, &mut checkpoints);
    Ok(Series::of(Layout::Numbered, checkpoints))
}

/// A pointer that was written before the save, or that names another, is no signal of its end.
fn signal_ns(save: &Checkpoint, pointers: &[OwnPointer]) -> Option<i64> {
    let end_ns = save.written().end;
    let naming = pointers.iter().filter(|pointer| pointer.step == save.step);
    let pointed_ns = naming.map(|pointer| pointer.node.written_ns).filter(|at| *at >= end_ns).max();
    let is_marked = save.habits.saves.last().is_some_and(|(_, own)| own.has_signal)
        || save.own_files().any(|node| node.stamp.size == 0 && node.written_ns == end_ns);
    pointed_ns.or(is_marked.then_some(end_ns))
}

/// The save that a link such as `best` leads to.
fn best(fixed: &[&Node], saves: &[(&str, Option<u64>)]) -> Option<String> {
    fixed.iter().find_map(|node| match &node.kind {
        NodeKind::Symlink(target) => {
            Some(node.path.resolve(target)).filter(|name| saves.iter().any(|(save, _)| save == name))
        }
        _ => None,
    })
}
