//! TensorFlow's file group, which Coach uses too: `NAME.index` and `NAME.data-00000-of-00002` up.

use std::cell::LazyCell;
use std::collections::BTreeSet;

use super::{files, numbers};
use crate::model::node::{Node, NodeKind};

/// Whether what follows a checkpoint's name marks a file that TensorFlow will rename or delete.
pub fn is_temporary(suffix: &str) -> bool {
    suffix.starts_with("_temp") || suffix.contains(".tempstate")
}

/// Whether a link or a pipe is named as a part of the save, and not as a mere reference such as `base`.
pub fn stands_for_weights(node: &Node) -> bool {
    let is_part = |path: &str| {
        numbers::names_model(path) || files::has_name_of_weights(path) || files::parse_shard(path).is_some()
    };
    let leads_to_save =
        |target: &String| target.split('/').any(|name| is_part(name) || numbers::read("", name).is_some());
    is_part(node.path.file_name()) && !numbers::has_word(node.path.file_name(), &["base", "pretrained"])
        || matches!(&node.kind, NodeKind::Symlink(target) if leads_to_save(target))
}

/// Why one of a checkpoint's members could not travel with it.
pub fn stranger(members: &[Node]) -> Option<String> {
    let no_links = || members.iter().filter(|other| !matches!(other.kind, NodeKind::Symlink(_)));
    let targets = LazyCell::new(|| no_links().map(|other| other.path.as_str()).collect::<BTreeSet<_>>());
    for node in members {
        match &node.kind {
            NodeKind::Alien(_) | NodeKind::Symlink(_) if !stands_for_weights(node) => {}
            NodeKind::Alien(what) => return Some(format!("{:?} is {what}", node.path)),
            NodeKind::Unusable(why) => return Some(why.clone()),
            NodeKind::Symlink(target) if !targets.contains(node.path.resolve(target).as_str()) => {
                return Some(format!(
                    "{:?} is a link to {target:?}, which is no file of the checkpoint and would not travel with it",
                    node.path
                ));
            }
            _ => {}
        }
    }
    None
}

/// What keeps these files from being a whole checkpoint.
pub fn fault(name: &str, members: &[Node]) -> Option<String> {
    if let Some(fault) = stranger(members) {
        return Some(fault);
    }
    let suffixes = suffixes(name, members);
    let shards: BTreeSet<_> = suffixes
        .iter()
        .filter_map(|suffix| files::parse_shard(suffix))
        .filter(|shard| shard.0.is_empty())
        .collect();
    let is_whole = |count: u64| {
        shards.iter().filter(|shard| shard.2 == count && shard.1 < count).count() as u64 == count
    };
    if suffixes.iter().all(|suffix| matches!(*suffix, ".index" | ".meta")) {
        Some("its data files are missing".into())
    } else if !shards.is_empty() && !suffixes.contains(".index") {
        Some(format!("{:?} is missing", format!("{name}.index")))
    } else if !shards.is_empty() && !shards.iter().any(|shard| is_whole(shard.2)) {
        Some("some of its data shards are missing".into())
    } else {
        None
    }
}

/// What keeps these files from being a whole checkpoint. Files that a share lacks are no fault here, since another node
/// may hold them.
pub fn fault_of(name: &str, members: &[Node], is_share: bool) -> Option<String> {
    if is_share && !members.is_empty() { stranger(members) } else { fault(name, members) }
}

/// No state file names an older checkpoint, and rotation may have begun on it, so it must also have
/// every kind of file that the current one has.
pub fn fault_beside(
    name: &str,
    members: &[Node],
    current: (&str, &[Node]),
    is_share: bool,
) -> Option<String> {
    let own = suffixes(name, members);
    let lacking = suffixes(current.0, current.1).into_iter().find(|suffix| !own.contains(suffix));
    lacking.map(|suffix| format!("it has no {suffix:?} file")).or_else(|| fault_of(name, members, is_share))
}

fn suffixes<'a>(name: &str, members: &'a [Node]) -> BTreeSet<&'a str> {
    let files = members.iter().filter(|node| node.kind != NodeKind::Directory);
    files.filter_map(|node| node.path.as_str().strip_prefix(name)).collect()
}
