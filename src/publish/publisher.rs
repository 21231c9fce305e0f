//! The one loop of a publisher: take the flushes that have come, do one step, see to the alarm, and wait. A step that
//! fails is tried again for ever. Only the loss of a single node's lease ends the loop.

use std::future::pending;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use futures::future::join;
use tokio::sync::mpsc;
use tokio::time::sleep;

use super::alarm::Alarm;
use super::find::inspector::Inspector;
use super::find::scans::Scans;
use super::flush::FlushRequest;
use super::handle::Handle;
use super::lead::leader::Leader;
use super::member::answers::Member;
use super::role::{Role, Step};
use super::setup::Setup;
use super::side_files_only::SideFilesOnly;
use super::start;
use super::start::duty::{Duty, LeaseSlot};
use crate::disk::{self, clock, watched};
use crate::error::{Error, Kind, Result};
use crate::layout::LastStop;
use crate::model::head::Head;
use crate::retry::{Backoff, Retry};

pub struct Publisher {
    setup: Setup,
    scans: Arc<Scans>,
    inspector: Inspector,
    requests: mpsc::UnboundedReceiver<FlushRequest>,
    /// The lease lives here until a leader has it, so that a start that is given up can release it.
    lease: LeaseSlot,
    role: Option<Box<dyn Role>>,
}

impl Publisher {
    pub fn new(setup: Setup) -> (Self, Handle) {
        let (scans, (sender, requests)) = (Arc::new(Scans::new(&setup.trainer)), mpsc::unbounded_channel());
        let handle = Handle { setup: setup.clone(), scans: scans.clone(), requests: sender };
        let inspector = setup.inspector(&Head::default());
        (Self { setup, scans, inspector, requests, lease: LeaseSlot::default(), role: None }, handle)
    }

    /// Restores, and returns the checkpoint for the trainer to resume from.
    pub async fn start(&mut self) -> Result<Option<PathBuf>> {
        let started = self.keep_trying(|| start::run(&self.setup, &self.lease)).await?;
        let state = (!self.setup.is_push()).then(|| self.setup.state.clone());
        disk::best_effort(move || state.iter().for_each(|state| watched::begin(state))).await;
        // The trainer may save the moment that we are ready.
        self.inspector.rules.since_ns = clock::watershed_ns().await?;
        let rules = self.inspector.rules;
        self.scans.note_interrupted((rules.last_stop == LastStop::Interrupted).then_some(rules.since_ns));
        self.take_role(started.duty).await?;
        Ok(started.resume_from)
    }

    /// Sits out an unreachable store, except under a `push` with no `--timeout`.
    async fn keep_trying<T, F: Future<Output = Result<T>>>(&self, attempt: impl Fn() -> F) -> Result<T> {
        let is_patient = !self.setup.is_push() || self.setup.settings().timeout.is_some();
        let passing: &[_] = if is_patient { &[Kind::Changed, Kind::Unreachable] } else { &[Kind::Changed] };
        let vitals = &self.setup.repo.transfer.vitals;
        let report = |error: &Error| {
            tracing::warn!("not ready yet: {error}");
            vitals.readings().alarm = Some(error.to_string());
        };
        let outcome = Retry::Patiently(passing, &report).run(|| Box::pin(attempt())).await;
        vitals.readings().alarm = None;
        outcome
    }

    async fn take_role(&mut self, duty: Duty) -> Result<()> {
        let (setup, scans, inspector) = (&self.setup, &self.scans, self.inspector.clone());
        self.role = Some(match duty {
            Duty::Lead(start) => {
                let writer = self.lease.lock().await.take();
                let writer =
                    writer.ok_or_else(|| Error::new(Kind::Other, "the start has given up its lease"))?;
                Box::new(Leader::new(setup, scans, inspector, writer, *start))
            }
            Duty::Answer(start) => Box::new(Member::new(setup, scans, inspector, *start)),
            Duty::SideFilesOnly => Box::new(SideFilesOnly::new(setup, scans)),
        });
        Ok(())
    }

    /// Resolves only with the failure that ends it.
    pub async fn serve(&mut self) -> Error {
        let mut alarm = Alarm::default();
        loop {
            let Some(role) = &mut self.role else { return pending().await };
            let lost = tokio::select! {
                biased;
                lost = role.background() => Some(lost),
                lost = take_steps(role.as_mut(), &mut self.requests, &mut alarm) => lost,
            };
            match lost {
                Some(lost) if self.setup.settings().place.is_none() => return lost,
                // Another node may only have removed our `.lock` while we were cut off.
                Some(_) => tracing::warn!("the lease was taken; asking for it again"),
                None => {}
            }
            if let Err(error) = self.change_role().await {
                return error;
            }
        }
    }

    /// The trainer runs on meanwhile, and the flushes that are waiting go to the new role.
    async fn change_role(&mut self) -> Result<()> {
        let Some(mut old) = self.role.take() else { return Ok(()) };
        let requests = old.take_requests();
        old.close().await;
        let duty = self.keep_trying(|| start::rejoin(&self.setup, &self.lease)).await?;
        self.take_role(duty).await?;
        if let Some(role) = &mut self.role {
            requests.into_iter().for_each(|request| role.accept(request));
        }
        Ok(())
    }

    pub async fn prune(&mut self) {
        if let Some(role) = &mut self.role {
            role.prune().await.unwrap_or_else(|error| tracing::warn!("cannot prune: {error}"));
        }
    }

    /// `is_at_rest` says that no save can have been cut short.
    pub async fn close(self, is_at_rest: bool) {
        let (has_watched, state) = (self.role.is_some() && !self.setup.is_push(), &self.setup.state);
        let noted = async {
            if has_watched {
                let watched = state.clone();
                disk::best_effort(move || watched::end_by_now(&watched)).await;
                let _ = state.record(|ledger| ledger.interrupted &= !is_at_rest).await;
            }
        };
        let closed = async {
            if let Some(role) = self.role {
                role.close().await;
            }
            if let Some(writer) = self.lease.into_inner() {
                writer.release().await;
            }
        };
        // Side by side, so that a disk that hangs does not keep the lease.
        join(noted, closed).await;
    }
}

/// Returns the loss of the lease, or `None` when it is time for another role.
async fn take_steps(
    role: &mut dyn Role,
    requests: &mut mpsc::UnboundedReceiver<FlushRequest>,
    alarm: &mut Alarm,
) -> Option<Error> {
    let mut backoff = Backoff::default();
    loop {
        while let Ok(request) = requests.try_recv() {
            role.accept(request);
        }
        let pause = match role.step().await {
            Ok(Step::Again) => Duration::ZERO,
            Ok(Step::Idle(pause)) => pause,
            Ok(Step::ChangeRole) => return None,
            Err(error) if error.kind == Kind::LeaseHeld => return Some(error),
            Err(error) => {
                role.fail(error);
                backoff.fail()
            }
        };
        if !role.is_failing() {
            backoff.succeed();
        }
        role.report(alarm);
        if !pause.is_zero() {
            tokio::select! {
                biased;
                Some(request) = requests.recv() => role.accept(request),
                () = role.news() => {}
                () = sleep(pause) => {}
            }
        }
    }
}
