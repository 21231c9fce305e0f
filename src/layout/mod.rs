//! Finds the checkpoints in a tree, each complete or not, with the reason. A layout sees only a
//! listing and bounded reads, so it judges a directory and a prefix alike.

mod checkpoint;
mod coach;
pub mod files;
mod shards;
mod tensorflow;
#[cfg(test)]
mod tests;
mod tree;

use crate::config::LayoutChoice;
use crate::error::Result;
use crate::model::path::RelPath;
pub use checkpoint::{Checkpoint, StateFile, Status};
pub use tree::{LocalTree, Tree};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Layout {
    Coach,
    Tensorflow,
    Files,
}

impl Layout {
    pub const ALL: [Self; 3] = [Self::Coach, Self::Tensorflow, Self::Files];

    pub fn name(self) -> &'static str {
        match self {
            Self::Coach => "coach",
            Self::Tensorflow => "tensorflow",
            Self::Files => "files",
        }
    }

    pub fn named(name: &str) -> Option<Self> {
        Self::ALL.into_iter().find(|layout| layout.name() == name)
    }

    pub fn is_state(path: &RelPath) -> bool {
        Self::ALL.iter().any(|layout| layout.state_path() == Some(path.as_str()))
    }

    pub fn state_path(self) -> Option<&'static str> {
        match self {
            Self::Coach => Some(coach::STATE),
            Self::Tensorflow => Some(tensorflow::STATE),
            Self::Files => None,
        }
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Rules {
    pub choice: LayoutChoice,
    /// The layout of the newest commit.
    pub established: Option<Layout>,
    /// The user has said that there is a checkpoint here, so `auto` needs less evidence.
    pub insist: bool,
}

#[derive(Clone, Debug, Default)]
pub struct Survey {
    pub layout: Option<Layout>,
    /// Oldest first.
    pub checkpoints: Vec<Checkpoint>,
    /// Why the tree holds something that should be a checkpoint and is none.
    pub trouble: Option<String>,
}

impl Survey {
    pub fn current(&self) -> Option<&Checkpoint> {
        self.checkpoints.iter().find(|checkpoint| checkpoint.status == Status::Current)
    }

    pub fn newest_complete(&self) -> Option<&Checkpoint> {
        self.current()
            .or_else(|| self.checkpoints.iter().rfind(|checkpoint| checkpoint.status == Status::Earlier))
    }

    /// Why the newest thing in the tree is not a complete checkpoint, if it is not.
    pub fn unfinished(&self) -> Option<String> {
        let mut above_current = self.checkpoints.iter().rev().take_while(|c| c.status != Status::Current);
        self.trouble.clone().or_else(|| {
            above_current.find_map(|checkpoint| match &checkpoint.status {
                Status::Incomplete(reason) => Some(format!("{:?} is incomplete: {reason}", checkpoint.name)),
                _ => None,
            })
        })
    }
}

pub async fn survey(tree: &dyn Tree, rules: Rules) -> Result<Survey> {
    let Some(layout) = choose(tree, rules).await? else { return Ok(Survey::default()) };
    let mut survey = match layout {
        Layout::Coach => coach::survey(tree).await?,
        Layout::Tensorflow => tensorflow::survey(tree).await?,
        Layout::Files => files::survey(tree)?,
    };
    survey.layout = Some(layout);
    survey.checkpoints.sort_by_key(|checkpoint| (checkpoint.step, checkpoint.status == Status::Current));
    if survey.checkpoints.is_empty() && survey.trouble.is_none() && files::holds_weights(tree.nodes()) {
        survey.trouble =
            Some(format!("there are weight files, but none is a checkpoint of the {} layout", layout.name()));
    }
    Ok(survey)
}

async fn choose(tree: &dyn Tree, rules: Rules) -> Result<Option<Layout>> {
    let nodes = tree.nodes();
    let has_coach_names = || nodes.iter().any(|node| coach::is_step_name(node.path.as_str()));
    Ok(match rules.choice {
        LayoutChoice::Coach => Some(Layout::Coach),
        LayoutChoice::Tensorflow => Some(Layout::Tensorflow),
        LayoutChoice::Files => Some(Layout::Files),
        LayoutChoice::Auto if tree.file(coach::STATE).is_some() => Some(Layout::Coach),
        LayoutChoice::Auto if rules.established == Some(Layout::Coach) && has_coach_names() => {
            rules.established
        }
        LayoutChoice::Auto if tensorflow::has_pointer(tree).await? => Some(Layout::Tensorflow),
        LayoutChoice::Auto if rules.established.is_some_and(|layout| layout != Layout::Files) => {
            rules.established
        }
        LayoutChoice::Auto if has_coach_names() => Some(Layout::Coach),
        LayoutChoice::Auto if rules.established.is_none() && tensorflow::awaits_pointer(nodes) => {
            Some(Layout::Tensorflow)
        }
        LayoutChoice::Auto => {
            let is_likely =
                files::holds_weights(nodes) || rules.insist && files::holds_more_than_notes(nodes);
            rules.established.or(is_likely.then_some(Layout::Files))
        }
    })
}
