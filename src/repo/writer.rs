//! The holder of the lease, and what it remembers about the prefix. Each of its operations may fail
//! or be cancelled at any request; `recover` then makes the prefix agree with head again.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use tokio::time::Instant;
use tokio_util::task::AbortOnDropHandle;

use super::adopt::Found;
use super::lock::Lock;
use super::markers::Bulletin;
use super::mirror::Mirrored;
use super::{Attempt, Claim, Lease, Repo, View};
use crate::error::{Kind, Result, Tolerate, log_error};
use crate::model::commit::{Commit, CommitId};
use crate::model::digest::Digest;
use crate::model::manifest::{Location, Manifest};

pub struct Writer {
    pub repo: Repo,
    pub lease: Arc<Lease>,
    _renewer: AbortOnDropHandle<()>,
    pub(super) lock: Lock,
    pub(super) bulletin: Bulletin,
    /// What the plain keys hold, while that is certain.
    pub(super) mirrored: Option<Mirrored>,
    pub(super) found: Found,
    /// The attempts that had not ended well at the last recovery.
    pub(super) attempts: Vec<Attempt>,
    pub(super) dropped_at: BTreeMap<CommitId, Instant>,
    /// Those that we dropped for their age, and of which no key has been deleted yet.
    pub(super) untouched: BTreeSet<CommitId>,
    /// Commits that lack an object. Their files are uploaded again if they are still on disk.
    pub(super) suspects: BTreeSet<CommitId>,
    footprints: BTreeMap<CommitId, Arc<Footprint>>,
}

/// A commit's keys as short hashes, so that thousands of commits fit in memory. A collision only
/// keeps a key or moves a commit without need.
#[derive(Default)]
pub struct Footprint {
    pub all: BTreeSet<u64>,
    /// Plain keys that hold the only copy of their bytes.
    pub sole: BTreeSet<u64>,
}

impl Footprint {
    pub fn hash(key: &str) -> u64 {
        Digest::of(key).as_bytes().first_chunk().copied().map_or(0, u64::from_le_bytes)
    }

    pub fn of(manifest: &Manifest) -> Self {
        let sole = manifest.data_files().filter(|(_, stored)| stored.at == Location::Plain);
        Self {
            all: manifest.keys().map(|key| Self::hash(&key)).collect(),
            sole: sole.map(|(entry, _)| Self::hash(entry.path.as_str())).collect(),
        }
    }
}

/// Whether two checkpoints can have a key in common. A layout gives each file of a named one to that name alone.
pub fn may_share_keys(commit: &Commit, name: &str, step: Option<u64>) -> bool {
    let extends = |long: &str, short: &str| {
        long.strip_prefix(short).is_some_and(|rest| !rest.starts_with(|c: char| c.is_ascii_digit()))
    };
    commit.step.is_none() || step.is_none() || extends(&commit.name, name) || extends(name, &commit.name)
}

/// Whether a commit may need a key of another checkpoint: as a plain key, or as the object of a fixed name.
pub fn may_claim_keys(commit: &Commit, name: &str, step: Option<u64>) -> bool {
    may_share_keys(commit, name, step) || commit.shares || commit.step == step
}

impl Writer {
    /// Takes the lease. `survey` and then `recover` must follow before anything is committed.
    pub async fn acquire(repo: &Repo, claim: &Claim) -> Result<Self> {
        repo.probe().await?;
        let (lease, _renewer) = Lease::acquire(repo, claim).await?;
        if let Some(gap) = &lease.view().gap {
            log_error!(gap.kind, "older commits cannot be listed, and stay as they are: {gap}");
        }
        Ok(Self {
            repo: repo.clone(),
            lease,
            _renewer,
            lock: Lock::default(),
            bulletin: Bulletin::default(),
            mirrored: None,
            found: Found::default(),
            attempts: Vec::new(),
            dropped_at: BTreeMap::new(),
            untouched: BTreeSet::new(),
            suspects: BTreeSet::new(),
            footprints: BTreeMap::new(),
        })
    }

    pub fn view(&self) -> Arc<View> {
        self.lease.view()
    }

    /// Whether a former holder may still have requests on their way.
    pub fn was_contested(&self) -> bool {
        self.lease.was_contested
    }

    pub fn is_suspect(&self, id: &CommitId) -> bool {
        self.suspects.contains(id)
    }

    /// Makes plain copies, state file, markers and `.lock` agree with head, assuming nothing about them.
    /// Fails as `Damaged`, with `.lock` lifted, if the newest commit lacks some of its bytes.
    pub async fn recover(&mut self) -> Result<()> {
        self.mirrored = None;
        self.lease.renew().await?;
        self.attempts = self.repo.list_attempts(&self.view().head).await?;
        match self.mirror().await {
            Err(error) if error.kind == Kind::Damaged => {
                self.suspects.extend(self.view().head.newest.iter().map(|newest| newest.id.clone()));
                self.lift_lock().await.and(Err(error))
            }
            outcome => outcome,
        }
    }

    /// Lets the next publisher start at once.
    pub async fn release(self) -> Result<()> {
        let Self { lease, _renewer: renewer, .. } = self;
        drop(renewer);
        let released = lease.update(|head, _| {
            head.lease = None;
            Ok(())
        });
        released.await.tolerate(Kind::LeaseHeld).map(drop)
    }

    pub async fn manifest(&self, commit: &Commit) -> Result<Arc<Manifest>> {
        match self.mirrored.as_ref().and_then(|mirrored| mirrored.manifest.as_ref()) {
            Some(manifest) if manifest.id == commit.id => Ok(manifest.clone()),
            _ => self.repo.manifest(commit).await,
        }
    }

    pub(super) async fn footprint(&mut self, commit: &Commit) -> Result<Arc<Footprint>> {
        if let Some(known) = self.footprints.get(&commit.id) {
            return Ok(known.clone());
        }
        let footprint = Arc::new(Footprint::of(&*self.manifest(commit).await?));
        self.footprints.insert(commit.id.clone(), footprint.clone());
        Ok(footprint)
    }

    /// The keys that none of `owners` has, and that nobody else wrote. Fails as `Damaged` if what
    /// the owners have cannot be known.
    pub(super) async fn unclaimed(
        &mut self,
        mut keys: Vec<String>,
        owners: Vec<&Commit>,
    ) -> Result<Vec<String>> {
        keys.retain(|key| !self.found.contains(key));
        for owner in owners {
            let footprint = self.footprint(owner).await?;
            keys.retain(|key| !footprint.all.contains(&Footprint::hash(key)));
        }
        Ok(keys)
    }

    pub(super) fn forget(&mut self, id: &CommitId) {
        self.footprints.remove(id);
        self.dropped_at.remove(id);
        self.untouched.remove(id);
        self.suspects.remove(id);
    }
}
