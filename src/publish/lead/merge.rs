//! Makes one checkpoint of the nodes' shares. A path that several hold is the leader's, or else the lowest rank's. It does no I/O.

use std::collections::{BTreeMap, BTreeSet};

use crate::layout::shares::{self, Precedents, Whole};
use crate::layout::{Checkpoint, Status};
use crate::model::evidence::Evidence;
use crate::model::manifest::{Content, Entry, Manifest};
use crate::model::node::{Node, NodeKind, Stamp};
use crate::model::path::RelPath;
use crate::model::share::{Delivery, Offer, Order};
use crate::model::team::Ranks;

/// Why the shares are no whole checkpoint. The first offer is the leader's, and `is_closed` says that none will grow.
pub fn shortfall(
    precedents: &mut Precedents,
    checkpoint: &Checkpoint,
    offers: &[(u32, Offer)],
    ranks: u64,
    is_closed: bool,
) -> Option<String> {
    let ((_, own), others) = offers.split_first()?;
    let is_indexed = |path: &RelPath| own.listed.contains(path.as_str());
    for (rank, offer) in others {
        let is_proven = |unchecked: &BTreeSet<RelPath>| {
            unchecked.iter().all(is_indexed)
                && (precedents.has_model_for(&checkpoint.name) || offer.files.keys().all(is_indexed))
        };
        if !offer.unchecked.as_ref().is_none_or(is_proven) {
            return Some(format!(
                "the trainer of node {rank} was killed or crashed, perhaps in the middle of its share"
            ));
        }
    }
    let sizes: BTreeMap<_, _> = offers.iter().rev().flat_map(|(_, offer)| &offer.files).collect();
    let file = |(path, size): (&RelPath, &u64)| {
        Node::new(path.clone(), NodeKind::File, 0, Stamp { size: *size, ..Stamp::default() })
    };
    let listed = offers.iter().flat_map(|(_, offer)| &offer.listed).map(String::as_str).collect();
    let whole = Whole { checkpoint, files: sizes.into_iter().map(file).collect(), listed };
    let fault = precedents.shortfall(&whole, ranks, others.iter().all(|(_, offer)| offer.has_finished))?;
    if is_closed && others.iter().all(|(_, offer)| offer.unchecked.is_none()) {
        precedents.learn_short(&whole);
    }
    Some(fault)
}

/// No signal on the leader's disk covers another node's files, so each share needs evidence of its own.
pub fn evidence(precedents: &Precedents, checkpoint: &Checkpoint, offers: &[(u32, Offer)]) -> Evidence {
    let Some(((_, own), others)) = offers.split_first() else { return checkpoint.evidence.clone() };
    let has_model = precedents.has_model_for(&checkpoint.name);
    let is_over = |offer: &Offer| {
        offer.has_ended_share
            || offer.has_finished
            || offer.files.keys().all(|path| own.listed.contains(path.as_str()))
    };
    match others.iter().find(|(_, offer)| !has_model && !is_over(offer)) {
        Some((rank, _)) => {
            Evidence::Lacking(format!("nothing shows yet that node {rank} has written all of its share"))
        }
        None if has_model && !checkpoint.evidence.confirms() && checkpoint.status != Status::Unconfirmed => {
            Evidence::Precedent
        }
        None => checkpoint.evidence.clone(),
    }
}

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
