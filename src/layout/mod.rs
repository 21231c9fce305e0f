//! Finds the checkpoints in a tree, each complete or not, with the reason. A layout sees only a
//! listing and bounded reads, so it judges a directory and a prefix alike.

mod auto;
mod checkpoint;
mod coach;
mod context;
mod described;
pub mod files;
mod kind;
mod lightning;
mod memory;
mod names;
mod order;
mod pointers;
mod precedent;
mod reserved;
mod save_pattern;
mod shards;
pub mod shares;
mod signals;
mod snapshot;
mod structure;
mod survey;
mod tensorflow;
#[cfg(test)]
mod tests;
mod tree;
mod units;

use crate::error::Result;
pub use checkpoint::{Checkpoint, Status, rewritten};
pub use context::{Rules, SurveyContext};
pub use kind::Layout;
pub use memory::SurveyMemory;
pub use names::family;
pub use reserved::ReservedPaths;
pub use structure::{ESCAPE, shape_of};
pub use survey::Survey;
pub use tree::{LocalTree, Tree};

pub async fn survey(context: SurveyContext<'_>) -> Result<Survey> {
    context.memory.forget_all_but(context.tree);
    let Some(layout) = auto::choose(context).await? else { return Ok(Survey::default()) };
    context.memory.turn_to(layout);
    let mut survey = match layout {
        Layout::Coach => coach::survey(context.tree, context.holds_shares()).await?,
        Layout::Tensorflow => tensorflow::survey(context.tree, context.holds_shares()).await?,
        Layout::Described(d) if d.has_single_files() => lightning::survey(context, d).await?,
        Layout::Described(d) if !d.is_snapshot() => described::survey(context, d).await?,
        Layout::Files | Layout::Described(_) => snapshot::survey(context, layout).await?,
    };
    survey.layout = Some(layout);
    survey.sort();

    if survey.checkpoints.is_empty() && survey.trouble.is_none() && files::holds_weights(context.tree.nodes())
    {
        survey.trouble =
            Some(format!("there are weight files, but none is a checkpoint of the {} layout", layout.name()));
    }
    Ok(survey)
}

/// The state file that makes a reader of this layout load the checkpoint, if one can.
pub fn state_naming(layout: Layout, name: &str) -> Option<Vec<u8>> {
    match layout {
        Layout::Coach => names::parse_coach(name).filter(|(parsed, _)| *parsed == name).map(|_| name.into()),
        Layout::Tensorflow => Some(tensorflow::naming(name).into()),
        Layout::Files | Layout::Described(_) => None,
    }
}
