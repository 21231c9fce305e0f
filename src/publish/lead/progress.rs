//! Tells followers which files of an upload are finished. It writes a few lists whatever their number, and no failure of
//! it touches the upload.

use std::time::Duration;

use tokio::sync::mpsc::{self, UnboundedReceiver};
use tokio::time::timeout;
use tokio_util::task::AbortOnDropHandle;
use tracing::Instrument;

use crate::error::Result;
use crate::model::document;
use crate::model::keys::Name;
use crate::model::limits::MIB;
use crate::model::manifest::Manifest;
use crate::model::progress::{MOST_LISTS, SentFile, SentList, Uploading};
use crate::publish::send::plan::SendPlan;
use crate::publish::send::sender::FileSender;
use crate::repo::Fenced;
use crate::transfer::GoAhead;

/// Fewer bytes than this reach a follower sooner than the three requests that tell it of them.
const LEAST_LISTED_BYTES: u64 = 8 * MIB;

/// How long a list that is on its way may hold up the commit.
const LAST_LIST_PATIENCE: Duration = Duration::from_secs(1);

/// Carries out the plan. With the lease, it tells followers meanwhile, once the attempt has the go-ahead.
pub async fn send(
    sender: &FileSender,
    plan: &SendPlan,
    fenced: Option<&Fenced>,
    go_ahead: &GoAhead,
) -> Result<Manifest> {
    let Some(fenced) = fenced.filter(|_| plan.bytes >= 2 * LEAST_LISTED_BYTES).cloned() else {
        return sender.send(plan).await;
    };
    let ((listener, sent), go_ahead) = (mpsc::unbounded_channel(), go_ahead.clone());
    let uploading = Uploading { id: plan.attempt.id.clone(), bytes: plan.bytes, lists: 0 };
    let told = async move {
        go_ahead.given().await;
        tell(&fenced, uploading, sent)
            .await
            .unwrap_or_else(|error| tracing::debug!("cannot list the finished files: {error}"));
    };
    // It has a task of its own since it writes head. The caller may do that too while it does not poll this future.
    let mut told = AbortOnDropHandle::new(tokio::spawn(Box::pin(told).in_current_span()));
    let manifest = Box::pin(sender.send_and_tell(plan, Some(listener))).await;
    if timeout(LAST_LIST_PATIENCE, &mut told).await.is_err() {
        told.abort();
        let _ = told.await;
    }
    manifest
}

/// Returns once `sent` is closed. The last files are in no list, since the commit follows them at once.
async fn tell(
    fenced: &Fenced,
    mut uploading: Uploading,
    mut sent: UnboundedReceiver<SentFile>,
) -> Result<()> {
    let least = LEAST_LISTED_BYTES.max(uploading.bytes.div_ceil(MOST_LISTS.into()));
    let (mut list, mut unlisted) = (SentList::default(), 0);
    while let Some(file) = sent.recv().await {
        unlisted += file.stored.sums.size;
        list.files.push(file);
        // Bytes that the store has not acknowledged may be waiting in the kernel's buffers.
        let (acknowledged, planned) = fenced.repo.transfer.meter.progress();
        if sent.is_empty() && unlisted >= least && planned.saturating_sub(acknowledged) >= least {
            let key = Name::sent_list(&uploading.id, uploading.lists).object_key();
            (uploading.lists, unlisted) = (uploading.lists + 1, 0);
            // Noted first, so that the list is deleted after the commit even if its reply is lost.
            fenced.lease.note_uploading(uploading.clone());
            fenced.put(&key, document::encode_sealed(&std::mem::take(&mut list))?).await?;
            fenced.lease.renew().await?;
        }
    }
    Ok(())
}
