//! The pattern of a name: what all the saves of one run have in common. It leaves out the numbers that change from one
//! save to the next, and keeps those that tell runs apart. The pattern of a pattern is the same pattern.

pub const STEP_WORDS: [&str; 10] =
    ["step", "steps", "iter", "iters", "iteration", "itr", "update", "updates", "it", "ba"];
pub const EPOCH_WORDS: [&str; 4] = ["epoch", "epochs", "round", "episode"];
pub const SAVE_WORDS: [&str; 8] =
    ["checkpoint", "checkpoints", "ckpt", "ckpts", "chkpt", "chk", "snapshot", "ep"];
/// A number after one of these tells the parts of one save apart, or is a size.
#[rustfmt::skip]
pub const PART_WORDS: [&str; 38] = [
    "rank", "r", "shard", "part", "of", "layer", "layers", "expert", "worker", "gpu", "node", "host", "device", "proc", "process",
    "replica", "tp", "pp", "dp", "mp", "split", "chunk", "block", "stage", "member", "client", "task", "env", "slot", "size", "dim",
    "top", "k", "v", "fp", "bf", "int", "batch",
];
#[rustfmt::skip]
pub const MODEL_WORDS: [&str; 19] = [
    "model", "weights", "params", "policy", "net", "network", "agent", "actor", "critic", "state", "save", "saved", "ema", "optim",
    "optimizer", "lora", "adapter", "generator", "discriminator",
];
/// A number after one of these words tells one run from another.
pub const RUN_WORDS: [&str; 10] =
    ["seed", "fold", "trial", "run", "exp", "experiment", "version", "lr", "wd", "bs"];
/// A whole number after one of these may come before the step, and still changes with each save.
const CHANGING_WORDS: [&str; 7] = ["e", "loss", "acc", "accuracy", "val", "score", "reward"];
/// Stages follow each other, or are saved in step like an actor and a critic.
const STAGE_WORDS: [&str; 2] = ["stage", "phase"];
/// Ray Tune pads the index of a trial to this many digits, and LeRobot its steps to more.
pub const PADDED_DIGITS: usize = 5;

/// The long words also end names such as `globalStep`.
pub fn is_among(word: &str, words: &[&str]) -> bool {
    words.iter().any(|known| word == *known || known.len() > 3 && word.ends_with(known))
}

struct Digits<'a> {
    /// All that lies between the number before and this one.
    gap: &'a str,
    text: &'a str,
    /// The last word in the gap, in lower case.
    word: String,
}

impl Digits<'_> {
    fn counts(&self) -> bool {
        [&STEP_WORDS[..], &EPOCH_WORDS, &SAVE_WORDS].iter().any(|words| is_among(&self.word, words))
    }

    /// As the fraction of `0.001` or the exponent of `3e-4` does.
    fn continues_number(&self) -> bool {
        [".", "e-"].contains(&self.gap)
    }

    /// Whether it is a short whole number that is a part of a word, as in `resnet50` or `hidden=256`.
    fn may_name_run(&self, next: &Self) -> bool {
        let is_joined = self.gap.trim_end_matches('=').ends_with(|c: char| c.is_ascii_alphabetic());
        let is_usual =
            [&PART_WORDS[..], &MODEL_WORDS, &CHANGING_WORDS].iter().any(|words| words.contains(&&*self.word));
        is_joined
            && !is_usual
            && !self.counts()
            && !next.continues_number()
            && self.text.len() < PADDED_DIGITS
    }
}

/// The numbers in a name, or the `#` in a pattern, and what follows the last.
fn numbers(name: &str) -> (Vec<Digits<'_>>, &str) {
    let is_digit = |c: char| c.is_ascii_digit() || c == '#';
    let (mut all, mut rest) = (Vec::new(), name);
    while let Some((gap, from)) = rest.find(is_digit).map(|at| rest.split_at(at)) {
        let text;
        (text, rest) = from.split_at(from.find(|c| !is_digit(c)).unwrap_or(from.len()));
        let word = gap.split(|c: char| !c.is_ascii_alphabetic()).rfind(|word| !word.is_empty());
        all.push(Digits { gap, text, word: word.unwrap_or("").to_ascii_lowercase() });
    }
    (all, rest)
}

/// Whether that number lies in the text that the user has put before Stable-Baselines3's step or Lightning's epoch. Before
/// the epoch only a single short number counts, since a date there may change with each save.
fn is_in_chosen_text(all: &[Digits], index: usize, end: &str) -> bool {
    let [first, second, ..] = all else { return false };
    let is_part = first.word != "v" && PART_WORDS.contains(&&*first.word);
    let is_plain =
        !is_part && !first.counts() && !first.gap.ends_with('=') && first.text.len() < PADDED_DIGITS;
    end == "_steps.zip" && index + 1 < all.len()
        || end.ends_with(".ckpt") && index == 0 && second.gap.ends_with("epoch=") && is_plain
}

/// A name with `#` for each number but those that tell runs apart: one after a word such as `seed` or `lr`, and one
/// that is a part of a word or of the run's name before the step.
pub fn pattern(name: &str) -> String {
    let (all, end) = numbers(name);
    let step_at = all.iter().position(Digits::counts);
    let (mut pattern, mut is_kept) = (String::new(), false);
    for (index, number) in all.iter().enumerate() {
        let word = number.word.as_str();
        let is_before_step = step_at.is_none_or(|step_at| index < step_at);
        is_kept = is_kept && number.continues_number()
            || RUN_WORDS.contains(&word)
            || STAGE_WORDS.contains(&word)
            || is_in_chosen_text(&all, index, end)
            || is_before_step && all.get(index + 1).is_some_and(|next| number.may_name_run(next));
        pattern.extend([number.gap, if is_kept { number.text } else { "#" }]);
    }
    pattern + end
}

/// The numbers after a word such as `fold` or `lr`, each followed by its fraction and exponent.
pub fn run_numbers(name: &str) -> Vec<&str> {
    let mut is_kept = false;
    let kept = numbers(name).0.into_iter().filter(|number| {
        is_kept = is_kept && number.continues_number() || RUN_WORDS.contains(&&*number.word);
        is_kept
    });
    kept.map(|number| number.text).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_keeps_the_numbers_that_name_a_run_and_no_others() {
        for (name, expected) in [
            ("model_lr0.001_epoch4.pt", "model_lr0.001_epoch#.pt"),
            ("step100_lr3e-4", "step#_lr3e-4"),
            ("stage2_epoch3.pt", "stage2_epoch#.pt"),
            ("resnet18_hidden=2048_epoch3_acc91.pt", "resnet18_hidden=2048_epoch#_acc#.pt"),
            ("resnet50_200.pt", "resnet50_#.pt"),
            ("é_fold3_ep0-ba100", "é_fold3_ep#-ba#"),
            ("rank3_step100.pt", "rank#_step#.pt"),
            ("psnr30.12_acc91_e3_step700.pt", "psnr#.#_acc#_e#_step#.pt"),
            ("model_2026-01-02_120000_epoch3.pt", "model_#-#-#_#_epoch#.pt"),
            ("model100_0.45.h5", "model#_#.#.h#"),
            ("ppo_42_700_steps.zip", "ppo_42_#_steps.zip"),
            ("2026-01-02_120000-epoch=3.ckpt", "#-#-#_#-epoch=#.ckpt"),
            ("model-v2-epoch=3-step=700.ckpt", "model-v2-epoch=#-step=#.ckpt"),
            ("step700-epoch=3.ckpt", "step#-epoch=#.ckpt"),
            ("gpt_3_step_700.pt", "gpt_#_step_#.pt"),
        ] {
            assert_eq!([pattern(name), pattern(expected)], [expected; 2]);
        }
        assert_eq!(run_numbers("stage2_fold3_lr0.001_epoch9.pt"), ["3", "0", "001"]);
    }
}
