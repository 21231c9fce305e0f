//! The other end of the socket. `flush` and `wait` ask once. `exec` outlasts a publisher that restarts: it asks
//! again until one answers, and tells each that its trainer is running.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use tokio::net::UnixStream;
use tokio::sync::{Notify, watch};
use tokio::time::{Instant, sleep};
use tokio_util::sync::CancellationToken;

use super::{Arrival, EXITED, Line, Reply, Request, SOCKET, Welcome, inode, with_socket_path};
use crate::config::Settings;
use crate::daemon::lifecycle::Lifecycle;
use crate::disk::state_dir;
use crate::error::{Error, IoContext, Kind, Result};
use crate::model::time::spoken;
use crate::publish::{Flush, Flushed};

/// A try costs one system call.
const BETWEEN_TRIES: Duration = Duration::from_millis(100);
/// A publisher that is gone for less than this is only restarting.
const WAITING_LINE_EVERY: Duration = Duration::from_secs(10);

/// `None` if no publisher is running there.
fn connect(state_dir: &Path) -> Result<Option<Line>> {
    let connected = with_socket_path(state_dir, |path| std::os::unix::net::UnixStream::connect(path));
    match connected.and_then(|stream| stream.set_nonblocking(true).and(UnixStream::from_std(stream))) {
        Err(cause) if cause.kind() == io::ErrorKind::ConnectionRefused => Ok(None),
        other => Ok(other.if_present("connect to", &state_dir.join(SOCKET))?.map(Line::on)),
    }
}

async fn exchange(line: &mut Line, request: Request) -> io::Result<Reply> {
    line.send(&request).await?;
    line.receive().await
}

fn absent(state_dir: &Path) -> Error {
    Error::new(Kind::Other, format!("no publisher is running with the state directory {state_dir:?}"))
        .remedy("start `ckpt-sync publish`, pass the same --state-dir as it has, or upload once with `ckpt-sync push`")
}

fn flushed(reply: Reply) -> Result<Flushed> {
    match reply {
        Reply::Flushed(flushed) => Ok(*flushed),
        Reply::Failed(error) => Err(error),
        _ => Err(misheard()),
    }
}

fn misheard() -> Error {
    Error::new(Kind::Other, "the publisher answered another question")
        .remedy("use the same version on both sides")
}

pub async fn flush(state_dir: &Path, finish: bool) -> Result<Flushed> {
    let mut line = connect(state_dir)?.ok_or_else(|| absent(state_dir))?;
    let reply = exchange(&mut line, Request::Flush { finish }).await;
    flushed(reply.map_err(|_| {
        Error::new(Kind::Other, "the publisher stopped before it answered").remedy("see its log")
    })?)
}

/// `None` if no publisher answers there.
pub async fn is_ready(state_dir: &Path) -> Option<bool> {
    let reply = exchange(&mut connect(state_dir).ok()??, Request::IsReady).await.ok()?;
    Some(matches!(reply, Reply::IsReady(true)))
}

pub struct Remote {
    dir: PathBuf,
    settings: Settings,
    outlived: CancellationToken,
    has_checkpoints: AtomicBool,
    distrusts_quiet: watch::Sender<bool>,
    leaves: Notify,
}

/// The connection that shows that the trainer is alive.
pub struct Attendance(Line);

impl Remote {
    pub fn new(dir: &Path, life: &Lifecycle) -> Self {
        Self {
            dir: dir.into(),
            settings: life.settings.clone(),
            outlived: life.outlived.clone(),
            has_checkpoints: true.into(),
            distrusts_quiet: watch::Sender::new(false),
            leaves: Notify::new(),
        }
    }

    /// It may change when the publisher makes it.
    pub fn state_dir(&self) -> Result<PathBuf> {
        state_dir::locate(&self.dir, self.settings.state_dir.as_deref())
    }

    pub(super) fn has_checkpoints(&self) -> bool {
        self.has_checkpoints.load(Relaxed)
    }

    /// Fails once no publisher has been there for `patience`.
    async fn ask(&self, request: impl Fn() -> Request, patience: Duration) -> Result<(Reply, Line)> {
        let (mut missed, mut logged) = (Instant::now(), Instant::now());
        loop {
            let state_dir = self.state_dir()?;
            if let Some(mut line) = connect(&state_dir)? {
                match exchange(&mut line, request()).await {
                    Ok(Reply::Failed(error)) if error.kind == Kind::Changed => {}
                    Ok(Reply::Failed(error)) => return Err(error),
                    Ok(reply) => return Ok((reply, line)),
                    Err(_) => {}
                }
                missed = Instant::now();
            } else if missed.elapsed() >= patience {
                return Err(absent(&state_dir)
                    .with_kind(Kind::TimedOut)
                    .context(format!("after {}", spoken(patience))));
            } else if missed.max(logged).elapsed() >= WAITING_LINE_EVERY {
                tracing::warn!("still waiting: {}", absent(&state_dir));
                logged = Instant::now();
            }
            sleep(BETWEEN_TRIES).await;
        }
    }

    /// With `restores`, the publisher first restores the directory.
    pub async fn attend(&self, restores: bool) -> Result<(Attendance, Welcome)> {
        let request = || {
            let distrusts_quiet = *self.distrusts_quiet.borrow();
            Request::Attend(Arrival {
                restores,
                distrusts_quiet,
                ranks: self.settings.ranks,
                inode: inode(&self.dir),
            })
        };
        let (Reply::Attending(welcome), line) = self.ask(request, Duration::MAX).await? else {
            return Err(misheard());
        };
        self.has_checkpoints.store(welcome.has_checkpoints, Relaxed);
        Ok((Attendance(line), welcome))
    }

    /// Returns after `leave`, and fails if the publisher has lost its lease.
    pub async fn stay(&self, Attendance(mut line): Attendance) -> Result<()> {
        let mut distrusts = self.distrusts_quiet.subscribe();
        loop {
            let is_broken = tokio::select! {
                () = self.leaves.notified() => {
                    // If it is gone, there is nobody to tell.
                    let _ = line.send(&Request::Leave).await;
                    return Ok(());
                }
                _ = distrusts.changed() => {
                    let distrusts = *distrusts.borrow_and_update();
                    line.send(&Request::DistrustQuiet(distrusts)).await.is_err()
                }
                reply = line.receive() => match reply {
                    Ok(Reply::Failed(error)) => return Err(error),
                    Ok(Reply::Outlived) => {
                        self.outlived.cancel();
                        false
                    }
                    _ => true,
                },
            };
            if is_broken {
                tracing::warn!("the publisher is gone; the command runs on while it restarts");
                tokio::select! {
                    () = self.leaves.notified() => return Ok(()),
                    attended = self.attend(false) => line = attended?.0.0,
                }
                tracing::info!("the publisher is back");
            }
        }
    }

    pub fn leave(&self) {
        self.leaves.notify_one();
    }

    pub(super) fn distrust_quiet(&self, distrusts: bool) {
        self.distrusts_quiet.send_replace(distrusts);
    }

    pub(super) async fn await_save(&self, asked_ns: i64) {
        if self.ask(|| Request::AwaitSave { asked_ns }, Duration::MAX).await.is_err() {
            std::future::pending().await
        }
    }

    pub(super) async fn last_flush(&self, Flush { finish, finish_anyway, .. }: Flush) -> Result<Flushed> {
        let distrusts_quiet = *self.distrusts_quiet.borrow();
        // In case we are killed while no publisher is there: the next must not take the last save for a torn one.
        if let (false, Ok(state_dir)) = (distrusts_quiet, self.state_dir()) {
            // Without it the save is only held back.
            let _ = std::fs::write(state_dir.join(EXITED), "");
        }
        let request = || Request::LastFlush { finish, finish_anyway, distrusts_quiet };
        flushed(self.ask(request, self.settings.shutdown_timeout.unwrap_or(Duration::MAX)).await?.0)
    }
}
