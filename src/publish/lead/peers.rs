//! The leader's view of the other nodes. It calls one checkpoint at a time, and keeps to it until every node has a share
//! or one never will. So nodes that fall behind at different rates still meet, and nothing is locked or sent while one
//! is missing. With no peers, nothing here sends a request.

use std::ops::ControlFlow;
use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;

use super::outcome::SaveOutcome;
use super::own_share::{self, OwnShare};
use super::{judge, merge};
use crate::error::{Error, Result};
use crate::layout::Checkpoint;
use crate::layout::shares::Precedents;
use crate::model::digest::Digest;
use crate::model::evidence::Evidence;
use crate::model::head::Head;
use crate::model::manifest::Manifest;
use crate::model::share::{Answer, Message, Offer};
use crate::model::team::{Call, Ranks, Team};
use crate::publish::find::pin::Pinned;
use crate::publish::job;
use crate::publish::setup::Setup;
use crate::repo::{CommitKind, Fenced, Reports, Writer};

/// A reason is cut to this length, to keep head small.
const REASON_BYTES: usize = 400;

pub struct Peers {
    pub setup: Setup,
    /// Our own rank, and then those of the other nodes: all, and those that have a share in each checkpoint.
    pub rank: u32,
    pub all: Vec<u32>,
    savers: Vec<u32>,
    pub reports: Reports,
    heard: Option<Instant>,
    pub precedents: Precedents,
    open: Option<OpenCall>,
    /// The last checkpoint that was called in vain, and why.
    refused: Option<(String, String)>,
    /// The saves before that one, which were passed over and may be whole on every node.
    pub passed_over: Vec<Checkpoint>,
    /// The checkpoint whose upload was last given up, and when that first happened.
    given_up: Option<(Digest, Instant)>,
    /// The nodes that head lists as missing while there is no call.
    listened_for: Ranks,
}

/// A call that has no order yet.
struct OpenCall {
    call: Call,
    own: Offer,
    since: Instant,
}

/// Whose files make up a checkpoint.
pub enum Shares {
    /// All are ours.
    Own,
    /// We have only added to a commit, which has this manifest.
    Amending(Arc<Manifest>),
    Offered(Offered),
}

pub struct Offered {
    pub call: Call,
    /// Each with its node's rank. Ours comes first.
    pub offers: Vec<(u32, Offer)>,
    /// For all the shares together, and what the commit becomes with it.
    pub evidence: Evidence,
    pub kind: CommitKind,
}

impl Shares {
    pub fn call(&self) -> Option<&Call> {
        if let Self::Offered(offered) = self { Some(&offered.call) } else { None }
    }

    pub fn offers(&self) -> &[(u32, Offer)] {
        if let Self::Offered(offered) = self { &offered.offers } else { &[] }
    }

    pub fn of_peers(&self) -> &[(u32, Offer)] {
        self.offers().get(1..).unwrap_or_default()
    }
}

/// What the nodes' answers come to.
enum Tally<'a> {
    Offered(Vec<(u32, &'a Offer)>),
    Awaiting(Ranks, String),
    Passed(u32, String),
}

impl Peers {
    pub fn new(setup: &Setup, team: Option<&Team>, precedents: Precedents) -> Self {
        let all: Vec<_> = team.into_iter().flat_map(Team::peers).collect();
        let (heard, open, refused, passed_over, given_up, listened_for) = Default::default();
        Self {
            setup: setup.clone(),
            rank: team.map_or(0, |team| team.leader),
            savers: all.iter().copied().filter(|rank| team.is_some_and(|team| team.saves(*rank))).collect(),
            all,
            reports: team.map(Reports::of).unwrap_or_default(),
            heard,
            precedents,
            open,
            refused,
            passed_over,
            given_up,
            listened_for,
        }
    }

    /// Whether this is the checkpoint that the nodes are being asked for.
    pub fn is_calling(&self, pinned: &Pinned) -> bool {
        self.open.as_ref().is_some_and(|open| open.own.fingerprint == pinned.fingerprint)
    }

    /// Notes that an upload of the checkpoint was given up, and returns when that first happened.
    pub fn note_given_up(&mut self, pinned: &Pinned) -> Instant {
        self.given_up.take_if(|(of, _)| *of != pinned.fingerprint);
        self.given_up.get_or_insert((pinned.fingerprint, Instant::now())).1
    }

    /// Notes what became of the current checkpoint. The `earlier` ones are complete here.
    pub fn note_outcome(
        &mut self,
        current: &Checkpoint,
        outcome: &SaveOutcome,
        earlier: &[Checkpoint],
        head: &Head,
    ) {
        let why = match outcome {
            SaveOutcome::Incomplete(why) => Some(why.clone()),
            SaveOutcome::Refused(error) => Some(error.to_string()),
            _ => None,
        };
        self.refused =
            why.map(|why| (current.name.clone(), why[..why.floor_char_boundary(REASON_BYTES)].into()));
        // An earlier save no longer has the files that each save writes over.
        let may_fall_back = self.refused.is_some()
            && !self.savers.is_empty()
            && current.state.is_empty()
            && current.shared.is_empty();
        let is_between = |earlier: &&Checkpoint| {
            earlier.leads && head.newest_step() < earlier.step && earlier.step < current.step
        };
        self.passed_over = earlier.iter().filter(is_between).filter(|_| may_fall_back).cloned().collect();
    }

    /// Whether the open call lacks some nodes' shares, and each of those nodes has spoken within that time.
    pub fn hears_missing_nodes(&self, within: Duration) -> bool {
        let Some(Tally::Awaiting(missing, _)) =
            self.open.as_ref().map(|open| self.tally(open, CommitKind::Newest))
        else {
            return false;
        };
        self.savers
            .iter()
            .filter(|rank| missing.contains(**rank))
            .all(|rank| self.reports.silence(*rank) < within)
    }

    pub fn saying(&self, is_said: impl Fn(&Message) -> bool) -> impl Iterator<Item = u32> {
        self.all.iter().copied().filter(move |rank| self.reports.message(*rank).is_some_and(&is_said))
    }

    /// Lists the nodes as missing, so that each repeats its report for as long as its trainer runs.
    pub fn listen_for(&mut self, fenced: &Fenced, ranks: Vec<u32>) {
        let ranks = Ranks::of(ranks);
        if self.open.is_none() && ranks != self.listened_for {
            fenced.lease.note_missing(ranks.clone());
            self.listened_for = ranks;
        }
    }

    /// Why every trainer must start anew.
    pub fn restart(&self) -> Option<Error> {
        let restarted = Ranks::of(self.saying(|message| *message == Message::Restarts));
        (!restarted.is_empty()).then(|| job::superseded(format!("the trainer of {restarted} has restarted")))
    }

    pub fn pause(&self) -> Duration {
        job::poll_period(self.setup.settings())
    }

    /// Takes down a call that is over, and hears the nodes. `has_ended` says that no call will follow.
    pub async fn tend(&mut self, fenced: &Fenced, keeps_call: bool, has_ended: bool) -> Result<()> {
        self.open.take_if(|_| !keeps_call);
        let is_outdated =
            |team: &Team| team.call.is_some() || team.refused != self.refused || has_ended && !team.has_ended;
        let is_idle = self.open.is_none() && self.passed_over.is_empty();
        if is_idle && fenced.view().head.team.as_ref().is_some_and(is_outdated) {
            self.end_call(fenced, has_ended).await?;
        }
        let pause = self.pause() * if self.open.is_some() { 1 } else { 2 };
        if !self.all.is_empty() && self.heard.is_none_or(|heard| heard.elapsed() >= pause) {
            self.heard = Some(Instant::now());
            self.reports.refresh(&self.setup.repo).await?;
        }
        Ok(())
    }

    /// Takes the call out of head, so that no node waits for a commit that will not come.
    pub async fn end_call(&self, fenced: &Fenced, has_ended: bool) -> Result<()> {
        let end = |team: &mut Team| {
            if team.leader == self.rank {
                (team.call, team.refused, team.has_ended) =
                    (None, self.refused.clone(), team.has_ended || has_ended);
            }
        };
        fenced.update_team(end).await
    }

    /// Asks for the other nodes' shares of the checkpoint, and breaks off until they make a whole.
    pub async fn gather(
        &mut self,
        writer: &Writer,
        pinned: &Arc<Pinned>,
        kind: CommitKind,
    ) -> Result<ControlFlow<SaveOutcome, Shares>> {
        let open = match self.open.take().filter(|open| open.own.fingerprint == pinned.fingerprint) {
            _ if self.savers.is_empty() => return Ok(ControlFlow::Continue(Shares::Own)),
            Some(open) => open,
            None => match own_share::examine(&self.setup, writer, pinned, kind).await? {
                OwnShare::Ends(outcome) => return Ok(ControlFlow::Break(outcome)),
                OwnShare::Amends(previous) => return Ok(ControlFlow::Continue(Shares::Amending(previous))),
                OwnShare::Needs(call, own) => {
                    let called = writer.fenced.update_team(|team| {
                        team.refused.take_if(|(name, _)| *name == call.name);
                        team.call = Some(call.clone());
                    });
                    called.await?;
                    OpenCall { call, own: *own, since: Instant::now() }
                }
            },
        };
        let (lease, incomplete) =
            (&writer.fenced.lease, |why| Ok(ControlFlow::Break(SaveOutcome::Incomplete(why))));
        let (missing, why) = match self.tally(&open, kind) {
            Tally::Passed(rank, why) => {
                lease.note_missing(Ranks::of([rank]));
                return incomplete(format!("node {rank} {why}"));
            }
            Tally::Awaiting(missing, why) => (missing, why),
            Tally::Offered(offers) => {
                let offers: Vec<_> = offers.into_iter().map(|(rank, offer)| (rank, offer.clone())).collect();
                lease.note_missing(Ranks::default());
                let settings = self.setup.settings();
                let ranks = settings.ranks.or(settings.launcher_ranks).unwrap_or(0).max(offers.len() as u64);
                let is_closed = offers[1..].iter().all(|(_, offer)| offer.is_closed);
                match merge::shortfall(&mut self.precedents, &pinned.checkpoint, &offers, ranks, is_closed) {
                    None => {
                        let evidence = merge::evidence(&self.precedents, &pinned.checkpoint, &offers);
                        let judged = Checkpoint { evidence: evidence.clone(), ..pinned.checkpoint.clone() };
                        let kind = if kind == CommitKind::Backlog {
                            kind
                        } else {
                            judge::kind_of(&self.setup, &writer.view(), &judged)
                        };
                        return Ok(ControlFlow::Continue(Shares::Offered(Offered {
                            call: open.call,
                            offers,
                            evidence,
                            kind,
                        })));
                    }
                    Some(fault) if is_closed => return incomplete(fault),
                    Some(fault) => (Ranks::default(), fault),
                }
            }
        };
        lease.note_missing(missing);
        let since =
            self.given_up.filter(|(of, _)| *of == pinned.fingerprint).map_or(open.since, |(_, since)| since);
        self.open = Some(open);
        Ok(ControlFlow::Break(SaveOutcome::Awaiting { why, since }))
    }

    fn tally<'a>(&'a self, open: &'a OpenCall, kind: CommitKind) -> Tally<'a> {
        let (mut offers, mut missing, mut reason) = (vec![(self.rank, &open.own)], Vec::new(), None);
        for rank in self.savers.iter().copied() {
            match self.reports.message(rank) {
                Some(Message::Answers(id, Answer::Offers(offer))) if *id == open.call.id => {
                    offers.push((rank, offer))
                }
                Some(Message::Answers(id, Answer::Passed(why))) if *id == open.call.id => {
                    return Tally::Passed(rank, format!("says {why:?}"));
                }
                Some(Message::Restarts) => return Tally::Passed(rank, "has restarted".into()),
                Some(Message::Left { has_exited }) if *has_exited || kind == CommitKind::Backlog => {
                    return Tally::Passed(rank, "has exited".into());
                }
                message => {
                    if let Some(Message::Answers(id, Answer::Waiting(why))) = message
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
