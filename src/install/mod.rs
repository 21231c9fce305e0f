//! Puts a commit into a directory: stage, verify, rename. Only `Verified` can be installed, the state
//! file goes in last, and nothing is written or deleted through a link.

mod aside;
mod companions;
mod fetch;
mod folder;
mod inspect;
mod installer;
mod link;
mod markers;
mod place;
mod prefetch;
mod prune;
mod run_files;
mod selection;
mod series;
mod single;
mod stage;

use std::path::{Path, PathBuf};

use crate::layout::files;
use crate::model::habits::Habits;
use crate::model::manifest::Manifest;
use crate::model::path::RelPath;
pub use aside::Expendable;
pub use companions::{bring_companions, bring_population, order_in_time, warn_if_moved};
pub use folder::{point_at, set_aside};
pub use installer::Spare;
pub use markers::{set_marker, withdraw_finished};
pub use place::InstallPlan;
pub use prefetch::Prefetch;
pub use prune::{DirectoryPruner, delete_checkpoints, go_back_to};
pub use run_files::Audience;
pub use selection::Selection;
pub use series::{bring_run_files, bring_series, warn_if_unconfirmed};
pub use single::{Draft, has_room_for, remove_file, same_file};
pub use stage::{Verified, stage_making_room, stage_source};

pub fn place_of_commit(dir: &Path, manifest: &Manifest) -> PathBuf {
    place_of(dir, &manifest.name, manifest.step, &manifest.habits)
}

/// The path that a trainer loads a checkpoint by.
pub fn place_of(dir: &Path, name: &str, step: Option<u64>, habits: &Habits) -> PathBuf {
    match &habits.later_save {
        Some(later) => RelPath::new(later.as_str()).map_or(dir.into(), |later| later.under(dir)),
        None if name == files::NAME && step.is_none() => dir.into(),
        None => dir.join(name),
    }
}
