//! A pointer that the user's own code keeps beside the checkpoints. It travels, and never holds one back.

use std::collections::BTreeMap;

use super::checkpoint::{Checkpoint, StateFile};
use super::context::SurveyContext;
use super::{names, numbers};
use crate::error::Result;
use crate::model::habits::PointerText;
use crate::model::limits::PATH_BYTES;
use crate::model::name_pattern::pattern;
use crate::model::node::{Node, NodeKind, Stamp};
use crate::model::path::RelPath;
use crate::model::text;

pub const WORDS: [&str; 4] = ["latest", "last", "current", "newest"];
/// What Linux gives every link.
const LINK_MODE: u32 = 0o777;

pub struct OwnPointer {
    pub node: Node,
    /// It is being replaced, and is read as it last was.
    is_recalled: bool,
    /// The step of the save that it names, if that is there.
    pub step: Option<u64>,
    /// The folder of the saves that it names.
    folder: String,
    written: String,
    /// Where the name or the step stands in that text.
    word: std::ops::Range<usize>,
    holds_name: bool,
}

pub fn may_point(node: &Node) -> bool {
    let name = node.path.file_name().to_ascii_lowercase();
    node.stamp.size <= PATH_BYTES as u64
        && WORDS.iter().any(|word| name.contains(word))
        && !name.contains("tmp")
}

/// A link may be there before the saves that it names are known as such, and gone at the look that knows them.
pub fn note_links(context: SurveyContext) {
    let links = context.tree.nodes().iter().filter_map(|node| match &node.kind {
        NodeKind::Symlink(target) if may_point(node) => {
            Some((node.path.clone(), PointerText::Link(target.clone())))
        }
        _ => None,
    });
    context.memory.lock().pointers.extend(links);
}

/// The files and links that name one of the `saves`, or one like them that is still to come. `described` is the
/// trainer's own pointer, which is judged elsewhere.
pub async fn find(
    context: SurveyContext<'_>,
    described: Option<&str>,
    saves: &[(&str, Option<u64>)],
) -> Result<Vec<OwnPointer>> {
    let may_point = |node: &&Node| may_point(node) && described != Some(node.path.file_name());
    let mut folders: Vec<_> = saves.iter().map(|(name, _)| names::split(name).0).collect();
    folders.dedup();
    let committed = context.ledger.held.iter().flat_map(|held| held.habits.pointers.clone());
    let known: BTreeMap<_, _> = committed.chain(context.memory.lock().pointers.clone()).collect();
    let mut pointers = Vec::new();
    for folder in folders {
        let is_here = |path: &RelPath| names::split(path.as_str()).0 == folder;
        let nodes = context.tree.inside(folder).iter().filter(|node| is_here(&node.path)).filter(may_point);
        for node in nodes.collect::<Vec<_>>() {
            let (written, is_recalled) = match (&node.kind, known.get(&node.path)) {
                (NodeKind::Symlink(target), _) => (target.clone(), false),
                (NodeKind::File, Some(PointerText::File(last))) if node.stamp.size == 0 => {
                    (last.clone(), true)
                }
                (NodeKind::File, _) => {
                    (text::decode(&context.tree.read(node).await?).unwrap_or_default(), false)
                }
                _ => continue,
            };
            pointers.extend(read(node.clone(), written, is_recalled, saves));
        }
        for (path, last) in known.iter().filter(|(path, _)| {
            is_here(path) && described != Some(path.file_name()) && context.tree.node(path.as_str()).is_none()
        }) {
            if let PointerText::Link(target) = last {
                let link =
                    Node::new(path.clone(), NodeKind::Symlink(target.clone()), LINK_MODE, Stamp::default());
                pointers.extend(read(link, target.clone(), true, saves));
            }
        }
    }
    let texts =
        pointers.iter().map(|pointer| (pointer.node.path.clone(), pointer.holding(pointer.written.clone())));
    context.memory.lock().pointers.extend(texts);
    Ok(pointers)
}

impl OwnPointer {
    fn holding(&self, text: String) -> PointerText {
        if self.node.is_file() { PointerText::File(text) } else { PointerText::Link(text) }
    }
}

/// A pointer may hold a whole path, as the trainer sees it.
pub fn last_name(written: &str) -> &str {
    names::split(written.trim().trim_end_matches('/')).1
}

fn read(node: Node, written: String, is_recalled: bool, saves: &[(&str, Option<u64>)]) -> Option<OwnPointer> {
    let path = node.path.clone();
    let folder = names::split(path.as_str()).0;
    let word = last_name(&written);
    let start = written.rfind(word).filter(|_| !word.is_empty())?;
    let beside = || {
        saves
            .iter()
            .filter(|(name, _)| names::split(name).0 == folder)
            .map(|(name, step)| (names::split(name).1, *step))
    };
    let number = word.parse::<u64>().ok();
    let named = beside()
        .find(|(name, _)| *name == word)
        .or_else(|| beside().find(|(_, step)| number.is_some() && *step == number));
    let holds_name = beside().any(|(name, _)| {
        name == word || numbers::read(folder, word).is_some() && pattern(name) == pattern(word)
    });
    let is_ahead = number.is_some() && beside().all(|(_, step)| step.is_some() && step < number);
    (named.is_some() || holds_name || is_ahead || is_recalled && number.is_some()).then(|| OwnPointer {
        node,
        is_recalled,
        step: named.and_then(|(_, step)| step).filter(|_| !is_recalled),
        folder: folder.into(),
        word: start..start + word.len(),
        holds_name,
        written: written.clone(),
    })
}

/// What a pointer that `named` one save holds for the save with the file `like`. The file that it names may be on another node.
fn renumbered(named: &str, like: &str) -> String {
    let is_digit = |run: &&[u8]| run.first().is_some_and(u8::is_ascii_digit);
    let runs = |name| str::as_bytes(name).chunk_by(|a, b| a.is_ascii_digit() == b.is_ascii_digit());
    let step_of = |name| {
        let step = *numbers::read("", name)?.values.last()?;
        let mut numbers = runs(name).filter(is_digit).filter_map(|run| str::from_utf8(run).ok());
        numbers.find(|digits| digits.parse() == Ok(step))
    };
    match step_of(named).zip(step_of(like)).filter(|_| pattern(named) != pattern(like)) {
        Some((old, new)) => named.replacen(old, new, 1),
        None => like.into(),
    }
}

/// Gives each checkpoint its own version of each pointer.
pub fn give(pointers: &[OwnPointer], checkpoints: &mut [Checkpoint]) {
    for pointer @ OwnPointer { node, written, word, .. } in pointers {
        for checkpoint in
            checkpoints.iter_mut().filter(|checkpoint| names::split(&checkpoint.name).0 == pointer.folder)
        {
            let own = if pointer.holds_name && pointer.step.is_some() && pointer.step == checkpoint.step {
                Some(written[word.clone()].to_owned())
            } else if pointer.holds_name {
                // It may name any of the files that a save has side by side.
                let beside = checkpoint.own_files().map(|node| names::split(node.path.as_str()));
                let mut alike = beside.filter(|(folder, name)| {
                    *folder == pointer.folder && pattern(name) == pattern(&written[word.clone()])
                });
                let name = alike.next().map_or(names::split(&checkpoint.name).1, |(_, name)| name);
                Some(renumbered(&written[word.clone()], name))
            } else {
                checkpoint.step.map(|step| step.to_string())
            };
            let Some(own) = own.map(|own| format!("{}{own}{}", &written[..word.start], &written[word.end..]))
            else {
                continue;
            };
            let is_right = own == *written && !pointer.is_recalled;
            // The user may have turned it back, to resume from an earlier save.
            let is_chosen = pointer.step.is_some()
                && pointer.step < checkpoint.step
                && node.written_ns > checkpoint.written().end;
            checkpoint.is_mispointed |= !is_right && !is_chosen;
            checkpoint.habits.pointers.insert(node.path.clone(), pointer.holding(own.clone()));
            match node.kind {
                NodeKind::File => checkpoint.state.push(StateFile { node: node.clone(), bytes: own.into() }),
                _ if is_right => checkpoint.share(vec![node]),
                _ => checkpoint.stand_in = Some(Node { kind: NodeKind::Symlink(own), ..node.clone() }),
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pointer_to_a_file_on_another_node_keeps_its_name_and_takes_the_step() {
        assert_eq!(renumbered("model_step_9_rank0.pt", "optim_step_10_rank1.pt"), "model_step_10_rank0.pt");
        assert_eq!(renumbered("model_step_0009.pt", "optim_step_0010.pt"), "model_step_0010.pt");
        assert_eq!(renumbered("model_step_9.pt", "model_step_10.pt"), "model_step_10.pt");
    }
}
