//! Takes the lease in as few round trips as its order allows. Head is written only under a condition that the store has
//! been seen to honour, and the holder gets its lease only once the store has passed the whole probe.

use std::sync::Arc;

use futures::FutureExt;
use futures::future::{Either, join, ready, select};
use tokio_util::task::AbortOnDropHandle;
use tracing::Instrument;

use super::findings::{self, PrefixFindings};
use super::first_look::FirstLook;
use super::lease::{Claim, Lease};
use crate::error::{Error, Result};
use crate::repo::catalog::View;
use crate::repo::prefix::Repo;
use crate::repo::probe::StoreProbe;

pub struct Opening {
    pub lease: Arc<Lease>,
    pub renewer: AbortOnDropHandle<()>,
    pub probe_deletion: AbortOnDropHandle<Result<()>>,
    pub findings: Option<PrefixFindings>,
}

/// With `reads_ahead`, the findings are read meanwhile, unless another holder must be waited for.
pub async fn open(repo: &Repo, claim: &Claim, reads_ahead: bool) -> Result<Opening> {
    let (probe, first) = join(StoreProbe::begin(repo), FirstLook::take(repo)).await;
    let (probe, first) = match (probe?, first) {
        (probe, Ok(first)) => (probe, first),
        (probe, Err(error)) => return probe.delete().await.and(Err(error)),
    };
    let head = first.head.as_ref().map_or_else(|| first.new_head(), |version| version.head.clone());
    let is_vacant = head.lease.as_ref().is_none_or(|holder| holder.id == claim.id);
    // Whoever needs the pages reads them again after a failure.
    let view = async { Arc::new(repo.view_of(head.clone(), &View::default()).await.unwrap_or_default()) };
    let view = view.boxed().shared();
    let taken = async {
        let acquire = Box::pin(Lease::acquire(repo, claim, &first, view.clone()));
        if first.head.is_some() || !probe.has_refused_create {
            probe.finish().await?;
            let deletion = delete_meanwhile(probe);
            return Ok::<_, Error>((acquire.await?, deletion));
        }
        // A first head is created, and so needs only the condition that has been tested.
        match join(probe.finish(), acquire).await {
            (Ok(()), held) => Ok((held?, delete_meanwhile(probe))),
            (Err(unfit), held) => {
                if let Ok((lease, renewer)) = held {
                    drop(renewer);
                    lease.release().await;
                }
                Err(unfit)
            }
        }
    };
    let found = match reads_ahead && is_vacant {
        true => findings::read(repo, &head, view.clone()).map(|found| found.ok().flatten()).left_future(),
        false => ready(None).right_future(),
    };
    let (((lease, renewer), probe_deletion), findings) = match select(Box::pin(taken), Box::pin(found)).await
    {
        Either::Left((taken, found)) => (taken?, found.await),
        Either::Right((found, taken)) => (taken.await?, found),
    };
    let findings = findings.filter(|_| lease.replaced == head.token);
    Ok(Opening { lease, renewer, probe_deletion, findings })
}

fn delete_meanwhile(probe: StoreProbe) -> AbortOnDropHandle<Result<()>> {
    AbortOnDropHandle::new(tokio::spawn(probe.delete().in_current_span()))
}
