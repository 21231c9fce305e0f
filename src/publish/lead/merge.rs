//! Makes one checkpoint of the nodes' shares. A path that several hold is the leader's, or else the lowest rank's. It does no I/O.

use std::collections::{BTreeMap, BTreeSet};

use crate::layout::shares;
use crate::model::manifest::{Content, Entry, Manifest};
use crate::model::share::{Delivery, Order};
use crate::model::team::Ranks;

pub fn merge(
    (leader, mut manifest): (u32, Manifest),
    deliveries: BTreeMap<u32, Delivery>,
    order: &Order,
) -> Manifest {
    manifest.nodes = Some(deliveries.len() as u32 + 1);
    let mut entries: BTreeMap<_, _> =
        manifest.entries.drain(..).map(|entry| (entry.path.clone(), entry)).collect();
    let is_single =
        |entry: &Entry| entry.content != Content::Directory && !order.senders.contains_key(&entry.path);
    let (mut kinds, mut twins) = (BTreeSet::new(), Vec::new());
    for (rank, delivery) in deliveries {
        twins.extend(delivery.twins.into_iter().map(|(path, identity)| (path, identity, rank)));
        for entry in delivery.entries {
            let node = is_single(&entry).then_some(rank);
            kinds.extend(node.map(|_| shares::kind_of(&entry.path)));
            entries.entry(entry.path.clone()).or_insert(Entry { node, ..entry });
        }
    }
    // What the leader alone writes is for all, unless the others write the like for themselves.
    for entry in entries.values_mut().filter(|entry| entry.node.is_none() && is_single(entry)) {
        let is_private = !entry.marker && !entry.state && kinds.contains(&shares::kind_of(&entry.path));
        entry.node = is_private.then_some(leader);
    }
    let mut differing = BTreeMap::<_, Vec<_>>::new();
    for (path, identity, rank) in twins {
        if entries.get(&path).and_then(Entry::file).map(|stored| stored.sums.identity()) != Some(identity) {
            differing.entry(path).or_default().push(rank);
        }
    }
    for (path, ranks) in differing {
        let (kept, ranks) = (order.senders.get(&path).unwrap_or(&leader), Ranks::of(ranks));
        tracing::warn!("{path:?} differs on {ranks}; the commit has that of node {kept}");
    }
    Manifest { entries: entries.into_values().collect(), ..manifest }
}

/// Gives what the leader has added to a commit all the rest of that commit.
pub fn carry_over(mut manifest: Manifest, previous: &Manifest) -> Manifest {
    let mut before = previous.by_path();
    for entry in &mut manifest.entries {
        entry.node = before.remove(&entry.path).and_then(|before| before.node);
    }
    let is_lacking = |entry: &&Entry| before.contains_key(&entry.path) && !entry.state && !entry.shared;
    manifest.entries.extend(previous.entries.iter().filter(is_lacking).cloned());
    Manifest { nodes: previous.nodes, ..manifest }
}
