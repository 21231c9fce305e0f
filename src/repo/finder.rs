//! What a reader should install: its tag's commit, or else head's newest, unless another program has written a later
//! checkpoint. While nothing changes in a prefix of ours, a look is one conditional GET.

use std::collections::BTreeMap;
use std::sync::Arc;

use futures::future::{OptionFuture, join};
use tokio::time::Instant;

use super::catalog::View;
use super::foreign::{ForeignFinder, ForeignLook};
use super::prefix::{HeadVersion, Repo};
use super::source::Source;
use super::state_files::{self, Judged};
use crate::error::Result;
use crate::model::commit::Commit;
use crate::model::head::{Head, Holder};
use crate::model::id::CommitId;
use crate::model::manifest::Manifest;
use crate::model::progress::Uploading;
use crate::model::{keys, limits};
use crate::transfer::Fetched;

/// Every so many looks go to what the usual request cannot show: another program's state file where
/// no publisher is alive, and the markers where there is no head.
const WIDE_LOOK_EVERY: u64 = 10;

pub const OTHER_RUN: &str = "no publisher with our run id has started there";

pub const NO_TAG: &str = "the tag does not exist";

#[derive(Clone, Default)]
pub struct Latest {
    pub source: Option<Source>,
    pub ready: bool,
    pub finished: bool,
    pub rewinds: u64,
    pub pins: Vec<CommitId>,
    pub best: Option<String>,
    /// Rises with each full commit, also of an earlier checkpoint.
    pub sequence: u64,
    pub has_other_series: bool,
    /// The ids of the latest deltas that have been copied in full, each with its copy's.
    pub full_copies: BTreeMap<CommitId, CommitId>,
    /// The token of the move that has put the reader's tag on the source.
    pub tag_move: Option<String>,
    /// The upload that is to become the newest commit.
    pub uploading: Option<Uploading>,
    /// The newest commit's, if it has been read. While it is here, an install need not read it again.
    #[expect(dead_code, reason = "`Repo::shared_manifest` finds it for as long as it is held")]
    pub manifest_at_hand: Option<Arc<Manifest>>,
}

#[derive(Clone)]
pub enum Look {
    /// Another program is writing, the markers are another run's, or the tag is missing; the text says which.
    Busy(&'static str),
    Seen(Latest),
}

pub struct Finder {
    repo: Repo,
    tag: Option<String>,
    looks: u64,
    head: Option<HeadVersion>,
    head_changed: Instant,
    /// Head has been read for the look that is beginning.
    is_head_fresh: bool,
    judged: Judged,
    foreign_finder: ForeignFinder,
    /// The last answer, while head is not what it rests on.
    foreign: Option<Look>,
}

impl Finder {
    pub fn new(repo: &Repo) -> Self {
        let (repo, head_changed) = (repo.clone(), Instant::now());
        Self {
            repo,
            tag: None,
            looks: 0,
            head: None,
            head_changed,
            is_head_fresh: false,
            judged: Judged::new(),
            foreign_finder: ForeignFinder::default(),
            foreign: None,
        }
    }

    /// One that goes by the `tag` setting, which a publisher in the same process must not.
    pub fn for_reader(repo: &Repo) -> Self {
        Self { tag: repo.settings.tag.clone(), ..Self::new(repo) }
    }

    /// Makes the next look take nothing for granted.
    pub fn forget(&mut self) {
        (self.looks, self.judged, self.foreign) = (0, Judged::new(), None);
    }

    pub async fn look(&mut self) -> Result<Look> {
        let look = Box::pin(self.look_for_run()).await;
        match look {
            Ok(_) => self.looks += 1,
            Err(_) => self.forget(),
        }
        look
    }

    /// For a reader that is about to install the newest commit. Its manifest is read beside the look's other requests.
    pub async fn look_with_manifest(&mut self) -> Result<Look> {
        self.read_head().await?;
        self.is_head_fresh = true;
        let (repo, newest) =
            (self.repo.clone(), self.head.as_ref().and_then(|version| version.head.newest.clone()));
        let manifest = OptionFuture::from(newest.as_ref().map(|newest| repo.shared_manifest(newest)));
        Ok(match Box::pin(join(self.look(), manifest)).await {
            (Ok(Look::Seen(latest)), Some(Ok(manifest))) => {
                Look::Seen(Latest { manifest_at_hand: Some(manifest), ..latest })
            }
            (look, _) => look?,
        })
    }

    async fn look_for_run(&mut self) -> Result<Look> {
        let settings = self.repo.settings.clone();
        if settings.run_id.is_none() && settings.has_checkpoints() && self.tag.is_none() {
            return self.look_cheaply().await;
        }
        self.read_head().await?;
        let head = self.head.as_ref().map(|version| &version.head);
        Ok(match head.filter(|head| settings.run_id.is_none() || head.run == settings.run_id) {
            Some(head) if settings.has_checkpoints() => {
                self.tag.as_ref().map_or_else(|| from_head(head), |tag| from_tag(head, tag))
            }
            Some(head) => {
                Look::Seen(Latest { ready: head.ready, finished: head.finished, ..Latest::default() })
            }
            None if settings.run_id.is_some() => Look::Busy(OTHER_RUN),
            None if settings.has_checkpoints() => Look::Busy(NO_TAG),
            None => {
                let finished = self.repo.transfer.stat(keys::FINISHED).await?.is_some();
                Look::Seen(Latest { finished, ..Latest::default() })
            }
        })
    }

    async fn look_cheaply(&mut self) -> Result<Look> {
        let is_wide = self.looks.is_multiple_of(WIDE_LOOK_EVERY);
        if let Some(last) = self.foreign.clone() {
            let is_unchanged = !is_wide && self.foreign_is_unchanged(&last).await?;
            return if is_unchanged { Ok(last) } else { self.look_closely().await };
        }
        let is_held = |head: &Head| {
            head.lease.as_ref().is_some_and(|holder| self.head_changed.elapsed() < holder.ttl())
        };
        let checks_state =
            self.looks == 0 || is_wide && !self.head.as_ref().is_some_and(|version| is_held(&version.head));
        // A check of the state file takes the place of a poll, unless the layout has none.
        if self.looks == 0
            || !checks_state
            || self.head.as_ref().is_none_or(|version| state_files::keys_for(&version.head).is_empty())
        {
            self.read_head().await?;
        }
        let is_alive = |head: &Head| head.lease.as_ref().is_some_and(Holder::is_live);
        match self.head.as_ref().map(|version| &version.head).filter(|head| head.surveyed) {
            Some(head) if self.looks == 0 && state_files::are_absent(head) && !is_alive(head) => {
                self.look_closely().await
            }
            Some(head)
                if !checks_state || state_files::are_ours(&self.repo, head, &mut self.judged).await? =>
            {
                Ok(from_head(head))
            }
            _ => self.look_closely().await,
        }
    }

    async fn foreign_is_unchanged(&mut self, last: &Look) -> Result<bool> {
        match last {
            Look::Busy(_) => Ok(self.repo.transfer.stat(keys::LOCK).await?.is_some()),
            Look::Seen(Latest { source: Some(Source::Foreign(foreign)), .. })
                if let Some(key) = foreign.checkpoint.layout.state_path() =>
            {
                let etag = foreign.listing.objects.get(key).map(|listed| &listed.etag);
                Ok(matches!(
                    self.repo.transfer.fetch(key, limits::STATE_FILE_BYTES, etag).await?,
                    Fetched::Unchanged
                ))
            }
            Look::Seen(_) => Ok(!self.read_head().await?),
        }
    }

    /// Says whether head has changed.
    async fn read_head(&mut self) -> Result<bool> {
        if std::mem::take(&mut self.is_head_fresh) {
            return Ok(true);
        }
        let now = self.repo.head_since(self.head.as_ref()).await?;
        let has_changed =
            now.as_ref().map(|version| &version.etag) != self.head.as_ref().map(|version| &version.etag);
        if has_changed {
            (self.head, self.head_changed) = (now, Instant::now());
        }
        Ok(has_changed)
    }

    async fn look_closely(&mut self) -> Result<Look> {
        let mut known = self.head.clone().filter(|_| self.looks == 0);
        loop {
            let view =
                self.repo.view_from(known.take(), &View::default()).await?.filter(|view| view.head.surveyed);
            let look = self.foreign_finder.look(&self.repo, view.as_ref()).await;
            if let (Ok(ForeignLook::Nothing(_)), Some(view), 0) = (&look, &view, self.looks) {
                self.foreign = None;
                return Ok(from_head(&view.head));
            }
            self.read_head().await?;
            let head = self.head.as_ref().map(|version| &version.head).filter(|head| head.surveyed);
            let progress = |head: &Head| (head.sequence, head.rewinds);
            // A publisher of ours has been at work, so what the listing showed may be its doing.
            if head.map(progress) != view.as_ref().map(|view| progress(&view.head)) {
                let Some(head) = head else { continue };
                (self.foreign, self.judged) = (None, Judged::new());
                return Ok(from_head(head));
            }
            let rewinds = head.map_or(0, |head| head.rewinds);
            self.foreign = match look? {
                ForeignLook::Nothing(_) if head.is_some() => None,
                ForeignLook::Nothing(_) => Some(Look::Seen(Latest::default())),
                ForeignLook::Busy(why) => Some(Look::Busy(why)),
                ForeignLook::NoneWhole(_, error) => return Err(error),
                ForeignLook::Found(foreign) => {
                    let (ready, finished) =
                        (foreign.listing.has(keys::READY), foreign.listing.has(keys::FINISHED));
                    let (best, sequence) = (foreign.checkpoint.best.clone(), foreign.all.len() as u64);
                    let source = Some(Source::Foreign(foreign));
                    Some(Look::Seen(Latest {
                        source,
                        ready,
                        finished,
                        rewinds,
                        best,
                        sequence,
                        ..Latest::default()
                    }))
                }
            };
            return Ok(self.foreign.clone().or(head.map(from_head)).unwrap_or(Look::Seen(Latest::default())));
        }
    }
}

fn from_head(head: &Head) -> Look {
    Look::Seen(latest_in(head, head.followed()))
}

/// The run has not finished for a follower whose tag has yet to reach its end.
fn from_tag(head: &Head, name: &str) -> Look {
    let Some(tag) = head.tags.get(name) else { return Look::Busy(NO_TAG) };
    let is_last = head.newest.as_ref().is_some_and(|newest| newest.version() == tag.commit.version());
    Look::Seen(Latest {
        ready: head.ready || !is_last,
        finished: head.finished && is_last,
        sequence: tag.commit.sequence,
        has_other_series: false,
        tag_move: tag.last_move().cloned(),
        uploading: None,
        ..latest_in(head, Some(&tag.commit))
    })
}

fn latest_in(head: &Head, commit: Option<&Commit>) -> Latest {
    let full = head.catalog.commits.iter().chain(&head.newest);
    Latest {
        source: commit.map(|commit| Source::within(head, commit)),
        ready: head.ready,
        finished: head.finished,
        rewinds: head.rewinds,
        pins: head.pins.clone(),
        best: head.best().map(String::from),
        sequence: head.sequence,
        has_other_series: head.has_other_series,
        full_copies: full.filter_map(|commit| Some((commit.copy_of.clone()?, commit.id.clone()))).collect(),
        tag_move: None,
        uploading: head.lease.as_ref().and_then(|holder| holder.uploading.clone()),
        manifest_at_hand: None,
    }
}
