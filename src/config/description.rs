//! How a trainer lays out its checkpoints, as data. The built-in trainers in trainers.yaml and a
//! user's `layout:` mapping go through this one parser. docs/trainers.md explains each key.

use std::collections::BTreeMap;
use std::sync::LazyLock;

use serde_yaml::Value;

use super::pattern::{Pattern, Patterns};
use crate::model::series_id::LEARNED;
use crate::model::{id, keys, text};

/// The layouts that are code, not descriptions.
pub const CODED: [&str; 5] = ["auto", "coach", "tensorflow", "files", "none"];

#[rustfmt::skip]
const KEYS: [&str; 24] = [
    "name", "checkpoint", "with", "marker", "pointer", "renamed_from", "unfinished", "requires", "ranks", "signs",
    "begins", "latest", "step_file", "step_field", "best_file", "best_field", "best_lowest", "absolute_paths", "written_before",
    "implies", "done_field", "pointer_copy", "yields_to", "crowded_by_strays",
];

/// In the order in which `auto` tries them. A unit test proves that they parse.
pub static BUILT_IN: LazyLock<Vec<Description>> = LazyLock::new(|| built_in().unwrap_or_default());

fn built_in() -> Result<Vec<Description>, String> {
    let all: Vec<Fields> =
        serde_yaml::from_str(include_str!("trainers.yaml")).map_err(|cause| cause.to_string())?;
    all.into_iter().map(|fields| Description::of(&fields, Ok)).collect()
}

type Fields = BTreeMap<String, Value>;

#[derive(Debug, Default, PartialEq)]
pub struct Description {
    pub name: String,
    /// The last name of a checkpoint's folder or file. With none, the whole directory is one snapshot.
    pub checkpoint: Patterns,
    pub with: Patterns,

    pub marker: Patterns,
    pub written_before: Patterns,
    pub done_field: Option<String>,
    pub pointer: Option<String>,
    pub pointer_copy: Patterns,
    pub renamed_from: Patterns,
    pub unfinished: Option<String>,

    pub requires: Patterns,
    pub implies: Patterns,
    pub ranks: Patterns,
    pub signs: Patterns,
    pub begins: Patterns,
    pub yields_to: Option<String>,

    pub latest: Patterns,
    pub step_file: Patterns,
    pub step_field: Option<String>,
    pub best_file: Option<String>,
    pub best_field: Option<String>,
    pub best_lowest: Option<String>,
    pub absolute_paths: bool,
    pub crowded_by_strays: bool,
}

impl Description {
    /// A user's, from a YAML or JSON mapping.
    pub fn parse(text: &str) -> Result<Self, String> {
        super::depth::check(text)?;
        let fields = serde_yaml::from_str(text).map_err(|cause| {
            format!("expected a mapping such as {{checkpoint: \"step-{{step}}\", marker: DONE}}: {cause}")
        })?;
        let description = Self::of(&fields, Pattern::checked)?;
        let name = description.name.as_str();
        if CODED.contains(&name) || name == LEARNED || BUILT_IN.iter().any(|known| known.name == name) {
            return Err(format!("`{name}` is a built-in layout; give yours another `name`"));
        }
        Ok(description)
    }

    fn of(fields: &Fields, vet: fn(Pattern) -> Result<Pattern, String>) -> Result<Self, String> {
        if let Some(key) = fields.keys().find(|key| !KEYS.contains(&key.as_str())) {
            let guess = text::nearest(key, KEYS).unwrap_or_default();
            return Err(format!("a layout has no key {key:?}; did you mean `{guess}`?"));
        }
        let texts = |key: &str| {
            let items = match fields.get(key) {
                Some(Value::Sequence(items)) => items.iter().collect(),
                single => Vec::from_iter(single),
            };
            let texts = items.into_iter().map(|item| item.as_str().filter(|text| !text.is_empty()));
            texts.collect::<Option<Vec<_>>>().ok_or(format!("`{key}` takes text; put it in quotes"))
        };
        let patterns = |key| {
            texts(key)?
                .into_iter()
                .map(|text| vet(Pattern::new(text)?))
                .collect::<Result<_, _>>()
                .map(Patterns)
        };
        let single = |key| match texts(key)?[..] {
            [] => Ok(None),
            [text] => Ok(Some(text.to_owned())),
            _ => Err(format!("`{key}` takes one value")),
        };
        let switch = |key| {
            fields.get(key).map_or(Some(false), Value::as_bool).ok_or(format!("`{key}` takes true or false"))
        };
        let description = Self {
            name: single("name")?.unwrap_or("custom".into()),
            checkpoint: patterns("checkpoint")?,
            with: patterns("with")?,
            marker: patterns("marker")?,
            done_field: single("done_field")?,
            pointer: single("pointer")?,
            pointer_copy: patterns("pointer_copy")?,
            renamed_from: patterns("renamed_from")?,
            unfinished: single("unfinished")?,
            requires: patterns("requires")?,
            implies: patterns("implies")?,
            ranks: patterns("ranks")?,
            signs: patterns("signs")?,
            begins: patterns("begins")?,
            yields_to: single("yields_to")?,
            latest: patterns("latest")?,
            step_file: patterns("step_file")?,
            step_field: single("step_field")?,
            best_file: single("best_file")?,
            best_field: single("best_field")?,
            best_lowest: single("best_lowest")?,
            absolute_paths: switch("absolute_paths")?,
            crowded_by_strays: switch("crowded_by_strays")?,
            written_before: patterns("written_before")?,
        };
        description.fault().map_or(Ok(description), |fault| Err(fault.into()))
    }

    fn fault(&self) -> Option<&'static str> {
        let is_numbered = |pattern: &Pattern| pattern.has_number("step");
        let mut names = self.checkpoint.iter().chain(self.with.iter()).chain(self.renamed_from.iter());
        let is_file_name = |name: &str| !name.contains(['/', '\0']) && !keys::MARKERS.contains(&name);
        let faults = [
            (!id::is_identifier(&self.name), "a layout's `name` holds only letters, digits and '-'"),
            (
                self.is_snapshot() && self.marker.is_empty(),
                "add `checkpoint`, the name of a checkpoint's folder or file, such as \"step-{step}\"",
            ),
            (
                names.any(|name| name.as_str().contains('/')),
                "`checkpoint`, `with` and `renamed_from` take one name without '/'; it is found at any depth",
            ),
            (
                !self.checkpoint.iter().all(is_numbered)
                    && self.pointer.is_none()
                    && !self.has_single_files(),
                "put {step} in `checkpoint`, or add a `pointer`; for fixed names, leave `checkpoint` out",
            ),
            (
                !self.with.iter().chain(self.renamed_from.iter()).all(is_numbered),
                "put {step} in `with` and `renamed_from`",
            ),
            (
                self.marker.iter().any(is_numbered),
                "for a marker beside the checkpoint, put its name in `with`, and in `marker` with * for {step}",
            ),
            (self.is_snapshot() && self.pointer.is_some(), "a `pointer` needs a `checkpoint` to name"),
            (self.marker.is_empty() && !self.written_before.is_empty(), "`written_before` needs a `marker`"),
            (
                !self.pointer.as_deref().is_none_or(is_file_name),
                "`pointer` takes the name of a file beside the checkpoints",
            ),
            (
                ![0, 2].contains(&self.pointer_copy.0.len()),
                "`pointer_copy` takes two names: the copy's, and its original's",
            ),
            (self.best_file.is_some() && self.best_field.is_none(), "`best_file` needs `best_field`"),
        ];
        faults.into_iter().find_map(|(holds, fault)| holds.then_some(fault))
    }

    pub fn is_snapshot(&self) -> bool {
        self.checkpoint.is_empty()
    }

    pub fn has_single_files(&self) -> bool {
        self.step_field.is_some() && self.step_file.is_empty()
    }

    /// Whether the trainer says when a save is over.
    pub fn has_signal(&self) -> bool {
        !self.marker.is_empty()
            || self.pointer.is_some()
            || !self.renamed_from.is_empty()
            || self.unfinished.is_some()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_built_in_parses_compiles_and_is_in_the_manual() {
        let all: Vec<Fields> = serde_yaml::from_str(include_str!("trainers.yaml")).unwrap();
        assert_eq!(all.len(), BUILT_IN.len());
        for fields in all {
            let name = Description::of(&fields, Pattern::checked).unwrap().name;
            assert!(include_str!("../../docs/trainers.md").contains(&format!("`{name}`")), "{name}");
        }
        for key in KEYS {
            assert!(include_str!("../../docs/trainers.md").contains(&format!("`{key}`")), "{key}");
        }
    }

    #[test]
    fn a_mistake_in_a_description_is_named() {
        for (text, fault) in [
            ("{checkpoint: 's-{step}', markr: DONE}", "did you mean `marker`"),
            ("{checkpoint: {step}}", "quotes"),
            ("{checkpoint: save}", "put {step}"),
            ("{checkpoint: 'a/s-{step}'}", "without '/'"),
            ("{name: orbax, checkpoint: '{step}'}", "built-in"),
            ("{}", "add `checkpoint`"),
        ] {
            assert!(Description::parse(text).unwrap_err().contains(fault), "{text}");
        }
    }
}
