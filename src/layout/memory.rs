//! What earlier surveys of the same tree have shown. Losing it costs reads and waiting, and never
//! makes a checkpoint complete.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;

use parking_lot::{Mutex, MutexGuard};

use super::Tree;
use super::precedent::Makeup;
use super::snapshot::Rhythm;
use crate::formats::Facts;
use crate::model::node::Stamp;
use crate::model::path::RelPath;

#[derive(Default)]
pub struct Memory(Mutex<Recalled>);

#[derive(Default)]
pub(super) struct Recalled {
    pub facts: HashMap<RelPath, (Stamp, Arc<Facts>)>,
    /// The latest checkpoints by step, which rotation may have taken since.
    pub makeups: BTreeMap<u64, Makeup>,
    /// The names of checkpoints, with their numbers left out.
    pub families: BTreeSet<String>,
    /// The first folder that looked like the start of each layout's first save.
    pub beginnings: BTreeMap<&'static str, String>,
    pub first_step: Option<u64>,
    pub rhythm: Rhythm,
}

impl Memory {
    /// `newest` is the name of the newest commit.
    pub fn expecting(newest: Option<&str>) -> Self {
        let families = newest.map(super::precedent::family).into_iter().collect();
        Self(Mutex::new(Recalled { families, ..Recalled::default() }))
    }

    pub(super) fn lock(&self) -> MutexGuard<'_, Recalled> {
        self.0.lock()
    }

    pub(super) fn forget_all_but(&self, tree: &dyn Tree) {
        self.lock().facts.retain(|path, _| tree.file(path.as_str()).is_some());
    }
}
