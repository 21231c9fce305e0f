//! The step of a node that does not lead: read head, answer its call, and send the share that it orders. Once its
//! generation is over it sends nothing more, and says so.

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use tokio::time::{Instant, timeout};
use tokio_util::task::AbortOnDropHandle;

use super::delivery::{Delivered, OrderedUpload};
use super::flushes::{self, MemberFlush, MemberProgress};
use super::held_share::{self, ShareWatch};
use super::last_call::LastCall;
use super::own_upload::OwnUpload;
use super::shards;
use crate::config::Place;
use crate::disk::ledger::{Held, Membership};
use crate::disk::{self, watched};
use crate::error::{Error, Kind, Result, Tolerate};
use crate::layout::save_names::{self, Reach, SaveNames};
use crate::layout::{Layout, LocalTree, Tree, files, shares};
use crate::model::commit::{Commit, Standing};
use crate::model::head::Head;
use crate::model::node::Node;
use crate::model::series_id::LEARNED;
use crate::model::share::{Answer, Message};
use crate::model::team::{Call, Team};
use crate::model::time;
use crate::publish::alarm::Alarm;
use crate::publish::find::inspector::Inspector;
use crate::publish::find::scans::Scans;
use crate::publish::find::{completeness, share};
use crate::publish::flush::FlushRequest;
use crate::publish::job;
use crate::publish::leader_link::LeaderLink;
use crate::publish::role::{Role, Step};
use crate::publish::setup::Setup;
use crate::publish::start::duty::MemberStart;
use crate::publish::trainer::{Ending, TrainerState};
use crate::repo::reports;

/// How long an exit spends on telling the leader.
const CLOSING_PATIENCE: Duration = Duration::from_millis(1500);

pub struct Member {
    setup: Setup,
    scans: Arc<Scans>,
    inspector: Inspector,
    place: Place,
    membership: Membership,
    link: LeaderLink,
    flushes: Vec<MemberFlush>,
    share: ShareWatch,
    _note_watch: Option<AbortOnDropHandle<()>>,
    upload: OwnUpload,
    /// The names of the last checkpoint that was called or committed, of a series in which this node has a part.
    series: Option<SaveNames>,
    last_call: LastCall,
    marker: MarkerPlace,
    /// The latest weights here, and since when some have been in no commit.
    unprotected: Option<(Node, Instant)>,
    scanned: Option<Instant>,
    /// When an upload was last under way, or the store out of reach.
    moved: Instant,
    superseded: Option<Error>,
    failure: Option<Error>,
}

/// What this node knows of where the trainer writes its marker.
#[derive(Default)]
struct MarkerPlace {
    is_here: bool,
    /// The leader has called or committed a numbered checkpoint with its marker in this generation.
    is_at_leader: bool,
    /// Weights have been written here in this generation, with a marker or without.
    has_weights_here: bool,
}

impl MarkerPlace {
    fn may_ask_to_lead(&self, rank: u32, team: &Team) -> bool {
        !self.is_at_leader || rank < team.leader && !team.has_ended
    }
}

impl Member {
    pub fn new(
        setup: &Setup,
        scans: &Arc<Scans>,
        inspector: Inspector,
        MemberStart { place, membership, link }: MemberStart,
    ) -> Self {
        let share = ShareWatch::default();
        Self {
            _note_watch: setup.file_events.then(|| share.history.watch(setup)),
            setup: setup.clone(),
            scans: scans.clone(),
            inspector,
            place,
            membership,
            link,
            flushes: Vec::new(),
            share,
            upload: OwnUpload::default(),
            series: None,
            last_call: LastCall::default(),
            marker: MarkerPlace::default(),
            unprotected: None,
            scanned: None,
            moved: Instant::now(),
            superseded: None,
            failure: None,
        }
    }

    fn team(&self) -> Option<&Team> {
        job::team_of(self.link.head()?, &self.membership)
    }

    fn saves(&self) -> bool {
        self.team().map_or(self.place.rank < self.place.savers, |team| team.saves(self.place.rank))
    }

    fn asks_to_lead(&self) -> bool {
        self.marker.is_here
            && self.team().is_some_and(|team| self.marker.may_ask_to_lead(self.place.rank, team))
    }

    /// Says whether we are still to answer, and not to lead.
    async fn follow_leader(&mut self) -> Result<bool> {
        let has_new_flush = self.flushes.iter().any(|waiting| waiting.owed.is_none());
        if let Err(error) = self.link.look().await {
            // A flush that is owed nothing need not wait for the store.
            return if has_new_flush { self.scan().await.and(Err(error)) } else { Err(error) };
        }
        let (head, team) = (self.link.head().cloned().unwrap_or_default(), self.team().cloned());
        self.note_head(&head, team.as_ref()).await;
        if team.as_ref().is_some_and(|team| team.leader == self.place.rank) {
            return Ok(false);
        }
        let call = team.as_ref().and_then(|team| team.call.as_ref()).filter(|_| self.saves());
        if team.is_none() || self.asks_to_lead() {
            self.flushes.iter_mut().for_each(|waiting| waiting.unsent_shards = Some(Vec::new()));
        }
        self.upload.drop_unless_for(call);
        let is_due = has_new_flush
            || self.scanned.is_none_or(|scanned| scanned.elapsed() >= self.setup.settings().scan);
        let is_sending = self.upload.is_under_way();
        let tree = if is_due || call.is_some() && !is_sending { Some(self.scan().await?) } else { None };
        if self.asks_to_lead() && !self.marker.is_at_leader && self.link.is_leader_gone() {
            self.link.take_lead(&self.membership.generation).await?;
        }
        let message = match call {
            _ if team.is_none() => None,
            _ if self.asks_to_lead() && call.is_none_or(|call| call.order.is_none()) => {
                Some(Message::HasMarker)
            }
            Some(call) => {
                self.last_call.note_answered();
                self.answer(call, &head, tree).await?.map(|answer| Message::Answers(call.id.clone(), answer))
            }
            None if self.last_call.has_more(&head) => {
                Some(Message::HasMore { has_exited: self.setup.trainer.facts().ended_at.is_some() })
            }
            None => {
                self.send_shards(&head).await?;
                self.between_calls()
            }
        };
        if let Some(message) = message {
            let repeats = matches!(message, Message::HasMarker | Message::Answers(_, Answer::Sending));
            self.link.say(&self.membership.generation, message, repeats).await?;
        }
        Ok(true)
    }

    /// Uploads this node's shards of an export, if a flush has come since that was last done.
    async fn send_shards(&mut self, head: &Head) -> Result<()> {
        if !self.flushes.iter().any(|waiting| waiting.unsent_shards.is_none()) {
            return Ok(());
        }
        let left_out = shards::send(&self.setup, &mut self.link, &self.membership.generation, head).await?;
        self.flushes.iter_mut().for_each(|waiting| waiting.unsent_shards = Some(left_out.clone()));
        Ok(())
    }

    /// What to report while there is no call to answer.
    fn between_calls(&self) -> Option<Message> {
        let last_flush = self
            .flushes
            .iter()
            .find(|waiting| waiting.request.flush.is_after_exit() && waiting.owed.is_some());
        if let Some(waiting) = last_flush.filter(|_| !self.marker.is_at_leader) {
            let has_weights = self.marker.has_weights_here && waiting.request.flush.finish;
            return Some(Message::EndedWithoutMarker { has_weights });
        }
        if let Some(waiting) = last_flush {
            return Some(Message::Exited { lacks: waiting.unsent_shards.iter().flatten().next().cloned() });
        }
        // The leader may be waiting to hear that our trainer still runs.
        let may_yet_save = !self.marker.is_at_leader && self.setup.trainer.state().is_yet_to_exit();
        // It also takes the place of a report that we have left, or that we ask to lead.
        (may_yet_save
            || matches!(
                self.link.last_said(),
                None | Some(Message::HasMarker | Message::HasMore { .. } | Message::SendsShards(_))
            ))
        .then_some(Message::Restored)
    }

    async fn note_head(&mut self, head: &Head, team: Option<&Team>) {
        let call = team.and_then(|team| team.call.as_ref());
        self.marker.is_at_leader |= call.is_some_and(|call| call.layout != LEARNED || call.has_marker)
            || team.is_some_and(|team| team.has_committed_a_step(head.newest.as_ref()));
        let committed = |newest: &Commit| {
            let layout = Layout::chosen(self.setup.settings().layout).or(Layout::named(&newest.layout))?;
            Some(SaveNames::new(layout, &newest.name, &[], Reach::Run, &self.setup.state.ledger()))
        };
        let called = call.and_then(|call| held_share::names_in(&self.setup, call));
        let leading = called.clone().filter(|_| call.is_some_and(|call| !call.is_beside));
        self.series = leading.or(self.series.take()).or_else(|| head.newest.as_ref().and_then(committed));
        self.last_call.names = called.or(self.last_call.names.take());
        // A node that never saves cannot tell which commit holds the save that its trainer was asked for.
        if !self.saves() && team.is_none_or(|team| team.has_ended) {
            self.scans.note_saved(time::steady_ns());
        }
        self.note_commit(head).await;
        if call.is_none() {
            self.share.let_go_if_committed(&self.setup.state.ledger());
        }
        match team {
            Some(team) => {
                let recorded = self.setup.state.record(|ledger| ledger.note_leader(team.leader));
                if std::mem::replace(&mut self.membership.leader, team.leader) != team.leader {
                    recorded.await.unwrap_or_else(|error| tracing::warn!("{error}"));
                }
            }
            None if self.superseded.is_none() => {
                self.superseded = Some(job::superseded("the job has started anew or been rolled back"));
                self.share.let_go();
                self.setup.superseded.cancel();
            }
            None => {}
        }
    }

    /// The leader commits nothing more without us, so our last share is among the latest commits or in none.
    async fn note_commit(&mut self, head: &Head) {
        let (state, ledger) = (&self.setup.state, self.setup.state.ledger());
        let Some(held) = ledger.membership.as_ref().and_then(|own| own.delivered.as_ref()) else { return };
        let mut commits = head.newest.iter().chain(&head.catalog.commits);
        let Some(commit) =
            commits.find(|commit| commit.id == held.commit && commit.standing != Standing::Pending)
        else {
            return;
        };
        let held = Held { evidence: commit.evidence.clone(), ..held.clone() };
        let recorded = state.record(|ledger| {
            ledger.membership.iter_mut().for_each(|own| own.delivered = None);
            ledger.hold(held.clone(), head.is_newest(&held.commit));
        });
        recorded.await.unwrap_or_else(|error| tracing::warn!("{error}"));
        if let Some((sender, started)) = self.upload.uncommitted.take() {
            sender.forget().await;
            let bytes = held.files().iter().map(|node| node.stamp.size).sum();
            self.setup.repo.transfer.vitals.note_arrival(bytes, started.elapsed());
        }
        tracing::info!(commit = %held.commit, "committed {:?}, with this node's share", held.name);
        self.share.let_go();
        (self.unprotected, self.scanned) = (None, None);
    }

    async fn scan(&mut self) -> Result<LocalTree> {
        let (state, next_scan) = (self.setup.state.clone(), self.setup.settings().scan);
        let tree = share::written_since_barrier(&state).await?;
        state.withheld.log_news();
        self.share.history.note(&self.setup, &tree).await?;
        disk::in_place(|| watched::end_in(&state, next_scan));
        self.marker.has_weights_here = files::weights(tree.nodes()).next().is_some();
        let may_ask = self.team().is_none_or(|team| self.marker.may_ask_to_lead(self.place.rank, team));
        if may_ask
            && !self.marker.is_here
            && tree.nodes().iter().any(|node| node.is_file() && !files::is_log(node))
        {
            // What one node holds need not make sense as a checkpoint.
            self.marker.is_here = match self.inspector.look(self.setup.trainer.facts()).await {
                Err(error) if error.kind == Kind::Changed => return Err(error),
                found => found.is_ok_and(|found| found.has_own_marker()),
            };
        }
        if let Some(called) = &self.last_call.names {
            self.series = called.find(&tree).map(|_| called.clone()).or(self.series.take());
        }
        let latest = shares::last_saved(&tree, self.series.as_ref());
        let is_owed = |file: &&Node| {
            (self.saves() || self.asks_to_lead()) && !flushes::is_protected(file, &state.ledger())
        };
        let mut all_owed: Vec<_> =
            latest.into_iter().chain(shares::last_of_each_series(&tree)).filter(is_owed).collect();
        all_owed.sort_by_key(|file| file.written_ns);
        for waiting in &mut self.flushes {
            waiting.note_owed(&all_owed, &state.ledger());
        }
        let owed = all_owed.last().copied();
        let since = self.unprotected.take().map_or_else(Instant::now, |(_, since)| since);
        (self.unprotected, self.scanned) = (owed.map(|file| (file.clone(), since)), Some(Instant::now()));
        self.setup.repo.transfer.vitals.readings().waiting_since = owed.map(|_| since);
        let named = |file: &Node| match &self.series {
            Some(series) => Some(series.renamed(series.save_of(&file.path)?)),
            None => Some(SaveNames::new(
                Layout::Numbered,
                save_names::any_save_of(&file.path)?,
                &[],
                Reach::Run,
                &state.ledger(),
            )),
        };
        if let Some(save) = latest.and_then(named).and_then(|names| names.find(&tree)) {
            self.share.note_closed(&state, save).await.tolerate(Kind::Changed)?;
        }
        self.series.iter().for_each(|series| self.share.earlier.note(&tree, series));
        self.last_call.note_scan(&self.setup, &self.share, &tree);
        Ok(tree)
    }

    /// `None` if there is nothing worth a report.
    async fn answer(&mut self, call: &Call, head: &Head, tree: Option<LocalTree>) -> Result<Option<Answer>> {
        if call.order.is_some() && self.link.hears_holder() {
            self.moved = Instant::now();
        }
        // Another node's upload may take much longer than ours.
        if let (Some(Answer::Delivered(_)), Some(tree), Some(pinned)) =
            (self.upload.answer(), &tree, self.share.pinned())
            && let Some(names) = held_share::names_in(&self.setup, call)
            && let Err(error) = share::check_unchanged(tree, &names, &pinned.checkpoint)
        {
            self.note_sent(Err(error));
        }
        let answer = match (self.upload.answer(), tree) {
            (Some(answer), _) => answer,
            (None, Some(tree)) => self.offer_or_send(call, head, &tree).await?,
            (None, None) => Answer::Sending,
        };
        // The leader does nothing with that one, and it would be a third of all reports.
        Ok(Some(answer).filter(|answer| *answer != Answer::Settling || call.order.is_some()))
    }

    async fn offer_or_send(&mut self, call: &Call, head: &Head, tree: &LocalTree) -> Result<Answer> {
        let answer = self.share.answer(&self.setup, &self.inspector, call, tree).await?;
        let (Answer::Offers(_), Some(pinned)) = (&answer, self.share.pinned().cloned()) else {
            return Ok(answer);
        };
        self.scans.note_saved(completeness::saved_ns(&pinned.checkpoint));
        let Some(link) = &call.order else { return Ok(answer) };
        let (order, rank) =
            (reports::read_order(&self.setup.repo, link).await.tolerate(Kind::Damaged)?, self.place.rank);
        let Some(order) = order.filter(|order| order.accepts(rank, pinned.fingerprint)) else {
            return Ok(Answer::Waiting("its share is not the one that was ordered".into()));
        };
        let (setup, sent) = (self.setup.clone(), self.upload.sent.clone());
        let upload = OrderedUpload {
            setup,
            rank,
            pinned,
            notes: self.share.notes(),
            call: call.clone(),
            order,
            head: head.clone(),
            sent,
        };
        self.upload.start(upload);
        Ok(Answer::Sending)
    }

    fn note_sent(&mut self, sent: Result<Delivered>) {
        if sent.as_ref().is_err_and(|error| error.kind == Kind::Changed) {
            self.share.let_go();
        }
        self.upload.note_end(sent);
    }

    fn answer_flushes(&mut self) {
        let (trainer, settings) = (self.setup.trainer.facts(), self.setup.settings());
        let now = MemberProgress {
            ledger: &self.setup.state.ledger(),
            head: self.link.head(),
            superseded: self.superseded.as_ref(),
            failure: self.failure.as_ref(),
            moved: self.moved,
            has_crashed: self.setup.has_crashed(),
            exited: trainer.ended_at,
            node_timeout: settings.node_patience(),
            awaits_leader: settings.node_timeout.is_none() && self.link.hears_holder(),
            asks_to_lead: self.asks_to_lead(),
        };
        for waiting in
            std::mem::take(&mut self.flushes).into_iter().filter(|waiting| !waiting.request.reply.is_closed())
        {
            match waiting.answer(&now) {
                Some(answer) => waiting.request.answer(answer),
                None => self.flushes.push(waiting),
            }
        }
    }
}

#[async_trait(?Send)]
impl Role for Member {
    fn accept(&mut self, request: FlushRequest) {
        self.flushes.push(MemberFlush { request, owed: None, unsent_shards: None });
    }

    async fn step(&mut self) -> Result<Step> {
        if self.follow_leader().await.tolerate(Kind::Changed)? == Some(false) {
            return Ok(Step::ChangeRole);
        }
        self.failure = self.upload.refusal.clone();
        self.answer_flushes();
        Ok(Step::Idle(job::poll_period(self.setup.settings())))
    }

    fn fail(&mut self, error: Error) {
        (self.failure, self.moved) = (Some(error), Instant::now());
        self.answer_flushes();
    }

    fn is_failing(&self) -> bool {
        self.failure.is_some()
    }

    async fn news(&mut self) {
        let sent = self.upload.end().await;
        self.note_sent(sent);
    }

    fn report(&mut self, alarm: &mut Alarm) {
        let is_overdue = |(_, since): &&(Node, Instant)| {
            self.moved.max(*since).elapsed() >= self.setup.settings().alarm_after
        };
        let late =
            |(file, _): &(Node, Instant)| Error::new(Kind::TimedOut, flushes::holdup(file, self.link.head()));
        let cause = self
            .superseded
            .clone()
            .or(self.failure.clone())
            .or_else(|| self.unprotected.as_ref().filter(is_overdue).map(late));
        alarm.set(cause, |cause| self.setup.repo.transfer.vitals.readings().alarm = cause.map(String::from));
    }

    fn take_requests(&mut self) -> Vec<FlushRequest> {
        self.flushes.drain(..).map(|waiting| waiting.request).collect()
    }

    /// Tells the leader not to wait.
    async fn close(mut self: Box<Self>) {
        self.upload.drop_unless_for(None);
        if self.superseded.is_none() && self.team().is_none_or(|team| team.leader != self.place.rank) {
            let trainer = self.setup.trainer.facts();
            let has_finished =
                trainer.state == TrainerState::Ended(Ending::Succeeded) && self.unprotected.is_none();
            let left = Message::Left { has_exited: trainer.ended_at.is_some(), has_finished };
            drop(timeout(CLOSING_PATIENCE, self.link.say(&self.membership.generation, left, false)).await);
        }
    }
}
