//! Reads blocks through an HTTP cache. The cache gets no key of ours, only an address that is signed for one object and a
//! few minutes. Nothing that it says is trusted: the caller checks each block, and goes to the store after any failure.

use std::ops::Range;
use std::sync::OnceLock;
use std::time::Duration;

use futures::{StreamExt, TryStreamExt};
use http_body_util::BodyExt;
use hyper::header::{HOST, RANGE};
use hyper::{Request, Uri};
use parking_lot::Mutex;
use tokio::time::Instant;

use crate::error::{Error, Kind, Result};
use crate::model::digest::Digest;
use crate::model::time::spoken;
use crate::store::web::{self, WebClient, causes};
use crate::store::{Body, Store};

/// How long an address is signed for, which allows for a clock that is some minutes slow.
const SIGNED_FOR: Duration = Duration::from_secs(15 * 60);
/// How long one is used. Temporary credentials are renewed only shortly before they expire, and take the address with them.
const USED_FOR: Duration = Duration::from_secs(30);
/// Less than the time for which nginx and Dragonfly keep an idle connection.
const IDLE: Duration = Duration::from_secs(8);
/// A cache that has failed is left alone for this long, or for `PAUSE_FACTOR` times as long as its failure took.
const LEAST_PAUSE: Duration = Duration::from_secs(30);
const PAUSE_FACTOR: u32 = 10;

pub struct Cache {
    address: Uri,
    client: OnceLock<Result<WebClient>>,
    unused_until: Mutex<Instant>,
}

/// One version of one object. Its blocks share an address, so that the cache asks the store only once whether we may read it.
pub struct CachedObject {
    content: Digest,
    signed: tokio::sync::Mutex<Option<(String, Instant)>>,
}

impl CachedObject {
    pub fn new(content: Digest) -> Self {
        Self { content, signed: Default::default() }
    }

    /// `None` if the store has no signed addresses.
    pub async fn address(&self, store: &dyn Store, key: &str) -> Result<Option<String>> {
        let mut signed = self.signed.lock().await;
        if signed.as_ref().is_none_or(|(_, at)| at.elapsed() >= USED_FOR) {
            *signed = store
                .signed_address(key, self.content, SIGNED_FOR)
                .await?
                .map(|address| (address, Instant::now()));
        }
        Ok(signed.as_ref().map(|(address, _)| address.clone()))
    }
}

fn failed(cause: &(dyn std::error::Error + 'static)) -> Error {
    Error::new(Kind::Unreachable, causes(cause))
}

impl Cache {
    pub fn new(address: &Uri) -> Self {
        Self { address: address.clone(), client: OnceLock::new(), unused_until: Mutex::new(Instant::now()) }
    }

    pub fn is_in_use(&self) -> bool {
        *self.unused_until.lock() <= Instant::now()
    }

    /// For a block that the store could give and the cache could not.
    pub fn pause(&self, failure: &Error, wasted: Duration) {
        let (pause, mut unused_until) = (LEAST_PAUSE.max(wasted * PAUSE_FACTOR), self.unused_until.lock());
        if *unused_until <= Instant::now() {
            *unused_until = Instant::now() + pause;
            tracing::warn!(
                "reading from the bucket for the next {}, since the cache at {} has failed: {failure}",
                spoken(pause),
                self.address
            );
        }
    }

    /// The request is the one for the store, sent to the cache instead.
    pub async fn get(&self, signed: &str, range: &Range<u64>) -> Result<Body> {
        let client =
            self.client.get_or_init(|| web::client(self.address.scheme_str() == Some("https"), IDLE));
        let store: Uri = signed.parse().map_err(|cause| failed(&cause))?;
        let (host, path) = (
            store.authority().map_or("", |host| host.as_str()),
            store.path_and_query().map_or("/", |path| path.as_str()),
        );
        let request = Request::get(format!("{}{path}", self.address.to_string().trim_end_matches('/')))
            .header(HOST, host)
            .header(RANGE, format!("bytes={}-{}", range.start, range.end - 1))
            // Dragonfly's proxy takes the store's address from these, and other caches ignore them.
            .header("X-Dragonfly-Registry", format!("{}://{host}", store.scheme_str().unwrap_or("https")))
            .header("X-Dragonfly-Use-P2P", "true")
            .body(Default::default())
            .map_err(|cause| failed(&cause))?;
        let reply = client.clone()?.request(request).await.map_err(|cause| failed(&cause))?;
        if !reply.status().is_success() {
            return Err(Error::new(Kind::Refused, format!("it answered {}", reply.status())));
        }
        Ok(reply.into_body().into_data_stream().map_err(|cause| failed(&cause)).boxed())
    }
}
