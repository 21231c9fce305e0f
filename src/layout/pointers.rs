//! A pointer that the user's own code keeps beside the checkpoints. It travels, and never decides whether
//! one is complete.

use std::collections::BTreeSet;

use super::checkpoint::{Checkpoint, StateFile};
use super::context::SurveyContext;
use super::names;
use crate::config::description::Description;
use crate::error::Result;
use crate::model::limits::PATH_BYTES;
use crate::model::node::{Node, NodeKind};
use crate::model::text;

/// Gives each checkpoint its own version of any `latest` or `last` that names one beside it.
pub async fn take_pointers(
    context: SurveyContext<'_>,
    description: &Description,
    checkpoints: &mut [Checkpoint],
) -> Result<()> {
    let folders: BTreeSet<_> = checkpoints.iter().map(|c| names::split(&c.name).0.to_owned()).collect();
    let may_point = |node: &&Node| {
        let (folder, name) = names::split(node.path.as_str());
        ["latest", "last"].iter().any(|word| name.contains(word))
            && node.stamp.size <= PATH_BYTES as u64
            && !name.contains("tmp")
            && description.pointer.as_deref() != Some(name)
            && folders.contains(folder)
    };
    for node in context.tree.nodes().iter().filter(may_point).collect::<Vec<_>>() {
        let written = match &node.kind {
            NodeKind::Symlink(target) => target.clone(),
            NodeKind::File => text::decode(&context.tree.read(node).await?).unwrap_or_default(),
            _ => continue,
        };
        let (folder, word) =
            (names::split(node.path.as_str()).0, names::split(written.trim().trim_end_matches('/')).1);
        let Some((before, after)) = written.rsplit_once(word).filter(|_| !word.is_empty()) else { continue };
        let mut beside: Vec<_> =
            checkpoints.iter_mut().filter(|c| names::split(&c.name).0 == folder).collect();
        let by_name = beside.iter().any(|c| names::split(&c.name).1 == word);
        if !by_name && !beside.iter().any(|c| c.step.is_some() && c.step == word.parse().ok()) {
            continue;
        }
        for checkpoint in &mut beside {
            let own = if by_name {
                Some(names::split(&checkpoint.name).1.into())
            } else {
                checkpoint.step.map(|step| step.to_string())
            };
            let Some(own) = own.map(|own| format!("{before}{own}{after}")) else { continue };
            match node.kind {
                NodeKind::File => checkpoint.state.push(StateFile { node: node.clone(), bytes: own.into() }),
                _ if own == written => checkpoint.share(vec![node]),
                _ => checkpoint.stand_in = Some(Node { kind: NodeKind::Symlink(own), ..node.clone() }),
            }
        }
    }
    Ok(())
}
