//! Sends the files that the leader has ordered from this node. They are delivered only if nothing has been written into
//! the share meanwhile.

use std::collections::BTreeMap;
use std::sync::Arc;

use futures::future::try_join;
use tokio::time::Instant;

use super::held_share;
use super::own_files::OwnNotes;
use crate::disk::blocking;
use crate::disk::ledger::{Held, HeldPath};
use crate::error::{Kind, Result, Tolerate};
use crate::layout::save_names::SaveNames;
use crate::model::head::Head;
use crate::model::manifest::{Content, Entry, Manifest, RunFileHabit};
use crate::model::node::Node;
use crate::model::share::{Delivery, Order};
use crate::model::team::Call;
use crate::publish::delta;
use crate::publish::delta::base::LastShare;
use crate::publish::find::pin::Pinned;
use crate::publish::find::share;
use crate::publish::send::plan::{Placement, SendPlan, Shortcuts};
use crate::publish::send::sender::{self, FileSender};
use crate::publish::setup::Setup;
use crate::repo::Repo;

pub struct OrderedUpload {
    pub setup: Setup,
    pub rank: u32,
    pub pinned: Arc<Pinned>,
    pub notes: OwnNotes,
    pub call: Call,
    pub order: Order,
    pub head: Head,
    pub sent: SentBefore,
}

/// What this node has sent last. It spares every node the reading of the whole job's manifest.
#[derive(Clone, Default)]
pub struct SentBefore {
    in_full: Option<Arc<Manifest>>,
    /// Only if the leader sends deltas.
    share: LastShare,
}

pub struct Delivered {
    pub delivery: Delivery,
    pub sent: SentBefore,
    pub sender: FileSender,
    pub started: Instant,
}

impl OrderedUpload {
    pub async fn run(self) -> Result<Delivered> {
        let Self { setup, rank, pinned, notes, call, order, head, mut sent } = self;
        let names = held_share::names_in(&setup, &call).unwrap_or_else(|| SaveNames::of(&pinned.checkpoint));
        let Setup { repo, state, .. } = setup;
        let (transfer, started) = (&repo.transfer, Instant::now());
        let (sender, placement, shortcuts) = match &order.delta_base {
            Some(base) => {
                let base = sent.share.as_base(&repo, base).await?;
                // The leader has found that the delta pays, so files that gain nothing from a patch go whole.
                let shortcuts =
                    delta::plan::shortcuts(transfer, &state, &base, &pinned).await?.unwrap_or_default();
                (FileSender::new(transfer, &state), Placement::Delta, shortcuts)
            }
            None => {
                let earlier = sent.with_known_blocks(&repo, &head, &pinned).await?;
                let sender = FileSender::resuming(transfer, &state, &call.name, &head, &earlier).await?;
                (sender, Placement::of_full_commit(order.may_go_plain), Shortcuts::new())
            }
        };
        let is_ours = |node: &Node| order.is_sent_by(rank, &node.path);
        let plan = SendPlan::new(transfer, &pinned, call.id, placement, shortcuts, is_ours);
        let twins: Vec<_> = pinned.checkpoint.files().filter(|node| !is_ours(node)).cloned().collect();
        let own_versions = async {
            let identities = pinned.identities(twins.clone(), transfer).await?;
            let differs = |node: &&Node| order.identities.get(&node.path) != identities.get(&node.path);
            let files = twins.iter().filter(differs).map(|node| (node.clone(), None));
            let notes = notes.into_values().map(|(node, file)| (node, Some(file)));
            let sends = files.chain(notes).map(|(node, note)| {
                let (sender, pinned, id) = (sender.clone(), pinned.clone(), plan.attempt.id.clone());
                async move {
                    let (member, run_file) = (node.clone(), note.as_ref().map(|_| RunFileHabit::default()));
                    let file = blocking(move || note.map_or_else(|| pinned.open(&member), Ok)).await?;
                    let content = Content::File(sender.send_variant(&node, (&id, rank), file).await?);
                    Ok(Entry { shared: run_file.is_some(), run_file, ..Entry::new(&node, content) })
                }
            });
            Ok((transfer.each(sends.collect::<Vec<_>>()).await?, identities))
        };
        let (manifest, (own_versions, identities)) = try_join(sender.send(&plan), own_versions).await?;
        share::check_unchanged(&share::written_since_barrier(&state).await?, &names, &pinned.checkpoint)?;
        let delivery =
            Delivery { fingerprint: pinned.fingerprint, entries: manifest.entries.clone(), own_versions };
        let manifest = Arc::new(manifest);
        if order.keeps_shares {
            sent.share.note(&pinned, &manifest);
        }
        if placement == Placement::Delta {
            return Ok(Delivered { delivery, sent, sender, started });
        }
        let stamps: BTreeMap<_, _> =
            pinned.checkpoint.members.iter().map(|node| (&node.path, node.stamp)).collect();
        let mut held = Held::new(&manifest, |path| stamps.get(path).copied());
        for node in &twins {
            let known = HeldPath {
                stamp: node.stamp,
                content: identities.get(&node.path).copied(),
                state: false,
                outside: false,
            };
            Arc::make_mut(&mut held.paths).insert(node.path.clone(), known);
        }
        let noted = state
            .record(|ledger| ledger.membership.iter_mut().for_each(|own| own.delivered = Some(held.clone())));
        noted.await.unwrap_or_else(|error| tracing::warn!("{error}"));
        Ok(Delivered { delivery, sent: SentBefore { in_full: Some(manifest), ..sent }, sender, started })
    }
}

impl SentBefore {
    /// The manifests whose blocks a full upload may copy inside the store: the newest commit's, and its own delta's.
    async fn with_known_blocks(
        &self,
        repo: &Repo,
        head: &Head,
        pinned: &Pinned,
    ) -> Result<Vec<Arc<Manifest>>> {
        let Some(newest) =
            head.newest.as_ref().filter(|_| sender::may_reuse_blocks(&repo.transfer, &pinned.checkpoint))
        else {
            return Ok(Vec::new());
        };
        let full = match self.in_full.clone() {
            None => repo.manifest(newest).await.tolerate(Kind::Damaged)?,
            last => last,
        };
        let delta = self.share.manifests_of(pinned).iter().filter(|manifest| head.has_delta(&manifest.id));
        Ok(full.into_iter().chain(delta.cloned()).collect())
    }
}
