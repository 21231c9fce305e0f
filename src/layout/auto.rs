//! Chooses the layout. Once a prefix has named checkpoints of one, it stays. Until then a sure sign of a
//! trainer wins, then what may be the start of its first save, and a snapshot comes last.

use std::collections::BTreeSet;
use std::time::Duration;

use super::context::SurveyContext;
use super::kind::{COACH_STATE, Layout};
use super::names::{self, family};
use super::units::{self, Unit};
use super::{files, lightning, signals, tensorflow};
use crate::config::LayoutChoice;
use crate::config::description::{BUILT_IN, Description};
use crate::error::Result;
use crate::formats::Shape;
use crate::model::node::Node;
use crate::model::path::RelPath;
use crate::model::time;

/// This many files are enough to recognise a trainer, and bound the number of requests.
const SAMPLED_FILES: usize = 8;
/// A folder that is pushed after this long is not in the middle of a save.
const LONGEST_PAUSE: Duration = Duration::from_secs(60);

pub async fn choose(context: SurveyContext<'_>) -> Result<Option<Layout>> {
    let (tree, rules, nodes) = (context.tree, context.rules, context.tree.nodes());
    let has_coach_names = || nodes.iter().any(|node| names::is_coach_step(node.path.as_str()));
    Ok(match (rules.choice, rules.established) {
        (choice, _) if choice != LayoutChoice::Auto => Layout::chosen(choice),
        (_, Some(Layout::Described(known))) if !known.is_snapshot() => {
            let successor = BUILT_IN.iter().find(|other| Some(&other.name) == known.yields_to.as_ref());
            let is_here =
                |other: &&Description| units::find(context, other).iter().any(|unit| unit.is_signed);
            Some(Layout::Described(successor.filter(is_here).unwrap_or(known)))
        }
        _ if tree.file(COACH_STATE).is_some() => Some(Layout::Coach),
        (_, Some(Layout::Coach)) if has_coach_names() => Some(Layout::Coach),
        _ if tensorflow::has_pointer(tree).await? => Some(Layout::Tensorflow),
        (_, Some(known)) if !known.is_snapshot() => Some(known),
        _ if has_coach_names() => Some(Layout::Coach),
        (_, None) if tensorflow::awaits_pointer(nodes) => Some(Layout::Tensorflow),
        (_, established) => match trainer(context).await? {
            Some(description) => Some(Layout::Described(description)),
            None if established.is_some() => established,
            None => snapshot(context).await?,
        },
    })
}

/// A description without `begins` is the more general, and may match a part of another's checkpoint.
async fn trainer(context: SurveyContext<'_>) -> Result<Option<&'static Description>> {
    let mut begun = None;
    for description in BUILT_IN.iter().filter(|description| !description.is_snapshot()) {
        if description.begins.is_empty() && begun.is_some() {
            break;
        }
        if description.has_single_files() {
            let found = lightning::find(context, description).await?;
            let numbered = found.iter().filter(|file| file.is_numbered && file.step.is_some());
            let is_one_run =
                units::twins(numbered.map(|file| (file.node.path.as_str(), file.step))).is_none();
            let held = found.iter().map(|file| &file.node.path).collect();
            if found.iter().any(|file| file.is_signed)
                && is_one_run
                && !is_outdone(context, &held, &BTreeSet::new())
            {
                return Ok(Some(description));
            }
            continue;
        }
        let units = units::find(context, description);
        if is_sure(context, description, &units) {
            return Ok(Some(description));
        }
        begun = begun.or(is_begun(context, description, &units).then_some(description));
    }
    Ok(begun)
}

fn is_sure(context: SurveyContext, description: &Description, units: &[Unit]) -> bool {
    let has_pointer = |unit: &Unit| {
        let pointer = description.pointer.as_ref().filter(|_| !description.begins.is_empty());
        pointer.is_some_and(|name| context.tree.file(&names::join(names::split(unit.name).0, name)).is_some())
    };
    let signed = || units.iter().filter(|unit| unit.is_signed || has_pointer(unit));
    let in_folders = signed().filter(|unit| unit.is_folder).flat_map(Unit::paths);
    let exported = in_folders.map(|path| family(path.file_name())).collect();
    signed().next().is_some()
        && units::twins(signed().filter(|unit| !unit.is_temporary).map(|unit| (unit.name, unit.step)))
            .is_none()
        && !signed().any(|unit| description.pointer.is_some() && is_wrapped(unit))
        && !is_outdone(context, &units.iter().flat_map(Unit::paths).collect(), &exported)
        && !never_signals(context, description, &signed().collect::<Vec<_>>())
}

/// Whether a second save has begun and none has given its signal, as under DeepSpeed's `save_latest=False`.
/// Where two processes each write a marker, one may well be a save ahead.
fn never_signals(context: SurveyContext, description: &Description, signed: &[&Unit]) -> bool {
    let lacks_signal = |unit: &&Unit| {
        let pointer = description.pointer.as_ref().map(|name| names::join(names::split(unit.name).0, name));
        signals::own_fault(unit, description).is_some()
            || pointer.is_some_and(|path| context.tree.file(&path).is_none())
    };
    let is_plain = signed.iter().all(|unit| !unit.is_temporary && unit.unfinished.is_none());
    context.tree.is_local()
        && signed.len() > 1
        && description.marker.0.len() < 2
        && is_plain
        && signed.iter().all(lacks_signal)
}

/// Whether a pointer and its folder are only a part of what another program calls a checkpoint.
fn is_wrapped(unit: &Unit) -> bool {
    let wrapper = names::split(names::split(unit.name).0).1;
    let is_numbered = wrapper.ends_with(|c: char| c.is_ascii_digit())
        && ["step", "epoch", "iter", "checkpoint", "ckpt"].iter().any(|word| wrapper.contains(word));
    is_numbered || wrapper.ends_with(".ckpt")
}

/// Whether other weights are newer than all the held ones, which are then more likely a model to start from.
/// A trainer's last export is named like the files of its checkpoints.
fn is_outdone(context: SurveyContext, held: &BTreeSet<&RelPath>, exported: &BTreeSet<String>) -> bool {
    let is_telling =
        |node: &&Node| held.contains(&node.path) || !exported.contains(&family(node.path.file_name()));
    let newest = files::weights(context.tree.nodes())
        .filter(is_telling)
        .max_by_key(|node| (node.written_ns, held.contains(&node.path)));
    context.tree.is_local() && newest.is_some_and(|newest| !held.contains(&newest.path))
}

/// Whether this trainer's first save seems to be under way. Once there is a second such folder and neither has the
/// trainer's sign, they are taken for another program's.
fn is_begun(context: SurveyContext, description: &'static Description, units: &[Unit]) -> bool {
    let [unit] = units else { return false };
    let held: BTreeSet<_> = unit.paths().collect();
    let is_alone = files::weights(context.tree.nodes()).all(|node| held.contains(&node.path));
    let is_old = |node: &Node| time::age(node.written_ns) > LONGEST_PAUSE;
    let is_meant = context.rules.is_final || context.rules.is_once && unit.files().all(is_old);
    let is_known = context.rules.established.is_some()
        && unit.files().any(|node| context.ledger.known(&node.path).is_some());
    !is_meant
        && is_alone
        && !is_known
        && unit.may_be_begun(description)
        && context.memory.lock().beginnings.entry(&description.name).or_insert_with(|| unit.name.into())
            == unit.name
}

async fn snapshot(context: SurveyContext<'_>) -> Result<Option<Layout>> {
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
    let is_likely =
        files::holds_weights(nodes) || context.rules.insist && files::holds_more_than_notes(nodes);
    Ok(is_likely.then_some(Layout::Files))
}
