//! `--write-once`: finds the files of a checkpoint whose keys already hold other bytes.

use std::sync::Arc;

use crate::disk::blocking;
use crate::error::Result;
use crate::model::node::Node;
use crate::model::path::RelPath;
use crate::publish::find::pin::Pinned;
use crate::repo::Repo;
use crate::transfer::Downloader;

pub fn guarded<'a>(repo: &'a Repo, pinned: &'a Pinned) -> impl Iterator<Item = &'a Node> {
    pinned.checkpoint.files().filter(|node| repo.settings.write_once.matches_within(node.path.as_str()))
}

pub async fn overwrites(
    repo: &Repo,
    pinned: &Arc<Pinned>,
    may_differ: impl Fn(&Node) -> bool,
) -> Result<Vec<RelPath>> {
    let mut paths = Vec::new();
    for node in guarded(repo, pinned).filter(|node| may_differ(node)) {
        let Some(present) = repo.transfer.stat(node.path.as_str()).await? else { continue };
        let (owner, member) = (pinned.clone(), node.clone());
        let file = blocking(move || owner.open(&member)).await?;
        if Downloader::new(&repo.transfer).equals(&file, &present).await?.is_none() {
            paths.push(node.path.clone());
        }
    }
    Ok(paths)
}
