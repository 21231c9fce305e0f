//! Lets a follower that restarts serve what it has while it cannot get the newest. A store that answers is always asked
//! first, so no worker starts on old weights needlessly.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::sleep;

use super::server::Server;
use crate::disk::served::Installed;
use crate::disk::state_dir::StateDir;
use crate::disk::{self, scan};
use crate::install;
use crate::model::keys;
use crate::repo::Repo;

/// Longer than a healthy store takes to answer, and shorter than a start-up probe waits.
const PATIENCE: Duration = Duration::from_secs(3);
const BETWEEN_LOOKS: Duration = Duration::from_millis(250);

/// Announces the last run's checkpoint once this run is in trouble. `None` if there is none, or this run has installed one.
pub async fn serve_last(repo: &Repo, state: &Arc<StateDir>, server: &Server) -> Option<Installed> {
    // A handshake is the trainer's word that this very run may begin.
    let (last, has_ready_marker) = server.last_announced().filter(|_| repo.settings.handshake.is_empty())?;
    let vitals = &repo.transfer.vitals;
    let installs = vitals.checkpoints.get();
    let has_installed = || vitals.checkpoints.get() != installs;
    while !has_installed() && vitals.readings().alarm.is_none() && repo.transfer.longest_stall() < PATIENCE {
        sleep(BETWEEN_LOOKS).await;
    }
    // Nothing is awaited from here until the hooks know of it, so no install can begin in between.
    if has_installed() || !disk::in_place(|| is_untouched(state, &last)) {
        return None;
    }
    tracing::warn!(
        "serving {:?}, which was installed before, until {} can be followed",
        last.name,
        repo.url()
    );
    vitals.readings().installed = Some(last.label.clone());
    server.announce(last.clone(), has_ready_marker).await;
    if has_ready_marker {
        install::set_marker(state, keys::READY, true).await.unwrap_or_else(|error| tracing::warn!("{error}"));
    }
    Some(last)
}

fn is_untouched(state: &StateDir, last: &Installed) -> bool {
    let ledger = state.ledger();
    let held = ledger.held.last().filter(|held| held.name == last.name && ledger.installing.is_empty());
    held.is_some_and(|held| {
        // A worker may write a state file anew.
        let mut files =
            held.paths.iter().filter(|(_, known)| known.content.is_some() && !(known.state && known.outside));
        files.all(|(path, known)| {
            let now = scan::inspect(&path.under(&state.dir)).ok().flatten();
            now.is_some_and(|now| scan::stamp(&now).is_same_write(known.stamp))
        })
    })
}
