//! Trainers that no description knows, drawn from a seed, under the default settings. Each dies several times, and the
//! checker knows which of its saves were whole.

mod life;
mod run_state;
mod safety;
mod script;
mod truth;

use super::world::Outcome;

#[test]
fn no_generated_trainer_resumes_from_a_torn_or_mixed_save() {
    super::run_all(|seed| life::run(seed, 1), 150, truth::EVENTS);
}

#[test]
fn a_restore_is_the_run_at_one_save_and_loses_nothing_that_was_called_safe() {
    super::run_all(life::run_with_run_files, 100, &[run_state::EVENTS, safety::EVENTS].concat());
}

/// In these a cursor follows a closing note or a link, a pointer comes early, a file proves to be state only after its first
/// commit, an export would take the lead, numbered saves pass for a snapshot at first, or a restart finds half a rotation.
#[test]
fn so_is_one_at_a_rare_timing() {
    let seeds = [
        233, 458, 667, 797, 1047, 1178, 1266, 1307, 1375, 1884, 2196, 2287, 2307, 2362, 2528, 2649, 2711,
        3148, 3511, 3556, 3699, 4166, 6869, 6941, 7818, 8301, 8376, 9070, 9805, 1480, 2356, 4044, 4374, 5264,
        5958, 7261, 8160, 2_003_515, 2_004_541, 8880,
    ];
    assert_eq!(seeds.map(|seed| life::run_with_run_files(seed).violation), seeds.map(|_| None));
}

/// Each has a draft, a pointer, a note or an export that only a rare timing leaves between two saves.
#[test]
fn nor_does_one_that_is_seen_at_an_unlucky_moment() {
    for seed in [
        2394, 5691, 6713, 8101, 9006, 9404, 9987, 101_715, 101_736, 103_369, 200_590, 202_748, 206_609,
        207_407, 300_211, 300_504, 602_581, 802_330, 806_958, 809_181, 809_910, 900_456, 908_299, 1_002_583,
        1_003_232, 1_200_839, 1_201_799, 1_203_869,
    ] {
        assert_eq!(life::run(seed, 1).violation, None, "seed {seed}");
    }
}

/// In these a first save ends after its opening note, an export takes a key of the newest commit, the lead moves, or a
/// node holds the files of another rank than before.
#[test]
fn nor_do_several_nodes_at_such_a_moment() {
    for seed in [
        534, 551, 1408, 1514, 200_215, 201_952, 200_235, 200_401, 200_526, 200_741, 201_073, 201_177,
        201_195, 400_853, 501_185, 600_402, 800_094, 800_141, 801_468, 803_836,
    ] {
        assert_eq!(life::run(seed, nodes_for(seed)).violation, None, "seed {seed}");
    }
}

fn nodes_for(seed: u64) -> u32 {
    2 + u32::from(seed % 4 == 3)
}

#[test]
fn nor_does_one_that_saves_on_several_nodes() {
    let events: Vec<_> =
        truth::EVENTS.iter().copied().filter(|event| !event.ends_with("clean end")).collect();
    super::run_all(|seed| life::run(seed, nodes_for(seed)), 60, &events);
}

/// Few schedules have a first save that all nodes end cleanly, so this one is chosen for it.
#[test]
fn a_clean_end_on_several_nodes_confirms_a_first_save() {
    let Outcome { violation, tally, .. } = life::run(48, nodes_for(48));
    assert_eq!((violation, tally.get("confirmed by clean end")), (None, Some(&1)));
}
