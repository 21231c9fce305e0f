//! Streams a payload through the SDK under a signature that covers its SHA-256. Every store checks
//! that hash, none needs a trailer for it, and the SDK does not compute it a second time.

use std::pin::Pin;
use std::task::{Context, Poll};

use aws_runtime::auth::PayloadSigningOverride;
use aws_sdk_s3::config::interceptors::BeforeTransmitInterceptorContextMut;
use aws_sdk_s3::config::{ConfigBag, Intercept, RuntimeComponents};
use aws_sdk_s3::error::BoxError;
use aws_sdk_s3::primitives::ByteStream;
use bytes::Bytes;
use futures::{StreamExt, TryStreamExt, stream};
use http_body::{Frame, SizeHint};
use parking_lot::Mutex;

use crate::error::{Error, Kind};
use crate::model::digest::Digest;
use crate::store::payload::{Body, Payload};
use crate::store::web::causes;

pub fn outgoing(payload: Payload) -> (ByteStream, SignedHash) {
    let (size, hash) = (payload.size, SignedHash(payload.sha256));
    (ByteStream::from_body_1_x(Outgoing { size, chunks: Mutex::new(payload.into_body()) }), hash)
}

pub fn incoming(body: ByteStream, place: String) -> Body {
    stream::try_unfold(body, |mut body| async {
        body.try_next().await.map(|chunk| chunk.map(|chunk| (chunk, body)))
    })
    .map_err(move |cause| {
        Error::new(Kind::Unreachable, format!("the read of {place} broke off: {}", causes(&cause)))
    })
    .boxed()
}

struct Outgoing {
    size: u64,
    /// The mutex is never locked; the SDK asks for a body that is `Sync`.
    chunks: Mutex<Body>,
}

impl http_body::Body for Outgoing {
    type Data = Bytes;
    type Error = Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, Error>>> {
        self.chunks.get_mut().poll_next_unpin(cx).map_ok(Frame::data)
    }

    fn size_hint(&self) -> SizeHint {
        SizeHint::with_exact(self.size)
    }
}

#[derive(Debug)]
pub struct SignedHash(Digest);

impl Intercept for SignedHash {
    fn name(&self) -> &'static str {
        "SignedHash"
    }

    fn modify_before_signing(
        &self,
        _: &mut BeforeTransmitInterceptorContextMut<'_>,
        _: &RuntimeComponents,
        config: &mut ConfigBag,
    ) -> Result<(), BoxError> {
        config.interceptor_state().store_put(PayloadSigningOverride::Precomputed(self.0.to_string()));
        Ok(())
    }
}
