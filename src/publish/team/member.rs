//! The loop of a node other than 0: read head, answer its call, send the share that it orders. Once its
//! generation is over it sends nothing more, and says so.

use std::convert::Infallible;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::{mpsc, oneshot, watch};
use tokio::time::{Instant, sleep, timeout};
use tokio_util::sync::CancellationToken;
use tokio_util::task::AbortOnDropHandle;
use tracing::Instrument;

use super::share::{Errand, Share, Trainer, check_unchanged_in, written_since};
use super::vigil::Vigil;
use super::waiting::{Standing, Waiter, holdup, is_protected};
use super::{join, outlived, poll_period, team_of};
use crate::config::Place;
use crate::disk::journal::Journal;
use crate::disk::ledger::Seat;
use crate::disk::state_dir::StateDir;
use crate::disk::watched;
use crate::error::{Error, Kind, Result, Tolerate};
use crate::layout::{Layout, LocalTree, shares};
use crate::model::head::Head;
use crate::model::id::CommitId;
use crate::model::node::Node;
use crate::model::share::{Answer, Delivery, Message};
use crate::model::team::Call;
use crate::model::time;
use crate::publish::alarm::Alarm;
use crate::publish::flush::{Flush, Flushed};
use crate::publish::save::journal_of;
use crate::publish::{CLOSING_PATIENCE, Setup, vet};
use crate::repo::{Repo, reports};
use crate::retry::Backoff;

#[derive(Default)]
struct Shared {
    trainer: Mutex<Trainer>,
    /// When the latest share that is safe from the trainer's exit was saved.
    saved_ns: watch::Sender<i64>,
}

#[derive(Clone)]
pub struct MemberHandle {
    waiters: mpsc::UnboundedSender<Waiter>,
    shared: Arc<Shared>,
    pub outlived: CancellationToken,
}

enum Sending {
    UnderWay(AbortOnDropHandle<Result<Delivery>>),
    Over(Answer),
}

pub struct Member {
    repo: Repo,
    state: Arc<StateDir>,
    place: Place,
    seat: Arc<Seat>,
    vigil: Vigil,
    handle: MemberHandle,
    asked: mpsc::UnboundedReceiver<Waiter>,
    waiters: Vec<Waiter>,
    share: Option<Share>,
    sending: Option<(CommitId, Sending)>,
    /// Of the last upload, and when that began.
    journal: Option<(Arc<Journal>, Instant)>,
    /// The name of the last checkpoint that was called or committed.
    series: Option<String>,
    /// The latest weights here, and since when some have been in no commit.
    unprotected: Option<(Node, Instant)>,
    scanned: Option<Instant>,
    moved: Instant,
    stranded: Option<Error>,
    failure: Option<Error>,
    /// Why our last upload failed.
    refusal: Option<Error>,
    refusals: Backoff,
    pub resume_from: Option<PathBuf>,
}

impl Member {
    pub async fn start(setup: &Setup, place: Place) -> Result<(Self, MemberHandle)> {
        let mut vigil = Vigil::new(&setup.repo, place);
        let seat = setup.persist(true, async || join::join(setup, place, &mut vigil).await).await?;
        setup.begin_watching().await?;
        let (waiters, asked) = mpsc::unbounded_channel();
        let shared = Arc::new(Shared::default());
        shared.trainer.lock().watched_ns = time::steady_ns();
        let handle = MemberHandle { waiters, shared, outlived: CancellationToken::new() };
        let member = Self {
            repo: setup.repo.clone(),
            state: setup.state.clone(),
            place,
            resume_from: seat.resume_from.clone(),
            seat: Arc::new(seat),
            vigil,
            handle: handle.clone(),
            asked,
            waiters: Vec::new(),
            share: None,
            sending: None,
            journal: None,
            series: None,
            unprotected: None,
            scanned: None,
            moved: Instant::now(),
            stranded: None,
            failure: None,
            refusal: None,
            refusals: Backoff::default(),
        };
        Ok((member, handle))
    }

    pub async fn serve(&mut self) -> Infallible {
        let (period, mut alarm, mut backoff) =
            (poll_period(&self.repo.settings, self.place), Alarm::default(), Backoff::default());
        loop {
            let mut pause = period;
            match self.step().await.tolerate(Kind::Changed) {
                Ok(_) => {
                    self.failure = self.refusal.clone();
                    backoff.succeed();
                }
                Err(error) => {
                    (self.failure, self.moved, pause) = (Some(error), Instant::now(), backoff.fail());
                }
            }
            self.answer_flushes();
            alarm.set(self.alarm_cause(), |cause| {
                self.repo.transfer.vitals.readings().alarm = cause.map(String::from)
            });
            let sent = async {
                match &mut self.sending {
                    Some((_, Sending::UnderWay(task))) => task.await,
                    _ => std::future::pending().await,
                }
            };
            tokio::select! {
                biased;
                Some(waiter) = self.asked.recv() => self.waiters.push(waiter),
                sent = sent => self.note_sent(sent.unwrap_or_else(|cause| Err(Error::new(Kind::Other, cause.to_string())))),
                () = sleep(pause) => {}
            }
        }
    }

    /// Tells node 0 not to wait, as far as a moment allows.
    pub async fn close(mut self) {
        self.sending = None;
        watched::end_in(&self.state, Duration::ZERO);
        let word = Message::Left { has_exited: self.handle.shared.trainer.lock().exited.is_some() };
        if self.stranded.is_none() {
            drop(timeout(CLOSING_PATIENCE, self.vigil.say(&self.seat.generation, word, false)).await);
        }
    }

    async fn step(&mut self) -> Result<()> {
        if let Err(error) = self.vigil.look().await {
            // A flush that is owed nothing need not wait for the store.
            if self.waiters.iter().any(|waiter| waiter.owed.is_none()) {
                self.scan().await?;
            }
            return Err(error);
        }
        let head = self.vigil.head().cloned().unwrap_or_default();
        // A node that never saves cannot tell which commit holds the save that its trainer was asked for.
        if self.place.rank >= self.place.savers
            && team_of(&head, &self.seat).is_none_or(|team| team.has_ended)
        {
            self.handle.shared.saved_ns.send_replace(time::steady_ns());
        }
        self.note_commit(&head).await;
        let team = team_of(&head, &self.seat).filter(|_| self.place.rank > 0);
        if team.is_none() && self.stranded.is_none() {
            (self.stranded, self.share) =
                (Some(outlived("the job has started anew or been rolled back")), None);
            self.handle.outlived.cancel();
        }
        let call = team.and_then(|team| team.call.as_ref()).filter(|_| self.place.rank < self.place.savers);
        self.sending.take_if(|(id, _)| call.is_none_or(|call| call.id != *id));
        self.series = call
            .map(|call| &call.name)
            .or(head.newest.as_ref().map(|newest| &newest.name))
            .cloned()
            .or(self.series.take());
        let is_due = self.scanned.is_none_or(|scanned| scanned.elapsed() >= self.repo.settings.scan)
            || self.waiters.iter().any(|waiter| waiter.owed.is_none());
        let is_sending = matches!(self.sending, Some((_, Sending::UnderWay(_))));
        let tree = if is_due || call.is_some() && !is_sending { Some(self.scan().await?) } else { None };
        let Some(call) = call else {
            // It takes the place of our word that we have left.
            let is_back = self.stranded.is_none() && !self.vigil.has_spoken();
            return if is_back {
                self.vigil.say(&self.seat.generation, Message::Restored, false).await
            } else {
                Ok(())
            };
        };
        if call.order.is_some() && self.vigil.hears_holder() {
            self.moved = Instant::now();
        }
        // Another node's upload may take much longer than ours.
        if let (Some((_, Sending::Over(Answer::Delivered(_)))), Some(tree), Some(share)) =
            (&self.sending, &tree, &self.share)
            && let Err(error) = check_unchanged_in(tree, &share.pinned.checkpoint)
        {
            self.note_sent(Err(error));
        }
        let answer = match (&self.sending, tree) {
            (Some((_, Sending::Over(answer))), _) => answer.clone(),
            (None, Some(tree)) => self.answer(call, &head, &tree).await?,
            _ => Answer::Sending,
        };
        // Node 0 does nothing with it, and it would be a third of all reports.
        if answer == Answer::Settling && call.order.is_none() {
            return Ok(());
        }
        let repeats = answer == Answer::Sending;
        self.vigil.say(&self.seat.generation, Message::Answers(call.id.clone(), answer), repeats).await
    }

    async fn scan(&mut self) -> Result<LocalTree> {
        let tree = written_since(&self.state, &self.seat).await?;
        self.state.withheld.log_news();
        watched::end_in(&self.state, self.repo.settings.scan);
        let latest = shares::last_saved(&tree, self.series.as_deref());
        let owed = latest
            .filter(|file| self.place.rank < self.place.savers && !is_protected(file, &self.state.ledger()));
        for waiter in &mut self.waiters {
            waiter.owed.get_or_insert_with(|| owed.cloned());
        }
        let since = self.unprotected.take().map_or_else(Instant::now, |(_, since)| since);
        (self.unprotected, self.scanned) = (owed.map(|file| (file.clone(), since)), Some(Instant::now()));
        self.repo.transfer.vitals.readings().waiting_since = owed.map(|_| since);
        let folder = owed.and_then(|file| shares::folder_of(file, self.series.as_deref()));
        if let Some(save) = folder.and_then(|folder| shares::find(&tree, Layout::Files, folder.as_str())) {
            let mut trainer = *self.handle.shared.trainer.lock();
            trainer.note_closed(&self.state, save).await.tolerate(Kind::Changed)?;
            self.handle.shared.trainer.lock().closed = trainer.closed;
        }
        Ok(tree)
    }

    async fn answer(&mut self, call: &Call, head: &Head, tree: &LocalTree) -> Result<Answer> {
        if !self.refusals.left().is_zero() {
            return Ok(Answer::Waiting("its last upload failed; see its log".into()));
        }
        let trainer = *self.handle.shared.trainer.lock();
        let answer =
            Share::answer(&mut self.share, call, (&self.state, &self.repo.settings, tree), trainer).await?;
        let (Answer::Offers(_), Some(share)) = (&answer, &self.share) else { return Ok(answer) };
        self.handle.shared.saved_ns.send_replace(vet::saved_ns(&share.pinned.checkpoint));
        let Some(link) = &call.order else { return Ok(answer) };
        let order = reports::read_order(&self.repo, link).await.tolerate(Kind::Damaged)?;
        let Some(order) = order.filter(|order| order.accepts(self.place.rank, share.pinned.fingerprint))
        else {
            return Ok(Answer::Waiting("its share is not the one that was ordered".into()));
        };
        let (transfer, state) = (self.repo.transfer.clone(), self.state.clone());
        let journal = journal_of(&state, &transfer, &call.name, head);
        self.journal = Some((journal.clone(), Instant::now()));
        let (seat, pinned) = (self.seat.clone(), share.pinned.clone());
        let errand = Errand { transfer, state, seat, pinned, call: call.clone(), order, journal };
        let task = AbortOnDropHandle::new(tokio::spawn(errand.deliver().in_current_span()));
        self.sending = Some((call.id.clone(), Sending::UnderWay(task)));
        Ok(Answer::Sending)
    }

    fn note_sent(&mut self, sent: Result<Delivery>) {
        let answer = match sent {
            Ok(delivery) => {
                self.refusals.succeed();
                self.refusal = None;
                Answer::Delivered(delivery)
            }
            Err(error) => {
                tracing::warn!("discarding the upload of this node's share: {error}");
                if error.kind == Kind::Changed {
                    self.share = None;
                } else {
                    self.refusals.fail();
                    self.refusal = Some(error.clone());
                }
                Answer::Waiting(error.to_string())
            }
        };
        if let Some((_, sending)) = &mut self.sending {
            *sending = Sending::Over(answer);
        }
    }

    /// Node 0 commits nothing more without us, so our last share is among the latest commits or in none.
    async fn note_commit(&mut self, head: &Head) {
        let ledger = self.state.ledger();
        let is_committed =
            |id: &CommitId| head.is_newest(id) || head.catalog.commits.iter().any(|c| c.id == *id);
        let delivered = ledger.seat.as_ref().and_then(|seat| seat.delivered.as_ref());
        let Some(held) = delivered.filter(|held| is_committed(&held.commit)) else { return };
        let recorded = self.state.record(|ledger| {
            ledger.seat.iter_mut().for_each(|seat| seat.delivered = None);
            ledger.hold(held.clone(), head.is_newest(&held.commit));
        });
        recorded.await.unwrap_or_else(|error| tracing::warn!("{error}"));
        if let Some((journal, started)) = self.journal.take() {
            journal.clear();
            let bytes = held.files().iter().map(|node| node.stamp.size).sum();
            self.repo.transfer.vitals.note_arrival(bytes, started.elapsed());
        }
        tracing::info!(commit = %held.commit, "committed {:?}, with this node's share", held.name);
        (self.share, self.unprotected, self.scanned) = (None, None, None);
    }

    fn answer_flushes(&mut self) {
        let trainer = *self.handle.shared.trainer.lock();
        let standing = Standing {
            ledger: &self.state.ledger(),
            head: self.vigil.head(),
            stranded: self.stranded.as_ref(),
            failure: self.failure.as_ref(),
            moved: self.moved,
            was_killed: trainer.distrusted.is_some(),
            exited: trainer.exited,
            node_timeout: self.repo.settings.node_patience(),
            awaits_node_0: self.repo.settings.node_timeout.is_none() && self.vigil.hears_holder(),
        };
        for waiter in std::mem::take(&mut self.waiters).into_iter().filter(|waiter| !waiter.reply.is_closed())
        {
            match waiter.answer(&standing) {
                Some(answer) => drop(waiter.reply.send(answer)),
                None => self.waiters.push(waiter),
            }
        }
    }

    fn alarm_cause(&self) -> Option<Error> {
        let is_overdue = |(_, since): &&(Node, Instant)| {
            self.moved.max(*since).elapsed() >= self.repo.settings.alarm_after
        };
        let late = |(file, _): &(Node, Instant)| Error::new(Kind::TimedOut, holdup(file, self.vigil.head()));
        let failure = self.failure.as_ref();
        self.stranded
            .as_ref()
            .or(failure)
            .cloned()
            .or_else(|| self.unprotected.as_ref().filter(is_overdue).map(late))
    }
}

impl MemberHandle {
    pub async fn flush(&self, flush: Flush) -> Result<Flushed> {
        if flush.has_exited {
            let mut trainer = self.shared.trainer.lock();
            trainer.exited.get_or_insert_with(Instant::now);
            trainer.has_finished = flush.finish;
        }
        let (reply, answer) = oneshot::channel();
        self.waiters.send(Waiter::new(flush, reply)).map_err(|_| Flush::cut_short())?;
        answer.await.map_err(|_| Flush::cut_short())?
    }

    /// Resolves once this node's share of a save after that time is complete and pinned.
    pub async fn await_save(&self, asked_ns: i64) {
        let asked_ns = time::to_steady(asked_ns);
        // The sender is ours, so the channel cannot close.
        let _ = self.shared.saved_ns.subscribe().wait_for(|saved| *saved >= asked_ns).await;
    }

    pub fn distrust_quiet(&self, distrusts: bool) {
        let distrusted = &mut self.shared.trainer.lock().distrusted;
        *distrusted = distrusts.then(|| distrusted.unwrap_or_else(Instant::now));
    }
}
