//! Paths inside a checkpoint directory. A `RelPath` cannot name anything outside it, and neither
//! can a link for which `link_stays_inside` holds.

use std::borrow::Borrow;
use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::limits;
use super::text::shortened;

/// Its text is shared, since a scan, a manifest and the ledger each list every file.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(try_from = "String")]
pub struct RelPath(Arc<str>);

impl RelPath {
    pub fn new(text: impl Into<String>) -> Result<Self, String> {
        let text = text.into();
        let fault = if text.len() > limits::PATH_BYTES {
            format!("is longer than {} bytes", limits::PATH_BYTES)
        } else if text.split('/').any(|name| name.len() > limits::NAME_BYTES) {
            format!("holds a name longer than {} bytes", limits::NAME_BYTES)
        } else if text.split('/').any(|name| matches!(name, "" | "." | "..") || name.contains('\0')) {
            "is not a plain relative path".into()
        } else {
            return Ok(Self(text.into()));
        };
        Err(format!("the path {:?} {fault}", shortened(&text, 200)))
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }

    pub fn under(&self, root: &Path) -> PathBuf {
        root.join(self.as_str())
    }

    pub fn file_name(&self) -> &str {
        self.0.rsplit_once('/').map_or(&self.0, |(_, name)| name)
    }

    pub fn first_name(&self) -> &str {
        self.0.split_once('/').map_or(&self.0, |(name, _)| name)
    }

    /// Whether it is the checkpoint of that name, lies in it, or is that name with an extension.
    pub fn belongs_to(&self, name: &str) -> bool {
        self.0.strip_prefix(name).is_some_and(|rest| rest.is_empty() || rest.starts_with(['.', '/']))
    }

    /// The directories that hold this path, outermost first.
    pub fn ancestors(&self) -> impl Iterator<Item = Self> + '_ {
        self.0.match_indices('/').map(|(end, _)| Self(self.0[..end].into()))
    }

    pub fn is_inside(&self, folder: &str) -> bool {
        self.0.strip_prefix(folder).is_some_and(|rest| rest.starts_with('/'))
    }

    pub fn is_at_or_inside(&self, name: &str) -> bool {
        self.as_str() == name || self.is_inside(name)
    }

    /// Where a symlink here leads, for a target that stays inside.
    pub fn resolve(&self, target: &str) -> String {
        let mut names: Vec<_> = self.0.split('/').collect();
        for name in [".."].into_iter().chain(target.split('/')).filter(|name| !matches!(*name, "" | ".")) {
            match name {
                ".." => names.truncate(names.len().saturating_sub(1)),
                _ => names.push(name),
            }
        }
        names.join("/")
    }

    /// Whether a symlink here with this target resolves inside the directory. `..` may only lead
    /// the target: after another name, which may be a link itself, it could go anywhere.
    pub fn link_stays_inside(&self, target: &str) -> bool {
        let names = || target.split('/').filter(|name| !matches!(*name, "" | "."));
        let ups = names().take_while(|name| *name == "..").count();
        (1..=limits::PATH_BYTES).contains(&target.len())
            && !target.starts_with('/')
            && !target.contains('\0')
            && ups <= self.0.matches('/').count()
            && names().skip(ups).all(|name| name != "..")
    }
}

impl TryFrom<String> for RelPath {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        Self::new(text)
    }
}

impl Borrow<str> for RelPath {
    fn borrow(&self) -> &str {
        &self.0
    }
}

/// Always quoted and escaped, since a path is the user's text.
impl fmt::Debug for RelPath {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn paths_that_could_leave_the_directory_are_refused() {
        for text in ["", "/etc/passwd", "../x", "a/../../x", "a//b", "a/", "./a", "a\0b"] {
            assert!(RelPath::new(text).is_err(), "{text:?}");
        }
        assert!(RelPath::new("a b/..c/é+%=").is_ok());
    }

    #[test]
    fn links_are_judged_by_where_they_can_lead() {
        let link = RelPath::new("a/link").unwrap();
        for target in ["x", "./x/y", "../x", "..", "x/"] {
            assert!(link.link_stays_inside(target), "{target:?}");
        }
        for target in ["", "/x", "../../x", "other-link/..", "./../.."] {
            assert!(!link.link_stays_inside(target), "{target:?}");
        }
    }
}
