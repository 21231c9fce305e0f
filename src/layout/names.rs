//! What the name of a file or a folder says by itself.

use crate::model::node::Node;

/// A path's folder, which is empty at the top, and its last name.
pub fn split(path: &str) -> (&str, &str) {
    path.rsplit_once('/').unwrap_or(("", path))
}

pub fn join(folder: &str, name: &str) -> String {
    if folder.is_empty() { name.into() } else { format!("{folder}/{name}") }
}

pub fn stem(name: &str) -> &str {
    let is_extension = |extension: &str| extension.bytes().all(|byte| byte.is_ascii_alphabetic());
    name.rsplit_once('.').filter(|(_, extension)| is_extension(extension)).map_or(name, |(stem, _)| stem)
}

/// A member's path as patterns see it: from the checkpoint's folder, or else its last name.
pub fn relative<'p>(name: &str, path: &'p str) -> &'p str {
    path.strip_prefix(name).and_then(|rest| rest.strip_prefix('/')).unwrap_or_else(|| split(path).1)
}

pub fn is_draft(node: &Node) -> bool {
    let name = node.path.file_name();
    name.starts_with(".tmp") || [".tmp", ".partial", ".__lock"].iter().any(|end| name.ends_with(end))
}

/// A run of this many hex digits is a random name, as of Orbax's data files.
const RANDOM_NAME: usize = 16;

/// A name with its numbers left out, so that `rng_state_1.pth` and `rng_state.pth` are of a kind.
pub fn family(name: &str) -> String {
    let is_random =
        |word: &str| word.len() >= RANDOM_NAME && word.bytes().all(|byte| byte.is_ascii_hexdigit());
    let mut family = String::new();
    for word in name.split_inclusive(|c: char| !c.is_ascii_alphanumeric()) {
        if is_random(word.trim_end_matches(|c: char| !c.is_ascii_alphanumeric())) {
            family.push('*');
        } else {
            family.extend(word.chars().filter(|c| !c.is_ascii_digit() && !matches!(c, '_' | '-')));
        }
    }
    family
}

/// The name that `text` starts with, and its number: `7_Step-700.ckpt` or `model.ckpt-7`.
pub fn parse_coach(text: &str) -> Option<(&str, u64)> {
    fn digits(text: &str) -> &str {
        &text[..text.bytes().take_while(u8::is_ascii_digit).count()]
    }
    let stem = &text[..text.find(".ckpt")? + ".ckpt".len()];
    let trailing = text[stem.len()..].strip_prefix('-').map_or("", digits);
    if stem.starts_with('.') || stem.contains(|c: char| c == '/' || c.is_control()) {
        return None;
    }
    match (digits(stem), trailing) {
        (leading, "") if stem.len() > leading.len() + ".ckpt".len() => Some((stem, leading.parse().ok()?)),
        (_, trailing) => Some((text.get(..stem.len() + 1 + trailing.len())?, trailing.parse().ok()?)),
    }
}

/// Whether a name is of the form that only these trainers use.
pub fn is_coach_step(path: &str) -> bool {
    parse_coach(path).is_some_and(|(name, _)| name.contains("_Step-"))
}

/// DeepRacer's `model_7.pb` goes with checkpoint 7.
pub fn frozen_graph_number(path: &str) -> Option<u64> {
    let number = path.strip_prefix("model_")?.strip_suffix(".pb")?;
    number.parse().ok().filter(|_| number.bytes().all(|byte| byte.is_ascii_digit()))
}
