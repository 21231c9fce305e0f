//! Sorts files into weights, logs and notes, by name and size alone.

use std::collections::BTreeSet;

use super::numbers;
use crate::config::description::BUILT_IN;
use crate::model::keys;
use crate::model::node::{Node, NodeKind};
use crate::model::path::RelPath;

/// The name of a checkpoint that is the whole directory.
pub const NAME: &str = "snapshot";

const WEIGHTS: &[&str] = &[
    "bin",
    "ckpt",
    "dill",
    "distcp",
    "gguf",
    "h5",
    "hdf5",
    "joblib",
    "keras",
    "msgpack",
    "nemo",
    "npy",
    "npz",
    "onnx",
    "params",
    "pb",
    "pdparams",
    "pickle",
    "pkl",
    "pt",
    "pth",
    "safetensors",
    "tar",
    "weights",
    "zip",
];
const LOGS: &[&str] = &["csv", "err", "jsonl", "log", "out", "wandb"];
const NOTES: &[&str] = &["cfg", "ini", "json", "md", "pid", "py", "sh", "toml", "txt", "yaml", "yml"];
const MEDIA: &[&str] =
    &["avi", "gif", "html", "jpeg", "jpg", "mov", "mp4", "pdf", "png", "svg", "wav", "webm"];
/// What a program will rename or delete.
const DRAFTS: &[&str] = &["__lock", "lock", "part", "partial", "swp", "temp", "tmp"];
/// A file of an unknown kind counts as weights from this size on.
const WEIGHT_BYTES: u64 = 1024 * 1024;

/// For a shard of TensorFlow's: the checkpoint's name, this shard's number and the count of shards.
pub fn parse_shard(path: &str) -> Option<(&str, u64, u64)> {
    let (name, numbers) = path.rsplit_once(".data-")?;
    let (number, count) = numbers.split_once("-of-")?;
    Some((name, number.parse().ok()?, count.parse().ok()?))
}

fn has_extension(node: &Node, extensions: &[&str]) -> bool {
    ends_in(node.path.file_name(), extensions)
}

pub fn has_name_of_weights(name: &str) -> bool {
    ends_in(name, WEIGHTS)
}

fn ends_in(name: &str, extensions: &[&str]) -> bool {
    let extension = name.rsplit_once('.').map_or("", |(_, extension)| extension);
    extensions.iter().any(|known| known.eq_ignore_ascii_case(extension))
}

pub fn is_log(node: &Node) -> bool {
    let name = node.path.file_name();
    let is_text_log = name.strip_suffix(".txt").is_some_and(|stem| {
        stem.split(|c: char| !c.is_ascii_alphabetic())
            .any(|word| ["log", "logs", "stdout", "stderr"].contains(&word))
    });
    node.is_file() && (has_extension(node, LOGS) || name.contains(".tfevents.") || is_text_log)
}

/// Whether any start of it is worth having, so that it may be read while it is written.
pub fn only_grows(node: &Node) -> bool {
    is_log(node) || has_extension(node, &["txt", "tsv"])
}

/// Whether it is a file that is meant to stay, and no part of the protocol.
pub fn may_travel_alone(node: &Node) -> bool {
    matches!(node.kind, NodeKind::File | NodeKind::Unusable(_))
        && !keys::is_reserved(&node.path)
        && !is_draft(node)
}

/// Whether a program will rename or delete it, or the folder that it is in.
pub fn is_draft(node: &Node) -> bool {
    let is_draft_name = |name: &str| {
        name.starts_with(".tmp")
            || name.starts_with("checkpoint.tmp")
            || name.contains(".tempstate")
            || name.contains(".ckpt_temp")
    };
    // TensorFlow's Saver builds a checkpoint's shards in such a folder, and `low_temp` is none.
    let is_savers = |folder: &str| {
        folder.strip_suffix("_temp").is_some_and(|name| {
            name.contains("variables")
                || numbers::names_save(name)
                || name.ends_with(|c: char| c.is_ascii_digit())
        })
    };
    has_extension(node, DRAFTS)
        || node.path.as_str().split('/').any(is_draft_name)
        || node
            .path
            .ancestors()
            .any(|folder| folder.as_str().ends_with(".tmp") || is_savers(folder.file_name()))
}

fn data<'a>(nodes: impl IntoIterator<Item = &'a Node>) -> impl Iterator<Item = &'a Node> {
    let may_hold_data = |node: &&Node| matches!(node.kind, NodeKind::File | NodeKind::Unusable(_));
    nodes
        .into_iter()
        .filter(may_hold_data)
        .filter(|node| !keys::is_reserved(&node.path) && !is_log(node) && !has_extension(node, NOTES))
}

pub fn holds_weights(nodes: &[Node]) -> bool {
    weights(nodes).next().is_some()
}

pub fn weights(nodes: &[Node]) -> impl Iterator<Item = &Node> {
    nodes.iter().filter(|node| is_weights(node))
}

pub fn is_weights(node: &Node) -> bool {
    let is_shard = || parse_shard(node.path.as_str()).is_some();
    holds_more_than_notes([node])
        && !has_extension(node, MEDIA)
        && (has_extension(node, WEIGHTS) || is_shard() || node.stamp.size >= WEIGHT_BYTES)
}

/// Whether it is weights that a save writes, and no mere report such as `losses.npy`.
pub fn is_saved(node: &Node) -> bool {
    is_weights(node) && !numbers::is_report(node.path.as_str())
}

pub fn is_media(node: &Node) -> bool {
    has_extension(node, MEDIA)
}

/// Whether it is only there to say that something is done.
pub fn is_marker(node: &Node) -> bool {
    node.is_file() && !is_weights(node) && (node.stamp.size == 0 || numbers::is_marker(node.path.file_name()))
}

/// The files of a learned save that a reader may take as the sign that it is whole, and that so travel last.
pub fn possible_markers(members: &[Node]) -> Vec<RelPath> {
    let is_known = |node: &Node| {
        node.is_file()
            && !is_weights(node)
            && BUILT_IN.iter().any(|known| known.marker.matches(node.path.file_name()))
    };
    members.iter().filter(|node| is_marker(node) || is_known(node)).map(|node| node.path.clone()).collect()
}

pub fn holds_more_than_notes<'a>(nodes: impl IntoIterator<Item = &'a Node>) -> bool {
    data(nodes).next().is_some()
}

/// Those of a save's files that bear the number of some of its weights, such as `meta_3.json` beside `model_3.pt`.
pub fn numbered_as_weights(nodes: &[Node]) -> impl Iterator<Item = &Node> {
    let digits = |node: &Node| node.path.as_str().replace(|c: char| !c.is_ascii_digit(), "");
    let numbers: BTreeSet<_> = weights(nodes).map(digits).filter(|number| !number.is_empty()).collect();
    nodes.iter().filter(move |node| numbers.contains(&digits(node)))
}
