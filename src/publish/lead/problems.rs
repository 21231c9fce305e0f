//! What keeps the leader's work from reaching the bucket. With the latest scan it makes the account of what is not safe, and
//! the alarm names the item of that which has lasted too long.

use std::collections::BTreeMap;
use std::time::Duration;

use tokio::time::Instant;

use super::outcome::SaveOutcome;
use crate::error::{Error, Kind, log_error};
use crate::model::account::{Account, Cause, NotSafe};
use crate::publish::find::scans::Scan;
use crate::repo::{CommitKind, View};

/// One upload lost to a rewrite is normal; this many in a row mean that the trainer outruns us.
const LOST_RACES_FOR_ALARM: u32 = 3;

#[derive(Default)]
pub struct Problems {
    /// Why the last step failed.
    pub failure: Option<Error>,
    /// What is missing or damaged in the newest commit.
    pub damage: Option<Error>,
    /// Why the current checkpoint may not be committed.
    pub refusal: Option<Error>,
    /// Why it is no complete save, although the scan took it for one.
    pub incomplete: Option<NotSafe>,
    /// The same, by name, for other checkpoints on the disk. No commit of the current one settles those.
    pub others: BTreeMap<String, NotSafe>,
    /// How many uploads in a row were lost to a rewrite.
    pub lost_races: u32,
    /// Since when some save has been unfinished with no commit, and each other item has been in the account.
    save_since: Option<Instant>,
    item_since: BTreeMap<String, Instant>,
}

impl Problems {
    /// For the current checkpoint of a series that does not lead.
    pub fn note_other_series(&mut self, name: &str, outcome: SaveOutcome) {
        let (cause, why) = match outcome {
            SaveOutcome::Incomplete(why) | SaveOutcome::Awaiting { why, .. } => (Cause::Incomplete, why),
            SaveOutcome::Pending(why) => (Cause::Unconfirmed, why),
            SaveOutcome::Refused(error) => return self.refusal = Some(error),
            SaveOutcome::Done | SaveOutcome::Overtaken => return,
        };
        self.others.insert(name.into(), NotSafe::save(cause, name, &why));
    }

    /// For any other checkpoint. It is a problem only if it `is_kept` by the trainer.
    pub fn note_left_out(&mut self, name: &str, outcome: SaveOutcome, kind: CommitKind, is_kept: bool) {
        match outcome {
            SaveOutcome::Refused(error) => {
                log_error!(error.kind, "leaving out the earlier checkpoint {name:?}: {error}")
            }
            SaveOutcome::Done | SaveOutcome::Overtaken => {}
            // The scan has said why it is not safe.
            _ if kind == CommitKind::Pending => {}
            SaveOutcome::Incomplete(why) | SaveOutcome::Pending(why) | SaveOutcome::Awaiting { why, .. } => {
                tracing::warn!("leaving out the earlier checkpoint {name:?}: {why}");
                self.others
                    .extend(is_kept.then(|| (name.into(), NotSafe::save(Cause::Incomplete, name, &why))));
            }
        }
    }

    pub fn note_commit(&mut self, is_still_damaged: bool) {
        let before = std::mem::take(self);
        let damage = before.damage.filter(|_| is_still_damaged);
        *self = Self { damage, others: before.others, item_since: before.item_since, ..Self::default() };
    }

    /// Why the bucket lacks a checkpoint that the scan found complete.
    pub fn shortfall(&self) -> impl Iterator<Item = NotSafe> {
        let damage = self.damage.iter().map(|error| NotSafe::new(Cause::Damaged, "", error.to_string()));
        let refusal = self.refusal.iter().map(|error| NotSafe::new(Cause::Refused, "", error.to_string()));
        self.incomplete.iter().chain(self.others.values()).cloned().chain(damage).chain(refusal)
    }

    /// `rest` are the side files that were left out, and what is on its way.
    pub fn account(&self, scan: &Scan, view: &View, rest: impl IntoIterator<Item = NotSafe>) -> Account {
        let scanned = scan.unfinished.iter().chain(&scan.moments.not_safe).chain(&scan.strays).cloned();
        scanned.chain(self.shortfall()).chain(view.not_safe()).chain(rest).collect()
    }

    /// The part of the account that has stood for at least this long. Saves count as one, since the next takes the place of
    /// the last.
    pub fn lasting(&mut self, account: &Account, scan: &Scan, time: Duration) -> Account {
        let saves = || scan.unfinished.iter().chain(&self.incomplete);
        self.save_since = saves().next().map(|_| self.save_since.unwrap_or_else(Instant::now));
        let since = |item: &NotSafe| self.item_since.get(&item.name).copied().unwrap_or_else(Instant::now);
        self.item_since = account.items.iter().map(|item| (item.name.clone(), since(item))).collect();
        account.without(|item| {
            let since = if saves().any(|save| save == item) {
                self.save_since
            } else {
                self.item_since.get(&item.name).copied()
            };
            item.may_pass() && since.is_none_or(|since| since.elapsed() < time)
        })
    }

    pub fn alarm_cause(&mut self, account: &Account, scan: &Scan, alarm_after: Duration) -> Option<Error> {
        let is_expected = |item: &NotSafe| {
            item.cause == Cause::Uploading || scan.is_between_saves && scan.unfinished.contains(item)
        };
        let overdue = self.lasting(account, scan, alarm_after).without(is_expected);
        let outrun = (self.lost_races >= LOST_RACES_FOR_ALARM).then(|| {
            let why = "the trainer rewrites its files faster than they can be uploaded or copied";
            Error::new(Kind::Usage, why)
                .remedy("save less often, save under new names, or raise --spool-limit")
        });
        let kind = match overdue.items.first().map(|item| item.cause) {
            Some(Cause::Damaged) => Kind::Damaged,
            Some(Cause::Incomplete | Cause::Unconfirmed) => Kind::TimedOut,
            _ => Kind::Usage,
        };
        [&self.failure, &scan.failure, &self.damage, &self.refusal, &outrun]
            .into_iter()
            .find_map(Option::clone)
            .or(overdue.summary().map(|why| Error::new(kind, why)))
    }
}
