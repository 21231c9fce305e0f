//! Sorts the files beside the checkpoints, by name and size alone. A run file is one that a commit records as it was at
//! that save. Logs, pictures and numbered data are none, and travel only as side files.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use super::databases::database_of;
use super::names::{self, family};
use super::numbers::{self, Meaning};
use super::{contradictions, files};
use crate::model::manifest::{Content, Entry, Manifest};
use crate::model::node::{Node, NodeKind};
use crate::model::path::RelPath;

/// A folder with more files than this holds data, and would make every manifest large.
const MOST_FILES_IN_A_FOLDER: usize = 1000;
/// A `.txt` or `.tsv` file beyond this size is a log.
const MOST_TEXT_BYTES: u64 = 64 * 1024;

/// Experiment trackers keep their logs in these folders.
const TRACKERS: [&str; 7] = ["wandb", "mlruns", "dvclive", "swanlog", ".neptune", ".aim", ".cometml-runs"];
#[rustfmt::skip]
const STATE_WORDS: [&str; 19] = [
    "state", "cursor", "progress", "step", "tracker", "position", "offset", "sampler", "dataloader", "rng", "ema", "optimizer",
    "optim", "scheduler", "buffer", "replay", "loader", "counter", "seen",
];
#[rustfmt::skip]
const SETUP_WORDS: [&str; 11] = [
    "config", "conf", "cfg", "params", "hparams", "hyperparams", "hyperparameters", "args", "settings", "options", "requirements",
];
const SETUP_EXTENSIONS: [&str; 11] =
    ["yaml", "yml", "toml", "ini", "cfg", "gin", "py", "ipynb", "sh", "sbatch", "md"];
const EXPORT_WORDS: [&str; 6] = ["model", "adapter", "lora", "weights", "policy", "pretrained"];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum GroupKind {
    /// One small file or link. A file also travels as a side file, so its plain key holds its latest version.
    Note,
    Database,
    /// Weights, and the folder or the shards around them.
    Export,
}

/// When a new version belongs in a commit.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Timing {
    /// Only with the save that it was written for, as with a data cursor.
    WithSaves,
    /// At any time, as with a config or the best model.
    Own,
}

/// Run files that are recorded together or not at all.
#[derive(Clone, Debug)]
pub struct FileGroup {
    pub kind: GroupKind,
    /// Sorted by path.
    pub nodes: Vec<Node>,
}

/// Whether it is named as a config or a script, which people edit and no trainer resumes from.
pub fn is_setup(path: &str) -> bool {
    let name = names::split(path).1;
    let extension = name.rsplit_once('.').map_or("", |(_, extension)| extension);
    ["py", "sh"].contains(&extension)
        || !numbers::has_word(name, &STATE_WORDS)
            && (SETUP_EXTENSIONS.contains(&extension) || numbers::has_word(name, &SETUP_WORDS))
}

/// Whether it is named as something that a trainer resumes from.
pub fn is_state(path: &RelPath) -> bool {
    numbers::has_word(path.file_name(), &STATE_WORDS) && !is_setup(path.as_str())
}

/// Whether it is such a file, holds no weights, and has a name that each save writes over.
pub fn is_fixed_state(node: &Node) -> bool {
    !has_digit(node.path.as_str()) && is_state(&node.path) && !files::is_weights(node) && !is_log(node)
}

/// The folder of its run does not count.
fn has_digit(path: &str) -> bool {
    let is_digit = |c: char| c.is_ascii_digit();
    let (folder, name) = names::split(path);
    name.contains(is_digit)
        || folder.contains(is_digit) && path[numbers::run_folder(path).len()..].contains(is_digit)
}

/// `name` is that of a group.
pub fn timing(name: &str, kind: GroupKind) -> Timing {
    let is_own = match kind {
        GroupKind::Database => false,
        _ if numbers::is_occasional(name) => true,
        GroupKind::Note => is_setup(name),
        GroupKind::Export => numbers::has_word(name, &EXPORT_WORDS) && !numbers::has_word(name, &STATE_WORDS),
    };
    if is_own { Timing::Own } else { Timing::WithSaves }
}

/// Whether a version from `new_ns` belongs to the save rather than the one from `old_ns`.
pub fn is_nearer(save: &Range<i64>, new_ns: i64, old_ns: i64) -> bool {
    let distance = |at_ns: i64| save.start.saturating_sub(at_ns).max(at_ns.saturating_sub(save.end)).max(0);
    distance(new_ns) < distance(old_ns)
}

/// Whether it is a note that reports on the run, such as `metrics.json`. The trainer may rewrite it at any step.
pub fn is_report(node: &Node) -> bool {
    let name = node.path.file_name();
    numbers::is_report(name)
        && !(files::is_weights(node) || files::is_media(node) || is_setup(name))
        && !has_digit(node.path.as_str())
}

/// Whether it is weights by its name too, and no mere data.
pub fn is_model(node: &Node) -> bool {
    files::is_weights(node) && numbers::may_be_save(node.path.as_str(), node.path.as_str(), Meaning::Unsaid)
}

/// Whether a file that a commit has would be in the group of that name.
pub fn is_in_group(path: &RelPath, name: &str) -> bool {
    path.is_at_or_inside(name) || database_of(path.as_str()) == Some(name) || set_of(path.as_str()) == name
}

/// One name for a file of weights, its other shards and their index.
fn set_of(path: &str) -> String {
    let (folder, name) = names::split(path.strip_suffix(".index.json").unwrap_or(path));
    let Some((start, end)) = name.split_once("-of-") else { return names::join(folder, name) };
    let is_count = |c: char| c.is_ascii_digit() || c == '-';
    names::join(folder, &format!("{}{}", start.trim_end_matches(is_count), end.trim_start_matches(is_count)))
}

/// What the other files show of one.
struct Neighbours<'a> {
    /// The folders that checkpoints lie in, at any depth.
    homes: BTreeSet<&'a str>,
    /// The names that have a number, by their folder and their kind.
    numbered: BTreeMap<(&'a str, String), BTreeSet<&'a str>>,
    files_in: BTreeMap<&'a str, usize>,
}

/// Each path that leads to this one, and then its own.
fn steps_to(path: &str) -> impl Iterator<Item = &str> {
    path.match_indices('/').map(move |(end, _)| &path[..end]).chain([path])
}

impl<'a> Neighbours<'a> {
    fn of(nodes: &[&'a Node], checkpoints: impl Iterator<Item = &'a str>) -> Self {
        let homes = checkpoints.flat_map(|name| steps_to(names::split(name).0)).collect();
        let mut found = Self { homes, numbered: BTreeMap::new(), files_in: BTreeMap::new() };
        for path in nodes.iter().map(|node| node.path.as_str()) {
            for (folder, name) in steps_to(path).map(names::split) {
                if name.contains(|c: char| c.is_ascii_digit()) {
                    found.numbered.entry((folder, family(name))).or_default().insert(name);
                }
            }
            *found.files_in.entry(found.outermost(path)).or_default() += 1;
        }
        found
    }

    /// The outermost folder around the file that holds no checkpoint and is no run's, or else the file.
    fn outermost<'p>(&self, path: &'p str) -> &'p str {
        let run = numbers::run_folder(path).len();
        steps_to(path).find(|step| step.len() > run && !self.homes.contains(step)).unwrap_or(path)
    }

    /// Whether it is one of many that pile up, such as each step's rollouts.
    fn is_data(&self, path: &str) -> bool {
        let outermost = self.outermost(path);
        let is_counted = |step: &str| {
            let (folder, name) = names::split(step);
            let has_kin = || self.numbered.get(&(folder, family(name))).is_some_and(|kin| kin.len() > 1);
            numbers::read(folder, name).is_some_and(|read| {
                read.meaning > Meaning::Unsaid || has_kin() && !numbers::has_word(name, &STATE_WORDS)
            })
        };
        let is_in_export = |step: &&str| step.len() > outermost.len() && numbers::is_occasional(outermost);
        let is_shard = |step: &&str| step.contains("-of-") || files::parse_shard(step).is_some();
        self.files_in.get(outermost).is_some_and(|count| *count > MOST_FILES_IN_A_FOLDER)
            || steps_to(path)
                .filter(|step| step.len() >= outermost.len() && !is_in_export(step) && !is_shard(step))
                .any(is_counted)
    }
}

pub fn is_log(node: &Node) -> bool {
    files::is_log(node)
        || files::only_grows(node) && node.stamp.size > MOST_TEXT_BYTES
        || node.path.as_str().split('/').any(|name| TRACKERS.contains(&name))
}

/// The run files among `nodes`, by the names of their groups. One that `was_recorded` stays a run file when others with
/// a number come to lie beside it.
pub fn groups<'a>(
    nodes: &[&'a Node],
    checkpoints: impl Iterator<Item = &'a str>,
    was_recorded: impl Fn(&RelPath) -> bool,
) -> BTreeMap<String, FileGroup> {
    let mut nodes: Vec<_> = nodes.iter().copied().filter(|node| !is_log(node)).collect();
    let around = Neighbours::of(&nodes, checkpoints);
    nodes.retain(|node| was_recorded(&node.path) || !around.is_data(node.path.as_str()));
    let is_weights = |node: &Node| files::is_weights(node) && database_of(node.path.as_str()).is_none();
    let sets: BTreeSet<_> =
        nodes.iter().filter(|node| is_weights(node)).map(|node| set_of(node.path.as_str())).collect();
    let exports: BTreeSet<_> = sets.iter().map(|set| around.outermost(set)).collect();
    let mut groups = BTreeMap::new();
    for node in nodes {
        let path = node.path.as_str();
        let (outermost, set) = (around.outermost(path), set_of(path));
        let (name, kind) = match database_of(path) {
            Some(_) if path.ends_with("-shm") => continue,
            Some(database) => (database, GroupKind::Database),
            None if outermost != path
                && (exports.contains(outermost) || numbers::is_occasional(outermost)) =>
            {
                (outermost, GroupKind::Export)
            }
            None if sets.contains(&set) => (set.as_str(), GroupKind::Export),
            None if files::is_media(node) => continue,
            None => (path, GroupKind::Note),
        };
        let group = groups.entry(name.to_owned()).or_insert_with(|| FileGroup { kind, nodes: Vec::new() });
        group.nodes.push(node.clone());
    }
    groups.values_mut().for_each(|group| group.nodes.sort_by(|a, b| a.path.cmp(&b.path)));
    groups
}

/// The groups that a commit's run files make.
pub fn groups_in(manifest: &Manifest) -> BTreeMap<String, FileGroup> {
    let leaves = manifest.run_files().filter(|entry| entry.content != Content::Directory);
    let nodes: Vec<_> = leaves.map(Entry::node).collect();
    groups(&Vec::from_iter(&nodes), [manifest.name.as_str()].into_iter(), |_| true)
}

pub fn with_plain_copies(manifest: &Manifest) -> BTreeSet<RelPath> {
    let groups = groups_in(manifest).into_values().filter(FileGroup::has_plain_copies);
    groups.flat_map(|group| group.nodes).map(|node| node.path).collect()
}

impl FileGroup {
    /// The files of an export that have a number, and of which other nodes may so hold the rest.
    pub fn shards(&self) -> impl Iterator<Item = &Node> {
        let is_shard = |node: &&Node| node.path.file_name().contains(|c: char| c.is_ascii_digit());
        files::weights(&self.nodes).filter(move |node| self.kind == GroupKind::Export && is_shard(node))
    }

    /// Whether its names say how many shards there are, and it has them all.
    pub fn has_all_shards(&self) -> bool {
        let shards: Vec<_> = self.shards().collect();
        shards.iter().all(|node| node.path.file_name().contains("-of-"))
            && contradictions::missing_shard(&shards, &shards).is_none()
    }

    /// Whether it is a folder that is named as an export, and has yet to get its weights.
    pub fn lacks_weights(&self) -> bool {
        self.kind == GroupKind::Export && !files::holds_weights(&self.nodes)
    }

    /// Whether all of it is named as something that a trainer resumes from.
    pub fn is_state(&self) -> bool {
        self.nodes.iter().all(|node| is_state(&node.path))
    }

    /// Whether the side files are to leave it out, since its plain keys follow the newest commit.
    pub fn has_plain_copies(&self) -> bool {
        self.kind != GroupKind::Note
    }

    pub fn files(&self) -> impl Iterator<Item = &Node> {
        self.nodes.iter().filter(|node| !matches!(node.kind, NodeKind::Symlink(_)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::node::Stamp;

    fn sorted(paths: &[&str], checkpoint: &str) -> Vec<(String, GroupKind, usize)> {
        let stamp = Stamp { size: 10, ..Stamp::default() };
        let node = |path: &&str| Node::new(RelPath::new(*path).unwrap(), NodeKind::File, 0o644, stamp);
        let nodes: Vec<_> = paths.iter().map(node).collect();
        let groups = groups(&Vec::from_iter(&nodes), [checkpoint].into_iter(), |_| false);
        groups.into_iter().map(|(name, group)| (name, group.kind, group.nodes.len())).collect()
    }

    #[test]
    fn an_export_is_one_group_and_logs_and_numbered_data_are_in_none() {
        use GroupKind::*;
        let paths = [
            "cursor_0.json",
            "cursor_1.json",
            "llama-7b/config.json",
            "llama-7b/unet/model.safetensors",
            "loss.png",
            "model-00001-of-00002.safetensors",
            "model-00002-of-00002.safetensors",
            "model.safetensors.index.json",
            "rollouts/step_5/a.npy",
            "study.db",
            "study.db-shm",
            "study.db-wal",
            "trace-1.json",
            "trace-2.json",
            "train.log",
            "wandb/run-a/config.yaml",
        ];
        let expected = [
            ("cursor_0.json", Note, 1),
            ("cursor_1.json", Note, 1),
            ("llama-7b", Export, 2),
            ("model.safetensors", Export, 3),
            ("study.db", Database, 2),
        ];
        assert_eq!(
            sorted(&paths, "checkpoint-5"),
            expected.map(|(name, kind, count)| (name.into(), kind, count))
        );
    }

    #[test]
    fn a_folder_that_holds_checkpoints_is_no_export() {
        let found = sorted(&["out/cursor.json", "out/final/model.pt"], "out/checkpoint-5");
        assert_eq!(
            found,
            [("out/cursor.json".into(), GroupKind::Note, 1), ("out/final".into(), GroupKind::Export, 1)]
        );
    }

    #[test]
    fn state_goes_with_saves_whatever_its_extension() {
        for name in ["data_cursor.json", "progress.yaml", "metrics.json"] {
            assert_eq!(timing(name, GroupKind::Note), Timing::WithSaves, "{name}");
        }
        for name in ["config.yaml", "train.py", "args.json", "best_metric.json"] {
            assert_eq!(timing(name, GroupKind::Note), Timing::Own, "{name}");
        }
        assert_eq!(timing("ema_model.pt", GroupKind::Export), Timing::WithSaves);
    }
}
