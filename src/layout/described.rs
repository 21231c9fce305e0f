//! Judges the checkpoints of a described trainer. One is complete when its signal is there, its files
//! are whole, and it has all that the ranks and the checkpoints before it lead us to expect.

use std::collections::{BTreeMap, BTreeSet};

use super::checkpoint::{Checkpoint, Status};
use super::context::SurveyContext;
use super::kind::Layout;
use super::names::{self, family};
use super::order::{await_latest, lowest_scored, read_steps, tie_parts};
use super::precedent::{MODELS, Makeup};
use super::signals::{self, Pointer};
use super::survey::Survey;
use super::units::{self, Unit};
use super::{pointers, shards};
use crate::config::description::Description;
use crate::error::Result;
use crate::formats::Shape;
use crate::model::limits;
use crate::model::node::{Node, NodeKind};

/// How many checkpoints are remembered after rotation has taken them: two models and two in progress.
const REMEMBERED: usize = 4;
/// A trainer has tidied a folder within this time after its last write.
const TIDYING_NS: i64 = 1_000_000_000;

struct Judge<'a> {
    context: SurveyContext<'a>,
    description: &'static Description,
    pointers: BTreeMap<&'a str, Pointer<'a>>,
    /// What each checkpoint that has its signal is made of, by step. Those that rotation has deleted stay in it.
    makeups: BTreeMap<u64, Makeup>,
    highest: Option<u64>,
}

pub async fn survey(context: SurveyContext<'_>, description: &'static Description) -> Result<Survey> {
    let mut units = units::find(context, description);
    read_steps(context, description, &mut units).await?;
    let highest = units.last().and_then(|unit| unit.step);
    let mut judge =
        Judge { context, description, pointers: BTreeMap::new(), makeups: BTreeMap::new(), highest };
    if let Some(file_name) = &description.pointer {
        let mut by_folder = BTreeMap::<_, Vec<_>>::new();
        units.iter().for_each(|unit| by_folder.entry(names::split(unit.name).0).or_default().push(unit));
        for (folder, beside) in by_folder {
            judge.pointers.insert(folder, Pointer::read(context, folder, file_name, &beside).await?);
        }
    }
    judge.learn(&units);
    let mut checkpoints: Vec<Checkpoint> = Vec::new();
    for unit in units.iter().rev() {
        // In a bucket each read is a request, so only the checkpoint that will be taken is read.
        let reads = context.tree.is_local() || !checkpoints.iter().any(|c| c.is_complete() && c.may_resume);
        checkpoints.push(judge.checkpoint(unit, reads).await?);
    }
    checkpoints.reverse();
    let is_named = |(unit, _): &(&Unit, &mut Checkpoint)| judge.pointer(unit).is_some_and(|p| p.names(unit));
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
    pointers::take_pointers(context, description, &mut checkpoints).await?;
    let lowest = lowest_scored(&checkpoints, description);
    for checkpoint in &mut checkpoints {
        checkpoint.best = checkpoint.best.take().or(lowest.clone());
    }
    let twins =
        units::twins(checkpoints.iter().filter(|c| c.is_complete()).map(|c| (c.name.as_str(), c.step)));
    let trouble = twins.or_else(|| judge.pointers.values().find_map(Pointer::trouble));
    let mut survey =
        Survey { layout: Some(Layout::Described(description)), checkpoints, trouble, ..Survey::default() };
    survey.elect(context.rules.since_ns);
    Ok(survey)
}

impl<'a> Judge<'a> {
    fn pointer(&self, unit: &Unit) -> Option<&Pointer<'a>> {
        self.pointers.get(names::split(unit.name).0)
    }

    fn lacks_signal(&self, unit: &Unit) -> Option<String> {
        signals::own_fault(unit, self.description)
            .or_else(|| self.pointer(unit)?.fault(unit, self.context.rules.since_ns))
    }

    fn learn(&mut self, units: &[Unit]) {
        let (context, description) = (self.context, self.description);
        let mut memory = context.memory.lock();
        let mut makeups = std::mem::take(&mut memory.makeups);
        let mut note = |step: Option<u64>, name: &str, files: &[&Node]| {
            let makeup = Makeup::of(name, files, description, context.tree.is_local());
            if let Some(known) = step.map(|step| makeups.entry(step).or_default())
                && known.files() < makeup.files()
            {
                *known = makeup;
            }
        };
        for held in
            context.ledger.held.iter().rev().take(REMEMBERED).filter(|held| held.layout == description.name)
        {
            let is_own = |node: &&Node| held.paths.get(&node.path).is_some_and(|known| !known.outside);
            note(held.step, &held.name, &held.files().iter().filter(is_own).collect::<Vec<_>>());
        }
        for unit in units.iter().filter(|unit| self.lacks_signal(unit).is_none()) {
            note(unit.step, unit.name, &unit.files().collect::<Vec<_>>());
            memory.families.entry(description.name.clone()).or_default().insert(family(unit.name));
        }
        memory.makeups =
            makeups.iter().rev().take(REMEMBERED).map(|(step, makeup)| (*step, makeup.clone())).collect();
        self.makeups = makeups;
    }

    fn makeup(&self, unit: &Unit) -> Makeup {
        Makeup::of(unit.name, &unit.files().collect::<Vec<_>>(), self.description, false)
    }

    /// The two checkpoints before it, or for the first the one after, if that has all its files and more.
    fn models(&self, unit: &Unit) -> Vec<&Makeup> {
        let Some(step) = unit.step else { return Vec::new() };
        let before: Vec<_> =
            self.makeups.range(..step).rev().take(MODELS).map(|(_, makeup)| makeup).collect();
        let after = self.makeups.range(step..).find(|(later, _)| **later > step).map(|(_, makeup)| makeup);
        let has_all = |after: &&Makeup| {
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
        checkpoint.state.extend(self.pointer(unit).and_then(|pointer| pointer.naming(unit)));
        checkpoint.may_resume =
            description.latest.is_empty() || description.latest.matches(names::split(unit.name).1);
        let mut fault = self.lacks_signal(unit).or_else(|| shards::stranger(&checkpoint.members));
        if fault.is_none() && !context.ledger.is_synced(&checkpoint.members) {
            let written_before = unit.files().filter(|node| unit.is(node, &description.written_before));
            fault = signals::unmarked(context, written_before, &markers, description)
                .or_else(|| self.disturbed(unit));
            if fault.is_none() && reads {
                fault = self.flaw(unit, &markers).await?;
            }
            if fault.is_none() && !context.holds_shares() {
                fault = self.shortfall(unit, &markers, reads).await?;
            }
            checkpoint.needs_quiet = self.may_still_grow(unit, &markers);
            checkpoint.is_signalled = !checkpoint.needs_quiet;
        }
        match fault {
            Some(fault) => checkpoint.mark_incomplete(fault),
            None if reads => self.read_best(unit, &mut checkpoint).await?,
            None => {}
        }
        Ok(checkpoint)
    }

    async fn flaw(&self, unit: &Unit<'a>, markers: &[&Node]) -> Result<Option<String>> {
        if let Some(flaw) = self.context.flaws(unit.files().collect()).await?.into_iter().next() {
            return Ok(Some(flaw.reason));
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
        // The launcher's count is that of this run, and an earlier run may have had another.
        let is_older = unit.files().all(|node| node.changed_ns < rules.since_ns);
        let is_usual =
            is_older && !models.is_empty() && models.iter().all(|model| model.ranks() == own.ranks());
        let given = rules.ranks.filter(|_| self.context.tree.is_local() && !is_usual);
        if let Some(fault) = units::missing_rank(unit, self.description, stated.or(given)) {
            let remedy =
                if stated.or(given) == stated { "" } else { "; if that is all of them, set --ranks" };
            return Ok(Some(format!("{fault}{remedy}")));
        }
        if rules.is_final && unit.step == self.highest {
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
        let found = self.description.ranks.iter().map(|pattern| unit.matching(pattern).count() as u64).max();
        units::stated_ranks(unit, self.description).or(self.context.rules.ranks)
            == Some(found.unwrap_or(0).max(1))
    }

    /// Whether it is the first checkpoint, and nothing says that all its files are there.
    fn may_still_grow(&self, unit: &Unit, markers: &[&Node]) -> bool {
        let (rules, description) = (self.context.rules, self.description);
        let has_ranks = unit.files().any(|node| unit.is(node, &description.ranks));
        let has_parts = description.marker.iter().any(|marker| marker.as_str().contains("**"))
            && markers.iter().all(|node| names::relative(unit.name, node.path.as_str()).contains('/'));
        let is_first = self.models(unit).is_empty() && unit.step == self.highest;
        is_first
            && !rules.is_final
            && (!description.has_signal() || has_parts || has_ranks && !self.is_counted(unit))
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
