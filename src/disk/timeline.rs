//! Dates the files of a scan by the steady clock. What was written later gets the later time, also if the wall clock
//! has been set in between, or a program has given a file an mtime in the future.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use crate::model::node::Node;
use crate::model::time::{self, Reading};

/// A write sets both times at once, and FAT rounds an mtime up to 2 seconds. An mtime further ahead was set by hand.
const MTIME_LEAD_NS: i64 = 2_000_000_000;

#[derive(Default)]
pub struct Timeline {
    /// What each time of the last scan came to, by inode. It keeps that value for as long as the file has it.
    dated: HashMap<(u64, i64), i64>,
    last: Option<Reading>,
}

impl Timeline {
    /// `now` is read after the scan.
    pub fn date(&mut self, nodes: &mut [Node], now: Reading) {
        let (earlier, last) = (std::mem::take(&mut self.dated), self.last.replace(now));
        let converted = |wall_ns: i64| {
            let by = |reading: Reading| wall_ns.saturating_sub(reading.stepped_ns);
            let fits = |at: i64| last.is_some_and(|last| (last.steady_ns..=now.steady_ns).contains(&at));
            // If the clock has been set since the last scan, a new time may be from before that.
            last.map(by).filter(|before| fits(*before) && !fits(by(now))).unwrap_or(by(now))
        };
        // What the first scan finds in the future was written before the clock was set back.
        let is_ahead = |node: &&Node| last.is_none() && converted(node.stamp.ctime_ns) > now.steady_ns;
        let times = nodes.iter().filter(is_ahead).flat_map(|node| [node.stamp.mtime_ns, node.stamp.ctime_ns]);
        let ahead = squeezed(times.map(converted).filter(|at| *at > now.steady_ns).collect(), now.steady_ns);
        for node in nodes.iter_mut() {
            let (inode, is_ahead) = (node.stamp.inode, is_ahead(&&*node));
            [node.written_ns, node.changed_ns] = [node.stamp.mtime_ns, node.stamp.ctime_ns].map(|wall_ns| {
                let at = earlier.get(&(inode, wall_ns)).copied().unwrap_or_else(|| converted(wall_ns));
                let at = ahead.get(&at).copied().filter(|_| is_ahead).unwrap_or(at);
                *self.dated.entry((inode, wall_ns)).or_insert(at)
            });
        }
        correct_future_mtimes(nodes);
    }
}

/// For a file that no scan lists.
pub fn dated_alone(node: Node) -> Node {
    let changed_ns = time::to_steady(node.stamp.ctime_ns);
    Node { written_ns: time::to_steady(node.stamp.mtime_ns).min(changed_ns), changed_ns, ..node }
}

/// A file was written no later than its ctime. Those of one folder keep the order of their mtimes, which a copy from a
/// machine with a fast clock preserves.
fn correct_future_mtimes(nodes: &mut [Node]) {
    let mut folders = BTreeMap::<_, Vec<_>>::new();
    for node in
        nodes.iter_mut().filter(|node| node.written_ns.saturating_sub(node.changed_ns) > MTIME_LEAD_NS)
    {
        folders.entry(node.path.ancestors().last()).or_default().push(node);
    }
    for nodes in folders.into_values() {
        let end = nodes.iter().map(|node| node.changed_ns).min().unwrap_or(0);
        let times = squeezed(nodes.iter().map(|node| node.written_ns).collect(), end);
        nodes
            .into_iter()
            .for_each(|node| node.written_ns = times.get(&node.written_ns).copied().unwrap_or(end));
    }
}

/// Moves the times, in their order, into the last nanoseconds up to `end`.
fn squeezed(times: BTreeSet<i64>, end: i64) -> BTreeMap<i64, i64> {
    times.into_iter().rev().zip(0..).map(|(at, later)| (at, end.saturating_sub(later))).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::node::{NodeKind, Stamp};
    use crate::model::path::RelPath;

    const SECOND: i64 = 1_000_000_000;
    const HOUR: i64 = 3600;

    /// All times are in seconds: each file's mtime and ctime, the steady clock, and the wall clock's lead over it.
    fn scan(timeline: &mut Timeline, files: &[(i64, i64)], steady: i64, stepped: i64) -> Vec<i64> {
        let node = |((mtime, ctime), inode): (&(i64, i64), u64)| {
            let stamp = Stamp { inode, size: 1, mtime_ns: mtime * SECOND, ctime_ns: ctime * SECOND };
            Node::new(RelPath::new(inode.to_string()).unwrap(), NodeKind::File, 0, stamp)
        };
        let mut nodes: Vec<_> = files.iter().zip(0..).map(node).collect();
        timeline.date(&mut nodes, Reading { steady_ns: steady * SECOND, stepped_ns: stepped * SECOND });
        nodes.iter().map(|node| node.written_ns).collect()
    }

    #[test]
    fn a_step_either_way_moves_no_file_even_in_the_middle_of_a_save() {
        for step in [-HOUR, -20, 20, HOUR] {
            let mut timeline = Timeline::default();
            scan(&mut timeline, &[(9000, 9000)], 9010, 0);
            let files = [9000, 9011, 9014 + step].map(|at| (at, at));
            for now in [9015, 9015 + 2 * HOUR] {
                assert_eq!(scan(&mut timeline, &files, now, step), [9000, 9011, 9014].map(|at| at * SECOND));
            }
        }
    }

    #[test]
    fn files_from_before_the_clock_was_set_back_come_before_all_new_ones() {
        let (mut timeline, files) =
            (Timeline::default(), [8000, 9000 + HOUR, 9005 + HOUR, 9001].map(|at| (at, at)));
        scan(&mut timeline, &files[..3], 9000, 0);
        assert!(scan(&mut timeline, &files, 9002, 0).is_sorted_by(|a, b| a < b));
    }

    #[test]
    fn future_mtimes_keep_their_order_and_come_before_a_later_write() {
        let files = [(8000 + HOUR, 8002), (8001 + HOUR, 8001), (8003, 8003)];
        assert!(scan(&mut Timeline::default(), &files, 9000, 0).is_sorted_by(|a, b| a < b));
    }
}
