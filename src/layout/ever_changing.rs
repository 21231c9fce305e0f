//! Finds the small files that change all the time while the weights do not, such as a plot of the loss.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use tokio::time::Instant;

use super::files;
use super::seen::Stamps;
use crate::model::node::Node;
use crate::model::path::RelPath;

/// More changes than one save makes to a small file.
const RESTLESS_CHANGES: u32 = 5;

fn stamps<'a>(nodes: impl IntoIterator<Item = &'a Node>) -> Stamps {
    nodes.into_iter().map(|node| (node.path.clone(), node.stamp)).collect()
}

fn changed<'a>(nodes: &[&'a Node], since: &Stamps) -> Vec<&'a Node> {
    let is_new = |node: &&Node| since.get(&node.path).is_none_or(|was| !was.is_same_write(node.stamp));
    nodes.iter().copied().filter(is_new).collect()
}

#[derive(Default)]
pub struct EverChanging {
    seen: Stamps,
    /// Each file's first and latest change in a row, and their count.
    streaks: BTreeMap<RelPath, (Instant, Instant, u32)>,
}

impl EverChanging {
    pub fn find(&mut self, nodes: &[&Node], settle: Duration) -> BTreeSet<RelPath> {
        let (news, now) = (changed(nodes, &self.seen), Instant::now());
        self.streaks.retain(|_, (_, latest, _)| now - *latest < settle);
        if news.iter().any(|node| files::is_weights(node)) {
            self.streaks.clear();
        } else {
            for node in &news {
                let (_, latest, count) = self.streaks.entry(node.path.clone()).or_insert((now, now, 0));
                (*latest, *count) = (now, count.saturating_add(1));
            }
        }
        if !news.is_empty() {
            self.seen = stamps(nodes.iter().copied());
        }
        let lasting = self
            .streaks
            .iter()
            .filter(|(_, (first, _, count))| *count >= RESTLESS_CHANGES && now - *first >= settle);
        lasting.map(|(path, _)| path.clone()).collect()
    }
}
