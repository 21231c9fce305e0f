//! The leader's view of the other nodes. It calls one checkpoint at a time, and keeps to it until every node has a share
//! or one never will. So nodes that fall behind at different rates still meet, and nothing is locked or sent while one
//! is missing. With no peers, nothing here sends a request.

use std::collections::BTreeMap;
use std::ops::ControlFlow;
use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;

use super::outcome::SaveOutcome;
use super::own_share::{self, CallToMake, OwnShare};
use super::shares::Shares;
use crate::error::{Error, Result};
use crate::layout::{AllShares, Checkpoint, Finding, Precedents, Status, save_names};
use crate::model::account::{Cause, NotSafe};
use crate::model::digest::Digest;
use crate::model::evidence::Evidence;
use crate::model::head::Head;
use crate::model::id::CommitId;
use crate::model::share::{Answer, Message, Offer};
use crate::model::team::{Ranks, Team};
use crate::model::text::shortened;
use crate::publish::find::pin::Pinned;
use crate::publish::find::scans::Scans;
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
    pub savers: Vec<u32>,
    pub reports: Reports,
    /// Our own trainer has written a marker in this generation.
    pub has_marker: bool,
    heard: Option<Instant>,
    scans: Arc<Scans>,
    precedents: Precedents,
    /// By name, the call of each unconfirmed commit, until a node says that it has more.
    answered: BTreeMap<String, Answered>,
    /// The unconfirmed commits that a later save has shown to be whole.
    pub proven: Vec<CommitId>,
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

struct Answered {
    own: Digest,
    /// The nodes whose trainers were running.
    running: Vec<u32>,
    /// Why it is unconfirmed, if a node that can see its trainer has no evidence.
    doubt: Option<NotSafe>,
}

/// A call that has no order yet.
struct OpenCall {
    made: CallToMake,
    since: Instant,
}

/// Whether all the shares can be committed.
enum Together {
    /// The checkpoint has the evidence of them all.
    Ready(Box<Checkpoint>),
    NotYet(String),
    Never(String),
}

/// What the nodes' answers come to.
enum Tally<'a> {
    Offered(Vec<(u32, &'a Offer)>),
    Awaiting(Ranks, String),
    Passed(u32, String),
}

impl Peers {
    pub fn new(setup: &Setup, scans: &Arc<Scans>, team: Option<&Team>) -> Self {
        let all: Vec<_> = team.into_iter().flat_map(Team::peers).collect();
        let (heard, precedents, answered, open, refused, passed_over, given_up, listened_for) =
            Default::default();
        Self {
            setup: setup.clone(),
            rank: team.map_or(0, |team| team.leader),
            savers: all.iter().copied().filter(|rank| team.is_some_and(|team| team.saves(*rank))).collect(),
            all,
            reports: team.map(Reports::of).unwrap_or_default(),
            has_marker: false,
            heard,
            scans: scans.clone(),
            precedents,
            answered,
            proven: Vec::new(),
            open,
            refused,
            passed_over,
            given_up,
            listened_for,
        }
    }

    /// Whether this is the checkpoint that the nodes are being asked for.
    pub fn is_calling(&self, pinned: &Pinned) -> bool {
        self.open.as_ref().is_some_and(|open| open.made.own.fingerprint == pinned.fingerprint)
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
            SaveOutcome::Incomplete(why) | SaveOutcome::Pending(why) => Some(why.clone()),
            SaveOutcome::Refused(error) => Some(error.to_string()),
            _ => None,
        };
        self.refused = why.map(|why| (current.name.clone(), shortened(&why, REASON_BYTES).into()));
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

    /// Whether a node has come to hold more of an unconfirmed commit, which is then worth another call.
    pub fn take_news(&mut self) -> bool {
        let has_more = self.saying(|message| matches!(message, Message::HasMore { .. })).next().is_some();
        has_more && !std::mem::take(&mut self.answered).is_empty()
    }

    /// Whether an unconfirmed commit may yet gain from a node, at the latest when that node's trainer exits.
    pub fn may_have_more(&self) -> bool {
        let is_there = |rank: &u32| {
            !matches!(self.reports.message(*rank), Some(Message::Left { .. } | Message::Restarts))
        };
        self.answered.values().flat_map(|answered| &answered.running).any(is_there)
    }

    /// Why our own trainer's good end does not finish the run.
    pub fn doubt(&self) -> Option<NotSafe> {
        self.answered.values().find_map(|answered| answered.doubt.clone())
    }

    /// The shards of an export that the other nodes have yet to send. A trainer that has not exited may still write one, if
    /// we have some ourselves and have not waited for too long.
    pub fn unsent_shards(&self, may_come: bool) -> Option<NotSafe> {
        let of_node = |rank: &u32| {
            let name = format!("node {rank}'s part of the export");
            match self.reports.message(*rank) {
                Some(Message::Exited { lacks }) => lacks.clone(),
                Some(Message::SendsShards(_))
                    if self.reports.silence(*rank) < self.setup.settings().node_patience() =>
                {
                    Some(NotSafe::new(Cause::Uploading, &name, format!("{name} is still uploading")))
                }
                Some(Message::SendsShards(_)) => {
                    Some(NotSafe::new(Cause::Incomplete, &name, format!("{name} has stopped arriving")))
                }
                Some(Message::Left { .. } | Message::Restarts | Message::EndedWithoutMarker { .. }) => None,
                _ => may_come
                    .then(|| NotSafe::new(Cause::Uploading, &name, format!("{name} may be still to come"))),
            }
        };
        self.savers.iter().find_map(of_node)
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

    /// Asks for the other nodes' shares of the checkpoint, and breaks off until they make a whole. Where there are
    /// any, it also gives the checkpoint the evidence of them all.
    pub async fn gather(
        &mut self,
        writer: &Writer,
        pinned: &Arc<Pinned>,
        kind: CommitKind,
    ) -> Result<ControlFlow<SaveOutcome, (Shares, Option<Box<Checkpoint>>)>> {
        if self.savers.is_empty() {
            return Ok(ControlFlow::Continue((Shares::Own, None)));
        }
        let is_vouched = self.scans.is_vouched();
        let stands = |OpenCall { made, .. }: &OpenCall| {
            made.own.fingerprint == pinned.fingerprint
                && made.call.is_vouched >= is_vouched
                && made.call.has_marker == self.has_marker
        };
        let may_have_news = self
            .answered
            .get(&pinned.checkpoint.name)
            .is_none_or(|answered| answered.own != pinned.fingerprint)
            || is_vouched
            || self.scans.is_finishing();
        let open = match self.open.take().filter(stands) {
            Some(open) => open,
            None => match own_share::examine(&self.setup, writer, pinned, kind, may_have_news).await? {
                OwnShare::Ends(outcome) => return Ok(ControlFlow::Break(outcome)),
                OwnShare::Amends(previous) => {
                    let own = &pinned.checkpoint;
                    let evidence =
                        if own.status == Status::Unconfirmed { &own.evidence } else { &previous.evidence };
                    let judged = Checkpoint { evidence: evidence.clone(), ..own.clone() };
                    return Ok(ControlFlow::Continue((Shares::Amending(previous), Some(Box::new(judged)))));
                }
                OwnShare::Needs(mut made) => {
                    (made.call.is_vouched, made.call.has_marker) = (is_vouched, self.has_marker);
                    let called = writer.fenced.update_team(|team| {
                        team.refused.take_if(|(name, _)| *name == made.call.name);
                        team.call = Some(made.call.clone());
                    });
                    called.await?;
                    OpenCall { made: *made, since: Instant::now() }
                }
            },
        };
        let lease = &writer.fenced.lease;
        let (missing, why) = match self.tally(&open, kind) {
            Tally::Passed(rank, why) => {
                lease.note_missing(Ranks::of([rank]));
                return Ok(ControlFlow::Break(SaveOutcome::Incomplete(format!("node {rank} {why}"))));
            }
            Tally::Awaiting(missing, why) => (missing, why),
            Tally::Offered(offers) => {
                let offers: Vec<_> = offers.into_iter().map(|(rank, offer)| (rank, offer.clone())).collect();
                lease.note_missing(Ranks::default());
                match self.judge(writer, &pinned.checkpoint, &offers).await? {
                    Together::Ready(judged) => {
                        let name = &pinned.checkpoint.name;
                        self.answered.retain(|earlier, _| !save_names::are_kin(earlier, name));
                        let running = offers
                            .iter()
                            .filter(|(_, offer)| offer.may_write_on)
                            .map(|(rank, _)| *rank)
                            .collect();
                        let is_unproven = |(_, offer): &(u32, Offer)| {
                            !offer.evidence.confirms() && (offer.is_closed || offer.may_write_on)
                        };
                        let doubt = judged.evidence.doubt().filter(|_| offers.iter().any(is_unproven));
                        let doubt = doubt.map(|why| NotSafe::save(Cause::Unconfirmed, name, why));
                        let answered = Answered { own: pinned.fingerprint, running, doubt };
                        self.answered.extend(judged.evidence.doubt().map(|_| (name.clone(), answered)));
                        return Ok(ControlFlow::Continue((Shares::of(open.made, offers), Some(judged))));
                    }
                    Together::Never(fault) => return Ok(ControlFlow::Break(SaveOutcome::Incomplete(fault))),
                    Together::NotYet(fault) => (Ranks::default(), fault),
                }
            }
        };
        lease.note_missing(missing);
        let since =
            self.given_up.filter(|(of, _)| *of == pinned.fingerprint).map_or(open.since, |(_, since)| since);
        self.open = Some(open);
        Ok(ControlFlow::Break(SaveOutcome::Awaiting { why, since }))
    }

    /// Shares in doubt are waited for while one may yet grow or get its evidence, unless no save is confirmed.
    async fn judge(
        &mut self,
        writer: &Writer,
        checkpoint: &Checkpoint,
        offers: &[(u32, Offer)],
    ) -> Result<Together> {
        let (view, settings, nodes) = (writer.view(), self.setup.settings(), offers.len() as u32);
        let models = Precedents::choose(&view.commits, checkpoint);
        for commit in self.precedents.keep_only(&models) {
            if let Some(manifest) = writer.inventory.sound_manifest(commit).await? {
                self.precedents.learn(&manifest, checkpoint.layout, nodes);
            }
        }
        let (all, others) =
            (AllShares::new(checkpoint, offers), || offers[1..].iter().map(|(_, offer)| offer));
        let ranks = settings.ranks.or(settings.launcher_ranks).unwrap_or(0).max(nodes.into());
        let ready = |evidence, status| {
            Together::Ready(Box::new(Checkpoint { evidence, status, ..checkpoint.clone() }))
        };
        Ok(match all.judge(&self.precedents, &models, ranks) {
            Finding::Confirmed(evidence) => {
                self.proven = self.precedents.proven_by(&all, &models);
                ready(evidence, checkpoint.status.clone())
            }
            // We are to stop, and nothing may ever tell us more.
            Finding::AwaitsSignal(why)
                if self.setup.hurry.is_cancelled() && !others().any(|offer| offer.may_write_on) =>
            {
                ready(Evidence::Lacking(why), Status::Unconfirmed)
            }
            Finding::Open(why) | Finding::Unusual(why) => {
                ready(Evidence::Lacking(why), checkpoint.status.clone())
            }
            Finding::AwaitsSignal(why) | Finding::Gap(why) | Finding::Contradicted(why)
                if !others().all(|offer| offer.is_closed) =>
            {
                Together::NotYet(why)
            }
            Finding::AwaitsSignal(why) => ready(Evidence::Lacking(why), Status::Unconfirmed),
            Finding::Gap(why) if others().all(|offer| offer.has_finished) => {
                ready(Evidence::Lacking(why), Status::Unconfirmed)
            }
            Finding::Gap(why) | Finding::Contradicted(why) => {
                self.precedents.learn_short(&all);
                Together::Never(why)
            }
        })
    }

    fn tally<'a>(&'a self, open: &'a OpenCall, kind: CommitKind) -> Tally<'a> {
        let (mut offers, mut missing, mut reason) = (vec![(self.rank, &open.made.own)], Vec::new(), None);
        for rank in self.savers.iter().copied() {
            match self.reports.message(rank) {
                Some(Message::Answers(id, Answer::Offers(offer))) if *id == open.made.call.id => {
                    offers.push((rank, offer))
                }
                Some(Message::Answers(id, Answer::Passed(why))) if *id == open.made.call.id => {
                    return Tally::Passed(rank, format!("says {why:?}"));
                }
                Some(Message::Restarts) => return Tally::Passed(rank, "has restarted".into()),
                // It has had no part in that series.
                Some(Message::Left { has_finished: true, .. }) if open.made.call.is_beside => {}
                Some(Message::Left { has_exited, .. }) if *has_exited || kind == CommitKind::Backlog => {
                    return Tally::Passed(rank, "has exited".into());
                }
                message => {
                    if let Some(Message::Answers(id, Answer::Waiting(why))) = message
                        && *id == open.made.call.id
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
