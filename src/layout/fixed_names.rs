//! Judges the files that each save writes over: all of a snapshot, or those beside numbered saves. They are never
//! confirmed while some are of one save and some of the next.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use tokio::time::Instant;

use super::checkpoint::Checkpoint;
use super::context::{LastStop, SurveyContext};
use super::finding::{FIRST_SAVE, Finding};
use super::kind::Layout;
use super::likeness::{self, REMEMBERED_SAVES};
use super::names::family;
use super::rewrites::Rewrites;
use super::structure::{ESCAPE, Flaw};
use super::weigh::{self, LONG_REST};
use super::writes::{FileWrite, ToldWrites, Wholeness};
use super::{contradictions, files, names, next_save, numbers, pointers};
use crate::config::LayoutChoice;
use crate::disk::ledger::Held;
use crate::error::{Kind, Result};
use crate::formats::Shape;
use crate::model::evidence::Evidence;
use crate::model::habits::{COUNTER_KEYS, Counters, FileKind, FileRole, Makeup};
use crate::model::node::Node;
use crate::model::path::RelPath;
use crate::model::series_id::is_export;
use crate::model::start::StartKind;
use crate::model::time;

/// A torn file that is this much older than whole weights is a leftover, and no part of their save.
const LEFTOVER_NS: i64 = 60_000_000_000;
/// A file that is appended to all the time must not fail every look.
const LEAST_TIME_BETWEEN_RELISTINGS: Duration = Duration::from_secs(1);

/// The newest numbered save, which the fixed names go with.
pub struct Beside<'a> {
    /// The folder that they are remembered under.
    pub scope: &'a str,
    pub step: u64,
    pub weights: Vec<&'a Node>,
    /// When the trainer's marker or pointer ended it.
    pub signal_ns: Option<i64>,
}

/// `fixed` are the checkpoint's fixed names. It also gives the checkpoint what has been learned of them.
pub async fn judge(
    context: SurveyContext<'_>,
    checkpoint: &mut Checkpoint,
    beside: Option<Beside<'_>>,
    fixed: &[&Node],
) -> Result<Finding> {
    let unsent: Vec<_> = fixed.iter().copied().filter(|node| !context.is_committed(node)).collect();
    let mut found = match flaw(context, checkpoint.layout, fixed, &unsent).await? {
        Some(flaw) => Finding::Contradicted(format!("{flaw}; {ESCAPE}")),
        None => contradictions::among_fixed_names(context, fixed, &unsent)
            .map_or(Finding::Confirmed(Evidence::Precedent), Finding::Contradicted),
    };
    if !context.tree.is_local() {
        checkpoint.needs_quiet = true;
        return Ok(found);
    }
    let is_under_way = |node: &Node| {
        numbers::looks_temporary(node.path.file_name()) && context.ledger.known(&node.path).is_none()
    };
    let last = fixed
        .iter()
        .max_by_key(|node| node.written_ns)
        .filter(|node| is_under_way(node) && !context.rules.is_vouched);
    if let Some(draft) = last {
        found = found.and(Finding::AwaitsSignal(format!(
            "{:?} may be a draft that the trainer has yet to rename",
            draft.path
        )));
    }
    let saved = beside.iter().flat_map(|beside| &beside.weights).filter(|node| !context.is_committed(node));
    let news = unsent.iter().chain(saved).copied().filter(|node| !numbers::is_report(node.path.as_str()));
    // A trainer that has written other files after a note, and no weights, did not open a save with it.
    let last_write_ns = unsent
        .iter()
        .filter(|node| !pointers::may_point(node))
        .map(|node| node.written_ns)
        .max()
        .unwrap_or(i64::MIN);
    let mut gap = contradictions::awaited_draft(context, fixed, &Vec::from_iter(news));
    if gap.is_none() && beside.is_none() && context.rules.choice != LayoutChoice::Files {
        gap = next_save::misleading_pointer(context).await?;
        checkpoint.awaits_weights |= gap.is_some()
            || !context.rules.is_vouched
                && unsent.iter().any(|node| {
                    node.written_ns == last_write_ns && next_save::is_opening_note(context, node)
                });
    }
    let has_gap = gap.is_some();
    found = gap.map(Finding::Gap).into_iter().fold(found, Finding::and);
    let has_weights = beside.is_some() || fixed.iter().any(|node| files::is_saved(node));
    let mut runs = BTreeMap::<_, Vec<_>>::new();
    // A resume marker is a note that only some saves write.
    let counts = |node: &&Node| {
        !is_under_way(node)
            && !files::is_media(node)
            && (files::is_saved(node) || !context.rules.is_marked_whole)
    };
    for node in fixed.iter().copied().filter(counts) {
        let run =
            beside.as_ref().map_or_else(|| numbers::run_folder(node.path.as_str()), |beside| beside.scope);
        runs.entry(run).or_default().push((node, files::is_saved(node) || !has_weights, None));
    }
    if let Some(beside) = &beside {
        runs.entry(beside.scope)
            .or_default()
            .extend(beside.weights.iter().map(|node| (*node, true, Some(beside.step))));
    }
    if runs.is_empty() {
        found = found.and(Finding::Open(FIRST_SAVE.into()));
    }
    let mut evidence = None;
    for (run, files) in runs {
        match judge_run(context, checkpoint, run, &files, last_write_ns).await? {
            Some(Finding::Confirmed(shown)) => evidence = Some(shown),
            Some(doubt) => found = found.and(doubt),
            None => {}
        }
        if let Some(rewrites) = context.memory.lock().rewrites.get_mut(run).filter(|_| has_gap) {
            rewrites.confirmed = None;
        }
    }
    Ok(match (found, evidence) {
        (Finding::Confirmed(_), None) if beside.is_none() => Finding::Open(FIRST_SAVE.into()),
        (Finding::Confirmed(_), Some(evidence)) => Finding::Confirmed(evidence),
        (found, _) => found,
    })
}

/// A file, whether it is weights, and the step of its numbered save.
type RunFile<'a> = (&'a Node, bool, Option<u64>);

/// `None` where the run has nothing to say, as with notes alone.
async fn judge_run(
    context: SurveyContext<'_>,
    checkpoint: &mut Checkpoint,
    run: &str,
    files: &[RunFile<'_>],
    last_write_ns: i64,
) -> Result<Option<Finding>> {
    if note_writes(context, run, files).await? {
        weigh::restart_rest(context, &checkpoint.name);
    }
    let (rules, outlived) = (context.rules, weigh::outlived(context, checkpoint));
    let weights = || files.iter().filter(|(_, is_weights, _)| *is_weights).map(|(node, ..)| *node);
    let committed = context
        .ledger
        .held
        .iter()
        .rev()
        .find(|held| held.has(weights()))
        .filter(|_| weights().next().is_some());
    let present: BTreeSet<_> = files.iter().map(|(node, ..)| &node.path).collect();
    let (own, found) = {
        let mut memory = context.memory.lock();
        let pointers = memory.pointers.keys().map(|path| family(path.as_str()));
        let others: BTreeSet<_> = pointers.chain(memory.running_data.iter().cloned()).collect();
        let restless: BTreeSet<_> = checkpoint.restless.iter().map(|path| family(path.as_str())).collect();
        let rewrites = memory.rewrites.entry(run.into()).or_default();
        for save in &mut rewrites.before {
            save.kinds.retain(|kind, _| !restless.contains(kind));
        }
        // Until its numbers proved to be steps, a save's own notes, its pointer and running data passed for fixed names.
        for save in rewrites.before.iter_mut().filter(|_| checkpoint.step.is_some()) {
            let is_numbered = |file: &FileKind| {
                file.role != FileRole::Weights && file.example.contains(|c: char| c.is_ascii_digit())
            };
            save.kinds.retain(|kind, file| {
                !others.contains(kind)
                    && (!is_numbered(file) || present.iter().any(|path| path.as_str() == file.example))
            });
        }
        let own = rewrites.makeup(|path| present.contains(path));
        let mut found = likeness::compare(&own, &Vec::from_iter(&rewrites.before), outlived >= rules.settle);
        match rewrites.opening_note() {
            Some(note) if note.is_usual && committed.is_none_or(|held| held.name != checkpoint.name) => {
                found = found.and(Finding::Gap(format!("{:?} is already that of the next save", note.path)));
            }
            Some(note) if committed.is_some() && !rules.is_vouched => {
                // After a restore only its time shows that it came before the weights of the last save.
                let came_first = own.total().0 == 0
                    && note.written.before_ns.is_some_and(|at| weights().all(|node| at <= node.written_ns));
                checkpoint.awaits_weights |= match rules.is_final {
                    true => (note.is_usual || came_first) && note.written.at_ns >= last_write_ns,
                    false => note.is_usual || outlived < LONG_REST,
                };
            }
            _ => {}
        }
        // Of a directory that is pushed twice, nothing shows which files every save writes.
        if let Finding::Gap(why) = &found
            && rules.is_once
            && rewrites.before.len() < 2
        {
            found = Finding::Unusual(why.clone());
        }
        let saves = [&own].into_iter().filter(|own| own.total().0 > 0).chain(&rewrites.before);
        let saves: Vec<_> = saves.take(REMEMBERED_SAVES).cloned().collect();
        checkpoint.habits.rewrites.extend((!saves.is_empty()).then(|| (run.to_owned(), saves)));
        let is_whole = found.is_confirmed() || committed.is_some_and(|held| held.evidence.confirms());
        rewrites.confirmed = is_whole.then(|| rewrites.stamps());
        (own, found)
    };
    if checkpoint.counters.is_empty() && (run.is_empty() || checkpoint.step.is_some()) {
        checkpoint.counters = counters(context, &own).await?;
    }
    if checkpoint.step.is_some() {
        let known = committed.filter(|held| held.name == checkpoint.name);
        checkpoint.habits.later_save =
            known.map_or_else(|| later_save(&own, checkpoint), |held| held.habits.later_save.clone());
    }
    // A second look sees a trainer that writes on, where no format would show a cut.
    checkpoint.needs_quiet |= own.weights().any(|(_, file)| !file.is_checked);
    let has_new_fixed_weights = files
        .iter()
        .any(|(node, is_weights, step)| *is_weights && step.is_none() && !context.is_committed(node));
    Ok(match (committed, found) {
        (Some(held), found @ Finding::Gap(_)) if held.name != checkpoint.name => Some(found),
        (Some(held), _) if held.evidence.confirms() => {
            checkpoint.step.is_none().then(|| Finding::Confirmed(held.evidence.clone()))
        }
        _ if weights().next().is_none() => None,
        (_, Finding::Open(_) | Finding::Confirmed(_))
            if checkpoint.step.is_some() && !has_new_fixed_weights =>
        {
            None
        }
        (_, found) => Some(found),
    })
}

/// Where the `latest` save lies, if it has written fixed names alone, and those hold as much as the numbered save does.
fn later_save(latest: &Makeup, numbered: &Checkpoint) -> Option<String> {
    let usual = latest.weights().map(|(_, file)| file).filter(|file| !numbers::is_occasional(&file.example));
    let files: Vec<_> = usual.collect();
    let (first, bytes) = (files.first()?, files.iter().map(|file| file.bytes).sum());
    let is_one_file = files.len() == 1 && first.count == 1;
    let is_later = !files.iter().any(|file| file.is_numbered) && !is_export(bytes, numbered.own_bytes());
    is_later.then(|| if is_one_file { &first.example } else { names::split(&first.example).0 }.into())
}

/// Says whether weights are open for writing.
async fn note_writes(context: SurveyContext<'_>, run: &str, files: &[RunFile<'_>]) -> Result<bool> {
    let news: Vec<_> = {
        let mut memory = context.memory.lock();
        let rewrites = memory.rewrites.entry(run.into()).or_insert_with(|| {
            Rewrites::new(remembered(context, run), context.rules.start != StartKind::BeforeTrainer)
        });
        rewrites.take_as_seen(files, |node| context.is_committed(node));
        files.iter().copied().filter(|(node, ..)| rewrites.is_news(node)).collect()
    };
    let mut told = told_writes(context, run, files, &news).await?;
    let mut writes = Vec::new();
    for (node, is_weights, step) in news {
        let told = told.remove(&node.path).unwrap_or_default();
        let wholeness = match &context.facts(node).await?.shape {
            _ if told.is_open => Wholeness::UnderWay,
            _ if !context.rules.checks_formats => Wholeness::Closed,
            Shape::Torn(_) | Shape::Blank => Wholeness::UnderWay,
            Shape::Whole => Wholeness::Checked,
            Shape::Unknown => Wholeness::Closed,
        };
        let (is_watched, known) = (context.has_watched(node), context.ledger.known(&node.path));
        let alike = || {
            let (kind, paths) =
                (family(node.path.as_str()), context.ledger.held.iter().flat_map(|held| held.paths.iter()));
            paths
                .filter(|(path, _)| family(path.as_str()) == kind)
                .map(|(_, known)| known)
                .max_by_key(|known| known.stamp.mtime_ns)
        };
        let before = known.or_else(|| (step.is_some() && !is_watched).then(alike).flatten());
        let committed = before.filter(|_| context.rules.last_stop != LastStop::AtRest || is_watched);
        let committed_ns = committed.map(|known| time::to_steady(known.stamp.mtime_ns));
        writes.push(FileWrite {
            node,
            is_weights,
            step,
            wholeness,
            is_watched,
            was_committed: known.is_some(),
            committed_ns,
            told,
        });
    }
    let present = files.iter().map(|(node, ..)| &node.path).collect();
    let mut memory = context.memory.lock();
    let rewrites = memory.rewrites.entry(run.into()).or_default();
    rewrites.note_commits(|path, stamp| {
        let has_it = |held: &Held| held.paths.get(path).is_some_and(|known| known.stamp.is_same_write(stamp));
        context.ledger.held.iter().any(|held| held.evidence.confirms() && has_it(held))
    });
    let is_open = writes.iter().any(|write| write.is_weights && write.told.is_open);
    rewrites.note(writes, &present);
    Ok(is_open)
}

/// What the kernel tells of the `news` among the `files`. Fails as `Changed` if one was written again after the listing.
async fn told_writes<'a>(
    context: SurveyContext<'_>,
    run: &str,
    files: &[RunFile<'a>],
    news: &[RunFile<'a>],
) -> Result<BTreeMap<&'a RelPath, ToldWrites>> {
    let has_weights = news.iter().any(|(_, is_weights, _)| *is_weights);
    let order = async || if has_weights { context.tree.write_order().await } else { Ok(Default::default()) };
    // The close of a file that is found open comes after the order that is taken first, and any other is in the second.
    let open_place = order().await?.end();
    let open =
        context.tree.open_for_writing(news.iter().map(|(node, ..)| node.path.clone()).collect()).await?;
    let order = order().await?;
    let (places, mut told) = (order.by_path(), BTreeMap::new());
    for (node, is_weights, _) in if has_weights { files } else { news } {
        let is_open = open.contains(&node.path);
        let noted = context.memory.lock().rewrites.get(run).map_or(0, |known| known.place_of(&node.path));
        let mut place = if is_open { open_place } else { order.end() };
        let mut ended = places.within(node.path.as_str(), noted..place).filter(|_| *is_weights);
        // Whoever goes on to upload the file reports any other failure.
        if ended.as_ref().is_some_and(|ended| !ended.is_empty())
            && let Err(error) = context.tree.read_range(node, 0..0).await
            && error.kind == Kind::Changed
        {
            let relisted = &mut context.memory.lock().relisted;
            if relisted.is_none_or(|at| at.elapsed() >= LEAST_TIME_BETWEEN_RELISTINGS) {
                *relisted = Some(Instant::now());
                return Err(error);
            }
            (place, ended) = (noted, None);
        }
        told.insert(&node.path, ToldWrites { is_open, place, ended });
    }
    Ok(told)
}

/// The saves before this watch, as the last commit of them has them.
fn remembered(context: SurveyContext, run: &str) -> Vec<Makeup> {
    let learned = |held: &Held| {
        let of_earlier_start =
            || held.habits.rewrites.iter().rfind(|(other, _)| numbers::differ_by_date(run, other));
        let mut saves = held.habits.rewrites.get(run).or_else(|| Some(of_earlier_start()?.1))?.clone();
        saves.iter_mut().take(1).for_each(|own| own.is_whole |= held.evidence.confirms());
        Some(saves)
    };
    // An earlier release stored no habits, so all the weights of its snapshot are taken for one save.
    let assumed = |held: &Held| {
        let (mut files, mut makeup) =
            (held.files(), Makeup { is_whole: held.evidence.confirms(), ..Makeup::default() });
        files.retain(|node| {
            files::is_saved(node) && numbers::run_folder(node.path.as_str()) == run && held.step.is_none()
        });
        let start_ns = files.iter().map(|node| node.written_ns).min()?;
        for node in files {
            let (example, after_ms) =
                (node.path.as_str().to_owned(), node.written_ns.saturating_sub(start_ns) / 1_000_000);
            makeup.add(
                family(&example),
                FileKind { example, count: 1, bytes: node.stamp.size, after_ms, ..FileKind::default() },
            );
        }
        Some(vec![makeup])
    };
    let held = &context.ledger.held;
    held.iter().rev().find_map(learned).or_else(|| assumed(held.last()?)).unwrap_or_default()
}

/// Those of the save's first file that has any.
async fn counters(context: SurveyContext<'_>, own: &Makeup) -> Result<Counters> {
    let is_usual = |file: &&FileKind| !file.is_numbered && !numbers::is_occasional(&file.example);
    let mut files: Vec<_> = own.kinds.values().filter(|file| file.is_checked).filter(is_usual).collect();
    files.sort_by_key(|file| file.role != FileRole::Weights);
    for node in files.into_iter().filter_map(|file| context.tree.file(&file.example)).collect::<Vec<_>>() {
        let facts = context.facts(node).await?;
        let value = |key: &&str| {
            Some((format!("{}:{key}", node.path.as_str()), facts.fields.get(*key)?.parse().ok()?))
        };
        let counters: Counters = COUNTER_KEYS.iter().filter_map(value).collect();
        if !counters.is_empty() {
            return Ok(counters);
        }
    }
    Ok(Counters::new())
}

async fn flaw(
    context: SurveyContext<'_>,
    layout: Layout,
    files: &[&Node],
    unsent: &[&Node],
) -> Result<Option<String>> {
    let flaws = context
        .flaws(
            unsent
                .iter()
                .copied()
                .filter(|node| context.tree.is_local() || files::is_weights(node))
                .collect(),
        )
        .await?;
    let is_sound =
        |node: &&&Node| files::is_weights(node) && flaws.iter().all(|flaw| flaw.node.path != node.path);
    let saved = files.iter().filter(|_| !flaws.is_empty()).filter(is_sound).map(|node| node.written_ns).max();
    let counts = |flaw: &&Flaw| {
        let replaces = context.ledger.known(&flaw.node.path).is_some_and(|known| {
            known.stamp.size > 0 && !(flaw.is_blank && flaw.node.stamp.size > 0 && layout == Layout::Files)
        });
        let is_old = !context.has_watched(flaw.node) && layout == Layout::Numbered;
        let is_leftover = Some(flaw.node.written_ns.saturating_add(LEFTOVER_NS)) < saved || is_old;
        // Among files of no known trainer, an empty one may be meant so.
        let is_sole = saved.is_none() && flaw.node.stamp.size == 0;
        let is_telling =
            !flaw.is_blank || files::is_weights(flaw.node) && (layout != Layout::Files || is_sole);
        replaces || is_telling && !is_leftover
    };
    Ok(flaws.iter().find(counts).map(|flaw| flaw.reason.clone()))
}
