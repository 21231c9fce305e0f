//! A trainer's ways of saying that a save is over: a rename, a marker that vanishes, a marker inside,
//! a pointer outside. Each function gives the reason why its signal is not there.

use std::collections::BTreeMap;

use super::checkpoint::StateFile;
use super::context::SurveyContext;
use super::units::Unit;
use super::{contradictions, names};
use crate::config::description::Description;
use crate::error::Result;
use crate::formats;
use crate::model::node::Node;
use crate::model::text::shortened;
use crate::model::{limits, text};

pub fn own_fault(unit: &Unit, description: &Description) -> Option<String> {
    if unit.is_temporary {
        return Some("it has not been renamed to its final name".into());
    }
    if let Some(marker) = unit.unfinished {
        return Some(contradictions::marked_unfinished(marker));
    }
    let implied =
        description.implies.0.split_first().filter(|(first, _)| unit.matching(first).next().is_some());
    let implied = implied.into_iter().flat_map(|(_, rest)| rest);
    let mut expected = description.marker.iter().chain(description.requires.iter()).chain(implied);
    let absent = expected.find(|pattern| unit.matching(pattern).next().is_none());
    let is_empty = || unit.files().next().is_none().then(|| "it holds no file".into());
    absent.map(|pattern| format!("it has no {pattern:?}")).or_else(is_empty)
}

/// The first of the files that lacks a marker beside it, or was written after that marker.
pub fn unmarked<'n>(
    context: SurveyContext,
    written_before: impl Iterator<Item = &'n Node>,
    markers: &[&Node],
    description: &Description,
) -> Option<String> {
    let beside: BTreeMap<_, _> =
        markers.iter().map(|node| (names::split(node.path.as_str()).0, *node)).collect();
    let has_true_time = |node: &Node| {
        let is_seen = node.changed_ns >= context.rules.since_ns || context.ledger.known(&node.path).is_some();
        context.tree.is_local() && (context.rules.was_watched || is_seen)
    };
    let mut unknown = written_before.filter(|node| context.ledger.content(&node.path, node.stamp).is_none());
    unknown.find_map(|node| match beside.get(names::split(node.path.as_str()).0) {
        // A file that can be checked by itself may be meant to stand alone.
        None if description.is_snapshot() && formats::is_known(node.path.file_name()) => None,
        None => Some(format!("{:?} has no {:?} beside it", node.path, description.marker.iter().next()?)),
        Some(marker) if node.written_ns > marker.written_ns && has_true_time(node) => {
            Some(super::checkpoint::rewritten(node, &marker.path))
        }
        Some(_) => None,
    })
}

/// A second pointer, which the trainer makes as a copy of a file in the checkpoint that it names.
pub async fn pointer_copy(
    context: SurveyContext<'_>,
    unit: &Unit<'_>,
    description: &Description,
) -> Result<Option<StateFile>> {
    let [copy, original] = &description.pointer_copy.0[..] else { return Ok(None) };
    let node = context.tree.file(&names::join(names::split(unit.name).0, copy.as_str()));
    let original = unit.matching(original).find(|original| original.stamp.size <= limits::STATE_FILE_BYTES);
    let Some((node, original)) = node.zip(original) else { return Ok(None) };
    Ok(Some(StateFile { node: node.clone(), bytes: context.tree.read(original).await? }))
}

/// Whether the marker is JSON in which the field is still null, or is itself still being written.
pub async fn is_unset(context: SurveyContext<'_>, marker: &Node, field: &str) -> Result<bool> {
    let text = text::decode(&context.tree.read_state(marker).await?).unwrap_or_default();
    Ok(match serde_json::from_str::<serde_json::Value>(&text) {
        Ok(fields) => fields.get(field).is_some_and(serde_json::Value::is_null),
        Err(fault) => fault.is_eof() && text.starts_with('{'),
    })
}

/// A file that holds the name or the step of the checkpoint beside it.
pub struct Pointer<'a> {
    pub node: Option<&'a Node>,
    file_name: &'a str,
    written: String,
    /// The name and the step of the unit that it names.
    named: Option<(&'a str, Option<u64>)>,
}

impl<'a> Pointer<'a> {
    pub async fn read(
        context: SurveyContext<'a>,
        folder: &str,
        file_name: &'a str,
        beside: &[&Unit<'a>],
    ) -> Result<Self> {
        let node = context.tree.file(&names::join(folder, file_name));
        let written = match node {
            Some(node) => text::decode(&context.tree.read_state(node).await?).unwrap_or_default(),
            None => String::new(),
        };
        let target = names::split(written.trim().trim_end_matches('/')).1;
        let beside = || beside.iter().filter(|unit| !unit.is_temporary);
        let named = beside().find(|unit| names::split(unit.name).1 == target);
        let named =
            named.or_else(|| beside().find(|unit| unit.step.is_some() && unit.step == target.parse().ok()));
        Ok(Self { node, file_name, named: named.map(|unit| (unit.name, unit.step)), written })
    }

    pub fn names(&self, unit: &Unit) -> bool {
        self.named.is_some_and(|(name, _)| name == unit.name)
    }

    pub fn fault(&self, unit: &Unit, since_ns: i64) -> Option<String> {
        let file = self.file_name;
        // Rotation may take the named one first, and what it names is then known only by its number.
        let digits = self.written.trim().rsplit(|c: char| !c.is_ascii_digit()).next();
        let step = self.named.map_or_else(|| digits?.parse().ok(), |(_, step)| step);
        let is_fresh = |file: &Node| {
            file.changed_ns >= since_ns && Some(file.written_ns) > self.node.map(|node| node.written_ns)
        };
        let is_earlier = unit.step.is_some() && unit.step < step && !unit.files().all(is_fresh);
        match () {
            () if self.node.is_none() => Some(format!("there is no {file:?} yet")),
            () if self.names(unit) || is_earlier => None,
            () => Some(format!("{file:?} does not name it")),
        }
    }

    pub fn trouble(&self) -> Option<String> {
        let written = self.written.trim();
        let node = self.node.filter(|_| self.named.is_none() && !written.is_empty())?;
        Some(format!("{:?} names {:?}, which is not here", node.path, shortened(written, 200)))
    }

    /// The file as it must be to name this unit, with no path in it.
    pub fn naming(&self, unit: &Unit) -> Option<StateFile> {
        let holds_step = self.written.trim().parse::<u64>().is_ok()
            && self.named.is_none_or(|(name, _)| names::split(name).1 != self.written.trim());
        let text = match unit.step {
            _ if self.names(unit) && !self.written.contains(['/', '\r']) => self.written.clone(),
            Some(step) if holds_step => step.to_string(),
            _ => names::split(unit.name).1.into(),
        };
        Some(StateFile { node: self.node?.clone(), bytes: text.into_bytes() })
    }
}
