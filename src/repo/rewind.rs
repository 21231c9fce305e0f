//! The only ways in which the newest commit moves back. Each deletes nothing: the commits that are
//! passed over stay in the catalog, marked, until retention drops them.

use super::Writer;
use crate::error::{Error, Kind, Result};
use crate::layout::Layout;
use crate::model::commit::{Commit, CommitId, Standing};
use crate::model::head::Head;
use crate::model::time::Timestamp;

impl Writer {
    /// Makes `target` the newest commit, and abandons all that came after it.
    pub async fn roll_back(&mut self, target: &Commit) -> Result<()> {
        if target.standing == Standing::Damaged {
            return Err(Error::new(
                Kind::Damaged,
                format!("the commit {} of {:?} is damaged", target.id, target.name),
            )
            .remedy("choose another from `ckpt-sync ls`"));
        }
        let manifest = self.manifest(target).await?;
        self.repo.check_presence(&manifest).await?;
        let rewinds = self.view().head.rewinds.saturating_add(1);
        self.go_back(target, |head, commits| {
            (head.rewinds, head.ready, head.finished) = (rewinds, true, false);
            for commit in commits.iter_mut().filter(|commit| commit.is_kept()) {
                if commit.id == target.id {
                    commit.abandoned = None;
                    commit.standing =
                        if commit.standing == Standing::Behind { Standing::Regular } else { commit.standing };
                } else if commit.age_order() > target.age_order() || commit.standing == Standing::Behind {
                    commit.abandoned.get_or_insert_with(Timestamp::now);
                }
            }
        })
        .await
    }

    /// Makes `target` the newest commit because those after it failed their check.
    pub async fn fall_back(&mut self, target: &Commit, damaged: &[CommitId]) -> Result<()> {
        self.go_back(target, |head, commits| {
            head.finished = false;
            commits
                .iter_mut()
                .filter(|commit| damaged.contains(&commit.id))
                .for_each(|commit| commit.standing = Standing::Damaged);
        })
        .await
    }

    async fn go_back(&mut self, target: &Commit, change: impl Fn(&mut Head, &mut Vec<Commit>)) -> Result<()> {
        let displaced = self.make_way(&*self.manifest(target).await?, false).await?;
        self.raise_lock().await?;
        let moved = self.lease.update(|head, commits| {
            displaced.iter().try_for_each(|displaced| displaced.apply(head, commits))?;
            change(head, commits);
            head.newest = commits.iter().find(|commit| commit.id == target.id).cloned();
            Ok(())
        });
        moved.await?;
        self.recover().await
    }

    /// Abandons every commit, so that the next run starts from nothing.
    pub async fn reset(&mut self) -> Result<()> {
        let rewinds = self.view().head.rewinds.saturating_add(1);
        self.raise_lock().await?;
        let emptied = self.lease.update(|head, commits| {
            (head.rewinds, head.newest, head.restored, head.ready, head.finished) =
                (rewinds, None, None, false, false);
            for commit in commits {
                commit.abandoned.get_or_insert_with(Timestamp::now);
            }
            Ok(())
        });
        emptied.await?;
        // Another program's state file would make the prefix read as that program's again.
        for key in Layout::CODED.into_iter().filter_map(Layout::state_path) {
            self.remove_state(key).await?;
        }
        self.recover().await
    }
}
