//! `.ready`, `.finished` and the bulletin. A marker changes in head first and then as a key, and head
//! says which run it belongs to in the same write that withdraws the last run's.

use super::Writer;
use crate::config::ReadyWhen;
use crate::error::{Error, Result};
use crate::model::head::Head;
use crate::model::keys;
use crate::model::manifest::Manifest;
use crate::model::path::RelPath;
use crate::store::Condition;

#[derive(Default)]
pub struct Bulletin {
    /// Whether it has been posted since the alias was last copied.
    pub is_up: bool,
    failure: Option<Error>,
}

impl Writer {
    /// Raises or withdraws the markers. `None` leaves one as it is.
    pub async fn mark(&mut self, ready: Option<bool>, finished: Option<bool>) -> Result<()> {
        let head = self.view().head.clone();
        let wanted = (ready.unwrap_or(head.ready), finished.unwrap_or(head.finished));
        if wanted == (head.ready, head.finished) {
            return Ok(());
        }
        if wanted.1 {
            self.withdraw_deltas().await?;
        }
        let marked = self.lease.update(|head, _| {
            (head.ready, head.finished) = wanted;
            Ok(())
        });
        marked.await?;
        self.mirror().await
    }

    /// Whether we have a run id, and the markers are still another run's.
    pub fn is_new_run(&self) -> bool {
        self.repo.settings.run_id.is_some() && self.repo.settings.run_id != self.view().head.run
    }

    /// Puts this publisher's run id and names for the markers in head.
    pub async fn claim_markers(&mut self) -> Result<()> {
        let (settings, before, is_new_run) =
            (self.repo.settings.clone(), self.view().head.clone(), self.is_new_run());
        let claim = |head: &mut Head| {
            head.run.clone_from(&settings.run_id);
            (head.ready_name, head.finished_name) =
                (settings.ready_name.clone(), settings.finished_name.clone());
            head.finished &= !is_new_run;
            head.ready &= !is_new_run || settings.ready_when == ReadyWhen::FirstCommit;
        };
        let mut claimed = before.clone();
        claim(&mut claimed);
        if claimed == before {
            return Ok(());
        }
        for (old, new) in
            [(before.ready_name, claimed.ready_name), (before.finished_name, claimed.finished_name)]
        {
            if let Some(old) = old.filter(|old| Some(old) != new.as_ref()) {
                self.remove_state(old.as_str()).await?;
            }
        }
        let written = self.lease.update(|head, _| {
            claim(head);
            Ok(())
        });
        written.await?;
        self.recover().await
    }

    fn keys_of(&self, marker: &str) -> Vec<String> {
        let head = &self.view().head;
        let other = if marker == keys::READY { &head.ready_name } else { &head.finished_name };
        let other = other.as_ref().filter(|name| !keys::is_reserved(name)).map(RelPath::as_str);
        [marker].into_iter().chain(other).map(String::from).collect()
    }

    /// Whether the marker is up. One whose keys disagree counts as the opposite of `wanted`.
    pub(super) async fn sense_marker(&self, marker: &str, wanted: bool) -> Result<bool> {
        for key in self.keys_of(marker) {
            if self.repo.transfer.stat(&key).await?.is_some() != wanted {
                return Ok(!wanted);
            }
        }
        Ok(wanted)
    }

    pub(super) async fn set_marker(&mut self, marker: &str, is_up: bool) -> Result<bool> {
        for key in self.keys_of(marker) {
            self.rescue(&key).await?;
            self.lease.confirm().await?;
            if is_up {
                self.repo.transfer.write(&key, "", Condition::Always).await?;
            } else {
                self.repo.transfer.delete(&key).await?;
            }
        }
        Ok(is_up)
    }

    /// As Pipeline-PSRO's `cloud_storage.py` does: the key is the body, and with `_` for `/` the name.
    /// A failure holds back no commit; it is tried again with the next one, and at the next check.
    pub(super) async fn post_bulletin(&mut self, newest: Option<&Manifest>) {
        let board = self.repo.bulletins.as_ref().filter(|_| !self.bulletin.is_up);
        let Some((board, alias)) =
            board.zip(newest.and_then(|newest| newest.entries.iter().find(|entry| entry.alias)))
        else {
            return;
        };
        let key = self.repo.url().full_key(alias.path.as_str());
        let posted = board.write(&format!("{}.txt", key.replace('/', "_")), key, Condition::Always).await;
        let failure = posted.err().map(|error| error.context("cannot post the bulletin"));
        self.bulletin = Bulletin { is_up: failure.is_none(), failure };
    }

    pub fn bulletin_failure(&self) -> Option<Error> {
        self.bulletin.failure.clone()
    }
}
