//! The publisher's half of a handshake: the files, and then their marker. The marker is absent for as long as the files
//! are changing, and one that an earlier run left is withdrawn before anything else is done.

use std::sync::Arc;

use async_trait::async_trait;
use tokio_util::task::AbortOnDropHandle;
use tracing::Instrument;

use super::outbox::SharedOutbox;
use super::rounds::{MARKER_PATIENCE, RoundOutcome, SideTask};
use super::send::SideSender;
use crate::disk::state_dir::StateDir;
use crate::disk::{blocking, scan};
use crate::error::{Error, Kind, Result};
use crate::install;
use crate::model::keys;
use crate::model::node::{Node, NodeKind};
use crate::model::path::RelPath;
use crate::model::start::StartKind;
use crate::repo::{SideKeys, side_records};

pub async fn withdraw(side_keys: &SideKeys, state: &Arc<StateDir>, start: StartKind) -> Result<()> {
    let repo = &side_keys.repo;
    let Some(marker) = repo.settings.handshake.last() else { return Ok(()) };
    let was_sent = inspect(state, marker).await?.is_some_and(|node| state.side.is_synced(marker, node.stamp));
    let is_this_run = side_records::read(repo, marker.as_str())
        .await?
        .is_none_or(|record| record.run == repo.settings.run_id);
    let is_current = matches!(start, StartKind::Restart | StartKind::Push) && is_this_run;
    if was_sent && is_current {
        return Ok(());
    }
    // Here first: after a crash in between, nothing would show that the local one is old.
    if start == StartKind::BeforeTrainer || was_sent {
        install::remove_file(state, marker).await?;
    }
    take_down(side_keys, state, marker).await
}

async fn take_down(side_keys: &SideKeys, state: &StateDir, marker: &RelPath) -> Result<()> {
    state.side.forget(marker);
    side_keys.delete(marker.as_str()).await?;
    side_keys.delete(&keys::side_record(marker.as_str())).await
}

async fn inspect(state: &StateDir, path: &RelPath) -> Result<Option<Node>> {
    let full = path.under(&state.dir);
    let metadata = blocking(move || scan::inspect(&full)).await?.filter(|metadata| metadata.is_file());
    Ok(metadata.map(|metadata| scan::node(path.clone(), NodeKind::File, &metadata)))
}

pub(super) struct Announcer {
    pub sender: SideSender,
    pub side_files: Option<SharedOutbox>,
    /// The upload of the side files that were written before the first marker.
    pub early_round: Option<AbortOnDropHandle<RoundOutcome>>,
}

#[async_trait]
impl SideTask for Announcer {
    fn purpose(&self) -> &'static str {
        "upload the handshake"
    }

    async fn run(&mut self, _: bool) -> RoundOutcome {
        let SideSender { keys: side_keys @ SideKeys { repo, .. }, state, .. } = &self.sender;
        let Some((marker, files)) = repo.settings.handshake.split_last() else { return Ok(Vec::new()) };
        let Some(last) = inspect(state, marker).await? else { return Ok(Vec::new()) };
        let is_known = |node: &Node| state.side.is_synced(&node.path, node.stamp);
        let mut nodes = Vec::new();
        for path in files {
            match inspect(state, path).await? {
                Some(node) => nodes.push(node),
                None if is_known(&last) => {}
                None => {
                    return Err(Error::new(Kind::Usage, format!("{marker:?} is there, and {path:?} is not"))
                        .remedy("write the marker last, or take that file out of `handshake`"));
                }
            }
        }
        if is_known(&last) && nodes.iter().all(is_known) {
            return Ok(Vec::new());
        }
        if state.side.get(marker).is_some() {
            take_down(side_keys, state, marker).await?;
        }
        if let Some(mut side_files) = self.side_files.clone().filter(|_| self.early_round.is_none()) {
            // It goes on if it takes longer, and its own task reports a failure.
            let round = self.early_round.insert(AbortOnDropHandle::new(tokio::spawn(
                async move { side_files.run(true).await }.in_current_span(),
            )));
            let _ = tokio::time::timeout(MARKER_PATIENCE, round).await;
        }
        for node in nodes.into_iter().chain([last]) {
            if let Some(why) = self.sender.clone().send(node).await? {
                return Ok(vec![why]);
            }
        }
        side_keys.tell_followers().await?;
        state.side.save().await;
        tracing::info!("the handshake {marker:?} is up");
        Ok(Vec::new())
    }
}
