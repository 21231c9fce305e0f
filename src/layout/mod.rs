//! Finds the checkpoints in a tree, each complete or not, with the reason. A layout sees only a
//! listing and bounded reads, so it judges a directory and a prefix alike.

mod auto;
mod checkpoint;
mod coach;
mod described;
pub mod files;
mod lightning;
mod memory;
mod order;
mod pointers;
mod precedent;
mod rhythm;
mod shards;
pub mod shares;
mod signals;
mod snapshot;
mod structure;
mod survey;
mod tensorflow;
mod territory;
#[cfg(test)]
mod tests;
mod tree;
mod units;

use std::time::Duration;

use crate::config::description::{BUILT_IN, Description};
use crate::config::{LayoutChoice, Settings};
use crate::disk::ledger::Ledger;
use crate::error::Result;
use crate::model::path::RelPath;
pub use checkpoint::{Checkpoint, StateFile, Status, rewritten};
pub use memory::Memory;
pub use precedent::family;
pub use structure::{ESCAPE, shape_of};
pub use survey::Survey;
pub use territory::Territory;
pub use tree::{LocalTree, Tree};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Layout {
    Coach,
    Tensorflow,
    Files,
    Described(&'static Description),
}

impl Layout {
    pub const CODED: [Self; 3] = [Self::Coach, Self::Tensorflow, Self::Files];

    pub fn name(self) -> &'static str {
        match self {
            Self::Coach => "coach",
            Self::Tensorflow => "tensorflow",
            Self::Files => "files",
            Self::Described(description) => &description.name,
        }
    }

    /// `None` for a user's own.
    pub fn named(name: &str) -> Option<Self> {
        let mut all = Self::CODED.into_iter().chain(BUILT_IN.iter().map(Self::Described));
        all.find(|layout| layout.name() == name)
    }

    pub fn description(self) -> Option<&'static Description> {
        if let Self::Described(description) = self { Some(description) } else { None }
    }

    /// The one that the user has named.
    pub fn chosen(choice: LayoutChoice) -> Option<Self> {
        match choice {
            LayoutChoice::Auto | LayoutChoice::None => None,
            LayoutChoice::Coach => Some(Self::Coach),
            LayoutChoice::Tensorflow => Some(Self::Tensorflow),
            LayoutChoice::Files => Some(Self::Files),
            LayoutChoice::Described(description) => Some(Self::Described(description)),
        }
    }

    /// The state file that makes a reader of this layout load the checkpoint, if it can.
    pub fn state_naming(self, name: &str) -> Option<Vec<u8>> {
        match self {
            Self::Coach => coach::parse_name(name).filter(|(parsed, _)| *parsed == name).map(|_| name.into()),
            Self::Tensorflow => Some(tensorflow::naming(name).into()),
            Self::Files | Self::Described(_) => None,
        }
    }

    /// Whether its one checkpoint is the whole directory.
    pub fn is_snapshot(self) -> bool {
        self == Self::Files || self.description().is_some_and(Description::is_snapshot)
    }

    /// Whether a checkpoint is one torch file with its step inside.
    pub fn has_single_files(self) -> bool {
        self.description().is_some_and(Description::has_single_files)
    }

    /// Whether this layout's checkpoints come after any of the one so named, whatever their steps.
    pub fn succeeds(self, other: &str) -> bool {
        Self::named(other)
            .and_then(Self::description)
            .is_some_and(|other| other.yields_to.as_deref() == Some(self.name()))
    }

    /// Whether the path is the state file of a layout that has it in a fixed place.
    pub fn is_state(path: &RelPath) -> bool {
        Self::CODED.iter().any(|layout| layout.state_path() == Some(path.as_str()))
    }

    /// Whether it is DeepRacer's `model_7.pb`, which outlasts the checkpoint that it travels with.
    pub fn is_frozen_graph(self, path: &RelPath) -> bool {
        self == Self::Coach && coach::frozen_graph_number(path.as_str()).is_some()
    }

    pub fn state_path(self) -> Option<&'static str> {
        match self {
            Self::Coach => Some(coach::STATE),
            Self::Tensorflow => Some(tensorflow::STATE),
            Self::Files | Self::Described(_) => None,
        }
    }

    /// Whether the trainer refuses to resume while both are in the directory, as NeMo with two `-last`.
    pub fn are_rivals(self, name: &str, other: &str) -> bool {
        let latest = self.description().filter(|d| !d.has_single_files()).map(|d| &d.latest);
        let is_latest = |name| latest.is_some_and(|latest| latest.matches(units::split(name).1));
        name != other && is_latest(name) && is_latest(other)
    }
}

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
pub struct Scene<'a> {
    pub tree: &'a dyn Tree,
    pub rules: Rules,
    pub ledger: &'a Ledger,
    pub memory: &'a Memory,
}

impl Scene<'_> {
    fn holds_shares(self) -> bool {
        self.rules.has_shares && self.tree.is_local()
    }

    pub async fn survey(self) -> Result<Survey> {
        self.memory.forget_all_but(self.tree);
        let Some(layout) = auto::choose(self).await? else { return Ok(Survey::default()) };
        self.memory.turn_to(layout);
        let mut survey = match layout {
            Layout::Coach => coach::survey(self.tree).await?,
            Layout::Tensorflow => tensorflow::survey(self.tree).await?,
            Layout::Described(d) if d.has_single_files() => lightning::survey(self, d).await?,
            Layout::Described(d) if !d.is_snapshot() => described::survey(self, d).await?,
            Layout::Files | Layout::Described(_) => snapshot::survey(self, layout).await?,
        };
        survey.layout = Some(layout);
        survey.sort();

        if survey.checkpoints.is_empty()
            && survey.trouble.is_none()
            && files::holds_weights(self.tree.nodes())
        {
            survey.trouble = Some(format!(
                "there are weight files, but none is a checkpoint of the {} layout",
                layout.name()
            ));
        }
        Ok(survey)
    }
}
