//! The upload of a checkpoint whose shares are all known. `.lock` is up only while every node shows that it is
//! sending, and the commit holds exactly the shares that were ordered.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use futures::future::try_join;
use futures::{FutureExt, TryFutureExt};
use tokio::time::{Instant, sleep};

use super::lead::Lead;
use super::{merge, share};
use crate::error::{Error, Kind, Result};
use crate::model::digest::Digest;
use crate::model::document::{self, Link};
use crate::model::keys::Name;
use crate::model::node::Node;
use crate::model::share::{Answer, Delivery, Message, Offer, Order};
use crate::model::team::{Call, Ranks};
use crate::publish::Publisher;
use crate::publish::pin::Pinned;
use crate::publish::save::{Outcome, journal_of};
use crate::publish::upload::{Upload, expect};
use crate::repo::{CommitKind, Writer};
use crate::transfer::Uploader;

impl Publisher {
    pub(super) async fn run_round(
        &mut self,
        lead: &mut Lead,
        pinned: &Arc<Pinned>,
        role: CommitKind,
        call: Call,
        offers: Vec<Offer>,
    ) -> Result<Outcome> {
        let (checkpoint, transfer, started) =
            (&pinned.checkpoint, self.writer.fenced.repo.transfer.clone(), Instant::now());
        let order = Order::of(&offers, self.writer.may_go_plain(&call.name, call.step, role));
        let is_own = |node: &Node| !lead.seat.has_found(node);
        let uploader = Uploader::new(&transfer);
        let upload =
            Upload::plan_share(&transfer, pinned.clone(), call.id.clone(), order.may_go_plain, is_own);
        let mut attempt = upload.attempt.clone();
        for (rank, offer) in (0..).zip(&offers).skip(1) {
            for (path, size) in offer.files.iter().filter(|(path, _)| order.is_sent_by(rank, path)) {
                expect(
                    &mut attempt,
                    &transfer,
                    (path, *size),
                    &Name::blob_of(&call.id, path),
                    order.may_go_plain,
                );
            }
        }
        let journal = journal_of(&self.state, &transfer, &call.name, &self.writer.view().head);
        (self.attempt, self.is_in_doubt) = (Some(attempt.clone()), true);
        self.writer.begin(&attempt, role).await?;
        let bytes = document::encode(&order)?;
        let link = Link { name: Name::order(&call.id), sha256: Digest::of(&bytes) };
        self.writer.fenced.put(&link.name.object_key(), bytes).await?;
        self.writer
            .fenced
            .update_team(|team| team.call = Some(Call { order: Some(link.clone()), ..call.clone() }))
            .await?;
        let mut deliveries =
            Deliveries { call: &call, offers: &offers[1..], ordered: Instant::now(), made: BTreeMap::new() };
        let is_sent = AtomicBool::new(false);
        let own =
            upload.send(&transfer, &uploader, journal.clone()).inspect(|_| is_sent.store(true, Relaxed));
        let sent = try_join(own, deliveries.await_all(lead, &self.writer, &is_sent)).map_ok(|(own, ())| own);
        let own = match sent.await {
            Err(error) if error.kind == Kind::Outlived => {
                tracing::warn!("giving up this upload of {:?}: {error}", call.name);
                let since = lead.set_back_since(pinned).unwrap_or_else(Instant::now);
                lead.setback = Some((pinned.fingerprint, since));
                return Ok(Outcome::Awaiting { why: error.to_string(), since });
            }
            sent => sent?,
        };
        share::check_unchanged(&self.state, &lead.seat, checkpoint).await?;
        let manifest = merge::merge(own, deliveries.made.into_values().collect(), &order);
        lead.precedents.learn_commit(&manifest, checkpoint.layout);
        self.writer.fenced.lease.note_missing(Ranks::default());
        self.writer.fenced.delete(&link.name.object_key()).await?;
        self.seal(manifest, pinned, (role, true, None), &journal, started).await
    }
}

struct Deliveries<'a> {
    call: &'a Call,
    /// In the order of their ranks, from 1.
    offers: &'a [Offer],
    ordered: Instant,
    made: BTreeMap<u32, Delivery>,
}

impl Deliveries<'_> {
    /// It listens for as long as our own share is being sent, since a node takes its back if the trainer writes on.
    async fn await_all(&mut self, lead: &mut Lead, writer: &Writer, is_sent: &AtomicBool) -> Result<()> {
        while self.made.len() < self.offers.len() || !is_sent.load(Relaxed) {
            sleep(lead.pause(writer)).await;
            self.hear(lead, writer).await?;
        }
        Ok(())
    }

    /// Fails as `Outlived` if a node has fallen silent, or no longer has the share that it offered.
    async fn hear(&mut self, lead: &mut Lead, writer: &Writer) -> Result<()> {
        lead.roll.refresh(&writer.fenced.repo).await?;
        let (patience, mut lost) =
            (writer.fenced.repo.settings.lease_ttl + lead.pause(writer) * 2, Vec::new());
        for (rank, offer) in (1..).zip(self.offers) {
            let answer = match lead.roll.message(rank) {
                Some(Message::Answers(id, answer)) if *id == self.call.id => Some(answer),
                _ => None,
            };
            match answer {
                Some(Answer::Waiting(_) | Answer::Passed(_) | Answer::Settling) => lost.push(rank),
                _ if self.made.contains_key(&rank) => {}
                Some(Answer::Delivered(delivery)) if delivery.fingerprint == offer.fingerprint => {
                    self.made.insert(rank, delivery.clone());
                }
                Some(Answer::Offers(_) | Answer::Sending)
                    if lead.roll.silence(rank).min(self.ordered.elapsed()) < patience => {}
                _ => lost.push(rank),
            }
        }
        if !lost.is_empty() {
            let lost = Ranks::of(lost);
            writer.fenced.lease.note_missing(lost.clone());
            return Err(Error::new(Kind::Outlived, format!("{lost} stopped sending")));
        }
        let ranks = 1..=self.offers.len() as u32;
        writer.fenced.lease.note_missing(Ranks::of(ranks.filter(|rank| !self.made.contains_key(rank))));
        Ok(())
    }
}
