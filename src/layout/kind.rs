//! The layouts, and what follows from the choice of one.

use super::names;
use crate::config::LayoutChoice;
use crate::config::description::{BUILT_IN, Description};
use crate::model::path::RelPath;
use crate::model::series_id::LEARNED;

pub const COACH_STATE: &str = ".coach_checkpoint";
pub const TENSORFLOW_STATE: &str = "checkpoint";

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Layout {
    Coach,
    Tensorflow,
    Files,
    /// Numbered saves whose habits are learned.
    Numbered,
    Described(&'static Description),
}

impl Layout {
    pub const CODED: [Self; 4] = [Self::Coach, Self::Tensorflow, Self::Files, Self::Numbered];

    pub fn name(self) -> &'static str {
        match self {
            Self::Coach => "coach",
            Self::Tensorflow => "tensorflow",
            Self::Files => "files",
            Self::Numbered => LEARNED,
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

    /// Whether its one checkpoint is the whole directory.
    pub fn is_snapshot(self) -> bool {
        self == Self::Files || self.description().is_some_and(Description::is_snapshot)
    }

    /// Whether one state file at the top names the checkpoint, and speaks for each of its files.
    pub fn has_state_file(self) -> bool {
        self.state_path().is_some()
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
        self == Self::Coach && names::frozen_graph_number(path.as_str()).is_some()
    }

    /// A state file that the trainer trusts over its own, and that must go with any checkpoint that it may name.
    pub fn second_state_path(self) -> Option<&'static str> {
        (self == Self::Coach).then_some(TENSORFLOW_STATE)
    }

    pub fn state_path(self) -> Option<&'static str> {
        match self {
            Self::Coach => Some(COACH_STATE),
            Self::Tensorflow => Some(TENSORFLOW_STATE),
            Self::Files | Self::Numbered | Self::Described(_) => None,
        }
    }

    /// Whether the trainer refuses to resume while both are in the directory, as NeMo with two `-last`.
    pub fn are_rivals(self, name: &str, other: &str) -> bool {
        let latest = self.description().filter(|d| !d.has_single_files()).map(|d| &d.latest);
        let is_latest = |name| latest.is_some_and(|latest| latest.matches(names::split(name).1));
        name != other && is_latest(name) && is_latest(other)
    }
}
