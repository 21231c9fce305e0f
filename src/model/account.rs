//! The one list of what a publisher's directory holds and a restore would not bring back. `status`, the alarm, the metrics,
//! `flush`, `.finished` and the exit code all go by it, and head keeps it after the publisher has gone.

use serde::{Deserialize, Serialize};

use super::text::shortened;

/// With these two bounds the account takes at most about 6 KiB of head.
const RECORDED_ITEMS: usize = 8;
const RECORDED_BYTES: usize = 600;

/// The most pressing comes first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Cause {
    /// The bucket has lost or spoiled its copy.
    Damaged,
    /// The store, or a rule such as `write_once`, does not take it.
    Refused,
    /// It was saved below the newest commit, so no restore takes it.
    OlderThanHead,
    Unreadable,
    /// It is a link to another disk that is not followed.
    Link,
    /// It is being written, or was cut off.
    Incomplete,
    /// It is stored, and nothing shows that it is whole.
    Unconfirmed,
    Uploading,
    /// A cause that a later release has recorded.
    #[serde(other)]
    Other,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct NotSafe {
    pub cause: Cause,
    /// The name of a checkpoint or the path of a file. It is empty for the whole directory.
    pub name: String,
    /// A sentence that has the name in it.
    pub why: String,
}

impl NotSafe {
    pub fn new(cause: Cause, name: &str, why: impl Into<String>) -> Self {
        Self { cause, name: name.into(), why: why.into() }
    }

    /// `fault` completes "the file …".
    pub fn file(cause: Cause, name: &str, fault: &str) -> Self {
        Self::new(cause, name, format!("{name:?} {fault}"))
    }

    pub fn uploading(name: &str) -> Self {
        Self::file(Cause::Uploading, name, "is still uploading")
    }

    /// Whether it is normal for a while.
    pub fn may_pass(&self) -> bool {
        matches!(self.cause, Cause::Incomplete | Cause::Unconfirmed | Cause::Uploading)
    }

    /// For an upload that has no name of its own.
    pub fn later_save() -> Self {
        Self::new(Cause::Uploading, "", "a later save is still uploading")
    }

    /// For a save. The cause is `Incomplete` or `Unconfirmed`.
    pub fn save(cause: Cause, name: &str, why: &str) -> Self {
        let state = if cause == Cause::Unconfirmed { "unconfirmed" } else { "incomplete" };
        Self::file(cause, name, &format!("is {state}: {why}"))
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Account {
    /// Sorted by cause, with one for each name.
    pub items: Vec<NotSafe>,
    /// How many more there were than head has room for.
    #[serde(default)]
    pub more: usize,
}

impl FromIterator<NotSafe> for Account {
    /// Of two items with one name, the earlier stays.
    fn from_iter<I: IntoIterator<Item = NotSafe>>(items: I) -> Self {
        let mut names = std::collections::HashSet::new();
        let mut items: Vec<_> = items.into_iter().filter(|item| names.insert(item.name.clone())).collect();
        items.sort_by_key(|item| item.cause);
        Self { items, more: 0 }
    }
}

impl Account {
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    pub fn len(&self) -> usize {
        self.items.len().saturating_add(self.more)
    }

    /// The most pressing item, and how many others there are.
    pub fn summary(&self) -> Option<String> {
        let first = self.items.first().map(|item| item.why.clone());
        match self.len() {
            0 | 1 => first,
            count => Some(format!("{} (and {} more)", first.unwrap_or_default(), count - 1)),
        }
    }

    /// Whether a trainer may have stopped in the middle of something.
    pub fn has_unfinished_work(&self) -> bool {
        self.items.iter().any(NotSafe::may_pass)
    }

    pub fn without(&self, is_left_out: impl Fn(&NotSafe) -> bool) -> Self {
        Self {
            items: self.items.iter().filter(|item| !is_left_out(item)).cloned().collect(),
            more: self.more,
        }
    }

    /// As head keeps it.
    pub fn abridged(&self) -> Self {
        let cut = |text: &String| shortened(text, RECORDED_BYTES).to_owned();
        let items = self.items.iter().take(RECORDED_ITEMS);
        let items: Vec<_> =
            items.map(|item| NotSafe::new(item.cause, &cut(&item.name), cut(&item.why))).collect();
        Self { more: self.len() - items.len(), items }
    }
}
