//! Decides which of a commit's run files go into a directory, and which of the directory's go away. What the user has
//! changed or deleted while no trainer ran stands. What a trainer has changed since the save does not.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::time::Duration;

use super::inspect;
use crate::config::pattern::Patterns;
use crate::disk::ledger::{Held, HeldPath, HeldRunFile};
use crate::disk::state_dir::StateDir;
use crate::disk::{scan, watched, writers};
use crate::error::Result;
use crate::layout::run_files::{self, GroupKind, Timing};
use crate::layout::{databases, files, is_occasional, is_report, run_folder};
use crate::model::manifest::{Content, Entry, Manifest};
use crate::model::node::Stamp;
use crate::model::path::RelPath;

/// Whose change to a file counts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Audience {
    /// A worker's stands only until the file changes in the bucket.
    Worker,
    /// The user's stands, since a trainer may be about to resume here.
    Trainer,
}

/// Who the run files are for, and which of them.
#[derive(Clone)]
pub struct RunFileChoice {
    pub audience: Audience,
    pub include: Patterns,
    pub exclude: Patterns,
    /// Within this time a file still belongs to the save before it.
    pub settle: Duration,
    /// The trainer removes it as it starts, so its absence is no choice of the user.
    pub resume_marker: Option<RelPath>,
}

/// What has become of a file since we last knew it to be the bucket's.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum OnDisk {
    Absent,
    Untouched,
    /// It is as a later commit has it than the one that comes.
    Later,
    /// We have never known it. It is newer than the commit's, or not.
    Unknown {
        is_newer: bool,
    },
    ChangedByTrainer,
    /// The trainer has written it just after the commit's save, and we were stopped before we could record it.
    WrittenForSave,
    ChangedByUser,
    Deleted,
}

/// How the commit's version stands to the one that we last knew.
#[derive(Clone, Copy)]
struct Incoming {
    is_other_version: bool,
    timing: Timing,
    is_setup: bool,
}

/// Whether the directory keeps what it has, in place of the commit's version.
fn stands(local: OnDisk, incoming: Incoming, audience: Audience) -> bool {
    let fits_the_save = !incoming.is_other_version || incoming.timing == Timing::Own;
    match (local, audience) {
        (OnDisk::Absent | OnDisk::Untouched, _)
        | (OnDisk::Unknown { .. } | OnDisk::Later, Audience::Worker) => false,
        (_, Audience::Worker) => !incoming.is_other_version,
        (OnDisk::Unknown { is_newer }, _) => is_newer || incoming.is_setup,
        (OnDisk::ChangedByTrainer | OnDisk::Later, _) => incoming.is_setup,
        (OnDisk::WrittenForSave, _) => true,
        (OnDisk::ChangedByUser, _) => fits_the_save,
        (OnDisk::Deleted, _) => !incoming.is_other_version || incoming.is_setup,
    }
}

/// What an install does about the files beside the checkpoint.
#[derive(Default)]
pub struct RunFileChanges {
    /// The commit's files that stay as the directory has them, each with what the ledger is to know of it.
    pub standing: BTreeMap<RelPath, Option<HeldRunFile>>,
    /// The run files of another commit that this one lacks.
    pub stale: BTreeSet<RelPath>,
}

struct Target<'a> {
    state: &'a StateDir,
    watched: Option<Range<i64>>,
    /// None of its checkpoints is left, so a deletion in it says nothing about one file.
    is_emptied: bool,
    /// From the commit's first weights to its last marker or pointer.
    saved: Range<i64>,
    settle: Duration,
}

impl Target<'_> {
    /// `known` is the stamp under which the file was the bucket's.
    fn local(&self, path: &RelPath, known: Option<Stamp>, mtime_ns: i64) -> Result<OnDisk> {
        let Some(now) = inspect::within(&self.state.dir, path)?.as_ref().map(scan::stamp) else {
            return Ok(if known.is_some() && !self.is_emptied { OnDisk::Deleted } else { OnDisk::Absent });
        };
        Ok(match known {
            Some(known) if known.is_same_write(now) => OnDisk::Untouched,
            _ if self.watched.as_ref().is_some_and(|span| span.contains(&now.ctime_ns)) => {
                let after =
                    u64::try_from(now.mtime_ns.saturating_sub(self.saved.end)).map(Duration::from_nanos);
                let is_for_save = after.is_ok_and(|after| after < self.settle)
                    && run_files::is_nearer(&self.saved, now.mtime_ns, mtime_ns);
                if is_for_save && now.size > 0 { OnDisk::WrittenForSave } else { OnDisk::ChangedByTrainer }
            }
            None if self.state.is_synced(path, now) => OnDisk::Untouched,
            Some(_) => OnDisk::ChangedByUser,
            None => OnDisk::Unknown { is_newer: now.mtime_ns > mtime_ns },
        })
    }
}

/// Whether it is a fixed name that a snapshot or an unknown trainer's save has only because it lay there.
fn is_bystander(entry: &Entry, manifest: &Manifest) -> bool {
    let saves = manifest.habits.rewrites.values().flatten();
    let count =
        saves.filter(|save| save.kinds.values().any(|file| file.example == entry.path.as_str())).count();
    let is_saved = count > 1
        || count == 1 && entry.path.as_str().contains('.') && !run_files::is_setup(entry.path.as_str());
    let weights = || manifest.saved().filter(|entry| files::is_weights(&entry.node()));
    // The config of an export belongs to the weights beside it.
    let folder = entry.path.ancestors().last().filter(|folder| is_occasional(folder.as_str()));
    (manifest.step.is_none() || entry.shared)
        && entry.file().is_some()
        && !(entry.state
            || entry.marker
            || is_saved
            || files::is_weights(&entry.node())
            || files::is_log(&entry.node()))
        && weights().next().is_some()
        && !weights().any(|other| folder.as_ref().is_some_and(|folder| other.path.is_inside(folder.as_str())))
}

fn save_times(manifest: &Manifest) -> Range<i64> {
    let is_weights = |entry: &&Entry| files::is_weights(&entry.node()) && !is_occasional(entry.path.as_str());
    let is_own = |entry: &&Entry| {
        entry.state || manifest.step.is_some() && !entry.shared && !is_report(entry.path.file_name())
    };
    let weights = || manifest.saved().filter(is_weights).map(|entry| entry.mtime_ns);
    let own = manifest
        .saved()
        .filter(|entry| entry.content != Content::Directory)
        .filter(is_own)
        .map(|entry| entry.mtime_ns);
    weights().min().unwrap_or(i64::MIN)..own.chain(weights()).max().unwrap_or(i64::MIN)
}

/// `own_folder` limits it to the files of one run among several. It blocks.
pub fn decide(
    state: &StateDir,
    manifest: &Manifest,
    &RunFileChoice { audience, settle, ref resume_marker, .. }: &RunFileChoice,
    own_folder: Option<&str>,
) -> Result<RunFileChanges> {
    let ledger = &*state.ledger();
    let saved = ledger.held.iter().flat_map(Held::files).filter(files::is_weights);
    let is_emptied = !saved.into_iter().any(|node| node.path.under(&state.dir).exists());
    let directory =
        Target { state, watched: watched::span(state), is_emptied, saved: save_times(manifest), settle };
    let (entries, mut changes) = (manifest.by_path(), RunFileChanges::default());
    let is_resume_marker = |entry: &Entry| resume_marker.as_ref() == Some(&entry.path);
    let mut replaced = Vec::new();
    for (name, group) in run_files::groups_in(manifest) {
        let mut verdicts = Vec::new();
        for entry in group.nodes.iter().filter_map(|node| entries.get(&node.path)) {
            let (known, incoming) =
                (ledger.run_files.get(&entry.path), HeldRunFile::of(entry, Stamp::default()));
            let is_trainers_deletion =
                |known: &HeldRunFile| known.is_deleted_by_trainer || is_resume_marker(entry);
            let local = match directory.local(&entry.path, known.map(|known| known.stamp), entry.mtime_ns)? {
                OnDisk::Deleted if known.is_some_and(is_trainers_deletion) => OnDisk::Absent,
                OnDisk::Untouched if known.is_some_and(|known| known.stamp.mtime_ns > entry.mtime_ns) => {
                    OnDisk::Later
                }
                local => local,
            };
            let is_state =
                group.kind == GroupKind::Note && run_files::timing(&name, group.kind) == Timing::WithSaves;
            let local =
                if local == OnDisk::WrittenForSave && !is_state { OnDisk::ChangedByTrainer } else { local };
            let facts = Incoming {
                is_other_version: known.is_none_or(|known| known.content != incoming.content),
                timing: run_files::timing(&name, group.kind),
                is_setup: group.kind == GroupKind::Note && run_files::is_setup(&name),
            };
            let is_in_use = state.side.is_input(&entry.path) && local != OnDisk::Absent
                || writers::is_open_for_writing(&entry.path.under(&state.dir));
            // A rollback must not bring back a file such as `STOP` whose deletion a later commit has recorded.
            let stays_deleted = local == OnDisk::Absent
                && audience == Audience::Trainer
                && ledger.removed.contains(&entry.path)
                && group.kind == GroupKind::Note
                && !group.is_state()
                && !is_resume_marker(entry);
            verdicts.push((
                entry,
                incoming,
                local,
                is_in_use || stays_deleted || stands(local, facts, audience),
            ));
        }
        // An export or a database is never made of two versions.
        let is_torn =
            verdicts.iter().any(|(_, _, local, stands)| *local == OnDisk::ChangedByTrainer && !stands);
        if !is_torn && verdicts.iter().any(|(.., stands)| *stands) {
            for (entry, incoming, local, _) in verdicts {
                let known = ledger
                    .run_files
                    .get(&entry.path)
                    .filter(|_| matches!(local, OnDisk::Untouched | OnDisk::Later));
                changes.standing.insert(entry.path.clone(), Some(known.cloned().unwrap_or(incoming)));
            }
        } else if group.kind != GroupKind::Note {
            replaced.push((name, group.kind, is_torn));
        }
    }
    let saved: Vec<_> = manifest.saved().map(Entry::node).collect();
    let rotated: BTreeSet<_> = files::numbered_as_weights(&saved).map(|node| &node.path).collect();
    let may_be_users = |entry: &&Entry| {
        audience == Audience::Trainer
            && !rotated.contains(&entry.path)
            && is_bystander(entry, manifest)
            && !is_resume_marker(entry)
    };
    for entry in manifest.saved().filter(may_be_users) {
        let known = ledger.known(&entry.path);
        let local = directory.local(&entry.path, known.map(|known| known.stamp), entry.mtime_ns)?;
        let is_other_version =
            known.is_none_or(|known| known.content != entry.file().map(|stored| stored.sums.identity()));
        let is_setup = run_files::is_setup(entry.path.as_str());
        let timing = run_files::timing(entry.path.as_str(), GroupKind::Note);
        if stands(local, Incoming { is_other_version, timing, is_setup }, audience) {
            changes.standing.insert(entry.path.clone(), None);
        }
    }
    for entry in manifest
        .saved()
        .filter(|entry| audience == Audience::Trainer && (manifest.step.is_none() || entry.shared))
    {
        let size = inspect::within(&state.dir, &entry.path)?.map(|present| present.len());
        let has_grown = |known: &HeldPath| size > Some(known.stamp.size.max(entry.node().stamp.size));
        if files::is_log(&entry.node()) && ledger.known(&entry.path).is_some_and(has_grown) {
            changes.standing.insert(entry.path.clone(), None);
        }
    }
    let home = run_folder(&manifest.name);
    for (path, known) in ledger.run_files.iter().filter(|(path, _)| !entries.contains_key(path)) {
        let is_of_it = match own_folder {
            Some(folder) => path.is_inside(folder) && !known.has_plain_copy,
            None => known.has_plain_copy || ["", home].contains(&run_folder(path.as_str())),
        };
        let is_users =
            audience == Audience::Trainer && !known.has_plain_copy && run_files::is_setup(path.as_str());
        if is_of_it
            && !(is_users && known.stamp.mtime_ns > directory.saved.end)
            && matches!(
                directory.local(path, Some(known.stamp), i64::MAX)?,
                OnDisk::Untouched | OnDisk::Absent | OnDisk::Deleted
            )
        {
            changes.stale.insert(path.clone());
        }
    }
    for (name, kind, is_torn) in replaced {
        let others: Vec<_> = match kind {
            // SQLite would apply another version's log to the database.
            GroupKind::Database => databases::database_parts(&name).collect(),
            _ if is_torn => inspect::files_in(&state.dir, &name),
            _ => Vec::new(),
        };
        changes.stale.extend(others.into_iter().filter(|path| !entries.contains_key(path)));
    }
    Ok(changes)
}

#[cfg(test)]
mod tests {
    use super::*;

    const CURSOR: Incoming = Incoming { is_other_version: false, timing: Timing::WithSaves, is_setup: false };
    const CONFIG: Incoming = Incoming { is_other_version: true, timing: Timing::Own, is_setup: true };

    #[test]
    fn a_config_stands_whoever_has_changed_it_and_however_old_it_is() {
        for local in [
            OnDisk::Unknown { is_newer: false },
            OnDisk::ChangedByTrainer,
            OnDisk::ChangedByUser,
            OnDisk::Deleted,
        ] {
            assert!(stands(local, CONFIG, Audience::Trainer), "{local:?}");
            assert!(!stands(local, CONFIG, Audience::Worker), "{local:?}");
        }
    }

    #[test]
    fn state_stands_only_if_the_user_has_changed_it_for_this_same_save() {
        assert!(stands(OnDisk::ChangedByUser, CURSOR, Audience::Trainer));
        assert!(!stands(
            OnDisk::ChangedByUser,
            Incoming { is_other_version: true, ..CURSOR },
            Audience::Trainer
        ));
        assert!(!stands(OnDisk::ChangedByTrainer, CURSOR, Audience::Trainer));
        assert!(!stands(OnDisk::Unknown { is_newer: false }, CURSOR, Audience::Trainer));
    }
}
