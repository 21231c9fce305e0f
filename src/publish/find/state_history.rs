//! Remembers the small files of state, such as a data cursor, as they were around each write of weights. A save that is
//! recognised late, or a file that proves late to be a run file, then still finds the version of that save.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::versions::{self, Taker, Version, Versions};
use crate::layout::run_files::{self, FileGroup, GroupKind};
use crate::layout::{Tree, files};
use crate::model::node::Node;

/// Together these bound the memory at 16 MiB. A trainer has a few such files, each of some hundred bytes.
const MOST_BYTES: u64 = 64 * 1024;
const MOST_FILES: usize = 16;
const MOST_VERSIONS: usize = 16;

#[derive(Default)]
pub struct StateHistory {
    present: BTreeMap<String, Versions>,
    /// Oldest first, up to the present one.
    kept: BTreeMap<String, Vec<Arc<Version>>>,
}

impl StateHistory {
    pub async fn update(&mut self, taker: Taker<'_>) {
        let nodes = taker.tree.nodes();
        let is_tracked =
            |node: &&Node| node.is_file() && node.stamp.size <= MOST_BYTES && run_files::is_fixed_state(node);
        let group = |node: &Node| {
            (node.path.as_str().to_owned(), FileGroup { kind: GroupKind::Note, nodes: vec![node.clone()] })
        };
        let groups = nodes.iter().filter(is_tracked).take(MOST_FILES).map(group).collect();
        versions::refresh(&mut self.present, groups, taker).await;
        self.kept.retain(|name, _| self.present.contains_key(name));
        for (name, whole) in self.present.iter().filter_map(|(name, now)| Some((name, now.whole.as_ref()?))) {
            let kept = self.kept.entry(name.clone()).or_default();
            let is_new = kept.pop_if(|last| last.group.nodes == whole.group.nodes).is_none();
            // A version is the last before some weights or the first after them, or else it belongs to no save.
            if let (true, [.., before, _, after]) = (is_new, &kept[..]) {
                let around = before.written_ns..=after.written_ns;
                if !nodes.iter().any(|node| around.contains(&node.written_ns) && files::is_saved(node)) {
                    kept.remove(kept.len() - 2);
                }
            }
            kept.push(whole.clone());
            kept.drain(..kept.len().saturating_sub(MOST_VERSIONS));
        }
    }

    /// The version that the file had at that time, and the later ones. Empty if that version was not seen.
    pub fn since(&self, name: &str, at_ns: i64) -> &[Arc<Version>] {
        let kept = self.kept.get(name).map_or(&[][..], Vec::as_slice);
        kept.iter().rposition(|version| version.written_ns <= at_ns).map_or(&[], |index| &kept[index..])
    }
}
