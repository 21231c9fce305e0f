//! File events as hints that a scan is worthwhile. Nothing depends on one arriving.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use notify::{Config, Event, EventKindMask, RecommendedWatcher, RecursiveMode, Watcher};
use tokio::sync::Notify;

pub struct Hints {
    dir: PathBuf,
    ignored: PathBuf,
    arrived: Arc<Notify>,
    watcher: Option<RecommendedWatcher>,
    watched_inode: Option<u64>,
}

impl Hints {
    pub fn new(dir: &Path, ignored: &Path) -> Self {
        Self {
            dir: dir.into(),
            ignored: ignored.into(),
            arrived: Arc::default(),
            watcher: None,
            watched_inode: None,
        }
    }

    /// Starts to watch, or watches anew if the directory has been replaced.
    pub fn follow_directory(&mut self, replaced: bool) {
        let inode = std::fs::metadata(&self.dir).ok().map(|metadata| metadata.ino());
        if inode == self.watched_inode && !replaced {
            return;
        }
        self.watched_inode = inode;
        self.watcher = self
            .watch()
            .inspect_err(|cause| {
                tracing::warn!(
                    "no file events for {:?} ({cause}); only the periodic scan will find checkpoints",
                    self.dir
                )
            })
            .ok();
    }

    fn watch(&self) -> notify::Result<RecommendedWatcher> {
        let (arrived, ignored) = (self.arrived.clone(), self.ignored.clone());
        let on_event = move |event: notify::Result<Event>| {
            let is_ours =
                |event: Event| !event.paths.is_empty() && event.paths.iter().all(|p| p.starts_with(&ignored));
            if !event.is_ok_and(is_ours) {
                arrived.notify_one();
            }
        };
        // Opens would make our own reads wake us, and writes come by the thousand during a save.
        let kinds = (EventKindMask::CORE | EventKindMask::ACCESS_CLOSE) - EventKindMask::MODIFY_DATA;
        let config = Config::default().with_follow_symlinks(false).with_event_kinds(kinds);
        let mut watcher = RecommendedWatcher::new(on_event, config)?;
        watcher.watch(&self.dir, RecursiveMode::Recursive)?;
        Ok(watcher)
    }

    pub async fn next(&self) {
        self.arrived.notified().await;
    }
}
