//! Seeded properties of the codec, through files as in production.

use std::fs;
use std::sync::Arc;

use proptest::prelude::*;
use proptest::sample::Index;
use tempfile::TempDir;

use super::*;
use crate::disk::sink::Sink;
use crate::error::Kind;
use crate::model::digest::Digest;
use crate::properties::seeded;
use crate::weights::{noise, nudge, tensors};

struct Scratch(TempDir);

impl Scratch {
    fn new() -> Self {
        Self(tempfile::tempdir_in("/dev/shm").or_else(|_| tempfile::tempdir()).unwrap())
    }

    fn put(&self, bytes: &[u8]) -> std::path::PathBuf {
        let path = self.0.path().join(crate::model::id::token());
        fs::write(&path, bytes).unwrap();
        path
    }

    fn pair(&self, old: &[u8], new: &[u8]) -> Pair {
        let [old, new] = [old, new].map(|bytes| Arc::new(OpenFile::open_any(&self.put(bytes)).unwrap()));
        Pair::new(old, new).unwrap()
    }

    fn diff(&self, old: &[u8], new: &[u8], block_size: u64) -> PatchFiles {
        let (pair, size) = (self.pair(old, new), new.len() as u64);
        let pieces = spans(size, block_size).filter_map(|span| {
            let mut piece = Vec::new();
            let diffed = pair.diff(&span, block_size, &mut piece).unwrap();
            assert_eq!(diffed.sha256, sums(&new[span.start as usize..span.end as usize], block_size));
            diffed.differs.then(|| (span, self.put(&piece)))
        });
        PatchFiles { size, pieces: pieces.collect() }
    }

    fn apply(&self, base: &[u8], layers: Vec<PatchFiles>, block_size: u64) -> Result<Vec<u8>> {
        let (size, path) = (layers[0].size, self.put(b""));
        let (stack, sink) = (
            PatchStack { base: OpenFile::open_any(&self.put(base))?, layers },
            Sink::open(&path, size)?.unwrap(),
        );
        let hashes: Result<Vec<_>> =
            spans(size, block_size).map(|span| stack.write(&span, block_size, &sink)).collect();
        let (hashes, written) = (hashes?.concat(), fs::read(path).unwrap());
        assert_eq!(hashes, sums(&written, block_size));
        Ok(written)
    }

    /// In hundredths of a percent, after checking that the patch restores the file.
    fn cost(&self, old: &[u8], new: &[u8]) -> u64 {
        let layer = self.diff(old, new, 2 * MIB);
        let bytes: u64 = layer.pieces.iter().map(|(_, path)| path.metadata().unwrap().len()).sum();
        assert!(self.apply(old, vec![layer], 3 * MIB).unwrap() == new);
        10_000 * bytes / new.len() as u64
    }
}

fn sums(bytes: &[u8], block_size: u64) -> Vec<Digest> {
    bytes.chunks(block_size as usize).map(Digest::of).collect()
}

type Edits = Vec<(Index, usize, Vec<u8>)>;

/// Each replaces some bytes with others, which may be more or fewer.
fn edits() -> impl Strategy<Value = Edits> {
    let length = prop_oneof![4 => 0..4usize, 1 => 0..700usize];
    let bytes = length.clone().prop_flat_map(|length| prop::collection::vec(any::<u8>(), length));
    prop::collection::vec((any::<Index>(), length, bytes), 0..4)
}

fn edited(old: &[u8], edits: &Edits) -> Vec<u8> {
    let mut bytes = old.to_vec();
    for (at, length, inserted) in edits {
        let at = at.index(bytes.len() + 1);
        bytes.splice(at..bytes.len().min(at + length), inserted.iter().copied());
    }
    bytes
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn any_chain_of_versions_is_restored_exactly(
        size in 0..3000usize,
        steps in prop::collection::vec((edits(), 0..30usize, 40..1500u64), 1..5),
        block_size in 40..1500u64,
    ) {
        let (scratch, first) = (Scratch::new(), noise(size as u64, size));
        let (mut last, mut layers) = (first.clone(), Vec::new());
        for (edits, percent, block_size) in steps {
            let next = edited(&nudge(&last, block_size, percent), &edits);
            layers.insert(0, scratch.diff(&last, &next, block_size));
            last = next;
        }
        prop_assert_eq!(scratch.apply(&first, layers, block_size).unwrap(), last);
    }

    #[test]
    fn a_damaged_piece_or_base_is_refused_or_shows_in_the_hashes(
        piece_edits in edits(),
        flip in any::<(Index, u8)>(),
        base_edits in edits(),
    ) {
        let (scratch, old) = (Scratch::new(), noise(1, 3001));
        let layer = scratch.diff(&old, &nudge(&old, 2, 10), 4000);
        let mut piece = fs::read(&layer.pieces[0].1).unwrap();
        *flip.0.get_mut(&mut piece) ^= flip.1;
        fs::write(&layer.pieces[0].1, edited(&piece, &piece_edits)).unwrap();
        // `apply` has compared the hashes that the follower goes by with what was written.
        match scratch.apply(&edited(&old, &base_edits), vec![layer], 1000) {
            Ok(written) => prop_assert_eq!(written.len(), old.len()),
            Err(error) => prop_assert_eq!(error.kind, Kind::Damaged),
        }
    }
}

#[test]
fn a_frame_that_unpacks_to_more_than_a_frame_or_points_far_away_is_harmless() {
    let scratch = Scratch::new();
    let layer = |shift: i64, gaps: &[u8]| {
        let piece = [&shift.to_le_bytes()[..], &(gaps.len() as u32).to_le_bytes(), &[0; 8], gaps].concat();
        PatchFiles { size: 100, pieces: vec![(0..100, scratch.put(&piece))] }
    };
    let bomb = zstd::bulk::compress(&vec![255; 4 * MIB as usize], 1).unwrap();
    assert_eq!(scratch.apply(&[1; 100], vec![layer(0, &bomb)], 100).unwrap_err().kind, Kind::Damaged);
    for shift in [i64::MIN, i64::MAX] {
        assert_eq!(
            scratch.apply(&[1; 100], vec![layer(shift, &[]), layer(shift, &[])], 100).unwrap(),
            [0; 100]
        );
    }
}

#[test]
fn one_value_in_a_hundred_costs_under_one_percent_wherever_the_tensors_have_moved() {
    let (scratch, old) = (Scratch::new(), noise(1, 5 * MIB as usize));
    let (new, added) = (nudge(&old, 2, 1), noise(3, 1000));
    assert!(scratch.cost(&old, &new) < 80);
    let before = tensors("step 9", &old);
    assert!(scratch.cost(&before, &tensors("step 10", &new)) < 100);
    assert!(scratch.cost(&before, &tensors("", &[&new[..], &added].concat())) < 100);
    assert!(scratch.cost(&old, &[&added[..], &new].concat()) < 100);
    assert_eq!(scratch.cost(&old, &old), 0);
}

#[test]
fn patches_with_different_shifts_are_read_through_across_frames() {
    let scratch = Scratch::new();
    let mut versions = vec![noise(1, 5 * MIB as usize / 2)];
    for step in 1..4 {
        let last = nudge(&versions[step - 1], step as u64, 1);
        versions.push(if step == 2 { last[333..].to_vec() } else { [&noise(9, 77)[..], &last].concat() });
    }
    let layers = versions.windows(2).rev().map(|pair| scratch.diff(&pair[0], &pair[1], 2 * MIB)).collect();
    assert!(scratch.apply(&versions[0], layers, MIB + 1).unwrap() == versions[3]);
}

#[test]
fn a_sample_tells_weights_from_optimizer_state() {
    let (scratch, old) = (Scratch::new(), noise(1, 4 * MIB as usize));
    let percent = |new: &[u8]| 100 * scratch.pair(&old, new).estimate().unwrap() / new.len() as u64;
    let (weights, state) = (nudge(&old, 2, 1), noise(2, old.len()));
    assert!(percent(&weights) <= 1);
    assert!(percent(&state) >= 99);
    assert!((70..80).contains(&percent(&[&weights[..MIB as usize], &state[MIB as usize..]].concat())));
}
