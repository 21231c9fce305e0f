//! One look at a directory, by the rules that a publisher would apply. It changes nothing.

use std::sync::Arc;

use super::pin::{Hold, Pinned};
use super::vet::{self, Lens};
use crate::config::Settings;
use crate::disk::state_dir::StateDir;
use crate::error::Result;
use crate::layout::{LocalTree, Rules, Survey};
use crate::model::time;

pub async fn explain(state: &StateDir, settings: &Settings) -> Result<(LocalTree, Survey)> {
    let ledger = state.ledger();
    let rules = Rules::by_ledger(settings, &ledger);
    let lens = Lens { rules, was_interrupted: false, memory: Arc::default() };
    let (tree, mut survey) = vet::look(state, &lens).await?;
    for checkpoint in survey.checkpoints.iter_mut().filter(|checkpoint| checkpoint.is_complete()) {
        let is_fresh = checkpoint.nodes().any(|node| time::known_age(node.stamp.ctime_ns) < settings.settle);
        let is_known = vet::was_seen(checkpoint, &ledger) || ledger.vouches_for(&checkpoint.members);
        if let Hold::Busy(reason) = Pinned::hold(state, checkpoint.clone()).await? {
            checkpoint.mark_incomplete(reason);
        } else if checkpoint.needs_quiet && is_fresh && !is_known {
            checkpoint.mark_incomplete(checkpoint.unsettled(settings.settle));
        }
    }
    survey.elect(rules.since_ns);
    Ok((tree, survey))
}
