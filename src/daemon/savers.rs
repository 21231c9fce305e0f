//! Tells whether a process that the command has left behind may still be saving, as one that a script starts with `&` does.
//! A helper such as TensorBoard never ends, and shows itself by standing still.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use nix::unistd::Pid;

use super::processes::{self, Work};
use crate::layout::files;

/// A process has stood still once it has done less than `BUSY` for this long. It covers an interpreter's start.
const STILL_TIME: Duration = Duration::from_secs(10);
/// A tenth of one core, and more bytes than a monitor's log gains.
const BUSY: Work = Work { ticks: 100, written_bytes: 256 * 1024 };

#[derive(Default)]
pub struct SaverWatch {
    /// How much each process had done when it was last seen to be busy, and when that was.
    busy: BTreeMap<Pid, (Work, Instant)>,
    begun: Option<Instant>,
}

impl SaverWatch {
    /// Those of the processes that may be saving.
    pub fn among(&mut self, processes: &[Pid]) -> Vec<Pid> {
        // A helper that runs a new program every few seconds must not start the wait anew.
        let begun = *self.begun.get_or_insert_with(Instant::now);
        let is_busy = |id: &Pid| {
            let now = Work::of(*id);
            let (before, since) = self.busy.entry(*id).or_insert((now, begun));
            if now.ticks >= before.ticks + BUSY.ticks
                || now.written_bytes >= before.written_bytes + BUSY.written_bytes
                || processes::written_files(*id).any(|name| files::has_name_of_weights(&name))
            {
                (*before, *since) = (now, Instant::now());
            }
            since.elapsed() < STILL_TIME
        };
        processes.iter().copied().filter(is_busy).collect()
    }
}
