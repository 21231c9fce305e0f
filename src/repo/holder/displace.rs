//! Clears the way for a checkpoint whose plain copies would overwrite bytes that a kept commit needs.
//! The version that a save replaces is dropped; any other is first copied to objects of its own.

use std::collections::BTreeSet;
use std::sync::Arc;

use super::fenced::Fenced;
use super::inventory::Inventory;
use super::key_set::{self, KeySet, may_share_keys};
use super::manifests;
use crate::error::{Kind, Result, Tolerate};
use crate::model::commit::{Commit, Standing};
use crate::model::head::Head;
use crate::model::id::CommitId;
use crate::model::manifest::{Content, Location, Manifest};
use crate::model::time::Timestamp;
use crate::repo::attempt::{self, Attempt};

pub struct Displaced {
    old: CommitId,
    was_protected: bool,
    /// The same checkpoint under a new id: with no bytes at plain keys, or with other run files.
    moved: Option<Commit>,
}

impl Displaced {
    pub fn by_amendment(old: &Commit, amended: Commit) -> Self {
        Self { old: old.id.clone(), was_protected: false, moved: Some(amended) }
    }

    /// False if the commit has been pinned or tagged since it was judged.
    pub fn apply(&self, head: &mut Head, commits: &mut Vec<Commit>) -> bool {
        let Some(index) = commits.iter().position(|commit| commit.id == self.old && commit.is_kept()) else {
            return true;
        };
        if self.moved.is_none() && !self.was_protected && head.protects(&self.old) {
            return false;
        }
        let old = commits[index].clone();
        commits[index].dropped = Some(Timestamp::now());
        head.retire(old.step);
        match &self.moved {
            Some(moved) => {
                head.restored.iter_mut().filter(|id| **id == old.id).for_each(|id| id.clone_from(&moved.id));
                head.pass_on_marks(&old.id, &moved.id);
                // A commit of another series may need the keys of the newest, which then stays the newest.
                let is_newest = head.is_newest(&old.id);
                let Commit { id, manifest_sha256, best, spared, run_files, shares, .. } = moved.clone();
                let first_id = Some(old.version().clone());
                let moved = Commit { id, manifest_sha256, best, spared, run_files, shares, first_id, ..old };
                if is_newest {
                    head.newest = Some(moved.clone());
                }
                commits.insert(index, moved);
            }
            None => head.pins.retain(|id| *id != old.id),
        }
        true
    }
}

#[derive(Clone, Copy)]
pub enum Arrival<'a> {
    /// It replaces the version of its name, unless a pin or a tag keeps that. The commit that it has `repaired` passes those on.
    Save { repaired: Option<&'a CommitId> },
    /// The run goes back to it, so it replaces nothing.
    Return,
}

pub async fn make_way(
    fenced: &Fenced,
    inventory: &mut Inventory,
    incoming: &Manifest,
    arrival: Arrival<'_>,
) -> Result<Vec<Displaced>> {
    let (is_save, repaired) = match arrival {
        Arrival::Save { repaired } => (true, repaired),
        Arrival::Return => (false, None),
    };
    let view = fenced.view();
    let is_near = |commit: &&Commit| {
        commit.id != incoming.id
            && commit.step.is_some()
            && (may_share_keys(commit, &incoming.name, incoming.step) || commit.step == incoming.step)
    };
    let copies = incoming.plain_copies();
    let overwritten: BTreeSet<_> = copies.map(|(entry, _)| key_set::hash(entry.path.as_str())).collect();
    let (own, mut displaced) = (KeySet::of(incoming), Vec::new());
    for commit in view.kept().filter(is_near).collect::<Vec<_>>() {
        let (is_namesake, was_protected) = (
            commit.name == incoming.name && commit.step == incoming.step,
            view.head.protects(&commit.id) && repaired != Some(&commit.id),
        );
        // Nothing shows whether the trainer has resumed from it, or has begun anew beside its numbered copy.
        let may_be_ahead = view.head.restored.as_ref() == Some(&commit.id)
            && incoming.habits.later_save.is_some()
            && incoming.counters.is_empty();
        let is_replaced = is_save
            && !may_be_ahead
            && is_namesake
            && !was_protected
            && commit.is_current()
            && matches!(commit.standing, Standing::Regular | Standing::Damaged | Standing::Pending);
        let mut moved = None;
        if !is_replaced {
            let sole = inventory.key_set(commit).await.tolerate(Kind::Damaged)?.unwrap_or_default();
            let is_in_the_way = if is_namesake {
                !sole.sole.is_subset(&own.sole)
            } else {
                !sole.sole.is_disjoint(&overwritten)
            };
            if !is_in_the_way {
                continue;
            }
            moved = relocate(
                fenced,
                inventory,
                commit,
                if was_protected { Losses::Accepted } else { Losses::Refused },
            )
            .await
            .tolerate(Kind::Damaged)?;
            if moved.is_none() {
                tracing::warn!(
                    "dropping the damaged commit {} of {:?}, whose keys are needed",
                    commit.id,
                    commit.name
                );
            }
        }
        displaced.push(Displaced { old: commit.id.clone(), was_protected, moved });
    }
    Ok(displaced)
}

/// What to do about a file that is no longer at its plain key.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Losses {
    Refused,
    /// The commit stays damaged, and keeps its other files.
    Accepted,
}

async fn relocate(fenced: &Fenced, inventory: &Inventory, commit: &Commit, losses: Losses) -> Result<Commit> {
    let manifest = Manifest::clone(&*inventory.manifest(commit).await?);
    manifests::store(fenced, &move_to_objects(fenced, manifest, losses).await?, commit.standing).await
}

/// Gives the manifest a new id, and each file that lives at its plain key an object of its own.
pub async fn move_to_objects(
    fenced: &Fenced,
    mut manifest: Manifest,
    losses: Losses,
) -> Result<Arc<Manifest>> {
    let (mut attempt, mut copies) = (Attempt::new(&manifest.name, manifest.step), Vec::new());
    for (index, entry) in manifest.entries.iter_mut().enumerate() {
        if let Content::File(stored) = &mut entry.content
            && stored.at == Location::Plain
        {
            let (name, sums) = (attempt.blob(index), stored.sums.clone());
            let (fenced, from, to) = (fenced.clone(), entry.path.clone(), name.object_key());
            attempt.large.push(to.clone());
            copies.push(async move {
                match fenced.preserve(from.as_str(), &to, sums.size).await {
                    Err(error) if error.kind == Kind::Damaged && losses == Losses::Accepted => Ok(()),
                    preserved => preserved.map(drop),
                }
            });
            (stored.at, stored.copied) = (Location::Object(name), true);
        }
    }
    attempt::announce(&fenced.repo, &attempt).await?;
    fenced.repo.transfer.each(copies).await?;
    Ok(Arc::new(Manifest { id: attempt.id, ..manifest }))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::retention::tests::commit;

    #[test]
    fn the_newest_commit_stays_the_newest_under_its_new_id() {
        let (old, moved) = (commit(1, Some(100)), commit(2, Some(100)));
        let (mut head, mut commits) =
            (Head { newest: Some(old.clone()), ..Head::default() }, vec![old.clone()]);
        let displaced = Displaced { old: old.id, was_protected: false, moved: Some(moved.clone()) };
        assert!(displaced.apply(&mut head, &mut commits));
        let kept: Vec<_> =
            commits.iter().filter(|commit| commit.is_kept()).map(|commit| &commit.id).collect();
        assert_eq!(kept, [&moved.id]);
        assert!(head.is_newest(&moved.id));
    }
}
