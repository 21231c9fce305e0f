//! What a layout found in a tree. At most one checkpoint is current.

use std::collections::BTreeSet;

use super::checkpoint::{Checkpoint, Status};
use super::files;
use super::kind::Layout;
use super::reserved::ReservedPaths;
use super::tree::Tree;
use crate::model::node::Node;
use crate::model::path::RelPath;

#[derive(Clone, Debug, Default)]
pub struct Survey {
    pub layout: Option<Layout>,
    /// Oldest first.
    pub checkpoints: Vec<Checkpoint>,
    /// Why the tree holds something that should be a checkpoint and is none.
    pub trouble: Option<String>,
    /// What is incomplete is meant to be, until the trainer next exits.
    pub is_between_saves: bool,
}

impl Survey {
    pub fn current(&self) -> Option<&Checkpoint> {
        self.checkpoints.iter().find(|checkpoint| checkpoint.status == Status::Current)
    }

    pub fn newest_complete(&self) -> Option<&Checkpoint> {
        let is_earlier =
            |checkpoint: &&Checkpoint| checkpoint.status == Status::Earlier && checkpoint.may_resume;
        self.current().or_else(|| self.checkpoints.iter().rfind(is_earlier))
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

    pub fn names(&self) -> BTreeSet<String> {
        self.checkpoints.iter().map(|checkpoint| checkpoint.name.clone()).collect()
    }

    pub fn members(&self) -> BTreeSet<&RelPath> {
        self.checkpoints.iter().flat_map(|checkpoint| &checkpoint.members).map(|node| &node.path).collect()
    }

    /// The files that may travel by themselves. Beside a snapshot those are its logs, and what never rests.
    pub fn side_files<'a>(&self, tree: &'a dyn Tree) -> Vec<&'a Node> {
        let debris: BTreeSet<_> = self.checkpoints.iter().flat_map(|checkpoint| &checkpoint.debris).collect();
        let candidates = tree.nodes().iter().filter(|node| files::may_travel_alone(node));
        if self.layout.is_some_and(Layout::is_snapshot) {
            return candidates.filter(|node| files::is_log(node) || debris.contains(&node.path)).collect();
        }
        let (mut taken, reserved) = (self.members(), ReservedPaths::of(self.layout, &self.checkpoints));
        let stand_ins = self.checkpoints.iter().flat_map(|checkpoint| &checkpoint.stand_in);
        taken.extend(debris.into_iter().chain(self.pointers()).chain(stand_ins.map(|node| &node.path)));
        candidates.filter(|node| !taken.contains(&node.path) && !reserved.holds(&node.path)).collect()
    }

    /// The files outside the checkpoints that name one.
    pub fn pointers(&self) -> impl Iterator<Item = &RelPath> {
        self.checkpoints.iter().flat_map(|checkpoint| &checkpoint.state).map(|state| &state.node.path)
    }

    pub(super) fn sort(&mut self) {
        self.checkpoints.sort_by_key(|checkpoint| (checkpoint.step, checkpoint.status == Status::Current));
    }

    /// Where no pointer says which checkpoint is current, it is the highest complete one. But one that
    /// was saved after that and since `since_ns` shows a trainer that did not resume, and is current.
    pub fn elect(&mut self, since_ns: i64) {
        let elects = self.layout.and_then(Layout::description).is_some_and(|d| d.pointer.is_none());
        if !elects || self.current().is_some() {
            return;
        }
        let candidates =
            || self.checkpoints.iter().enumerate().filter(|(_, c)| c.is_complete() && c.may_resume);
        let Some(highest) = candidates().max_by_key(|(_, c)| (c.step, c.written().end)) else { return };
        let is_restart = |(_, c): &(usize, &Checkpoint)| {
            c.written().start > highest.1.written().end && c.files().all(|node| node.changed_ns >= since_ns)
        };
        let (index, _) =
            candidates().filter(is_restart).max_by_key(|(_, c)| c.written().end).unwrap_or(highest);
        self.checkpoints[index].status = Status::Current;
        self.sort();
    }
}
