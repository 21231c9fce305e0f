//! TensorFlow's Saver and CheckpointManager. The text file `checkpoint` is replaced after the files
//! of the checkpoint that it names. Its paths travel relative, so that it holds in any directory.

use std::collections::BTreeMap;

use super::checkpoint::{Checkpoint, StateFile, Status, rewritten};
use super::context::SurveyContext;
use super::kind::{Layout, TENSORFLOW_STATE};
use super::survey::Series;
use super::tree::Tree;
use super::{files, names, shards};
use crate::error::Result;
use crate::model::evidence::Evidence;
use crate::model::node::Node;
use crate::model::path::RelPath;
use crate::model::{limits, text};

const CURRENT: &str = "model_checkpoint_path";
const LISTED: &str = "all_model_checkpoint_paths";
/// At most this many earlier checkpoints come back with a restore: twice TensorFlow's default `max_to_keep`. A run
/// that keeps every checkpoint lists them all in its state file.
const RESTORED_WITH: usize = 10;

pub async fn has_pointer(tree: &dyn Tree) -> Result<bool> {
    let Some(node) = tree.file(TENSORFLOW_STATE).filter(|node| node.stamp.size <= limits::STATE_FILE_BYTES)
    else {
        return Ok(false);
    };
    let written = text::decode(&tree.read(node).await?).unwrap_or_default();
    Ok(written.lines().any(|line| line.trim_start().starts_with(CURRENT)))
}

/// Whether a first save is under way: there are shards at the top, and no state file yet.
pub fn awaits_pointer(nodes: &[Node]) -> bool {
    nodes.iter().any(|node| {
        let top = node.path.first_name();
        files::parse_shard(top).is_some()
            || top.ends_with("_temp") && node.path.file_name().contains(".data-")
    })
}

pub async fn series(context: SurveyContext<'_>) -> Result<Series> {
    let (tree, is_share) = (context.tree, context.holds_shares());
    let state = tree.file(TENSORFLOW_STATE);
    let written = match state {
        Some(node) => text::decode(&tree.read_state(node).await?).unwrap_or_default(),
        None => String::new(),
    };
    let pointer = StateText::read(&written, tree.nodes());
    let groups = group(tree.nodes(), &pointer);
    let current = pointer.current.as_deref().and_then(|name| Some((name, groups.get(name)?.as_slice())));
    let describe = |(&name, members): (&&str, &Vec<Node>)| {
        let is_current = pointer.current.as_deref() == Some(name);
        let is_earlier = step(name).is_some() && step(name) < pointer.current.as_deref().and_then(step);
        let status = match current.and_then(|current| shards::fault_beside(name, members, current, is_share))
        {
            _ if !is_current && !is_earlier => {
                Status::Incomplete(format!("the file {TENSORFLOW_STATE:?} does not name it"))
            }
            Some(fault) => Status::Incomplete(fault),
            None if is_current => Status::Current,
            None => Status::Earlier,
        };

        let bytes = if is_current { pointer.portable.clone() } else { naming(name) }.into_bytes();
        Checkpoint {
            state: state.map(|node| StateFile { node: node.clone(), bytes }).into_iter().collect(),
            status,
            // Coach lets TensorFlow write this file, and then adds files and its own state file.
            needs_quiet: names::is_coach_step(name),
            needs: if is_current {
                pointer
                    .listed
                    .iter()
                    .rev()
                    .filter(|other| *other != name)
                    .take(RESTORED_WITH)
                    .cloned()
                    .collect()
            } else {
                Vec::new()
            },
            ..Checkpoint::new(Layout::Tensorflow, name, step(name), members.clone())
        }
    };
    let is_unreadable = !written.trim().is_empty() && pointer.current.is_none();
    let trouble = is_unreadable.then(|| format!("the file {TENSORFLOW_STATE:?} names no checkpoint"));
    let mut series =
        Series { trouble, ..Series::of(Layout::Tensorflow, groups.iter().map(describe).collect()) };
    for checkpoint in &mut series.checkpoints {
        checkpoint.evidence = half_rewritten(context, checkpoint).map_or(Evidence::Signal, Evidence::Lacking);
    }
    Ok(series)
}

/// A fixed name from before our time, of which some files are newer than the state file and some older. That may be the
/// order of `cp -r`, or a save that died.
fn half_rewritten(context: SurveyContext, checkpoint: &Checkpoint) -> Option<String> {
    if context.ledger.is_synced(&checkpoint.members)
        && context.evidence_for(checkpoint).is_some_and(|evidence| evidence.confirms())
    {
        return None;
    }
    let state =
        &checkpoint.state.first().filter(|_| checkpoint.step.is_none() && context.tree.is_local())?.node;
    let (late, early): (Vec<_>, Vec<_>) =
        checkpoint.final_files().partition(|node| node.written_ns > state.written_ns);
    late.first()
        .filter(|late| !early.is_empty() && !context.has_watched(late))
        .map(|late| rewritten(late, &state.path))
}

/// Gives each file to the longest name that ends where the file's name has a dot.
fn group<'a>(nodes: &'a [Node], pointer: &'a StateText) -> BTreeMap<&'a str, Vec<Node>> {
    let name_of = |node: &'a Node| {
        let path = node.path.as_str();
        path.strip_suffix(".index").or(files::parse_shard(path).map(|shard| shard.0))
    };
    let is_beside_pointer =
        |name: &&str| !name.is_empty() && folder(name) == pointer.current.as_deref().map_or("", folder);
    let found =
        nodes.iter().filter_map(name_of).filter(is_beside_pointer).filter(|name| RelPath::new(*name).is_ok());
    let mut groups: BTreeMap<_, _> =
        found.chain(pointer.current.as_deref()).map(|name| (name, Vec::new())).collect();
    for node in nodes.iter().filter(|node| node.path.as_str() != TENSORFLOW_STATE) {
        let path = node.path.as_str();
        let mut ends = std::iter::once(path.len()).chain(path.rmatch_indices(['.', '/']).map(|(end, _)| end));
        let owner = ends
            .find(|end| groups.contains_key(&path[..*end]))
            .filter(|end| !shards::is_temporary(&path[*end..]));
        let is_state_draft = path.starts_with("checkpoint.tmp");
        if let Some(members) = owner.filter(|_| !is_state_draft).and_then(|end| groups.get_mut(&path[..end]))
        {
            members.push(node.clone());
        }
    }
    groups
}

fn folder(name: &str) -> &str {
    name.rsplit_once('/').map_or("", |(folder, _)| folder)
}

/// From `ckpt-7`, `cp-0007.ckpt` or `7_Step-700.ckpt`. Any other name is a fixed name.
fn step(name: &str) -> Option<u64> {
    let name = name.rsplit('/').next()?;
    if names::is_coach_step(name) {
        return names::parse_coach(name).map(|(_, step)| step);
    }
    name.strip_suffix(".ckpt").unwrap_or(name).rsplit_once(['-', '_'])?.1.parse().ok()
}

#[derive(Default)]
struct StateText {
    current: Option<String>,
    listed: Vec<String>,
    /// The file's text, with each path relative to the directory.
    portable: String,
}

impl StateText {
    fn read(written: &str, nodes: &[Node]) -> Self {
        let mut pointer = Self::default();
        for original in written.split_inclusive('\n') {
            let field = original.split_once(':').map(|(key, value)| (key.trim(), value.trim()));
            let path = field
                .filter(|(key, _)| [CURRENT, LISTED].contains(key))
                .and_then(|(_, value)| unquote(value));
            let (Some((key, _)), Some(name)) = (field, path.as_deref().and_then(|path| locate(path, nodes)))
            else {
                pointer.portable.push_str(original);
                continue;
            };
            pointer.portable +=
                &if path.as_deref() == Some(name) { original.into() } else { line(key, name) };
            if key == CURRENT {
                pointer.current = Some(name.into());
            } else {
                pointer.listed.push(name.into());
            }
        }
        pointer
    }
}

/// The longest tail of a written path under which the tree has files, or else its last name.
fn locate<'a>(path: &'a str, nodes: &[Node]) -> Option<&'a str> {
    let tails = || std::iter::once(path).chain(path.match_indices('/').map(|(slash, _)| &path[slash + 1..]));
    let has_files = |tail: &&str| {
        let from = &nodes[nodes.partition_point(|node| node.path.as_str() < *tail)..];
        let mut suffixes = from.iter().map_while(|node| node.path.as_str().strip_prefix(*tail));
        suffixes.any(|suffix| suffix.is_empty() || suffix.starts_with('.'))
    };
    let is_valid = |tail: &&str| RelPath::new(*tail).is_ok();
    tails().filter(is_valid).find(has_files).or_else(|| tails().last().filter(is_valid))
}

/// Reads a string of protobuf's text format, which writes other bytes than ASCII in octal.
fn unquote(value: &str) -> Option<String> {
    let quote = value.chars().next().filter(|c| matches!(c, '"' | '\''))?;
    let mut rest = value[1..].strip_suffix(quote)?.as_bytes();
    let mut bytes = Vec::new();
    loop {
        let (byte, tail) = match rest {
            [] => return String::from_utf8(bytes).ok(),
            [b'\\', a @ b'0'..=b'3', b @ b'0'..=b'7', c @ b'0'..=b'7', tail @ ..] => {
                ((a - b'0') << 6 | (b - b'0') << 3 | (c - b'0'), tail)
            }
            [b'\\', b'n', tail @ ..] => (b'\n', tail),
            [b'\\', b't', tail @ ..] => (b'\t', tail),
            [b'\\', byte, tail @ ..] | [byte, tail @ ..] => (*byte, tail),
        };
        bytes.push(byte);
        rest = tail;
    }
}

pub fn naming(name: &str) -> String {
    [line(CURRENT, name), line(LISTED, name)].concat()
}

fn line(key: &str, name: &str) -> String {
    let escape = |byte: u8| match byte {
        b'"' | b'\\' => format!("\\{}", char::from(byte)),
        b' '..=b'~' => char::from(byte).into(),
        _ => format!("\\{byte:03o}"),
    };
    format!("{key}: \"{}\"\n", name.bytes().map(escape).collect::<String>())
}
