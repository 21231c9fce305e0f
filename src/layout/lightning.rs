//! Checkpoints that are single torch files with their step inside, as Lightning's. A file with a number
//! in its name is a checkpoint; one with a fixed name, such as `last.ckpt`, travels with the newest.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use super::checkpoint::{Checkpoint, Status};
use super::context::SurveyContext;
use super::kind::Layout;
use super::names::{self, family};
use super::runs::{self, Sighting};
use super::structure::{LAST_PATH, OPTIMIZER, VERSION};
use super::survey::Series;
use crate::config::description::Description;
use crate::error::Result;
use crate::formats::{FileFacts, Shape};
use crate::model::node::{Node, NodeKind};
use crate::model::path::RelPath;
use crate::model::series_id::without_version;

/// Each file costs three requests, so of those with their step in the name only the highest are read.
const READ_IN_A_BUCKET: usize = 3;

pub struct TorchFile<'a> {
    pub node: &'a Node,
    /// The file itself, or the one that it links to.
    target: Option<&'a Node>,
    facts: Arc<FileFacts>,
    pub step: Option<u64>,
    fault: Option<String>,
    is_latest: bool,
    pub is_numbered: bool,
    /// Saved by this run, as opposed to a model that it started from or exported.
    is_own: bool,
    pub is_signed: bool,
}

impl TorchFile<'_> {
    fn is_whole(&self) -> bool {
        self.fault.is_none() && self.step.is_some()
    }

    fn may_resume(&self) -> bool {
        self.facts.fields.contains_key(OPTIMIZER) || !self.facts.fields.contains_key(VERSION)
    }

    fn field(&self, name: &str) -> Option<&str> {
        self.facts.fields.get(name).map(String::as_str).filter(|value| !value.is_empty())
    }
}

/// Lightning adds `-v1` to a name that is taken.
fn has_number(name: &str) -> bool {
    let is_version = |rest: &str| rest.trim_start_matches(|c: char| c.is_ascii_digit()).starts_with('.');
    let name = name.rsplit_once("-v").filter(|(_, rest)| is_version(rest)).map_or(name, |(name, _)| name);
    name.contains(|c: char| c.is_ascii_digit())
}

pub async fn find<'a>(context: SurveyContext<'a>, description: &Description) -> Result<Vec<TorchFile<'a>>> {
    let mut families = context.memory.lock().families.get(&description.name).cloned().unwrap_or_default();
    families.extend(context.ledger.held.iter().map(|held| family(&held.name)));
    let step_in_name =
        |node: &Node| description.checkpoint.iter().find_map(|p| p.number("step", node.path.file_name()));
    let remote = context.tree.nodes().iter().filter(|_| !context.tree.is_local());
    let least_read =
        remote.filter_map(step_in_name).collect::<BTreeSet<_>>().into_iter().nth_back(READ_IN_A_BUCKET);
    let mut files = Vec::new();
    for node in context.tree.nodes() {
        let name = node.path.file_name();
        let target = match &node.kind {
            _ if !description.checkpoint.matches(name) => continue,
            NodeKind::File => Some(node),
            NodeKind::Symlink(target) => context.tree.file(&node.path.resolve(target)),
            _ => continue,
        };
        let named = || step_in_name(target?);
        let is_read = context.tree.is_local() || named().is_none() || named() >= least_read;
        let facts = if is_read { context.facts(target.unwrap_or(node)).await? } else { Arc::default() };
        let step = description.step_field.as_ref().and_then(|field| facts.fields.get(field)?.parse().ok());
        let fault = match target {
            Some(target) if context.ledger.content(&target.path, target.stamp).is_some() => None,
            Some(target) => context.flaw(target, &facts).map(|flaw| flaw.reason),
            None => Some(format!("{:?} is a link to nothing", node.path)),
        };
        let is_latest = description.latest.matches(name);
        let is_numbered = node.is_file() && !is_latest && has_number(name);
        let is_fresh =
            node.changed_ns >= context.rules.since_ns || families.contains(&family(node.path.as_str()));
        let is_own =
            is_latest || is_numbered && (is_fresh || name.contains("epoch") || name.contains("step"));
        let is_signed = is_own && facts.fields.contains_key(VERSION) || description.signs.matches(name);
        files.push(TorchFile {
            node,
            target,
            step: step.or_else(named),
            fault,
            is_latest,
            is_numbered,
            is_own,
            is_signed,
            facts,
        });
    }
    // A `latest` whose bytes tell us nothing is of the numbered file that was written before it.
    let written: Vec<_> =
        files.iter().filter(|f| f.is_numbered).map(|f| (f.node.written_ns, f.step)).collect();
    for file in
        files.iter_mut().filter(|f| f.is_latest && f.step.is_none() && f.facts.shape == Shape::Unknown)
    {
        file.step =
            written.iter().filter(|(at, _)| *at <= file.node.written_ns).max().and_then(|(_, step)| *step);
    }
    files.sort_by_key(|file| (file.step, file.may_resume(), file.node.written_ns));
    Ok(files)
}

/// One for each run in each folder that a run saves in. A file anywhere else goes with the folder that was saved in last.
pub fn series(
    context: SurveyContext,
    description: &'static Description,
    files: Vec<TorchFile>,
) -> Vec<Series> {
    let folder = |file: &TorchFile| without_version(names::split(file.node.path.as_str()).0).to_owned();
    let mut own: Vec<_> = files.iter().filter(|file| file.is_own).collect();
    own.sort_by_key(|file| file.node.written_ns);
    let (folders, last): (BTreeSet<_>, _) =
        (own.iter().map(|file| folder(file)).collect(), own.last().map(|file| folder(file)));
    let mut by_folder = BTreeMap::<_, Vec<_>>::new();
    for file in files {
        by_folder
            .entry(Some(folder(&file)).filter(|own| folders.contains(own)).or(last.clone()))
            .or_default()
            .push(file);
    }
    let of_folder = |(folder, files): (Option<String>, Vec<TorchFile>)| {
        let can_resume = can_resume(&files);
        let runs = runs::split(
            &mut context.memory.lock().runs,
            (context.ledger, context.tree),
            (&description.name, folder.as_deref().unwrap_or("").trim_end_matches('/')),
            files,
            |file| sight(file, description, can_resume),
        );
        let of_run = |(run, files): (_, Vec<_>)| {
            let mut series = of_one_run(context, description, &files);
            series.checkpoints.iter_mut().for_each(|checkpoint| checkpoint.habits.continues.clone_from(&run));
            series
        };
        runs.into_iter().map(of_run).collect::<Vec<_>>()
    };
    by_folder.into_iter().flat_map(of_folder).collect()
}

fn can_resume(files: &[TorchFile]) -> bool {
    files.iter().any(|file| file.is_own && file.is_whole() && file.may_resume())
}

/// A fixed name such as `last.ckpt` holds the name of its run's best file.
/// Weights alone, beside files that a run can resume from, are exports.
fn sight<'a>(file: &'a TorchFile, description: &Description, can_resume: bool) -> Sighting<'a> {
    let best = description.best_field.as_deref().and_then(|field| file.field(field));
    let name = if file.is_numbered {
        Some(file.node.path.file_name())
    } else {
        best.map(|best| names::split(best).1)
    };
    let name = name.filter(|_| file.is_own && (file.may_resume() || !can_resume));
    Sighting { name, step: file.step, begun_ns: file.node.written_ns }
}

fn of_one_run(context: SurveyContext, description: &'static Description, files: &[TorchFile]) -> Series {
    let whole = || files.iter().filter(|file| file.is_whole());
    let step = current_step(context, files);
    // Later weights that no run can resume from go with the last checkpoint that one can.
    let is_ahead = |file: &TorchFile| file.step > step && !file.may_resume() && file.is_own;
    let latest = whole().rfind(|file| file.is_latest && file.step <= step);
    let at_step = || whole().filter(|file| file.step == step && file.node.is_file());
    let linked =
        at_step().find(|file| file.is_numbered && latest.is_some_and(|l| l.target == Some(file.node)));
    let numbered = || at_step().rfind(|file| file.is_numbered && file.may_resume());
    let main =
        linked.or_else(numbered).or_else(|| at_step().max_by_key(|file| (file.may_resume(), file.is_latest)));

    let latests: Vec<_> = files.iter().filter(|file| file.is_latest).collect();
    let describe = |file: &TorchFile| single(context, description, file, &latests);
    let is_main = |file: &TorchFile| main.is_some_and(|main| main.node == file.node);
    let mut checkpoints: Vec<_> = whole()
        .filter(|file| {
            file.is_numbered && !is_main(file) && !is_ahead(file) && (file.is_own || file.step <= step)
        })
        .map(describe)
        .collect();
    for (file, fault) in files.iter().filter_map(|file| Some((file, file.fault.clone()?))) {
        let is_newer = main.is_none_or(|main| file.node.written_ns >= main.node.written_ns);
        let next = step.map_or(0, |step| step.saturating_add(1));
        let place =
            if is_newer || file.is_latest { file.step.max(Some(next)) } else { file.step.or(Some(0)) };
        let torn = Checkpoint::new(
            Layout::Described(description),
            file.node.path.as_str(),
            place,
            vec![file.node.clone()],
        );
        checkpoints.push(Checkpoint { status: Status::Incomplete(fault), ..torn });
    }
    if let Some((main, step)) = main.zip(step) {
        let mut current = Checkpoint { status: Status::Current, ..describe(main) };
        let is_abreast = latest.is_some_and(|latest| latest.step == Some(step));
        let latest = latest.filter(|latest| is_abreast || !main.may_resume() && latest.node.is_file());
        let fixed = whole().filter(|file| !file.is_numbered && !file.is_latest && file.node.is_file());
        let mut shared: Vec<_> =
            fixed.filter(|file| file.step <= Some(step)).chain(latest).map(|f| f.node).collect();
        shared.extend(
            whole()
                .filter(|file| !file.is_latest && (is_ahead(file) || !file.is_numbered && !file.may_resume()))
                .map(|file| file.node),
        );
        shared.extend((!main.is_numbered).then_some(main.node));
        current.share(shared);
        current.stand_in.take_if(|_| latest.is_some());
        let is_first =
            *context.memory.lock().first_step.get_or_insert(step) == step && context.ledger.held.is_empty();
        // `last.ckpt` is written after the numbered file, if this trainer writes it at all.
        current.needs_quiet =
            !is_abreast && !context.rules.is_final && (current.stand_in.is_some() || is_first);
        checkpoints.push(current);
    }
    Series::of(Layout::Described(description), checkpoints)
}

/// The step that the run is at: that of its highest file, or of a later file with a higher step, such as `final.ckpt`.
fn current_step(context: SurveyContext, files: &[TorchFile]) -> Option<u64> {
    let can_resume = can_resume(files);
    let whole = || files.iter().filter(|file| file.is_whole() && (file.may_resume() || !can_resume));
    // A lower step that was saved later, while we watched, shows a trainer that did not resume.
    let recent = whole().filter(|file| file.is_own).max_by_key(|file| file.node.written_ns);
    let recent = recent.filter(|file| file.node.changed_ns >= context.rules.since_ns);
    let own = recent.or(whole().rfind(|file| file.is_own));
    let is_export =
        |file: &&TorchFile| !file.is_own && own.is_none_or(|own| file.node.written_ns > own.node.written_ns);
    whole().filter(is_export).chain(own).filter_map(|file| file.step).max()
}

fn single(
    context: SurveyContext,
    description: &'static Description,
    file: &TorchFile,
    latests: &[&TorchFile],
) -> Checkpoint {
    let (layout, path) = (Layout::Described(description), file.node.path.as_str());
    let mut checkpoint = Checkpoint::new(layout, path, file.step, vec![file.node.clone()]);
    if let Some(best) = description.best_field.as_deref().and_then(|field| file.field(field)) {
        checkpoint.refer_to_best(best, context.tree);
    }
    let few = file.facts.best_few.iter().map(|written| checkpoint.meant_by(written, context.tree));
    checkpoint.best_few = Some(few.collect::<Vec<_>>()).filter(|few| !few.is_empty());
    let (folder, name) = names::split(path);
    let beside = latests.iter().rfind(|other| names::split(other.node.path.as_str()).0 == folder);
    let latest = beside
        .map(|latest| latest.node.path.file_name())
        .or(file.field(LAST_PATH).map(|p| names::split(p).1));
    let latest =
        latest.filter(|latest| *latest != name && description.latest.matches(latest) && file.may_resume());
    // Without its `last.ckpt` the trainer would start from step 0.
    checkpoint.stand_in = latest
        .and_then(|latest| RelPath::new(names::join(folder, latest)).ok())
        .map(|path| Node { path, kind: NodeKind::Symlink(name.into()), ..file.node.clone() });
    checkpoint
}
