//! Sets what a save has written against what the saves before it wrote. It does no I/O.

use std::time::Duration;

use bytesize::ByteSize;

use super::finding::{FIRST_SAVE, Finding};
use super::names::family;
use super::numbers::{self, Meaning};
use crate::model::evidence::Evidence;
use crate::model::habits::{FileKind, FileRole, Makeup};

/// A pause within a save, such as a gather of shards, is seldom longer than this.
pub const LONGEST_PAUSE: Duration = Duration::from_secs(60);
/// How many earlier saves one is set against. It takes three to show that a file comes and goes.
pub const REMEMBERED_SAVES: usize = 4;
/// A step or a date inside a file changes its size by no more than this.
pub const SAME_SIZE_BYTES: u64 = 64;
/// A file up to this size is mostly written by one call, and its size may well halve from one save to the next.
pub const ONE_WRITE_BYTES: u64 = 4096;

/// Whether the file is smaller than it will be when it is whole.
pub fn is_short(bytes: u64, usual: &FileKind) -> bool {
    bytes.saturating_add(SAME_SIZE_BYTES) < usual.bytes / usual.count.max(1)
}

/// How much smaller than the last the `count` files of one kind may be together, given their `sizes` in the saves before.
/// A tenth of their sum alone would hide the loss of a whole shard among many.
pub fn tolerance(sizes: &[u64], count: u64) -> u64 {
    let (least, most) = (sizes.iter().min().unwrap_or(&0), sizes.iter().max().unwrap_or(&0));
    (least / 10 / count.max(1)).max((most - least).saturating_mul(4)).min(least / 10)
}

/// Two sizes in words, and in bytes where they would read the same.
pub fn compare_sizes(own: u64, usual: u64) -> String {
    match [own, usual].map(|bytes| ByteSize(bytes).to_string()) {
        [a, b] if a == b => format!("{own} bytes, where the save before it has {usual}"),
        [a, b] => format!("{a}, where the save before it has {b}"),
    }
}

/// Notes in a save which kinds of file come and go: it has them, a whole save before it lacks them, and one before that
/// has them. `before` are the earlier saves, the latest first.
pub fn learn_optional(save: &mut Makeup, before: &[&Makeup]) {
    let has_returned = |kind: &&String| {
        let is_like = |model: &&&Makeup| model.weights().any(|(kind, _)| save.kinds.contains_key(kind));
        let mut models = before
            .iter()
            .filter(is_like)
            .skip_while(|model| !model.is_whole || model.kinds.contains_key(*kind));
        models.any(|model| model.kinds.contains_key(*kind))
    };
    let known = before.iter().take(1).flat_map(|model| &model.optional);
    save.optional = save.kinds.keys().filter(has_returned).chain(known).cloned().collect();
}

/// The files of `model` that a save with the file `like` is held to. `best.pt` is not written by every save, but
/// `best_model.pt` does not come without `best_optimizer.pt`.
fn expected<'a>(models: &[&'a Makeup], like: &str) -> Vec<(&'a String, &'a FileKind)> {
    let is_beside_numbered = numbers::read("", like).is_none_or(|read| read.meaning == Meaning::Unsaid);
    let comes_and_goes = |kind: &String| models.iter().any(|model| model.optional.contains(kind));
    let is_companion = |kind: &String| {
        comes_and_goes(&family(like)) && models.iter().all(|model| model.kinds.contains_key(kind))
    };
    // A numbered copy that a whole save has done without is kept only now and then.
    let is_rare_copy = |kind: &String, file: &FileKind| {
        let counts = || numbers::read("", &file.example).is_some_and(|read| read.meaning > Meaning::Unsaid);
        let is_without = |model: &&Makeup| model.is_whole && !model.kinds.contains_key(kind);
        is_beside_numbered && models.iter().any(is_without) && (file.is_numbered || counts())
    };
    let is_expected = |(kind, file): &(&String, &FileKind)| {
        numbers::is_occasional(&file.example) == numbers::is_occasional(like)
            && (!comes_and_goes(kind) || is_companion(kind))
            && !is_rare_copy(kind, file)
    };
    models.iter().take(1).flat_map(|model| &model.kinds).filter(is_expected).collect()
}

/// `before` are the earlier saves, the latest first. `has_outlived` says that the trainer lived on after the last write,
/// and so did not die in it.
pub fn compare(own: &Makeup, before: &[&Makeup], has_outlived: bool) -> Finding {
    let mut finding = None::<Finding>;
    let is_usual = |file: &FileKind| !numbers::is_occasional(&file.example);
    let has_usual = own.weights().any(|(_, file)| is_usual(file));
    let has_known = own
        .weights()
        .any(|(kind, file)| is_usual(file) && before.iter().any(|model| model.kinds.contains_key(kind)));
    let mut compared = Vec::new();
    for (kind, file) in own.weights() {
        let models: Vec<_> = before
            .iter()
            .copied()
            .filter(|model| model.kinds.contains_key(kind))
            .take(REMEMBERED_SAVES)
            .collect();
        let key = (models.iter().map(|model| std::ptr::from_ref(*model)).collect::<Vec<_>>(), is_usual(file));
        let found = match () {
            () if models.is_empty()
                && (has_known || has_usual && !is_usual(file))
                && (file.is_checked || has_outlived) =>
            {
                continue;
            }
            () if models.is_empty() && !before.is_empty() && is_renamed(own, before[0]) => continue,
            () if models.is_empty() => unwritten(own, before)
                .filter(|_| !has_known && is_usual(file))
                .unwrap_or(Finding::Open(FIRST_SAVE.into())),
            () if compared.contains(&key) => continue,
            () => against(own, &models, &file.example, has_outlived),
        };
        compared.push(key);
        finding = Some(finding.map_or(found.clone(), |earlier| earlier.and(found)));
    }
    let renamed = before.first().filter(|model| model.is_whole && is_renamed(own, model));
    finding
        .or(renamed.map(|_| Finding::Confirmed(Evidence::Precedent)))
        .unwrap_or(Finding::Open(FIRST_SAVE.into()))
}

/// For a save with none of the last one's weights. If it has written the note that came before those, it must write them too.
fn unwritten(own: &Makeup, before: &[&Makeup]) -> Option<Finding> {
    let model = before.first().filter(|model| model.is_whole)?;
    let (_, weights) = model.weights().find(|(_, file)| !numbers::is_occasional(&file.example))?;
    let is_shared = |(kind, file): &(&String, &FileKind)| {
        file.role == FileRole::EarlyNote && own.kinds.contains_key(*kind)
    };
    let (_, note) = model.kinds.iter().find(is_shared)?;
    Some(Finding::Gap(format!(
        "it has written {:?}, and not a file like {:?}, which came after that in the save before it",
        note.example, weights.example
    )))
}

/// Whether it has as many weights as the model under other names, as where those are random.
fn is_renamed(own: &Makeup, model: &Makeup) -> bool {
    let ((count, bytes), (usual_count, usual_bytes)) = (own.total(), model.total());
    let folder = |file: &FileKind| family(file.example.rsplit_once('/').map_or("", |(folder, _)| folder));
    let lacking = || model.weights().filter(|(kind, _)| !own.kinds.contains_key(*kind));
    let is_replaced = |old: &FileKind| {
        own.weights().any(|(kind, new)| !model.kinds.contains_key(kind) && folder(new) == folder(old))
    };
    count >= usual_count
        && bytes >= usual_bytes - usual_bytes / 50
        && lacking().next().is_some()
        && lacking().all(|(_, old)| old.example.contains(|c: char| c.is_ascii_digit()) && is_replaced(old))
}

fn against(own: &Makeup, models: &[&Makeup], like: &str, has_outlived: bool) -> Finding {
    let has_signal = own.has_signal && models[0].has_signal;
    let mut finding = match models.iter().any(|model| model.is_whole) {
        true => Finding::Confirmed(if has_signal { Evidence::Signal } else { Evidence::Precedent }),
        false => Finding::Open("no confirmed save shows yet what a whole one is made of".into()),
    };
    let came_first = |kind: &String| {
        let is_first = |model: &&Makeup| {
            let first_ms =
                own.weights().filter_map(|(own, _)| model.kinds.get(own)).map(|file| file.after_ms).min();
            model.kinds.get(kind).is_none_or(|file| file.after_ms < first_ms.unwrap_or(0))
        };
        models.iter().all(is_first)
    };
    let is_renamed = is_renamed(own, models[0]);
    for (kind, usual) in expected(models, like) {
        let least = models.iter().filter_map(|model| model.kinds.get(kind)).take(2);
        let (count, bytes) = least.fold((u64::MAX, u64::MAX), |(count, bytes), file| {
            (count.min(file.count), bytes.min(file.bytes))
        });
        let (name, is_small) = (&usual.example, |file: &FileKind| file.bytes.max(bytes) <= ONE_WRITE_BYTES);
        let has_one_size =
            models.iter().filter_map(|model| model.kinds.get(kind)).all(|file| file.bytes == usual.bytes);
        let may_be_cut = |file: &FileKind| !is_small(file) && has_one_size && file.bytes < usual.bytes;
        let found = match own.kinds.get(kind) {
            None if is_renamed && usual.role == FileRole::Weights => continue,
            // A numbered save is set against its own series, and on several nodes may be another rank's than before.
            None if usual.is_numbered && own.weights().any(|(_, file)| file.is_numbered) => continue,
            None => {
                let why = format!("it has not written a file like {name:?}, as the save before it did");
                // A death cuts off a save's last files, so one that lacks its first has rather left them out.
                if came_first(kind) { Finding::Unusual(why) } else { Finding::Gap(why) }
            }
            Some(file) if file.is_numbered => continue,
            // Fewer ranks write the same weights in fewer files.
            Some(file) if file.count < count && file.bytes < bytes - bytes / 50 => Finding::Gap(format!(
                "it has {} of the {count} files like {name:?} that the save before it has",
                file.count
            )),
            Some(file) if file.bytes == 0 && bytes > 0 => {
                Finding::Gap(format!("{:?} is empty", file.example))
            }
            Some(file) if file.is_checked || has_signal => continue,
            Some(file) if is_small(file) && (file.role != FileRole::Weights || file.bytes >= usual.bytes) => {
                continue;
            }
            Some(file)
                if !is_small(file)
                    && !may_be_cut(file)
                    && file.bytes.abs_diff(usual.bytes) <= SAME_SIZE_BYTES =>
            {
                continue;
            }
            Some(file) => {
                let sizes = format!("{:?} has {}", file.example, compare_sizes(file.bytes, usual.bytes));
                let before: Vec<_> =
                    models.iter().filter_map(|model| Some(model.kinds.get(kind)?.bytes)).collect();
                match () {
                    () if !is_small(file) && file.bytes < bytes.saturating_sub(tolerance(&before, count)) => {
                        Finding::Gap(sizes)
                    }
                    // So little of it has been written that its format cannot be told.
                    () if is_small(file) && usual.is_checked && file.bytes < usual.bytes => {
                        Finding::Gap(sizes)
                    }
                    () if has_outlived => continue,
                    () if may_be_cut(file) => Finding::Gap(sizes),
                    () => {
                        Finding::Open(format!("{sizes}, and the trainer may have died while it wrote that"))
                    }
                }
            }
        };
        finding = finding.and(found);
    }
    finding
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The files are written in this order.
    fn save(files: &[(&str, u64)]) -> Makeup {
        let mut makeup = Makeup { is_whole: true, ..Makeup::default() };
        for ((path, bytes), after_ms) in files.iter().zip(0..) {
            let file = FileKind {
                example: path.to_string(),
                count: 1,
                bytes: *bytes,
                after_ms,
                ..FileKind::default()
            };
            makeup.add(family(path), file);
        }
        makeup
    }

    const MODEL: (&str, u64) = ("model.dat", 100_000);
    const OPTIMIZER: (&str, u64) = ("optimizer.dat", 200_000);

    #[test]
    fn a_save_is_confirmed_once_it_has_all_that_the_one_before_had() {
        let before = save(&[MODEL, OPTIMIZER]);
        let judge = |files: &[(&str, u64)]| compare(&save(files), &[&before], false);
        assert_eq!(judge(&[MODEL, OPTIMIZER]), Finding::Confirmed(Evidence::Precedent));
        assert!(matches!(judge(&[MODEL]), Finding::Gap(why) if why.contains("optimizer.dat")));
        assert!(matches!(judge(&[MODEL, ("optimizer.dat", 50_000)]), Finding::Gap(_)));
        assert!(matches!(judge(&[MODEL, ("optimizer.dat", 199_999)]), Finding::Gap(_)));
        assert!(matches!(judge(&[MODEL, ("optimizer.dat", 201_000)]), Finding::Open(_)));
        assert!(matches!(judge(&[OPTIMIZER]), Finding::Unusual(_)));
    }

    #[test]
    fn one_cut_shard_is_not_lost_in_the_sum_of_many() {
        let shards = |last| save(&[("rank0.dat", 100_000), ("rank1.dat", 100_000), ("rank2.dat", last)]);
        let judge = |last| compare(&shards(last), &[&shards(100_010), &shards(100_000)], true);
        assert!(judge(99_000).is_confirmed() && matches!(judge(75_000), Finding::Gap(_)));
    }

    #[test]
    fn half_a_save_confirms_no_other_half() {
        let half = Makeup { is_whole: false, ..save(&[MODEL]) };
        assert!(matches!(compare(&save(&[MODEL]), &[&half], true), Finding::Open(_)));
    }

    #[test]
    fn files_that_come_and_go_are_not_awaited_but_a_best_pair_is() {
        let (plain, extra) = (save(&[MODEL]), save(&[MODEL, ("ema.dat", 9000)]));
        let torn = Makeup { is_whole: false, ..plain.clone() };
        for (between, is_confirmed) in [(&plain, true), (&torn, false)] {
            let mut again = extra.clone();
            learn_optional(&mut again, &[between, &extra]);
            assert_eq!(compare(&plain, &[&again, between, &extra], false).is_confirmed(), is_confirmed);
        }
        let best = [MODEL, ("best_model.dat", 9000), ("best_optimizer.dat", 9000)];
        assert!(compare(&plain, &[&save(&best)], false).is_confirmed());
        let mut again = save(&best);
        learn_optional(&mut again, &[&plain, &save(&best)]);
        for before in [save(&best), again] {
            assert!(matches!(compare(&save(&best[..2]), &[&before], false), Finding::Gap(_)));
        }
    }
}
