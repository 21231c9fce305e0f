//! How a node talks to the leader: it reads head and writes its own report. It takes the lease only to remove the `.lock`
//! of a leader that has fallen silent, or to take the lead from one that has left before it could hand it over.

use tokio::time::Instant;

use super::job;
use crate::config::Place;
use crate::error::{Kind, Result, Tolerate};
use crate::model::head::Head;
use crate::model::share::Message;
use crate::model::team::Team;
use crate::repo::{Claim, HeadVersion, Repo, Writer, adopt, reports};

/// Two reports in a row may be lost before the leader gives up on an upload.
const REPORTS_PER_TTL: u32 = 3;

pub struct LeaderLink {
    repo: Repo,
    place: Place,
    version: Option<HeadVersion>,
    /// Since when head has been seen unchanged, unless its `.lock` has been dealt with.
    still_since: Option<Instant>,
    changed: Instant,
    /// The last report that is known to have been written.
    said: Option<(String, Message, Instant)>,
}

impl LeaderLink {
    pub fn new(repo: &Repo, place: Place) -> Self {
        Self {
            repo: repo.clone(),
            place,
            version: None,
            still_since: None,
            changed: Instant::now(),
            said: None,
        }
    }

    /// Head as we last read it.
    pub fn head(&self) -> Option<&Head> {
        self.version.as_ref().map(|version| &version.head)
    }

    /// Whether somebody has been renewing the lease.
    pub fn hears_holder(&self) -> bool {
        self.changed.elapsed() < self.repo.settings.lease_ttl
    }

    pub fn is_leader_gone(&self) -> bool {
        !self.hears_holder() || self.head().is_some_and(|head| head.lease.is_none())
    }

    /// Names this node as the leader in head, unless somebody has the lease.
    pub async fn take_lead(&self, generation: &str) -> Result<()> {
        let claim = Claim::once();
        let acquired = Box::pin(Writer::acquire(&self.repo, &claim)).await;
        let Some(writer) = acquired.tolerate(Kind::LeaseHeld)? else { return Ok(()) };
        tracing::info!(
            "the trainer writes its marker here and the leader has left, so this node leads from now on"
        );
        let hand_over = |team: &mut Team| {
            if team.generation == generation {
                team.hand_to(self.place.rank);
            }
        };
        let taken = writer.fenced.update_team(hand_over).await;
        writer.release().await;
        taken.tolerate(Kind::LeaseHeld).map(drop)
    }

    pub fn last_said(&self) -> Option<&Message> {
        self.said.as_ref().map(|(_, message, _)| message)
    }

    pub async fn look(&mut self) -> Result<()> {
        let (before, retries) =
            (self.head().map(|head| head.token.clone()), self.repo.transfer.vitals.retries.get());
        let looked = self.repo.head_since(self.version.as_ref()).await;
        // The leader may be cut off by the same outage.
        if self.repo.transfer.vitals.retries.get() > retries + 1 {
            self.still_since = self.still_since.map(|_| Instant::now());
        }
        // A head that has been deleted is about to be written again.
        self.version = looked?.or(self.version.take());
        let Some(head) = self.version.as_ref().map(|version| &version.head) else { return Ok(()) };
        {
            let mut readings = self.repo.transfer.vitals.readings();
            (readings.newest, readings.finished) = (head.newest.as_ref().map(Into::into), head.finished);
            readings.missing = head.live_team().map(|team| team.missing.clone()).unwrap_or_default();
        }
        if before.as_ref() != Some(&head.token) {
            (self.still_since, self.changed) = (Some(Instant::now()), Instant::now());
        }
        // The lower the rank, the sooner, so that the nodes do not all try at once.
        let patience = self.repo.settings.lease_ttl * (1 + self.place.rank.max(1).ilog2());
        let leader = job::leader_of(Some(head), self.place);
        if head.live_team().is_some() && self.still_since.is_some_and(|since| since.elapsed() >= patience) {
            self.still_since = Some(Instant::now());
            match Box::pin(adopt::unlock_for_absent_leader(&self.repo, leader)).await {
                Ok(()) => self.still_since = None,
                Err(error) => tracing::warn!("cannot remove the .lock of node {leader}: {error}"),
            }
        }
        Ok(())
    }

    /// Writes the report if it is news. With `repeats`, or while the leader misses us, it is also written again now and
    /// then: a late write may have put an older one back.
    pub async fn say(&mut self, generation: &str, message: Message, repeats: bool) -> Result<()> {
        let is_missed =
            self.head().and_then(Head::live_team).is_some_and(|team| team.missing.contains(self.place.rank));
        let period = self.repo.settings.lease_ttl / REPORTS_PER_TTL;
        let stands = |(of, said, at): &(String, Message, Instant)| {
            of == generation && *said == message && (at.elapsed() < period || !repeats && !is_missed)
        };
        if !self.said.as_ref().is_some_and(stands) {
            self.said = None;
            reports::write(&self.repo, self.place.rank, generation, message.clone()).await?;
            self.said = Some((generation.into(), message, Instant::now()));
        }
        Ok(())
    }
}
