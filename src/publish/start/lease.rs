//! Takes the lease, and makes the prefix agree with head before anything is built on it.

use std::convert::Infallible;
use std::time::Duration;

use tokio::time::sleep;

use super::{restore, seed};
use crate::disk::staging::Staging;
use crate::error::{Kind, Result};
use crate::install::{self, Selection};
use crate::model::head::Head;
use crate::model::start::StartKind;
use crate::publish::setup::Setup;
use crate::repo::{Claim, PrefixFindings, SideKeys, Source, Writer, adopt};
use crate::side::announce;

pub async fn take<'a>(setup: &Setup, slot: &'a mut Option<Writer>) -> Result<&'a mut Writer> {
    let (writer, findings) = acquire(setup, slot).await?;
    while_held(writer, async |writer| recover(setup, writer, findings).await).await.map(|()| writer)
}

/// Takes the lease, but gives up as soon as head no longer names us as the leader.
pub async fn take_while<'a>(
    setup: &Setup,
    slot: &'a mut Option<Writer>,
    names_us: impl Fn(&Head) -> bool,
) -> Result<Option<&'a mut Writer>> {
    let deposed = async {
        loop {
            sleep(setup.settings().poll).await;
            if setup.repo.head().await.is_ok_and(|now| now.is_some_and(|now| !names_us(&now.head))) {
                return false;
            }
        }
    };
    let (leads, findings) = tokio::select! {
        biased;
        acquired = acquire(setup, slot) => acquired.map(|(writer, findings)| (names_us(&writer.view().head), findings))?,
        leads = deposed => (leads, None),
    };
    if let Some(writer) = slot.take_if(|_| !leads) {
        writer.release().await;
    }
    let Some(writer) = slot else { return Ok(None) };
    while_held(writer, async |writer| recover(setup, writer, findings).await).await.map(|()| Some(writer))
}

pub async fn while_held<T>(
    writer: &mut Writer,
    work: impl AsyncFnOnce(&mut Writer) -> Result<T>,
) -> Result<T> {
    let fenced = writer.fenced.clone();
    tokio::select! {
        biased;
        lost = fenced.lease.lost() => Err(lost),
        outcome = work(writer) => outcome,
    }
}

async fn acquire<'a>(
    setup: &Setup,
    slot: &'a mut Option<Writer>,
) -> Result<(&'a mut Writer, Option<PrefixFindings>)> {
    if let Some(writer) = slot {
        // That settles any write of the try before.
        writer.fenced.lease.renew().await?;
        return Ok((writer, None));
    }
    setup.repo.create_bucket().await?;
    seed::refuse_used_prefix(setup).await?;
    let claim = Claim {
        id: setup.state.id.clone(),
        waits: !setup.is_push(),
        retention: Some(setup.settings().retention()),
    };
    tokio::select! {
        biased;
        acquired = Writer::acquire_reading_ahead(&setup.repo, &claim) => {
            acquired.map(|(writer, findings)| (slot.insert(writer), findings))
        }
        never = stage_ahead(setup) => match never {},
    }
}

async fn recover(setup: &Setup, writer: &mut Writer, findings: Option<PrefixFindings>) -> Result<()> {
    // A trainer must not start on a store that cannot be pruned. A push hears of that with its first write.
    if !setup.is_push() {
        writer.end_probe().await?;
    }
    announce::withdraw(&SideKeys::with_lease(&writer.fenced), &setup.state, setup.start).await?;
    let recovered = match findings {
        Some(findings) => writer.recover_from(findings).await,
        None => {
            adopt::survey(writer, (!setup.is_push()).then(|| Staging::of(&setup.state)).as_ref()).await?;
            writer.recover().await
        }
    };
    match recovered {
        Err(error) if error.kind == Kind::Damaged => error.log(),
        recovered => recovered?,
    }
    writer.abort_unfinished_uploads().await?;
    restore::check_layout(setup, &writer.view())
}

/// While another publisher holds the lease, downloads what will probably be restored.
async fn stage_ahead(setup: &Setup) -> Infallible {
    let (Setup { repo, state, .. }, mut staged) = (setup, None);
    loop {
        sleep(repo.settings.poll.max(Duration::from_secs(1))).await;
        let newest = repo.head().await.ok().flatten().and_then(|version| version.head.newest);
        let may_restore = matches!(setup.start, StartKind::BeforeTrainer | StartKind::FirstInBoot);
        if let Some(newest) = newest.filter(|newest| may_restore && staged.as_ref() != Some(&newest.id)) {
            // The restore meets any failure again, and reports it.
            let _ = install::stage_source(
                repo,
                state,
                &Source::from(&newest),
                &Selection::for_restore(&repo.settings),
            )
            .await;
            staged = Some(newest.id);
        }
    }
}
