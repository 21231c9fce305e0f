//! Notices when our share has gained files or evidence since we answered the last call. An unconfirmed commit that was
//! made from that answer is then out of date, and only this node can tell the leader so.

use super::held_share::{self, ShareWatch};
use crate::layout::LocalTree;
use crate::layout::save_names::SaveNames;
use crate::model::commit::Commit;
use crate::model::head::Head;
use crate::publish::setup::Setup;

#[derive(Default)]
pub struct LastCall {
    pub names: Option<SaveNames>,
    /// Our share as the last scan found it, and as it was when we answered.
    scanned: Option<ShareState>,
    answered: Option<ShareState>,
}

/// All of a share that can make a commit of it out of date.
#[derive(Clone, Copy, PartialEq, Eq)]
struct ShareState {
    files: usize,
    has_rested: bool,
    has_exited: bool,
}

impl LastCall {
    pub fn note_scan(&mut self, setup: &Setup, watch: &ShareWatch, tree: &LocalTree) {
        let trainer = setup.trainer.facts();
        self.scanned = self.names.as_ref().filter(|names| !names.has_later(tree)).and_then(|names| {
            let share = names.find(tree).unwrap_or_else(|| names.nothing());
            let has_rested = watch.has_rested(trainer, tree);
            let is_same_save = held_share::rewritten(&share, &setup.state.ledger()).is_none();
            is_same_save.then(|| ShareState {
                files: share.files().count(),
                has_rested,
                has_exited: trainer.ended_at.is_some(),
            })
        });
    }

    pub fn note_answered(&mut self) {
        self.answered = self.scanned;
    }

    /// Whether the call has led to an unconfirmed commit, and our share has changed since.
    pub fn has_more(&self, head: &Head) -> bool {
        let is_called = |commit: &&Commit| self.names.as_ref().is_some_and(|names| names.name == commit.name);
        let latest = head.catalog.commits.iter().filter(is_called).max_by_key(|commit| commit.sequence);
        latest.is_some_and(|commit| !commit.evidence.confirms())
            && self.scanned.zip(self.answered).is_some_and(|(scanned, answered)| scanned != answered)
    }
}
