//! One download of a follower's. It makes room first, holds the commit in the store if the link is slow, and polls the
//! tag meanwhile, so that a server gets no checkpoint that the tag has been taken back from and a rollback waits for no download.

use std::sync::Arc;

use tokio::sync::Notify;
use tokio::time::sleep;

use super::room::RoomMaker;
use super::setbacks::Setbacks;
use crate::disk::state_dir::StateDir;
use crate::error::Result;
use crate::install::{self, Selection, Verified};
use crate::model::commit::CheckpointLabel;
use crate::repo::{Finder, Latest, Look, Repo, Source, holds};

pub struct Download<'a> {
    pub repo: &'a Repo,
    pub state: &'a Arc<StateDir>,
    pub selection: &'a Selection,
    pub setbacks: &'a Setbacks,
    /// `None` for `pull`, which deletes nothing and keeps to the checkpoint that it has chosen.
    pub room: Option<RoomMaker<'a>>,
}

impl Download<'_> {
    /// `None` if the tag leaves the checkpoint meanwhile.
    pub async fn run(self, source: &Source) -> Result<Option<Verified>> {
        let (Self { repo, state, selection, setbacks, room }, has_room) = (self, Notify::new());
        let make_room = async |name: String, needed| match &room {
            Some(room) => room.make(&name, needed).await.inspect(|()| has_room.notify_one()),
            None => Ok(()),
        };
        let recalled = async {
            // A deletion that is cut off would go on under the next install.
            has_room.notified().await;
            until_recalled(repo, source.into(), setbacks.was_recalled).await
        };
        let staged = Box::pin(async {
            tokio::select! {
                biased;
                staged = install::stage_making_room(repo, state, source, selection, make_room) => staged.map(Some),
                () = recalled, if repo.settings.tag.is_some() => Ok(None),
            }
        });
        match source.full_commit().filter(|_| setbacks.is_slow) {
            Some(commit) => holds::holding(repo, &state.id, &commit.id, staged).await,
            None => staged.await,
        }
    }
}

/// Returns once the download is to be given up. After one `was_recalled`, the next goes on if the tag only moves to later
/// checkpoints, or a slow follower of a busy tag would never install any.
async fn until_recalled(repo: &Repo, staged: CheckpointLabel, was_recalled: bool) {
    let mut finder = Finder::for_reader(repo);
    loop {
        sleep(repo.settings.poll).await;
        let now = match finder.look().await {
            Ok(Look::Seen(Latest { source: Some(now), .. })) => CheckpointLabel::from(&now),
            Ok(_) => return,
            // The download meets the same, and says so.
            Err(_) => continue,
        };
        let is_installed =
            repo.transfer.vitals.readings().installed.as_ref().is_some_and(|own| own.version == now.version);
        let is_later = (now.step, now.created) > (staged.step, staged.created) && !is_installed;
        if now.version != staged.version && !(was_recalled && is_later) {
            return;
        }
    }
}
