//! A flush on a node that does not lead. It is answered once the latest weights that the node held when it asked, or
//! later ones, are in a commit; or once nothing has moved for `node_timeout`. By default a last flush stays while
//! the leader is alive.

use std::time::Duration;

use tokio::time::Instant;

use crate::disk::ledger::Ledger;
use crate::error::{Error, Result};
use crate::layout::{family, save_names};
use crate::model::account::{Cause, NotSafe};
use crate::model::head::Head;
use crate::model::node::Node;
use crate::model::time::{self, spoken};
use crate::publish::flush::{FlushRequest, Flushed};

pub struct MemberFlush {
    pub request: FlushRequest,
    /// What it waits for, as of the first scan after it asked.
    pub owed: Option<Option<Node>>,
    /// The shards of an export that could not be sent, once that has been tried.
    pub unsent_shards: Option<Vec<NotSafe>>,
}

/// How the node stands to the job.
pub struct MemberProgress<'a> {
    pub ledger: &'a Ledger,
    pub head: Option<&'a Head>,
    /// Why no share of ours will be committed any more.
    pub superseded: Option<&'a Error>,
    pub failure: Option<&'a Error>,
    /// When an upload was last under way, or the store out of reach.
    pub moved: Instant,
    pub has_crashed: bool,
    /// When the trainer exited. The flushes after that share one wait.
    pub exited: Option<Instant>,
    pub node_timeout: Duration,
    /// The leader is alive, and the user has set no limit on the wait for it.
    pub awaits_leader: bool,
    /// The trainer has written its marker here, and the lead has yet to follow.
    pub asks_to_lead: bool,
}

pub fn is_protected(file: &Node, ledger: &Ledger) -> bool {
    let mut committed = ledger.held.iter().flat_map(|held| held.paths.iter());
    let (kind, now_ns) = (family(file.path.as_str()), time::now_nanos());
    ledger.content(&file.path, file.stamp).is_some()
        || committed.any(|(path, known)| {
            // A time in the future is from before the clock was set back.
            let is_later =
                known.content.is_some() && (file.stamp.ctime_ns + 1..=now_ns).contains(&known.stamp.ctime_ns);
            is_later && (family(path.as_str()) == kind || save_names::are_of_two_saves(path, &file.path))
        })
}

/// Why a file is still in no commit.
pub fn holdup(file: &Node, head: Option<&Head>) -> String {
    let team = head.and_then(Head::live_team);
    let leader = team.map_or(0, |team| team.leader);
    let cause = match team.map(|team| (&team.call, &team.missing)) {
        _ if head.and_then(|head| head.lease.as_ref()).is_none_or(|holder| !holder.is_live()) => {
            format!("node {leader} is not running")
        }
        Some((Some(call), missing)) if !missing.is_empty() => format!("{:?} waits for {missing}", call.name),
        _ => {
            format!(
                "node {leader} has no complete checkpoint with it, or committed that before the file was written"
            )
        }
    };
    format!("{:?} is in no commit: {cause}", file.path)
}

impl MemberFlush {
    /// `owed` are the latest files of each series that are in no commit, the last written last. The flush waits for
    /// them one at a time, and for none that came after it.
    pub fn note_owed(&mut self, owed: &[&Node], ledger: &Ledger) {
        let until_ns = match &self.owed {
            None => i64::MAX,
            Some(Some(file)) if is_protected(file, ledger) => file.written_ns,
            Some(_) => return,
        };
        self.owed = Some(owed.iter().copied().rfind(|file| file.written_ns <= until_ns).cloned());
    }

    pub fn answer(&self, now: &MemberProgress) -> Option<Result<Flushed>> {
        let flush = self.request.flush;
        let owed =
            self.owed.as_ref().map(|owed| owed.as_ref().filter(|file| !is_protected(file, now.ledger)));
        if let Some(error) = now.failure.filter(|_| owed != Some(None)) {
            return (!flush.outlasts(error)).then(|| Err(error.clone()));
        }
        let is_overdue =
            now.moved.max(now.exited.unwrap_or(self.request.asked)).elapsed() >= now.node_timeout;
        let may_yet_be_called = flush.is_last() && now.awaits_leader && !now.has_crashed;
        let team = now.head.and_then(Head::live_team);
        let has_ended = team.is_some_and(|team| team.has_ended);
        let is_lost_with = |file: &Node, refused: &str| {
            file.path.belongs_to(refused)
                || now.exited.is_some() && save_names::is_before(&file.path, refused)
        };
        let is_calling = |file: &Node| {
            team.and_then(|team| team.call.as_ref()).is_some_and(|call| file.path.belongs_to(&call.name))
        };
        let lacking = |why: String| Some(NotSafe::new(Cause::Incomplete, "", why));
        let refusal = |name: &str, why: &str| {
            let is_stored = now.head.is_some_and(|head| {
                head.catalog
                    .commits
                    .iter()
                    .any(|commit| commit.name == name && commit.evidence.doubt() == Some(why))
            });
            Some(NotSafe::save(if is_stored { Cause::Unconfirmed } else { Cause::Incomplete }, name, why))
        };
        let unfinished = match (owed?, now.superseded, team.and_then(|team| team.refused.as_ref())) {
            (_, None, _) if now.asks_to_lead && !is_overdue => return None,
            (_, None, _) if now.asks_to_lead => {
                lacking("the checkpoint's marker is here, and the leader has not made way".into())
            }
            // The leader may still be saving, which a new start here would cut short, or may call an earlier checkpoint.
            (None, None, _)
                if flush.is_after_exit()
                    && !now.has_crashed
                    && !has_ended
                    && !is_overdue
                    && now.failure.is_none() =>
            {
                return None;
            }
            (None, _, Some((name, why))) if now.head.is_some_and(|head| head.newest.is_none()) => {
                refusal(name, why)
            }
            (None, None, _)
                if self.unsent_shards.is_none()
                    && now.failure.is_none()
                    && !now.has_crashed
                    && !is_overdue
                    && flush.is_after_exit() =>
            {
                return None;
            }
            (None, ..) => None,
            (Some(_), Some(superseded), _) => lacking(superseded.to_string()),
            (Some(file), _, Some((name, why))) if is_lost_with(file, name) && !is_calling(file) => {
                refusal(name, why)
            }
            (Some(file), ..) if has_ended => lacking(holdup(file, now.head)),
            (Some(file), ..) if is_overdue && !may_yet_be_called => {
                lacking(format!("after {}, {}", spoken(now.node_timeout), holdup(file, now.head)))
            }
            (Some(_), ..) => return None,
        };
        let finished = now.head.is_some_and(|head| head.finished);
        let is_misplaced = flush.finish && !flush.is_after_exit() && !finished;
        Some(Ok(Flushed {
            newest: now.head.and_then(|head| head.newest.clone()),
            finished,
            not_safe: unfinished.into_iter().chain(self.unsent_shards.iter().flatten().cloned()).collect(),
            warning: is_misplaced
                .then(|| format!("only node {} finishes the run", team.map_or(0, |team| team.leader))),
            left_out: Vec::new(),
        }))
    }
}
