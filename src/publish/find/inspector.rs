//! One look at the directory: its files, its checkpoints, and which of those are complete. It changes nothing in it.

use std::sync::Arc;

use super::attach;
use super::completeness::{self, Circumstances, Observed, Readiness};
use crate::config::{Settings, SideFiles};
use crate::disk::ledger::Ledger;
use crate::disk::state_dir::StateDir;
use crate::disk::watch::WriteEvents;
use crate::disk::{blocking, writers};
use crate::error::Result;
use crate::install::Selection;
use crate::layout::{
    Checkpoint, LastStop, Layout, LocalTree, Rules, Status, Survey, SurveyContext, SurveyMemory, TrainerSeen,
    Tree, files,
};
use crate::model::evidence::Evidence;
use crate::model::head::Head;
use crate::model::node::Node;
use crate::model::start::StartKind;
use crate::model::{keys, time};
use crate::publish::trainer::{TrainerFacts, TrainerState};

#[derive(Clone)]
pub struct Inspector {
    pub state: Arc<StateDir>,
    pub settings: Arc<Settings>,
    pub rules: Rules,
    pub events: WriteEvents,
    memory: Arc<SurveyMemory>,
}

pub struct Inspected {
    pub tree: LocalTree,
    pub survey: Survey,
    pub circumstances: Circumstances,
}

impl Inspector {
    /// `before` is the ledger as this process found it.
    pub fn new(state: &Arc<StateDir>, settings: Arc<Settings>, start: StartKind, before: &Ledger) -> Self {
        let (is_once, since_ns) = (start == StartKind::Push, time::steady_ns());
        let last_stop = match before.interrupted {
            true if start != StartKind::Restart => LastStop::Interrupted,
            false if before.base().is_some() => LastStop::AtRest,
            _ => LastStop::Unknown,
        };
        let by_ledger = Rules::by_ledger(&settings, before);
        let rules =
            Rules { insist: is_once, is_vouched: is_once, is_once, since_ns, start, last_stop, ..by_ledger };
        Self { state: state.clone(), settings, rules, events: WriteEvents::default(), memory: Arc::default() }
    }

    /// Makes it expect checkpoints like the newest commit.
    pub fn continuing(mut self, head: &Head) -> Self {
        self.rules.established = head.newest.as_ref().and_then(|newest| Layout::named(&newest.layout));
        Self { memory: Arc::new(SurveyMemory::expecting(head)), ..self }
    }

    /// A checkpoint that only has yet to stand still counts as complete here, so that no earlier one takes its place.
    pub async fn look(&self, trainer: TrainerFacts) -> Result<Inspected> {
        let (tree, ledger, state) = (
            LocalTree::scan(&self.state).await?.with_events(&self.events),
            self.state.ledger(),
            self.state.clone(),
        );
        let seen = match trainer.state {
            TrainerState::Unknown => TrainerSeen::Unknown,
            TrainerState::Running => TrainerSeen::Running,
            _ => TrainerSeen::Gone,
        };
        // Whoever asks for a flush may not know that the trainer has died.
        let is_vouched = self.rules.is_vouched && !trainer.state.may_be_killed();
        let context = SurveyContext {
            tree: &tree,
            rules: Rules { trainer: seen, is_vouched, ..self.rules },
            ledger: &ledger,
            memory: &self.memory,
        };
        let mut survey = attach::survey_without(context, &tree, &self.settings.attach, &state.dir).await?;
        let mut now = self.circumstances(&tree, trainer);
        now.ledger = ledger;
        let inspected = blocking(move || {
            now.has_finished_marker = state.marker(keys::FINISHED).exists();
            let (mut is_between_saves, mut succeeded) = (false, std::mem::take(&mut survey.succeeded));
            for checkpoint in survey
                .checkpoints_mut()
                .filter(|checkpoint| !matches!(checkpoint.status, Status::Incomplete(_)))
            {
                completeness::heed_resume_marker(checkpoint, &now);
                if let Some(why) = completeness::missing_late_file(checkpoint, &tree, &now) {
                    (checkpoint.status, checkpoint.evidence) = (Status::Unconfirmed, Evidence::Lacking(why));
                    succeeded.withdraw(checkpoint);
                }
                drop_busy_logs(checkpoint, &state, &now);
                checkpoint.carries = completeness::missing_resume_marker(checkpoint, &now).cloned();
                if checkpoint.layout.description().is_some_and(|description| description.absolute_paths) {
                    checkpoint.origin = state.dir.to_str().map(String::from);
                }
                let readiness = completeness::check(checkpoint, &now, Observed::default());
                is_between_saves |= matches!(readiness, Readiness::BetweenSaves(_));
                if let Readiness::BetweenSaves(why) | Readiness::Incomplete(why) = readiness {
                    checkpoint.mark_incomplete(why);
                }
            }
            (survey.is_between_saves, survey.succeeded) = (is_between_saves, succeeded);
            survey.elect(now.rules.since_ns);
            attach::attach(&mut survey, &now.settings.attach, &tree, &state.dir)?;
            attach::detach_doubtful(&mut survey, &state, &now);
            Ok(Inspected { tree, survey, circumstances: now })
        });
        let inspected = inspected.await?;
        // It may have noted an attachment that the trainer died in.
        self.state.side.save().await;
        Ok(inspected)
    }

    pub fn circumstances(&self, tree: &LocalTree, trainer: TrainerFacts) -> Circumstances {
        Circumstances {
            settings: self.settings.clone(),
            rules: self.rules,
            ledger: self.state.ledger(),
            trainer,
            lock: tree.file(keys::LOCK).cloned(),
            has_finished_marker: false,
        }
    }
}

impl Inspected {
    /// Whether weights have been written here since the job's barrier.
    pub fn has_own_weights(&self) -> bool {
        files::weights(self.tree.nodes()).any(|node| !self.circumstances.ledger.was_at_barrier(node))
    }

    /// Whether the trainer here has completed a numbered checkpoint since the job's barrier, marker and all. An unknown
    /// trainer's pointer counts as its marker, since that too would not travel from any node but the leader.
    pub fn has_own_marker(&self) -> bool {
        let is_new = |node: &Node| !self.circumstances.ledger.was_at_barrier(node);
        let learned = self.survey.checkpoints().filter(|checkpoint| checkpoint.layout == Layout::Numbered);
        let pointers = learned.flat_map(|checkpoint| checkpoint.habits.pointers.keys());
        pointers.filter_map(|path| self.tree.node(path.as_str())).any(is_new)
            || self.survey.current().is_some_and(|current| {
                current.step.is_some()
                    && current.layout != Layout::Numbered
                    && current.files().any(is_new)
                    && current.signals().all(is_new)
            })
    }
}

/// A log never stands still, and must not hold back the weights of a snapshot. Under a publisher it travels by itself, so that
/// only its new lines are sent, and they need no commit.
fn drop_busy_logs(checkpoint: &mut Checkpoint, state: &StateDir, now: &Circumstances) {
    let (root, settle, ledger) = (&state.dir, now.rules.settle, &now.ledger);
    if !checkpoint.layout.is_snapshot() || !files::holds_weights(&checkpoint.members) {
        return;
    }
    let others = checkpoint.files().filter(|node| !files::is_log(node));
    let settled_at =
        others.map(|node| node.changed_ns).max().unwrap_or(0).saturating_add(settle.as_nanos() as i64);
    let is_busy = |node: &Node| {
        node.changed_ns > settled_at && time::age(node.changed_ns) < settle
            || writers::is_open_for_writing(&node.path.under(root))
    };
    let is_new_save =
        files::weights(&checkpoint.members).any(|node| ledger.content(&node.path, node.stamp).is_none());
    let selection = Selection::of(&now.settings);
    let travels_alone = |node: &Node| {
        now.settings.side_files == SideFiles::Mirror
            && selection.wants(&node.path)
            && match ledger.known(&node.path) {
                Some(known) => is_new_save && known.stamp.size < node.stamp.size,
                None => {
                    !now.rules.is_once || state.side.get(&node.path).is_some_and(|known| known.is_recorded)
                }
            }
    };
    checkpoint.members.retain(|node| !files::is_log(node) || !is_busy(node) && !travels_alone(node));
}
