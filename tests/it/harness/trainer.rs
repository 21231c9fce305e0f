//! What trainers write and workers read. Every file says which save it belongs to, so a reader can
//! tell a whole checkpoint from a mixture with no other knowledge.

use std::collections::BTreeMap;
use std::fs;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

pub const STATE: &str = ".coach_checkpoint";
pub const SUFFIXES: [&str; 3] = [".data-00000-of-00001", ".index", ".meta"];

pub fn name(number: u64) -> String {
    format!("{number}_Step-{}.ckpt", number * 100)
}

/// A first line of the version and the size, and then that line's hash again and again.
pub fn content(version: &str, size: usize) -> Vec<u8> {
    let mut bytes = format!("{version} {size}\n").into_bytes();
    let filler = <sha2::Sha256 as sha2::Digest>::digest(&bytes);
    // An odd length, so that parts in the wrong order show.
    bytes.extend(&filler[..31].repeat(size / 31 + 1)[..size]);
    bytes
}

/// The version, if the bytes are all of it.
pub fn version_of(bytes: &[u8]) -> Option<String> {
    let line = str::from_utf8(bytes.split(|byte| *byte == b'\n').next()?).ok()?;
    let (version, size) = line.rsplit_once(' ')?;
    (content(version, size.parse().ok()?) == bytes).then(|| version.into())
}

/// The one version that all of a checkpoint's files have, or what is wrong.
pub fn whole(name: &str, read: impl Fn(&str) -> Option<Vec<u8>>) -> Result<String, String> {
    let versions = SUFFIXES.map(|suffix| read(&format!("{name}{suffix}")).as_deref().and_then(version_of));
    let is_whole = |version: &String| versions.iter().all(|other| other.as_ref() == Some(version));
    versions[0].clone().filter(is_whole).ok_or(format!("{name} has the versions {versions:?}"))
}

#[derive(Clone)]
pub struct Dir(pub PathBuf);

impl Dir {
    pub fn path(&self, path: &str) -> PathBuf {
        self.0.join(path)
    }

    pub fn write(&self, path: &str, bytes: impl AsRef<[u8]>) {
        fs::create_dir_all(self.path(path).parent().unwrap()).unwrap();
        fs::write(self.path(path), bytes).unwrap();
    }

    pub fn read(&self, path: &str) -> Option<Vec<u8>> {
        fs::read(self.path(path)).ok()
    }

    pub fn text(&self, path: &str) -> String {
        String::from_utf8(self.read(path).unwrap_or_default()).unwrap()
    }

    pub fn has(&self, path: &str) -> bool {
        self.path(path).symlink_metadata().is_ok()
    }

    pub fn remove(&self, path: &str) {
        fs::remove_file(self.path(path)).unwrap();
    }

    pub fn mode(&self, path: &str) -> u32 {
        self.path(path).metadata().unwrap().mode() & 0o777
    }

    pub fn set_mode(&self, path: &str, mode: u32) {
        fs::set_permissions(self.path(path), fs::Permissions::from_mode(mode)).unwrap();
    }

    /// Every file at any depth, ours included.
    pub fn all_files(&self) -> Vec<PathBuf> {
        let entries = walkdir::WalkDir::new(&self.0).into_iter().flatten();
        entries.filter(|entry| entry.file_type().is_file()).map(walkdir::DirEntry::into_path).collect()
    }

    /// The files that have these bytes somewhere in them.
    pub fn files_holding(&self, text: &str) -> Vec<PathBuf> {
        let holds =
            |file: &PathBuf| String::from_utf8_lossy(&fs::read(file).unwrap_or_default()).contains(text);
        self.all_files().into_iter().filter(holds).collect()
    }

    pub fn write_files(&self, name: &str, version: &str, size: usize) {
        for (suffix, size) in SUFFIXES.into_iter().zip([size, 100, 100]) {
            self.write(&format!("{name}{suffix}"), content(version, size));
        }
    }

    /// As Coach does: the files, and then the state file, rewritten in place.
    pub fn save_as(&self, number: u64, version: &str, size: usize) {
        self.write_files(&name(number), version, size);
        self.write(STATE, name(number));
    }

    pub fn save(&self, number: u64) {
        self.save_as(number, "first", 1000);
    }

    pub fn rotate_out(&self, number: u64) {
        SUFFIXES.iter().for_each(|suffix| self.remove(&format!("{}{suffix}", name(number))));
    }

    pub fn version(&self, number: u64) -> Result<String, String> {
        whole(&name(number), |path| self.read(path))
    }

    /// The checkpoint that the state file names, which must be whole, and its version.
    #[track_caller]
    pub fn current(&self) -> Option<(u64, String)> {
        let number = self.text(STATE).split_once('_')?.0.parse().unwrap();
        Some((number, self.version(number).unwrap()))
    }

    #[track_caller]
    pub fn await_checkpoint(&self, number: u64) {
        super::eventually(&format!("the state file names {number}"), || self.text(STATE) == name(number));
        self.version(number).unwrap();
    }

    #[track_caller]
    pub fn await_text(&self, path: &str, text: &str) {
        super::eventually(&format!("{path} holds {text:?}"), || {
            self.read(path).as_deref() == Some(text.as_bytes())
        });
    }

    /// The names of the files that were moved aside.
    pub fn aside(&self) -> Vec<String> {
        let files = walkdir::WalkDir::new(self.path(".ckpt-sync/aside"))
            .into_iter()
            .flatten()
            .filter(|entry| !entry.file_type().is_dir());
        let mut names: Vec<_> = files.map(|entry| entry.file_name().to_string_lossy().into_owned()).collect();
        names.sort();
        names
    }

    /// Everything but the protocol's own names. What a sidecar deletes during the walk is left out.
    fn entries(&self) -> impl Iterator<Item = (PathBuf, fs::Metadata)> {
        let is_data = |entry: &walkdir::DirEntry| {
            ![".ckpt-sync", ".ready", ".finished"].map(Path::new).contains(&Path::new(entry.file_name()))
        };
        let is_gone = |error: &walkdir::Error| {
            error.depth() > 0 && error.io_error().is_some_and(|io| io.kind() == std::io::ErrorKind::NotFound)
        };
        let entries = walkdir::WalkDir::new(&self.0).min_depth(1).into_iter().filter_entry(is_data);
        entries
            .map(|entry| entry.and_then(|entry| Ok((entry.path().to_owned(), entry.metadata()?))))
            .filter(move |entry| !entry.as_ref().is_err_and(is_gone))
            .map(Result::unwrap)
    }

    /// For each entry: its bytes or link target, its mode and its mtime.
    pub fn describe(&self) -> BTreeMap<PathBuf, (Vec<u8>, u32, i64, i64)> {
        let describe = |(path, metadata): (PathBuf, fs::Metadata)| {
            let link = fs::read_link(&path).map(|target| target.into_os_string().into_encoded_bytes());
            let bytes = link.or_else(|_| fs::read(&path)).unwrap_or_default();
            (
                path.strip_prefix(&self.0).unwrap().into(),
                (bytes, metadata.mode(), metadata.mtime(), metadata.mtime_nsec()),
            )
        };
        self.entries().map(describe).collect()
    }

    pub fn names(&self) -> Vec<String> {
        self.describe().keys().map(|path| path.to_string_lossy().into_owned()).collect()
    }
}
