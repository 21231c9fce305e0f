//! Notices that the bucket has lost commits, because the prefix was emptied or `verify` has found damage. It retires those, so
//! that whatever is still on the disk goes up again.

use super::save::Saver;
use crate::error::Result;
use crate::model::id::CommitId;

#[derive(Default)]
pub struct LossWatch {
    /// Whether head was found deleted, until the other keys have been looked for.
    was_emptied: bool,
    /// The commits that head last listed as damaged.
    damaged: Vec<CommitId>,
}

impl LossWatch {
    /// Says whether there was a new loss.
    pub async fn heed(&mut self, Saver { setup, prefix, .. }: &mut Saver) -> Result<bool> {
        self.was_emptied |= prefix.writer.fenced.lease.take_was_emptied();
        if self.was_emptied {
            prefix.writer.find_lost_commits().await?;
            let side = &setup.state.side;
            side.paths().iter().filter(|path| !side.is_input(path)).for_each(|path| side.forget(path));
            prefix.check_soon();
        } else if prefix.writer.view().head.damaged == self.damaged {
            return Ok(false);
        }
        prefix.writer.retire_damaged().await?;
        *self = Self { was_emptied: false, damaged: prefix.writer.view().head.damaged.clone() };
        Ok(true)
    }
}
