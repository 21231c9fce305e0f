//! Publishes a directory: watch, detect, pin, commit, prune. One thing is done at a time, the most
//! urgent first, and after any failure the prefix is recovered before more is done.

mod alarm;
mod assess;
mod attach;
mod backlog;
mod chores;
mod compare;
mod conclude;
mod cycle;
mod decide;
mod delta;
mod detect;
mod explain;
mod extras;
mod flush;
mod fruitless;
mod leaseless;
mod leftovers;
mod pin;
mod remarks;
mod restore;
mod save;
mod seed;
mod surroundings;
mod team;
mod upload;
mod vet;

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::mpsc;
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;
use tokio_util::task::AbortOnDropHandle;

use crate::disk::ledger::Ledger;
use crate::disk::staging::Staging;
use crate::disk::state_dir::StateDir;
use crate::disk::{blocking, clock, watched};
use crate::error::{Kind, Result, Tolerate};
use crate::install;
use crate::layout::{self, Layout, LocalTree, Rules, SurveyContext, SurveyMemory};
use crate::model::id::CommitId;
use crate::model::time;
use crate::repo::{Attempt, Claim, Repo, SideKeys, Source, View, Writer, adopt, attempt};
use crate::retry::Backoff;
use crate::side::announce::{self, Neighbour};
use crate::side::{self, Rounds};
pub use alarm::Alarm;
use delta::Deltas;
use detect::Detector;
pub use explain::{explain, side_files};
pub use flush::{Flush, Flushed, Handle};
pub use leaseless::Leaseless;
use team::Lead;
pub use team::{Member, MemberHandle};
use vet::Lens;

/// How long a clean exit spends on a last check, and again on giving up the lease.
const CLOSING_PATIENCE: Duration = Duration::from_millis(1500);
/// The same where a `.lock` of ours may be up.
const CLEANUP_PATIENCE: Duration = Duration::from_secs(4);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mode {
    /// `push`: changes nothing in the directory, and waits for nobody.
    Once,
    /// A trainer may be running beside us.
    Sidecar,
    /// We start the trainer, so none is running.
    Supervisor,
}

pub struct Setup {
    pub repo: Repo,
    pub state: Arc<StateDir>,
    pub mode: Mode,
    /// Tells this boot and pod from any other.
    pub boot: String,
    pub file_events: bool,
}

pub struct Publisher {
    writer: Writer,
    state: Arc<StateDir>,
    mode: Mode,
    detector: Detector,
    _scanner: AbortOnDropHandle<()>,
    side: Rounds,
    waiters: mpsc::UnboundedReceiver<flush::Waiter>,
    hurry: CancellationToken,
    /// On node 0 of several.
    lead: Option<Lead>,
    /// With `--delta`.
    deltas: Option<Deltas>,
    /// The delta for whose sake an upload was given up. That happens once, or endless rewrites would stop all commits.
    gave_way_for: Option<CommitId>,
    outlived: CancellationToken,
    /// The upload that has been announced and not committed.
    attempt: Option<Attempt>,
    /// Whether the prefix may disagree with head.
    is_in_doubt: bool,
    wants_sweep: bool,
    /// The checkpoints that were in the directory at the start.
    inherited: BTreeSet<String>,
    /// The checkpoint for the trainer to resume from.
    pub resume_from: Option<PathBuf>,
}

impl Setup {
    /// Takes the lease and restores. `keeps_trying` sits out an unreachable store; no other failure is tried again.
    pub async fn start(&self, keeps_trying: bool, held: &mut Option<Writer>) -> Result<(Publisher, Handle)> {
        self.persist(keeps_trying, async || Box::pin(self.try_start(held)).await).await
    }

    async fn persist<T>(&self, keeps_trying: bool, mut start: impl AsyncFnMut() -> Result<T>) -> Result<T> {
        let mut backoff = Backoff::default();
        loop {
            match start().await {
                Err(error)
                    if error.kind == Kind::Changed || keeps_trying && error.kind == Kind::Unreachable =>
                {
                    tracing::warn!("not ready yet: {error}");
                    self.repo.transfer.vitals.readings().alarm = Some(error.to_string());
                    sleep(backoff.fail()).await;
                }
                outcome => {
                    self.repo.transfer.vitals.readings().alarm = None;
                    return outcome;
                }
            }
        }
    }

    /// Whether the directory has a checkpoint, whole or not. It sends no request.
    pub async fn holds_anything(&self) -> Result<bool> {
        let (tree, ledger) = (LocalTree::scan(&self.state).await?, self.state.ledger());
        let rules = Rules { insist: true, ..Rules::by_ledger(&self.repo.settings, &ledger) };
        let context = SurveyContext { tree: &tree, rules, ledger: &ledger, memory: &SurveyMemory::default() };
        let survey = layout::survey(context).await.tolerate(Kind::Changed)?;
        Ok(survey.is_none_or(|survey| !survey.checkpoints.is_empty() || survey.trouble.is_some()))
    }

    /// Whether a publisher that was stopped here since the boot has left a checkpoint that it had not committed.
    pub async fn holds_unsent_checkpoint(&self) -> bool {
        let ledger = self.state.ledger();
        if self.mode != Mode::Sidecar || ledger.boot.as_ref() != Some(&self.boot) || !ledger.interrupted {
            return false;
        }
        let lens = self.lens(&View::default(), &ledger, time::steady_ns());
        match vet::look(&self.state, &lens).await {
            Ok((_, survey)) => survey.current().is_some_and(|current| !ledger.vouches_for(&current.members)),
            Err(error) => error.kind == Kind::Changed,
        }
    }

    /// The lease lives in `held` until the publisher exists, so that a caller who gives up can release it.
    async fn try_start(&self, held: &mut Option<Writer>) -> Result<(Publisher, Handle)> {
        let is_retry = held.is_some();
        let writer = match held.take() {
            Some(writer) => held.insert(writer),
            None => {
                self.repo.create_bucket().await?;
                seed::refuse_used_prefix(self).await?;
                held.insert(self.acquire().await?)
            }
        };
        let (lease, before) = (writer.fenced.lease.clone(), self.state.ledger());
        let prepared = async {
            if is_retry {
                writer.fenced.lease.renew().await?;
            }
            announce::withdraw(&SideKeys::with_lease(&writer.fenced), &self.state, self.neighbour()).await?;
            adopt::survey(writer, (self.mode != Mode::Once).then(|| Staging::of(&self.state)).as_ref())
                .await?;
            match writer.recover().await {
                Err(error) if error.kind == Kind::Damaged => error.log(),
                recovered => recovered?,
            }
            writer.abort_unfinished_uploads().await?;
            if let Some(place) = self.repo.settings.place {
                return Box::pin(team::open(self, writer, place))
                    .await
                    .map(|(restored, lead)| (restored, Some(lead)));
            }
            Box::pin(team::leave_team(self, &writer.view())).await?;
            if writer.view().head.team.is_some() {
                writer.fenced.update(|head, _| head.team = None).await?;
            }
            Ok((Box::pin(restore::restore(self, writer)).await?, None))
        };
        let (restore::Restored { resume_from, inherited }, lead) = tokio::select! {
            biased;
            error = lease.lost() => return Err(error),
            restored = prepared => restored?,
        };
        self.begin_watching().await?;
        // The trainer may save the moment that we are ready.
        let since_ns = clock::watershed_ns().await?;
        let Some(writer) = held.take() else { return Err(lease.lost().await) };
        let events = self.file_events && self.mode != Mode::Once;
        let (detector, _scanner) = Detector::spawn(
            self.state.clone(),
            self.repo.transfer.vitals.clone(),
            Lens {
                command_runs: self.mode == Mode::Supervisor,
                ..self.lens(&writer.view(), &before, since_ns)
            },
            events,
        );
        let (hurry, (requests, waiters)) = (CancellationToken::new(), mpsc::unbounded_channel());
        let outlived = CancellationToken::new();
        let handle = Handle {
            waiters: requests,
            detector: detector.clone(),
            state: self.state.clone(),
            settings: self.repo.settings.clone(),
            hurry: hurry.clone(),
            outlived: outlived.clone(),
        };
        let side = side::start_uploads(SideKeys::with_lease(&writer.fenced), &self.state, detector.offer());
        let (state, mode) = (self.state.clone(), self.mode);
        let deltas = self.repo.settings.delta.then(|| Deltas::new(&writer, state.clone(), hurry.clone()));
        Ok((
            Publisher {
                writer,
                state,
                mode,
                detector,
                _scanner,
                side,
                waiters,
                hurry,
                lead,
                deltas,
                gave_way_for: None,
                outlived,
                attempt: None,
                is_in_doubt: false,
                wants_sweep: true,
                inherited,
                resume_from,
            },
            handle,
        ))
    }

    async fn begin_watching(&self) -> Result<()> {
        let state = (self.mode != Mode::Once).then(|| self.state.clone());
        blocking(move || {
            state.iter().for_each(|state| watched::begin(state));
            Ok(())
        })
        .await
    }

    fn neighbour(&self) -> Neighbour {
        match self.mode {
            Mode::Supervisor => Neighbour::NotStarted,
            Mode::Sidecar if self.state.ledger().boot.as_ref() != Some(&self.boot) => Neighbour::New,
            Mode::Sidecar | Mode::Once => Neighbour::Same,
        }
    }

    async fn acquire(&self) -> Result<Writer> {
        let claim = Claim {
            id: self.state.id.clone(),
            waits: self.mode != Mode::Once,
            retention: Some(self.repo.settings.retention()),
        };
        tokio::select! {
            biased;
            writer = Writer::acquire(&self.repo, &claim) => writer,
            outlived = team::await_end_of(self) => Err(outlived),
            never = self.stage_ahead() => match never {},
        }
    }

    /// While another publisher holds the lease, downloads what will probably be restored.
    async fn stage_ahead(&self) -> std::convert::Infallible {
        let mut staged = None;
        loop {
            sleep(self.repo.settings.poll.max(Duration::from_secs(1))).await;
            let newest = self.repo.head().await.ok().flatten().and_then(|version| version.head.newest);
            if let Some(newest) =
                newest.filter(|newest| self.mode != Mode::Once && staged.as_ref() != Some(&newest.id))
            {
                staged = Some(newest.id.clone());
                // The restore meets any failure again, and reports it.
                let _ = install::stage_source(
                    &self.repo,
                    &self.state,
                    &Source::from(&newest),
                    &install::Selection::for_restore(&self.repo.settings),
                )
                .await;
            }
        }
    }

    /// `before` is the ledger as this process found it.
    fn lens(&self, view: &View, before: &Ledger, since_ns: i64) -> Lens {
        let settings = &self.repo.settings;
        let newest = view.head.newest.as_ref();
        let rules = Rules {
            established: newest.and_then(|newest| Layout::named(&newest.layout)),
            insist: self.mode == Mode::Once,
            is_once: self.mode == Mode::Once,
            since_ns,
            ..Rules::by_ledger(settings, before)
        };
        let memory = Arc::new(SurveyMemory::expecting(newest));
        let restarts_alone = self.mode == Mode::Sidecar && before.boot.as_ref() == Some(&self.boot);
        Lens {
            was_interrupted: before.interrupted && !restarts_alone,
            memory,
            ..Lens::new(rules, settings.clone())
        }
    }
}

impl Publisher {
    /// Leaves the prefix in order and gives up the lease, as far as a few seconds allow. `is_at_rest`
    /// says that no save can have been cut short.
    pub async fn close(mut self, is_at_rest: bool) {
        drop((self._scanner, self.side));
        if self.mode != Mode::Once {
            watched::end_in(&self.state, Duration::ZERO);
        }
        if is_at_rest && self.mode != Mode::Once {
            let _ = self.state.record(|ledger| ledger.interrupted = false).await;
        }
        let patience = if self.is_in_doubt { CLEANUP_PATIENCE } else { CLOSING_PATIENCE };
        let writer = &mut self.writer;
        let tidy = async {
            if let Some(lead) = &self.lead {
                lead.end_call(writer, true).await.tolerate(Kind::LeaseHeld)?;
            }
            if self.is_in_doubt || self.mode != Mode::Once {
                let recovered = writer.recover().await;
                // The new holder may have swept the announcement before our last upload landed.
                if let Some(attempt) = self
                    .attempt
                    .as_ref()
                    .filter(|_| recovered.as_ref().is_err_and(|e| e.kind == Kind::LeaseHeld))
                {
                    attempt::announce(&writer.fenced.repo, attempt).await?;
                }
                recovered?;
            }
            if self.attempt.is_some() { writer.abort_unfinished_uploads().await } else { Ok(()) }
        };
        match timeout(patience, tidy).await {
            Ok(Err(error)) if error.kind != Kind::LeaseHeld => tracing::warn!("{error}"),
            Err(_) if self.is_in_doubt => {
                tracing::warn!("a .lock may be left; the next publisher or `ckpt-sync unlock` removes it")
            }
            _ => {}
        }
        self.writer.release().await;
    }
}
