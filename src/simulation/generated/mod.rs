//! Trainers that no description knows, drawn from a seed, under the default settings. Each dies several times, and the
//! checker knows which of its saves were whole.

mod life;
mod script;
mod truth;

#[test]
fn no_generated_trainer_resumes_from_a_torn_or_mixed_save() {
    super::run_all(|seed| life::run(seed, 1), 150, truth::EVENTS);
}

/// Each has a draft or a pointer that only a rare timing leaves between two saves.
#[test]
fn nor_does_one_that_is_seen_at_an_unlucky_moment() {
    for seed in [5691, 6713, 8101, 9006, 9404, 9987, 101_715, 101_736, 103_369] {
        assert_eq!(life::run(seed, 1).violation, None, "seed {seed}");
    }
}

#[test]
fn nor_does_one_that_saves_on_several_nodes() {
    // Fewer than one schedule in a hundred has a first save that all nodes end cleanly, so this one is chosen for it.
    let clean_end = life::run(81, 2);
    assert_eq!((clean_end.violation, clean_end.tally.get("confirmed by clean end")), (None, Some(&1)));
    let events: Vec<_> =
        truth::EVENTS.iter().copied().filter(|event| !event.ends_with("clean end")).collect();
    super::run_all(|seed| life::run(seed, 2 + u32::from(seed % 4 == 3)), 60, &events);
}
