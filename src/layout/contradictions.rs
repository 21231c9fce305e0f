//! What shows, under any trainer and by names alone, that a save is not over. Each function gives the reason.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::LazyLock;

use regex::Regex;

use super::context::SurveyContext;
use super::{names, numbers};
use crate::model::node::Node;

/// A mark holds at most a process id or a time.
const MARK_BYTES: u64 = 4096;

pub fn is_unfinished_mark(node: &Node) -> bool {
    let name = node.path.file_name().to_ascii_lowercase().replace(['_', '-'], "");
    node.is_file()
        && node.stamp.size <= MARK_BYTES
        && ["incomplete", "unfinished", "inprogress"].iter().any(|word| name.contains(word))
}

pub fn marked_unfinished(mark: &Node) -> String {
    format!("{:?} marks it as unfinished", mark.path)
}

/// For the files of one numbered save.
pub fn in_save(context: SurveyContext, files: &[&Node]) -> Option<String> {
    let mark = files.iter().find(|node| is_unfinished_mark(node)).map(|mark| marked_unfinished(mark));
    mark.or_else(|| missing_shard(files, files).filter(|_| !context.holds_shares()))
        .or_else(|| missing_index(context, files))
}

/// Only the files that are `unsent` count, since an old leftover would hold back every save.
pub fn among_fixed_names(context: SurveyContext, files: &[&Node], unsent: &[&Node]) -> Option<String> {
    let mark = unsent.iter().find(|node| is_unfinished_mark(node) && context.has_watched(node));
    mark.map(|mark| marked_unfinished(mark)).or_else(|| {
        missing_shard(files, unsent).filter(|_| context.rules.checks_formats && !context.holds_shares())
    })
}

/// A draft that is to replace one of the `fixed` names, where one of the `unsent` files was written nearer to the draft
/// than to the version that it replaces. Those two are then of different saves.
pub fn awaited_draft(context: SurveyContext, fixed: &[&Node], unsent: &[&Node]) -> Option<String> {
    let last_ns = unsent.iter().map(|node| node.written_ns).max()?;
    let folders: BTreeSet<_> = fixed.iter().map(|node| names::split(node.path.as_str()).0).collect();
    let beside = folders.into_iter().flat_map(|folder| context.tree.inside(folder));
    let draft = beside.filter(|node| node.is_file() && node.written_ns >= last_ns).find(|draft| {
        let (folder, name) = names::split(draft.path.as_str());
        let old =
            numbers::without_temporary(name).and_then(|name| context.tree.file(&names::join(folder, &name)));
        old.is_some_and(|old| {
            fixed.contains(&old) && draft.written_ns - last_ns < last_ns.saturating_sub(old.written_ns)
        })
    })?;
    Some(format!("{:?} has not been renamed", draft.path))
}

/// A name such as `model-00001-of-00003` says how many there are.
pub fn missing_shard(files: &[&Node], among: &[&Node]) -> Option<String> {
    static SHARD: LazyLock<Option<Regex>> =
        LazyLock::new(|| Regex::new(r"^(.*?)([0-9]+)[-_]of[-_]([0-9]+)([^/]*)$").ok());
    fn parse<'a>(node: &&'a Node) -> Option<((&'a str, u64, &'a str), &'a str)> {
        let (_, [start, number, count, end]) = SHARD.as_ref()?.captures(node.path.as_str())?.extract();
        Some(((start, count.parse().ok()?, end), number))
    }
    let is_shard = |node: &&&Node| node.path.file_name().contains("of");
    let mut sets = BTreeMap::<_, BTreeSet<_>>::new();
    for (set, number) in files.iter().filter(is_shard).filter_map(parse) {
        sets.entry(set).or_default().insert(number);
    }
    among.iter().filter(is_shard).find_map(|node| {
        let (set @ (_, count, _), _) = parse(node)?;
        let found = sets.get(&set)?.len() as u64;
        (found < count).then(|| format!("it has {found} of the {count} shards like {:?}", node.path))
    })
}

/// The shards of torch.distributed.checkpoint cannot be read without the metadata beside them.
fn missing_index(context: SurveyContext, files: &[&Node]) -> Option<String> {
    let with = |ending: &'static str| files.iter().filter(move |node| node.path.as_str().ends_with(ending));
    let indexed: BTreeSet<_> =
        with("metadata").chain(with("metadata.pkl")).map(|node| names::split(node.path.as_str()).0).collect();
    let alone = with(".distcp")
        .find(|node| !indexed.contains(names::split(node.path.as_str()).0) && !context.holds_shares())?;
    Some(format!("{:?} has no \".metadata\" beside it", alone.path))
}
