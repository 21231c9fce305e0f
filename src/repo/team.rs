//! The documents through which the nodes of a job talk. Only node 0 writes head; each other node writes
//! its own report, and node 0 learns which have changed from one listing.

use std::collections::BTreeMap;
use std::time::Duration;

use tokio::time::Instant;

use super::{Claim, Repo, Writer, reread};
use crate::error::{Error, Kind, Result, Tolerate};
use crate::model::commit::CommitId;
use crate::model::digest::Digest;
use crate::model::document::{self, Link};
use crate::model::keys::{self, Name};
use crate::model::limits;
use crate::model::share::{Order, Report, Word};
use crate::model::team::{Ranks, Team};
use crate::store::{Condition, Etag};
use crate::transfer::Fetched;

struct Heard {
    etag: Etag,
    /// `None` if it is of another generation, or damaged.
    word: Option<Word>,
    at: Instant,
}

/// The latest word of each node in one generation.
pub struct Roll {
    generation: String,
    nodes: u32,
    heard: BTreeMap<u32, Heard>,
}

impl Roll {
    pub fn of(team: &Team) -> Self {
        Self { generation: team.generation.clone(), nodes: team.nodes, heard: BTreeMap::new() }
    }

    pub fn word(&self, rank: u32) -> Option<&Word> {
        self.heard.get(&rank)?.word.as_ref()
    }

    /// How long its report has stood unchanged.
    pub fn silence(&self, rank: u32) -> Duration {
        self.heard.get(&rank).map_or(Duration::MAX, |heard| heard.at.elapsed())
    }

    pub async fn call(&mut self, repo: &Repo) -> Result<()> {
        let listing = repo.transfer.list(keys::REPORTS).await?;
        let changed = listing.into_iter().filter_map(|listed| {
            let rank = listed.key.strip_prefix(keys::REPORTS)?.strip_suffix(".json")?.parse().ok()?;
            let known = self.heard.get(&rank).map(|heard| heard.etag.clone());
            (rank < self.nodes && known.as_ref() != Some(&listed.etag)).then_some((rank, known))
        });
        let reads = changed.collect::<Vec<_>>().into_iter().map(|(rank, known)| {
            let repo = repo.clone();
            async move { Ok((rank, repo.read_report(rank, known).await.tolerate(Kind::Damaged)?.flatten())) }
        });
        for (rank, read) in repo.transfer.each(reads).await? {
            if let Some((report, etag)) = read {
                let word = (report.generation == self.generation).then_some(report.word);
                self.heard.insert(rank, Heard { etag, word, at: Instant::now() });
            }
        }
        Ok(())
    }
}

impl Repo {
    async fn read_report(&self, rank: u32, known: Option<Etag>) -> Result<Option<(Report, Etag)>> {
        let key = keys::report(rank);
        reread(|| async {
            match self.transfer.fetch(&key, limits::MANIFEST_BYTES, known.as_ref()).await? {
                Fetched::Found(bytes, etag) => {
                    Ok(Some((document::decode_sealed(&bytes, &self.url().place(&key))?, etag)))
                }
                Fetched::Absent | Fetched::Unchanged => Ok(None),
            }
        })
        .await
    }

    pub async fn report(&self, rank: u32, generation: &str, word: Word) -> Result<()> {
        let report = Report { generation: generation.into(), token: keys::token(), word };
        self.transfer
            .write(&keys::report(rank), document::encode_sealed(&report)?, Condition::Always)
            .await
            .map(drop)
    }

    /// Fails as `Damaged` once the call is over.
    pub async fn order(&self, link: &Link) -> Result<Order> {
        self.read_document(&link.name.object_key(), Some(link.sha256), limits::MANIFEST_BYTES).await
    }

    /// Does for a silent node 0 what it would do on its return, if it has left `.lock` up.
    pub async fn tidy_for_absent_holder(&self) -> Result<()> {
        if self.transfer.stat(keys::LOCK).await?.is_none() {
            return Ok(());
        }
        let Some(mut writer) = Writer::acquire(self, &Claim::once()).await.tolerate(Kind::LeaseHeld)? else {
            return Ok(());
        };
        tracing::warn!("node 0 is silent; removing the .lock that it left");
        let tidied = async {
            writer.lease.note_missing(Ranks::of([0]));
            writer.change_team(|team| team.call = None).await.tolerate(Kind::Outlived)?;
            writer.survey(None).await?;
            writer.recover().await
        };
        let tidied = tidied.await;
        writer.release().await.and(tidied)
    }
}

impl Writer {
    /// Begins a generation, or with `None` ends the one that there is.
    pub async fn set_team(&self, team: Option<Team>) -> Result<()> {
        self.lease
            .update(|head, _| {
                head.team = team.clone();
                Ok(())
            })
            .await
    }

    pub async fn change_team(&self, change: impl Fn(&mut Team)) -> Result<()> {
        let gone = || Error::new(Kind::Outlived, "head names no generation of the job");
        self.lease.update(|head, _| head.team.as_mut().map(&change).ok_or_else(gone)).await
    }

    /// It lies among the attempt's objects, so that it is collected with them.
    pub async fn write_order(&self, id: &CommitId, order: &Order) -> Result<Link> {
        let (name, bytes) = (Name::order(id), document::encode(order)?);
        let sha256 = Digest::of(&bytes);
        self.repo.transfer.write(&name.object_key(), bytes, Condition::Always).await?;
        Ok(Link { name, sha256 })
    }
}
