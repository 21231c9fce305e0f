//! Node 0 calls one checkpoint at a time, and keeps to it until every node has a share or one never will. So
//! nodes that fall behind at different rates still meet, and nothing is locked or sent while one is missing.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;

use super::share::{self, written_since};
use super::{merge, outlived, poll_period};
use crate::config::Place;
use crate::disk::ledger::Seat;
use crate::error::{Error, Kind, Result, Tolerate};
use crate::layout::shares::{self, Precedents};
use crate::layout::{Checkpoint, Layout, files};
use crate::model::digest::Digest;
use crate::model::head::Head;
use crate::model::id::CommitId;
use crate::model::manifest::Manifest;
use crate::model::node::Node;
use crate::model::share::{Answer, Message, Offer};
use crate::model::team::{Call, Ranks, Team};
use crate::publish::pin::Pinned;
use crate::publish::save::{Outcome, is_no_new_save, namesake};
use crate::publish::{Publisher, vet};
use crate::repo::{CommitKind, Reports, Writer};

/// Keeps head small.
const REASON_BYTES: usize = 400;

pub struct Lead {
    pub(super) place: Place,
    pub(super) seat: Seat,
    pub(super) roll: Reports,
    rolled: Option<Instant>,
    pub(super) precedents: Precedents,
    open: Option<Open>,
    refused: Option<(String, String)>,
    /// The saves before the one that was refused, which were passed over and may be whole on every node.
    pub runners_up: Vec<Checkpoint>,
    /// The checkpoint whose upload was last given up, and when that first happened.
    pub(super) setback: Option<(Digest, Instant)>,
    /// Whether our own trainer has.
    pub has_exited: bool,
}

/// A call that has no order yet.
struct Open {
    call: Call,
    own: Offer,
    since: Instant,
}

pub enum Muster {
    Ended(Outcome),
    /// Only node 0 has added to a commit, which has this manifest.
    Amends(Arc<Manifest>),
    /// Node 0 saves the whole checkpoint.
    Alone,
}

/// What the nodes' answers come to.
enum Tally<'a> {
    Offered(Vec<&'a Offer>),
    Awaiting(Ranks, String),
    Passed(u32, String),
}

impl Lead {
    pub(super) async fn new(writer: &Writer, place: Place, team: &Team, seat: Seat) -> Result<Self> {
        let mut precedents = Precedents::default();
        if let Some(newest) = &writer.view().head.newest
            && let Some(layout) =
                Layout::named(&newest.layout).or(Layout::chosen(writer.fenced.repo.settings.layout))
            && let Some(manifest) = writer.inventory.manifest(newest).await.tolerate(Kind::Damaged)?
            && manifest.nodes == Some(place.savers)
        {
            precedents.learn_commit(&manifest, layout);
        }
        Ok(Self {
            place,
            seat,
            roll: Reports::of(team),
            rolled: None,
            precedents,
            open: None,
            refused: None,
            runners_up: Vec::new(),
            setback: None,
            has_exited: false,
        })
    }

    /// Whether this is the checkpoint that the nodes are being asked for.
    pub fn is_calling(&self, pinned: &Pinned) -> bool {
        self.open.as_ref().is_some_and(|open| open.own.fingerprint == pinned.fingerprint)
    }

    pub(super) fn set_back_since(&self, pinned: &Pinned) -> Option<Instant> {
        self.setback.filter(|(of, _)| *of == pinned.fingerprint).map(|(_, since)| since)
    }

    /// Notes what became of the current checkpoint. The `earlier` ones are complete on node 0.
    pub fn note_outcome(
        &mut self,
        current: &Checkpoint,
        outcome: &Outcome,
        earlier: &[Checkpoint],
        head: &Head,
    ) {
        let why = match outcome {
            Outcome::Unvouched(why) => Some(why.clone()),
            Outcome::Refused(error) => Some(error.to_string()),
            _ => None,
        };
        self.refused =
            why.map(|why| (current.name.clone(), why[..why.floor_char_boundary(REASON_BYTES)].into()));
        // An earlier save no longer has the files that each save writes over.
        let may_fall_back = self.refused.is_some()
            && self.place.savers > 1
            && current.state.is_empty()
            && current.shared.is_empty();
        let is_between =
            |earlier: &&Checkpoint| head.newest_step() < earlier.step && earlier.step < current.step;
        self.runners_up = earlier.iter().filter(is_between).filter(|_| may_fall_back).cloned().collect();
    }

    /// Whether the open call lacks some nodes' shares, and each of those nodes has spoken within that time.
    pub fn hears_missing_nodes(&self, within: Duration) -> bool {
        let Some(Tally::Awaiting(missing, _)) =
            self.open.as_ref().map(|open| self.tally(open, CommitKind::Newest))
        else {
            return false;
        };
        (1..self.place.savers)
            .filter(|rank| missing.contains(*rank))
            .all(|rank| self.roll.silence(rank) < within)
    }

    /// Why every trainer must start anew.
    pub fn knock(&self) -> Option<Error> {
        let knockers = Ranks::of(
            (1..self.place.nodes).filter(|rank| self.roll.message(*rank) == Some(&Message::Restarts)),
        );
        (!knockers.is_empty()).then(|| outlived(format!("the trainer of {knockers} has restarted")))
    }

    pub fn pause(&self, writer: &Writer) -> Duration {
        poll_period(&writer.fenced.repo.settings, self.place)
    }

    /// Takes down a call that is over, and hears the nodes. `is_flushed` says that no flush is waiting.
    pub async fn tend(&mut self, writer: &Writer, keeps_call: bool, is_flushed: bool) -> Result<()> {
        if !keeps_call {
            self.open = None;
        }
        let is_outdated = |team: &Team| {
            team.call.is_some()
                || team.refused != self.refused
                || self.has_exited && is_flushed && !team.has_ended
        };
        let is_idle = self.open.is_none() && self.runners_up.is_empty();
        if is_idle && writer.view().head.team.as_ref().is_some_and(is_outdated) {
            self.end_call(writer, is_flushed).await?;
        }
        let pause = self.pause(writer) * if self.open.is_some() { 1 } else { 2 };
        if self.rolled.is_none_or(|rolled| rolled.elapsed() >= pause) {
            self.rolled = Some(Instant::now());
            self.roll.refresh(&writer.fenced.repo).await?;
        }
        Ok(())
    }

    /// So that no node waits for a commit that will not come.
    pub async fn end_call(&self, writer: &Writer, is_flushed: bool) -> Result<()> {
        let has_ended = self.has_exited && is_flushed;
        writer
            .fenced
            .update_team(|team| {
                (team.call, team.refused, team.has_ended) =
                    (None, self.refused.clone(), team.has_ended || has_ended)
            })
            .await
    }

    fn tally<'a>(&'a self, open: &'a Open, role: CommitKind) -> Tally<'a> {
        let (mut offers, mut missing, mut reason) = (vec![&open.own], Vec::new(), None);
        for rank in 1..self.place.savers {
            match self.roll.message(rank) {
                Some(Message::Answers(id, Answer::Offers(offer))) if *id == open.call.id => {
                    offers.push(offer)
                }
                Some(Message::Answers(id, Answer::Passed(why))) if *id == open.call.id => {
                    return Tally::Passed(rank, format!("says {why:?}"));
                }
                Some(Message::Restarts) => return Tally::Passed(rank, "has restarted".into()),
                Some(Message::Left { has_exited }) if *has_exited || role == CommitKind::Backlog => {
                    return Tally::Passed(rank, "has exited".into());
                }
                word => {
                    if let Some(Message::Answers(id, Answer::Waiting(why))) = word
                        && *id == open.call.id
                    {
                        reason.get_or_insert_with(|| format!("; node {rank} says {why:?}"));
                    }
                    missing.push(rank);
                }
            }
        }
        if missing.is_empty() {
            return Tally::Offered(offers);
        }
        let missing = Ranks::of(missing);
        let why = format!("it waits for {missing}{}", reason.unwrap_or_default());
        Tally::Awaiting(missing, why)
    }
}

impl Publisher {
    pub(in crate::publish) async fn muster(
        &mut self,
        pinned: &Arc<Pinned>,
        role: CommitKind,
    ) -> Result<Muster> {
        if !self.writer.fenced.repo.settings.has_shares() {
            return Ok(Muster::Alone);
        }
        let mut lead = self.lead.take().ok_or_else(|| outlived("an upload was cut short"))?;
        let mustered = Box::pin(self.muster_as(&mut lead, pinned, role)).await;
        self.lead = Some(lead);
        mustered
    }

    async fn muster_as(&mut self, lead: &mut Lead, pinned: &Arc<Pinned>, role: CommitKind) -> Result<Muster> {
        if !lead.is_calling(pinned) {
            lead.open = None;
            if let Some(verdict) = self.call(lead, pinned, role).await? {
                return Ok(verdict);
            }
        }
        let Some(open) = lead.open.take() else { return Err(Error::new(Kind::Changed, "the call is over")) };
        let settings = self.writer.fenced.repo.settings.clone();
        let (missing, why) = match lead.tally(&open, role) {
            Tally::Passed(rank, why) => {
                self.writer.fenced.lease.note_missing(Ranks::of([rank]));
                return Ok(Muster::Ended(Outcome::Unvouched(format!("node {rank} {why}"))));
            }
            Tally::Awaiting(missing, why) => (missing, why),
            Tally::Offered(offers) => {
                let offers: Vec<_> = offers.into_iter().cloned().collect();
                self.writer.fenced.lease.note_missing(Ranks::default());
                let ranks = settings.ranks.unwrap_or(0).max(lead.place.savers.into());
                let is_closed = offers[1..].iter().all(|offer| offer.is_closed);
                match merge::shortfall(&mut lead.precedents, &pinned.checkpoint, &offers, ranks, is_closed) {
                    None => {
                        return self
                            .run_round(lead, pinned, role, open.call, offers)
                            .await
                            .map(Muster::Ended);
                    }
                    Some(fault) if is_closed => return Ok(Muster::Ended(Outcome::Unvouched(fault))),
                    Some(fault) => (Ranks::default(), fault),
                }
            }
        };
        self.writer.fenced.lease.note_missing(missing);
        let since = lead.set_back_since(pinned).unwrap_or(open.since);
        lead.open = Some(open);
        Ok(Muster::Ended(Outcome::Awaiting { why, since }))
    }

    /// Opens a call, unless it takes none.
    async fn call(
        &mut self,
        lead: &mut Lead,
        pinned: &Arc<Pinned>,
        role: CommitKind,
    ) -> Result<Option<Muster>> {
        let (checkpoint, view, ledger) = (&pinned.checkpoint, self.writer.view(), self.state.ledger());
        let ended = |outcome| Ok(Some(Muster::Ended(outcome)));
        let own = || checkpoint.members.iter().filter(|node| !lead.seat.has_found(node));
        if !shares::can_be_shared(checkpoint) {
            let has_saved = own().any(files::is_weights);
            return ended(if has_saved {
                Outcome::Refused(cannot_be_shared(checkpoint))
            } else {
                Outcome::Done
            });
        }
        if !own().any(Node::is_file) {
            return ended(Outcome::Done);
        }
        let previous = match namesake(&view, checkpoint)
            .filter(|commit| !self.writer.inventory.is_suspect(&commit.id))
        {
            Some(commit) => self.writer.inventory.manifest(commit).await.tolerate(Kind::Damaged)?,
            None if role != CommitKind::Backlog && is_no_new_save(checkpoint, role, &ledger, &view) => {
                return ended(Outcome::Done);
            }
            None => None,
        };
        if let Some(previous) = &previous {
            let entries = previous.by_path();
            let is_rewritten = |node: &&Node| {
                let entry = entries.get(&node.path).filter(|entry| !entry.shared && !entry.attached);
                !lead.seat.has_found(node) && entry.is_some_and(|entry| entry.mtime_ns != node.stamp.mtime_ns)
            };
            if !checkpoint.files().filter(is_rewritten).any(files::is_weights) {
                return Ok(Some(Muster::Amends(previous.clone())));
            }
            if let Some(fault) = vet::outlives_state(checkpoint, checkpoint.vouched().filter(is_rewritten)) {
                return ended(Outcome::Unvouched(fault));
            }
        }
        let tree = written_since(&self.state, &lead.seat).await?;
        let share = Checkpoint { members: own().cloned().collect(), ..checkpoint.clone() };
        let listed =
            match share::inspect(&self.state, &self.writer.fenced.repo.settings, &tree, &share).await? {
                Ok(inspection) => inspection.listed,
                Err(flaw) => return ended(Outcome::Unvouched(flaw)),
            };
        let call = Call {
            id: CommitId::unique(),
            name: checkpoint.name.clone(),
            step: checkpoint.step,
            layout: checkpoint.layout.name().into(),
            is_resave: previous.is_some(),
            order: None,
        };
        let called = self.writer.fenced.update_team(|team| {
            team.refused.take_if(|(name, _)| *name == call.name);
            team.call = Some(call.clone());
        });
        called.await?;
        let own = share::offer(pinned.fingerprint, share.members.iter(), listed);
        lead.open = Some(Open { call, own, since: Instant::now() });
        Ok(None)
    }
}

fn cannot_be_shared(checkpoint: &Checkpoint) -> Error {
    let message = format!(
        "{:?}, of the {} layout, is no numbered folder, so nothing shows which of the other nodes' files are of the same save",
        checkpoint.name,
        checkpoint.layout.name()
    );
    Error::new(Kind::Usage, message)
        .remedy("if node 0 saves all of it, set --savers 1; otherwise save each step in a folder of its own")
}
