//! What stays on this machine. Every scan passes through here, so no later stage learns of a credential or a tool's
//! files unless the user has named it.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::fs::File;
use std::io::{ErrorKind, Read};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use nix::libc;
use parking_lot::Mutex;

use super::scan::{self, Visit};
use crate::config::pattern::Patterns;
use crate::error::{IoContext, Result};
use crate::model::node::{Node, NodeKind, Stamp};
use crate::model::path::RelPath;
use crate::model::secrets::{self, CREDENTIAL_BYTES, WhyWithheld};
use crate::model::text::MOST_NAMED;

/// Python puts this file at the top of a virtual environment, whatever that is called.
const VIRTUAL_ENVIRONMENT: &str = "pyvenv.cfg";
/// How the folders of Hugging Face's download cache begin, wherever HF_HOME has put it, and what each holds.
const DOWNLOADS: [&str; 2] = ["datasets--", "models--"];
const IN_A_DOWNLOAD: [&str; 2] = ["blobs", "refs"];

#[derive(Default)]
struct LastScan {
    /// The outermost paths that it left out.
    paths: BTreeMap<RelPath, WhyWithheld>,
    /// Each file that it read, and whether that version is a credential.
    read: HashMap<RelPath, (Stamp, bool)>,
}

pub struct Withheld {
    allowed: Patterns,
    last: Mutex<LastScan>,
    /// The file names that have been logged, so that many `__pycache__` folders make one line.
    logged: Mutex<HashSet<String>>,
}

impl Withheld {
    pub fn all_but(allowed: Patterns) -> Self {
        Self { allowed, last: Mutex::default(), logged: Mutex::default() }
    }

    /// `scan::scan`, without what stays here.
    pub fn scan(&self, root: &Path, state_dir: &Path) -> Result<Vec<Node>> {
        let earlier = std::mem::take(&mut self.last.lock().read);
        let (mut found, mut folders, mut outermost) = (LastScan::default(), Vec::new(), None::<RelPath>);
        let mut nodes = scan::scan(root, state_dir, |node| {
            if self.allows(&node.path) {
                return Ok(Visit::Take);
            }
            if !outermost.as_ref().is_some_and(|folder| node.path.is_at_or_inside(folder.as_str())) {
                let Some(reason) = judge(node, root, &earlier, &mut found)? else { return Ok(Visit::Take) };
                found.paths.insert(outermost.insert(node.path.clone()).clone(), reason);
            }
            if self.allowed.is_empty() {
                return Ok(Visit::Skip);
            }
            folders.extend((node.kind == NodeKind::Directory).then(|| node.clone()));
            Ok(Visit::OnlyEnter)
        })?;
        if !folders.is_empty() {
            // The folders that lead to an allowed file carry its privacy in their modes.
            let needed: HashSet<_> = nodes.iter().flat_map(|node| node.path.ancestors()).collect();
            nodes.extend(folders.into_iter().filter(|folder| needed.contains(&folder.path)));
            nodes.sort_by(|a, b| a.path.cmp(&b.path));
        }
        *self.last.lock() = found;
        Ok(nodes)
    }

    pub fn allows(&self, path: &RelPath) -> bool {
        !self.allowed.is_empty() && self.allowed.matches_within(path.as_str())
    }

    /// What the last scan left out, and why.
    pub fn paths(&self) -> BTreeMap<RelPath, WhyWithheld> {
        self.last.lock().paths.clone()
    }

    /// Whether the last scan left it out, alone or with its folder.
    pub fn covers(&self, path: &RelPath) -> bool {
        let paths = &self.last.lock().paths;
        (paths.contains_key(path) || path.ancestors().any(|folder| paths.contains_key(&folder)))
            && !self.allows(path)
    }

    /// Names what the last scan left out, unless it has been named before.
    pub fn log_news(&self) {
        let (mut logged, mut news) = (self.logged.lock(), Vec::from_iter(self.paths()));
        news.retain(|(path, _)| logged.insert(path.file_name().into()));
        news.sort_by_key(|(_, reason)| *reason != WhyWithheld::Credentials);
        let mut named: Vec<_> =
            news.iter().take(MOST_NAMED).map(|(path, reason)| format!("{path:?} ({reason})")).collect();
        named.extend((news.len() > MOST_NAMED).then(|| "more that `ckpt-sync explain` lists".into()));
        if !named.is_empty() {
            tracing::warn!(
                "these stay on this machine, unless --also-upload names them: {}",
                named.join(", ")
            );
        }
    }
}

fn judge(
    node: &Node,
    root: &Path,
    earlier: &HashMap<RelPath, (Stamp, bool)>,
    found: &mut LastScan,
) -> Result<Option<WhyWithheld>> {
    if let Some(reason) = secrets::by_name(&node.path) {
        return Ok(Some(reason));
    }
    if node.kind == NodeKind::Directory {
        let holds = |name: &str| node.path.under(root).join(name).exists();
        let is_download = DOWNLOADS.iter().any(|start| node.path.file_name().starts_with(start))
            && IN_A_DOWNLOAD.into_iter().any(holds);
        return Ok((is_download || holds(VIRTUAL_ENVIRONMENT)).then_some(WhyWithheld::ToolFiles));
    }
    if !node.is_file() || !secrets::may_be_credential(&node.path, node.stamp.size) {
        return Ok(None);
    }
    let is_credential = match earlier.get(&node.path) {
        Some((stamp, is_credential)) if *stamp == node.stamp => *is_credential,
        _ => secrets::is_credential(&node.path, &read_small(&node.path.under(root))?),
    };
    found.read.insert(node.path.clone(), (node.stamp, is_credential));
    Ok(is_credential.then_some(WhyWithheld::Credentials))
}

/// A file that is gone or closed to us reads as empty, since no upload can read that version either.
fn read_small(path: &Path) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    let file = File::options().read(true).custom_flags(libc::O_NOFOLLOW | libc::O_NONBLOCK).open(path);
    match file.and_then(|file| file.take(CREDENTIAL_BYTES).read_to_end(&mut bytes)) {
        Err(cause) if cause.kind() == ErrorKind::PermissionDenied => Ok(bytes),
        read => read.if_present("read", path).map(|_| bytes),
    }
}
