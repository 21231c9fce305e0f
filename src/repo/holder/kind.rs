//! What a save becomes in the catalog. It does no I/O.

use crate::layout::{Checkpoint, Layout, Status, are_of_one_sweep, is_occasional};
use crate::model::commit::{Commit, Standing};
use crate::model::name_pattern::pattern;
use crate::model::series_id::{self, LEARNED};
use crate::model::{habits, retention};
use crate::repo::catalog::View;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CommitKind {
    /// The newest of the series that leads, or that leads from now on.
    Newest,
    /// The newest of another series.
    Beside,
    /// Older than the newest of its series, and uploaded late.
    Backlog,
    /// Saved after that, with a lower step.
    Behind,
    /// It lacks evidence, and takes the place of nothing.
    Pending,
}

impl CommitKind {
    pub fn standing(self) -> Standing {
        match self {
            Self::Newest | Self::Beside | Self::Backlog => Standing::Regular,
            Self::Behind => Standing::Behind,
            Self::Pending => Standing::Pending,
        }
    }

    pub fn has_plain_keys(self) -> bool {
        self.standing() == Standing::Regular
    }

    /// For the current checkpoint of a series. `is_latest` says that it was written after the newest commit's files,
    /// and `bytes` is its size on all nodes together.
    pub fn of(view: &View, checkpoint: &Checkpoint, bytes: u64, is_latest: bool) -> Self {
        if checkpoint.status == Status::Unconfirmed {
            return Self::Pending;
        }
        let Some(newest) = &view.head.newest else { return Self::Newest };
        let own = view.by_series().newest_of(checkpoint.series());
        // Coach and TensorFlow have no other series, and any snapshot holds them all.
        let before = own.or(Some(newest).filter(|newest| newest.series().is_none()));
        match before {
            Some(before) if before.evidence.confirms() && !checkpoint.evidence.confirms() => Self::Pending,
            Some(before) if is_behind(view, checkpoint, before) => Self::Behind,
            Some(before) if before.id == newest.id && own.is_some() => Self::Newest,
            // The other series go first, since a restore takes no snapshot once this one leads.
            _ if newest.series().is_none() && checkpoint.leads => Self::Newest,
            _ if newest.series().is_some() && takes_lead(checkpoint, bytes, own, newest, is_latest) => {
                Self::Newest
            }
            _ => Self::Beside,
        }
    }
}

fn is_behind(view: &View, checkpoint: &Checkpoint, before: &Commit) -> bool {
    let is_halted =
        || retention::halt(&view.commits, &view.head).is_some_and(|(_, newest)| newest.id == before.id);
    // Within one run, a counter may well begin anew, as with each fold.
    let has_gone_back = view.head.restored.as_ref() == Some(&before.id)
        && habits::has_gone_back(&checkpoint.counters, &before.counters);
    match (checkpoint.step, before.step) {
        (None, None) => has_gone_back,
        // Its numbers have turned out to be no steps, or the trainer has given them up.
        (None, Some(_)) if before.layout == LEARNED && checkpoint.layout.is_snapshot() => false,
        (step, newest) => step < newest || step == newest && (has_gone_back || is_halted()),
    }
}

/// A series takes the lead once it has saved and the leading one has not, as with a second stage, unless it only holds
/// exports. So two that save in turn do not pass the lead back and forth.
fn takes_lead(
    checkpoint: &Checkpoint,
    bytes: u64,
    own: Option<&Commit>,
    newest: &Commit,
    is_latest: bool,
) -> bool {
    let last_pattern = |name: &str| pattern(name.rsplit('/').next().unwrap_or(name));
    let is_alike = checkpoint.layout.name() == newest.layout
        && (last_pattern(&checkpoint.name) == last_pattern(&newest.name)
            || newest.layout != LEARNED && are_of_one_sweep(&checkpoint.name, &newest.name));
    let is_lesser = Layout::named(&newest.layout)
        .is_some_and(|layout| layout.succeeds(checkpoint.layout.name()))
        || checkpoint.layout == Layout::Numbered && newest.layout != LEARNED
        || is_occasional(&checkpoint.name) && !is_occasional(&newest.name)
        || checkpoint.yields_lead
        || (!is_alike || checkpoint.step == newest.step)
            && series_id::is_export(bytes, newest.bytes)
            && !checkpoint.rewrites_fixed_names();
    let is_greater = checkpoint.layout.succeeds(&newest.layout)
        || checkpoint.layout != Layout::Numbered && newest.layout == LEARNED
        || is_occasional(&newest.name) && !is_occasional(&checkpoint.name)
        || !is_alike && series_id::is_export(newest.bytes, bytes);
    let has_gone_on_alone =
        is_latest && !checkpoint.is_overtaken && own.is_none_or(|own| own.sequence > newest.sequence);
    let may_lead = checkpoint.evidence.confirms() || !newest.evidence.confirms();
    may_lead
        && (checkpoint.layout.succeeds(&newest.layout) || !is_lesser && (is_greater || has_gone_on_alone))
}
