//! `/livez`, `/readyz`, `/loadedz` and `/metrics`. An outage fails no check: a restart would not mend the store,
//! and the trainer can go on saving.

use std::convert::Infallible;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use http_body_util::Full;
use hyper::header::{CONTENT_TYPE, HeaderValue};
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper::{Response, StatusCode};
use hyper_util::rt::{TokioIo, TokioTimer};
use tokio::net::TcpListener;
use tokio::sync::watch;
use tokio_util::task::AbortOnDropHandle;

use super::metrics;
use super::probes::Probes;
use crate::error::{Error, Kind, Result};
use crate::session::Lifecycle;

/// A probe sends its request at once, so a connection that stays silent this long is closed.
const REQUEST_PATIENCE: Duration = Duration::from_secs(10);

pub async fn serve(
    address: SocketAddr,
    life: watch::Receiver<Arc<Lifecycle>>,
    probes: Probes,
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
            let (life, probes) = (life.clone(), probes.clone());
            let service = service_fn(move |request| {
                std::future::ready(Ok::<_, Infallible>(answer(request.uri().path(), &life.borrow(), &probes)))
            });
            let mut server = http1::Builder::new();
            server.timer(TokioTimer::new()).header_read_timeout(REQUEST_PATIENCE).half_close(true);
            tokio::spawn(server.serve_connection(TokioIo::new(stream), service));
        }
    })))
}

fn answer(path: &str, life: &Lifecycle, probes: &Probes) -> Response<Full<Bytes>> {
    let (status, text) = match path {
        "/livez" => match probes.iter().find_map(|probe| probe.stuck()) {
            Some(why) => (StatusCode::SERVICE_UNAVAILABLE, why + "\n"),
            None => (StatusCode::OK, "alive\n".into()),
        },
        "/readyz" if life.is_ready() => (StatusCode::OK, "ready\n".into()),
        "/readyz" => (StatusCode::SERVICE_UNAVAILABLE, "not ready\n".into()),
        // A server starts only once `/readyz` passes, so that cannot wait for it to load anything.
        "/loadedz" => match probes.iter().find_map(|probe| probe.not_loaded()) {
            Some(why) => (StatusCode::SERVICE_UNAVAILABLE, why + "\n"),
            None => (StatusCode::OK, "loaded\n".into()),
        },
        "/metrics" => (StatusCode::OK, metrics::render(probes)),
        _ => (StatusCode::NOT_FOUND, "try /livez, /readyz, /loadedz or /metrics\n".into()),
    };
    let kind = if path == "/metrics" { metrics::CONTENT_TYPE } else { "text/plain; charset=utf-8" };
    let mut response = Response::new(text.into());
    *response.status_mut() = status;
    response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static(kind));
    response
}
