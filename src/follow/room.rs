//! Makes room for a download on a disk that is too small for all that retention would keep. It never deletes a checkpoint
//! that a server may be reading, so with room for two a follower always gets on.

use std::sync::Arc;
use std::time::Duration;

use bytesize::ByteSize;
use tokio::time::sleep;

use super::server::Server;
use crate::disk::blocking;
use crate::disk::room::Space;
use crate::disk::served::Installed;
use crate::disk::staging::Staging;
use crate::disk::state_dir::StateDir;
use crate::error::{Error, Kind, Result};
use crate::install::{self, DirectoryPruner};
use crate::repo::{Latest, Repo};

/// How long a wait for a grace period lasts before the store is asked for news.
const LONGEST_WAIT: Duration = Duration::from_secs(5);

pub struct RoomMaker<'a> {
    pub repo: &'a Repo,
    pub state: &'a Arc<StateDir>,
    pub pruner: &'a DirectoryPruner,
    pub server: &'a Server,
    pub latest: &'a Latest,
}

impl RoomMaker<'_> {
    /// For the checkpoint of that name. Fails as `Changed` if there will be room once a grace period is over.
    pub async fn make(&self, name: &str, needed: u64) -> Result<()> {
        let mut has_asked_server = false;
        loop {
            let state = self.state.clone();
            let space =
                blocking(move || Ok(state.room.space().map(|space| (space, Staging::of(&state).bytes()))));
            let Some((Space { free, margin }, staged)) = space.await?.filter(|_| needed > 0) else {
                return Ok(());
            };
            let free = free.saturating_add(staged);
            if free >= needed.saturating_add(margin) {
                return Ok(());
            }
            match self.delete_one(name).await? {
                Some(Duration::ZERO) => {}
                _ if free >= needed => return Ok(()),
                Some(left) => {
                    sleep(left.min(LONGEST_WAIT)).await;
                    return Err(Error::new(
                        Kind::Changed,
                        "waiting for the readers of an earlier checkpoint",
                    ));
                }
                None if !std::mem::replace(&mut has_asked_server, true) => {
                    self.drop_refused(name, needed - free).await?
                }
                None => {
                    let (needed, free, dir) = (ByteSize(needed), ByteSize(free), &self.state.dir);
                    return Err(Error::new(
                        Kind::Other,
                        format!(
                            "{name:?} needs {needed}, and {dir:?} has room for {free} beside what is in use"
                        ),
                    )
                    .remedy("give the disk room for two checkpoints, or leave out files with --exclude"));
                }
            }
        }
    }

    /// After a write has found the disk full, which a quota can cause at any time.
    pub async fn make_all(&self, name: &str) -> Result<()> {
        while self.delete_one(name).await? == Some(Duration::ZERO) {}
        Ok(())
    }

    /// Returns zero if it has deleted a checkpoint, and otherwise how long it is until one may go.
    async fn delete_one(&self, name: &str) -> Result<Option<Duration>> {
        let (ledger, mut in_use) = (self.state.ledger(), self.server.in_use());
        in_use.push(name.into());
        let Some((held, left)) = self.pruner.least_needed(&ledger, self.latest, &in_use) else {
            return Ok(None);
        };
        // The grace period is for readers of which we know nothing.
        if !left.is_zero() && !self.server.has_hooks() {
            return Ok(Some(left));
        }
        tracing::info!("deleting {:?} from the directory, to make room for {name:?}", held.name);
        install::delete_checkpoints(self.state, vec![held.id()]).await.map(|()| Some(Duration::ZERO))
    }

    /// Deletes the last install if the server has not taken it, and that frees what is `lacking`.
    async fn drop_refused(&self, name: &str, lacking: u64) -> Result<()> {
        let ledger = self.state.ledger();
        let Some(last) = ledger.held.last().filter(|last| last.name != name && ledger.installing.is_empty())
        else {
            return Ok(());
        };
        let held = |installed: &Installed| ledger.held.iter().find(|held| held.name == installed.name);
        let frees_enough = last.files().iter().map(|node| node.stamp.size).sum::<u64>() >= lacking;
        let Some(served) =
            self.server.give_up_on(&last.name, |own| frees_enough && held(own).is_some()).await
        else {
            return Ok(());
        };
        let Some(earlier) = held(&served) else { return Ok(()) };
        tracing::warn!(
            "deleting {:?}, which the server has not loaded, to make room for {name:?}",
            last.name
        );
        self.repo.transfer.vitals.readings().installed = Some(served.label);
        install::go_back_to(self.state, earlier, self.repo.settings.link.clone()).await
    }
}
