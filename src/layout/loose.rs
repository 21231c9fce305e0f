//! Files beside the checkpoints that a restore must not lose: a pointer that the user's own code keeps, and
//! weights that are exported at the end. Neither decides whether a checkpoint is complete.

use std::collections::BTreeSet;

use super::{Checkpoint, Scene, StateFile, Status, Survey, files, units};
use crate::config::description::Description;
use crate::error::Result;
use crate::model::keys;
use crate::model::limits::PATH_BYTES;
use crate::model::node::{Node, NodeKind};
use crate::model::text;

/// Gives each checkpoint its own version of any `latest` or `last` that names one beside it.
pub async fn take_pointers(
    scene: Scene<'_>,
    description: &Description,
    checkpoints: &mut [Checkpoint],
) -> Result<()> {
    let folders: BTreeSet<_> = checkpoints.iter().map(|c| units::split(&c.name).0.to_owned()).collect();
    let may_point = |node: &&Node| {
        let (folder, name) = units::split(node.path.as_str());
        ["latest", "last"].iter().any(|word| name.contains(word))
            && node.stamp.size <= PATH_BYTES as u64
            && !name.contains("tmp")
            && description.pointer.as_deref() != Some(name)
            && folders.contains(folder)
    };
    for node in scene.tree.nodes().iter().filter(may_point).collect::<Vec<_>>() {
        let written = match &node.kind {
            NodeKind::Symlink(target) => target.clone(),
            NodeKind::File => text::decode(&scene.tree.read(node).await?).unwrap_or_default(),
            _ => continue,
        };
        let (folder, word) =
            (units::split(node.path.as_str()).0, units::split(written.trim().trim_end_matches('/')).1);
        let Some((before, after)) = written.rsplit_once(word).filter(|_| !word.is_empty()) else { continue };
        let mut beside: Vec<_> =
            checkpoints.iter_mut().filter(|c| units::split(&c.name).0 == folder).collect();
        let by_name = beside.iter().any(|c| units::split(&c.name).1 == word);
        if !by_name && !beside.iter().any(|c| c.step.is_some() && c.step == word.parse().ok()) {
            continue;
        }
        for checkpoint in &mut beside {
            let own = if by_name {
                Some(units::split(&checkpoint.name).1.into())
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

/// Once no more is to come, what was written after the last checkpoint goes with it, if there are weights among that.
pub async fn take_exports(scene: Scene<'_>, survey: &mut Survey) -> Result<()> {
    let Some(current) = survey.current().filter(|c| c.layout.description().is_some() && c.step.is_some())
    else {
        return Ok(());
    };
    if !scene.rules.is_final && !scene.rules.is_once {
        return Ok(());
    }
    let claimed = |c: &'_ Checkpoint| {
        c.members.iter().map(|node| node.path.clone()).chain(c.debris.clone()).collect::<Vec<_>>()
    };
    let taken: BTreeSet<_> =
        survey.checkpoints.iter().flat_map(claimed).chain(survey.pointers().cloned()).collect();
    let saved = current.written().end;
    let is_later = |node: &&Node| {
        node.is_file()
            && node.stamp.mtime_ns >= saved
            && !files::is_log(node)
            && !taken.contains(&node.path)
            && !keys::is_reserved(&node.path)
    };
    let mut later: Vec<_> = scene.tree.nodes().iter().filter(is_later).collect();
    let torn: BTreeSet<_> =
        scene.flaws(later.clone()).await?.into_iter().map(|flaw| &flaw.node.path).collect();
    later.retain(|node| !torn.contains(&node.path));
    let folders: BTreeSet<_> = later
        .iter()
        .filter(|node| files::is_weights(node))
        .map(|node| units::split(node.path.as_str()).0)
        .collect();
    later.retain(|node| folders.contains(units::split(node.path.as_str()).0));
    if let Some(current) = survey.checkpoints.iter_mut().find(|c| c.status == Status::Current) {
        current.share(later);
    }
    Ok(())
}
