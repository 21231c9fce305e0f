//! Taking over a prefix that another program wrote. Its newest checkpoint becomes a commit, and every
//! key found there is put on a list: none is ever pruned, and none is replaced before its bytes are safe.

use std::collections::BTreeSet;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use tokio::time::sleep;

use super::finder::has_no_state_file;
use super::foreign::{Foreign, Prospector, Sight};
use super::listing::Listing;
use super::writer::Footprint;
use super::{Attempt, Repo, Role, Writer};
use crate::disk::staging::Staging;
use crate::error::{Kind, Result, Tolerate};
use crate::layout::Checkpoint;
use crate::model::commit::Standing;
use crate::model::document::Link;
use crate::model::head::Head;
use crate::model::manifest::Manifest;
use crate::model::{keys, limits};

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Found {
    /// Keys whose bytes an adopted commit keeps.
    adopted: BTreeSet<String>,
    other: BTreeSet<String>,
    #[serde(skip)]
    rescued: BTreeSet<String>,
}

impl Found {
    pub fn is_adopted(&self, key: &str) -> bool {
        self.adopted.contains(key)
    }

    pub fn contains(&self, key: &str) -> bool {
        self.adopted.contains(key) || self.other.contains(key)
    }
}

impl Repo {
    pub(super) async fn found(&self, head: &Head) -> Result<Found> {
        let Some(link) = &head.found else { return Ok(Found::default()) };
        self.read_document(&link.name.document_key(), Some(link.sha256), limits::MANIFEST_BYTES).await
    }
}

impl Writer {
    /// Takes account of whatever another program has written, waiting while it holds its `.lock`.
    /// What it downloads goes to `staging`, for the restore to use.
    pub async fn survey(&mut self, staging: Option<&Staging>) -> Result<()> {
        self.take_account(staging, false).await
    }

    /// Whether another program had put a checkpoint of this run at these keys.
    pub fn has_found(&self, checkpoint: &Checkpoint) -> bool {
        self.view().head.rewinds == 0
            && checkpoint.files().all(|node| self.found.contains(node.path.as_str()))
    }

    /// Like `survey`, but a `.lock` or data that makes no sense is no obstacle.
    pub async fn survey_by_force(&mut self) -> Result<()> {
        self.take_account(None, true).await
    }

    /// Removes `.lock` once what it guards is in order. Another program's files are left as they are.
    pub async fn unlock(&mut self) -> Result<()> {
        if !self.view().head.surveyed {
            return self.lift_lock().await;
        }
        self.survey_by_force().await?;
        self.recover().await
    }

    async fn take_account(&mut self, staging: Option<&Staging>, forced: bool) -> Result<()> {
        let view = self.view();
        self.found = self.repo.found(&view.head).await?;
        if view.head.surveyed
            && !has_no_state_file(&view.head)
            && self.repo.state_is_ours(&view.head, &mut Default::default()).await?
        {
            return Ok(());
        }
        let repo = if forced { self.repo.heedless() } else { self.repo.clone() };
        let (mut prospector, mut is_announced) = (Prospector::default(), false);
        loop {
            match prospector.look(&repo, view.head.surveyed.then_some(&*view)).await? {
                Sight::Senseless(_, error) if !forced => return Err(error),
                Sight::Nothing(_) if view.head.surveyed => return Ok(()),
                Sight::Nothing(listing) | Sight::Senseless(listing, _) => {
                    return self.record_found(&listing).await;
                }
                Sight::Found(foreign) => {
                    if let Some(manifest) =
                        foreign.download(staging, &|_| true).await.tolerate(Kind::Changed)?
                    {
                        return self.adopt(&foreign, manifest).await;
                    }
                }
                Sight::Busy(why) if !std::mem::replace(&mut is_announced, true) => {
                    tracing::info!("waiting for {}: {why}", repo.url())
                }
                Sight::Busy(_) => {}
            }
            self.lease.confirm().await?;
            sleep(repo.settings.poll).await;
        }
    }

    async fn record_found(&mut self, listing: &Listing) -> Result<()> {
        let found = self.list_found(listing, None).await?;
        let surveyed = self.lease.update(|head, _| {
            (head.surveyed, head.found) = (true, found.clone());
            Ok(())
        });
        surveyed.await
    }

    async fn adopt(&mut self, foreign: &Foreign, manifest: Manifest) -> Result<()> {
        let found = self.list_found(&foreign.listing, Some(&manifest)).await?;
        let is_safe_in_place = manifest.step > self.view().head.retired_step
            && manifest.entries.iter().all(|entry| !entry.shared);
        let manifest = match is_safe_in_place {
            true => {
                let attempt = Attempt::new(&manifest.name, manifest.step);
                self.repo.announce(&attempt).await?;
                Arc::new(Manifest { id: attempt.id, ..manifest })
            }
            false => self.move_to_objects(manifest).await?,
        };
        let mut commit = self.repo.store_manifest(&self.lease, &manifest, Standing::Adopted).await?;
        commit.source = "adopted".into();
        let entered = self.enter(&manifest, &commit, Role::Newest, |head| {
            (head.surveyed, head.found) = (true, found.clone());
            (head.ready, head.finished) =
                (foreign.listing.has(keys::READY), foreign.listing.has(keys::FINISHED));
        });
        entered.await?;
        tracing::info!(commit = %commit.id, "adopted {:?}, which another program wrote", commit.name);
        Ok(())
    }

    async fn list_found(&mut self, listing: &Listing, adopted: Option<&Manifest>) -> Result<Option<Link>> {
        let view = self.view();
        self.found.adopted.extend(
            adopted.iter().flat_map(|manifest| &manifest.entries).map(|entry| entry.path.as_str().to_owned()),
        );
        let mut ours = BTreeSet::<u64>::new();
        for commit in &view.commits {
            ours.extend(
                self.footprint(commit)
                    .await
                    .tolerate(Kind::Damaged)?
                    .iter()
                    .flat_map(|footprint| &footprint.all),
            );
        }
        let is_other = |key: &&String| {
            !keys::MARKERS.contains(&key.as_str())
                && !self.found.adopted.contains(*key)
                && !ours.contains(&Footprint::hash(key))
        };
        self.found.other.extend(listing.objects.keys().filter(is_other).cloned());
        if self.found.adopted.is_empty() && self.found.other.is_empty() {
            return Ok(None);
        }
        self.repo.write_linked("found", &self.found).await.map(Some)
    }

    /// To be called before a plain key is overwritten or a state file is removed.
    pub(super) async fn rescue(&mut self, key: &str) -> Result<()> {
        if !self.found.other.contains(key) || self.found.rescued.contains(key) {
            return Ok(());
        }
        let (transfer, shelter) = (&self.repo.transfer, keys::rescue(key));
        if transfer.stat(&shelter).await?.is_none()
            && let Some(listed) = transfer.stat(key).await?
        {
            self.lease.confirm().await?;
            transfer.preserve(key, &shelter, listed.size).await?;
            tracing::warn!(
                "another program wrote {}; its bytes are now at {}",
                transfer.url.place(key),
                transfer.url.place(&shelter)
            );
        }
        self.found.rescued.insert(key.into());
        Ok(())
    }
}
