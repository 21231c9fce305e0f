//! Settings, URLs and sidecar.yaml. Bad input is refused here, before anything is touched.

mod compound;
pub mod description;
mod expand;
pub mod file;
pub mod launcher;
pub mod pattern;
mod settings;
pub mod table;
mod url;
mod values;

use std::path::{Path, PathBuf};

use crate::error::{Error, Kind, Result};

pub use settings::{LayoutChoice, LogFormat, Prefer, ReadyWhen, Settings};
pub use url::StoreUrl;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Direction {
    Publish,
    Follow,
}

/// One directory mirrored to or from one prefix.
#[derive(Clone, Debug)]
pub struct SyncSpec {
    pub direction: Direction,
    pub dir: PathBuf,
    pub url: StoreUrl,
    pub settings: Settings,
}

/// Refuses syncs that would fight each other, or feed on themselves.
pub fn check_syncs(syncs: &[SyncSpec]) -> Result<()> {
    let whole = |path: &Path| std::path::absolute(path).unwrap_or_else(|_| path.into());
    let refuse = |fault: String, remedy| Err(Error::new(Kind::Usage, fault).remedy(remedy));
    for (index, sync) in syncs.iter().enumerate() {
        let dir = whole(&sync.dir);
        if matches!(&sync.url, StoreUrl::Directory(store) if store.starts_with(&dir) || dir.starts_with(store))
        {
            return refuse(
                format!("{:?} and the store {} lie one inside the other", sync.dir, sync.url),
                "put them side by side",
            );
        }
        if sync.settings.state_dir.as_ref().is_some_and(|state_dir| dir.starts_with(whole(state_dir))) {
            return refuse(
                format!("the state directory holds {:?} itself", sync.dir),
                "give --state-dir a directory of its own",
            );
        }
        for other in &syncs[..index] {
            if whole(&other.dir) == dir {
                return refuse(format!("two syncs use {:?}", sync.dir), "give each a directory of its own");
            }
            let holds = |outer: &SyncSpec, inner: &SyncSpec| {
                outer.direction == Direction::Publish && whole(&inner.dir).starts_with(whole(&outer.dir))
            };
            if holds(sync, other) || holds(other, sync) {
                return refuse(
                    format!(
                        "{:?} and {:?} lie one inside the other, so the outer would publish the inner",
                        sync.dir, other.dir
                    ),
                    "put them side by side",
                );
            }
            if sync.settings.state_dir.is_some() && other.settings.state_dir == sync.settings.state_dir {
                return refuse(
                    "two syncs have the same state_dir".into(),
                    "set it in each sync, not at the top level",
                );
            }
            if other.url == sync.url
                && (other.direction, sync.direction) == (Direction::Publish, Direction::Publish)
            {
                return refuse(format!("two syncs publish to {}", sync.url), "give each a prefix of its own");
            }
        }
    }
    Ok(())
}
