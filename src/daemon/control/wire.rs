//! The messages on the socket. An `exec` may outlive an upgrade of its publisher, so their names do not change.

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::UnixStream;

use crate::error::Error;
use crate::publish::Flushed;
use crate::session::ExecArrival;

pub const SOCKET: &str = "control.sock";

/// The shorter of Linux's and macOS's `sun_path`.
const SOCKET_PATH_BYTES: usize = 104;

/// A reply may name every side file that was left out.
const LINE_BYTES: u64 = 16 * 1024 * 1024;

#[derive(Clone, Copy, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Request {
    Flush {
        finish: bool,
    },
    IsReady,
    /// From `exec`, which keeps the connection for as long as its trainer runs. If it breaks, the trainer has died.
    Attend(ExecArrival),
    /// On that connection, once the trainer is told to stop and when it exits: whether it is, or may yet be, killed.
    #[serde(rename = "distrust_quiet")]
    Ending(bool),
    Leave,
    AwaitSave {
        asked_ns: i64,
    },
    LastFlush {
        finish: bool,
        finish_anyway: bool,
        #[serde(rename = "distrusts_quiet")]
        was_killed: bool,
        #[serde(default)]
        is_before_rerun: bool,
    },
}

#[derive(Serialize, Deserialize)]
pub struct Welcome {
    /// Relative to the directory.
    pub resume_from: Option<PathBuf>,
    pub has_checkpoints: bool,
    /// The settings of a command that the publisher has, and cannot use.
    pub unused: Vec<String>,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Reply {
    Flushed(Box<Flushed>),
    IsReady(bool),
    Attending(Welcome),
    Saved,
    /// Tells a connected `exec` that the other nodes of the job start anew, so that its trainer must stop.
    #[serde(rename = "outlived")]
    Superseded,
    Failed(Error),
}

pub fn inode(dir: &Path) -> Option<u64> {
    dir.metadata().ok().map(|metadata| metadata.ino())
}

/// Calls `use_path` with a name for the socket that is short enough.
pub fn with_socket_path<T>(state_dir: &Path, use_path: impl FnOnce(&Path) -> io::Result<T>) -> io::Result<T> {
    let path = state_dir.join(SOCKET);
    if path.as_os_str().len() < SOCKET_PATH_BYTES {
        return use_path(&path);
    }
    let dir = File::open(state_dir)?;
    use_path(Path::new(&format!("/proc/self/fd/{}/{SOCKET}", dir.as_raw_fd())))
}

pub struct Line {
    stream: BufReader<UnixStream>,
    /// What has come of the next message, so that a read can be cancelled.
    partial: Vec<u8>,
}

impl Line {
    pub fn on(stream: UnixStream) -> Self {
        Self { stream: BufReader::new(stream), partial: Vec::new() }
    }

    pub async fn send(&mut self, message: &impl Serialize) -> io::Result<()> {
        self.stream.write_all(format!("{}\n", serde_json::to_string(message)?).as_bytes()).await
    }

    /// Fails as `UnexpectedEof` once the other side is gone, and as `InvalidData` for a message of a later version.
    pub async fn receive<T: DeserializeOwned>(&mut self) -> io::Result<T> {
        (&mut self.stream).take(LINE_BYTES).read_until(b'\n', &mut self.partial).await?;
        Ok(serde_json::from_slice(&std::mem::take(&mut self.partial))?)
    }
}
