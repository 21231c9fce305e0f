//! Decides which links out of the directory are followed: those that put checkpoints or an export on another disk, as on a
//! cluster's scratch space. A link to a dataset or a pretrained model is not, and neither is one to another user's files.

use std::fs::{self, Metadata};
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use crate::model::name_pattern::{EPOCH_WORDS, SAVE_WORDS, STEP_WORDS, is_among};

const FOLDER_WORDS: [&str; 7] = ["out", "output", "outputs", "save", "saves", "saved", "scratch"];
const EXPORT_WORDS: [&str; 6] = ["best", "final", "last", "latest", "export", "merged"];
const INPUT_WORDS: [&str; 8] =
    ["init", "initial", "base", "pretrained", "teacher", "ref", "reference", "resume"];

/// What was written this long before a link to it was made is an input. No save takes longer.
const RECENT_SECONDS: i64 = 3600;
/// A folder of checkpoints shows one among its first entries.
const SAMPLED_ENTRIES: usize = 256;

fn words(name: &str) -> impl Iterator<Item = String> {
    name.split(|c: char| !c.is_ascii_alphabetic()).map(str::to_ascii_lowercase)
}

fn has_word(name: &str, among: &[&str]) -> bool {
    words(name).any(|word| is_among(&word, among))
}

fn is_numbered_save(name: &str) -> bool {
    let has_save_word =
        [&SAVE_WORDS[..], &STEP_WORDS, &EPOCH_WORDS].iter().any(|words| has_word(name, words));
    has_save_word && name.contains(|c: char| c.is_ascii_digit())
}

fn name_of(path: &Path) -> &str {
    path.file_name().and_then(|name| name.to_str()).unwrap_or_default()
}

/// What the link leads to, if that is its maker's own. We may run as root, and must not read for the trainer what it may not.
pub fn own_target(path: &Path, link: &Metadata) -> Option<Metadata> {
    fs::metadata(path)
        .ok()
        .filter(|target| link.is_symlink() && (target.uid() == link.uid() || link.uid() == 0))
}

/// The folder that the link leads to, if checkpoints are saved in it. `link` is the link's own metadata.
pub fn folder_of_saves(path: &Path, link: &Metadata) -> Option<Metadata> {
    let (name, target) = (name_of(path), own_target(path, link).filter(Metadata::is_dir)?);
    if is_numbered_save(name) || has_word(name, &INPUT_WORDS) {
        return None;
    }
    let entries: Vec<_> = fs::read_dir(path).ok()?.flatten().take(SAMPLED_ENTRIES).collect();
    let is_new = |entry: &fs::DirEntry| entry.metadata().is_ok_and(|save| save.ctime() >= link.mtime());
    let mut saves =
        entries.iter().filter(|entry| entry.file_name().to_str().is_some_and(is_numbered_save)).peekable();
    let is_named = has_word(name, &SAVE_WORDS) || has_word(name, &FOLDER_WORDS);
    let holds_saves = match is_named {
        true => entries.is_empty() || saves.peek().is_some() || target.mtime() >= link.mtime(),
        false => saves.any(|save| is_new(save) && !has_word(name, &["data", "dataset", "datasets", "cache"])),
    };
    holds_saves.then_some(target)
}

/// What the link leads to, if it is to count as lying in the directory `root`.
pub fn followed(root: &Path, path: &Path, link: &Metadata) -> Option<Metadata> {
    let (name, target) =
        (name_of(path), own_target(path, link).filter(|target| target.is_file() || target.is_dir())?);
    if fs::canonicalize(path.parent()?).ok()?.starts_with(fs::canonicalize(path).ok()?)
        || fs::canonicalize(root).ok()?.starts_with(fs::canonicalize(path).ok()?)
    {
        return None;
    }
    let is_in_save = path
        .parent()?
        .strip_prefix(root)
        .ok()?
        .iter()
        .any(|name| name.to_str().is_some_and(is_numbered_save));
    let is_recent = target.mtime() >= link.mtime().saturating_sub(RECENT_SECONDS);
    let is_saved = is_numbered_save(name) || is_recent && (is_in_save || has_word(name, &EXPORT_WORDS));
    if is_saved && !has_word(name, &INPUT_WORDS) { Some(target) } else { folder_of_saves(path, link) }
}
