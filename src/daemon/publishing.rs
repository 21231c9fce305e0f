//! One publisher, from its start to its last upload. It starts anew for each trainer that `exec` announces.
//! However it ends, it tries to leave no `.lock` and no lease behind.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use tokio::time::{sleep, timeout};

use super::control::{self, Desk, Flusher};
use super::drain::{Drain, keep_saying};
use super::lifecycle::Lifecycle;
use crate::config::{Place, Settings};
use crate::disk::state_dir::StateDir;
use crate::error::{Kind, Result};
use crate::model::head::Holder;
use crate::publish::{Leaseless, Member, Mode, Setup};
use crate::repo::{RankClaim, Repo};
use crate::retry::UNTIL_REACHED;

/// What is not pruned by then is left to the next publisher.
const PRUNING_PATIENCE: Duration = Duration::from_secs(20);

/// A pod has a host name of its own, and keeps it when one of its containers restarts.
pub fn boot_and_pod() -> String {
    let boot = std::fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default();
    format!("{} {}", boot.trim(), nix::unistd::gethostname().unwrap_or_default().to_string_lossy())
}

pub async fn publish(life: &Lifecycle, index: usize, repo: Repo, state: Arc<StateDir>) -> Result<()> {
    let boot = boot_and_pod();
    let desk = Desk::new(&state, &repo, life.has_command, &boot);
    let settings = repo.settings.clone();
    life.report_state_dir(index, state.path.clone());
    let _control = control::serve(desk.clone());
    let mode = if life.has_command { Mode::Supervisor } else { Mode::Sidecar };
    let claim = settings.place.map(|place| RankClaim::new(&repo, place.rank, &state.id));
    let turns =
        take_turns(life, index, Setup { repo, state, mode, boot, file_events: true }, &desk, claim.as_ref());
    let Some(claim) = &claim else { return turns.await };
    let defended = async {
        life.may_start().await;
        let conflict = claim.keep(|| life.is_stopping()).await;
        desk.fail(&conflict).await;
        life.fail(conflict);
        std::future::pending().await
    };
    let outcome = tokio::select! {
        outcome = turns => outcome,
        never = defended => never,
    };
    claim.release().await;
    outcome
}

async fn take_turns(
    life: &Lifecycle,
    index: usize,
    mut setup: Setup,
    desk: &Desk,
    claim: Option<&RankClaim>,
) -> Result<()> {
    let settings = setup.repo.settings.clone();
    let (mut require_empty, mut rejoins) = (settings.require_empty, false);
    loop {
        let ranks = settings.ranks.or(desk.ranks());
        setup.repo.settings = Arc::new(Settings { require_empty, ranks, ..Settings::clone(&settings) });
        let turn = Turn { life, index, setup: &setup, desk, claim, rejoins };
        let end = match settings.place {
            _ if !settings.has_checkpoints() => turn.without_lease().await,
            Some(place) if place.rank > 0 => turn.as_member(place).await,
            Some(place) => match turn.with_lease().await {
                // It can only answer flushes, and say why they fail, until its trainer starts anew.
                Err(error) if error.kind == Kind::Outlived => turn.as_member(place).await,
                end => end,
            },
            None => turn.with_lease().await,
        };
        rejoins = false;
        match end {
            Ok(End { starts_again: true, .. }) => tracing::info!("a trainer is about to start; restoring"),
            // Another node may only have removed our `.lock` while we were cut off.
            Ok(End { lost_lease: true, .. }) => {
                tracing::warn!("the lease was taken; asking for it again");
                desk.close();
                rejoins = true;
            }
            Err(error) if error.kind == Kind::LeaseHeld => {
                desk.fail(&error).await;
                return Err(error);
            }
            end => return end.map(drop),
        }
        (require_empty, setup.mode) = (false, if rejoins { Mode::Sidecar } else { Mode::Supervisor });
    }
}

#[derive(Clone, Copy, Default)]
struct End {
    /// No save can have been cut short.
    is_at_rest: bool,
    starts_again: bool,
    /// As node 0 of several, whose trainer runs on.
    lost_lease: bool,
}

struct Turn<'a> {
    life: &'a Lifecycle,
    index: usize,
    setup: &'a Setup,
    desk: &'a Desk,
    claim: Option<&'a RankClaim>,
    /// The trainer has started under an earlier turn, and its last upload is still owed.
    rejoins: bool,
}

impl Turn<'_> {
    async fn with_lease(&self) -> Result<End> {
        let (life, mut held) = (self.life, None);
        let started = self.unless_ended(self.setup.start(true, &mut held)).await;
        let Ok(Some((mut publisher, handle))) = started else {
            if let Some(writer) = held {
                writer.release().await;
            }
            return started.map(|_| End::default());
        };
        if self.rejoins {
            handle.note_trainer(life.has_command || self.desk.is_attended());
        }
        let hurry = async {
            life.terminated.cancelled().await;
            handle.hurry();
            std::future::pending().await
        };
        let served = self.serve(Flusher::Publisher(handle.clone()), publisher.resume_from.clone());
        let end = tokio::select! {
            biased;
            end = served => end,
            lost = publisher.serve() => lost.map(|never| match never {}),
            never = hurry => never,
        };
        if end.as_ref().is_ok_and(|end| !end.starts_again) {
            let patience =
                if life.terminated.is_cancelled() { Duration::from_millis(500) } else { PRUNING_PATIENCE };
            if let Ok(Err(error)) = timeout(patience, publisher.tidy(false)).await {
                tracing::warn!("cannot prune: {error}");
            }
        }
        publisher.close(end.as_ref().is_ok_and(|end| end.is_at_rest)).await;
        match end {
            Err(error) if error.kind == Kind::LeaseHeld && self.setup.repo.settings.place.is_some() => {
                Ok(End { lost_lease: true, ..End::default() })
            }
            end => end,
        }
    }

    async fn as_member(&self, place: Place) -> Result<End> {
        // Node 0 needs no such wait: the lease holds a second one back.
        let start = async {
            if let Some(claim) = self.claim {
                claim.settled().await;
            }
            Member::start(self.setup, place).await
        };
        let Some((mut member, handle)) = self.unless_ended(start).await? else {
            return Ok(End::default());
        };
        let served = self.serve(Flusher::Member(handle), member.resume_from.clone());
        let end = tokio::select! {
            biased;
            end = served => end,
            never = member.serve() => match never {},
        };
        member.close().await;
        end
    }

    async fn without_lease(&self) -> Result<End> {
        let started =
            self.unless_ended(UNTIL_REACHED.run(async || Leaseless::start(self.setup).await)).await?;
        let Some(sync) = started else { return Ok(End::default()) };
        let end = self.serve(Flusher::Leaseless(sync), None).await?;
        self.setup.state.record(|ledger| ledger.interrupted = !end.is_at_rest).await.map(|()| end)
    }

    async fn unless_ended<T>(&self, start: impl Future<Output = Result<T>>) -> Result<Option<T>> {
        let started = async {
            self.life.may_start().await;
            if self.life.has_command && !self.rejoins {
                self.desk.outlast_earlier_trainer().await;
            }
            start.await
        };
        let stopped = async {
            self.life.ended().await;
            if !self.rejoins && (self.life.failure().is_some() || !self.setup.holds_unsent_checkpoint().await)
            {
                return Ok(None);
            }
            tokio::select! {
                late = self.life.deadline() => Err(late.context("the last upload could not begin")),
                () = self.lease_held_elsewhere(), if !self.rejoins => Ok(None),
                never = keep_saying(|| "the store and the lease, for the last upload".into()) => match never {},
            }
        };
        tokio::select! {
            biased;
            started = started => started.map(Some),
            stopped = stopped => stopped,
        }
    }

    async fn lease_held_elsewhere(&self) {
        let is_others = |holder: &Holder| holder.id != self.setup.state.id;
        let Setup { repo, .. } = self.setup;
        while !repo.head().await.is_ok_and(|now| {
            now.is_some_and(|now| now.head.team.is_none() && now.head.lease.as_ref().is_some_and(is_others))
        }) {
            sleep(repo.settings.poll).await;
        }
    }

    async fn serve(&self, flusher: Flusher, resume_from: Option<PathBuf>) -> Result<End> {
        let Self { life, index, desk, setup, .. } = *self;
        flusher.distrust_quiet(desk.distrusts_quiet());
        life.report_ready(index, resume_from.clone());
        let restore_asked = async {
            life.inputs_in().await;
            desk.open(flusher.clone(), resume_from);
            desk.restore_asked().await;
            if life.terminated.is_cancelled() {
                std::future::pending().await
            }
        };
        let drain =
            Drain { life, index, flusher: &flusher, transfer: Some(&setup.repo.transfer), desk: Some(desk) };
        let outlived = async {
            if life.has_command {
                flusher.outlived().cancelled().await;
                life.outlived.cancel();
            }
            std::future::pending().await
        };
        tokio::select! {
            biased;
            () = restore_asked => Ok(End { is_at_rest: desk.settle_accounts(), starts_again: true, lost_lease: false }),
            is_at_rest = drain.run() => Ok(End { is_at_rest: is_at_rest? && !desk.is_attended(), ..End::default() }),
            never = outlived => never,
        }
    }
}
