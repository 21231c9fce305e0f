//! The upload of a checkpoint whose shares are all known. `.lock` is up only while every node shows that it is sending,
//! and the commit holds exactly the shares that were ordered.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::ops::ControlFlow;
use std::pin::pin;

use tokio::time::{Instant, sleep};

use super::merge;
use super::outcome::SaveOutcome;
use super::peers::Peers;
use super::shares::Offered;
use crate::error::{Error, Result};
use crate::layout::save_names::SaveNames;
use crate::model::digest::Digest;
use crate::model::document::{self, Link};
use crate::model::keys::Name;
use crate::model::manifest::Manifest;
use crate::model::share::{Answer, Delivery, Message, Order};
use crate::model::team::{Call, Ranks};
use crate::publish::find::share;
use crate::publish::send::plan::SendPlan;
use crate::repo::Fenced;

/// Orders the other nodes' uploads, runs our `own` beside them, and returns the manifest of them all.
pub async fn collect(
    peers: &mut Peers,
    fenced: &Fenced,
    offered: &Offered,
    order: &Order,
    plan: &SendPlan,
    own: impl Future<Output = Result<Manifest>>,
) -> Result<ControlFlow<SaveOutcome, Manifest>> {
    // The order lies among the attempt's objects, so that it is collected with them.
    let twins =
        plan.pinned.checkpoint.files().filter(|node| order.senders.get(&node.path) == Some(&peers.rank));
    let identities = plan.pinned.identities(twins.cloned().collect(), &fenced.repo.transfer).await?;
    let order = &Order { identities, ..order.clone() };
    let (call, bytes) = (&offered.call, document::encode(order)?);
    let link = Link { name: Name::order(&call.id), sha256: Digest::of(&bytes) };
    fenced.put(&link.name.object_key(), bytes).await?;
    fenced.update_team(|team| team.call = Some(Call { order: Some(link.clone()), ..call.clone() })).await?;

    let (ordered, mut made, is_sent) = (Instant::now(), BTreeMap::new(), Cell::new(false));
    // A node takes its share back if its trainer writes on, so they are heard for as long as ours is being sent.
    let all_heard = async {
        while made.len() < offered.offers.len() - 1 || !is_sent.get() {
            sleep(peers.pause()).await;
            peers.reports.refresh(&fenced.repo).await?;
            let lost = hear(peers, offered, ordered, &mut made);
            if !lost.is_empty() {
                return Ok(Some(lost));
            }
            let ranks = offered.offers[1..].iter().map(|(rank, _)| *rank);
            fenced.lease.note_missing(Ranks::of(ranks.filter(|rank| !made.contains_key(rank))));
        }
        Ok::<_, Error>(None)
    };
    let sent = {
        let mut all_heard = pin!(all_heard);
        tokio::select! {
            biased;
            own = own => {
                let own = own?;
                is_sent.set(true);
                all_heard.await?.map_or(Ok(own), Err)
            }
            lost = &mut all_heard => Err(lost?.unwrap_or_default()),
        }
    };
    let own = match sent {
        Ok(own) => own,
        Err(lost) => {
            let why = format!("{lost} stopped sending");
            tracing::warn!("giving up this upload of {:?}: {why}", call.name);
            fenced.lease.note_missing(lost);
            return Ok(ControlFlow::Break(SaveOutcome::Awaiting {
                why,
                since: peers.note_given_up(&plan.pinned),
            }));
        }
    };
    let checkpoint = &plan.pinned.checkpoint;
    let tree = share::written_since_barrier(&peers.setup.state).await?;
    share::check_unchanged(&tree, &SaveNames::of(checkpoint), checkpoint)?;
    let (manifest, needless) = merge::merge((peers.rank, own), made, order);
    fenced.delete_all(needless).await?;
    fenced.delete(&link.name.object_key()).await?;
    Ok(ControlFlow::Continue(manifest))
}

/// Notes new deliveries, and returns the nodes that have fallen silent or no longer have the share that they offered.
fn hear(peers: &Peers, offered: &Offered, ordered: Instant, made: &mut BTreeMap<u32, Delivery>) -> Ranks {
    let (patience, mut lost) = (peers.setup.settings().lease_ttl + peers.pause() * 2, Vec::new());
    for (rank, offer) in &offered.offers[1..] {
        let answer = match peers.reports.message(*rank) {
            Some(Message::Answers(id, answer)) if *id == offered.call.id => Some(answer),
            _ => None,
        };
        match answer {
            Some(Answer::Waiting(_) | Answer::Passed(_) | Answer::Settling) => lost.push(*rank),
            _ if made.contains_key(rank) => {}
            Some(Answer::Delivered(delivery)) if delivery.fingerprint == offer.fingerprint => {
                drop(made.insert(*rank, delivery.clone()))
            }
            Some(Answer::Offers(_) | Answer::Sending)
                if peers.reports.silence(*rank).min(ordered.elapsed()) < patience => {}
            // A delta and its full copy are ordered under two calls, of which only one has had offers.
            None if matches!(peers.reports.message(*rank), Some(Message::Answers(..)))
                && ordered.elapsed() < patience => {}
            _ => lost.push(*rank),
        }
    }
    Ranks::of(lost)
}
