//! What every part of one publisher shares.

use std::sync::Arc;

use tokio_util::sync::CancellationToken;

use super::find::inspector::Inspector;
use super::trainer::Trainer;
use crate::config::Settings;
use crate::disk::ledger::Ledger;
use crate::disk::state_dir::StateDir;
use crate::model::head::Head;
use crate::model::start::StartKind;
use crate::repo::Repo;

#[derive(Clone)]
pub struct Setup {
    pub repo: Repo,
    pub state: Arc<StateDir>,
    pub trainer: Trainer,
    pub start: StartKind,
    /// Tells this boot and pod from any other.
    pub boot: String,
    pub file_events: bool,
    /// Cancelled once we have been told to stop, so that time may be short.
    pub hurry: CancellationToken,
    /// Cancelled once the other nodes of the job start anew, so that our trainer must.
    pub superseded: CancellationToken,
    /// Cancelled once no other node has our rank.
    pub has_rank: CancellationToken,
}

impl Setup {
    pub fn settings(&self) -> &Settings {
        &self.repo.settings
    }

    pub fn is_push(&self) -> bool {
        self.start == StartKind::Push
    }

    /// Whether our trainer has died with no word to stop. The other nodes' trainers then only hang, where after such a
    /// word they may be saving, whatever ours has exited with.
    pub fn has_crashed(&self) -> bool {
        self.trainer.state().may_be_killed() && !self.hurry.is_cancelled()
    }

    /// An inspector for this directory that expects checkpoints like the newest commit in `head`.
    pub fn inspector(&self, head: &Head) -> Inspector {
        Inspector::new(&self.state, self.repo.settings.clone(), self.start, &self.state.ledger())
            .continuing(head)
    }

    /// From here on a trainer may be running, and may die unseen.
    pub fn note_ready(&self, ledger: &mut Ledger) {
        if !self.is_push() {
            ledger.attended &= self.start == StartKind::Restart;
            (ledger.boot, ledger.interrupted) = (Some(self.boot.clone()), true);
        }
    }
}
