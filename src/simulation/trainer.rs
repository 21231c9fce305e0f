//! A trainer that resumes from its directory and saves at random. It writes each file in two halves,
//! closing it in between, so that a kill can leave anything that a real one could.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use nix::fcntl::AT_FDCWD;
use nix::sys::stat::{UtimensatFlags, utimensat};
use nix::sys::time::TimeSpec;
use tokio::time::sleep;

use super::world::{World, one_in, up_to};
use crate::model::keys;
use crate::weights;

pub type Files = BTreeMap<String, Vec<u8>>;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Style {
    /// Numbered names, with the state file rewritten in place.
    Coach,
    /// Numbered names, with the state file replaced by a rename.
    Tensorflow,
    /// One name for every save, under TensorFlow's state file.
    FixedName,
    /// No state file at all.
    Snapshot,
    /// Numbered folders with a marker inside.
    Folder,
    /// Numbered torch files, which all share `BEST`.
    Single,
}

pub const MARKER: &str = "trainer_state.json";
pub const BEST: &str = "best.ckpt";
/// Side files: a log that gets a line before each save, and what a trainer of named checkpoints writes last.
pub const LOG: &str = "train.log";
pub const EXPORT: &str = "final.onnx";

/// It is the size of several parts.
pub fn export(version: usize) -> Vec<u8> {
    format!("{version:04}e").repeat(130).into()
}

#[derive(Clone, Debug)]
pub struct Save {
    pub name: String,
    pub number: u64,
    pub files: Files,
}

impl Style {
    pub fn state_path(self) -> Option<&'static str> {
        match self {
            Self::Coach => Some(".coach_checkpoint"),
            Self::Tensorflow | Self::FixedName => Some("checkpoint"),
            Self::Snapshot | Self::Folder | Self::Single => None,
        }
    }

    pub fn state_text(self, name: &str) -> String {
        if self == Self::Coach { name.into() } else { format!("model_checkpoint_path: \"{name}\"\n") }
    }

    /// The name that a state file's bytes hold.
    pub fn named(self, state: &[u8]) -> String {
        let text = String::from_utf8_lossy(state);
        text.split('"').nth(1).unwrap_or(&text).into()
    }

    pub fn save(self, number: u64, version: usize) -> Save {
        let name = match self {
            Self::Coach => format!("{number}_Step-{number}00.ckpt"),
            Self::Tensorflow => format!("ckpt-{number}"),
            Self::FixedName => "model.ckpt".into(),
            Self::Snapshot => "snapshot".into(),
            Self::Folder => format!("checkpoint-{number}"),
            Self::Single => format!("epoch=0-step={number}.ckpt"),
        };
        if self == Self::Single {
            let bytes = weights::torch_with(number, &[("version", &format!("{version:04}{version:04}"))], 2);
            return Save { files: [(name.clone(), bytes)].into(), name, number };
        }
        // The data is the size of several parts, and the snapshot's too large to lie in the manifest.
        // Half of the saves have the same first part.
        let frozen = if one_in(2) { "ice ".repeat(100) } else { String::new() };
        let data = frozen + &format!("{version:04} ").repeat(if self == Self::Snapshot { 250 } else { 130 });
        let paths = match self {
            Self::Snapshot => ["sub/w.pt", "meta.json", "frozen.pt"].map(String::from),
            Self::Folder => {
                ["model.safetensors", "optimizer.pt", "rng_state.pth"].map(|file| format!("{name}/{file}"))
            }
            _ => [".data-00000-of-00001", ".index", ".frozen"].map(|suffix| format!("{name}{suffix}")),
        };
        // Versions differ in at least two bits, or one flipped on the way could turn one into another.
        let mut files: Files = paths
            .into_iter()
            .zip(
                [data, format!("{version:04}{version:04}ix"), "never changes".into()].map(String::into_bytes),
            )
            .collect();
        if one_in(3) {
            let stem = if self == Self::Folder { format!("{name}/some") } else { name.clone() };
            files.insert(format!("{stem}.extra.npy"), format!("{version:04}{version:04}ex").into());
        }
        if self == Self::Folder {
            // Some are too large to lie in the manifest.
            let text = format!("{version:04}").repeat(if one_in(2) { 2 } else { 300 });
            files.insert(format!("{name}/{MARKER}"), format!(r#"{{"version": "{text}"}}"#).into());
        }
        Save { name, number, files }
    }
}

pub fn read_files(dir: &Path) -> Files {
    let entries = walkdir::WalkDir::new(dir)
        .into_iter()
        .filter_entry(|entry| entry.file_name() != keys::PRIVATE)
        .flatten();
    let read = |entry: walkdir::DirEntry| {
        Some((entry.path().strip_prefix(dir).ok()?.to_str()?.to_owned(), fs::read(entry.path()).ok()?))
    };
    entries.filter(|entry| entry.file_type().is_file()).filter_map(read).collect()
}

pub struct Trainer {
    world: Arc<World>,
    dir: PathBuf,
    /// The last save in the directory.
    previous: Option<Save>,
}

impl Drop for Trainer {
    fn drop(&mut self) {
        self.world.facts.lock().running_trainers.remove(&self.dir);
    }
}

impl Trainer {
    pub fn new(world: &Arc<World>, dir: &Path, resumed: Option<Save>) -> Self {
        world.facts.lock().running_trainers.insert(dir.into());
        Self { world: world.clone(), dir: dir.into(), previous: resumed }
    }

    pub async fn run(mut self) {
        let (keeps, mut on_disk) = (fastrand::usize(1..4), Vec::<Save>::new());
        loop {
            sleep(if one_in(3) { up_to(300) } else { up_to(7000) }).await;
            let is_last = self.world.facts.lock().wants_finish;
            let saves_again = one_in(4) && self.world.style != Style::Single;
            let number = self.previous.as_ref().map_or(1, |save| save.number + u64::from(!saves_again));
            let log = fs::read(self.dir.join(LOG)).unwrap_or_default();
            self.write(LOG, &[log, format!("saving {number}\n").into()].concat()).await;
            let (save, version) = self.save(number).await;
            on_disk.retain(|earlier| earlier.name != save.name);
            on_disk.push(save);
            for old in on_disk.drain(..on_disk.len().saturating_sub(keeps)).collect::<Vec<_>>() {
                for path in old.files.keys() {
                    fs::remove_file(self.dir.join(path)).unwrap();
                    sleep(up_to(100)).await;
                }
                if self.world.style == Style::Folder {
                    // It may still hold a file of half a first save that was restored.
                    fs::remove_dir_all(self.dir.join(old.name)).unwrap();
                }
            }
            if self.world.style == Style::Single && !self.dir.join(BEST).exists() {
                self.write(BEST, &weights::torch_with(0, &[("padding", &"x".repeat(700))], 2)).await;
            }
            if is_last {
                if self.world.style != Style::Snapshot {
                    // Before the first commit, `auto` would take newer weights for a reason to make a snapshot.
                    while self.world.facts.lock().memo.head.plain.is_none() {
                        sleep(Duration::from_secs(1)).await;
                    }
                    self.write(EXPORT, &export(version)).await;
                }
                self.world.facts.lock().last = Some(version);
                return self.write(keys::FINISHED, b"").await;
            }
        }
    }

    async fn save(&mut self, number: u64) -> (Save, usize) {
        let (style, version) = (self.world.style, self.world.facts.lock().saves.len());
        self.world.facts.lock().saves.push(None);
        let save = style.save(number, version);
        let replaced = self
            .previous
            .take()
            .filter(|previous| previous.name == save.name)
            .map(|previous| previous.files)
            .unwrap_or_default();
        self.world.note(format_args!(
            "{:?} begins version {version} of {}",
            self.dir.file_name().unwrap(),
            save.name
        ));
        if style == Style::Folder {
            let mut facts = self.world.facts.lock();
            let old =
                facts.saves.iter().position(|old| old.as_ref().is_some_and(|old| old.files == replaced));
            facts.destroyed.extend(old);
        }
        let is_new = |(path, bytes): &(&String, &Vec<u8>)| replaced.get(*path) != Some(bytes);
        for (index, (path, bytes)) in save.files.iter().filter(is_new).enumerate() {
            sleep(up_to(100)).await;
            self.write(path, &bytes[..bytes.len() / 2]).await;
            if index == 0 {
                replaced
                    .keys()
                    .filter(|path| !save.files.contains_key(*path))
                    .for_each(|path| fs::remove_file(self.dir.join(path)).unwrap());
            }
            sleep(up_to(200)).await;
            self.write(path, bytes).await;
        }
        self.world.facts.lock().saves[version] = Some(save.clone());
        if let Some(state) = style.state_path() {
            sleep(up_to(100)).await;
            let draft = if style == Style::Coach { state } else { "checkpoint.tmp1" };
            self.write(draft, b"").await;
            sleep(up_to(50)).await;
            self.write(draft, style.state_text(&save.name).as_bytes()).await;
            fs::rename(self.dir.join(draft), self.dir.join(state)).unwrap();
        }
        self.world.note(format_args!("{:?} has saved version {version}", self.dir.file_name().unwrap()));
        self.previous = Some(save.clone());
        (save, version)
    }

    async fn write(&self, path: &str, bytes: &[u8]) {
        write(&self.world, &self.dir.join(path), bytes);
    }
}

/// The mtime comes from the paused clock, on which every write takes a moment.
pub fn write(world: &World, path: &Path, bytes: &[u8]) {
    fs::create_dir_all(path.parent().unwrap()).unwrap();
    fs::write(path, bytes).unwrap();
    touch(world, path);
}

/// Gives a file, a folder or a link the time of the paused clock.
pub fn touch(world: &World, path: &Path) {
    let ticks = world.facts.lock().trace.len() as u64;
    let mtime = TimeSpec::from(
        Duration::from_secs(1_000_000_000) + world.started.elapsed() + Duration::from_nanos(ticks),
    );
    utimensat(AT_FDCWD, path, &TimeSpec::UTIME_OMIT, &mtime, UtimensatFlags::NoFollowSymlink).unwrap();
}
