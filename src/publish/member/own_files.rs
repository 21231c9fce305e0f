//! The run files of a node that does not lead. Its small state files, such as a data cursor, go into the commit as its own
//! versions. A call comes some time after the save, so the versions from around each save are kept until then.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use parking_lot::Mutex;
use tokio::time::{Instant, sleep};
use tokio_util::task::AbortOnDropHandle;
use tracing::Instrument;

use crate::config::SideFiles;
use crate::disk::open_file::OpenFile;
use crate::disk::watch::Hints;
use crate::disk::{self, blocking};
use crate::error::{Kind, Result, Tolerate};
use crate::install::Selection;
use crate::layout::run_files::{self, FileGroup, GroupKind, Timing};
use crate::layout::{self, Layout, LocalTree, ReservedPaths, Tree, family, files};
use crate::model::node::Node;
use crate::model::path::RelPath;
use crate::publish::find::share;
use crate::publish::setup::Setup;

/// Each note is in a report, and then in the manifest once for each node.
const MOST_NOTES: usize = 16;
/// Two for each save, and a leader that is more than three saves behind passes the first over.
const MOST_VERSIONS: usize = 8;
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

struct Kept {
    node: Node,
    file: Arc<OpenFile>,
    /// When weights had last been written by the time that it was read.
    weights_ns: Option<i64>,
}

/// By path: the latest version, and the last before and the first after each write to weights. The oldest come first.
#[derive(Clone, Default)]
pub struct NoteHistory(Arc<Mutex<BTreeMap<RelPath, Vec<Kept>>>>);

impl NoteHistory {
    /// Looks at each file event, until the handle is dropped.
    pub fn watch(&self, setup: &Setup) -> AbortOnDropHandle<()> {
        let (history, setup) = (self.clone(), setup.clone());
        let watch = async move {
            let mut hints = Hints::new(&setup.state.dir, &setup.state.path);
            loop {
                disk::in_place(|| hints.follow_directory(false));
                hints.next().await;
                let started = Instant::now();
                let noted =
                    async { history.note(&setup, &share::written_since_barrier(&setup.state).await?).await };
                // The periodic scan reports what is wrong with the directory.
                noted.await.unwrap_or_else(|error| tracing::debug!("{error}"));
                // A large directory is scanned at most half the time.
                sleep(started.elapsed()).await;
            }
        };
        AbortOnDropHandle::new(tokio::spawn(watch.in_current_span()))
    }

    /// `tree` has what was written since the barrier.
    pub async fn note(&self, setup: &Setup, tree: &LocalTree) -> Result<()> {
        let nodes = notes_in(groups(setup, tree, None, ""));
        let weights = files::weights(tree.nodes()).filter(|node| !nodes.contains(node));
        let weights_ns = weights.map(|node| node.written_ns).max();
        self.0.lock().retain(|path, _| tree.node(path.as_str()).is_some());
        for node in nodes {
            if self
                .0
                .lock()
                .get(&node.path)
                .and_then(|kept| kept.last())
                .is_some_and(|last| last.node == node)
            {
                continue;
            }
            let (root, path, stamp) =
                (setup.state.dir.clone(), node.path.under(&setup.state.dir), node.stamp);
            let read = blocking(move || {
                let file = OpenFile::open(&path, stamp)?.inside(&root)?;
                file.check_closed().and_then(|()| file.in_memory())
            });
            if let Some(file) = read.await.tolerate(Kind::Changed)? {
                let mut history = self.0.lock();
                keep(
                    history.entry(node.path.clone()).or_default(),
                    Kept { node, file: Arc::new(file), weights_ns },
                );
            }
        }
        Ok(())
    }

    /// Brings `notes` up to the versions that were written nearest to the share.
    pub fn choose(&self, setup: &Setup, tree: &LocalTree, share: &layout::Checkpoint, notes: &mut OwnNotes) {
        let (saved, history) = (share.written(), self.0.lock());
        let beside = notes_in(groups(setup, tree, Some(share.layout), &share.name));
        // A file that is named like one of the share's is another save's.
        let kinds: BTreeSet<_> = share.files().map(|node| family(node.path.as_str())).collect();
        let beside = beside.iter().filter(|node| !kinds.contains(&family(node.path.as_str())));
        for Kept { node, file, .. } in beside.filter_map(|node| history.get(&node.path)).flatten() {
            let is_nearer = |(held, _): &(Node, _)| {
                node.written_ns <= saved.end && node.written_ns > held.written_ns
                    || run_files::is_nearer(&saved, node.written_ns, held.written_ns)
            };
            if notes.get(&node.path).is_none_or(is_nearer) {
                notes.insert(node.path.clone(), (node.clone(), file.clone()));
            }
        }
    }
}

fn notes_in(mut groups: BTreeMap<String, FileGroup>) -> Vec<Node> {
    groups.retain(|name, group| {
        (group.kind == GroupKind::Note || group.kind == GroupKind::Export && group.is_state())
            && run_files::timing(name, group.kind) == Timing::WithSaves
    });
    let nodes = groups.into_values().flat_map(|group| group.nodes);
    nodes.filter(|node| node.stamp.size <= NOTE_BYTES && !layout::may_point(node)).take(MOST_NOTES).collect()
}

fn keep(versions: &mut Vec<Kept>, new: Kept) {
    if let [.., before, last] = &versions[..]
        && before.weights_ns == last.weights_ns
        && last.weights_ns == new.weights_ns
        && Some(before.node.written_ns) > before.weights_ns
    {
        versions.pop();
    }
    versions.push(new);
    versions.drain(..versions.len().saturating_sub(MOST_VERSIONS));
}
