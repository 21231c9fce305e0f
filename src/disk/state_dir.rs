//! The folder inside a synced directory that holds our own state. Only one ckpt-sync at a time can lock it, and the
//! lock ends with its process. So holding the lock proves that the last user of this directory is gone.

use std::fs::{self, File, TryLockError};
use std::io::{Read, Write};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use parking_lot::Mutex;

use super::ledger::Ledger;
use super::room::Room;
use super::side_ledger::SideLedger;
use super::timeline::Timeline;
use super::withheld::Withheld;
use super::{access, blocking, durable};
use crate::config::{Direction, ReadAccess, Settings, StoreUrl, SyncSpec};
use crate::error::{Error, IoContext, Kind, Result};
use crate::model::digest::Digest;
use crate::model::node::{Node, Stamp};
use crate::model::path::RelPath;
use crate::model::time::Reading;
use crate::model::{document, id, keys};

const OWNER: &str = "owner";
const LEDGER: &str = "state.json";
const SCRATCH: &str = "scratch";
pub const STAGING: &str = "staging";
pub const ASIDE: &str = "aside";
/// Accelerate saves into a folder of this name, and fails on any entry there that is no checkpoint. We
/// start before it does, so the name is all that we can go by.
const CROWDED: &str = "checkpoints";

pub struct StateDir {
    /// The synced directory, as an absolute path.
    pub dir: PathBuf,
    pub path: PathBuf,
    /// The same after a restart here, and different in a copy of the directory.
    pub id: String,
    pub side: SideLedger,
    pub withheld: Withheld,
    pub room: Arc<Room>,
    /// Who else is to read what is installed here.
    pub read_access: Option<ReadAccess>,
    timeline: Mutex<Timeline>,
    /// Those of the last scan, sorted. The next one shares their text.
    scanned_paths: Mutex<Vec<RelPath>>,
    /// What this directory's programs call `.ready` and `.finished`.
    marker_names: [Option<RelPath>; 2],
    /// The handshake and the alias.
    other_signals: Vec<RelPath>,
    ledger: Arc<Mutex<Arc<Ledger>>>,
    /// Absent for a directory that we may only read. Locked while the ledger is being written.
    owner: Option<Arc<Mutex<File>>>,
    /// Whether the work can go on if the ledger cannot be written.
    is_optional: bool,
}

pub fn locate(dir: &Path, setting: Option<&Path>) -> Result<PathBuf> {
    let dir = absolute(dir)?;
    let inside = dir.join(keys::PRIVATE);
    let beside = dir.parent().filter(|_| dir.ends_with(CROWDED) && !inside.exists()).and_then(|parent| {
        let beside = parent.join(keys::PRIVATE).join(CROWDED);
        (beside.exists() || can_stage_in(parent, &dir)).then_some(beside)
    });
    absolute(setting.or(beside.as_deref()).unwrap_or(&inside))
}

/// Whether we may write in `parent`, and rename from there into `dir`. The kernel compares the mounts
/// before it looks for the file, so this rename of nothing tells.
fn can_stage_in(parent: &Path, dir: &Path) -> bool {
    let nothing = format!("{}-{}", keys::PRIVATE, id::token());
    let renamed = fs::rename(parent.join(&nothing), dir.join(&nothing));
    let is_writable = !parent.exists() || nix::unistd::access(parent, nix::unistd::AccessFlags::W_OK).is_ok();
    is_writable && renamed.is_err_and(|cause| cause.kind() == std::io::ErrorKind::NotFound)
}

pub fn absolute(path: &Path) -> Result<PathBuf> {
    Ok(std::path::absolute(path).at("resolve", path)?.components().collect())
}

impl StateDir {
    pub fn open(spec: &SyncSpec) -> Result<Self> {
        let (dir, path) = (absolute(&spec.dir)?, locate(&spec.dir, spec.settings.state_dir.as_deref())?);
        durable::create_directories(&dir)?;
        Self::owned(spec, claim(&dir, &path)?, dir, path)
    }

    /// For commands that only read the directory. They go on if the disk is full or read-only.
    pub fn open_if_possible(spec: &SyncSpec) -> Result<Self> {
        let (dir, path) = (absolute(&spec.dir)?, locate(&spec.dir, spec.settings.state_dir.as_deref())?);
        match claim(&dir, &path) {
            Ok(claimed) => Ok(Self { is_optional: true, ..Self::owned(spec, claimed, dir, path)? }),
            Err(error) if error.kind == Kind::LeaseHeld => Err(error),
            Err(error) => {
                tracing::info!("going on without a state directory: {}", error.message());
                Self::read_only(&dir, &spec.settings, Some(&spec.url))
            }
        }
    }

    fn owned(spec: &SyncSpec, (owner, id): (File, String), dir: PathBuf, path: PathBuf) -> Result<Self> {
        let ledger = load_ledger(&path, Some(&spec.url))?;
        let scratch = path.join(SCRATCH);
        fs::remove_dir_all(&scratch).if_present("clear", &scratch)?;
        [STAGING, ASIDE].iter().try_for_each(|folder| access::close_folder(&path.join(folder)))?;
        let unowned = Self::at(dir, path, ledger, &spec.settings, true);
        let read_access = spec.settings.read_access.filter(|_| spec.direction == Direction::Follow);
        access::grant(&unowned.dir, read_access)?;
        Ok(Self { id, read_access, owner: Some(Arc::new(Mutex::new(owner))), ..unowned })
    }

    /// Reads the ledgers if it can, and keeps changes to them in memory.
    pub fn read_only(dir: &Path, settings: &Settings, url: Option<&StoreUrl>) -> Result<Self> {
        let path = locate(dir, settings.state_dir.as_deref())?;
        let ledger = load_ledger(&path, url).unwrap_or_default();
        Ok(Self::at(absolute(dir)?, path, ledger, settings, false))
    }

    fn at(dir: PathBuf, path: PathBuf, ledger: Ledger, settings: &Settings, is_writable: bool) -> Self {
        Self {
            side: SideLedger::load(&path, &ledger.url, is_writable),
            withheld: Withheld::all_but(settings.also_upload.clone()),
            room: Room::on(&dir),
            read_access: None,
            timeline: Mutex::default(),
            scanned_paths: Mutex::default(),
            is_optional: false,
            dir,
            path,
            id: id::token(),
            marker_names: [settings.ready_name.clone(), settings.finished_name.clone()],
            other_signals: settings.handshake.iter().chain(&settings.alias).cloned().collect(),
            ledger: Arc::new(Mutex::new(Arc::new(ledger))),
            owner: None,
        }
    }

    /// Where `.ready` or `.finished` is in this directory.
    pub fn marker(&self, usual: &str) -> PathBuf {
        let own = &self.marker_names[usize::from(usual == keys::FINISHED)];
        self.dir.join(own.as_ref().map_or(usual, RelPath::as_str))
    }

    /// All that may travel, sorted by path.
    pub fn scan(&self) -> Result<Vec<Node>> {
        let mut nodes = self.withheld.scan(&self.dir, &self.path)?;
        nodes.retain(|node| self.signals().all(|signal| *signal != node.path));
        share_paths(&mut nodes, &mut self.scanned_paths.lock());
        self.timeline.lock().date(&mut nodes, Reading::now());
        Ok(nodes)
    }

    /// The paths that travel by rules of their own, and never as data.
    pub fn signals(&self) -> impl Iterator<Item = &RelPath> {
        self.marker_names.iter().flatten().chain(&self.other_signals)
    }

    /// Whether the file is as we last published or installed it, with a checkpoint or by itself.
    pub fn is_synced(&self, path: &RelPath, stamp: Stamp) -> bool {
        self.side.is_synced(path, stamp) || self.ledger().saved_or_run_file_content(path, stamp).is_some()
    }

    pub fn is_writable(&self) -> bool {
        self.owner.is_some()
    }

    pub fn ledger(&self) -> Arc<Ledger> {
        self.ledger.lock().clone()
    }

    /// Claims the directory again if it has been deleted and made anew, and says whether it had been.
    /// It does not make the directory itself, which would fail the `mkdir` of whoever deleted it.
    pub fn reclaim(&self) -> Result<bool> {
        let Some(owner) = &self.owner else { return Ok(false) };
        if self.path.join(OWNER).exists() || !self.dir.is_dir() {
            return Ok(false);
        }
        let mut owner = owner.lock();
        *owner = claim(&self.dir, &self.path)?.0;
        durable::replace(&self.path.join(LEDGER), &document::encode(&*self.ledger())?)?;
        Ok(true)
    }

    /// Changes the ledger, durably. After an error the change still holds in memory.
    pub async fn record(&self, change: impl FnOnce(&mut Ledger)) -> Result<()> {
        {
            let mut current = self.ledger.lock();
            let mut changed = Ledger::clone(&current);
            change(&mut changed);
            if changed == **current {
                return Ok(());
            }
            *current = Arc::new(changed);
        }
        let Some(owner) = self.owner.clone() else { return Ok(()) };
        let (path, ledger) = (self.path.join(LEDGER), self.ledger.clone());
        let written = blocking(move || {
            let _turn = owner.lock();
            let latest = ledger.lock().clone();
            durable::replace_with(&path, |file| document::write(&*latest, file))
        });
        match written.await {
            Err(error) if self.is_optional => {
                tracing::info!("going on without a record: {}", error.message())
            }
            written => written?,
        }
        Ok(())
    }

    /// Returns once the disk answers, and no write of the ledger is under way.
    pub fn touch(&self) -> Result<()> {
        let _turn = self.owner.as_ref().map(|owner| owner.lock());
        fs::read_dir(&self.dir).map(drop).at("list", &self.dir)
    }

    /// A new empty directory on the same file system, which goes when the value is dropped.
    pub fn scratch(&self) -> Result<Scratch> {
        Scratch::at(self.spare_path()?)
    }

    /// A free name on the same file system, which nobody else can reach.
    pub fn spare_path(&self) -> Result<PathBuf> {
        let folder = self.path.join(SCRATCH);
        durable::create_private_folder(&folder).map(|()| folder.join(format!("s{}", id::token())))
    }
}

fn share_paths(nodes: &mut [Node], known: &mut Vec<RelPath>) {
    let mut earlier = std::mem::take(known).into_iter().peekable();
    for node in nodes.iter_mut() {
        while let Some(path) = earlier.next_if(|path| *path <= node.path) {
            if path == node.path {
                node.path = path;
            }
        }
    }
    *known = nodes.iter().map(|node| node.path.clone()).collect();
}

/// The locked owner file, and the directory's id.
fn claim(dir: &Path, state_dir: &Path) -> Result<(File, String)> {
    durable::create_directories(state_dir)?;
    let path = state_dir.join(OWNER);
    if File::create_new(&path).is_ok() {
        access::inherit_owner(&path);
    }
    let mut owner = File::options().read(true).append(true).create(true).open(&path).at("open", &path)?;
    match owner.try_lock() {
        Ok(()) => {}
        Err(TryLockError::WouldBlock) => {
            return Err(Error::new(Kind::LeaseHeld, format!("another ckpt-sync is using {dir:?}"))
                .remedy("stop it first; to make a running publisher upload now, use `ckpt-sync flush`"));
        }
        Err(TryLockError::Error(cause)) => {
            return Err(Error::io("lock", &path, &cause).remedy("use a file system that supports flock"));
        }
    }
    let mut token = Vec::new();
    (&owner).take(64).read_to_end(&mut token).at("read", &path)?;
    if token.is_empty() {
        token = id::token().into_bytes();
        owner.write_all(&token).and_then(|()| owner.sync_all()).at("write", &path)?;
    }
    token.extend(owner.metadata().at("inspect", &path)?.ino().to_le_bytes());
    Ok((owner, hex::encode(&Digest::of(token).as_bytes()[..8])))
}

pub struct Scratch(pub PathBuf);

impl Scratch {
    pub fn at(path: PathBuf) -> Result<Self> {
        fs::create_dir_all(&path).at("create the directory", &path).map(|()| Self(path))
    }
}

impl Drop for Scratch {
    fn drop(&mut self) {
        // What is left is cleared at the next start.
        let _ = fs::remove_dir_all(&self.0);
    }
}

/// With no `url`, the ledger is accepted whichever prefix it was written for.
fn load_ledger(state_dir: &Path, url: Option<&StoreUrl>) -> Result<Ledger> {
    let (path, url) = (state_dir.join(LEDGER), url.map(StoreUrl::to_string).unwrap_or_default());
    let blank = Ledger { url: url.clone(), ..Ledger::default() };
    let Some(bytes) = fs::read(&path).if_present("read", &path)? else { return Ok(blank) };
    match document::decode::<Ledger>(&bytes, &format!("{path:?}")) {
        Ok(ledger) if ledger.url == url || url.is_empty() => Ok(ledger),
        // What we know of the directory itself holds for any prefix.
        Ok(ledger) => {
            Ok(Ledger { url, held: Vec::new(), run_files: Default::default(), rewinds: 0, ..ledger })
        }
        Err(error) if error.kind == Kind::Damaged => {
            tracing::warn!("{error}; starting without it");
            Ok(blank)
        }
        Err(error) => Err(error),
    }
}
