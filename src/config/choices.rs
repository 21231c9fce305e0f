//! The values of the settings that are a choice among a few words.

use super::description::Description;

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum LayoutChoice {
    #[default]
    Auto,
    Coach,
    Tensorflow,
    Files,
    /// There are no checkpoints: every file is a side file.
    None,
    Described(&'static Description),
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum SideFiles {
    #[default]
    Mirror,
    /// They go up, and never come down.
    Upload,
    Off,
}

/// Whose state file a reader wants.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum StateFormat {
    Coach,
    Tensorflow,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Prefer {
    Local,
    Bucket,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum ReadyWhen {
    #[default]
    FirstCommit,
    TrainerWrites,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub enum LogFormat {
    #[default]
    Text,
    Json,
    /// As text, with each error as DeepRacer's `simapp_exception` line.
    Simapp,
}

/// What one of several nodes restores.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Restore {
    #[default]
    Whole,
    Share,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Number {
    #[default]
    Auto,
    Given(u32),
}

/// Only of a job with more than one node.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Place {
    pub nodes: u32,
    pub rank: u32,
    /// The nodes below this rank have a share in each checkpoint.
    pub savers: u32,
}

/// Who may read what is installed, beside those whom the trainer's modes let.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ReadAccess {
    Everyone,
    /// The members of the group with this id.
    Group(u32),
}
