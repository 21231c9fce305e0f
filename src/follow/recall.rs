//! Polls a tag while its checkpoint downloads, so that a server gets no checkpoint that the tag has been taken back from, and
//! a rollback waits for no download.

use tokio::time::sleep;

use crate::model::commit::CheckpointLabel;
use crate::repo::{Finder, Latest, Look, Repo};

/// Returns once the download is to be given up. After one `was_recalled`, the next goes on if the tag only moves to later
/// checkpoints, or a slow follower of a busy tag would never install any.
pub async fn watch(repo: &Repo, staged: CheckpointLabel, was_recalled: bool) {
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
