//! The order in which the files of a directory were written, as file events have told it. It may lack any write, and
//! has a file that was opened for writing and left as it was. It does no I/O.

use std::collections::{HashMap, VecDeque};
use std::ops::Range;

/// Several saves of a node's files, and the notes that a trainer writes between two looks.
const REMEMBERED_WRITES: usize = 4096;

#[derive(Clone, Default)]
pub struct WriteOrder {
    /// The place of the first of `paths`, counted from the start of the watch.
    start: u64,
    paths: VecDeque<String>,
}

impl WriteOrder {
    /// The file has been closed after writing, or renamed into place.
    pub fn add(&mut self, path: &str) {
        self.paths.push_back(path.into());
        if self.paths.len() > REMEMBERED_WRITES {
            self.paths.pop_front();
            self.start += 1;
        }
    }

    /// Events have been lost, so no count can reach back past this point.
    pub fn note_loss(&mut self) {
        *self = Self { start: self.end() + 1, paths: VecDeque::new() };
    }

    /// The place that the next write will have.
    pub fn end(&self) -> u64 {
        self.start + self.paths.len() as u64
    }

    /// The places of the writes to each file.
    pub fn by_path(&self) -> WritePlaces<'_> {
        let mut places = HashMap::<_, Vec<_>>::new();
        (self.start..)
            .zip(&self.paths)
            .for_each(|(place, path)| places.entry(&**path).or_default().push(place));
        WritePlaces { start: self.start, places }
    }
}

pub struct WritePlaces<'a> {
    start: u64,
    places: HashMap<&'a str, Vec<u64>>,
}

impl WritePlaces<'_> {
    /// Those of the file's writes that lie in the `span`. `None` if one of them may have been forgotten.
    pub fn within(&self, path: &str, span: Range<u64>) -> Option<Vec<u64>> {
        let places = self.places.get(path).into_iter().flatten().copied();
        (span.start >= self.start).then(|| places.filter(|place| span.contains(place)).collect())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_span_has_no_answer_if_one_of_its_writes_may_be_forgotten() {
        let mut order = WriteOrder::default();
        ["a", "b", "a"].into_iter().for_each(|path| order.add(path));
        let since = |order: &WriteOrder, place| order.by_path().within("a", place..order.end());
        assert_eq!([since(&order, 0), since(&order, 1)], [Some(vec![0, 2]), Some(vec![2])]);
        let before_loss = order.end();
        order.note_loss();
        let after_loss = order.end();
        order.add("a");
        assert_eq!([since(&order, before_loss), since(&order, after_loss)], [None, Some(vec![after_loss])]);
        (0..REMEMBERED_WRITES).for_each(|_| order.add("a"));
        assert_eq!(since(&order, after_loss), None);
    }
}
