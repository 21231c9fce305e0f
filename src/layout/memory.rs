//! What earlier surveys of the same tree have shown. Losing it costs reads and waiting, and never confirms a save. The
//! part of it that a later run needs is stored with each commit, as its `Habits`.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::ops::Range;
use std::sync::Arc;

use parking_lot::{Mutex, MutexGuard};
use tokio::time::Instant;

use super::ever_changing::EverChanging;
use super::names::family;
use super::precedent::FileCounts;
use super::rewrites::Rewrites;
use super::runs::{KnownRuns, Run};
use super::seen::{Begun, Rest, SeenSave, Stamps};
use super::tree::Tree;
use crate::formats::FileFacts;
use crate::model::commit::Commit;
use crate::model::habits::PointerText;
use crate::model::head::Head;
use crate::model::node::Stamp;
use crate::model::path::RelPath;

#[derive(Default)]
pub struct SurveyMemory(Mutex<Recalled>);

#[derive(Default)]
pub(super) struct Recalled {
    pub facts: HashMap<RelPath, (Stamp, Arc<FileFacts>)>,
    /// The layout and the name of the newest commit at the start.
    pub expected: Option<(String, String)>,
    /// That commit was the last of a run that finished.
    pub follows_finished_run: bool,
    /// By layout, folder and run, the latest checkpoints of a known trainer, which rotation may have taken since.
    pub counts: HashMap<(String, String, Run), BTreeMap<u64, FileCounts>>,
    pub runs: KnownRuns,
    /// The names of each layout's checkpoints, with their numbers left out.
    pub families: BTreeMap<String, BTreeSet<String>>,
    pub first_step: Option<u64>,
    /// By line, when each number was written, and whether we watched that.
    pub rising: HashMap<String, BTreeMap<u64, (Range<i64>, bool)>>,
    pub not_steps: BTreeSet<String>,
    pub begun: HashMap<String, Begun>,
    pub saves: HashMap<String, BTreeMap<u64, SeenSave>>,
    /// The numbered saves that this survey has found whole.
    pub whole_saves: Vec<Stamps>,
    /// What each pointer last held. Its trainer may die while it is empty or gone.
    pub pointers: BTreeMap<RelPath, PointerText>,
    pub marks: BTreeSet<String>,
    /// The kinds of numbered data that are written between the saves.
    pub running_data: BTreeSet<String>,
    /// By the folder of a run.
    pub rewrites: HashMap<String, Rewrites>,
    /// When a look last failed because the order of writes had gone past its listing.
    pub relisted: Option<Instant>,
    pub ever_changing: HashMap<String, EverChanging>,
    /// By the name of a checkpoint.
    pub rests: HashMap<String, Rest>,
}

impl SurveyMemory {
    pub fn expecting(head: &Head) -> Self {
        let newest = head.newest.as_ref();
        let ends_run = |commit: &Commit| commit.ends_run && head.is_newest(&commit.id);
        let follows_finished_run = head.finished || head.catalog.commits.iter().any(ends_run);
        let families =
            newest.iter().map(|newest| (newest.layout.clone(), [family(&newest.name)].into())).collect();
        let expected = newest.filter(|newest| newest.step.is_some() && newest.evidence.confirms());
        let expected = expected.map(|newest| (newest.layout.clone(), newest.name.clone()));
        let mut runs = KnownRuns::default();
        for commit in head.catalog.commits.iter().chain(newest).filter(|commit| commit.is_current()) {
            runs.note_commit(&commit.layout, &commit.name, &commit.continues);
        }
        Self(Mutex::new(Recalled { families, expected, follows_finished_run, runs, ..Recalled::default() }))
    }

    pub(super) fn lock(&self) -> MutexGuard<'_, Recalled> {
        self.0.lock()
    }

    pub(super) fn forget_all_but(&self, tree: &dyn Tree) {
        let mut recalled = self.lock();
        recalled.facts.retain(|path, _| tree.file(path.as_str()).is_some());
        recalled.rests.retain(|name, _| name == super::files::NAME || tree.node(name).is_some());
        recalled.whole_saves.clear();
    }
}
