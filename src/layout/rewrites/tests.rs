//! Seeded trainers whose writes are looked at, or missed, at random.

use super::*;
use crate::layout::writes::ToldWrites;
use crate::model::node::NodeKind;

/// A trainer that writes each file in place. A file's size is the number of its save.
#[derive(Default)]
struct WatchedTrainer {
    files: BTreeMap<&'static str, Node>,
    now_ns: i64,
    open: Option<&'static str>,
    closed: Vec<&'static str>,
    rewrites: Rewrites,
}

impl WatchedTrainer {
    fn write(&mut self, name: &'static str, save: u64, writes_to_a_look: u8, random: &mut fastrand::Rng) {
        let is_new_save = self.files.values().all(|node| node.stamp.size < save);
        self.now_ns += random.i64(if is_new_save { 500..600 } else { 1..100 }) * 1_000_000;
        let stamp = Stamp { inode: 1, size: save, mtime_ns: self.now_ns, ctime_ns: self.now_ns };
        let mut is_seen = || random.u8(..writes_to_a_look) == 0;
        self.files.insert(name, Node::new(RelPath::new(name).unwrap(), NodeKind::File, 0, stamp));
        self.open = Some(name);
        is_seen().then(|| self.look());
        self.closed.extend(self.open.take());
        is_seen().then(|| self.look());
    }

    /// Returns the number of files in the latest save, which must all be of one.
    fn look(&mut self) -> usize {
        let news = self.files.iter().filter(|(_, node)| self.rewrites.is_news(node));
        let writes = news.map(|(name, node)| {
            let (is_open, place) = (self.open == Some(name), self.closed.len() as u64);
            let ended =
                (self.rewrites.place_of(&node.path)..place).filter(|at| self.closed[*at as usize] == *name);
            FileWrite {
                node,
                is_weights: true,
                step: None,
                wholeness: if is_open { Wholeness::UnderWay } else { Wholeness::Checked },
                is_watched: true,
                was_committed: false,
                committed_ns: None,
                told: ToldWrites { is_open, place, ended: Some(ended.collect()) },
            }
        });
        let writes: Vec<_> = writes.collect();
        self.rewrites.note_commits(|_, _| false);
        self.rewrites.note(writes, &self.files.values().map(|node| &node.path).collect());
        let weights = || self.rewrites.weights.values();
        let saves: BTreeSet<_> = weights().map(|written| written.stamp.size).collect();
        assert!(
            saves.len() == 1 || weights().any(|written| written.may_be_ahead),
            "saves {saves:?} pass for one"
        );
        self.rewrites.weights.len()
    }
}

#[test]
fn however_many_writes_a_look_misses_it_finds_the_files_of_one_save() {
    for seed in 0..2000 {
        let (mut random, mut trainer) = (fastrand::Rng::with_seed(seed), WatchedTrainer::default());
        let names = &["model.pt", "optimizer.pt", "critic.pt", "actor.pt"][..random.usize(2..=4)];
        let writes_to_a_look = random.u8(1..12);
        println!("seed {seed}");
        for (save, name) in (1..=6).flat_map(|save| names.iter().map(move |name| (save, name))) {
            trainer.write(name, save, writes_to_a_look, &mut random);
        }
        assert_eq!(trainer.look(), names.len());
        let is_short = |save: &Makeup| save.is_whole && save.files() < names.len() as u64;
        assert!(!trainer.rewrites.before.iter().any(is_short), "a part of a save is learned as a whole one");
    }
}

#[test]
fn a_file_may_be_opened_once_more_anywhere_in_each_save() {
    for seed in 0..2000 {
        let (mut random, mut trainer) = (fastrand::Rng::with_seed(seed), WatchedTrainer::default());
        let names = ["model.pt", "optimizer.pt", "critic.pt"];
        let (reopened, turn) = (names[random.usize(..3)], random.usize(..=3));
        println!("seed {seed}");
        for save in 1..=4 {
            for index in 0..=names.len() {
                trainer.closed.extend((index == turn).then_some(reopened));
                names.get(index).inspect(|name| trainer.write(name, save, 6, &mut random));
            }
            assert_eq!(trainer.look(), names.len());
        }
        assert!(trainer.rewrites.before.iter().all(|save| save.is_whole && save.files() == 3));
    }
}

#[test]
fn ranks_may_finish_in_any_order_and_between_any_two_looks() {
    for seed in 0..500 {
        let (mut random, mut trainer) = (fastrand::Rng::with_seed(seed), WatchedTrainer::default());
        let mut names = ["rng_0.pt", "rng_1.pt", "snapshot.pt"];
        println!("seed {seed}");
        for save in 1..=4 {
            random.shuffle(&mut names);
            names.iter().for_each(|name| trainer.write(name, save, 4, &mut random));
            assert_eq!(trainer.look(), names.len());
        }
    }
}
