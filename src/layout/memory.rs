//! What earlier surveys of the same tree have shown. Losing it costs reads and waiting, and never
//! makes a checkpoint complete.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;

use parking_lot::{Mutex, MutexGuard};

use super::kind::Layout;
use super::names::family;
use super::precedent::Makeup;
use super::save_pattern::{EverChanging, SavePattern};
use super::tree::Tree;
use crate::formats::FileFacts;
use crate::model::commit::Commit;
use crate::model::node::Stamp;
use crate::model::path::RelPath;

#[derive(Default)]
pub struct SurveyMemory(Mutex<Recalled>);

#[derive(Default)]
pub(super) struct Recalled {
    pub facts: HashMap<RelPath, (Stamp, Arc<FileFacts>)>,
    /// The latest checkpoints by step, which rotation may have taken since.
    pub makeups: BTreeMap<u64, Makeup>,
    layout: Option<Layout>,
    /// The names of each layout's checkpoints, with their numbers left out.
    pub families: BTreeMap<String, BTreeSet<String>>,
    /// The first folder that looked like the start of each layout's first save.
    pub beginnings: BTreeMap<&'static str, String>,
    pub first_step: Option<u64>,
    pub save_pattern: SavePattern,
    pub ever_changing: EverChanging,
}

impl SurveyMemory {
    pub fn expecting(newest: Option<&Commit>) -> Self {
        let families =
            newest.iter().map(|newest| (newest.layout.clone(), [family(&newest.name)].into())).collect();
        Self(Mutex::new(Recalled { families, ..Recalled::default() }))
    }

    pub(super) fn lock(&self) -> MutexGuard<'_, Recalled> {
        self.0.lock()
    }

    /// One layout's checkpoints are no model for another's.
    pub(super) fn turn_to(&self, layout: Layout) {
        let mut recalled = self.lock();
        if recalled.layout.replace(layout) != Some(layout) {
            recalled.makeups.clear();
        }
    }

    pub(super) fn forget_all_but(&self, tree: &dyn Tree) {
        self.lock().facts.retain(|path, _| tree.file(path.as_str()).is_some());
    }
}
