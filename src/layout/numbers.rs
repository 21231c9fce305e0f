//! What the numbers in a name may count, by the words around them. It knows no trainer, and reads no file.

use std::sync::LazyLock;

use regex::Regex;

use crate::model::name_pattern::{
    EPOCH_WORDS, MODEL_WORDS, PADDED_DIGITS, PART_WORDS, RUN_WORDS, SAVE_WORDS, STEP_WORDS, is_among,
};

const MODEL_EXTENSIONS: [&str; 12] = [
    "pt",
    "pth",
    "ckpt",
    "safetensors",
    "h5",
    "keras",
    "msgpack",
    "onnx",
    "gguf",
    "pdparams",
    "params",
    "nemo",
];
/// Numbered files of these kinds pile up, and a trainer may need every one.
#[rustfmt::skip]
const DATA_WORDS: [&str; 20] = [
    "replay", "buffer", "episodes", "eps", "data", "dataset", "cache", "rollout", "rollouts", "samples", "preds", "predictions",
    "features", "embeddings", "activations", "trajectories", "league", "opponent", "population", "ensemble",
];
/// Files with these words are written by some saves and not by others.
#[rustfmt::skip]
const OCCASIONAL_WORDS: [&str; 14] = [
    "best", "final", "prev", "previous", "old", "bak", "bkp", "backup", "init", "export", "exports", "exported", "merged", "onnx",
];
/// Files with these words report on a save, and no trainer resumes from them.
#[rustfmt::skip]
const REPORT_WORDS: [&str; 20] = [
    "eval", "evals", "evaluation", "evaluations", "metric", "metrics", "result", "results", "score", "scores", "loss", "losses",
    "history", "val", "validation", "summary", "report", "plot", "progress", "readme",
];
const MARKER_WORDS: [&str; 8] =
    ["done", "success", "complete", "completed", "stable", "finished", "committed", "ok"];
const TEMPORARY_WORDS: [&str; 3] = ["tmp", "temp", "partial"];

static DATE: LazyLock<Option<Regex>> = LazyLock::new(|| {
    Regex::new(
        r"20[0-9]{2}-?[01][0-9]-?[0-3][0-9]([-_T/][0-2][0-9][-_:]?[0-5][0-9][-_:]?[0-5][0-9](\.[0-9]{3,})?)?",
    )
    .ok()
});

/// How much the words around a number say, the least first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Meaning {
    /// It is a step only if it is seen to rise.
    Unsaid,
    Save,
    Epoch,
    Step,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct NameNumbers {
    pub meaning: Meaning,
    /// The numbers of that meaning, of which the last that varies is the step.
    pub values: Vec<u64>,
    /// The epoch, where the name has one beside its step.
    pub epoch: Option<u64>,
    /// A last number that may be a rank, a size or a finer count: the 700 of `checkpoint_3_700.pt`.
    pub trailing: Option<u64>,
}

/// The runs of letters in a path, in lower case.
fn words(path: &str) -> impl Iterator<Item = String> {
    path.split(|c: char| !c.is_ascii_alphabetic())
        .filter(|word| !word.is_empty())
        .map(str::to_ascii_lowercase)
}

pub fn has_word(path: &str, among: &[&str]) -> bool {
    words(path).any(|word| among.contains(&word.as_str()))
}

pub fn is_occasional(path: &str) -> bool {
    has_word(path, &OCCASIONAL_WORDS)
}

/// A name such as `model-val_loss=0.3.pt` only quotes a metric.
pub fn is_report(path: &str) -> bool {
    has_word(path, &REPORT_WORDS) && !names_model(path)
}

pub fn is_marker(name: &str) -> bool {
    has_word(name, &MARKER_WORDS)
}

pub fn names_model(path: &str) -> bool {
    let name = path.rsplit('/').next().unwrap_or(path);
    let has_extension =
        name.rsplit_once('.').is_some_and(|(_, extension)| MODEL_EXTENSIONS.contains(&extension));
    has_extension || has_word(name, &MODEL_WORDS) || has_word(name, &SAVE_WORDS)
}

/// Whether the name says that it is a checkpoint, whatever its files are.
pub fn names_save(name: &str) -> bool {
    has_word(name, &SAVE_WORDS) || has_word(name, &["model"])
}

/// Whether the numbered thing at `name` may be a save by itself. `file` is one of its files.
pub fn may_be_save(name: &str, file: &str, meaning: Meaning) -> bool {
    let (folder, last) = name.rsplit_once('/').unwrap_or(("", name));
    let near = format!("{}/{last}", folder.rsplit('/').next().unwrap_or(""));
    let is_data = has_word(&near, &DATA_WORDS) && !names_save(last) || is_report(&near) && !names_model(file);
    let needs_model = meaning == Meaning::Unsaid || has_word(last, &["episode"]);
    !is_data && (!needs_model || names_model(file) || names_model(last))
}

/// The name that a temporary one stands for.
pub fn without_temporary(name: &str) -> Option<String> {
    static TEMPORARY: LazyLock<Option<Regex>> = LazyLock::new(|| {
        let words = TEMPORARY_WORDS.join("|");
        Regex::new(&format!(r"(?i)^[._]?(?:{words})[._-]|[._-](?:{words})([._-][0-9a-f]{{4,}})?($|(\.))"))
            .ok()
    });
    let regex = TEMPORARY.as_ref().filter(|regex| regex.is_match(name))?;
    Some(regex.replace(name, "${3}").into_owned())
}

/// Whether the name is a draft's, or one that Python's `tempfile` has made up.
pub fn looks_temporary(name: &str) -> bool {
    let stem = name.split('.').next().unwrap_or(name);
    without_temporary(name).is_some() || stem.len() == "tmp12345678".len() && stem.starts_with("tmp")
}

/// Whether the name is that of one run among several, such as `seed3`, `lr=0.1` or Ray Tune's `fn_ab12c_00004`.
pub fn names_run(name: &str) -> bool {
    let is_index = |number: &NumberInName| {
        RUN_WORDS.contains(&number.before.as_str()) || number.digits.len() >= PADDED_DIGITS
    };
    let has_value = name.contains('=') && name.contains(|c: char| c.is_ascii_digit());
    has_value || is_dated(name) || split(name).iter().any(is_index)
}

pub fn is_dated(path: &str) -> bool {
    DATE.as_ref().is_some_and(|date| date.is_match(path))
}

/// Whether the two paths differ in nothing but a date and a time.
pub fn differ_by_date(path: &str, other: &str) -> bool {
    path != other
        && DATE.as_ref().is_some_and(|date| date.replace_all(path, "") == date.replace_all(other, ""))
}

/// The deepest folder around the path that is named as one run among several, or else "".
pub fn run_folder(path: &str) -> &str {
    let mut folders = path.rmatch_indices('/').map(|(end, _)| &path[..end]);
    folders.find(|folder| names_run(folder.rsplit('/').next().unwrap_or(folder))).unwrap_or("")
}

/// Whether the name holds nothing but a checkpoint's usual words, and so cannot be that of a run.
pub fn is_plain(name: &str) -> bool {
    let usual = [&STEP_WORDS[..], &EPOCH_WORDS, &SAVE_WORDS, &MODEL_WORDS, &["global", "hf"]];
    words(name).all(|word| usual.iter().any(|words| words.contains(&word.as_str())))
}

pub fn word_before(name: &str, value: u64) -> Option<String> {
    split(name).into_iter().rfind(|number| number.digits.parse() == Ok(value)).map(|number| number.before)
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Class {
    Digit,
    Letter,
    Other,
}

fn class(byte: u8) -> Class {
    match byte {
        b'0'..=b'9' => Class::Digit,
        b'a'..=b'z' | b'A'..=b'Z' => Class::Letter,
        _ => Class::Other,
    }
}

struct NumberInName<'a> {
    digits: &'a str,
    before: String,
    /// The word after it, unless that has a number of its own.
    after: String,
    /// It follows a word with nothing in between, as in `resnet50`.
    is_joined: bool,
}

fn split(name: &str) -> Vec<NumberInName<'_>> {
    let runs: Vec<_> = name
        .as_bytes()
        .chunk_by(|a, b| class(*a) == class(*b))
        .filter_map(|run| str::from_utf8(run).ok())
        .collect();
    let at = |index: Option<usize>, wanted: Class| {
        index
            .and_then(|index| runs.get(index))
            .copied()
            .filter(|run| run.bytes().next().map(class) == Some(wanted))
    };
    let mut numbers = Vec::new();
    for (index, digits) in
        runs.iter().enumerate().filter(|(index, _)| at(Some(*index), Class::Digit).is_some())
    {
        let near = |distance: isize, wanted| at(index.checked_add_signed(distance), wanted);
        let word = |way: isize| {
            near(way, Class::Letter)
                .map(|word| (word, way))
                .or(near(2 * way, Class::Letter).map(|word| (word, 2 * way)))
        };
        let (before, after) = (word(-1), word(1));
        let has_own_number =
            |distance| near(distance + 1, Class::Digit).or(near(distance + 2, Class::Digit)).is_some();
        let after = after.filter(|(word, distance)| *word == "of" || !has_own_number(*distance));
        let lower =
            |word: Option<(&str, isize)>| word.map(|(word, _)| word.to_ascii_lowercase()).unwrap_or_default();
        let is_decimal =
            |way: isize| near(way, Class::Other) == Some(".") && near(2 * way, Class::Digit).is_some();
        let is_fraction = is_decimal(-1) || is_decimal(1);
        let before = lower(before);
        if !is_fraction || RUN_WORDS.contains(&before.as_str()) {
            numbers.push(NumberInName {
                digits,
                before,
                after: lower(after),
                is_joined: near(-1, Class::Letter).is_some(),
            });
        }
    }
    numbers
}

fn meaning(number: &NumberInName, name: &str, folder: &str) -> Option<Meaning> {
    let (before, after) = (number.before.as_str(), number.after.as_str());
    let is_in_saves = before.is_empty() && has_word(folder.rsplit('/').next().unwrap_or(""), &SAVE_WORDS);
    match () {
        () if PART_WORDS.contains(&before) || RUN_WORDS.contains(&before) || after == "of" => None,
        () if is_among(before, &STEP_WORDS) || ["steps", "iters", "step"].contains(&after) => {
            Some(Meaning::Step)
        }
        () if is_among(before, &EPOCH_WORDS) || ["epochs", "epoch"].contains(&after) => Some(Meaning::Epoch),
        () if is_among(before, &SAVE_WORDS) || is_in_saves && name == number.digits => Some(Meaning::Save),
        // A short one is a part of a name, as in `resnet50`.
        () if number.is_joined && !MODEL_WORDS.contains(&before) && number.digits.len() < PADDED_DIGITS => {
            None
        }
        () => Some(Meaning::Unsaid),
    }
}

/// `None` if no number in the name can be a step.
pub fn read(folder: &str, name: &str) -> Option<NameNumbers> {
    if !name.contains(|c: char| c.is_ascii_digit()) {
        return None;
    }
    let date = DATE.as_ref().and_then(|date| date.find(name));
    // Hydra puts the time of day in a folder inside that of the date.
    let with_day = || format!("{}/{name}", folder.rsplit('/').next().unwrap_or(folder));
    let is_whole_date = |path: String| DATE.as_ref().is_some_and(|date| date.replace(&path, "").is_empty());
    if name.len() == "12-00-00".len() && is_whole_date(with_day()) {
        return None;
    }
    let undated = date.map_or(name.to_owned(), |date| name.replacen(date.as_str(), "", 1));
    let numbers = split(&undated);
    let meant =
        |number: &NumberInName| Some((meaning(number, name, folder)?, number.digits.parse::<u64>().ok()?));
    let meant: Vec<_> = numbers.iter().filter_map(meant).collect();
    let most = meant.iter().map(|(meaning, _)| *meaning).max();
    if let Some(date) = date.filter(|_| most <= Some(Meaning::Unsaid)) {
        let digits: String = date.as_str().chars().filter(char::is_ascii_digit).collect();
        let values = vec![format!("{digits:0<14.14}").parse().ok()?];
        return has_word(name, &SAVE_WORDS).then_some(NameNumbers {
            meaning: Meaning::Save,
            values,
            epoch: None,
            trailing: None,
        });
    }
    let meaning = most
        .filter(|most| *most > Meaning::Unsaid || !names_run(name) || name.contains('.') || is_plain(name))?;
    let of = |wanted: Meaning| {
        meant.iter().filter(move |(meaning, _)| *meaning == wanted).map(|(_, value)| *value)
    };
    let epoch = of(Meaning::Epoch).next().filter(|_| meaning == Meaning::Step);
    let last = numbers.last().filter(|last| {
        ["", "batch"].contains(&last.before.as_str()) && numbers.len() > 1 && meaning > Meaning::Unsaid
    });
    let trailing = last.and_then(|last| last.digits.parse().ok());
    Some(NameNumbers { meaning, values: of(meaning).collect(), epoch, trailing })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_step_is_told_by_its_word() {
        for (name, meaning, step) in [
            ("ep0-ba100", Meaning::Step, 100),
            ("epoch_3_step_1200", Meaning::Step, 1200),
            ("globalStep7_hf", Meaning::Step, 7),
            ("rl_model_500_steps.zip", Meaning::Step, 500),
            ("model-epoch07-val_loss0.45.pt", Meaning::Epoch, 7),
            ("fold2_epoch3.pt", Meaning::Epoch, 3),
            ("ckpt_100_rank3.pt", Meaning::Save, 100),
            ("checkpoint_2026-01-02_03-04-05.123456", Meaning::Save, 20_260_102_030_405),
            ("model_9.pt", Meaning::Unsaid, 9),
        ] {
            let numbers = read("", name).unwrap();
            assert_eq!((numbers.meaning, numbers.values), (meaning, vec![step]), "{name}");
        }
    }

    #[test]
    fn folds_seeds_ranks_shards_and_sizes_are_no_steps() {
        let names = "model_fold1.pt seed_42 rank0.pt model-00001-of-00003.safetensors shard_7.bin resnet50.pt lr0.001 \
                     layer_3.pt 2026-01-02_03-04-05 train_fn_ab12c_00004 version_1 model_v2.pt";
        names.split(' ').for_each(|name| assert_eq!(read("", name), None, "{name}"));
    }

    #[test]
    fn a_draft_stands_for_its_final_name() {
        for draft in ["tmp_step_5.pt", "step_5.pt.tmp", "step_5.tmp.pt", "step_5-tmp.pt", ".tmp-step_5.pt"] {
            assert_eq!(without_temporary(draft).as_deref(), Some("step_5.pt"), "{draft}");
        }
        assert_eq!(["template_5.pt", "run_temp0.7"].map(without_temporary), [None, None]);
    }
}
