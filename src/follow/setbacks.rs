//! What a follower makes of a download that has failed. Bytes that are gone or different are damage only if their commit is
//! still on offer; otherwise the trainer has outrun the download. It does no I/O.

use std::time::Duration;

use crate::error::{Error, Kind, Result};
use crate::model::id::CommitId;
use crate::repo::{Latest, Source};
use crate::retry::Backoff;

/// A damaged checkpoint costs a download to try again, so the pauses grow to this.
const LONGEST_PAUSE_FOR_DAMAGE: Duration = Duration::from_secs(300);

#[derive(Default)]
pub struct Setbacks {
    /// The sources that have failed since the last poll ended.
    failed: Vec<(CommitId, Error)>,
    /// A source that failed its check, which is not tried on every poll.
    damaged: Option<(CommitId, Backoff)>,
    /// How many downloads have been outrun since the last install.
    outrun: u32,
    /// One has been at some time, so each full copy is held in the store while we fetch it.
    pub is_slow: bool,
    /// The last download was given up because the tag had moved.
    pub was_recalled: bool,
    /// Patching a full copy takes the room of two.
    pub lacks_room: bool,
}

fn id_of(latest: &Latest) -> Option<&CommitId> {
    latest.source.as_ref().map(Source::id)
}

impl Setbacks {
    /// What to install now, if anything: `latest`, or first the `full` copy that its delta is ahead of.
    pub fn choose(&mut self, latest: Latest, full: Option<Latest>) -> Result<Option<Latest>> {
        let failures = self.failed.len();
        self.failed.retain(|(id, _)| id_of(&latest) == Some(id) || full.as_ref().and_then(id_of) == Some(id));
        if self.failed.len() < failures {
            self.note_outrun();
        }
        let id = id_of(&latest);
        let is_resting =
            |(damaged, backoff): &(CommitId, Backoff)| Some(damaged) == id && !backoff.left().is_zero();
        if self.damaged.as_ref().is_some_and(is_resting) {
            return Ok(None);
        }
        let failure = |of: &Latest| self.failed.iter().find(|(id, _)| id_of(of) == Some(id)).cloned();
        let wants_full = self.is_slow || self.lacks_room || failures > 0;
        if let Some(full) = full.filter(|full| wants_full && failure(full).is_none()) {
            return Ok(Some(full));
        }
        let Some((id, error)) = failure(&latest) else { return Ok(Some(latest)) };
        let before = self.damaged.take().filter(|(before, _)| *before == id);
        let mut backoff = before.map_or(Backoff::up_to(LONGEST_PAUSE_FOR_DAMAGE), |(_, backoff)| backoff);
        backoff.fail();
        (self.damaged, self.failed) = (Some((id, backoff)), Vec::new());
        Err(error.remedy("`ckpt-sync verify` shows which commits are whole; `ckpt-sync rollback` goes back to one, and `ckpt-sync tag` moves a tag"))
    }

    pub fn note_damage(&mut self, of: &Latest, error: Error) {
        self.failed.extend(id_of(of).map(|id| (id.clone(), error)));
    }

    pub fn note_outrun(&mut self) {
        (self.outrun, self.is_slow) = (self.outrun.saturating_add(1), true);
    }

    pub fn note_success(&mut self) {
        (self.failed, self.outrun, self.lacks_room) = (Vec::new(), 0, false);
    }

    /// The first one is no cause for alarm, since the next download is held.
    pub fn alarm(&self) -> Option<Error> {
        (self.outrun > 1).then(|| {
            Error::new(Kind::Other, "checkpoints are pruned from the bucket sooner than this follower can download one")
                .remedy("let it write under .ckpt-sync/followers/ in the prefix, so that it can hold one; or raise the publisher's --grace")
        })
    }
}
