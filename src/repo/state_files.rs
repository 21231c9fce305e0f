//! Tells from the state files in a prefix whether another program has written there since our newest commit.

use std::collections::BTreeMap;

use super::prefix::Repo;
use crate::error::{Kind, Result, Tolerate};
use crate::layout::Layout;
use crate::model::head::Head;
use crate::model::limits;
use crate::store::Etag;
use crate::transfer::Fetched;

/// The ETag of each state file when it was last judged, or `None` where there was none.
pub type Judged = BTreeMap<&'static str, Option<Etag>>;

pub fn keys_for(head: &Head) -> Vec<&'static str> {
    let is_possible =
        |layout: &Layout| head.newest.as_ref().is_none_or(|newest| newest.layout == layout.name());
    Layout::CODED.into_iter().filter(is_possible).filter_map(Layout::state_path).collect()
}

/// Whether only a listing can show that another program has had a turn.
pub fn are_absent(head: &Head) -> bool {
    head.newest.as_ref().is_none_or(|newest| newest.step.is_some() && keys_for(head).is_empty())
}

/// True if each state file is absent, is the newest commit's, or is as it was when last judged.
pub async fn are_ours(repo: &Repo, head: &Head, judged: &mut Judged) -> Result<bool> {
    let mut is_ours = true;
    for key in keys_for(head) {
        let known = judged.get(key).cloned().flatten();
        match repo
            .transfer
            .fetch(key, limits::STATE_FILE_BYTES, known.as_ref())
            .await
            .tolerate(Kind::Damaged)?
        {
            None | Some(Fetched::Unchanged) => {}
            Some(Fetched::Absent) => drop(judged.insert(key, None)),
            Some(Fetched::Found(bytes, etag)) => {
                let manifest = match &head.newest {
                    Some(newest) => repo.shared_manifest(newest).await.tolerate(Kind::Damaged)?,
                    None => None,
                };
                is_ours &=
                    manifest.is_some_and(|manifest| manifest.state_files().any(|(_, ours)| ours == bytes));
                judged.insert(key, Some(etag));
            }
        }
    }
    Ok(is_ours)
}
