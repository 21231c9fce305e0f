//! What the layouts found in a tree: its series, in each of which at most one checkpoint is current.

use std::collections::BTreeSet;

use super::checkpoint::{Checkpoint, Status};
use super::kind::Layout;
use super::reserved::ReservedPaths;
use super::seen::Stamps;
use super::tree::Tree;
use super::{files, numbers};
use crate::model::account::{Cause, NotSafe};
use crate::model::keys;
use crate::model::node::{Node, NodeKind};
use crate::model::path::RelPath;
use crate::model::series_id::{self, SeriesId};

/// One trainer's line of saves.
#[derive(Clone, Debug)]
pub struct Series {
    pub layout: Layout,
    /// Oldest first.
    pub checkpoints: Vec<Checkpoint>,
    /// Why it holds something that should be a checkpoint and is none.
    pub trouble: Option<String>,
}

#[derive(Clone, Debug, Default)]
pub struct Survey {
    /// The first one leads: the trainer resumes from it, and head names its newest commit.
    pub series: Vec<Series>,
    pub succeeded: Succeeded,
    /// What is incomplete is meant to be, until the trainer next exits.
    pub is_between_saves: bool,
}

/// The files as they were at the end of the latest saves that have proved whole. Those files may be gone by now.
#[derive(Clone, Debug, Default)]
pub struct Succeeded {
    pub saves: Vec<Stamps>,
    pub rewrites: Vec<Stamps>,
    /// Otherwise they say nothing of an earlier snapshot, which may hold half of a numbered save.
    pub is_snapshot: bool,
}

fn is_in(stamps: &Stamps, checkpoint: &Checkpoint) -> bool {
    stamps
        .iter()
        .all(|(path, stamp)| checkpoint.member(path).is_some_and(|node| node.stamp.is_same_write(*stamp)))
}

impl Succeeded {
    /// For a save whose own files are whole, and which something else has put in doubt.
    pub fn withdraw(&mut self, checkpoint: &Checkpoint) {
        self.saves.retain(|stamps| !is_in(stamps, checkpoint));
    }

    /// Whether the checkpoint, as it was once found, is one of those saves.
    pub fn includes(&self, checkpoint: &Checkpoint) -> bool {
        let is_in_it = |stamps: &&Stamps| is_in(stamps, checkpoint);
        let rewrites: Vec<_> = self.rewrites.iter().filter(is_in_it).collect();
        let is_covered = |node: &Node| {
            !files::is_saved(node) || rewrites.iter().any(|stamps| stamps.contains_key(&node.path))
        };
        let has_fixed_names = checkpoint.step.is_none()
            || checkpoint.files().any(|node| checkpoint.shared.contains(&node.path));
        checkpoint.step.map_or(self.is_snapshot, |_| self.saves.iter().any(|stamps| is_in_it(&stamps)))
            && (!has_fixed_names || !rewrites.is_empty() && checkpoint.files().all(is_covered))
    }
}

impl Series {
    pub(super) fn of(layout: Layout, checkpoints: Vec<Checkpoint>) -> Self {
        let mut series = Self { layout, checkpoints, trouble: None };
        series.sort();
        series
    }

    /// `None` where it stands for the whole directory, or is empty.
    pub fn id(&self) -> Option<SeriesId> {
        self.current().or(self.checkpoints.last())?.series()
    }

    pub fn current(&self) -> Option<&Checkpoint> {
        self.checkpoints.iter().find(|checkpoint| checkpoint.status == Status::Current)
    }

    pub fn holds(&self, checkpoint: &Checkpoint) -> bool {
        self.layout == checkpoint.layout && self.checkpoints.iter().any(|own| own.name == checkpoint.name)
    }

    pub fn newest_complete(&self) -> Option<&Checkpoint> {
        let is_earlier =
            |checkpoint: &&Checkpoint| checkpoint.status == Status::Earlier && checkpoint.may_resume;
        self.current().or_else(|| self.checkpoints.iter().rfind(is_earlier))
    }

    /// The checkpoints after the current one, the last first.
    pub fn beyond_current(&self) -> impl Iterator<Item = &Checkpoint> {
        self.checkpoints.iter().rev().take_while(|checkpoint| checkpoint.status != Status::Current)
    }

    /// Why the newest thing in it is not a complete checkpoint, if it is not.
    pub fn unfinished(&self) -> Option<NotSafe> {
        let trouble = self.trouble.as_ref().map(|why| NotSafe::new(Cause::Incomplete, "", why));
        trouble.or_else(|| self.beyond_current().find_map(Checkpoint::fault))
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
        if self.layout.description().is_none_or(|d| d.pointer.is_some()) || self.current().is_some() {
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

    fn largest(&self) -> u64 {
        self.checkpoints.iter().map(Checkpoint::own_bytes).max().unwrap_or(0)
    }
}

impl Survey {
    /// Puts that series first, or if it is not here the latest of those that are no mere exports.
    pub fn lead_with(&mut self, id: Option<SeriesId>) {
        let largest = self.series.iter().map(Series::largest).max().unwrap_or(0);
        let layouts: Vec<_> = self.series.iter().map(|series| series.layout).collect();
        self.series.sort_by_cached_key(|series| {
            let is_named =
                id.is_some() && series.id().is_some() && !series_id::are_apart(series.id(), id.clone());
            let yields = layouts.iter().any(|other| other.succeeds(series.layout.name()));
            let is_usual =
                series.checkpoints.iter().any(|checkpoint| !numbers::is_occasional(&checkpoint.name));
            let written = series.checkpoints.iter().map(|checkpoint| checkpoint.written().end).max();
            std::cmp::Reverse((
                is_named,
                !yields,
                series.layout != Layout::Numbered,
                is_usual,
                !series.checkpoints.iter().any(|checkpoint| checkpoint.yields_lead),
                !series_id::is_export(series.largest(), largest),
                written,
            ))
        });
        let led_ns = self.lead().and_then(|lead| lead.checkpoints.last()).map(|last| last.written().end);
        for (index, series) in self.series.iter_mut().enumerate() {
            for checkpoint in &mut series.checkpoints {
                checkpoint.leads = index == 0;
                checkpoint.is_overtaken = index > 0 && Some(checkpoint.written().end) < led_ns;
            }
        }
    }

    pub fn lead(&self) -> Option<&Series> {
        self.series.first()
    }

    pub fn others(&self) -> &[Series] {
        self.series.get(1..).unwrap_or_default()
    }

    pub fn layout(&self) -> Option<Layout> {
        self.lead().map(|series| series.layout)
    }

    /// That of the leading series.
    pub fn current(&self) -> Option<&Checkpoint> {
        self.lead()?.current()
    }

    pub fn newest_complete(&self) -> Option<&Checkpoint> {
        self.lead()?.newest_complete()
    }

    /// Those of every series.
    pub fn checkpoints(&self) -> impl DoubleEndedIterator<Item = &Checkpoint> + Send {
        self.series.iter().flat_map(|series| &series.checkpoints)
    }

    pub fn checkpoints_mut(&mut self) -> impl Iterator<Item = &mut Checkpoint> {
        self.series.iter_mut().flat_map(|series| &mut series.checkpoints)
    }

    pub fn trouble(&self) -> Option<&str> {
        self.series.iter().find_map(|series| series.trouble.as_deref())
    }

    pub fn unfinished(&self) -> Vec<NotSafe> {
        self.series.iter().filter_map(Series::unfinished).collect()
    }

    pub fn elect(&mut self, since_ns: i64) {
        self.series.iter_mut().for_each(|series| series.elect(since_ns));
    }

    pub fn names(&self) -> BTreeSet<String> {
        self.checkpoints().map(|checkpoint| checkpoint.name.clone()).collect()
    }

    pub fn members(&self) -> BTreeSet<&RelPath> {
        self.checkpoints().flat_map(|checkpoint| &checkpoint.members).map(|node| &node.path).collect()
    }

    /// The links that are no part of a checkpoint and no pointer, such as `best`.
    pub fn loose_links<'a>(&self, tree: &'a dyn Tree) -> Vec<&'a Node> {
        let is_link =
            |node: &&Node| matches!(node.kind, NodeKind::Symlink(_)) && !keys::is_reserved(&node.path);
        let mut links: Vec<_> = tree.nodes().iter().filter(is_link).collect();
        if !links.is_empty() {
            let taken = self.taken();
            links.retain(|node| !taken.contains(&node.path) && !files::is_draft(node));
        }
        links
    }

    /// All that goes with some checkpoint.
    fn taken(&self) -> BTreeSet<&RelPath> {
        let stand_ins = self.checkpoints().flat_map(|checkpoint| &checkpoint.stand_in).map(|node| &node.path);
        let debris = self.checkpoints().flat_map(|checkpoint| &checkpoint.debris);
        let mut taken = self.members();
        taken.extend(debris.chain(self.series.iter().flat_map(Series::pointers)).chain(stand_ins));
        taken
    }

    /// The files that may travel by themselves. Beside a snapshot those are its logs, and what never rests.
    pub fn side_files<'a>(&self, tree: &'a dyn Tree) -> Vec<&'a Node> {
        let restless: BTreeSet<_> = self.checkpoints().flat_map(|checkpoint| &checkpoint.restless).collect();
        let candidates = tree.nodes().iter().filter(|node| files::may_travel_alone(node));
        if self.layout().is_some_and(Layout::is_snapshot) {
            return candidates.filter(|node| files::is_log(node) || restless.contains(&node.path)).collect();
        }
        let layouts = self.series.iter().map(|series| series.layout);
        let (taken, reserved) = (self.taken(), ReservedPaths::of(layouts, self.checkpoints()));
        candidates.filter(|node| !taken.contains(&node.path) && !reserved.holds(&node.path)).collect()
    }
}
