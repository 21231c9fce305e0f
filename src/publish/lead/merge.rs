//! Makes one checkpoint of the nodes' shares. A path that several hold is the leader's, or else the lowest rank's, and has
//! the version of each node whose bytes differ. It does no I/O.

use std::collections::{BTreeMap, BTreeSet};

use crate::layout::shares;
use crate::model::manifest::{Content, Entry, Manifest};
use crate::model::share::{Delivery, Order};

/// Also returns the keys of the versions that have turned out to be the same as another node's.
pub fn merge(
    (leader, mut manifest): (u32, Manifest),
    deliveries: BTreeMap<u32, Delivery>,
    order: &Order,
) -> (Manifest, Vec<String>) {
    manifest.nodes = Some(deliveries.len() as u32 + 1);
    let mut entries: BTreeMap<_, _> =
        manifest.entries.drain(..).map(|entry| (entry.path.clone(), entry)).collect();
    let is_single =
        |entry: &Entry| entry.content != Content::Directory && !order.senders.contains_key(&entry.path);
    let (mut kinds, mut twins) = (BTreeSet::new(), Vec::new());
    for (rank, delivery) in deliveries {
        twins.extend(delivery.own_versions.into_iter().map(|entry| (rank, entry)));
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
    let mut needless = Vec::new();
    for (rank, own) in twins {
        let Some(stored) = own.file().cloned() else { continue };
        // A note has every node's version for now, since the leader's own is added later.
        match entries.entry(own.path.clone()).or_insert_with(|| own.clone()) {
            entry if entry.run_file.is_none() && entry.identity() == own.identity() => {
                needless.extend(stored.key(&own.path))
            }
            entry if entry.file().is_some() && !entry.state => entry.variants.push((rank, stored)),
            _ => needless.extend(stored.key(&own.path)),
        }
    }
    (Manifest { entries: entries.into_values().collect(), ..manifest }, needless)
}

/// Gives what the leader has added to a commit all the rest of that commit.
pub fn carry_over(mut manifest: Manifest, previous: &Manifest) -> Manifest {
    let mut before = previous.by_path();
    for entry in &mut manifest.entries {
        (entry.node, entry.variants) = before
            .remove(&entry.path)
            .map(|before| (before.node, before.variants.clone()))
            .unwrap_or_default();
    }
    let is_lacking = |entry: &&Entry| before.contains_key(&entry.path) && !entry.state && !entry.shared;
    manifest.entries.extend(previous.entries.iter().filter(is_lacking).cloned());
    Manifest { nodes: previous.nodes, ..manifest }
}
