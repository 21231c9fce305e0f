//! A loopback proxy in front of an S3 server. It records each request, and a rule may spoil it.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use http_body_util::{BodyExt, Full};
use hyper::body::Incoming;
use hyper::{HeaderMap, Request, Response};
use hyper_util::rt::TokioIo;
use parking_lot::Mutex;
use tokio::net::{TcpListener, TcpStream};

use super::servers::Server;

#[derive(Clone, Debug)]
pub struct Seen {
    pub method: String,
    /// Without the bucket.
    pub key: String,
    pub query: String,
    pub headers: HeaderMap,
    pub bytes: usize,
}

impl Seen {
    pub fn is(&self, method: &str, key_end: &str) -> bool {
        self.method == method && self.key.ends_with(key_end)
    }

    pub fn is_write(&self) -> bool {
        !matches!(self.method.as_str(), "GET" | "HEAD")
    }
}

#[derive(Clone)]
pub enum Fault {
    None,
    /// Answers with this status and S3 error code, without passing the request on.
    Answer(u16, &'static str),
    /// Closes the connection without passing the request on.
    Cut,
    /// Passes it on, and closes the connection instead of replying.
    LoseReply,
    /// Keeps the connection open, and does nothing.
    Silence,
    Delay(Duration),
    /// Passes it on once the gate opens, even if its sender is gone by then.
    Hold(Gate),
    /// Passes it on with other headers.
    Rewrite(fn(&mut HeaderMap)),
    /// Flips one bit of the reply's body.
    Corrupt,
}

pub type Gate = tokio_util::sync::CancellationToken;
type Rule = Box<dyn FnMut(&Seen) -> Fault + Send>;
type Failure = Box<dyn std::error::Error + Send + Sync>;

#[derive(Default)]
struct Shared {
    seen: Vec<Seen>,
    rule: Option<Rule>,
}

#[derive(Clone)]
pub struct Proxy {
    address: SocketAddr,
    shared: Arc<Mutex<Shared>>,
}

impl Proxy {
    pub fn before(server: &Server) -> Self {
        let listener = server.runtime.block_on(TcpListener::bind("127.0.0.1:0")).unwrap();
        let proxy = Self { address: listener.local_addr().unwrap(), shared: Arc::default() };
        let (upstream, shared) = (server.address, proxy.shared.clone());
        server.runtime.spawn(async move {
            while let Ok((stream, _)) = listener.accept().await {
                let _ = stream.set_nodelay(true);
                let shared = shared.clone();
                let service = hyper::service::service_fn(move |request| {
                    let relayed = tokio::spawn(relay(request, upstream, shared.clone()));
                    async { relayed.await? }
                });
                tokio::spawn(
                    hyper::server::conn::http1::Builder::new()
                        .serve_connection(TokioIo::new(stream), service),
                );
            }
        });
        proxy
    }

    pub fn endpoint(&self) -> String {
        format!("http://{}", self.address)
    }

    pub fn rule(&self, rule: impl FnMut(&Seen) -> Fault + Send + 'static) {
        self.shared.lock().rule = Some(Box::new(rule));
    }

    pub fn spoil(&self, fault: Fault, matches: impl Fn(&Seen) -> bool + Send + 'static) {
        self.rule(move |seen| if matches(seen) { fault.clone() } else { Fault::None });
    }

    pub fn spoil_once(&self, fault: Fault, matches: impl Fn(&Seen) -> bool + Send + 'static) {
        let mut fault = Some(fault);
        self.rule(move |seen| fault.take_if(|_| matches(seen)).unwrap_or(Fault::None));
    }

    pub fn heal(&self) {
        self.shared.lock().rule = None;
    }

    /// The requests since the last call, in the order in which they arrived.
    pub fn take(&self) -> Vec<Seen> {
        std::mem::take(&mut self.shared.lock().seen)
    }

    pub fn count(&self, matches: impl Fn(&Seen) -> bool) -> usize {
        self.shared.lock().seen.iter().filter(|seen| matches(seen)).count()
    }

    pub fn await_request(&self, matches: impl Fn(&Seen) -> bool) {
        super::eventually("the request arrives", || self.count(&matches) > 0);
    }
}

async fn relay(
    request: Request<Incoming>,
    upstream: SocketAddr,
    shared: Arc<Mutex<Shared>>,
) -> Result<Response<Full<Bytes>>, Failure> {
    let (mut head, body) = request.into_parts();
    let body = body.collect().await?.to_bytes();
    let key = head.uri.path().splitn(3, '/').nth(2).unwrap_or_default();
    let seen = Seen {
        method: head.method.to_string(),
        key: percent_encoding::percent_decode_str(key).decode_utf8_lossy().into(),
        query: head.uri.query().unwrap_or_default().into(),
        headers: head.headers.clone(),
        bytes: body.len(),
    };
    let fault = {
        let mut shared = shared.lock();
        shared.seen.push(seen.clone());
        shared.rule.as_mut().map_or(Fault::None, |rule| rule(&seen))
    };
    match &fault {
        Fault::Answer(status, code) => {
            let text = format!("<Error><Code>{code}</Code><Message>from the test proxy</Message></Error>");
            return Ok(Response::builder().status(*status).body(text.into())?);
        }
        Fault::Cut => return Err("cut".into()),
        Fault::Silence => std::future::pending().await,
        Fault::Delay(delay) => tokio::time::sleep(*delay).await,
        Fault::Hold(gate) => gate.cancelled().await,
        Fault::Rewrite(rewrite) => rewrite(&mut head.headers),
        Fault::None | Fault::LoseReply | Fault::Corrupt => {}
    }
    let stream = TcpStream::connect(upstream).await?;
    stream.set_nodelay(true)?;
    let (mut sender, connection) = hyper::client::conn::http1::handshake(TokioIo::new(stream)).await?;
    tokio::spawn(connection);
    let (head, body) = sender.send_request(Request::from_parts(head, Full::new(body))).await?.into_parts();
    let mut body = body.collect().await?.to_bytes().to_vec();
    match fault {
        Fault::LoseReply => return Err("lost".into()),
        Fault::Corrupt => body.iter_mut().rev().take(1).for_each(|byte| *byte ^= 1),
        _ => {}
    }
    Ok(Response::from_parts(head, body.into()))
}
