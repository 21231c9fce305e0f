//! Gathers the account of what is not safe from the parts of the leader, and says when head's copy of it must be written anew.
//! It does no I/O.

use super::amend::Amender;
use super::backlog::Backlog;
use super::problems::Problems;
use super::queue::Queue;
use super::save::Saver;
use crate::model::account::{Account, Cause, NotSafe};
use crate::side::Rounds;

pub struct AccountSources<'a> {
    pub saver: &'a Saver,
    pub queue: &'a Queue,
    pub backlog: &'a Backlog,
    pub amender: &'a Amender,
    pub problems: &'a Problems,
    pub side: &'a Rounds,
}

/// All that is not safe as of the latest scan, with what is on its way.
pub fn gather(AccountSources { saver, queue, backlog, amender, problems, side }: AccountSources) -> Account {
    let mut names = queue.on_their_way(saver, backlog);
    if let Some((_, moment)) = amender.next(saver, &queue.latest.moments) {
        names.extend(moment.unsent(&saver.setup.state.ledger()));
    }
    let refusal = side.failure().map(|error| NotSafe::new(Cause::Refused, "side files", error.to_string()));
    let side_files = saver.scans.missed(side.left_out()).into_iter().chain(refusal);
    let uploads = names.iter().map(|name| NotSafe::uploading(name));
    problems.account(&queue.latest, &saver.prefix.writer.view(), side_files.chain(uploads))
}

/// Whether head lists what is safe by now, or lacks the `lasting` part of the `present` account. All else can travel with the
/// next write, and a checkpoint that waits brings one soon.
pub fn is_outdated(in_head: &Account, present: &Account, lasting: &Account, queue: &Queue) -> bool {
    let is_safe_now = |item: &NotSafe| present.items.iter().all(|known| known.name != item.name);
    queue.pending.is_none() && in_head.items.iter().any(is_safe_now)
        || in_head.is_empty() && !lasting.is_empty()
}
