//! The publisher's end of the socket. A request whose sender has gone is dropped, so that a caller who
//! gave up does not finish the run later.

use std::os::unix::fs::PermissionsExt;
use std::sync::Arc;
use std::time::Duration;
use std::{fs, io};

use tokio::net::UnixListener;
use tokio::task::JoinSet;
use tokio_util::task::AbortOnDropHandle;
use tracing::Instrument;

use super::desk::Desk;
use super::{Arrival, Line, Reply, Request, SOCKET, with_socket_path};
use crate::disk::access;
use crate::disk::state_dir::StateDir;
use crate::error::{Error, Kind, Result};
use crate::publish::Flush;

fn bind(state: &StateDir) -> io::Result<UnixListener> {
    let path = state.path.join(SOCKET);
    // We hold the state directory's lock, so a socket here is a dead one.
    let _ = fs::remove_file(&path);
    let listener = with_socket_path(&state.path, |path| UnixListener::bind(path))?;
    fs::set_permissions(
        &path,
        fs::Permissions::from_mode(fs::metadata(&state.dir)?.permissions().mode() & 0o666 | 0o600),
    )?;
    access::inherit_owner(&path);
    Ok(listener)
}

pub struct Server {
    _task: AbortOnDropHandle<()>,
    state: Arc<StateDir>,
}

impl Drop for Server {
    fn drop(&mut self) {
        // A socket would trip tools that archive the directory.
        let _ = fs::remove_file(self.state.path.join(SOCKET));
    }
}

pub fn serve(desk: Arc<Desk>) -> Server {
    let state = desk.state.clone();
    let warn = |cause: &io::Error| {
        tracing::warn!(
            "`ckpt-sync flush` and `exec` will not work: cannot make its socket: {cause}. To fix: put --state-dir on a local disk"
        )
    };
    let (mut listener, home) = (bind(&state).inspect_err(warn).ok(), state.clone());
    let task = async move {
        let mut clients = JoinSet::new();
        while let Some(bound) = &listener {
            match tokio::time::timeout(Duration::from_millis(500), bound.accept()).await {
                Ok(Ok((stream, _))) => {
                    drop(clients.spawn(answer(Line::on(stream), desk.clone()).in_current_span()))
                }
                Ok(Err(_)) => tokio::time::sleep(Duration::from_millis(100)).await,
                // The directory may have been deleted and made anew.
                Err(_) if !home.path.join(SOCKET).exists() => listener = bind(&home).ok().or(listener),
                Err(_) => while clients.try_join_next().is_some() {},
            }
        }
    };
    Server { _task: AbortOnDropHandle::new(tokio::spawn(task.in_current_span())), state }
}

async fn answer(mut line: Line, desk: Arc<Desk>) -> io::Result<()> {
    let request = match line.receive().await {
        Ok(Request::Attend(arrival)) => {
            let gone =
                |_: &_| tracing::warn!("the trainer under `exec` is gone, perhaps in the middle of a save");
            return attend(line, &desk, arrival).await.inspect_err(gone);
        }
        request => request.ok(),
    };
    let reply = tokio::select! {
        reply = reply_to(request, &desk) => reply.unwrap_or_else(Reply::Failed),
        _ = line.receive::<Request>() => return Ok(()),
    };
    line.send(&reply).await
}

async fn reply_to(request: Option<Request>, desk: &Desk) -> Result<Reply> {
    let flusher = async || desk.when_ready().await.0;
    Ok(match request {
        Some(Request::IsReady) => Reply::IsReady(desk.now().is_some()),
        Some(Request::Flush { finish }) => {
            Reply::Flushed(flusher().await.flush(Flush { finish, ..Flush::default() }).await?.into())
        }
        Some(Request::AwaitSave { asked_ns }) => {
            desk.note_ending();
            flusher().await.await_save(asked_ns).await;
            Reply::Saved
        }
        Some(Request::LastFlush { finish, finish_anyway, distrusts_quiet }) => {
            desk.note_ending();
            let flusher = flusher().await;
            desk.distrust_quiet(distrusts_quiet);
            let flush = Flush { finish, finish_anyway, is_last: true, has_exited: true, ..Flush::default() };
            let flushed = flusher.flush(flush).await?;
            desk.note_last_flush(&flushed);
            Reply::Flushed(flushed.into())
        }
        _ => {
            return Err(
                Error::new(Kind::Usage, "the publisher does not know this request").remedy("upgrade it")
            );
        }
    })
}

async fn attend(mut line: Line, desk: &Desk, arrival: Arrival) -> io::Result<()> {
    let (seat, welcome) = match desk.attend(arrival).await {
        Ok(attended) => attended,
        Err(error) => return line.send(&Reply::Failed(error)).await,
    };
    line.send(&Reply::Attending(welcome)).await?;
    let mut is_outlived = false;
    loop {
        tokio::select! {
            () = desk.outlived(), if !is_outlived => {
                is_outlived = true;
                line.send(&Reply::Outlived).await?;
            }
            request = line.receive() => match request? {
                Request::DistrustQuiet(distrusts) => {
                    desk.note_ending();
                    desk.distrust_quiet(distrusts);
                }
                _ => break,
            },
            Some(error) = desk.failed() => {
                line.send(&Reply::Failed(error)).await?;
                break;
            }
        }
    }
    seat.leave().await;
    Ok(())
}
