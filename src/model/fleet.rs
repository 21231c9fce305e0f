//! What each follower says of itself, and what a reader makes of that. A follower counts as having loaded a version only on
//! a recent report of its own, and never while its server may be switching to another.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::commit::{CheckpointLabel, Commit};
use super::head::Head;
use super::series_id;

/// How often a report is written though nothing has changed. For 1,000 followers that costs a tenth of their polls.
pub const HEARTBEAT: Duration = Duration::from_secs(60);
/// Two heartbeats in a row may be lost.
const SILENT_AFTER: Duration = Duration::from_secs(180);
/// A follower that was killed cannot say that it has left. This outlasts a reboot, or the rescheduling of a pod.
pub const GONE_AFTER: Duration = Duration::from_secs(15 * 60);
/// A failure in the night is still shown in the morning.
pub const FORGOTTEN_AFTER: Duration = Duration::from_secs(24 * 3600);

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct FollowerReport {
    /// New with each change, so that an ETag never comes back.
    pub token: String,
    pub name: String,
    /// The id of its directory, which tells two followers with one name apart.
    pub directory: String,
    pub tag: Option<String>,
    /// The token of the last move of that tag that it has carried out on its disk.
    pub tag_move: Option<String>,
    pub installed: Option<CheckpointLabel>,
    /// The last checkpoint whose hook has succeeded since the follower started.
    pub loaded: Option<CheckpointLabel>,
    /// A hook is running, or has yet to succeed.
    pub is_loading: bool,
    pub alarm: Option<String>,
    /// Another follower writes reports under the same name, so neither can be counted.
    pub is_name_shared: bool,
    /// It has been stopped.
    pub has_left: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum FollowerState {
    Failing,
    Silent,
    Behind,
    Current,
    Left,
}

/// A report, and how long ago it was written.
#[derive(Clone, Debug)]
pub struct FleetMember {
    pub report: FollowerReport,
    pub age: Duration,
}

/// The checkpoint that someone waits for the followers to load.
#[derive(Clone, Copy)]
pub enum Goal<'a> {
    Committed(&'a Commit),
    /// No commit has that name. It may be still to come, or may have been passed over for a later save.
    Named(&'a str),
}

impl FleetMember {
    /// What it is to load.
    pub fn target<'a>(&self, head: &'a Head) -> Option<&'a Commit> {
        match &self.report.tag {
            Some(name) => head.tags.get(name).map(|tag| &tag.commit),
            None => head.followed(),
        }
    }

    pub fn is_silent(&self) -> bool {
        !self.report.has_left && self.age >= SILENT_AFTER
    }

    /// Whether a wait for all followers includes it.
    pub fn is_expected(&self) -> bool {
        !self.report.has_left && self.age < GONE_AFTER
    }

    pub fn state(&self, head: &Head) -> FollowerState {
        match () {
            () if self.report.has_left => FollowerState::Left,
            () if self.is_silent() => FollowerState::Silent,
            () if self.report.alarm.is_some() || self.report.is_name_shared => FollowerState::Failing,
            () if self.is_current(head) => FollowerState::Current,
            () => FollowerState::Behind,
        }
    }

    /// Whether it has loaded its target, and has no other load ahead of it.
    fn is_current(&self, head: &Head) -> bool {
        let FollowerReport { tag, tag_move, installed, loaded, is_loading, .. } = &self.report;
        let is_target = |label: &Option<CheckpointLabel>| {
            label
                .as_ref()
                .zip(self.target(head))
                .is_some_and(|(own, target)| own.version == *target.version())
        };
        let has_seen_move = tag
            .as_ref()
            .and_then(|name| head.tags.get(name))
            .is_none_or(|tag| tag.last_move() == tag_move.as_ref());
        is_target(installed) && is_target(loaded) && !is_loading && has_seen_move
    }

    /// A follower of a tag must have exactly that checkpoint, and with no goal its tag's. One that follows the newest may
    /// have gone on to a later one.
    pub fn has_loaded(&self, head: &Head, goal: Option<Goal>) -> bool {
        let Some(loaded) =
            self.report.loaded.as_ref().filter(|_| self.age < SILENT_AFTER && !self.report.has_left)
        else {
            return false;
        };
        let is_withdrawn = |newest: &Commit| {
            loaded.step > newest.step
                || loaded.step.is_some() && loaded.name == newest.name && loaded.version != *newest.version()
        };
        match (&self.report.tag, goal) {
            _ if self.report.is_name_shared => false,
            (Some(_), None) => self.is_current(head),
            (Some(_), Some(Goal::Committed(goal))) => {
                self.is_current(head) && loaded.version == *goal.version()
            }
            (Some(_), Some(Goal::Named(_))) | (None, None) => false,
            // With no commit and no reset, it follows another program's checkpoints.
            (None, Some(_)) if head.followed().map_or(head.rewinds > 0, is_withdrawn) => false,
            (None, Some(Goal::Committed(goal))) => {
                loaded.version == *goal.version()
                    || goal.is_current() && self.is_current(head)
                    || goal.is_current() && loaded.step >= goal.step && loaded.created > goal.created
                    || goal.is_current() && goal.step.is_some() && loaded.step > goal.step
            }
            (None, Some(Goal::Named(name))) => {
                series_id::line_of(name) == series_id::line_of(&loaded.name)
                    && numbers(&loaded.name) >= numbers(name)
            }
        }
    }
}

fn numbers(name: &str) -> Vec<u64> {
    name.split(|c: char| !c.is_ascii_digit()).filter_map(|digits| digits.parse().ok()).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::retention::tests::commit;

    fn having(commit: &Commit, head: &Head, tag: Option<&str>) -> FleetMember {
        let report = FollowerReport {
            tag: tag.map(String::from),
            tag_move: tag.and_then(|tag| head.tags.get(tag)?.last_move().cloned()),
            installed: Some(commit.into()),
            loaded: Some(commit.into()),
            ..FollowerReport::default()
        };
        FleetMember { report, age: Duration::ZERO }
    }

    #[test]
    fn a_report_from_before_a_promotion_and_its_undoing_does_not_count() {
        let (old, new, mut head) = (commit(1, Some(1)), commit(2, Some(2)), Head::default());
        head.tags.set("prod", &old, "first".into(), String::new());
        let stale = having(&old, &head, Some("prod"));
        assert!(stale.has_loaded(&head, None));
        head.tags.set("prod", &new, "second".into(), String::new());
        head.tags.set("prod", &old, "third".into(), String::new());
        assert_eq!((stale.has_loaded(&head, None), stale.state(&head)), (false, FollowerState::Behind));
        let mut fresh = having(&old, &head, Some("prod"));
        assert_eq!(fresh.state(&head), FollowerState::Current);
        fresh.report.is_loading = true;
        assert!(!fresh.has_loaded(&head, None));
    }

    #[test]
    fn a_later_checkpoint_counts_unless_it_has_been_withdrawn_or_its_follower_is_silent() {
        let [second, third, ninth] = [2, 3, 9].map(|step| commit(step, Some(step)));
        let head = Head { newest: Some(commit(4, Some(4))), ..Head::default() };
        let reached = |own: &Commit| {
            [Goal::Committed(&third), Goal::Named("ckpt-3"), Goal::Named("other-1")]
                .map(|goal| having(own, &head, None).has_loaded(&head, Some(goal)))
        };
        assert_eq!(reached(&second), [false; 3]);
        assert_eq!(reached(&third), [true, true, false]);
        assert_eq!(reached(head.newest.as_ref().unwrap()), [true, true, false]);
        assert_eq!(reached(&ninth), [false; 3]);
        let silent = FleetMember { age: SILENT_AFTER, ..having(&third, &head, None) };
        assert!(!silent.has_loaded(&head, Some(Goal::Committed(&third))) && silent.is_expected());
    }
}
