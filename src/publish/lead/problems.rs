//! What keeps the leader's work from reaching the bucket, and which of that the alarm names.

use std::collections::BTreeMap;
use std::time::Duration;

use tokio::time::Instant;

use crate::error::{Error, Kind};
use crate::publish::find::scans::Scan;
use crate::repo::View;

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
    pub incomplete: Option<String>,
    /// The same, by name, for the checkpoints of other series. No commit of the leading one settles those.
    pub others: BTreeMap<String, String>,
    incomplete_since: Option<Instant>,
    /// How many uploads in a row were lost to a rewrite.
    pub lost_races: u32,
}

impl Problems {
    pub fn note_commit(&mut self, is_still_damaged: bool) {
        let (damage, others) =
            (self.damage.take().filter(|_| is_still_damaged), std::mem::take(&mut self.others));
        *self = Self { damage, others, ..Self::default() };
    }

    fn first_incomplete(&self) -> Option<String> {
        self.incomplete.iter().chain(self.others.values()).next().cloned()
    }

    /// Why the bucket lacks something that the scan found complete.
    pub fn shortfall(&self) -> Option<String> {
        self.first_incomplete().or(self.damage.as_ref().or(self.refusal.as_ref()).map(ToString::to_string))
    }

    pub fn alarm_cause(&mut self, scan: &Scan, view: &View, alarm_after: Duration) -> Option<Error> {
        let incomplete =
            scan.unfinished.clone().filter(|_| !scan.is_between_saves).or(self.first_incomplete());
        self.incomplete_since =
            incomplete.as_ref().map(|_| self.incomplete_since.unwrap_or_else(Instant::now));
        let is_overdue = self.incomplete_since.is_some_and(|since| since.elapsed() >= alarm_after);
        let outrun = || {
            "the trainer rewrites its files faster than they can be uploaded or copied. To fix: save less often, \
             save under new names, or raise --spool-limit".to_owned()
        };
        let misuse = view.halt().or_else(|| (self.lost_races >= LOST_RACES_FOR_ALARM).then(outrun));
        [&self.failure, &scan.failure, &self.damage, &self.refusal]
            .into_iter()
            .find_map(Option::clone)
            .or(misuse.map(|why| Error::new(Kind::Usage, why)))
            .or(incomplete.filter(|_| is_overdue).map(|why| Error::new(Kind::TimedOut, why)))
    }
}
