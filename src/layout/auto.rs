//! Gives each folder of checkpoints its layout. A built-in one is a hint: it takes the saves that give its trainer's
//! signal, the habits of all other numbered saves are learned, and a snapshot comes last.

use std::collections::{BTreeMap, BTreeSet};

use super::checkpoint::Checkpoint;
use super::context::SurveyContext;
use super::kind::{COACH_STATE, Layout};
use super::learned::Joined;
use super::names::{self, family};
use super::numbers::is_occasional;
use super::passing;
use super::survey::Series;
use super::tree::Subtree;
use super::units::{self, Unit};
use super::{coach, described, files, learned, lightning, signals, snapshot, tensorflow};
use crate::config::LayoutChoice;
use crate::config::description::{BUILT_IN, Description};
use crate::error::Result;
use crate::formats::Shape;
use crate::model::node::Node;
use crate::model::path::RelPath;
use crate::model::series_id::{self, LEARNED, SeriesId};

/// This many files are enough to recognise a trainer, and bound the number of requests.
const SAMPLED_FILES: usize = 8;

pub async fn series(context: SurveyContext<'_>) -> Result<Vec<Series>> {
    if let Some(layout) = sole_layout(context).await? {
        return of_layout(context, layout).await;
    }
    let (mut found, awaited) = Box::pin(known(context)).await?;
    let rest = Subtree::without(context.tree, &paths(&found));
    let learned = if context.tree.is_local() && !context.rules.is_marked_whole {
        learned::find(context.of(&rest))
    } else {
        Vec::new()
    };
    found.extend(Box::pin(learned::series(context.of(&rest), &learned, &awaited, found.is_empty())).await?);
    // Nothing says which of several runs in another program's prefix is the one to read, so all its files are taken.
    let is_one_run = context.tree.is_local() || found.len() == 1 || context.rules.established.is_some();
    if !found.is_empty() && is_one_run && !are_inputs(context, &found) {
        return Ok(found);
    }
    let layout = match context.rules.established {
        Some(Layout::Numbered) | None => snapshot_layout(context).await?,
        established => established,
    };
    match layout {
        Some(layout) => of_layout(context, layout).await,
        None => {
            passing::watch(context);
            Ok(Vec::new())
        }
    }
}

async fn of_layout(context: SurveyContext<'_>, layout: Layout) -> Result<Vec<Series>> {
    let mut series = match layout {
        Layout::Coach => vec![coach::series(context.tree, context.holds_shares()).await?],
        Layout::Tensorflow => vec![tensorflow::series(context).await?],
        Layout::Described(d) if d.has_single_files() => {
            lightning::series(context, d, lightning::find(context, d).await?)
        }
        Layout::Described(d) if !d.is_snapshot() => {
            Box::pin(described::series(context, d, units::by_folder(context, d))).await?
        }
        Layout::Files | Layout::Numbered | Layout::Described(_) => {
            vec![Box::pin(snapshot::series(context, layout)).await?]
        }
    };
    if series.is_empty() {
        series.push(Series::of(layout, Vec::new()));
    }
    Ok(series)
}

/// The layout that the user has named, or one whose state file speaks for the whole directory.
async fn sole_layout(context: SurveyContext<'_>) -> Result<Option<Layout>> {
    let (tree, rules, nodes) = (context.tree, context.rules, context.tree.nodes());
    let has_coach_names = || nodes.iter().any(|node| names::is_coach_step(node.path.as_str()));
    Ok(match (rules.choice, rules.established) {
        (choice, _) if choice != LayoutChoice::Auto => Layout::chosen(choice),
        (_, Some(Layout::Described(known))) if !known.is_snapshot() => None,
        _ if tree.file(COACH_STATE).is_some() => Some(Layout::Coach),
        (_, Some(Layout::Coach)) if has_coach_names() => Some(Layout::Coach),
        _ if tensorflow::has_pointer(tree).await? => Some(Layout::Tensorflow),
        (_, Some(known @ (Layout::Coach | Layout::Tensorflow))) => Some(known),
        _ if has_coach_names() => Some(Layout::Coach),
        (_, None) if tensorflow::awaits_pointer(nodes) => Some(Layout::Tensorflow),
        _ => None,
    })
}

fn paths(series: &[Series]) -> BTreeSet<&RelPath> {
    let checkpoints = series.iter().flat_map(|series| &series.checkpoints);
    let own = checkpoints
        .flat_map(|checkpoint| checkpoint.members.iter().map(|node| &node.path).chain(&checkpoint.debris));
    own.chain(series.iter().flat_map(Series::pointers)).collect()
}

/// The series of the built-in trainers. Also the first saves that only resemble one's, each with what it lacks.
async fn known(context: SurveyContext<'_>) -> Result<(Vec<Series>, BTreeMap<String, String>)> {
    let (mut found, mut awaited, mut begun) = (Vec::new(), BTreeMap::new(), BTreeSet::new());
    let mut rest = None::<(Subtree, usize)>;
    for description in BUILT_IN.iter().filter(|description| !description.is_snapshot()) {
        // A description without `begins` is the more general, and may match a part of a save that another has begun.
        let mut taken = paths(&found);
        taken.extend(begun.iter().filter(|_| description.begins.is_empty()));
        if rest.as_ref().map_or(0, |(_, without)| *without) != taken.len() {
            rest = Some((Subtree::without(context.tree, &taken), taken.len()));
        }
        let context = rest.as_ref().map_or(context, |(rest, _)| context.of(rest));
        if description.has_single_files() {
            let files = lightning::find(context, description).await?;
            if files.iter().any(|file| file.is_signed)
                || context.rules.established == Some(Layout::Described(description))
            {
                found.extend(lightning::series(context, description, files));
            }
            continue;
        }
        let mut claimed = Vec::new();
        for units in units::by_folder(context, description) {
            match resemblance(context, description, &units) {
                Resemblance::Own => claimed.push(units),
                Resemblance::Awaited(why) => {
                    begun.extend(units.iter().flat_map(Unit::paths).cloned());
                    for unit in &units {
                        awaited.entry(unit.name.to_owned()).or_insert_with(|| why.clone());
                    }
                }
                Resemblance::InPart => begun.extend(units.iter().flat_map(Unit::paths).cloned()),
                Resemblance::Other => {}
            }
        }
        found.extend(Box::pin(described::series(context, description, claimed)).await?);
    }
    Ok((found, awaited))
}

enum Resemblance {
    Own,
    /// The text says which signal has yet to come.
    Awaited(String),
    /// It has the marker of one of the trainer's processes, which is all that another trainer writes.
    InPart,
    Other,
}

/// `units` are those of one folder, by step.
fn resemblance(context: SurveyContext, description: &'static Description, units: &[Unit]) -> Resemblance {
    let Some(last) = units.last() else { return Resemblance::Other };
    let pointer = description.pointer.as_ref().map(|name| names::join(names::split(last.name).0, name));
    let has_pointer = pointer.as_ref().is_some_and(|path| context.tree.file(path).is_some());
    let lacks = |unit: &Unit| {
        signals::own_fault(unit, description)
            .or_else(|| Some(format!("there is no {:?}", pointer.as_ref().filter(|_| !has_pointer)?)))
    };
    let committed =
        confirmed_layout(context, SeriesId::of(&description.name, last.name, last.step.or(Some(0))));
    let is_established = committed.as_deref() == Some(&description.name);
    let is_signed = units.iter().any(|unit| unit.is_signed) || has_pointer && !description.begins.is_empty();
    let latest = || units.iter().rev().take(2);
    // Where two processes each write a marker, one may well be a save ahead.
    let signals = description.marker.0.len() > 1
        || latest().any(|unit| lacks(unit).is_none() || unit.is_temporary || unit.unfinished.is_some());
    let has_some_signal =
        has_pointer || description.marker.iter().any(|marker| last.matching(marker).next().is_some());
    let may_begin = last.may_be_begun(description) || is_signed && description.begins.is_empty();
    let is_possible = |layout: Layout| layout.is_snapshot() || layout == Layout::Described(description);
    let may_be_learned = || {
        learned::find(context)
            .iter()
            .flat_map(Joined::parts)
            .any(|save| save.nodes.iter().any(|node| node.path.as_str() == last.name))
    };
    match () {
        () if !is_established && description.pointer.is_some() && units.iter().any(is_wrapped) => {
            Resemblance::Other
        }
        () if (is_signed || is_established) && (signals || !context.tree.is_local()) => Resemblance::Own,
        () if is_established && units.len() == 1 => Resemblance::Own,
        () if units.len() > 1 || committed.is_some() || !may_begin => Resemblance::Other,
        () if has_some_signal && description.marker.0.len() > 1 && context.tree.is_local() => {
            Resemblance::InPart
        }
        () if has_some_signal => Resemblance::Other,
        () if !context.tree.is_local() => Resemblance::Own,
        () if !may_be_learned() && context.rules.established.is_none_or(is_possible) => Resemblance::Own,
        () => Resemblance::Awaited(format!(
            "it looks like the start of a save by `{}`, and {}",
            description.name,
            lacks(last).unwrap_or("has no sign of one yet".into())
        )),
    }
}

/// Whether a pointer and its folder are only a part of what another program calls a checkpoint.
fn is_wrapped(unit: &Unit) -> bool {
    let wrapper = names::split(names::split(unit.name).0).1;
    let is_numbered = wrapper.ends_with(|c: char| c.is_ascii_digit())
        && ["step", "epoch", "iter", "checkpoint", "ckpt"].iter().any(|word| wrapper.contains(word));
    is_numbered || wrapper.ends_with(".ckpt")
}

/// Whether each series is one checkpoint that was here before us, and other weights are newer. Those checkpoints are then
/// more likely a model to start from. A trainer's last export is named like the files of its checkpoints.
fn are_inputs(context: SurveyContext, found: &[Series]) -> bool {
    let checkpoints = || found.iter().flat_map(|series| &series.checkpoints);
    let own = || checkpoints().flat_map(|checkpoint| checkpoint.own_files());
    let is_lone =
        |series: &Series| series.checkpoints.len() == 1 && confirmed_layout(context, series.id()).is_none();
    if !context.tree.is_local() || !found.iter().all(is_lone) || own().any(|node| context.has_watched(node)) {
        return false;
    }
    // A known trainer's `best.ckpt` is its own, while all the fixed names lie around a learned save.
    let known =
        checkpoints().filter(|checkpoint| checkpoint.layout != Layout::Numbered).flat_map(Checkpoint::files);
    let (held, exported): (BTreeSet<_>, BTreeSet<_>) =
        own().chain(known).map(|node| (&node.path, family(node.path.file_name()))).unzip();
    let is_telling =
        |node: &&Node| held.contains(&node.path) || !exported.contains(&family(node.path.file_name()));
    let is_pointer =
        |node: &Node| BUILT_IN.iter().any(|known| known.pointer_copy.matches(node.path.file_name()));
    let newest = files::weights(context.tree.nodes())
        .filter(|node| {
            !is_pointer(node)
                && (held.contains(&node.path) || !is_occasional(names::split(node.path.as_str()).0))
        })
        .filter(is_telling)
        .max_by_key(|node| (node.written_ns, held.contains(&node.path)));
    // A fixed name that has been committed with a numbered save is a part of the trainer's saves.
    let is_saved_with = |node: &Node| {
        context.ledger.held.iter().any(|held| held.layout == LEARNED && held.paths.contains_key(&node.path))
    };
    newest.is_some_and(|newest| !held.contains(&newest.path) && !is_saved_with(newest))
}

async fn snapshot_layout(context: SurveyContext<'_>) -> Result<Option<Layout>> {
    let nodes = context.tree.nodes();
    for description in BUILT_IN.iter().filter(|description| description.is_snapshot()) {
        let signs: Vec<_> = nodes
            .iter()
            .filter(|node| node.is_file() && description.signs.matches(node.path.file_name()))
            .collect();
        for node in signs.into_iter().take(SAMPLED_FILES) {
            let is_real = matches!(context.facts(node).await?.shape, Shape::Whole | Shape::Torn(_));
            if is_real || description.written_before.matches(node.path.file_name()) {
                return Ok(Some(Layout::Described(description)));
            }
        }
    }
    let is_first = context.rules.established.is_none();
    let is_likely = files::holds_weights(nodes)
        || is_first && context.rules.insist && files::holds_more_than_notes(nodes);
    Ok(is_likely.then_some(Layout::Files))
}

/// The layout under which a confirmed save of the series has been committed.
fn confirmed_layout(context: SurveyContext, series: Option<SeriesId>) -> Option<String> {
    let is_of_it = |other: Option<SeriesId>| {
        other.is_some() && series.is_some() && !series_id::are_apart(other, series.clone())
    };
    let held =
        context.ledger.held.iter().rev().find(|held| held.evidence.confirms() && is_of_it(held.series()));
    let expected = context
        .memory
        .lock()
        .expected
        .clone()
        .filter(|(layout, name)| is_of_it(SeriesId::of(layout, name, Some(0))));
    held.map(|held| held.layout.clone()).or(expected.map(|(layout, _)| layout))
}
