//! Tells apart the runs of one known trainer in one folder, such as `dqn_500_steps.zip` and `ppo_500_steps.zip`. One run
//! may save under several names, so a new name begins another run only if its step does not follow on from the save before.
//! A name stays with the run that it was first given to.

use std::cmp::Ordering;
use std::collections::{BTreeMap, BTreeSet};

use super::tree::Tree;
use super::{names, numbers};
use crate::disk::ledger::Ledger;
use crate::model::name_pattern::pattern;
use crate::model::series_id::{line_of, without_version};

/// `None` for the first run in a folder. A later one is known by the folder and name pattern of its first save.
pub type Run = Option<String>;

/// Lightning and NeMo add these to a name for one save only.
const PASSING_WORDS: [&str; 2] = ["v", "last"];
/// These say why a save was made.
#[rustfmt::skip]
const REASON_WORDS: [&str; 11] = ["latest", "top", "periodic", "regular", "interval", "train", "val", "valid", "test", "loss", "acc"];

/// What the files of a checkpoint show.
pub struct Sighting<'a> {
    /// Its name within the folder, unless that says nothing of the run.
    pub name: Option<&'a str>,
    pub step: Option<u64>,
    pub begun_ns: i64,
}

/// A name without what changes from one save to the next.
struct Label {
    words: Vec<String>,
    /// How many numbers it has. The runs of one script have as many.
    numbers: usize,
}

impl Label {
    /// `None` for a name that any run may have, such as `last-v1.ckpt` or `best-epoch=3.ckpt`.
    fn of(name: &str) -> Option<Self> {
        let pattern = pattern(names::split(name).1);
        let pattern = names::stem(&pattern).replace("=nan", "=#.#").replace("=-#", "=#");
        // The key of a number, as in `mean_dice=0.9`, is left out with it. The first may be joined to the run's name.
        let without_key = |(index, text)| match str::strip_suffix(text, "=#") {
            Some(keyed) => {
                keyed.trim_end_matches(|c: char| c.is_alphanumeric() || c == '#' || c == '_' && index > 0)
            }
            None => text,
        };
        let texts = pattern.split_inclusive("=#").enumerate().map(without_key);
        let words = texts.flat_map(|text| text.split(|c: char| !c.is_alphanumeric()));
        let words = words.filter(|word| !word.is_empty() && !PASSING_WORDS.contains(word));
        let label = Self { words: words.map(Into::into).collect(), numbers: pattern.matches('#').count() };
        let is_common = numbers::is_occasional(&pattern) && label.run_words().is_empty();
        (label.numbers > 0 && !pattern.starts_with("last-v") && !is_common).then_some(label)
    }

    /// The words that may name the run.
    fn run_words(&self) -> BTreeSet<&String> {
        let is_usual = |word: &&String| {
            word.bytes().all(|byte| byte.is_ascii_alphabetic())
                && (numbers::is_plain(word)
                    || numbers::is_occasional(word)
                    || REASON_WORDS.contains(&word.as_str()))
        };
        self.words.iter().filter(|word| !is_usual(word)).collect()
    }

    fn is_of_same_sweep(&self, other: &Self) -> bool {
        let (own, others) = (self.run_words(), other.run_words());
        self.numbers == other.numbers && !own.is_empty() && !others.is_empty() && own != others
    }

    /// A second callback has the run's name too, and may add a word to it.
    fn is_of_same_run(&self, other: &Self) -> bool {
        let (own, others) = (self.run_words(), other.run_words());
        !own.is_disjoint(&others)
            && (own.is_subset(&others) || others.is_subset(&own))
            && !self.is_of_same_sweep(other)
    }
}

/// Whether the two names differ as those of two runs of one script do.
pub fn are_of_one_sweep(name: &str, other: &str) -> bool {
    Label::of(name).zip(Label::of(other)).is_some_and(|(own, other)| own.is_of_same_sweep(&other))
}

/// The run of each name so far, by layout and folder.
#[derive(Default)]
pub struct KnownRuns(BTreeMap<(String, String), RunsInFolder>);

#[derive(Default)]
struct RunsInFolder {
    by_words: BTreeMap<Vec<String>, Run>,
    labels: BTreeMap<Run, Vec<Label>>,
    /// The latest save of any survey, which rotation may have taken by the time that the next is seen.
    latest: Option<PlacedSave>,
}

#[derive(Clone, Default)]
struct PlacedSave {
    run: Run,
    step: Option<u64>,
    begun_ns: i64,
}

impl RunsInFolder {
    fn note(&mut self, label: Label, run: &Run) {
        if !self.by_words.contains_key(&label.words) {
            self.by_words.insert(label.words.clone(), run.clone());
            self.labels.entry(run.clone()).or_default().push(label);
        }
    }

    fn run_of(&mut self, name: &str, step: u64, before: &PlacedSave) -> Option<Run> {
        let (label, last) = (Label::of(name)?, &before.run);
        let of_same_name = || {
            let mut runs = self.labels.iter();
            Some(runs.find(|(_, labels)| labels.iter().any(|own| own.is_of_same_run(&label)))?.0)
        };
        let begins_run = || match before.step.map(|reached| step.cmp(&reached)) {
            Some(Ordering::Greater) => false,
            // With no name of its own, it is a job that did not resume.
            Some(Ordering::Less) => !label.run_words().is_empty(),
            _ => self.labels.get(last).into_iter().flatten().any(|own| own.is_of_same_sweep(&label)),
        };
        let known = self.by_words.get(&label.words).or_else(of_same_name).cloned();
        let run = known.unwrap_or_else(|| if begins_run() { Some(line_of(name)) } else { last.clone() });
        self.note(label, &run);
        Some(run)
    }
}

impl KnownRuns {
    fn folder(&mut self, layout: &str, folder: &str) -> &mut RunsInFolder {
        self.0.entry((layout.into(), without_version(folder).into())).or_default()
    }

    pub fn note_commit(&mut self, layout: &str, name: &str, run: &Run) {
        if let Some(label) = Label::of(name) {
            self.folder(layout, names::split(name).0).note(label, run);
        }
    }
}

/// Sorts the checkpoints of one folder into runs, and keeps their order.
pub fn split<T>(
    known: &mut KnownRuns,
    (ledger, tree): (&Ledger, &dyn Tree),
    (layout, folder): (&str, &str),
    all: Vec<T>,
    sight: impl Fn(&T) -> Sighting<'_>,
) -> BTreeMap<Run, Vec<T>> {
    let mut by_time: Vec<_> = all.iter().map(sight).enumerate().collect();
    by_time.sort_by_key(|(_, sighting)| sighting.begun_ns);
    let is_here = |name| without_version(names::split(name).0) == without_version(folder);
    for held in ledger.held.iter().filter(|held| held.layout == layout && is_here(&held.name)) {
        known.note_commit(layout, &held.name, &held.habits.continues);
    }
    let (seen, mut runs, mut before) =
        (known.folder(layout, folder), vec![None; all.len()], PlacedSave::default());
    for (index, Sighting { name, step, begun_ns }) in by_time {
        before = seen.latest.clone().filter(|latest| latest.begun_ns <= begun_ns).unwrap_or(before);
        if let Some((name, step)) = name.zip(step)
            && let Some(run) = seen.run_of(&names::join(folder, name), step, &before)
        {
            // The times in a bucket are those of the uploads, and show no order of the saves.
            before = PlacedSave { run, step: Some(step).filter(|_| tree.is_local()), begun_ns };
            if seen.latest.as_ref().is_none_or(|latest| latest.begun_ns <= begun_ns) {
                seen.latest = Some(before.clone());
            }
        }
        runs[index].clone_from(&before.run);
    }
    let mut split = BTreeMap::<_, Vec<_>>::new();
    all.into_iter().zip(runs).for_each(|(one, run)| split.entry(run).or_default().push(one));
    split
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_new_name_is_another_run_if_it_names_one_and_its_step_does_not_follow_on() {
        for (first, second, step, is_apart) in [
            ("dqn_500_steps.zip", "ppo_500_steps.zip", 500, true),
            ("ppo_gamma0.99_500_steps.zip", "ppo_gamma0.95_500_steps.zip", 500, true),
            ("resnet18-epoch=0-step=500.ckpt", "resnet50-epoch=0-step=500.ckpt", 500, true),
            ("fold0-best-epoch=4.ckpt", "fold1-best-epoch=0.ckpt", 100, true),
            ("epoch=0-step=500-arch=vit.ckpt", "epoch=0-step=500-arch=mlp.ckpt", 500, true),
            ("猫-000500-state", "犬-000500-state", 500, true),
            ("epoch=4-step=500.ckpt", "tuned-epoch=0-step=100.ckpt", 100, true),
            // These are one run.
            ("model_step500", "optimizer_step500", 500, false),
            ("llama_step_500", "preempt_step_550", 550, false),
            ("ppo_job71_500_steps.zip", "ppo_job72_600_steps.zip", 600, false),
            ("epoch=4-lr=0.003.ckpt", "epoch=5-lr=0.002.ckpt", 600, false),
            ("vit-epoch=4-step=500.ckpt", "vit-periodic-epoch=4-step=500.ckpt", 500, false),
            ("unet-epoch=4-dice=0.9.ckpt", "hourly-step=500.ckpt", 500, false),
            ("epoch=4-mean_dice=0.9.ckpt", "epoch=4-max_iou=0.8.ckpt", 500, false),
            // These are jobs that did not resume.
            ("step=500.ckpt", "epoch=0-val_loss=0.8.ckpt", 100, false),
            ("vit-step=500.ckpt", "vit-early-epoch=0-step=100.ckpt", 100, false),
            ("vit-epoch=4-step=500.ckpt", "vit-epoch=0-step=100-v1.ckpt", 100, false),
            ("gpt--val_dice=0.9-step=500.ckpt", "gpt--val_dice=nan-step=100-last.ckpt", 100, false),
        ] {
            let mut folder = RunsInFolder::default();
            assert_eq!(folder.run_of(first, 500, &PlacedSave::default()), Some(None));
            let run = folder
                .run_of(second, step, &PlacedSave { step: Some(500), ..PlacedSave::default() })
                .unwrap();
            assert_eq!(run.is_some(), is_apart, "{second}");
        }
    }

    #[test]
    fn a_second_callback_joins_its_own_run_whichever_saved_last() {
        let mut folder = RunsInFolder::default();
        let mut run_of = |name, step, last: &Run, reached| {
            folder.run_of(name, step, &PlacedSave { run: last.clone(), step: reached, begun_ns: 0 }).unwrap()
        };
        let first = run_of("vit-periodic-step=7.ckpt", 7, &None, None);
        let second = run_of("mlp-periodic-step=7.ckpt", 7, &first, Some(7));
        assert_ne!(first, second);
        assert_eq!(run_of("vit-epoch=0-dice=0.5.ckpt", 10, &second, Some(7)), first);
        assert_eq!(run_of("mlp-epoch=0-dice=0.5.ckpt", 10, &first, Some(10)), second);
    }
}
