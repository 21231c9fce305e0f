//! Warns when files keep changing and no checkpoint comes of it, as when the layout is not the trainer's.

use std::time::Duration;

use tokio::time::Instant;

use crate::layout::{Checkpoint, Survey, Tree, files};
use crate::model::digest::{Digest, Hasher};
use crate::model::keys;
use crate::model::node::Node;
use crate::model::time::spoken;

/// How many changes it takes to warn. Fewer may be one export, or a trainer's start.
const CHANGES: u32 = 3;
/// Logs grow for a long time before any first save, so they get this many times the patience.
const LOG_PATIENCE: u32 = 10;

#[derive(Default)]
pub struct NoCheckpointWarning {
    current: Option<Digest>,
    loose: Option<Digest>,
    /// Since when there have been changes with no new checkpoint, and how many.
    streak: Option<(Instant, u32)>,
    has_warned: bool,
}

impl NoCheckpointWarning {
    pub fn watch(&mut self, tree: &dyn Tree, survey: &Survey, patience: Duration) {
        let current = survey.current().map(Checkpoint::fingerprint);
        if current.is_some() && current != self.current {
            *self = Self { current, ..Self::default() };
        }
        if survey.is_between_saves {
            return;
        }
        let members = survey.members();
        // Between two checkpoints a trainer writes much that needs none.
        let counts = |node: &&Node| {
            node.is_file()
                && !keys::is_reserved(&node.path)
                && (self.current.is_none() || files::is_weights(node) && !members.contains(&node.path))
        };
        let loose: Vec<_> = tree.nodes().iter().filter(counts).collect();
        let mut hasher = Hasher::default();
        loose.iter().for_each(|node| hasher.update(node.changed_ns.to_le_bytes()));
        let digest = hasher.finish();
        let Some(latest) = loose.iter().max_by_key(|node| node.changed_ns) else { return };
        if self.loose.replace(digest).is_none_or(|before| before == digest) {
            return;
        }
        let (since, changes) = self.streak.get_or_insert((Instant::now(), 0));
        *changes = changes.saturating_add(1);
        let patience = if files::is_log(latest) { patience.saturating_mul(LOG_PATIENCE) } else { patience };
        if *changes >= CHANGES
            && since.elapsed() >= patience
            && !std::mem::replace(&mut self.has_warned, true)
        {
            tracing::warn!(
                "files such as {:?} have been changing for {}, and no checkpoint has completed. To fix: if the \
                 trainer has saved, see `ckpt-sync explain DIR`, and set --layout",
                latest.path,
                spoken(since.elapsed())
            );
        }
    }
}
