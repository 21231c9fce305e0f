//! The user's rules for which checkpoints stay, and the reasons that one can be kept for.

use std::fmt;
use std::time::Duration;

use serde::{Deserialize, Serialize};

/// A commit stays if any rule keeps it. With no rule, all named checkpoints stay.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Policy {
    pub keep: Option<usize>,
    pub keep_every: Option<u64>,
    pub keep_within: Option<Duration>,
    pub keep_abandoned: Option<Duration>,
}

impl Policy {
    pub fn has_no_rule(&self) -> bool {
        self.keep.is_none() && self.keep_every.is_none() && self.keep_within.is_none()
    }

    /// The rules that hold for a checkpoint of this number and age, with `newer` checkpoints after it.
    pub fn reasons(&self, newer: usize, number: u64, age: Duration) -> Vec<Reason> {
        holding([
            (self.keep.is_some_and(|keep| newer < keep), Reason::Latest),
            (self.keep_every.is_some_and(|every| number.is_multiple_of(every)), Reason::Every),
            (self.keep_within.is_some_and(|within| age < within), Reason::Within),
        ])
    }
}

/// Long enough for a reader that has seen a checkpoint's name to open its files.
pub const DEFAULT_GRACE: Duration = Duration::from_secs(30);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Reason {
    Newest,
    StateFile,
    Pinned,
    Tagged,
    BeforeTagged,
    Best,
    Spared,
    Restored,
    NewestOfSeries,
    EndOfRun,
    Pending,
    Adopted,
    Latest,
    Every,
    Within,
    Named,
    Halted,
    Abandoned,
    /// A delta that is ahead of the newest full commit. No retention rule applies to it.
    Ahead,
}

impl fmt::Display for Reason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Newest => "newest",
            Self::StateFile => "named by the state file",
            Self::Pinned => "pinned",
            Self::Tagged => "tagged",
            Self::BeforeTagged => "a tag can go back to it",
            Self::Best => "the trainer's best",
            Self::Spared => "the trainer keeps it",
            Self::Restored => "last restored",
            Self::NewestOfSeries => "newest of its series",
            Self::EndOfRun => "the end of an earlier run",
            Self::Pending => "in case it is whole",
            Self::Adopted => "written by someone else",
            Self::Latest => "among the latest",
            Self::Every => "on the keep-every interval",
            Self::Within => "younger than keep-within",
            Self::Named => "no retention rule is set",
            Self::Halted => "pruning is halted by a save below the newest",
            Self::Abandoned => "abandoned less than keep-abandoned ago",
            Self::Ahead => "no full copy yet",
        })
    }
}

pub(super) fn holding(rules: impl IntoIterator<Item = (bool, Reason)>) -> Vec<Reason> {
    rules.into_iter().filter_map(|(holds, reason)| holds.then_some(reason)).collect()
}
