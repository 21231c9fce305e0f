//! Judges one series of numbered saves by precedent and succession. Only a save that is known to be whole is a model
//! that can confirm another.

use std::collections::{BTreeMap, BTreeSet};

use super::checkpoint::Checkpoint;
use super::context::{SurveyContext, TrainerSeen};
use super::finding::Finding;
use super::kind::Layout;
use super::likeness::LONGEST_PAUSE;
use super::likeness::{self, REMEMBERED_SAVES};
use super::lines::SaveFiles;
use super::names::family;
use super::save_names::numbered_names;
use super::seen::SeenSave;
use super::weigh;
use super::{continuation, contradictions, files, names, numbers, shards};
use crate::disk::ledger::Held;
use crate::error::Result;
use crate::formats::Shape;
use crate::model::evidence::Evidence;
use crate::model::habits::{FileKind, FileRole, Makeup};
use crate::model::node::{Node, NodeKind};
use crate::model::path::RelPath;
use crate::model::series_id::line_of;
use crate::model::start::StartKind;

/// The most that a file holds whose only job is to be there during a save.
const MARK_BYTES: u64 = 32;

/// The saves of one series in the order in which they were made, each with what is found of it.
pub async fn judge(
    context: SurveyContext<'_>,
    key: &str,
    saves: &BTreeMap<u64, (SaveFiles<'_>, Vec<String>)>,
    pointed: &BTreeMap<u64, i64>,
) -> Result<Vec<(Checkpoint, Finding)>> {
    let steps = saves.keys().next().zip(saves.keys().next_back());
    let last_commit = steps.and_then(|(first, last)| continuation::last_commit(context, key, *first..=*last));
    let known = context.memory.lock().saves.remove(key);
    let mut seen = known.unwrap_or_else(|| remembered(context, last_commit));
    let mut shrunk = BTreeSet::new();
    let noted = async {
        for (step, (save, _)) in saves {
            let now = look_at(context, save, pointed.get(step).copied()).await?;
            // An earlier run may have died as it rotated the save away, and its last commit tells what the save had.
            let was_fuller = now.begun_ns.is_none()
                && Some(*step) < last_commit.and_then(|held| held.step)
                && seen.get(step).is_some_and(|was| was.makeup.total().0 > now.makeup.total().0);
            match seen.get(step).filter(|was| was.ended_ns >= now.ended_ns) {
                _ if was_fuller => drop(shrunk.insert(*step)),
                Some(was) if has_shrunk(context, was, &now) => drop(shrunk.insert(*step)),
                // The pointer may have moved on since.
                Some(was) if was.stamps == now.stamps && was.makeup.has_signal && now.fault.is_none() => {}
                _ => drop(seen.insert(*step, now)),
            }
        }
        Ok::<_, crate::error::Error>(())
    }
    .await;
    let mut order: Vec<_> = seen.iter().map(|(step, save)| (save.begun_ns, *step)).collect();
    order.sort();
    let gone: Vec<_> = order
        .iter()
        .rev()
        .filter(|(_, step)| !saves.contains_key(step))
        .skip(REMEMBERED_SAVES)
        .copied()
        .collect();
    order.retain(|save| !gone.contains(save));
    gone.iter().for_each(|(_, step)| drop(seen.remove(step)));
    let checkpoint = |step: u64| {
        let (save, parts) = saves.get(&step)?;
        let members = save.nodes.iter().copied().cloned().collect();
        let mut checkpoint = Checkpoint::new(Layout::Numbered, &save.name, Some(step), members);
        checkpoint.debris = save.drafts.iter().map(|node| node.path.clone()).collect();
        checkpoint.markers = files::possible_markers(&checkpoint.members);
        checkpoint.habits.parts.clone_from(parts);
        // The leader may not have the file that the saves were named after.
        let line = if context.holds_shares() { line_of(&save.name) } else { key.into() };
        checkpoint.habits.continues = last_commit.and_then(|held| continuation::first_line(&line, held));
        Some(checkpoint)
    };
    let steps: Vec<_> = order.into_iter().map(|(_, step)| (step, checkpoint(step))).collect();
    let mut judged = if noted.is_ok() { in_order(context, &mut seen, steps) } else { Vec::new() };
    context.memory.lock().saves.insert(key.into(), seen);
    for (checkpoint, found) in
        judged.iter_mut().filter(|(checkpoint, _)| checkpoint.step.is_some_and(|step| shrunk.contains(&step)))
    {
        *found = Finding::Contradicted(format!("files have been deleted from {:?}", checkpoint.name));
    }
    noted.map(|()| judged)
}

/// An export that came with one save may have been taken for a part of it. Once its line is among the `keys` of the
/// series, later saves are no longer held to its files.
pub fn forget_other_series(context: SurveyContext, key: &str, keys: &BTreeSet<&str>) {
    let mut memory = context.memory.lock();
    let Some(seen) = memory.saves.get_mut(key).filter(|_| keys.len() > 1) else { return };
    let is_other = |path: &RelPath| {
        numbered_names(path).map(line_of).any(|line| line != key && keys.contains(line.as_str()))
    };
    let mut with_others = seen.values_mut().filter(|save| save.stamps.keys().any(is_other));
    if let (Some(save), None) = (with_others.next(), with_others.next()) {
        let others = save.stamps.extract_if(.., |path, _| is_other(path));
        others.for_each(|(path, _)| drop(save.makeup.kinds.remove(&family(path.as_str()))));
    }
}

fn in_order(
    context: SurveyContext,
    seen: &mut BTreeMap<u64, SeenSave>,
    steps: Vec<(u64, Option<Checkpoint>)>,
) -> Vec<(Checkpoint, Finding)> {
    let (mut judged, mut models, mut short) = (Vec::new(), Vec::<(u64, Makeup)>::new(), None::<Makeup>);
    let next_saves: Vec<_> = steps
        .iter()
        .skip(1)
        .map(|(step, _)| seen.get(step).map(|next| (next.begun_ns, next.makeup.clone())))
        .chain([None])
        .collect();
    for ((step, mut checkpoint), next) in steps.into_iter().zip(next_saves) {
        let Some(save) = seen.get_mut(&step) else { continue };
        let outlived = checkpoint.as_ref().map(|checkpoint| weigh::outlived(context, checkpoint));
        let before: Vec<_> = models.iter().rev().map(|(_, makeup)| makeup).collect();
        likeness::learn_optional(&mut save.makeup, &before);
        let like = likeness::compare(
            &save.makeup,
            &before,
            outlived.is_some_and(|outlived| outlived >= context.rules.settle),
        );
        let committed = checkpoint
            .as_ref()
            .and_then(|checkpoint| context.evidence_for(checkpoint))
            .filter(Evidence::confirms);
        let found = match (committed, &save.fault, next) {
            (Some(evidence), ..) => Finding::Confirmed(evidence),
            (_, Some(fault), _) => Finding::Contradicted(fault.clone()),
            (.., Some((next_ns, next))) if !like.is_confirmed() => {
                after_succession(context, save, like, (next_ns, &next), short.as_ref())
            }
            (.., None) if let Some(mark) = learned_mark(context, save) => like.and(Finding::Gap(mark)),
            _ => like,
        };
        // What rotation has taken stays what it was found to be.
        save.makeup.is_whole = found.is_confirmed() || checkpoint.is_none() && save.makeup.is_whole;
        short = matches!(found, Finding::Gap(_) | Finding::Unusual(_)).then(|| save.makeup.clone());
        if save.makeup.is_whole && save.begun_ns.is_some() {
            context.memory.lock().whole_saves.push(save.stamps.clone());
        }
        if let Some(checkpoint) = &mut checkpoint {
            checkpoint.habits.saves = models.iter().cloned().chain([(step, save.makeup.clone())]).collect();
            checkpoint.habits.marks = context.memory.lock().marks.clone();
            checkpoint.needs_quiet =
                save.makeup.weights().any(|(_, file)| !file.is_checked) && !save.makeup.has_signal;
        }
        // A save that was restored holds more than this node writes.
        let is_own = !context.holds_shares() || save.begun_ns.is_some();
        if is_own && (save.makeup.is_whole || matches!(found, Finding::Open(_)) && save.makeup.total().0 > 0)
        {
            models.push((step, save.makeup.clone()));
            models.drain(..models.len().saturating_sub(REMEMBERED_SAVES - 1));
        }
        judged.extend(checkpoint.map(|checkpoint| (checkpoint, found)));
    }
    confirm_by_later(context, seen, &mut judged);
    judged
}

/// What the start of the `next` save shows. `short` is the save before, if that lacked something too.
fn after_succession(
    context: SurveyContext,
    save: &SeenSave,
    like: Finding,
    (next_ns, next): (Option<i64>, &Makeup),
    short: Option<&Makeup>,
) -> Finding {
    let has_all_of = |other: &Makeup| {
        likeness::compare(&save.makeup, &[&Makeup { is_whole: true, ..other.clone() }], true).is_confirmed()
    };
    let is_one_run =
        save.begun_ns.is_some() == next_ns.is_some() || context.rules.start == StartKind::Restart;
    // A trainer that we do not run may have died in the save and started again.
    let has_not_restarted = save.begun_ns.is_some() && context.rules.trainer != TrainerSeen::Unknown;
    let has_ended = match like {
        _ if !is_one_run || save.makeup.total().0 == 0 => false,
        Finding::Open(_) => save.begun_ns.is_some() || next.total().0 == 0 || has_all_of(next),
        _ => has_not_restarted || short.is_some_and(has_all_of),
    };
    if has_ended { Finding::Confirmed(Evidence::Succession) } else { like }
}

/// A save is whole too if it has all that a confirmed one after it has, and is in doubt if it has less than any.
fn confirm_by_later(
    context: SurveyContext,
    seen: &BTreeMap<u64, SeenSave>,
    judged: &mut [(Checkpoint, Finding)],
) {
    let (mut later, mut fullest) = (None::<&Makeup>, None::<&Makeup>);
    for (checkpoint, found) in judged.iter_mut().rev() {
        let Some(own) = checkpoint.step.and_then(|step| seen.get(&step)).map(|save| &save.makeup) else {
            continue;
        };
        // Rotation may have begun to take it before we first saw it.
        let is_unproven = matches!(found, Finding::Open(_) | Finding::Confirmed(Evidence::Succession))
            && context.evidence_for(checkpoint).is_none_or(|evidence| !evidence.confirms());
        match found {
            _ if is_unproven && fullest.is_some_and(|fullest| fullest.files() > own.files()) => {
                *found = Finding::Gap("it has fewer files than a save after it".into())
            }
            Finding::Confirmed(_) => later = Some(own),
            Finding::Contradicted(_) => {}
            _ if later.is_some_and(|later| likeness::compare(own, &[later], false).is_confirmed()) => {
                *found = Finding::Confirmed(Evidence::Precedent)
            }
            _ => {}
        }
        fullest = fullest.into_iter().chain([own]).max_by_key(|makeup| makeup.files());
    }
}

fn learned_mark(context: SurveyContext, save: &SeenSave) -> Option<String> {
    let memory = context.memory.lock();
    let mark = save
        .stamps
        .keys()
        .find(|path| !memory.marks.is_empty() && memory.marks.contains(&family(path.as_str())))?;
    Some(format!("{mark:?} is still there, and the trainer removes that when a save is done"))
}

/// Whether files have gone that the save had. One that was written first and holds next to nothing only marked the
/// save as under way, and is remembered as such.
fn has_shrunk(context: SurveyContext, was: &SeenSave, now: &SeenSave) -> bool {
    let first_ns =
        was.stamps.values().filter(|stamp| stamp.size > MARK_BYTES).map(|stamp| stamp.mtime_ns).min();
    let mut gone = was.stamps.iter().filter(|(path, stamp)| {
        !now.stamps.contains_key(*path) && !now.stamps.values().any(|moved| moved.is_same_write(**stamp))
    });
    let mut marks = Vec::new();
    let has_shrunk = gone.any(|(path, stamp)| {
        let is_mark = stamp.size <= MARK_BYTES && Some(stamp.mtime_ns) <= first_ns;
        marks.extend(is_mark.then(|| family(path.as_str())));
        !is_mark && was.fault.is_none()
    });
    context.memory.lock().marks.extend(marks.into_iter().filter(|_| !has_shrunk));
    has_shrunk
}

/// `pointed_ns` is when a pointer came to name it.
async fn look_at(
    context: SurveyContext<'_>,
    save: &SaveFiles<'_>,
    pointed_ns: Option<i64>,
) -> Result<SeenSave> {
    let files: Vec<_> = save.files().filter(|node| !files::is_media(node)).collect();
    let weights = weights(&files);
    let (start_ns, end_ns) = weights.iter().fold((i64::MAX, i64::MIN), |(start, end), node| {
        (start.min(node.written_ns), end.max(node.written_ns))
    });
    let markers = files
        .iter()
        .filter(|node| files::is_marker(node) && !weights.contains(node))
        .map(|node| node.written_ns);
    let signal_ns = markers.chain(pointed_ns).filter(|at| *at >= end_ns).max();
    let until_ns = signal_ns.unwrap_or(end_ns.saturating_add(LONGEST_PAUSE.as_nanos() as i64));
    let mut makeup = Makeup { has_signal: signal_ns.is_some(), ..Makeup::default() };
    let weights: BTreeSet<_> = weights.into_iter().map(|node| &node.path).collect();
    let is_committed = files.iter().all(|node| context.is_committed(node));
    let mut fault = None;
    for node in &files {
        let facts = context.facts(node).await?;
        let flaw = context
            .flaw(node, &facts)
            .filter(|flaw| !is_committed && (!flaw.is_blank || weights.contains(&node.path)));
        fault = fault.or(flaw.map(|flaw| flaw.reason));
        let role = match () {
            () if weights.contains(&node.path) => FileRole::Weights,
            () if node.written_ns > until_ns
                || numbers::is_report(names::relative(&save.name, node.path.as_str())) =>
            {
                continue;
            }
            () if node.written_ns > end_ns => FileRole::LateNote,
            () => FileRole::EarlyNote,
        };
        let (example, after_ms) =
            (node.path.as_str().to_owned(), node.written_ns.saturating_sub(start_ns) / 1_000_000);
        let is_checked = context.rules.checks_formats && facts.shape == Shape::Whole;
        makeup.add(
            family(&example),
            FileKind {
                example,
                count: 1,
                bytes: node.stamp.size,
                role,
                after_ms,
                is_checked,
                is_numbered: false,
            },
        );
    }
    let unsent = weights.iter().filter(|_| !is_committed).map(|path| (*path).clone());
    if let Some(open) = context.tree.open_for_writing(unsent.collect()).await?.first() {
        weigh::restart_rest(context, &save.name);
        fault = fault.or(Some(format!("{open:?} is open for writing")));
    }
    let written = save.written();
    let is_last = |node: &&&Node| node.written_ns >= written.end || files.is_empty();
    let temporary = files.iter().filter(|node| {
        numbers::looks_temporary(node.path.file_name())
            && !context.rules.is_final
            && !context.rules.is_vouched
    });
    let draft = save
        .drafts
        .iter()
        .chain(temporary)
        .find(is_last)
        .map(|draft| format!("{:?} has not been renamed", draft.path));
    let has_links = save.nodes.iter().any(|node| !node.is_file() && node.kind != NodeKind::Directory);
    let stranger = has_links
        .then(|| shards::stranger(&save.nodes.iter().copied().cloned().collect::<Vec<_>>()))
        .flatten();
    let fault = draft
        .or(stranger)
        .or(fault)
        .or_else(|| contradictions::in_save(context, &files))
        .or_else(|| weights.is_empty().then(|| "it holds no weights yet".into()));
    let watched = save
        .nodes
        .iter()
        .chain(&save.drafts)
        .filter(|node| context.has_watched(node) && (weights.is_empty() || weights.contains(&node.path)));
    Ok(SeenSave {
        stamps: files.iter().map(|node| (node.path.clone(), node.stamp)).collect(),
        begun_ns: watched.map(|node| node.written_ns).min(),
        ended_ns: files.iter().map(|node| node.written_ns).max().unwrap_or(i64::MIN),
        makeup,
        fault,
    })
}

/// The files of a save that hold the model and its state. Where it has only notes, they do.
pub fn weights<'a>(files: &[&'a Node]) -> Vec<&'a Node> {
    let tests: [fn(&Node) -> bool; 3] = [
        files::is_saved,
        |node| files::holds_more_than_notes([node]) && !files::is_marker(node),
        |node| {
            node.path.as_str().ends_with(".json")
                && numbers::names_save(node.path.file_name())
                && !numbers::is_report(node.path.as_str())
        },
    ];
    let matching = |test: fn(&Node) -> bool| {
        files.iter().copied().filter(|node| !files::is_media(node) && test(node)).collect::<Vec<_>>()
    };
    tests.into_iter().map(matching).find(|weights| !weights.is_empty()).unwrap_or_default()
}

/// The saves before this watch, as the last commit of the series has them.
fn remembered(context: SurveyContext, held: Option<&Held>) -> BTreeMap<u64, SeenSave> {
    // A commit of several nodes holds more than this node saves.
    let Some(held) = held.filter(|_| !context.holds_shares()) else { return BTreeMap::new() };
    context.memory.lock().marks.extend(held.habits.marks.iter().cloned());
    let seen = |(step, makeup): &(u64, Makeup)| {
        let is_whole = if held.step == Some(*step) { held.evidence.confirms() } else { makeup.is_whole };
        (
            *step,
            SeenSave {
                makeup: Makeup { is_whole, ..makeup.clone() },
                ended_ns: i64::MIN,
                ..SeenSave::default()
            },
        )
    };
    held.habits.saves.iter().map(seen).collect()
}
