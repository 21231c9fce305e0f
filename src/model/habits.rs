//! What has been learned of a trainer's saves. It is stored with each commit, so that a new node judges as the old one did.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use super::path::RelPath;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Habits {
    /// This numbered save and the latest before it, by step.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub saves: Vec<(u64, Makeup)>,
    /// What the latest saves wrote among fixed names, newest first, for each run's folder.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub rewrites: BTreeMap<String, Vec<Makeup>>,
    /// The names of the other folders and files that were saved in step with this one, and are in its commit.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub parts: Vec<String>,
    /// The name pattern that its series began with: in the dated folder of an earlier start, or as a known trainer's
    /// second run in one folder.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub continues: Option<String>,
    /// The file or folder of fixed names that holds a later save than the numbered one. Empty for the whole directory.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub later_save: Option<String>,
    /// The user's own pointers to the save, by path.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub pointers: BTreeMap<RelPath, PointerText>,
    /// The kinds of file that exist only while a save is being written.
    #[serde(skip_serializing_if = "BTreeSet::is_empty")]
    pub marks: BTreeSet<String>,
    /// The name patterns whose numbers have turned out to be no steps.
    #[serde(skip_serializing_if = "BTreeSet::is_empty")]
    pub not_steps: BTreeSet<String>,
    /// How many processes the launcher had.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub launcher_ranks: Option<u64>,
}

impl Habits {
    pub fn is_empty(&self) -> bool {
        *self == Self::default()
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum PointerText {
    File(String),
    Link(String),
}

/// The files of one save, by their paths with the numbers left out.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Makeup {
    pub kinds: BTreeMap<String, FileKind>,
    /// A marker or a pointer came after all its weights.
    pub has_signal: bool,
    /// It is known to have been a whole save. Any other can hold a later save back, and cannot confirm one.
    pub is_whole: bool,
    /// The kinds of file that have been seen to come and go, up to this save.
    #[serde(skip_serializing_if = "BTreeSet::is_empty")]
    pub optional: BTreeSet<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct FileKind {
    pub example: String,
    pub count: u64,
    pub bytes: u64,
    pub role: FileRole,
    /// When the last of them was written, from the save's first weights.
    pub after_ms: i64,
    /// Their own structure shows that they are whole.
    pub is_checked: bool,
    /// They only show where a save of fixed names begins, and are judged with the numbered save that they are in.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_numbered: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum FileRole {
    #[default]
    Weights,
    /// A small file that is written before the weights are done.
    EarlyNote,
    /// One that is written after them.
    LateNote,
}

impl Makeup {
    pub fn add(&mut self, kind: String, file: FileKind) {
        let Some(known) = self.kinds.get_mut(&kind) else { return drop(self.kinds.insert(kind, file)) };
        (known.count, known.bytes) = (known.count + file.count, known.bytes.saturating_add(file.bytes));
        (known.after_ms, known.is_checked) =
            (known.after_ms.max(file.after_ms), known.is_checked && file.is_checked);
    }

    pub fn weights(&self) -> impl Iterator<Item = (&String, &FileKind)> {
        self.kinds.iter().filter(|(_, kind)| kind.role == FileRole::Weights)
    }

    pub fn files(&self) -> u64 {
        self.kinds.values().fold(0, |count, kind| count.saturating_add(kind.count))
    }

    /// How many files of weights it has, and their size.
    pub fn total(&self) -> (u64, u64) {
        self.weights().fold((0, 0), |(count, bytes), (_, kind)| {
            (count.saturating_add(kind.count), bytes.saturating_add(kind.bytes))
        })
    }
}

/// The counts of steps and epochs inside a save of fixed names, such as `iter_num`, each under its file and key: `ckpt.pt:iter_num`.
pub type Counters = BTreeMap<String, u64>;

/// The keys under which trainers keep them, the finest first.
pub const COUNTER_KEYS: [&str; 6] = ["global_step", "iter_num", "iteration", "step", "iter", "epoch"];

/// The finest of the counters.
pub fn step_of(counters: &Counters) -> Option<u64> {
    let under = |key: &&str| counters.iter().find(|(name, _)| name.rsplit(':').next() == Some(key));
    COUNTER_KEYS.iter().find_map(under).map(|(_, value)| *value)
}

/// Whether a counter has fallen and none has risen. A step alone may begin anew with each epoch.
pub fn has_gone_back(now: &Counters, before: &Counters) -> bool {
    let pairs = || now.iter().filter_map(|(key, value)| Some((value, before.get(key)?)));
    pairs().any(|(now, before)| now < before) && pairs().all(|(now, before)| now <= before)
}
