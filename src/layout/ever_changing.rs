//! Finds the small files that change all the time while the weights do not, such as a count of steps. One that has been
//! found stays so, since its version at a save says nothing about that save.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use tokio::time::Instant;

use super::seen::Stamps;
use super::{databases, files};
use crate::model::node::Node;
use crate::model::path::RelPath;

/// More changes than one save makes to a small file.
const RESTLESS_CHANGES: u32 = 5;
/// Changes that are this far apart are writes of their own, and three of those are more than lie between two saves.
const SEPARATE_WRITES: Duration = Duration::from_millis(250);
const RESTLESS_WRITES: u32 = 3;

fn stamps<'a>(nodes: impl IntoIterator<Item = &'a Node>) -> Stamps {
    nodes.into_iter().map(|node| (node.path.clone(), node.stamp)).collect()
}

fn changed<'a>(nodes: &[&'a Node], since: &Stamps) -> Vec<&'a Node> {
    let is_new = |node: &&Node| since.get(&node.path).is_none_or(|was| !was.is_same_write(node.stamp));
    nodes.iter().copied().filter(is_new).collect()
}

/// One file's changes since weights were last written.
struct Changes {
    /// The first and the latest of those that came with no rest between them, and their count.
    first: Instant,
    latest: Instant,
    in_a_row: u32,
    writes: u32,
}

#[derive(Default)]
pub struct EverChanging {
    /// `None` before the first look.
    seen: Option<Stamps>,
    changes: BTreeMap<RelPath, Changes>,
    found: BTreeSet<RelPath>,
}

impl EverChanging {
    /// `known` are those that something else has shown to be so. A database brings its journal along.
    pub fn find(
        &mut self,
        nodes: &[&Node],
        known: impl Iterator<Item = RelPath>,
        settle: Duration,
    ) -> BTreeSet<RelPath> {
        self.found.extend(known);
        let (news, now) = (changed(nodes, self.seen.as_ref().unwrap_or(&Stamps::new())), Instant::now());
        if news.iter().any(|node| files::is_weights(node) && !self.holds(node)) {
            self.changes.clear();
        } else {
            for node in news.iter().filter(|_| self.seen.is_some()) {
                let fresh = Changes { first: now, latest: now, in_a_row: 0, writes: 1 };
                let changes = self.changes.entry(node.path.clone()).or_insert(fresh);
                if now - changes.latest >= settle {
                    (changes.first, changes.in_a_row) = (now, 0);
                }
                changes.writes += u32::from(now - changes.latest >= SEPARATE_WRITES);
                (changes.latest, changes.in_a_row) = (now, changes.in_a_row.saturating_add(1));
            }
        }
        if !news.is_empty() || self.seen.is_none() {
            self.seen = Some(stamps(nodes.iter().copied()));
        }
        let is_restless = |_: &RelPath, changes: &mut Changes| {
            changes.writes >= RESTLESS_WRITES
                || changes.in_a_row >= RESTLESS_CHANGES && changes.latest - changes.first >= settle
        };
        self.found.extend(self.changes.extract_if(.., is_restless).map(|(path, _)| path));
        nodes.iter().filter(|node| self.holds(node)).map(|node| node.path.clone()).collect()
    }

    pub fn holds(&self, node: &Node) -> bool {
        self.found.contains(databases::database_of(node.path.as_str()).unwrap_or(node.path.as_str()))
    }
}
