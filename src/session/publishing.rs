//! One publishing sync, from its start to its last upload. It starts anew for each trainer that `exec` announces. However
//! it ends, it tries to leave no `.lock` and no lease behind.

use std::cell::RefCell;
use std::future::pending;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;

use super::control::Control;
use super::drive::{self, Uploads};
use super::lifecycle::Lifecycle;
use super::stalls;
use crate::config::{Direction, Settings};
use crate::error::{Error, Kind, Result};
use crate::model::head::Head;
use crate::model::start::StartKind;
use crate::publish::phase::Exit;
use crate::publish::{self, Flush, Flushed, Handle, Publisher, Setup, TrainerState};
use crate::repo::RankClaim;
use crate::transfer::Transfer;

/// What is not pruned by then is left to the next publisher.
const PRUNING_PATIENCE: Duration = Duration::from_secs(20);
/// How long pruning may take once we have been told to stop.
const HURRIED_PRUNING_PATIENCE: Duration = Duration::from_millis(500);

/// Returns how the last upload went, if it came to one.
pub async fn publish(
    life: &Lifecycle,
    index: usize,
    control: &Control,
    file_events: bool,
) -> Result<Option<Flushed>> {
    let Control { repo, state, .. } = control;
    life.report_state_dir(index, state.path.clone());
    let claim = repo.settings.place.map(|place| RankClaim::new(repo, place.rank, &state.id));
    let has_rank = claim.as_ref().map(|claim| claim.settled.clone()).unwrap_or_default();
    let defended = async {
        life.may_start().await;
        if let Some(claim) = &claim {
            let conflict = claim.keep(|| life.is_stopping()).await;
            control.fail(&conflict).await;
            life.fail(conflict);
        }
        pending().await
    };
    let outcome = tokio::select! {
        biased;
        outcome = Box::pin(run_starts(life, index, control, file_events, has_rank)) => outcome,
        never = defended => never,
        never = stalls::watch(repo, Direction::Publish), if control.first_start != StartKind::Push => match never {},
    };
    if let Some(claim) = claim {
        claim.release().await;
    }
    outcome
}

async fn run_starts(
    life: &Lifecycle,
    index: usize,
    control: &Control,
    file_events: bool,
    has_rank: CancellationToken,
) -> Result<Option<Flushed>> {
    let (settings, trainer) = (&control.repo.settings, &control.trainer);
    let (mut start, mut require_empty) = (control.first_start, settings.require_empty);
    loop {
        let mut repo = control.repo.clone();
        repo.settings = Arc::new(Settings {
            require_empty,
            launcher_ranks: control.ranks().or(settings.launcher_ranks),
            ..Settings::clone(settings)
        });
        let (state, boot, (hurry, superseded)) =
            (control.state.clone(), control.boot.clone(), Default::default());
        let setup = Setup {
            repo,
            state,
            trainer: trainer.clone(),
            start,
            boot,
            file_events,
            hurry,
            superseded,
            has_rank: has_rank.clone(),
        };
        let (publisher, handle) = Publisher::new(setup.clone());
        let local = LocalUploads {
            life,
            control,
            setup,
            handle,
            publisher: publisher.into(),
            resume_from: RefCell::default(),
        };
        let exit = drive::drive(life, index, &local).await;
        let mut publisher = local.publisher.into_inner();
        let is_at_rest = match &exit {
            Ok(Exit::StartAgain) => trainer.expect_another(),
            Ok(Exit::Uploaded(flushed)) => {
                tokio::select! {
                    biased;
                    () = publisher.prune() => {}
                    () = pruning_time(life, start) => {}
                }
                !flushed.not_safe.has_unfinished_work() && trainer.state().is_at_rest(life.has_command)
            }
            Ok(Exit::NeverStarted) | Err(_) => false,
        };
        Box::pin(publisher.close(is_at_rest)).await;
        match exit {
            Ok(Exit::StartAgain) => tracing::info!("a trainer is about to start; restoring"),
            Ok(Exit::Uploaded(flushed)) => return Ok(Some(*flushed)),
            Ok(Exit::NeverStarted) => return Ok(None),
            Err(error) if error.kind == Kind::LeaseHeld => {
                control.fail(&error).await;
                return Err(error);
            }
            Err(error) => return Err(error),
        }
        (start, require_empty) = (StartKind::BeforeTrainer, false);
    }
}

async fn pruning_time(life: &Lifecycle, start: StartKind) {
    match start {
        StartKind::Push => drop(life.deadline().await),
        _ if life.terminated.is_cancelled() => sleep(HURRIED_PRUNING_PATIENCE).await,
        _ => sleep(PRUNING_PATIENCE).await,
    }
}

struct LocalUploads<'a> {
    life: &'a Lifecycle,
    control: &'a Control,
    setup: Setup,
    handle: Handle,
    publisher: tokio::sync::Mutex<Publisher>,
    resume_from: RefCell<Option<PathBuf>>,
}

#[async_trait(?Send)]
impl Uploads for LocalUploads<'_> {
    async fn start(&self) -> Result<Option<PathBuf>> {
        self.life.may_start().await;
        if self.life.has_command {
            self.control.outlast_earlier_command().await;
        }
        self.publisher.lock().await.start().await.inspect(|path| drop(self.resume_from.replace(path.clone())))
    }

    async fn nothing_to_upload(&self) {
        let Setup { repo, state, .. } = &self.setup;
        if self.setup.is_push() {
            return pending().await;
        }
        if self.life.failure().is_some() || !publish::holds_unsent_checkpoint(&self.setup).await {
            return;
        }
        // Another single publisher has taken over the run.
        let is_taken = |head: &Head| {
            head.team.is_none() && head.lease.as_ref().is_some_and(|holder| holder.id != state.id)
        };
        while !repo.head().await.is_ok_and(|now| now.is_some_and(|now| is_taken(&now.head))) {
            sleep(repo.settings.poll).await;
        }
    }

    async fn serve(&self) -> Error {
        self.publisher.lock().await.serve().await
    }

    async fn restore_asked(&self) {
        self.life.inputs_in().await;
        self.control.open(self.handle.clone(), self.resume_from.take());
        self.control.restore_asked().await;
    }

    async fn superseded(&self) {
        self.setup.superseded.cancelled().await;
    }

    fn hurry(&self) {
        self.setup.hurry.cancel();
    }

    fn note_trainer(&self, state: TrainerState) {
        self.setup.trainer.set(state);
    }

    async fn await_save(&self, asked_ns: i64) {
        self.handle.await_save(asked_ns).await;
    }

    async fn outlast_exec(&self) {
        self.control.outlast_ending_exec().await;
    }

    async fn flush(&self, flush: Flush) -> Result<Flushed> {
        self.handle.flush(flush).await
    }

    fn has_checkpoints(&self) -> bool {
        self.setup.settings().has_checkpoints()
    }

    fn transfer(&self) -> Option<&Transfer> {
        Some(&self.setup.repo.transfer)
    }
}
