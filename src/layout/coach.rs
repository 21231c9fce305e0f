//! Intel Coach and AWS DeepRacer. `.coach_checkpoint` is written after the files of the checkpoint
//! that it names, and a checkpoint is every file whose name starts with its own.

use std::collections::BTreeMap;

use super::checkpoint::{Checkpoint, StateFile, Status};
use super::kind::{COACH_STATE, Layout};
use super::survey::Series;
use super::tree::Tree;
use super::{names, shards};
use crate::error::Result;
use crate::model::node::Node;
use crate::model::path::RelPath;
use crate::model::text;

/// `is_share` says that other nodes hold the rest of each checkpoint.
pub async fn series(tree: &dyn Tree, is_share: bool) -> Result<Series> {
    let mut groups: BTreeMap<(u64, &str), Vec<Node>> = BTreeMap::new();
    for node in tree.nodes() {
        let path = node.path.as_str();
        if let Some((name, step)) =
            names::parse_coach(path).filter(|(name, _)| !shards::is_temporary(&path[name.len()..]))
        {
            groups.entry((step, name)).or_default().push(node.clone());
        }
    }
    let state = tree.file(COACH_STATE);
    let written = match state {
        Some(node) => text::decode(&tree.read_state(node).await?).unwrap_or_default(),
        None => String::new(),
    };
    // Coach's own reader accepts neither a byte order mark nor a leading space.
    let written = written.trim_start();
    let named = names::parse_coach(written)
        .filter(|(name, _)| RelPath::new(*name).is_ok())
        .map(|(name, step)| (step, name));
    if let Some(named) = named {
        groups.entry(named).or_default();
    }
    let judge = |key: &(u64, &str), members: &[Node]| match named {
        None if state.is_none() => Status::Incomplete(format!("there is no {COACH_STATE} yet")),
        // An empty state file is one that was being rewritten, so the trainer has gone on from all but its last save.
        None => match groups.keys().next_back().filter(|last| written.is_empty() && key.0 < last.0) {
            Some(last) => {
                earlier_fault(key, *last, &groups, is_share).map_or(Status::Earlier, Status::Incomplete)
            }
            None => Status::Incomplete(format!("{COACH_STATE} names no checkpoint")),
        },
        Some(named) if *key == named => {
            shards::fault_of(key.1, members, is_share).map_or(Status::Current, Status::Incomplete)
        }
        Some(named) if key.0 >= named.0 => Status::Incomplete(format!("{COACH_STATE} does not name it yet")),
        Some(named) => {
            earlier_fault(key, named, &groups, is_share).map_or(Status::Earlier, Status::Incomplete)
        }
    };
    let describe = |(key, members): (&(u64, &str), &Vec<Node>)| {
        let bytes = if Some(*key) == named { written } else { key.1 }.as_bytes().to_vec();
        let mut checkpoint = Checkpoint {
            state: state.map(|node| StateFile { node: node.clone(), bytes }).into_iter().collect(),
            status: judge(key, members),
            ..Checkpoint::new(Layout::Coach, key.1, Some(key.0), members.clone())
        };
        let is_outranked = named.is_some_and(|named| named.0 == key.0 && named != *key);
        if let Some(graph) = tree.file(&format!("model_{}.pb", key.0)).filter(|_| !is_outranked) {
            checkpoint.attach(graph.clone(), graph.path.as_str().into());
        }
        checkpoint
    };
    let trouble =
        (!written.is_empty() && named.is_none()).then(|| format!("{COACH_STATE} names no checkpoint"));
    Ok(Series { trouble, ..Series::of(Layout::Coach, groups.iter().map(describe).collect()) })
}

fn earlier_fault(
    key: &(u64, &str),
    named: (u64, &str),
    groups: &BTreeMap<(u64, &str), Vec<Node>>,
    is_share: bool,
) -> Option<String> {
    let (members, model) = (groups.get(key)?, groups.get(&named)?);
    // A trainer that died in a save uses the number again, with another step count.
    if groups.range((key.0, "")..).take_while(|(other, _)| other.0 == key.0).count() > 1 {
        return Some("another checkpoint has the same number".into());
    }
    shards::fault_beside(key.1, members, (named.1, model), is_share)
}
