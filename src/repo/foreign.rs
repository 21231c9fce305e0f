//! A prefix as another program wrote it. With no manifest to go by, a checkpoint counts only if no
//! live `.lock` was seen before its download, and its ETags were the same afterwards.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use tokio::time::Instant;

use super::{Repo, View};
use crate::disk::staging::Staging;
use crate::error::{Error, IoContext, Kind, Result};
use crate::layout::{self, Checkpoint, Layout, Rules, Status, Tree};
use crate::model::commit::CommitId;
use crate::model::digest::{Digest, Hasher};
use crate::model::manifest::{Content, Entry, Location, Manifest, Stored};
use crate::model::node::{Node, NodeKind, Stamp};
use crate::model::path::RelPath;
use crate::model::time::{Timestamp, spoken};
use crate::model::{keys, limits};
use crate::store::Listed;
use crate::transfer::{Expected, Fetched, Transfer};

/// An object has no mode, so it gets that of a new file.
const FILE_MODE: u32 = 0o644;

pub struct Listing {
    transfer: Transfer,
    pub objects: BTreeMap<String, Listed>,
    nodes: Vec<Node>,
}

impl Listing {
    async fn take(transfer: &Transfer) -> Result<Self> {
        let all = transfer.list("").await?;
        let nested_head = format!("/{}", keys::HEAD);
        let other_runs: Vec<_> = all
            .iter()
            .filter_map(|listed| Some(format!("{}/", listed.key.strip_suffix(&nested_head)?)))
            .collect();
        let belongs = |listed: &Listed| {
            !listed.key.split('/').any(|name| name == keys::PRIVATE)
                && !other_runs.iter().any(|run| listed.key.starts_with(run))
        };
        let objects: BTreeMap<_, _> =
            all.into_iter().filter(belongs).map(|listed| (listed.key.clone(), listed)).collect();
        let describe = |listed: &Listed| {
            let stamp = Stamp {
                inode: 0,
                size: listed.size,
                mtime_ns: listed.modified_ns,
                ctime_ns: listed.modified_ns,
            };
            Some(Node {
                path: RelPath::new(listed.key.as_str()).ok()?,
                kind: NodeKind::File,
                mode: FILE_MODE,
                stamp,
            })
        };
        // A key that is no plain path, such as a console's "folder/", is never downloaded.
        Ok(Self {
            transfer: transfer.clone(),
            nodes: objects.values().filter_map(describe).collect(),
            objects,
        })
    }

    pub fn has(&self, key: &str) -> bool {
        self.objects.contains_key(key)
    }

    fn digest<'a>(&'a self, keys: impl IntoIterator<Item = &'a str>) -> Digest {
        let mut hasher = Hasher::default();
        for listed in keys.into_iter().filter_map(|key| self.objects.get(key)) {
            hasher.field(&listed.key);
            hasher.field(&listed.etag);
            hasher.update(listed.size.to_le_bytes());
            if listed.etag.is_empty() || listed.key == keys::LOCK {
                hasher.update(listed.modified_ns.to_le_bytes());
            }
        }
        hasher.finish()
    }

    fn lock_digest(&self) -> Option<Digest> {
        self.has(keys::LOCK).then(|| self.digest([keys::LOCK]))
    }
}

#[async_trait]
impl Tree for Listing {
    fn nodes(&self) -> &[Node] {
        &self.nodes
    }

    async fn read(&self, node: &Node) -> Result<Vec<u8>> {
        let key = node.path.as_str();
        let is_listed = |etag: &str| {
            self.objects.get(key).is_some_and(|listed| listed.etag.is_empty() || listed.etag == etag)
        };
        match self.transfer.fetch(key, limits::STATE_FILE_BYTES, None).await? {
            Fetched::Found(bytes, etag) if is_listed(&etag) && bytes.len() as u64 == node.stamp.size => {
                Ok(bytes)
            }
            _ => Err(changed(&self.transfer)),
        }
    }
}

fn changed(transfer: &Transfer) -> Error {
    Error::new(Kind::Changed, format!("{} changed while it was being read", transfer.url))
}

pub struct Foreign {
    /// Made from the ETags, so the same bytes have the same id on every look.
    pub id: CommitId,
    pub checkpoint: Checkpoint,
    pub listing: Arc<Listing>,
    /// Every whole checkpoint in the prefix, oldest first.
    pub all: Vec<Checkpoint>,
}

pub enum Sight {
    /// A writer is at work; the text says how we know.
    Busy(&'static str),
    /// The prefix holds no checkpoint that head does not know of.
    Nothing(Listing),
    /// It holds checkpoint data, and none of it is whole.
    Senseless(Listing, Error),
    Found(Foreign),
}

/// Remembers how long a prefix has stood still.
#[derive(Default)]
pub struct Prospector {
    unchanged: Option<(Digest, Instant)>,
    has_warned: bool,
}

impl Prospector {
    /// `ours` is the catalog, if head has taken account of the prefix before.
    pub async fn look(&mut self, repo: &Repo, ours: Option<&View>) -> Result<Sight> {
        let listing = Listing::take(&repo.transfer).await?;
        let still_for = self.still_for(&listing);
        let survey = match layout::survey(
            &listing,
            Rules { choice: repo.settings.layout, established: None, insist: false },
        )
        .await
        {
            Err(error) if error.kind == Kind::Changed => {
                return Ok(Sight::Busy("its state file is changing"));
            }
            survey => survey?,
        };
        let newest = survey.newest_complete();
        let is_news = |view: &View| {
            newest.is_some_and(|found| {
                found.layout != Layout::Files
                    && (found.step > view.head.newest_step()
                        || found.step.is_none() && view.head.newest_step().is_none())
                    && view.commits.iter().all(|commit| commit.name != found.name)
            })
        };
        if ours.is_some_and(|view| !is_news(view)) {
            return Ok(Sight::Nothing(listing));
        }
        let is_first_warning = !self.has_warned;
        if listing.has(keys::LOCK) {
            if still_for < repo.settings.stale_lock {
                return Ok(Sight::Busy("another program holds its .lock"));
            }
            if is_first_warning && !repo.settings.stale_lock.is_zero() {
                tracing::warn!(
                    "ignoring the .lock at {}, with no progress behind it for {}",
                    repo.url(),
                    spoken(still_for)
                );
                self.has_warned = true;
            }
        }
        let Some(checkpoint) = newest.cloned() else {
            let is_first_upload = listing.has(keys::LOCK) && repo.settings.stale_lock.is_zero();
            let Some(why) = survey.unfinished().filter(|_| !is_first_upload) else {
                return Ok(Sight::Nothing(listing));
            };
            let error = Error::new(
                Kind::Damaged,
                format!("{} holds checkpoint data, but no whole checkpoint: {why}", repo.url()),
            );
            let remedy = "check the URL and --layout; to start a new run here and keep those files, run `ckpt-sync reset`";
            return Ok(Sight::Senseless(listing, error.remedy(remedy)));
        };
        if checkpoint.layout == Layout::Files && still_for < repo.settings.settle {
            return Ok(Sight::Busy("its files are still changing"));
        }
        if checkpoint.status != Status::Current && is_first_warning {
            tracing::warn!(
                "falling back to {:?}: {}",
                checkpoint.name,
                survey.unfinished().unwrap_or_default()
            );
            self.has_warned = true;
        }
        let all = survey.checkpoints.into_iter().filter(Checkpoint::is_complete).collect();
        Ok(Sight::Found(Foreign::new(checkpoint, Arc::new(listing), all)))
    }

    /// By our own watch or by the store's timestamps, whichever says longer.
    fn still_for(&mut self, listing: &Listing) -> Duration {
        let digest = listing.digest(listing.objects.keys().map(String::as_str));
        if self.unchanged.is_none_or(|(before, _)| before != digest) {
            (self.unchanged, self.has_warned) = (Some((digest, Instant::now())), false);
        }
        let latest =
            listing.objects.values().map(|listed| listed.modified_ns).max().filter(|nanos| *nanos > 0);
        let stamped = latest.map_or(Duration::ZERO, |nanos| Timestamp::from_nanos(nanos).age());
        self.unchanged.map_or(stamped, |(_, since)| since.elapsed().max(stamped))
    }
}

impl Foreign {
    fn new(checkpoint: Checkpoint, listing: Arc<Listing>, all: Vec<Checkpoint>) -> Self {
        let id =
            CommitId::from_digest(listing.digest(checkpoint.members.iter().map(|node| node.path.as_str())));
        Self { id, checkpoint, listing, all }
    }

    pub fn earlier(&self, name: &str) -> Option<Self> {
        let checkpoint = self.all.iter().find(|checkpoint| checkpoint.name == name)?;
        Some(Self::new(checkpoint.clone(), self.listing.clone(), Vec::new()))
    }

    /// Reads and hashes its files, into staging if there is one. Fails as `Changed` if a writer
    /// may have touched them meanwhile.
    pub async fn download(&self, staging: Option<&Staging>) -> Result<Manifest> {
        let (transfer, members) = (&self.listing.transfer, &self.checkpoint.members);
        if let Some(staging) = staging {
            staging.clear().await?;
        }
        transfer.meter.plan(members.iter().map(|node| node.stamp.size).sum());
        let reads =
            (0..members.len()).map(|index| read(transfer.clone(), members[index].clone(), staging.cloned()));
        let outcome = transfer.each(reads).await;
        let after = Listing::take(transfer).await?;
        let paths = || members.iter().map(|node| node.path.as_str());
        let stem = if self.checkpoint.layout == Layout::Files {
            String::new()
        } else {
            format!("{}.", self.checkpoint.name)
        };
        let is_new_member = |node: &Node| {
            node.path.as_str().starts_with(&stem)
                && !keys::is_reserved(&node.path)
                && !self.listing.has(node.path.as_str())
        };
        let is_grown = after.nodes.iter().any(is_new_member);
        // A lock that came with a later checkpoint leaves this one alone, as its ETags show.
        let may_be_rewritten =
            self.checkpoint.step.is_none() && after.lock_digest() != self.listing.lock_digest();
        if after.digest(paths()) != self.listing.digest(paths()) || is_grown || may_be_rewritten {
            return Err(changed(transfer));
        }
        let entries = outcome?.into_iter().chain(self.checkpoint.state_entries()).collect();
        let manifest = self.checkpoint.manifest(self.id.clone(), entries);
        manifest.validate().map_err(|fault| {
            Error::new(Kind::Damaged, format!("cannot install {}: {fault}", transfer.url))
        })?;
        Ok(manifest)
    }
}

async fn read(transfer: Transfer, node: Node, staging: Option<Staging>) -> Result<Entry> {
    let sink = match &staging {
        Some(staging) => {
            Some(staging.open(staging.path(&node.path, Digest::of("unknown")), node.stamp.size).await?)
        }
        None => None,
    };
    let sums = transfer.download(node.path.as_str(), Expected::Size(node.stamp.size), sink.clone()).await?;
    if let Some((staging, sink)) = staging.zip(sink) {
        std::fs::rename(&sink.path, staging.path(&node.path, sums.identity())).at("rename", &sink.path)?;
    }
    Ok(Entry::new(&node, Content::File(Stored { sums, at: Location::Plain, copied: false })))
}
