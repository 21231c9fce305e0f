//! How many transfers to run at once, from how long they take. While more of them slow none down, the link has
//! room; once each takes several times as long as it has been seen to, they only queue. No rate is assumed.

use std::collections::HashMap;
use std::time::Duration;

/// Where it starts, and below which only a slow link takes it.
pub const FIRST: usize = 16;
/// The smallest window. With fewer, one request that hangs would hold up all others.
const FEWEST: usize = 4;
/// Each transfer that ends makes room for this many more, which triples their number in one round.
const GROWTH: usize = 2;
/// After a round this short the next comes soon, so the window takes a smaller step: just enough to show whether the
/// link is full. With fewer transfers at once, each file ends earlier, and a follower can fetch it ahead.
const SHORT_ROUND: Duration = Duration::from_secs(2);
const SHORT_ROUND_FACTOR: f64 = 1.6;
/// Bounds on how many times slower than its best a transfer is. Between the two, the link is full, and stays so through
/// the pauses between requests.
const HAS_ROOM_BELOW: f64 = 1.3;
const QUEUES_ABOVE: f64 = 3.0;
/// The weight of one transfer in the mean, so that no lucky one sets the standard.
const WEIGHT: f64 = 1.0 / 8.0;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Way {
    Up,
    Down,
}

#[derive(Clone, Copy)]
pub struct Crowd {
    pub window: usize,
    /// Whether the window was full. If not, the transfer says nothing about a larger window.
    pub was_full: bool,
}

/// Seconds for a byte.
struct Pace {
    mean: f64,
    best: f64,
}

pub struct Window {
    size: usize,
    most: usize,
    /// A transfer that takes longer is too slow whatever the others do: it risks its timeout.
    patience: Duration,
    /// Transfers are grouped by direction and by the power of two of their size, since only like ones can be compared.
    paces: HashMap<(Way, u32), Pace>,
}

impl Window {
    pub fn new(most: usize, patience: Duration) -> Self {
        Self { size: FIRST.min(most), most, patience, paces: HashMap::new() }
    }

    pub fn size(&self) -> usize {
        self.size
    }

    pub fn halve(&mut self) {
        self.size = (self.size / 2).max(FEWEST.min(self.most));
    }

    /// The time between starts that spreads a window's transfers evenly. The first few start at once.
    pub fn spacing(&self, way: Way, bytes: u64, running: usize) -> Duration {
        let pace = self.paces.get(&(way, bytes.max(1).ilog2())).filter(|_| running >= FIRST);
        Duration::from_secs_f64(pace.map_or(0.0, |pace| pace.mean * bytes as f64 / self.size as f64))
            .min(self.patience / self.size as u32)
    }

    /// How many bytes one transfer moves before it is too slow, going by those of this size.
    pub fn bytes_in_good_time(&self, way: Way, bytes: u64) -> Option<u64> {
        let pace = self.paces.get(&(way, bytes.max(1).ilog2()))?;
        Some((self.patience.as_secs_f64() / pace.mean) as u64)
    }

    pub fn learn(&mut self, way: Way, bytes: u64, took: Duration, began_among: Crowd) {
        // Smaller ones take a round trip whatever their size.
        let bytes = bytes.max(64 * 1024);
        let seen = took.as_secs_f64() / bytes as f64;
        let pace = self.paces.entry((way, bytes.ilog2())).or_insert(Pace { mean: seen, best: seen });
        pace.mean += WEIGHT * (seen - pace.mean);
        pace.best = pace.best.min(pace.mean);
        // It tells of the window that it began in, so the next round must be seen before a further step.
        let Crowd { window, was_full } = began_among;
        if took > self.patience {
            self.size = (self.size - 1).max(FEWEST.min(self.most));
        } else if seen.min(pace.mean) > QUEUES_ABOVE * pace.best {
            if window <= FIRST {
                // It is not our doing: the store or the link has become slower.
                pace.best = pace.mean;
            } else if self.size > FIRST.max(window / 2) {
                self.size -= 1;
            }
        } else if was_full
            && seen.max(pace.mean) <= HAS_ROOM_BELOW * pace.best
            && took * (1 + GROWTH as u32) <= self.patience
            && (self.size as f64)
                < window as f64 * if took < SHORT_ROUND { SHORT_ROUND_FACTOR } else { (1 + GROWTH) as f64 }
        {
            self.size = (self.size + GROWTH).min(self.most);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const PART: f64 = 5e6;

    /// The windows of successive rounds, on a link that is shared evenly.
    fn rounds(window: &mut Window, connection_rate: f64, total_rate: f64) -> Vec<usize> {
        let round = |_| {
            let size = window.size();
            let took = Duration::from_secs_f64(PART / connection_rate.min(total_rate / size as f64));
            (0..size).for_each(|_| {
                window.learn(Way::Up, PART as u64, took, Crowd { window: size, was_full: true })
            });
            size
        };
        (0..40).map(round).collect()
    }

    fn window() -> Window {
        Window::new(4096, Duration::from_secs(15))
    }

    #[test]
    fn it_fills_any_link_and_does_not_run_away() {
        for (connection_rate, total_rate) in [(9e6, 125e6), (1.5e6, 125e6), (90e6, 12.5e9), (1e9, 1e9)] {
            let needed = (total_rate / connection_rate) as usize;
            let sizes = rounds(&mut window(), connection_rate, total_rate);
            let settled = needed..=5 * needed.max(FIRST);
            assert!(sizes[6..].iter().all(|size| settled.contains(size)), "{needed}: {sizes:?}");
        }
    }

    #[test]
    fn on_a_slow_line_parts_end_in_good_time_and_it_opens_again_when_the_line_does() {
        let mut window = window();
        let sizes = rounds(&mut window, 1e9, 2.5e6);
        assert!(sizes[1..].iter().all(|size| *size as f64 * PART / 2.5e6 <= 15.0), "{sizes:?}");
        assert!(rounds(&mut window, 90e6, 12.5e9)[8..].iter().all(|size| *size >= 138));
    }

    #[test]
    fn it_fills_the_link_again_after_each_connection_has_become_slower() {
        let mut window = window();
        rounds(&mut window, 90e6, 1e9);
        let sizes = rounds(&mut window, 5e6, 1e9);
        assert!(sizes[10..].iter().all(|size| *size >= 200), "{sizes:?}");
    }
}
