//! The rules of completeness that need more than one look at a tree. A state file vouches for the
//! files as they were when it was written, and for no later write to them.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::attach;
use crate::config::Settings;
use crate::disk::ledger::{Ledger, SeenComplete};
use crate::disk::state_dir::StateDir;
use crate::disk::{blocking, writers};
use crate::error::Result;
use crate::layout::{
    Checkpoint, LocalTree, Rules, Status, Survey, SurveyContext, SurveyMemory, Tree, files, rewritten,
};
use crate::model::node::{Node, Stamp};
use crate::model::path::RelPath;
use crate::model::{keys, time};

/// What a look at the directory goes by.
#[derive(Clone)]
pub struct Lens {
    pub rules: Rules,
    /// A trainer may have died in a save before we began to watch.
    pub was_interrupted: bool,
    pub memory: Arc<SurveyMemory>,
    pub settings: Arc<Settings>,
    /// The trainer is our command, and has not exited.
    pub command_runs: bool,
    /// It has been or may be killed.
    pub distrusts_quiet: bool,
    /// When we told it to save.
    pub save_asked_ns: Option<i64>,
}

impl Lens {
    pub fn new(rules: Rules, settings: Arc<Settings>) -> Self {
        Self {
            rules,
            was_interrupted: false,
            memory: Arc::default(),
            settings,
            command_runs: false,
            distrusts_quiet: false,
            save_asked_ns: None,
        }
    }
}

pub async fn look(state: &Arc<StateDir>, lens: &Lens) -> Result<(LocalTree, Survey)> {
    let (tree, mut survey) = look_at_saves(state, lens).await?;
    attach::detach_doubtful(&mut survey, state, lens).await;
    Ok((tree, survey))
}

async fn look_at_saves(state: &Arc<StateDir>, lens: &Lens) -> Result<(LocalTree, Survey)> {
    let (tree, ledger, lens) = (LocalTree::scan(state).await?, state.ledger(), lens.clone());
    let context = SurveyContext { tree: &tree, rules: lens.rules, ledger: &ledger, memory: &lens.memory };
    let mut survey = attach::survey_without(context, &tree, &lens.settings.attach, &state.dir).await?;
    let (root, lock) = (state.dir.clone(), tree.file(keys::LOCK).cloned());
    let finished = state.marker(keys::FINISHED);
    blocking(move || {
        for checkpoint in survey.checkpoints.iter_mut().filter(|checkpoint| checkpoint.is_complete()) {
            if checkpoint.layout.is_snapshot() && files::holds_weights(&checkpoint.members) {
                // A log never settles, and must not hold back the weights.
                let others = checkpoint.members.iter().filter(|node| node.is_file() && !files::is_log(node));
                let settled_at = others
                    .map(|node| node.changed_ns)
                    .max()
                    .unwrap_or(0)
                    .saturating_add(lens.rules.settle.as_nanos() as i64);
                let is_busy = |node: &Node| {
                    node.changed_ns > settled_at && time::age(node.changed_ns) < lens.rules.settle
                        || writers::is_open_for_writing(&node.path.under(&root))
                };
                checkpoint.members.retain(|node| !files::is_log(node) || !is_busy(node));
            }
            if let Some(fault) = await_resume_marker(checkpoint, &ledger, &lens, finished.exists()) {
                checkpoint.mark_incomplete(fault);
                survey.is_between_saves = true;
            }
            vet(checkpoint, &ledger, lock.as_ref(), &lens);
            if checkpoint.layout.description().is_some_and(|description| description.absolute_paths) {
                checkpoint.origin = root.to_str().map(String::from);
            }
        }
        survey.elect(lens.rules.since_ns);
        attach::attach(&mut survey, &lens.settings.attach, &tree, &root)?;
        Ok((tree, survey))
    })
    .await
}

/// When the trainer last wrote more than notes and logs into it.
pub fn saved_ns(checkpoint: &Checkpoint) -> i64 {
    let data = checkpoint.files().filter(|node| files::holds_more_than_notes([*node]) && node.stamp.size > 0);
    data.map(|node| node.changed_ns).max().unwrap_or(0)
}

/// A trainer with a resume marker saves as it exits, and may write on after the marker. Only a save that we
/// asked for counts without one, and it inherits the marker of the commit before.
fn await_resume_marker(
    checkpoint: &mut Checkpoint,
    ledger: &Ledger,
    lens: &Lens,
    has_finished: bool,
) -> Option<String> {
    let marker = lens.settings.resume_marker.as_ref().filter(|_| checkpoint.layout.is_snapshot())?;
    let has_ended =
        has_finished || lens.rules.is_final || checkpoint.files().any(|node| node.path == *marker);
    if was_seen(checkpoint, ledger) || lens.save_asked_ns.is_some_and(|asked| saved_ns(checkpoint) >= asked) {
        checkpoint.carries = (!has_ended).then(|| marker.clone());
        return None;
    }
    match has_ended {
        false => Some(format!("the trainer has not written {marker:?}")),
        true => lens.command_runs.then(|| "it is taken once the command has exited".into()),
    }
}

pub fn seen_complete(checkpoint: &Checkpoint) -> SeenComplete {
    let data = checkpoint.vouched().map(|node| (node.path.clone(), node.stamp)).collect();
    SeenComplete { fingerprint: checkpoint.save_fingerprint(), state: state_stamps(checkpoint), data }
}

pub fn was_seen(checkpoint: &Checkpoint, ledger: &Ledger) -> bool {
    ledger.complete.as_ref().is_some_and(|seen| seen.fingerprint == checkpoint.save_fingerprint())
}

fn state_stamps(checkpoint: &Checkpoint) -> BTreeMap<RelPath, Stamp> {
    checkpoint.signals().map(|node| (node.path.clone(), node.stamp)).collect()
}

/// The first of the files that was written after the state file that should vouch for it.
pub fn outlives_state<'a>(
    checkpoint: &Checkpoint,
    mut files: impl Iterator<Item = &'a Node>,
) -> Option<String> {
    let state = checkpoint.signals().max_by_key(|node| node.written_ns)?;
    files.find(|node| node.written_ns > state.written_ns).map(|node| rewritten(node, &state.path))
}

fn vet(checkpoint: &mut Checkpoint, ledger: &Ledger, lock: Option<&Node>, lens: &Lens) {
    let fault = lock.and_then(|lock| locked(checkpoint, ledger, lock)).or_else(|| {
        match checkpoint.layout.description() {
            Some(_) => rewritten_since_seen(checkpoint, ledger)
                .flatten()
                .or_else(|| unwitnessed(checkpoint, ledger, lens)),
            None => unvouched(checkpoint, ledger, lens.rules.since_ns),
        }
    });
    match fault {
        Some(fault) => checkpoint.mark_incomplete(fault),
        // A description says itself which files may come late.
        None if checkpoint.layout.description().is_some() => {}
        None => {
            let saved =
                checkpoint.members.iter().filter(|node| !checkpoint.attached.contains_key(&node.path));
            checkpoint.needs_quiet |= outlives_state(checkpoint, saved).is_some();
        }
    }
}

fn unwitnessed(checkpoint: &Checkpoint, ledger: &Ledger, lens: &Lens) -> Option<String> {
    let went_unwatched =
        lens.was_interrupted && checkpoint.files().all(|node| node.changed_ns < lens.rules.since_ns);
    (went_unwatched
        && !checkpoint.is_signalled
        && !checkpoint.layout.is_snapshot()
        && !was_seen(checkpoint, ledger))
    .then(|| "the trainer may have died in this save, and nothing shows that it ended".into())
}

/// `None` unless it was seen complete with the signal that it has now.
fn rewritten_since_seen(checkpoint: &Checkpoint, ledger: &Ledger) -> Option<Option<String>> {
    let (seen, state) = (ledger.complete.as_ref()?, checkpoint.signals().next()?);
    let is_as_seen =
        |node: &Node| seen.state.get(&node.path).is_some_and(|stamp| stamp.is_same_write(node.stamp));
    let is_rewritten =
        |node: &&Node| seen.data.get(&node.path).is_some_and(|stamp| !stamp.is_same_write(node.stamp));
    checkpoint
        .signals()
        .all(is_as_seen)
        .then(|| checkpoint.vouched().find(is_rewritten).map(|node| rewritten(node, &state.path)))
}

fn locked(checkpoint: &Checkpoint, ledger: &Ledger, lock: &Node) -> Option<String> {
    // A snapshot is also changed by a deletion, which leaves no time behind.
    let is_older =
        !checkpoint.layout.is_snapshot() && checkpoint.nodes().all(|node| node.changed_ns < lock.changed_ns);
    (!was_seen(checkpoint, ledger) && !is_older).then(|| format!("the trainer holds {}", keys::LOCK))
}

fn unvouched(checkpoint: &Checkpoint, ledger: &Ledger, since_ns: i64) -> Option<String> {
    let state = &checkpoint.state.first()?.node;
    if checkpoint.status == Status::Earlier {
        return outlives_state(checkpoint, checkpoint.vouched());
    }
    if let Some(verdict) = rewritten_since_seen(checkpoint, ledger) {
        return verdict;
    }
    // In a directory that we meet for the first time, the order of mtimes may be that of `cp -r`.
    ledger.boot.as_ref()?;
    let is_late = |node: &Node| node.written_ns > state.written_ns;
    // A writer that puts the state file first leaves all its files late, and we saw it begin.
    let went_unwatched = ledger.interrupted && state.changed_ns < since_ns;
    if checkpoint.vouched().all(is_late) && !went_unwatched {
        return None;
    }
    outlives_state(
        checkpoint,
        checkpoint.vouched().filter(|node| ledger.content(&node.path, node.stamp).is_none()),
    )
}
