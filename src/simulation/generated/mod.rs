//! Trainers that no description knows, drawn from a seed, under the default settings. Each dies several times, and the
//! checker knows which of its saves were whole.

mod life;
mod script;
mod truth;

#[test]
fn no_generated_trainer_resumes_from_a_torn_or_mixed_save() {
    super::run_all(life::run, 150, truth::EVENTS);
}
