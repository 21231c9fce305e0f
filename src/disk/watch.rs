//! File events, as hints that a scan is worthwhile and as a record of the order of writes. Everything works without them.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use notify::event::{AccessKind, AccessMode, ModifyKind, RenameMode};
use notify::{
    Config, Event, EventKind, EventKindMask, RecommendedWatcher, RecursiveMode, Watcher, WatcherKind,
};
use parking_lot::Mutex;
use tokio::sync::Notify;

use super::write_order::WriteOrder;

pub struct Hints {
    dir: PathBuf,
    ignored: PathBuf,
    arrived: Arc<Notify>,
    pub writes: WriteEvents,
    watched_inode: Option<u64>,
}

/// Gives the order of writes that a watch has recorded. The default has no watch, and so an empty order.
#[derive(Clone, Default)]
pub struct WriteEvents {
    watcher: Arc<Mutex<Option<RecommendedWatcher>>>,
    order: Arc<Mutex<Arc<WriteOrder>>>,
}

impl WriteEvents {
    /// It has every write that the kernel has told of by the time of the call.
    pub fn order(&self) -> Arc<WriteOrder> {
        // Only inotify tells when a file is closed.
        let mut watcher = self.watcher.lock();
        let Some(watcher) = watcher.as_mut().filter(|_| RecommendedWatcher::kind() == WatcherKind::Inotify)
        else {
            return Arc::default();
        };
        // An update reads the kernel's queue, and hands over those events before it answers the next.
        let is_drained = (0..2).all(|_| watcher.update_paths(Vec::new()).is_ok());
        if is_drained { self.order.lock().clone() } else { Arc::default() }
    }
}

impl Hints {
    pub fn new(dir: &Path, ignored: &Path) -> Self {
        Self {
            dir: dir.into(),
            ignored: ignored.into(),
            arrived: Arc::default(),
            writes: WriteEvents::default(),
            watched_inode: None,
        }
    }

    /// Starts to watch, or watches anew if the directory has been replaced.
    pub fn follow_directory(&mut self, replaced: bool) {
        let inode = std::fs::metadata(&self.dir).ok().map(|metadata| metadata.ino());
        if inode == self.watched_inode && !replaced {
            return;
        }
        if self.writes.watcher.lock().take().is_some() {
            Arc::make_mut(&mut self.writes.order.lock()).note_loss();
        }
        self.watched_inode = inode;
        *self.writes.watcher.lock() = self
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
        let (arrived, order) = (self.arrived.clone(), self.writes.order.clone());
        let (dir, ignored) = (self.dir.clone(), self.ignored.clone());
        let on_event = move |event: notify::Result<Event>| {
            match event.ok().filter(|event| !event.need_rescan()) {
                Some(event)
                    if !event.paths.is_empty() && event.paths.iter().all(|p| p.starts_with(&ignored)) =>
                {
                    return;
                }
                Some(event) => {
                    written_file(&event, &dir).inspect(|path| Arc::make_mut(&mut order.lock()).add(path));
                }
                None => Arc::make_mut(&mut order.lock()).note_loss(),
            }
            arrived.notify_one();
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

/// The file in `dir` whose write the event ends.
fn written_file<'a>(event: &'a Event, dir: &Path) -> Option<&'a str> {
    let ends_write = matches!(
        event.kind,
        EventKind::Access(AccessKind::Close(AccessMode::Write))
            | EventKind::Modify(ModifyKind::Name(RenameMode::To))
    );
    event.paths.first().filter(|_| ends_write)?.strip_prefix(dir).ok()?.to_str()
}

#[cfg(test)]
#[cfg(target_os = "linux")]
mod tests {
    use super::*;

    #[test]
    fn the_order_has_each_write_as_soon_as_it_is_made() {
        let dir = tempfile::tempdir().unwrap();
        let mut hints = Hints::new(dir.path(), &dir.path().join("ours"));
        hints.follow_directory(false);
        for round in 1..=200 {
            std::fs::write(dir.path().join("in_place"), "x").unwrap();
            std::fs::write(dir.path().join("draft"), "x").unwrap();
            std::fs::rename(dir.path().join("draft"), dir.path().join("renamed")).unwrap();
            std::fs::read(dir.path().join("renamed")).unwrap();
            let order = hints.writes.order();
            let count = |path| order.by_path().within(path, 0..order.end()).unwrap().len();
            assert_eq!(["in_place", "renamed"].map(count), [round; 2]);
        }
    }
}
