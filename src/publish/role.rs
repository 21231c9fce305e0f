//! What the publisher's loop needs of the part that it plays: the leader, another node of a job, or side files alone.

use std::future::pending;
use std::time::Duration;

use async_trait::async_trait;
use futures::future::LocalBoxFuture;

use super::alarm::Alarm;
use super::flush::FlushRequest;
use crate::error::{Error, Result};

pub enum Step {
    /// There is more to do at once.
    Again,
    /// There is nothing to do for this long, or until there is news.
    Idle(Duration),
    /// Head names another leader than this role assumes.
    ChangeRole,
}

#[async_trait(?Send)]
pub trait Role {
    fn accept(&mut self, request: FlushRequest);

    /// Does the one most urgent thing.
    async fn step(&mut self) -> Result<Step>;

    /// Takes note of a step that failed, and passes that on to the flushes that do not outlast it.
    fn fail(&mut self, error: Error);

    /// Whether that failure has yet to be made good, so that the pauses between tries go on growing.
    fn is_failing(&self) -> bool;

    /// Resolves when a step may have more to do.
    async fn news(&mut self);

    /// Raises or ends the alarm.
    fn report(&mut self, alarm: &mut Alarm);

    /// Runs beside the steps, and resolves only if the lease is lost.
    fn background(&self) -> LocalBoxFuture<'static, Error> {
        Box::pin(pending())
    }

    /// Deletes what retention no longer keeps, before an exit.
    async fn prune(&mut self) -> Result<()> {
        Ok(())
    }

    /// Returns the flushes that it has not answered.
    fn take_requests(&mut self) -> Vec<FlushRequest>;

    /// Leaves the prefix in order, as far as a few seconds allow.
    async fn close(self: Box<Self>) {}
}
