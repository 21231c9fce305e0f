//! `/livez` and `/readyz`. An outage changes neither: a restart would not mend the store, and the
//! trainer can go on saving.

use std::convert::Infallible;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use http_body_util::Full;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper::{Response, StatusCode};
use hyper_util::rt::{TokioIo, TokioTimer};
use tokio::net::TcpListener;
use tokio::sync::watch;
use tokio_util::task::AbortOnDropHandle;

use super::lifecycle::Lifecycle;
use crate::error::{Error, Kind, Result};

/// A probe sends its request at once; a connection that does not only holds a descriptor.
const REQUEST_PATIENCE: Duration = Duration::from_secs(10);

pub async fn serve(
    address: SocketAddr,
    life: watch::Receiver<Arc<Lifecycle>>,
) -> Result<AbortOnDropHandle<()>> {
    let refuse = |cause| {
        Error::new(Kind::Usage, format!("cannot listen on {address}: {cause}"))
            .remedy("give --listen a free port on this machine")
    };
    let listener = TcpListener::bind(address).await.map_err(refuse)?;
    tracing::info!("listening on {}", listener.local_addr().map_err(refuse)?);
    Ok(AbortOnDropHandle::new(tokio::spawn(async move {
        loop {
            let Ok((stream, _)) = listener.accept().await else {
                tokio::time::sleep(Duration::from_millis(100)).await;
                continue;
            };
            let life = life.clone();
            let service = service_fn(move |request| {
                std::future::ready(Ok::<_, Infallible>(answer(request.uri().path(), &life.borrow())))
            });
            let mut server = http1::Builder::new();
            server.timer(TokioTimer::new()).header_read_timeout(REQUEST_PATIENCE).half_close(true);
            tokio::spawn(server.serve_connection(TokioIo::new(stream), service));
        }
    })))
}

fn answer(path: &str, life: &Lifecycle) -> Response<Full<&'static [u8]>> {
    let (status, text) = match path {
        "/livez" => (StatusCode::OK, "alive\n"),
        "/readyz" if life.is_ready() => (StatusCode::OK, "ready\n"),
        "/readyz" => (StatusCode::SERVICE_UNAVAILABLE, "not ready\n"),
        _ => (StatusCode::NOT_FOUND, "try /livez or /readyz\n"),
    };
    let mut response = Response::new(Full::new(text.as_bytes()));
    *response.status_mut() = status;
    response
}
