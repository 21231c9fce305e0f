//! A prefix as another program wrote it. With no manifest to go by, a checkpoint counts only if no
//! live `.lock` was seen before its download, and its ETags were the same afterwards.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;

use super::catalog::View;
use super::foreign_keys::ForeignKeys;
use super::listing::{Listing, changed};
use super::prefix::Repo;
use super::{attempt, state_files};
use crate::disk::blocking;
use crate::disk::ledger::Ledger;
use crate::disk::staging::Staging;
use crate::error::{Error, IoContext, Kind, Result, Tolerate};
use crate::layout::{self, Checkpoint, Rules, Status, SurveyContext, SurveyMemory, Tree};
use crate::model::digest::Digest;
use crate::model::evidence::Evidence;
use crate::model::id::CommitId;
use crate::model::keys;
use crate::model::manifest::{Content, Location, Manifest, Stored};
use crate::model::node::Node;
use crate::model::path::RelPath;
use crate::model::time::{Timestamp, spoken};
use crate::transfer::{Downloader, Expected, Transfer};

pub struct Foreign {
    /// Made from the ETags, so the same bytes have the same id on every look.
    pub id: CommitId,
    pub checkpoint: Checkpoint,
    pub listing: Arc<Listing>,
    /// Every whole checkpoint in the prefix, oldest first.
    pub all: Vec<Checkpoint>,
    rules: Rules,
    /// The survey reads the files of the newest alone.
    was_read: bool,
}

pub enum ForeignLook {
    /// A writer is at work; the text says how we know.
    Busy(&'static str),
    /// The prefix holds no checkpoint that head does not know of.
    Nothing(Listing),
    /// It holds checkpoint data, and none of it is whole.
    NoneWhole(Listing, Error),
    Found(Arc<Foreign>),
}

/// Remembers how long a prefix has stood still.
#[derive(Default)]
pub struct ForeignFinder {
    unchanged: Option<(Digest, Instant)>,
    has_warned: bool,
    memory: SurveyMemory,
}

impl ForeignFinder {
    /// `ours` is the catalog, if head has taken account of the prefix before.
    pub async fn look(&mut self, repo: &Repo, ours: Option<&View>) -> Result<ForeignLook> {
        let listing = Listing::take(&repo.transfer).await?;
        if let Some(view) =
            ours.filter(|view| view.head.newest.is_some() && state_files::are_absent(&view.head))
            && !may_hold_news(repo, &listing, view).await?
        {
            return Ok(ForeignLook::Nothing(listing));
        }
        let still_for = self.still_for(&listing);
        let (rules, ledger) = (Rules::for_prefix(&repo.settings), Ledger::default());
        let survey = match layout::survey(SurveyContext {
            tree: &listing,
            rules,
            ledger: &ledger,
            memory: &self.memory,
        })
        .await
        {
            Err(error) if error.kind == Kind::Changed => {
                return Ok(ForeignLook::Busy("its state file is changing"));
            }
            survey => survey?,
        };
        let newest = survey.newest_complete();
        if let Some(view) = ours
            && !is_news(repo, view, newest).await?
        {
            return Ok(ForeignLook::Nothing(listing));
        }
        let is_first_warning = !self.has_warned;
        for shared in repo.lock_keys.iter().skip(1) {
            let age = shared
                .transfer
                .stat(keys::LOCK)
                .await?
                .map(|lock| Timestamp::from_nanos(lock.modified_ns).age());
            // With nothing here yet there is nothing to tear.
            if newest.is_some() && age.is_some_and(|age| age.min(still_for) < repo.settings.stale_lock) {
                return Ok(ForeignLook::Busy("another program holds the .lock at --lock-url"));
            }
        }
        if listing.has(keys::LOCK) {
            if still_for < repo.settings.stale_lock {
                return Ok(ForeignLook::Busy("another program holds its .lock"));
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
        let unfinished = survey.unfinished().into_iter().next().map(|first| first.why);
        let Some(checkpoint) = newest.cloned() else {
            let is_first_upload = listing.has(keys::LOCK) && repo.settings.stale_lock.is_zero();
            let Some(why) = unfinished.filter(|_| !is_first_upload) else {
                return Ok(ForeignLook::Nothing(listing));
            };
            let error = Error::new(
                Kind::Damaged,
                format!("{} holds checkpoint data, but no whole checkpoint: {why}", repo.url()),
            );
            let remedy = "check the URL and --layout; to start a new run here and keep those files, run `ckpt-sync reset`";
            return Ok(ForeignLook::NoneWhole(listing, error.remedy(remedy)));
        };
        if (checkpoint.layout.is_snapshot() || checkpoint.needs_quiet) && still_for < repo.settings.settle {
            return Ok(ForeignLook::Busy("its files are still changing"));
        }
        let is_passed_over = checkpoint.layout.description().is_some() && unfinished.is_some();
        if (checkpoint.status != Status::Current || is_passed_over) && is_first_warning {
            tracing::warn!("falling back to {:?}: {}", checkpoint.name, unfinished.unwrap_or_default());
            self.has_warned = true;
        }
        let all = survey.checkpoints().filter(|checkpoint| checkpoint.is_complete()).cloned().collect();
        Ok(ForeignLook::Found(Arc::new(Foreign {
            id: identify(&listing, &checkpoint),
            checkpoint,
            listing: Arc::new(listing),
            all,
            rules,
            was_read: true,
        })))
    }

    /// How long the prefix has not changed, by our own clock or by the store's timestamps, whichever says longer.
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

/// A survey of what lies outside our numbered commits, which spares the reads of all their files.
async fn may_hold_news(repo: &Repo, listing: &Listing, view: &View) -> Result<bool> {
    let numbered = view.commits.iter().filter(|commit| commit.name.contains(|c: char| c.is_ascii_digit()));
    let ours: HashSet<_> = numbered.map(|commit| commit.name.as_str()).collect();
    let rest = listing.without(|path| {
        ours.contains(path.as_str()) || path.ancestors().any(|folder| ours.contains(folder.as_str()))
    });
    let rules = Rules { checks_formats: false, has_run_files: false, ..Rules::of(&repo.settings) };
    let context =
        SurveyContext { tree: &rest, rules, ledger: &Ledger::default(), memory: &SurveyMemory::default() };
    let survey = layout::survey(context).await.tolerate(Kind::Changed)?;
    Ok(survey.is_none_or(|survey| survey.checkpoints().any(|found| found.step > view.head.newest_step())))
}

/// Whether a checkpoint is of a turn that another program has had since our newest commit.
async fn is_news(repo: &Repo, view: &View, found: Option<&Checkpoint>) -> Result<bool> {
    let Some(found) = found.filter(|found| !found.layout.is_snapshot()) else { return Ok(false) };
    let is_later =
        found.step > view.head.newest_step() || found.step.is_none() && view.head.newest_step().is_none();
    let is_ours = view.commits.iter().any(|commit| commit.name == found.name && commit.step == found.step);
    if !is_later || is_ours || found.layout.state_path().is_some() {
        return Ok(is_later && !is_ours);
    }
    // With no state file to go by, it may be what an upload of ours left, or what a rewind passed over.
    let (attempts, known) =
        (attempt::unfinished(repo, &view.head).await?, ForeignKeys::read(repo, &view.head).await?);
    let was_passed_over =
        view.head.rewinds > 0 && found.files().all(|node| known.contains(node.path.as_str()));
    Ok(!was_passed_over && attempts.iter().all(|attempt| attempt.name != found.name))
}

fn identify(listing: &Listing, checkpoint: &Checkpoint) -> CommitId {
    CommitId::from_digest(listing.digest(checkpoint.members.iter().map(|node| node.path.as_str())))
}

impl Foreign {
    pub fn sibling(&self, checkpoint: &Checkpoint) -> Arc<Self> {
        let (id, listing) = (identify(&self.listing, checkpoint), self.listing.clone());
        let (checkpoint, rules) = (checkpoint.clone(), self.rules);
        Arc::new(Self { id, checkpoint, listing, all: Vec::new(), rules, was_read: false })
    }

    /// Reads and hashes the wanted files, into staging if there is one. Fails as `Changed` if a writer
    /// may have touched them meanwhile.
    pub async fn download(
        &self,
        staging: Option<&Staging>,
        wants: &(dyn Fn(&RelPath) -> bool + Sync),
    ) -> Result<Manifest> {
        let transfer = &self.listing.transfer;
        let refuse =
            |fault: String| Error::new(Kind::Damaged, format!("cannot install {}: {fault}", transfer.url));
        if !self.was_read {
            let context = SurveyContext {
                tree: &*self.listing,
                rules: self.rules,
                ledger: &Ledger::default(),
                memory: &SurveyMemory::default(),
            };
            context.first_flaw(&self.checkpoint).await?.map(refuse).map_or(Ok(()), Err)?;
        }
        let members: Vec<_> = self.checkpoint.members.iter().filter(|node| wants(&node.path)).collect();
        if let Some(staging) = staging {
            staging.clear().await?;
        }
        transfer.meter.plan(members.iter().map(|node| node.stamp.size).sum());
        let reads =
            (0..members.len()).map(|index| read(transfer.clone(), members[index].clone(), staging.cloned()));
        let outcome = transfer.each(reads).await;
        let after = Listing::take(transfer).await?;
        let paths = || members.iter().map(|node| node.path.as_str());
        let is_new_member = |node: &Node| {
            (self.checkpoint.layout.is_snapshot() || node.path.belongs_to(&self.checkpoint.name))
                && !keys::is_reserved(&node.path)
                && !self.listing.has(node.path.as_str())
        };
        let is_grown = after.nodes().iter().any(is_new_member);
        // A lock that came with a later checkpoint leaves this one alone, as its ETags show.
        let may_be_rewritten =
            self.checkpoint.step.is_none() && after.lock_digest() != self.listing.lock_digest();
        if after.digest(paths()) != self.listing.digest(paths()) || is_grown || may_be_rewritten {
            return Err(changed(transfer));
        }
        let entries = members
            .iter()
            .zip(outcome?)
            .map(|(node, content)| self.checkpoint.entry(node, content))
            .collect();
        // Its writer has stopped, and has lifted its `.lock`.
        let evidence =
            Some(self.checkpoint.evidence.clone()).filter(Evidence::confirms).unwrap_or(Evidence::CleanEnd);
        let manifest = Manifest { evidence, ..self.checkpoint.manifest(self.id.clone(), entries) };
        manifest.validate().map_err(refuse)?;
        Ok(manifest)
    }
}

async fn read(transfer: Transfer, node: Node, staging: Option<Staging>) -> Result<Content> {
    let sink = match &staging {
        Some(staging) => {
            Some(staging.open(staging.path(&node.path, Digest::of("unknown")), node.stamp.size).await?)
        }
        None => None,
    };
    let sums = Downloader::new(&transfer)
        .download(node.path.as_str(), Expected::Size(node.stamp.size), sink.clone())
        .await?;
    if let Some((staging, sink)) = staging.zip(sink) {
        let place = staging.path(&node.path, sums.identity());
        blocking(move || std::fs::rename(&sink.path, place).at("rename", &sink.path)).await?;
    }
    Ok(Content::File(Stored { sums, at: Location::Plain, copied: false }))
}
