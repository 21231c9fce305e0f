//! All that one survey goes by: the tree, the rules, and what is remembered of both.

use std::time::Duration;

use super::kind::Layout;
use super::memory::SurveyMemory;
use super::tree::Tree;
use crate::config::{LayoutChoice, Settings};
use crate::disk::ledger::Ledger;

#[derive(Clone, Copy, Debug)]
pub struct Rules {
    pub choice: LayoutChoice,
    pub checks_formats: bool,
    pub ranks: Option<u64>,
    /// Other nodes hold the rest of each checkpoint, so nothing is missing from a directory.
    pub has_shares: bool,
    pub settle: Duration,
    /// The layout of the newest commit.
    pub established: Option<Layout>,
    /// The user has said that there is a checkpoint here, so `auto` needs less evidence.
    pub insist: bool,
    /// The trainer has ended well, so no file is still to come.
    pub is_final: bool,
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
        Self { choice: if is_converted { LayoutChoice::Auto } else { settings.layout }, ..Self::of(settings) }
    }

    /// For a single look.
    pub fn of(settings: &Settings) -> Self {
        Self {
            choice: settings.layout,
            checks_formats: settings.check_formats,
            ranks: settings.ranks,
            has_shares: settings.has_shares(),
            settle: settings.settle,
            established: None,
            insist: false,
            is_final: false,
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

impl SurveyContext<'_> {
    pub(super) fn holds_shares(self) -> bool {
        self.rules.has_shares && self.tree.is_local()
    }
}
