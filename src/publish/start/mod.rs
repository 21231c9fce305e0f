//! A publisher's start. It finds out which part it plays, takes the lease if that is the leader's, and brings the
//! directory and the bucket to a common base. It may fail or be cancelled anywhere, and is then run again.

mod assess;
mod barrier;
pub mod duty;
mod join;
mod lease;
mod leftovers;
mod plan;
mod restore;
mod seed;
mod single;
mod surroundings;

use super::job;
use super::leader_link::LeaderLink;
use super::setup::Setup;
use crate::config::Place;
use crate::disk::ledger::Membership;
use crate::error::Result;
use crate::model::head::Head;
use crate::model::keys;
use crate::model::start::StartKind;
use crate::repo::{SideKeys, Writer};
use crate::side::{Inbox, OnConflict, announce};
use duty::{Duty, LeaseSlot, MemberStart, Started};

pub async fn run(setup: &Setup, slot: &LeaseSlot) -> Result<Started> {
    if !setup.settings().has_checkpoints() {
        return side_files_only(setup).await;
    }
    let mut slot = slot.lock().await;
    let Some(place) = setup.settings().place else {
        let writer = lease::take(setup, &mut slot).await?;
        return lease::while_held(writer, async |writer| Box::pin(single::restore(setup, writer)).await)
            .await;
    };
    let membership =
        setup.state.ledger().membership.clone().filter(|known| join::is_own(known, setup, place));
    if let Some(kept) =
        membership.filter(|known| known.has_passed_barrier && setup.start == StartKind::Restart)
    {
        let resume_from = kept.resume_from.clone();
        let duty = match kept.leader == place.rank {
            true => take_part(setup, place, kept, &mut slot).await?,
            // It needs the store for nothing yet.
            false => Duty::Answer(Box::new(MemberStart {
                place,
                membership: kept,
                link: LeaderLink::new(&setup.repo, place),
            })),
        };
        return Ok(Started { duty, resume_from });
    }
    loop {
        let mut link = LeaderLink::new(&setup.repo, place);
        if let Some(membership) = Box::pin(join::as_member(setup, place, &mut link)).await? {
            let resume_from = membership.resume_from.clone();
            return Ok(Started {
                duty: Duty::Answer(Box::new(MemberStart { place, membership, link })),
                resume_from,
            });
        }
        let leads = |head: &Head| job::leader_of(Some(head), place) == place.rank;
        if let Some(writer) = lease::take_while(setup, &mut slot, leads).await? {
            return lease::while_held(writer, async |writer| {
                Box::pin(barrier::as_leader(setup, writer, place)).await
            })
            .await;
        }
    }
}

/// Finds a node's new role after the lead has moved or the lease was lost. Its trainer runs on, so it restores nothing.
pub async fn rejoin(setup: &Setup, slot: &LeaseSlot) -> Result<Duty> {
    let setup = &Setup { start: StartKind::Restart, ..setup.clone() };
    let known = setup.settings().place.zip(setup.state.ledger().membership.clone());
    let (place, membership) =
        known.ok_or_else(|| job::superseded("this directory is no longer part of the job"))?;
    take_part(setup, place, membership, &mut *slot.lock().await).await
}

/// A node whose generation is over is a member too. It can only answer flushes, and say why they fail.
async fn take_part(
    setup: &Setup,
    place: Place,
    membership: Membership,
    slot: &mut Option<Writer>,
) -> Result<Duty> {
    let leads = |head: &Head| job::team_of(head, &membership).is_some_and(|team| team.leader == place.rank);
    if setup.repo.head().await?.is_none_or(|now| leads(&now.head))
        && let Some(writer) = lease::take_while(setup, slot, leads).await?
    {
        setup.state.record(|ledger| ledger.note_leader(place.rank)).await?;
        return Ok(Duty::Lead(Box::new(barrier::leader_start(setup, writer).await?)));
    }
    Ok(Duty::Answer(Box::new(MemberStart { place, membership, link: LeaderLink::new(&setup.repo, place) })))
}

async fn side_files_only(setup: &Setup) -> Result<Started> {
    let Setup { repo, state, .. } = setup;
    repo.create_bucket().await?;
    // A wrong bucket or wrong credentials show now, and not at the first upload.
    repo.transfer.list(keys::HEAD).await?;
    announce::withdraw(&SideKeys::without_lease(repo), state, setup.start).await?;
    if matches!(setup.start, StartKind::BeforeTrainer | StartKind::FirstInBoot) {
        Inbox::new(repo, state, OnConflict::KeepLater).bring().await?;
    }
    state.record(|ledger| setup.note_ready(ledger)).await?;
    Ok(Started { duty: Duty::SideFilesOnly, resume_from: None })
}
