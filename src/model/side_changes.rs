//! The side files that were written last, so that a follower need not list the prefix to find them. A reader either gets
//! every change since its last read, or is told that it must list.

use serde::{Deserialize, Serialize};

use super::id;
use super::path::RelPath;

/// About 30 kB, which each follower reads after each round of uploads.
const MOST_CHANGES: usize = 256;

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct SideChanges {
    /// New whenever the count starts again.
    token: String,
    /// How many changes there have been, and the number of the last one that is no longer listed.
    count: u64,
    forgotten: u64,
    /// Each file's last change with its number, oldest first.
    latest: Vec<(u64, SideChange)>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct SideChange {
    pub path: RelPath,
    pub etag: String,
    pub size: u64,
}

impl SideChanges {
    /// A start that makes every reader list.
    pub fn anew() -> Self {
        Self { token: id::token(), count: 1, forgotten: 1, latest: Vec::new() }
    }

    pub fn with(mut self, changes: &[SideChange]) -> Self {
        if self.token.is_empty() {
            self.token = id::token();
        }
        for change in changes {
            self.count = self.count.saturating_add(1);
            self.latest.retain(|(_, earlier)| earlier.path != change.path);
            self.latest.push((self.count, change.clone()));
            if self.latest.len() > MOST_CHANGES {
                self.forgotten = self.latest.remove(0).0;
            }
        }
        self
    }

    /// `None` if some of them are no longer listed. The default stands for a prefix that had none.
    pub fn since(&self, seen: &Self) -> Option<impl Iterator<Item = &SideChange>> {
        let (is_same_count, seen_count) = (seen.token.is_empty() || seen.token == self.token, seen.count);
        let later =
            self.latest.iter().filter(move |(number, _)| *number > seen_count).map(|(_, change)| change);
        (is_same_count && (self.forgotten..=self.count).contains(&seen.count)).then_some(later)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn changes(names: impl IntoIterator<Item = usize>) -> Vec<SideChange> {
        let change = |name: usize| SideChange {
            path: RelPath::new(name.to_string()).unwrap(),
            etag: "e".into(),
            size: 1,
        };
        names.into_iter().map(change).collect()
    }

    fn since(now: &SideChanges, seen: &SideChanges) -> Option<Vec<SideChange>> {
        now.since(seen).map(|later| later.cloned().collect())
    }

    #[test]
    fn a_reader_gets_all_that_it_has_missed_or_must_list() {
        let (none, first) = (SideChanges::default(), SideChanges::default().with(&changes([1, 2])));
        assert_eq!((since(&first, &none), since(&first, &first)), (Some(changes([1, 2])), Some(vec![])));
        let logged = first.clone().with(&changes([2; 1000]));
        assert_eq!(
            (since(&logged, &first), since(&logged, &none)),
            (Some(changes([2])), Some(changes([1, 2])))
        );
        let full = first.clone().with(&changes(3..3 + MOST_CHANGES));
        assert_eq!((since(&full, &first), since(&full, &none)), (Some(changes(3..3 + MOST_CHANGES)), None));
        assert_eq!(since(&full.with(&changes([0])), &first), None);
        for seen in [&none, &first] {
            assert_eq!(since(&SideChanges::anew().with(&changes([1, 2, 3])), seen), None);
        }
        assert_eq!(since(&none, &first), None);
    }
}
