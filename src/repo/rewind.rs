//! The only ways in which the newest commit moves back. Each deletes no commit: those that are
//! passed over stay in the catalog, marked, until retention drops them.

use super::Writer;
use crate::error::{Error, Kind, Result, Tolerate};
use crate::layout::{Layout, files};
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
        self.withdraw_deltas().await?;
        if !self.view().head.is_newest(&target.id) {
            let saved_ns = manifest.entries.iter().map(|entry| entry.mtime_ns).max();
            self.lease.confirm().await?;
            self.repo
                .abandon_side_files(|record| {
                    Some(record.mtime_ns) > saved_ns && files::is_weights(&record.node())
                })
                .await?;
        }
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
            head.deltas.clear();
            Ok(())
        });
        moved.await?;
        self.withdraw_markers().await?;
        self.recover().await
    }

    /// So that a reader of the plain keys does not take a checkpoint that was passed over for the newest.
    async fn withdraw_markers(&mut self) -> Result<()> {
        let view = self.view();
        let may_have_marker = |commit: &Commit| {
            Layout::named(&commit.layout)
                .is_none_or(|layout| layout.description().is_some_and(|d| !d.marker.is_empty()))
        };
        let is_passed_over =
            |commit: &&Commit| commit.step > view.head.newest_step() && commit.standing != Standing::Behind;
        for commit in
            view.kept().filter(is_passed_over).filter(|commit| may_have_marker(commit)).collect::<Vec<_>>()
        {
            let Some(manifest) = self.manifest(commit).await.tolerate(Kind::Damaged)? else { continue };
            let markers = manifest.data_files().filter(|(entry, stored)| entry.marker && stored.copied);
            let markers = markers.map(|(entry, _)| entry.path.as_str().to_owned()).collect();
            let markers = self.unclaimed(markers, Vec::new()).await?;
            self.lease.confirm().await?;
            self.repo.transfer.delete_all(markers).await?;
        }
        Ok(())
    }

    /// Abandons every commit, so that the next run starts from nothing.
    pub async fn reset(&mut self) -> Result<()> {
        let rewinds = self.view().head.rewinds.saturating_add(1);
        self.lease.confirm().await?;
        self.repo.abandon_side_files(|_| true).await?;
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
        self.withdraw_markers().await?;
        // Another program's state file would make the prefix read as that program's again.
        for key in Layout::CODED.into_iter().filter_map(Layout::state_path) {
            self.remove_state(key).await?;
        }
        self.recover().await
    }
}
