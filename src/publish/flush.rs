//! A request to put all that is complete in the bucket, and its answer.

use serde::{Deserialize, Serialize};
use tokio::sync::oneshot;
use tokio::time::Instant;

use crate::error::{Error, Kind, Result};
use crate::model::account::{Account, Cause};
use crate::model::commit::Commit;
use crate::model::head::Head;
use crate::model::text::MOST_NAMED;
use crate::transfer::OnOutage;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum FlushReason {
    /// `flush` or `push`.
    #[default]
    Asked,
    /// We are to stop, and the trainer may run on.
    Shutdown,
    TrainerExit,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Flush {
    pub reason: FlushReason,
    /// Puts `.finished` up afterwards, if nothing is left incomplete.
    pub finish: bool,
    /// Puts it up after the last complete checkpoint, whatever is left.
    pub finish_anyway: bool,
    /// The trainer has exited with a code of `rerun_on`, which says that it has saved.
    pub is_before_rerun: bool,
    pub on_outage: OnOutage,
}

impl Flush {
    pub fn after_exit(has_succeeded: bool) -> Self {
        Self { reason: FlushReason::TrainerExit, finish: has_succeeded, ..Self::default() }
    }

    /// Nothing else will upload what this leaves, so it has no limit of its own.
    pub fn is_last(&self) -> bool {
        self.reason != FlushReason::Asked
    }

    pub fn is_after_exit(&self) -> bool {
        self.reason == FlushReason::TrainerExit
    }

    pub fn may_finish(&self) -> bool {
        self.finish || self.finish_anyway
    }

    /// Whether it goes on waiting after this failure. Someone may yet mend what a store refuses, such as expired keys.
    pub(super) fn outlasts(&self, failure: &Error) -> bool {
        match failure.kind {
            Kind::Unreachable | Kind::Conflict => self.on_outage == OnOutage::Wait,
            Kind::Refused => self.is_last(),
            _ => false,
        }
    }
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Flushed {
    pub newest: Option<Commit>,
    pub finished: bool,
    #[serde(default)]
    pub not_safe: Account,
    /// Why what is in the bucket is not what its readers will get.
    pub warning: Option<String>,
    /// Why each side file that did not go up did not. One that is only being written is in no account.
    #[serde(default)]
    pub left_out: Vec<String>,
}

impl Flushed {
    pub fn as_of(head: &Head) -> Self {
        Self { newest: head.newest.clone(), finished: head.finished, ..Self::default() }
    }

    pub fn require_all(&self) -> Result<()> {
        let Some(why) = self.not_safe.summary() else { return Ok(()) };
        self.not_safe
            .items
            .iter()
            .skip(1)
            .take(MOST_NAMED)
            .for_each(|item| tracing::warn!("not safe: {}", item.why));
        let error = Error::new(Kind::TimedOut, format!("not everything is in the bucket: {why}"));
        let remedy = "if it is whole, find its commit with `ckpt-sync ls URL` and confirm it with `ckpt-sync rollback URL \
                      COMMIT`; a trainer whose last save is meant to differ can write .finished";
        let is_unconfirmed =
            self.not_safe.items.first().is_some_and(|first| first.cause == Cause::Unconfirmed);
        Err(if is_unconfirmed { error.remedy(remedy) } else { error })
    }
}

pub struct FlushRequest {
    pub flush: Flush,
    pub asked: Instant,
    pub reply: oneshot::Sender<Result<Flushed>>,
}

impl FlushRequest {
    pub fn answer(self, answer: Result<Flushed>) {
        // Whoever asked may have given up.
        let _ = self.reply.send(answer);
    }
}
