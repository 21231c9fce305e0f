//! A sync of side files alone. It takes no lease and writes no marker, so any number may share a prefix, also with the
//! publisher of its checkpoints.

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;

use super::alarm::Alarm;
use super::find::scans::Scans;
use super::flush::{FlushRequest, Flushed};
use super::role::{Role, Step};
use super::setup::Setup;
use crate::error::{Error, Result};
use crate::model::account::{Cause, NotSafe};
use crate::repo::SideKeys;
use crate::side::{self, Rounds, Ticket};

pub struct SideFilesOnly {
    rounds: Rounds,
    requests: Vec<(FlushRequest, Ticket)>,
}

impl SideFilesOnly {
    pub fn new(setup: &Setup, scans: &Arc<Scans>) -> Self {
        let rounds = side::start_uploads(SideKeys::without_lease(&setup.repo), &setup.state, scans.clone());
        Self { rounds, requests: Vec::new() }
    }
}

#[async_trait(?Send)]
impl Role for SideFilesOnly {
    fn accept(&mut self, request: FlushRequest) {
        self.requests.push((request, self.rounds.ask()));
    }

    async fn step(&mut self) -> Result<Step> {
        for (request, ticket) in std::mem::take(&mut self.requests) {
            match self.rounds.final_outcome(ticket, request.flush.on_outage) {
                Some(outcome) => {
                    let is_last = request.flush.is_after_exit();
                    // A worker's directory may well hold copies of the checkpoints that the prefix has.
                    let counts = |item: &&NotSafe| {
                        item.cause == Cause::Unreadable || is_last && item.cause == Cause::Incomplete
                    };
                    request.answer(outcome.map(|left_out| Flushed {
                        not_safe: left_out.iter().filter(counts).cloned().collect(),
                        left_out: left_out.into_iter().map(|item| item.why).collect(),
                        ..Flushed::default()
                    }))
                }
                None => self.requests.push((request, ticket)),
            }
        }
        Ok(Step::Idle(Duration::MAX))
    }

    /// The rounds try again and raise the alarm by themselves.
    fn fail(&mut self, _: Error) {}

    fn is_failing(&self) -> bool {
        false
    }

    async fn news(&mut self) {
        self.rounds.next_answer().await;
    }

    fn report(&mut self, _: &mut Alarm) {}

    fn take_requests(&mut self) -> Vec<FlushRequest> {
        self.requests.drain(..).map(|(request, _)| request).collect()
    }
}
