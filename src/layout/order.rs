//! Which of a described trainer's checkpoints comes last and which is best, where the step in a name does not say.

use super::checkpoint::Checkpoint;
use super::context::SurveyContext;
use super::names;
use super::units::Unit;
use crate::config::description::Description;
use crate::error::Result;

/// More folders than any trainer writes for one step.
const MOST_PARTS: usize = 16;

/// A name of the user's choosing, such as a DeepSpeed tag, may hold any number or none.
pub async fn read_steps(
    context: SurveyContext<'_>,
    description: &Description,
    all: &mut [Unit<'_>],
) -> Result<()> {
    let (Some(field), Some(usual)) = (&description.step_field, description.checkpoint.iter().next()) else {
        return Ok(());
    };
    for unit in all.iter_mut() {
        let file = unit.files().find(|node| unit.is(node, &description.step_file));
        if let Some(file) = file.filter(|_| usual.number("step", names::split(unit.name).1).is_none()) {
            let inside = context.facts(file).await?.fields.get(field).and_then(|step| step.parse().ok());
            unit.step = inside.or(unit.step);
        }
    }
    all.sort_by_key(|unit| unit.step);
    Ok(())
}

/// Where the trainer resumes only from a checkpoint named as its latest, nothing beyond that one counts yet.
pub fn await_latest(checkpoints: &mut [Checkpoint], description: &Description) {
    let Some(latest) = description.latest.iter().next() else { return };
    let reached =
        checkpoints.iter().filter(|c| c.is_complete() && c.may_resume).map(|c| c.step).max().flatten();
    for checkpoint in checkpoints.iter_mut().filter(|checkpoint| checkpoint.step > reached) {
        checkpoint.mark_incomplete(format!("no {latest:?} has reached its step"));
    }
}

/// The complete checkpoint with the lowest number after `best_lowest` in its name.
pub fn lowest_scored(checkpoints: &[Checkpoint], description: &Description) -> Option<String> {
    let label = description.best_lowest.as_deref()?;
    let score = |checkpoint: &Checkpoint| {
        let (_, rest) = checkpoint.name.rsplit_once(label)?;
        let end = rest.char_indices().skip(1).find(|(_, c)| !c.is_ascii_digit() && *c != '.');
        rest[..end.map_or(rest.len(), |(end, _)| end)].trim_end_matches('.').parse::<f64>().ok()
    };
    let is_kept = |c: &&Checkpoint| c.is_complete() && !description.latest.matches(names::split(&c.name).1);
    let scored = checkpoints.iter().filter(is_kept).filter_map(|c| Some((score(c)?, c)));
    scored.min_by(|a, b| a.0.total_cmp(&b.0)).map(|(_, checkpoint)| checkpoint.name.clone())
}

/// `model_step9` and `optimizer_step9` are one save, so each needs the other.
pub fn tie_parts(checkpoints: &mut [Checkpoint], description: &Description) {
    for parts in checkpoints.chunk_by_mut(|a, b| a.step == b.step).filter(|_| description.latest.is_empty()) {
        let names: Vec<_> = parts
            .iter()
            .filter(|part| part.is_complete())
            .take(MOST_PARTS)
            .map(|part| part.name.clone())
            .collect();
        for part in parts.iter_mut().filter(|part| part.step.is_some()) {
            part.needs.extend(names.iter().filter(|name| **name != part.name).cloned().collect::<Vec<_>>());
        }
    }
}
