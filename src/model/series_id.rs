//! A series is one trainer's line of saves: one name pattern under one folder. It follows from a checkpoint's name and
//! layout, so the commits of every release sort into series.

use std::collections::HashMap;

use super::name_pattern::pattern;

/// The layout of numbered saves that no description knows.
pub const LEARNED: &str = "numbered";

/// The layouts whose one state file speaks for the whole directory, which therefore holds no other series.
const SOLE_LAYOUTS: [&str; 2] = ["coach", "tensorflow"];

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SeriesId {
    /// The folder, and the pattern of the last name.
    by_pattern: String,
    /// The folder and the layout, since a known trainer's names may follow several patterns.
    by_layout: Option<String>,
}

impl SeriesId {
    /// `None` for a checkpoint that stands for the whole directory.
    pub fn of(layout: &str, name: &str, step: Option<u64>) -> Option<Self> {
        step.filter(|_| !SOLE_LAYOUTS.contains(&layout))?;
        let folder = name.rsplit_once('/').map_or("", |(folder, _)| folder);
        let folder = if layout == "lightning" { without_version(folder) } else { folder };
        Some(Self {
            by_pattern: line_of(name),
            by_layout: (layout != LEARNED).then(|| format!("{folder}/{layout}")),
        })
    }

    /// Where a commit gives the folder and pattern that its series began with, that alone tells its series.
    pub fn continuing(self, first: &Option<String>) -> Self {
        first.clone().map_or(self, |by_pattern| Self { by_pattern, by_layout: None })
    }

    /// Two are the same series if they have one of these in common.
    pub fn keys(&self) -> impl Iterator<Item = String> + use<> {
        [self.by_pattern.clone()].into_iter().chain(self.by_layout.as_ref().map(|key| format!("/{key}")))
    }

    pub fn is_same(&self, other: &Self) -> bool {
        self.by_pattern == other.by_pattern || self.by_layout.is_some() && self.by_layout == other.by_layout
    }
}

/// The path with the pattern of its last name in place of that name.
pub fn line_of(name: &str) -> String {
    name.rsplit_once('/')
        .map_or_else(|| pattern(name), |(folder, last)| format!("{folder}/{}", pattern(last)))
}

/// Lightning resumes one run in a new `version_N` folder.
pub fn without_version(folder: &str) -> &str {
    let is_name = |at: &usize| *at == 0 || folder[..*at].ends_with('/');
    folder.find("version_").filter(is_name).map_or(folder, |at| &folder[..at])
}

/// Whether saves of this size are only exports beside those of the other, as without the optimizer's state.
pub fn is_export(bytes: u64, beside: u64) -> bool {
    bytes < beside - beside / 10
}

/// Whether the steps of the one say nothing about the other.
pub fn are_apart(a: Option<SeriesId>, b: Option<SeriesId>) -> bool {
    a.zip(b).is_some_and(|(a, b)| !a.is_same(&b))
}

/// Gives the same number to the items of one series. Those that stand for the whole directory get `None`.
pub fn numbered(ids: impl IntoIterator<Item = Option<SeriesId>>) -> Vec<Option<usize>> {
    let (mut by_pattern, mut by_layout) = (HashMap::new(), HashMap::new());
    let number = |(index, id): (usize, Option<SeriesId>)| {
        let id = id?;
        let known = by_pattern.get(&id.by_pattern).or_else(|| by_layout.get(id.by_layout.as_ref()?));
        let number = known.copied().unwrap_or(index);
        by_pattern.insert(id.by_pattern, number);
        by_layout.extend(id.by_layout.map(|key| (key, number)));
        Some(number)
    };
    ids.into_iter().enumerate().map(number).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_series_is_one_pattern_under_one_folder() {
        let apart =
            |layout, a, b| are_apart(SeriesId::of(layout, a, Some(1)), SeriesId::of(layout, b, Some(2)));
        assert!(!apart(LEARNED, "é/ep0-ba100", "é/ep1-ba2000"));
        assert!(apart(LEARNED, "a/step_1", "b/step_1") && apart(LEARNED, "step_1", "step_1_hf"));
        assert!(apart(LEARNED, "fold0_epoch3.pt", "fold1_epoch3.pt"));
        assert!(!apart("deepspeed", "best", "global_step9"));
        assert!(!apart("lightning", "logs/version_0/c/step=1.ckpt", "logs/version_1/c/step=2.ckpt"));
    }
}
