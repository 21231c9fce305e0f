//! All that one survey goes by: the tree, the rules, and what is remembered of both.

use std::time::Duration;

use super::checkpoint::Checkpoint;
use super::kind::Layout;
use super::memory::SurveyMemory;
use super::tree::Tree;
use crate::config::{LayoutChoice, Settings, SideFiles};
use crate::disk::ledger::{Held, Ledger};
use crate::model::evidence::Evidence;
use crate::model::node::Node;
use crate::model::start::StartKind;

/// What we know of the trainer at one look.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TrainerSeen {
    /// Nobody tells us of it.
    Unknown,
    Running,
    /// It has not started, has been told to stop, or has ended.
    Gone,
}

/// How the directory was left by the last publisher.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LastStop {
    /// None has committed from it, or its trainer may still be running.
    Unknown,
    /// No save was under way, so what has changed since is the user's doing.
    AtRest,
    /// A trainer may have died in a save.
    Interrupted,
}

#[derive(Clone, Copy, Debug)]
pub struct Rules {
    pub choice: LayoutChoice,
    pub checks_formats: bool,
    /// What lies beside a save goes up and comes back with its commit.
    pub has_run_files: bool,
    /// As the user has stated them, and as the launcher has, whose ranks need not all save.
    pub ranks: Option<u64>,
    pub launcher_ranks: Option<u64>,
    /// Other nodes hold the rest of each checkpoint, so nothing is missing from a directory.
    pub has_shares: bool,
    pub settle: Duration,
    /// The layout of the newest commit.
    pub established: Option<Layout>,
    /// The user has said that there is a checkpoint here, so `auto` needs less evidence.
    pub insist: bool,
    /// The trainer has ended well, so no file is still to come.
    pub is_final: bool,
    /// The trainer has written `.finished`, which is a signal for its last save.
    pub is_marked_finished: bool,
    /// The user is pushing or flushing the directory, and so says that no save is under way.
    pub is_vouched: bool,
    pub trainer: TrainerSeen,
    pub start: StartKind,
    pub last_stop: LastStop,
    /// A resume marker speaks for the whole directory, so numbered saves are not told apart.
    pub is_marked_whole: bool,
    /// There will be no other look, as under `push`.
    pub is_once: bool,
    /// When we began to watch. Of a save before that we cannot know whether it was seen to end.
    pub since_ns: i64,
    /// A publisher has run here before, so the order of mtimes is not that of `cp -r`.
    pub was_watched: bool,
}

impl Rules {
    /// For a single look at a directory, by what its ledger says of it.
    pub fn by_ledger(settings: &Settings, ledger: &Ledger) -> Self {
        let established = ledger.held.last().map(|base| Layout::named(&base.layout).unwrap_or(Layout::Files));
        Self { established, was_watched: ledger.boot.is_some(), ..Self::of(settings) }
    }

    /// For another program's prefix. Where a state file is converted, the layout is the reader's and not the run's.
    pub fn for_prefix(settings: &Settings) -> Self {
        let has_state_file = Layout::chosen(settings.layout).and_then(Layout::state_path).is_some();
        let is_converted = has_state_file && settings.state_file.is_some();
        let choice = if is_converted { LayoutChoice::Auto } else { settings.layout };
        Self { choice, has_run_files: false, ..Self::of(settings) }
    }

    /// For a single look.
    pub fn of(settings: &Settings) -> Self {
        Self {
            choice: settings.layout,
            checks_formats: settings.check_formats,
            has_run_files: settings.side_files == SideFiles::Mirror && settings.layout != LayoutChoice::Files,
            ranks: settings.ranks,
            launcher_ranks: settings.launcher_ranks,
            has_shares: settings.has_shares(),
            settle: settings.settle,
            established: None,
            insist: false,
            is_final: false,
            is_marked_finished: false,
            is_vouched: false,
            trainer: TrainerSeen::Unknown,
            start: StartKind::Restart,
            last_stop: LastStop::Unknown,
            is_marked_whole: settings.resume_marker.is_some(),
            is_once: false,
            since_ns: i64::MAX,
            was_watched: false,
        }
    }
}

/// All that one survey goes by.
#[derive(Clone, Copy)]
pub struct SurveyContext<'a> {
    pub tree: &'a dyn Tree,
    pub rules: Rules,
    pub ledger: &'a Ledger,
    pub memory: &'a SurveyMemory,
}

impl<'a> SurveyContext<'a> {
    pub(super) fn of(self, tree: &'a dyn Tree) -> Self {
        Self { tree, ..self }
    }

    /// Whether the file was written since we began to watch.
    pub(super) fn has_watched(self, node: &Node) -> bool {
        node.changed_ns >= self.rules.since_ns
    }

    pub(super) fn is_committed(self, node: &Node) -> bool {
        self.ledger.content(&node.path, node.stamp).is_some()
    }

    /// The evidence of the commit that has the checkpoint's own files, if one of its name has.
    pub(super) fn evidence_for(self, checkpoint: &Checkpoint) -> Option<Evidence> {
        let is_named =
            |held: &&Held| held.name == checkpoint.name || held.habits.parts.contains(&checkpoint.name);
        let held =
            self.ledger.held.iter().rev().filter(is_named).find(|held| held.has(checkpoint.own_files()))?;
        checkpoint.own_files().next().map(|_| held.evidence.clone())
    }

    pub(super) fn holds_shares(self) -> bool {
        self.rules.has_shares && self.tree.is_local()
    }
}
