//! The documents through which the nodes of a job talk. Only the leader writes head; each other node writes its own
//! report, and the leader learns which have changed from one listing.

use std::collections::BTreeMap;
use std::time::Duration;

use tokio::time::Instant;

use super::prefix::{REREAD, Repo};
use crate::error::{Kind, Result, Tolerate};
use crate::model::document::{self, Link};
use crate::model::share::{Message, Order, Report};
use crate::model::team::Team;
use crate::model::{id, keys, limits};
use crate::store::Etag;
use crate::transfer::{Fetched, Unfenced};

struct Heard {
    etag: Etag,
    /// `None` if it is of another generation, or damaged.
    message: Option<Message>,
    at: Instant,
}

/// The latest message of each node in one generation.
#[derive(Default)]
pub struct Reports {
    generation: String,
    nodes: u32,
    heard: BTreeMap<u32, Heard>,
}

impl Reports {
    pub fn of(team: &Team) -> Self {
        Self { generation: team.generation.clone(), nodes: team.nodes, heard: BTreeMap::new() }
    }

    pub fn message(&self, rank: u32) -> Option<&Message> {
        self.heard.get(&rank)?.message.as_ref()
    }

    /// How long its report has stood unchanged.
    pub fn silence(&self, rank: u32) -> Duration {
        self.heard.get(&rank).map_or(Duration::MAX, |heard| heard.at.elapsed())
    }

    pub async fn refresh(&mut self, repo: &Repo) -> Result<()> {
        let listing = repo.transfer.list(keys::REPORTS).await?;
        let changed = listing.into_iter().filter_map(|listed| {
            let rank = listed.key.strip_prefix(keys::REPORTS)?.strip_suffix(".json")?.parse().ok()?;
            let known = self.heard.get(&rank).map(|heard| heard.etag.clone());
            (rank < self.nodes && known.as_ref() != Some(&listed.etag)).then_some((rank, known))
        });
        let reads = changed.collect::<Vec<_>>().into_iter().map(|(rank, known)| {
            let repo = repo.clone();
            async move { Ok((rank, read(&repo, rank, known).await.tolerate(Kind::Damaged)?.flatten())) }
        });
        for (rank, read) in repo.transfer.each(reads).await? {
            if let Some((report, etag)) = read {
                let message = (report.generation == self.generation).then_some(report.message);
                self.heard.insert(rank, Heard { etag, message, at: Instant::now() });
            }
        }
        Ok(())
    }
}

async fn read(repo: &Repo, rank: u32, known: Option<Etag>) -> Result<Option<(Report, Etag)>> {
    let key = keys::report(rank);
    REREAD
        .run(|| async {
            match repo.transfer.fetch(&key, limits::MANIFEST_BYTES, known.as_ref()).await? {
                Fetched::Found(bytes, etag) => {
                    Ok(Some((document::decode_sealed(&bytes, &repo.url().place(&key))?, etag)))
                }
                Fetched::Absent | Fetched::Unchanged => Ok(None),
            }
        })
        .await
}

#[expect(clippy::disallowed_methods, reason = "each node writes only its own report")]
pub async fn write(repo: &Repo, rank: u32, generation: &str, message: Message) -> Result<()> {
    let report = Report { generation: generation.into(), token: id::token(), message };
    Unfenced::new(&repo.transfer).put(&keys::report(rank), document::encode_sealed(&report)?).await.map(drop)
}

/// Fails as `Damaged` once the call is over.
pub async fn read_order(repo: &Repo, link: &Link) -> Result<Order> {
    repo.read_document(&link.name.object_key(), Some(link.sha256), limits::MANIFEST_BYTES).await
}
