//! Judges the checkpoints of a described trainer. One is complete when its signal is there, its files
//! are whole, and it has all that the ranks and the checkpoints before it lead us to expect.

use std::collections::{BTreeMap, BTreeSet};

use super::checkpoint::{Checkpoint, Status};
use super::context::{LastStop, SurveyContext, TrainerSeen};
use super::finding::{FIRST_SAVE, Finding};
use super::kind::Layout;
use super::names::{self, family};
use super::order::{await_latest, lowest_scored, read_steps, tie_parts};
use super::precedent::{FileCounts, MODELS};
use super::runs::{self, Run, Sighting};
use super::signals::{self, Pointer};
use super::survey::Series;
use super::units::{self, Unit};
use super::{in_step, pointers, shards, weigh};
use crate::config::description::Description;
use crate::disk::ledger::Held;
use crate::error::Result;
use crate::formats::Shape;
use crate::model::evidence::Evidence;
use crate::model::limits;
use crate::model::node::{Node, NodeKind};
use crate::model::start::StartKind;

/// How many checkpoints are remembered after rotation has taken them: two models and two in progress.
const REMEMBERED: usize = 4;
/// A trainer has tidied a folder within this time after its last write.
const TIDYING_NS: i64 = 1_000_000_000;

struct Judge<'a> {
    context: SurveyContext<'a>,
    description: &'static Description,
    run: Run,
    pointer: Option<Pointer<'a>>,
    /// What each checkpoint that has its signal is made of, by step. Those that rotation has deleted stay in it.
    makeups: BTreeMap<u64, FileCounts>,
    highest: Option<u64>,
}

/// One for each run among a folder's units, or for several that are saved in step.
pub async fn series(
    context: SurveyContext<'_>,
    description: &'static Description,
    folders: Vec<Vec<Unit<'_>>>,
) -> Result<Vec<Series>> {
    let mut all = Vec::new();
    for mut units in folders {
        read_steps(context, description, &mut units).await?;
        let folder = units.first().map_or("", |unit| names::split(unit.name).0);
        let runs = runs::split(
            &mut context.memory.lock().runs,
            (context.ledger, context.tree),
            (&description.name, folder),
            units,
            |unit| sight(unit, description),
        );
        for (run, units) in runs {
            all.push(of_run(context, description, run, units).await?);
        }
    }
    Ok(in_step::join(context, all))
}

/// A pointer speaks for all of its folder, which therefore holds one run.
fn sight<'a>(unit: &Unit<'a>, description: &Description) -> Sighting<'a> {
    let name =
        Some(names::split(unit.name).1).filter(|_| description.pointer.is_none() && !unit.is_temporary);
    let begun_ns = unit.members.iter().map(|node| node.written_ns).min().unwrap_or_default();
    Sighting { name, step: unit.step, begun_ns }
}

async fn of_run<'a>(
    context: SurveyContext<'a>,
    description: &'static Description,
    run: Run,
    units: Vec<Unit<'a>>,
) -> Result<Series> {
    let (highest, folder) = units.last().map_or((None, ""), |unit| (unit.step, names::split(unit.name).0));
    let mut judge = Judge { context, description, run, pointer: None, makeups: BTreeMap::new(), highest };
    if let Some(file_name) = &description.pointer {
        judge.pointer = Some(Pointer::read(context, folder, file_name, &Vec::from_iter(&units)).await?);
    }
    judge.learn(folder, &units);
    let mut checkpoints: Vec<Checkpoint> = Vec::new();
    for unit in units.iter().rev() {
        // In a bucket each read is a request, so only the checkpoint that will be taken is read.
        let reads = context.tree.is_local() || !checkpoints.iter().any(|c| c.is_complete() && c.may_resume);
        checkpoints.push(judge.checkpoint(unit, reads).await?);
    }
    checkpoints.reverse();
    let is_named =
        |(unit, _): &(&Unit, &mut Checkpoint)| judge.pointer.as_ref().is_some_and(|p| p.names(unit));
    if let Some((_, named)) =
        units.iter().zip(&mut checkpoints).rfind(is_named).filter(|(_, c)| c.is_complete())
    {
        named.status = Status::Current;
    }
    await_latest(&mut checkpoints, description);
    // A last save with less in it, such as torchtitan's export, may be nothing that the trainer resumes from.
    if let (Some(unit), [.., before, last]) = (units.last(), &mut checkpoints[..])
        && before.is_complete()
        && !context.holds_shares()
        && judge.makeup(unit).lacks(&judge.models(unit), |_| true).is_some()
    {
        last.needs.push(before.name.clone());
    }
    tie_parts(&mut checkpoints, description);
    let names: Vec<_> = units.iter().map(|unit| (unit.name, unit.step)).collect();
    pointers::give(&pointers::find(context, description.pointer.as_deref(), &names).await?, &mut checkpoints);
    let lowest = lowest_scored(&checkpoints, description);
    for checkpoint in &mut checkpoints {
        checkpoint.best = checkpoint.best.take().or(lowest.clone());
    }
    let trouble = judge.pointer.as_ref().and_then(Pointer::trouble);
    let mut series = Series { trouble, ..Series::of(Layout::Described(description), checkpoints) };
    series.elect(context.rules.since_ns);
    Ok(series)
}

impl<'a> Judge<'a> {
    fn lacks_signal(&self, unit: &Unit) -> Option<String> {
        signals::own_fault(unit, self.description)
            .or_else(|| self.pointer.as_ref()?.fault(unit, self.context.rules.since_ns))
    }

    fn learn(&mut self, folder: &str, units: &[Unit]) {
        let (context, description) = (self.context, self.description);
        let (mut memory, key) =
            (context.memory.lock(), (description.name.clone(), folder.to_owned(), self.run.clone()));
        let mut makeups = memory.counts.remove(&key).unwrap_or_default();
        let mut note = |step: Option<u64>, name: &str, files: &[&Node], is_watched: bool| {
            let makeup = FileCounts::of(name, files, description, context.tree.is_local());
            let Some(known) = step.map(|step| makeups.entry(step).or_default()) else { return };
            let is_watched = is_watched || known.is_watched;
            if known.files() < makeup.files() {
                *known = makeup;
            }
            known.is_watched = is_watched;
        };
        let is_here = |held: &&Held| {
            held.layout == description.name
                && names::split(&held.name).0 == folder
                && held.habits.continues == self.run
        };
        for held in context.ledger.held.iter().rev().filter(is_here).take(REMEMBERED) {
            let is_own = |node: &&Node| {
                held.paths.get(&node.path).is_some_and(|known| !known.outside)
                    && !held.habits.parts.iter().any(|part| node.path.is_at_or_inside(part))
            };
            note(held.step, &held.name, &held.files().iter().filter(is_own).collect::<Vec<_>>(), false);
        }
        for unit in units.iter().filter(|unit| self.lacks_signal(unit).is_none()) {
            note(unit.step, unit.name, &unit.files().collect::<Vec<_>>(), self.is_watched(unit));
            memory.families.entry(description.name.clone()).or_default().insert(family(unit.name));
        }
        let latest = makeups.iter().rev().take(REMEMBERED).map(|(step, makeup)| (*step, makeup.clone()));
        memory.counts.insert(key, latest.collect());
        self.makeups = makeups;
    }

    fn is_watched(&self, unit: &Unit) -> bool {
        unit.files().any(|node| self.context.has_watched(node))
    }

    fn makeup(&self, unit: &Unit) -> FileCounts {
        FileCounts::of(unit.name, &unit.files().collect::<Vec<_>>(), self.description, false)
    }

    /// The two checkpoints before it, or for the first the one after, if that has all its files and more.
    fn models(&self, unit: &Unit) -> Vec<&FileCounts> {
        let Some(step) = unit.step else { return Vec::new() };
        let before: Vec<_> =
            self.makeups.range(..step).rev().take(MODELS).map(|(_, makeup)| makeup).collect();
        let after = self.makeups.range(step..).find(|(later, _)| **later > step).map(|(_, makeup)| makeup);
        let has_all = |after: &&FileCounts| {
            self.makeups.get(&step).is_none_or(|own| after.lacks(&[own], |_| true).is_none())
        };
        if before.is_empty() { Vec::from_iter(after.filter(has_all)) } else { before }
    }

    async fn checkpoint(&self, unit: &Unit<'a>, reads: bool) -> Result<Checkpoint> {
        let (context, description) = (self.context, self.description);
        let members = unit.members.iter().copied().cloned().collect();
        let mut checkpoint = Checkpoint::new(Layout::Described(description), unit.name, unit.step, members);
        let markers: Vec<_> =
            unit.files().filter(|node| node.is_file() && unit.is(node, &description.marker)).collect();
        checkpoint.markers = markers.iter().map(|node| node.path.clone()).collect();
        checkpoint.debris =
            unit.drafts.iter().chain(&unit.unfinished).map(|node| node.path.clone()).collect();
        checkpoint.state.extend(self.pointer.as_ref().and_then(|pointer| pointer.naming(unit)));
        checkpoint.state.extend(signals::pointer_copy(context, unit, description).await?);
        checkpoint.may_resume =
            description.latest.is_empty() || description.latest.matches(names::split(unit.name).1);
        let mut fault = self.lacks_signal(unit).or_else(|| shards::stranger(&checkpoint.members));
        checkpoint.habits.continues.clone_from(&self.run);
        checkpoint.habits.launcher_ranks = context.rules.launcher_ranks;
        let committed = context.evidence_for(&checkpoint);
        if let Some(evidence) = committed.clone().filter(Evidence::confirms) {
            checkpoint.evidence = evidence;
        }
        let is_known = context.ledger.is_synced(&checkpoint.members)
            && committed.is_none_or(|evidence| evidence.confirms());
        if fault.is_none() && !is_known {
            let written_before = unit.files().filter(|node| unit.is(node, &description.written_before));
            fault = signals::unmarked(context, written_before, &markers, description)
                .or_else(|| self.disturbed(unit));
            if fault.is_none() && reads {
                fault = self.flaw(unit, &markers).await?;
            }
            if fault.is_none() && !context.holds_shares() {
                fault = self.shortfall(unit, &markers, reads).await?;
            }
            if fault.is_none() {
                let found = self.finding(unit, &markers, &mut checkpoint);
                weigh::apply(context, &mut checkpoint, found, false);
            }
        }
        match fault {
            Some(fault) => checkpoint.mark_incomplete(fault),
            None if reads => self.read_best(unit, &mut checkpoint).await?,
            None => {}
        }
        if checkpoint.is_complete() && checkpoint.evidence == Evidence::Succession && !is_known {
            let stamps = unit.files().map(|node| (node.path.clone(), node.stamp)).collect();
            context.memory.lock().whole_saves.push(stamps);
        }
        Ok(checkpoint)
    }

    async fn flaw(&self, unit: &Unit<'a>, markers: &[&Node]) -> Result<Option<String>> {
        if let Some(flaw) = self.context.flaws(unit.files().collect()).await?.into_iter().next() {
            return Ok(Some(flaw.reason));
        }
        for (node, field) in
            markers.iter().filter_map(|node| Some((*node, self.description.done_field.as_ref()?)))
        {
            if signals::is_unset(self.context, node, field).await? {
                return Ok(Some(format!("{:?} has no {field:?} yet", node.path)));
            }
        }
        let is_read = |node: &Node| self.description.best_file.as_deref() == Some(node.path.file_name());
        for node in markers.iter().filter(|node| is_read(node) && self.context.rules.checks_formats) {
            if node.stamp.size <= limits::STATE_FILE_BYTES
                && let facts = self.context.facts(node).await?
                && facts.shape == Shape::Unknown
                && !facts.is_unreadable
            {
                return Ok(Some(format!("{:?} does not parse", node.path)));
            }
        }
        Ok(None)
    }

    /// Where no signal would show it: a save over a committed one that has not replaced every file, or
    /// a deletion under way.
    fn disturbed(&self, unit: &Unit) -> Option<String> {
        let has_signal = !self.description.marker.is_empty() || self.description.pointer.is_some();
        let is_kept =
            |node: &Node| Some(self.context.ledger.known(&node.path)?.stamp.is_same_write(node.stamp));
        if !has_signal
            && unit.files().any(|node| is_kept(node) == Some(false))
            && let Some(old) = unit.files().find(|node| is_kept(node) == Some(true))
        {
            return Some(format!("it is being saved again, and {:?} is still the old one", old.path));
        }
        let written = unit.files().map(|node| node.changed_ns).max()?.saturating_add(TIDYING_NS);
        let mut folders = unit.members.iter().filter(|node| node.kind == NodeKind::Directory);
        let is_exposed = unit.step < self.highest || !self.description.has_signal();
        let emptied = folders.find(|folder| is_exposed && folder.written_ns > written)?;
        Some(format!("files have been deleted from {:?}", emptied.path))
    }

    async fn shortfall(&self, unit: &Unit<'a>, markers: &[&Node], reads: bool) -> Result<Option<String>> {
        let (rules, models) = (self.context.rules, self.models(unit));
        let own = self.makeup(unit);
        let stated = units::stated_ranks(unit, self.description);
        // The count is that of this run, and an earlier run may have had another.
        let is_usual = !self.is_watched(unit)
            && !models.is_empty()
            && models.iter().all(|model| model.ranks() == own.ranks());
        let given = rules.ranks.filter(|_| self.context.tree.is_local() && !is_usual);
        if let Some(fault) = units::missing_rank(unit, self.description, stated.or(given)) {
            let remedy =
                if stated.or(given) == stated { "" } else { "; if that is all of them, set --ranks" };
            return Ok(Some(format!("{fault}{remedy}")));
        }
        if rules.is_final && unit.step == self.highest && self.description.has_signal() {
            return Ok(None);
        }
        let mut indexed = BTreeSet::new();
        for marker in markers.iter().filter(|_| reads) {
            let folder = names::split(marker.path.as_str()).0;
            let listed = |name: &String| family(names::relative(unit.name, &names::join(folder, name)));
            indexed.extend(self.context.facts(marker).await?.siblings.iter().map(listed));
        }
        let is_resized = self.is_counted(unit) && models.iter().any(|model| model.ranks() != own.ranks());
        let lacking = own.lacks(&models, |kind| !is_resized && !indexed.contains(kind));
        let has_fewer_ranks = models.iter().all(|model| model.ranks() > own.ranks());
        let remedy = if has_fewer_ranks { "; if there are fewer ranks now, set --ranks" } else { "" };
        Ok(lacking.map(|lacking| format!("{lacking}{remedy}")))
    }

    /// Whether it has the files of just as many ranks as there are known to be.
    fn is_counted(&self, unit: &Unit) -> bool {
        let rules = self.context.rules;
        let found = self.description.ranks.iter().map(|pattern| unit.matching(pattern).count() as u64).max();
        units::stated_ranks(unit, self.description).or(rules.ranks).or(rules.launcher_ranks)
            == Some(found.unwrap_or(0).max(1))
    }

    /// A rank of the launcher's that has written no file, unless the saves before show that not all of them do.
    fn missing_launched_rank(&self, unit: &Unit) -> Option<String> {
        let (context, own, models) = (self.context, self.makeup(unit), self.models(unit));
        let launched = context.rules.launcher_ranks.filter(|_| {
            context.rules.ranks.is_none() && context.tree.is_local() && !context.holds_shares()
        })?;
        let is_as_then = context
            .ledger
            .held
            .last()
            .is_some_and(|held| held.evidence.confirms() && held.habits.launcher_ranks == Some(launched));
        let is_usual = models.first().is_some_and(|model| {
            model.ranks() == own.ranks() && (model.is_watched || is_as_then || !self.is_watched(unit))
        });
        let is_stated = units::stated_ranks(unit, self.description).is_some();
        let fault = units::missing_rank(unit, self.description, Some(launched))
            .filter(|_| !is_usual && !is_stated)?;
        Some(format!("{fault}; if that is all of them, set --ranks"))
    }

    /// For a unit that nothing contradicts. It also says whether more files may yet come, so that it needs quiet.
    fn finding(&self, unit: &Unit, markers: &[&Node], checkpoint: &mut Checkpoint) -> Finding {
        let (context, description, models) = (self.context, self.description, self.models(unit));
        let has_ranks = unit.files().any(|node| unit.is(node, &description.ranks));
        let has_parts = description.marker.iter().any(|marker| marker.as_str().contains("**"))
            && markers.iter().all(|node| names::relative(unit.name, node.path.as_str()).contains('/'));
        let has_signal = description.has_signal() && !has_parts;
        // An unconfirmed commit of an earlier run may be half a save, and shows nothing by being followed or matched.
        let is_doubted = |step: Option<u64>, is_watched: bool| {
            let held =
                context.ledger.held.iter().rfind(|held| held.step == step && held.layout == description.name);
            !is_watched
                && context.rules.start != StartKind::Restart
                && held.is_some_and(|held| !held.evidence.confirms())
        };
        let mut before = unit.step.into_iter().flat_map(|step| self.makeups.range(..step));
        let has_model = before.any(|(step, model)| !is_doubted(Some(*step), model.is_watched));
        let has_gone_on = unit.step < self.highest && !is_doubted(unit.step, self.is_watched(unit));
        if let Some(fault) = self.missing_launched_rank(unit).filter(|_| !has_gone_on) {
            return Finding::AwaitsSignal(fault);
        }
        let own_notes =
            FileCounts::of(unit.name, &unit.files().collect::<Vec<_>>(), description, true).late_notes;
        let may_gain_ranks =
            !has_model && !has_gone_on && has_ranks && !self.is_counted(unit) && !context.rules.is_final;
        let may_gain_notes = unit.step == self.highest
            && !context.rules.is_final
            && !models.is_empty()
            && models.iter().all(|model| model.late_notes > own_notes);
        checkpoint.needs_quiet = may_gain_ranks || may_gain_notes;
        let may_have_died = match context.rules.trainer {
            TrainerSeen::Gone => weigh::outlived(context, checkpoint) < context.rules.settle,
            _ => !self.is_watched(unit) && context.rules.last_stop == LastStop::Interrupted,
        };
        match () {
            () if has_signal && may_gain_ranks && may_have_died && !context.holds_shares() => Finding::Open(
                "the trainer ended right after it, and nothing says how many ranks were to write to it"
                    .into(),
            ),
            () if has_signal => Finding::Confirmed(Evidence::Signal),
            () if has_model => Finding::Confirmed(Evidence::Precedent),
            () if has_gone_on => Finding::Confirmed(Evidence::Succession),
            () => Finding::Open(FIRST_SAVE.into()),
        }
    }

    async fn read_best(&self, unit: &Unit<'a>, checkpoint: &mut Checkpoint) -> Result<()> {
        let Some((file, field)) =
            self.description.best_file.as_ref().zip(self.description.best_field.as_ref())
        else {
            return Ok(());
        };
        let Some(node) = unit.files().find(|node| names::relative(unit.name, node.path.as_str()) == file)
        else {
            return Ok(());
        };
        let facts = self.context.facts(node).await?;
        if let Some(written) = facts.fields.get(field).filter(|written| !written.is_empty()) {
            checkpoint.refer_to_best(written, self.context.tree);
        }
        Ok(())
    }
}
