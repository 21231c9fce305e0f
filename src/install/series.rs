//! Installs the newest checkpoint of each series beside the leading one. One that is damaged gives way to the one before.

use std::collections::BTreeSet;
use std::sync::Arc;

use super::installer::Spare;
use super::place::InstallPlan;
use super::selection::Selection;
use super::stage::stage_source;
use crate::disk::state_dir::StateDir;
use crate::error::{Error, Kind, Result, log_error};
use crate::model::commit::Commit;
use crate::model::manifest::Manifest;
use crate::model::path::RelPath;
use crate::model::series_id::line_of;
use crate::repo::{Repo, Source, View};

/// `newest` are the commits to bring, the latest first. Returns their manifests, and the fault of one that is damaged.
pub async fn bring_series(
    repo: &Repo,
    state: &Arc<StateDir>,
    view: &View,
    newest: Vec<&Commit>,
    (selection, spare): (&Selection, Spare),
) -> Result<(Vec<Arc<Manifest>>, Option<Error>)> {
    let (mut installed, mut damage) = (Vec::new(), None);
    let ledger = state.ledger();
    let base = ledger.held.last();
    // A fixed name that several series have stays as the latest has it.
    let mut taken: BTreeSet<RelPath> = base.iter().flat_map(|base| base.paths.keys().cloned()).collect();
    // A part that came first in the first save may have been committed under its own name, before the rest.
    let joined: BTreeSet<_> = base.iter().flat_map(|base| base.lines_beside()).collect();
    let joined_at = base.and_then(|base| view.commit(&base.commit)).map_or(u64::MAX, |base| base.sequence);
    for newest in newest {
        let is_in_later = newest.sequence < joined_at && joined.contains(&line_of(&newest.name))
            || RelPath::new(newest.name.as_str()).is_ok_and(|name| taken.contains(&name));
        for commit in
            view.resumable_like(newest).into_iter().filter(|commit| !is_in_later && commit.step.is_some())
        {
            match stage_source(repo, state, &commit.into(), &selection.beside(&taken)).await {
                Err(error) if error.kind == Kind::Damaged => {
                    log_error!(error.kind, commit = %commit.id, "cannot install {:?}: {error}", commit.name);
                    damage.get_or_insert(error);
                    continue;
                }
                // The patterns leave no file of it.
                Err(error) if error.kind == Kind::Usage => {}
                staged => {
                    let verified = staged?;
                    let manifest = verified.manifest.clone();
                    verified.install(state, InstallPlan { spare, ..InstallPlan::default() }).await?;
                    tracing::info!(commit = %commit.id, "also installed {:?}, the newest of its series", commit.name);
                    warn_if_unconfirmed(&manifest);
                    taken.extend(
                        manifest.saved().filter(|entry| entry.shared).map(|entry| entry.path.clone()),
                    );
                    installed.push(manifest);
                }
            }
            break;
        }
    }
    Ok((installed, damage))
}

pub fn warn_if_unconfirmed(manifest: &Manifest) {
    if let Some(why) = manifest.evidence.doubt() {
        tracing::warn!(
            "{:?} is unconfirmed, and may be half a save: {why}. If it does not load, choose another from `ckpt-sync ls`, or start \
             over with `ckpt-sync reset`",
            manifest.name
        );
    }
}

/// Gives a directory that has the commit's checkpoint the run files of that save.
pub async fn bring_run_files(repo: &Repo, state: &Arc<StateDir>, source: &Source, leads: bool) -> Result<()> {
    let selection = Selection::for_restore(&repo.settings).beside_only();
    let selection = if leads { selection } else { selection.beside(&BTreeSet::new()) };
    stage_source(repo, state, source, &selection).await?.install_run_files(state, Spare::Changed, None).await
}
