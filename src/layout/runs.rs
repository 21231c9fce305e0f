//! Tells apart the runs of one known trainer in one folder, such as `dqn_500_steps.zip` and `ppo_500_steps.zip`. One run
//! may save under several names, so a new name begins another only if it differs as a run's name does, or its step has
//! gone back. A name stays with the run that it was first given to.

use std::collections::{BTreeMap, BTreeSet};

use super::context::SurveyContext;
use super::{names, numbers};
use crate::model::name_pattern::pattern;
use crate::model::series_id::{line_of, without_version};

/// `None` for the first in a folder. Any other is called by the line that it began with, which its commits continue.
pub type Run = Option<String>;

/// Lightning and NeMo add these to a name for one save only.
const PASSING_WORDS: [&str; 2] = ["v", "last"];
/// These say why a save was made.
const REASON_WORDS: [&str; 8] = ["latest", "top", "periodic", "regular", "interval", "val", "loss", "acc"];

/// What the files of a checkpoint show.
pub struct Sighting<'a> {
    /// The last name, unless it says nothing of the run.
    pub name: Option<&'a str>,
    pub step: Option<u64>,
    pub begun_ns: i64,
}

/// A name without what changes from one save to the next.
struct Label {
    words: Vec<String>,
    numbers: usize,
}

impl Label {
    /// The key of a number, as in `val_dice=0.9`, is left out with it.
    fn of(name: &str) -> Self {
        let pattern =
            names::stem(&pattern(names::split(name).1)).replace("=nan", "=#.#").replace("=-#", "=#");
        let texts = pattern.split_inclusive("=#").map(|text| match text.strip_suffix("=#") {
            Some(keyed) => keyed.trim_end_matches(|c: char| c.is_alphanumeric() || c == '#'),
            None => text,
        });
        let words = texts.flat_map(|text| text.split(|c: char| !c.is_alphanumeric()));
        let words = words.filter(|word| !word.is_empty() && !PASSING_WORDS.contains(word));
        Self { words: words.map(Into::into).collect(), numbers: pattern.matches('#').count() }
    }

    fn own_words(&self) -> BTreeSet<&String> {
        let is_usual = |word: &&String| {
            word.bytes().all(|byte| byte.is_ascii_alphabetic())
                && (numbers::is_plain(word) || REASON_WORDS.contains(&word.as_str()))
        };
        self.words.iter().filter(|word| !is_usual(word)).collect()
    }

    /// A second callback may add a word to the run's name, and then has other numbers too.
    fn is_of_other_run(&self, other: &Self) -> bool {
        let (own, others) = (self.own_words(), other.own_words());
        let adds_word = self.numbers != other.numbers && (own.is_subset(&others) || others.is_subset(&own));
        !own.is_empty() && !others.is_empty() && own != others && !adds_word
    }
}

/// Whether the two are named like the saves of two runs.
pub fn are_of_one_sweep(name: &str, other: &str) -> bool {
    Label::of(name).is_of_other_run(&Label::of(other))
}

/// The run of each name so far, by layout and folder.
#[derive(Default)]
pub struct KnownRuns(BTreeMap<(String, String), Folder>);

#[derive(Default)]
struct Folder {
    by_words: BTreeMap<Vec<String>, Run>,
    labels: BTreeMap<Run, Vec<Label>>,
}

impl Folder {
    fn note(&mut self, label: Label, run: &Run) {
        if !self.by_words.contains_key(&label.words) {
            self.by_words.insert(label.words.clone(), run.clone());
            self.labels.entry(run.clone()).or_default().push(label);
        }
    }

    /// `last` is the run of the save before this one, and the step that it had reached.
    fn run_of(&mut self, name: &str, step: u64, (last, reached): &(Run, Option<u64>)) -> Run {
        let label = Label::of(name);
        let run = self.by_words.get(&label.words).cloned().unwrap_or_else(|| {
            let fits = |(run, labels): &(&Run, &Vec<Label>)| {
                !labels.iter().any(|own| own.is_of_other_run(&label))
                    && (*run != last || Some(step) >= *reached)
            };
            let is_namesake = |(_, labels): &(&Run, &Vec<Label>)| {
                labels.iter().any(|own| !own.own_words().is_disjoint(&label.own_words()))
            };
            let before = (last, self.labels.get(last).unwrap_or(const { &Vec::new() }));
            let joined = self.labels.iter().filter(is_namesake).chain([before]).find(fits);
            joined.map_or_else(|| Some(line_of(name)), |(run, _)| run.clone())
        });
        self.note(label, &run);
        run
    }
}

impl KnownRuns {
    fn folder(&mut self, layout: &str, folder: &str) -> &mut Folder {
        self.0.entry((layout.into(), without_version(folder).into())).or_default()
    }

    pub fn note_commit(&mut self, layout: &str, name: &str, run: &Run) {
        if is_telling(name) {
            self.folder(layout, names::split(name).0).note(Label::of(name), run);
        }
    }
}

/// The best of any run may be called `best-epoch=3.ckpt`.
fn is_telling(name: &str) -> bool {
    let last = names::split(name).1;
    last.contains(|c: char| c.is_ascii_digit())
        && !last.starts_with("last-v")
        && !numbers::is_occasional(last)
}

/// Sorts the checkpoints of one folder into runs, and keeps their order.
pub fn split<T>(
    context: SurveyContext,
    (layout, folder): (&str, &str),
    all: Vec<T>,
    sight: impl Fn(&T) -> Sighting<'_>,
) -> BTreeMap<Run, Vec<T>> {
    let mut by_time: Vec<_> = all.iter().map(sight).enumerate().collect();
    by_time.sort_by_key(|(_, sighting)| sighting.begun_ns);
    let known = &mut context.memory.lock().runs;
    let is_here = |name| without_version(names::split(name).0) == without_version(folder);
    for held in context.ledger.held.iter().filter(|held| held.layout == layout && is_here(&held.name)) {
        known.note_commit(layout, &held.name, &held.habits.continues);
    }
    let (mut runs, mut last) = (vec![None; all.len()], (None, None));
    for (index, Sighting { name, step, .. }) in by_time {
        if let Some((name, step)) = name.filter(|name| is_telling(name)).zip(step) {
            // The times in a bucket are those of the uploads.
            let reached = Some(step).filter(|_| context.tree.is_local());
            last = (known.folder(layout, folder).run_of(&names::join(folder, name), step, &last), reached);
        }
        runs[index].clone_from(&last.0);
    }
    let mut split = BTreeMap::<_, Vec<_>>::new();
    all.into_iter().zip(runs).for_each(|(one, run)| split.entry(run).or_default().push(one));
    split
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_new_name_is_another_run_if_it_is_named_like_one_or_its_step_has_gone_back() {
        for (first, second, step, is_apart) in [
            ("dqn_500_steps.zip", "ppo_500_steps.zip", 500, true),
            ("ppo_lr0.001_500_steps.zip", "ppo_lr0.003_500_steps.zip", 500, true),
            ("resnet18-epoch=0-step=500.ckpt", "resnet50-epoch=0-step=500.ckpt", 500, true),
            ("epoch=0-step=500-arch=vit.ckpt", "epoch=0-step=500-arch=mlp.ckpt", 500, true),
            ("猫-000500-state", "犬-000500-state", 500, true),
            ("vit-epoch=4-dice=0.9.ckpt", "mlp-step=510.ckpt", 510, true),
            ("actor_500", "critic_100", 100, true),
            ("epoch=4-step=500.ckpt", "tuned-epoch=0-step=100.ckpt", 100, true),
            ("model_step500", "optimizer_step500", 500, false),
            ("vit-epoch=4-step=500.ckpt", "vit-periodic-epoch=4-step=500.ckpt", 500, false),
            ("vit-epoch=4-dice=0.9.ckpt", "vit-hourly-step=510.ckpt", 510, false),
            ("epoch=4-dice=0.9.ckpt", "epoch=4-iou=0.8.ckpt", 500, false),
            // These are jobs that did not resume.
            ("vit-epoch=4-step=500.ckpt", "vit-epoch=0-step=100-v1.ckpt", 100, false),
            ("gpt--val_dice=0.9-step=500.ckpt", "gpt--val_dice=nan-step=100-last.ckpt", 100, false),
        ] {
            let mut folder = Folder::default();
            assert_eq!(folder.run_of(first, 500, &(None, None)), None);
            assert_eq!(folder.run_of(second, step, &(None, Some(500))).is_some(), is_apart, "{second}");
        }
    }

    #[test]
    fn a_second_callback_joins_its_own_run_whichever_saved_last() {
        let mut folder = Folder::default();
        let first = folder.run_of("vit-periodic-step=7.ckpt", 7, &(None, None));
        let second = folder.run_of("mlp-periodic-step=7.ckpt", 7, &(first.clone(), Some(7)));
        assert_ne!(first, second);
        assert_eq!(folder.run_of("vit-epoch=0-dice=0.5.ckpt", 10, &(second.clone(), Some(7))), first);
        assert_eq!(folder.run_of("mlp-epoch=0-dice=0.5.ckpt", 8, &(first, Some(10))), second);
    }
}
