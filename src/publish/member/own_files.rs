//! The run files of a node that does not lead. Its small state files, such as a data cursor, go into the commit as its own
//! versions.

use std::collections::BTreeMap;
use std::sync::Arc;

use crate::config::SideFiles;
use crate::disk::blocking;
use crate::disk::open_file::OpenFile;
use crate::error::{Kind, Result, Tolerate};
use crate::install::Selection;
use crate::layout::run_files::{self, FileGroup, GroupKind, Timing};
use crate::layout::{self, Layout, LocalTree, ReservedPaths, Tree, files};
use crate::model::node::Node;
use crate::model::path::RelPath;
use crate::publish::setup::Setup;

/// Each note is in a report, and then in the manifest once for each node.
const MOST_NOTES: usize = 16;
const NOTE_BYTES: u64 = 1024 * 1024;

pub type OwnNotes = BTreeMap<RelPath, (Node, Arc<OpenFile>)>;

/// `tree` has what was written since the barrier, and `name` is that of a checkpoint.
pub fn groups(
    setup: &Setup,
    tree: &LocalTree,
    layout: Option<Layout>,
    name: &str,
) -> BTreeMap<String, FileGroup> {
    let mut reserved = layout.into_iter().fold(ReservedPaths::default(), ReservedPaths::with);
    reserved.add_name(name);
    reserved.add_ledger(&setup.state.ledger());
    let selection = Selection::of(setup.settings());
    let is_beside = |node: &&Node| {
        setup.settings().side_files != SideFiles::Off
            && node.is_file()
            && files::may_travel_alone(node)
            && selection.wants(&node.path)
            && !reserved.holds(&node.path)
    };
    run_files::groups(&Vec::from_iter(tree.nodes().iter().filter(is_beside)), [name].into_iter(), |_| false)
}

/// Brings `notes` up to the directory, where a version there was written nearer to the share's `span` than the one held.
pub async fn take_notes(
    setup: &Setup,
    tree: &LocalTree,
    share: &layout::Checkpoint,
    notes: &mut OwnNotes,
) -> Result<()> {
    let saved = share.written();
    let mut groups = groups(setup, tree, Some(share.layout), &share.name);
    groups.retain(|name, group| {
        let is_state = group.nodes.iter().all(|node| run_files::is_state(&node.path));
        (group.kind == GroupKind::Note || group.kind == GroupKind::Export && is_state)
            && run_files::timing(name, group.kind) == Timing::WithSaves
    });
    let nodes = groups.into_values().flat_map(|group| group.nodes);
    let is_note = |node: &Node| {
        node.stamp.size <= NOTE_BYTES && share.member(&node.path).is_none() && !layout::may_point(node)
    };
    for node in nodes.filter(is_note).take(MOST_NOTES) {
        let held_ns = notes.get(&node.path).map(|(held, _)| held.written_ns);
        if held_ns.is_none_or(|held_ns| run_files::is_nearer(&saved, node.written_ns, held_ns)) {
            let (root, path, stamp) =
                (setup.state.dir.clone(), node.path.under(&setup.state.dir), node.stamp);
            let read = blocking(move || {
                let file = OpenFile::open(&path, stamp)?.inside(&root)?;
                file.check_closed().and_then(|()| file.in_memory())
            });
            notes.extend(
                read.await.tolerate(Kind::Changed)?.map(|file| (node.path.clone(), (node, Arc::new(file)))),
            );
        }
    }
    Ok(())
}
