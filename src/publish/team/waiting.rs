//! A flush on a node other than 0. It is answered once the latest weights that the node held when it asked, or
//! later ones, are in a commit; or once nothing has moved for `node_timeout`. By default a last flush stays while
//! node 0 is alive.

use std::time::Duration;

use tokio::sync::oneshot;
use tokio::time::Instant;

use crate::disk::ledger::Ledger;
use crate::error::{Error, Result};
use crate::layout::shares;
use crate::model::head::Head;
use crate::model::node::Node;
use crate::model::time::{self, spoken};
use crate::publish::flush::{Flush, Flushed};

pub struct Waiter {
    pub flush: Flush,
    pub reply: oneshot::Sender<Result<Flushed>>,
    asked: Instant,
    /// What it waits for, as of the first scan after it asked.
    pub owed: Option<Option<Node>>,
}

/// How the node stands to the job.
pub struct Standing<'a> {
    pub ledger: &'a Ledger,
    pub head: Option<&'a Head>,
    /// Why no share of ours will be committed any more.
    pub stranded: Option<&'a Error>,
    pub failure: Option<&'a Error>,
    /// When an upload was last under way, or the store out of reach.
    pub moved: Instant,
    pub was_killed: bool,
    /// When the trainer exited. The flushes after that share one wait.
    pub exited: Option<Instant>,
    pub node_timeout: Duration,
    /// Node 0 is alive, and the user has set no limit on the wait for it.
    pub awaits_node_0: bool,
}

pub fn is_protected(file: &Node, ledger: &Ledger) -> bool {
    let mut committed = ledger.held.last().into_iter().flat_map(|base| &base.paths);
    // A time in the future is from before the clock was set back.
    let (folder, now_ns) = (file.path.ancestors().last(), time::now_nanos());
    ledger.content(&file.path, file.stamp).is_some()
        || committed.any(|(path, known)| {
            let is_later =
                known.content.is_some() && (file.stamp.ctime_ns + 1..=now_ns).contains(&known.stamp.ctime_ns);
            is_later && (*path == file.path || path.ancestors().last() != folder)
        })
}

/// Why a file is still in no commit.
pub fn holdup(file: &Node, head: Option<&Head>) -> String {
    let team = head.and_then(Head::live_team);
    let cause = match team.map(|team| (&team.call, &team.missing)) {
        _ if head.and_then(|head| head.lease.as_ref()).is_none_or(|holder| !holder.is_live()) => {
            "node 0 is not running".into()
        }
        Some((Some(call), missing)) if !missing.is_empty() => format!("{:?} waits for {missing}", call.name),
        _ => {
            "node 0 has no complete checkpoint with it, or committed that before the file was written".into()
        }
    };
    format!("{:?} is in no commit: {cause}", file.path)
}

impl Waiter {
    pub fn new(flush: Flush, reply: oneshot::Sender<Result<Flushed>>) -> Self {
        Self { flush, reply, asked: Instant::now(), owed: None }
    }

    pub fn answer(&self, standing: &Standing) -> Option<Result<Flushed>> {
        let owed =
            self.owed.as_ref().map(|owed| owed.as_ref().filter(|file| !is_protected(file, standing.ledger)));
        if let Some(error) = standing.failure.filter(|_| owed != Some(None)) {
            return (!self.flush.outlasts(error)).then(|| Err(error.clone()));
        }
        let is_overdue =
            standing.moved.max(standing.exited.unwrap_or(self.asked)).elapsed() >= standing.node_timeout;
        let may_yet_be_called = self.flush.is_last && standing.awaits_node_0 && !standing.was_killed;
        let team = standing.head.and_then(Head::live_team);
        let has_ended = team.is_some_and(|team| team.has_ended);
        let is_lost_with = |file: &Node, refused: &str| {
            file.path.is_inside(refused)
                || standing.exited.is_some() && shares::is_before(&file.path, refused)
        };
        let is_calling = |file: &Node| {
            team.and_then(|team| team.call.as_ref()).is_some_and(|call| file.path.is_inside(&call.name))
        };
        let unfinished = match (owed?, standing.stranded, team.and_then(|team| team.refused.as_ref())) {
            // Node 0 may still be saving, which a new start here would cut short, or may call an earlier checkpoint.
            (None, None, _)
                if self.flush.has_exited
                    && !standing.was_killed
                    && !has_ended
                    && !is_overdue
                    && standing.failure.is_none() =>
            {
                return None;
            }
            (None, _, Some((name, why))) if standing.head.is_some_and(|head| head.newest.is_none()) => {
                Some(format!("{name:?} is incomplete: {why}"))
            }
            (None, ..) => None,
            (Some(_), Some(stranded), _) => Some(stranded.to_string()),
            (Some(file), _, Some((name, why))) if is_lost_with(file, name) && !is_calling(file) => {
                Some(format!("{name:?} is incomplete: {why}"))
            }
            (Some(file), ..) if has_ended => Some(holdup(file, standing.head)),
            (Some(file), ..) if is_overdue && !may_yet_be_called => {
                Some(format!("after {}, {}", spoken(standing.node_timeout), holdup(file, standing.head)))
            }
            (Some(_), ..) => return None,
        };
        let finished = standing.head.is_some_and(|head| head.finished);
        let is_misplaced = self.flush.finish && !self.flush.has_exited && !finished;
        Some(Ok(Flushed {
            newest: standing.head.and_then(|head| head.newest.clone()),
            finished,
            unfinished,
            warning: is_misplaced.then(|| "only node 0 finishes the run".into()),
            left_out: Vec::new(),
        }))
    }
}
