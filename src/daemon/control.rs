//! The socket in a publisher's state directory: one line of JSON each way. Whoever may write to the
//! checkpoint directory may use it, with no credentials.

use std::fs::{self, File};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::{UnixListener, UnixStream};
use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio_util::task::AbortOnDropHandle;
use tracing::Instrument;

use crate::disk::state_dir::StateDir;
use crate::error::{Error, IoContext, Kind, Result};
use crate::publish::{Flush, Flushed, Handle, Leaseless};

const SOCKET: &str = "control.sock";
/// The shorter of Linux's and macOS's `sun_path`.
const SOCKET_PATH_BYTES: usize = 104;
const LINE_BYTES: u64 = 64 * 1024;

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Request {
    Flush { finish: bool },
    IsReady,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Reply {
    Flushed(Box<Flushed>),
    IsReady(bool),
    Failed(Error),
}

#[derive(Clone)]
pub(super) enum Flusher {
    Publisher(Handle),
    Leaseless(Leaseless),
}

impl Flusher {
    pub(super) async fn flush(&self, flush: Flush) -> Result<Flushed> {
        match self {
            Self::Publisher(handle) => handle.flush(flush).await,
            Self::Leaseless(sync) => sync.flush(flush).await,
        }
    }

    pub(super) fn distrust_quiet(&self, distrusts: bool) {
        match self {
            Self::Publisher(handle) => handle.distrust_quiet(distrusts),
            Self::Leaseless(sync) => sync.distrust_quiet(distrusts),
        }
    }
}

/// Calls `use_path` with a name for the socket that is short enough.
fn with_socket_path<T>(state_dir: &Path, use_path: impl FnOnce(&Path) -> io::Result<T>) -> io::Result<T> {
    let path = state_dir.join(SOCKET);
    if path.as_os_str().len() < SOCKET_PATH_BYTES {
        return use_path(&path);
    }
    let dir = File::open(state_dir)?;
    use_path(Path::new(&format!("/proc/self/fd/{}/{SOCKET}", dir.as_raw_fd())))
}

fn bind(state: &StateDir) -> io::Result<UnixListener> {
    let path = state.path.join(SOCKET);
    // We hold the state directory's lock, so a socket here is a dead one.
    let _ = fs::remove_file(&path);
    let listener = with_socket_path(&state.path, |path| UnixListener::bind(path))?;
    fs::set_permissions(
        &path,
        fs::Permissions::from_mode(fs::metadata(&state.dir)?.permissions().mode() & 0o666 | 0o600),
    )?;
    Ok(listener)
}

pub(super) struct Server {
    _task: AbortOnDropHandle<()>,
    state: Arc<StateDir>,
}

impl Drop for Server {
    fn drop(&mut self) {
        // A socket would trip tools that archive the directory.
        let _ = fs::remove_file(self.state.path.join(SOCKET));
    }
}

pub(super) fn serve(state: Arc<StateDir>, publisher: watch::Receiver<Option<Flusher>>) -> Server {
    let warn = |cause: &io::Error| {
        tracing::warn!(
            "`ckpt-sync flush` will not work: cannot make its socket: {cause}. To fix: put --state-dir on a local disk"
        )
    };
    let (mut listener, home) = (bind(&state).inspect_err(warn).ok(), state.clone());
    let task = async move {
        let mut clients = JoinSet::new();
        while let Some(bound) = &listener {
            match tokio::time::timeout(Duration::from_millis(500), bound.accept()).await {
                Ok(Ok((stream, _))) => drop(clients.spawn(answer(stream, publisher.clone()))),
                Ok(Err(_)) => tokio::time::sleep(Duration::from_millis(100)).await,
                // The directory may have been deleted and made anew.
                Err(_) if !home.path.join(SOCKET).exists() => listener = bind(&home).ok().or(listener),
                Err(_) => while clients.try_join_next().is_some() {},
            }
        }
    };
    Server { _task: AbortOnDropHandle::new(tokio::spawn(task.in_current_span())), state }
}

async fn answer(mut stream: UnixStream, mut publisher: watch::Receiver<Option<Flusher>>) -> io::Result<()> {
    let reply = match serde_json::from_str(&read_line(&mut stream).await?) {
        Ok(Request::IsReady) => Reply::IsReady(publisher.borrow().is_some()),
        Ok(Request::Flush { finish }) => {
            let flushed = async {
                let handle = publisher.wait_for(Option::is_some).await.ok()?.clone()?;
                Some(handle.flush(Flush { finish, ..Flush::default() }).await)
            };
            tokio::select! {
                Some(flushed) = flushed => flushed.map_or_else(Reply::Failed, |flushed| Reply::Flushed(flushed.into())),
                // A caller that has given up must not finish the run later.
                _ = stream.read_u8() => return Ok(()),
            }
        }
        Err(_) => Reply::Failed(
            Error::new(Kind::Usage, "the publisher does not know this request").remedy("upgrade it"),
        ),
    };
    stream.write_all(format!("{}\n", serde_json::to_string(&reply)?).as_bytes()).await
}

async fn read_line(stream: &mut UnixStream) -> io::Result<String> {
    let mut line = String::new();
    BufReader::new(stream.take(LINE_BYTES)).read_line(&mut line).await.map(|_| line)
}

/// `None` if no publisher is running there.
async fn ask(state_dir: &Path, request: Request) -> Result<Option<Reply>> {
    let socket = state_dir.join(SOCKET);
    let connected = match with_socket_path(state_dir, |path| std::os::unix::net::UnixStream::connect(path)) {
        Err(cause) if cause.kind() == io::ErrorKind::ConnectionRefused => return Ok(None),
        other => other.if_present("connect to", &socket)?,
    };
    let Some(stream) = connected else { return Ok(None) };
    let exchange = async {
        stream.set_nonblocking(true)?;
        let mut stream = UnixStream::from_std(stream)?;
        stream.write_all(format!("{}\n", serde_json::to_string(&request)?).as_bytes()).await?;
        Ok::<_, io::Error>(serde_json::from_str(&read_line(&mut stream).await?)?)
    };
    exchange.await.map(Some).map_err(|_| {
        Error::new(Kind::Other, "the publisher stopped before it answered").remedy("see its log")
    })
}

pub async fn flush(state_dir: &Path, finish: bool) -> Result<Flushed> {
    match ask(state_dir, Request::Flush { finish }).await? {
        Some(Reply::Flushed(flushed)) => Ok(*flushed),
        Some(Reply::Failed(error)) => Err(error),
        _ => Err(Error::new(Kind::Other, format!("no publisher is running with the state directory {state_dir:?}"))
            .remedy("start `ckpt-sync publish`, pass the same --state-dir as it has, or upload once with `ckpt-sync push`")),
    }
}

/// `None` if no publisher answers there.
pub async fn is_ready(state_dir: &Path) -> Option<bool> {
    ask(state_dir, Request::IsReady).await.ok()?.map(|reply| matches!(reply, Reply::IsReady(true)))
}
