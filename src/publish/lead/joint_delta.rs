//! `--delta` where several nodes save. Once their shares are known to make a confirmed whole, each node sends its own as
//! patches, and the same shares then go up in full. A failure costs followers time and nothing else.

use std::ops::ControlFlow;
use std::sync::Arc;

use tokio::time::Instant;

use super::deliveries;
use super::outcome::SaveOutcome;
use super::peers::Peers;
use super::shares::Offered;
use crate::error::{Kind, Result, Tolerate};
use crate::layout::{Checkpoint, files};
use crate::model::commit::Commit;
use crate::model::delta::LONGEST_CHAIN;
use crate::model::digest::Digest;
use crate::model::id::CommitId;
use crate::model::manifest::Manifest;
use crate::model::node::Node;
use crate::model::share::Order;
use crate::model::team::Call;
use crate::model::{retention, series_id};
use crate::publish::delta::base::LastShare;
use crate::publish::delta::{chain, plan};
use crate::publish::find::moments::Moment;
use crate::publish::find::pin::Pinned;
use crate::publish::send::compare;
use crate::publish::send::plan::{Placement, SendPlan, Shortcuts};
use crate::publish::send::sender::FileSender;
use crate::repo::{Fenced, View, attempt};

#[derive(Default)]
pub struct JointDeltas {
    pub last: LastShare,
    /// A save gets one try, so that a node which cannot patch does not keep it from its full copy.
    tried: Option<Digest>,
}

/// A checkpoint whose shares are about to be ordered in full.
pub struct JointSave<'a> {
    pub pinned: &'a Arc<Pinned>,
    /// With the evidence of all its shares.
    pub checkpoint: &'a Checkpoint,
    pub moment: Option<Arc<Moment>>,
    pub offered: &'a Offered,
    pub order: &'a Order,
}

/// The commit that a delta of the checkpoint would patch, if it may have one.
fn base_for<'v>(view: &'v View, checkpoint: &Checkpoint) -> Option<&'v Commit> {
    let end = view.head.chain_end()?;
    let is_successor = end.step.is_some()
        && checkpoint.step > end.step
        && checkpoint.layout.name() == end.layout
        && !series_id::are_apart(checkpoint.series(), end.series())
        && compare::namesake(view, checkpoint).is_none();
    let has_room = view.head.ahead().len() < LONGEST_CHAIN - 1;
    let is_going_on = !view.head.finished && retention::halt(&view.commits, &view.head).is_none();
    (is_successor && has_room && is_going_on && checkpoint.evidence.confirms()).then_some(end)
}

impl JointDeltas {
    /// Returns the manifest of the checkpoint's delta, which may be from an earlier try. It breaks off if a node stops sending.
    pub async fn send(
        &mut self,
        peers: &mut Peers,
        fenced: &Fenced,
        save: JointSave<'_>,
    ) -> Result<ControlFlow<SaveOutcome, Option<Arc<Manifest>>>> {
        let (view, name, hurry) = (fenced.view(), &save.checkpoint.name, peers.setup.hurry.clone());
        if let Some(delta) = view.head.ahead().last().filter(|last| last.commit.name == *name) {
            let base = self.last.as_base(&fenced.repo, &delta.commit).await.tolerate(Kind::Damaged)?;
            return Ok(ControlFlow::Continue(base.map(|base| base.manifest)));
        }
        let is_tried = self.tried.replace(save.pinned.fingerprint) == Some(save.pinned.fingerprint);
        let Some(base) = base_for(&view, save.checkpoint).filter(|_| !is_tried) else {
            return Ok(ControlFlow::Continue(None));
        };
        // Once time is short, the link is for the full copy.
        match hurry.run_until_cancelled(Box::pin(self.patch(peers, fenced, base, save))).await {
            Some(Err(error)) if !matches!(error.kind, Kind::Changed | Kind::LeaseHeld) => {
                tracing::warn!("no delta for {name:?}: {error}");
                Ok(ControlFlow::Continue(None))
            }
            sent => sent.unwrap_or(Ok(ControlFlow::Continue(None))),
        }
    }

    async fn patch(
        &mut self,
        peers: &mut Peers,
        fenced: &Fenced,
        commit: &Commit,
        save: JointSave<'_>,
    ) -> Result<ControlFlow<SaveOutcome, Option<Arc<Manifest>>>> {
        let JointSave { pinned, checkpoint, moment, offered, order } = save;
        let (setup, seen, started) = (peers.setup.clone(), fenced.view(), Instant::now());
        let (transfer, base) = (&setup.repo.transfer, self.last.as_base(&setup.repo, commit).await?);
        // Our own share stands for all, unless the weights are on the other nodes.
        let shortcuts = match plan::shortcuts(transfer, &setup.state, &base, pinned).await? {
            Ok(shortcuts) => shortcuts,
            Err(_)
                if !pinned
                    .checkpoint
                    .files()
                    .any(|node| files::is_weights(node) && plan::is_large(transfer, node)) =>
            {
                Shortcuts::new()
            }
            Err(why) => {
                tracing::info!("no delta for {:?}: {why}", checkpoint.name);
                return Ok(ControlFlow::Continue(None));
            }
        };
        let ledger = setup.state.ledger();
        let is_ours = |node: &Node| !ledger.was_at_barrier(node);
        let mut plan =
            SendPlan::new(transfer, pinned, CommitId::unique(), Placement::Delta, shortcuts, is_ours);
        offered.expect_in(&mut plan, order, transfer);
        attempt::announce(&setup.repo, &plan.attempt).await?;
        let offered = Offered {
            call: Call { id: plan.attempt.id.clone(), ..offered.call.clone() },
            offers: offered.offers.clone(),
        };
        let (order, sender) = (
            Order { delta_base: Some(commit.clone()), ..order.clone() },
            FileSender::new(transfer, &setup.state),
        );
        let manifest = match deliveries::collect(peers, fenced, &offered, &order, &plan, sender.send(&plan))
            .await?
        {
            ControlFlow::Continue(manifest) => Manifest { evidence: checkpoint.evidence.clone(), ..manifest },
            ControlFlow::Break(outcome) => return Ok(ControlFlow::Break(outcome)),
        };
        let sent = chain::SentDelta {
            manifest,
            moment,
            base: &base,
            sender: &sender,
            attempt: &plan.attempt,
            started,
        };
        let committed = sent.commit(&setup, fenced, &seen.head).await?;
        committed.iter().for_each(|manifest| self.last.note(pinned, manifest));
        Ok(ControlFlow::Continue(committed))
    }
}
