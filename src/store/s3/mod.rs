//! S3 and its look-alikes. This is the only module that names the SDK.

mod body;
mod client;
mod credentials;
mod errors;
mod options;

use std::sync::OnceLock;
use std::time::Duration;

use async_trait::async_trait;
use aws_sdk_s3::config::http::{HttpRequest, HttpResponse};
use aws_sdk_s3::error::{ProvideErrorMetadata, SdkError};
use aws_sdk_s3::presigning::PresigningConfig;
use aws_sdk_s3::primitives::DateTime;
use aws_sdk_s3::types::{CompletedMultipartUpload, CompletedPart, CreateBucketConfiguration, EncodingType};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, percent_decode_str, utf8_percent_encode};

use super::interface::{
    Condition, Etag, ListPage, Listed, MultipartUpload, Object, Origin, Part, Read, Store,
};
use super::payload::Payload;
use crate::config::Settings;
use crate::error::{Error, Kind, Result, Tolerate};
use crate::model::digest::Digest;
use crate::model::keys;
use credentials::{CredentialFiles, RenewedClient};
use options::{WriteOptions, with_options};

/// What RFC 3986 leaves unreserved, and the slash.
const COPY_SOURCE: &AsciiSet =
    &NON_ALPHANUMERIC.remove(b'/').remove(b'-').remove(b'_').remove(b'.').remove(b'~');

pub struct S3 {
    client: RenewedClient,
    server: String,
    bucket: String,
    prefix: String,
    options: WriteOptions,
    uses_kms: bool,
    /// How this server wants an ETag in If-Match, once a write has shown it.
    spelling: OnceLock<Spelling>,
}

type Spelling = fn(&str) -> String;

impl S3 {
    pub async fn connect(bucket: &str, prefix: &str, settings: &Settings) -> Result<Self> {
        Self::through(client::standard_chain()?, bucket, prefix, settings).await
    }

    #[cfg(test)]
    pub async fn with_keys(
        keys: (&str, &str),
        bucket: &str,
        prefix: &str,
        settings: &Settings,
    ) -> Result<Self> {
        let credentials = aws_sdk_s3::config::Credentials::new(keys.0, keys.1, None, None, "test");
        Self::through(client::standard_chain()?.credentials_provider(credentials), bucket, prefix, settings)
            .await
    }

    async fn through(
        chain: aws_config::ConfigLoader,
        bucket: &str,
        prefix: &str,
        settings: &Settings,
    ) -> Result<Self> {
        let files = CredentialFiles::read();
        let (client, server) = client::connect(chain, settings).await?;
        Ok(Self {
            client: RenewedClient::new(client, files),
            server,
            bucket: bucket.into(),
            prefix: prefix.into(),
            options: WriteOptions::new(settings),
            uses_kms: settings.sse_kms_key.is_some(),
            spelling: OnceLock::new(),
        })
    }

    async fn put_as(
        &self,
        key: &str,
        payload: Payload,
        condition: &Condition,
        spell: Spelling,
    ) -> Result<Etag> {
        let (if_none_match, if_match) = condition_headers(condition, spell);
        // A probe carries the class too, so that one which the store lacks is refused before any commit.
        let is_data = key.starts_with(keys::PROBES)
            || payload.size >= options::CLASSED_BYTES
                && !keys::is_piece(key)
                && (key.starts_with(keys::OBJECTS) || !key.starts_with(keys::PRIVATE));
        let request = with_options!(self.client.get().await.put_object(), self.options, is_data)
            .bucket(&self.bucket)
            .key(self.full(key));
        let request = request
            .content_length(payload.size as i64)
            .set_if_none_match(if_none_match)
            .set_if_match(if_match);
        let (body, hash) = body::outgoing(payload);
        match request.body(body).customize().interceptor(hash).send().await.map_err(self.failed("write", key))
        {
            // AWS answers 404 to If-Match on an absent key.
            Err(error) if error.kind == Kind::Missing => Err(error.with_kind(Kind::Conflict)),
            reply => self.etag(reply?.e_tag(), key),
        }
    }

    fn full(&self, key: &str) -> String {
        format!("{}{key}", self.prefix)
    }

    fn place(&self, key: &str) -> String {
        format!("{:?}", format!("s3://{}/{}{key}", self.bucket, self.prefix))
    }

    fn copy_source(&self, key: &str) -> String {
        format!("{}/{}", self.bucket, utf8_percent_encode(&self.full(key), COPY_SOURCE))
    }

    fn failed<E>(&self, action: &str, key: &str) -> impl FnOnce(SdkError<E, HttpResponse>) -> Error
    where
        E: ProvideErrorMetadata + std::error::Error + 'static,
    {
        move |failure| match errors::classify(
            &failure,
            &format!("{action} {}", self.place(key)),
            &self.server,
        ) {
            error if error.kind == Kind::Refused && self.client.may_have_used_old_keys() => {
                error.with_kind(Kind::Unreachable)
            }
            error => error,
        }
    }

    fn required<T>(&self, value: Option<T>, what: &str, key: &str) -> Result<T> {
        value.ok_or_else(|| {
            Error::new(Kind::Refused, format!("{} gave no {what} for {}", self.server, self.place(key)))
                .remedy("check that the endpoint is an S3 server's API port")
        })
    }

    fn etag(&self, quoted: Option<&str>, key: &str) -> Result<Etag> {
        self.required(quoted, "ETag", key).map(bare)
    }
}

fn bare(etag: &str) -> Etag {
    etag.trim_matches('"').into()
}

fn quoted(etag: &str) -> String {
    format!("\"{etag}\"")
}

fn nanos(time: Option<&DateTime>) -> i64 {
    time.and_then(|time| i64::try_from(time.as_nanos()).ok()).unwrap_or(0)
}

fn byte_range(range: &std::ops::Range<u64>) -> String {
    format!("bytes={}-{}", range.start, range.end - 1)
}

/// The first byte and the whole size, from `bytes 0-99/1000`.
fn parse_content_range(header: &str) -> Option<(u64, u64)> {
    let (span, size) = header.strip_prefix("bytes ")?.split_once('/')?;
    Some((span.split_once('-')?.0.parse().ok()?, size.parse().ok()?))
}

/// The values of If-None-Match and If-Match.
fn condition_headers(condition: &Condition, spell: Spelling) -> (Option<String>, Option<String>) {
    match condition {
        Condition::Always => (None, None),
        Condition::Absent => (Some("*".into()), None),
        Condition::Matches(etag) => (None, Some(spell(etag))),
        Condition::Impossible => (None, Some(spell(&"0".repeat(32)))),
    }
}

#[async_trait]
impl Store for S3 {
    async fn get(&self, key: &str, read: Read) -> Result<Option<Object>> {
        let request = self.client.get().await.get_object().bucket(&self.bucket).key(self.full(key));
        let request = request.set_range(read.range.as_ref().map(byte_range));
        let reply = match request.set_if_none_match(read.unless.as_deref().map(quoted)).send().await {
            Err(failure) if failure.raw_response().is_some_and(|reply| reply.status().as_u16() == 304) => {
                return Ok(None);
            }
            other => other.map_err(self.failed("read", key))?,
        };
        let etag = self.etag(reply.e_tag(), key)?;
        if read.unless.as_ref() == Some(&etag) {
            return Ok(None);
        }
        let size = match &read.range {
            Some(range) => {
                let sent = reply.content_range().and_then(parse_content_range);
                self.required(sent.filter(|(start, _)| *start == range.start), "matching Content-Range", key)?
                    .1
            }
            None => {
                self.required(reply.content_length().and_then(|size| size.try_into().ok()), "size", key)?
            }
        };
        Ok(Some(Object { etag, size, body: body::incoming(reply.body, self.place(key)) }))
    }

    async fn stat(&self, key: &str) -> Result<Listed> {
        let request = self.client.get().await.head_object().bucket(&self.bucket).key(self.full(key));
        let reply = request.send().await.map_err(|failure| {
            // A reply to HEAD has no body, so SlowDown shows only as its status.
            let is_throttled = failure.raw_response().is_some_and(|reply| reply.status().as_u16() == 503);
            let error = self.failed("inspect", key)(failure);
            if is_throttled { error.with_kind(Kind::Throttled) } else { error }
        })?;
        Ok(Listed {
            key: key.into(),
            size: reply.content_length().unwrap_or(0).max(0) as u64,
            etag: bare(reply.e_tag().unwrap_or_default()),
            modified_ns: nanos(reply.last_modified()),
        })
    }

    async fn list(&self, prefix: &str, after: Option<String>) -> Result<ListPage> {
        let request =
            self.client.get().await.list_objects_v2().bucket(&self.bucket).prefix(self.full(prefix));
        let reply =
            request.set_continuation_token(after).send().await.map_err(self.failed("list", prefix))?;
        let is_encoded = reply.encoding_type() == Some(&EncodingType::Url);
        let describe = |object: &aws_sdk_s3::types::Object| {
            let key = object.key()?;
            let key = if is_encoded {
                percent_decode_str(&key.replace('+', " ")).decode_utf8_lossy().into()
            } else {
                key.to_owned()
            };
            Some(Listed {
                key: key.strip_prefix(&self.prefix)?.into(),
                size: object.size().unwrap_or(0).max(0) as u64,
                etag: bare(object.e_tag().unwrap_or_default()),
                modified_ns: nanos(object.last_modified()),
            })
        };
        let next = match reply.is_truncated() {
            Some(true) => {
                Some(self.required(reply.next_continuation_token(), "continuation token", prefix)?.into())
            }
            _ => None,
        };
        Ok(ListPage { objects: reply.contents().iter().filter_map(describe).collect(), next })
    }

    async fn put(&self, key: &str, payload: Payload, condition: Condition) -> Result<Etag> {
        let spelling = self.spelling.get().copied();
        let outcome = self.put_as(key, payload.clone(), &condition, spelling.unwrap_or(quoted)).await;
        if spelling.is_some() || !matches!(condition, Condition::Matches(_)) {
            return outcome;
        }
        // Some Ceph deployments and DigitalOcean Spaces match only an ETag without its quotes.
        let (outcome, tried): (_, Spelling) = match outcome {
            Err(error) if error.kind == Kind::Conflict => {
                (self.put_as(key, payload, &condition, bare).await, bare)
            }
            outcome => (outcome, quoted),
        };
        outcome.inspect(|_| {
            self.spelling.get_or_init(|| tried);
        })
    }

    async fn copy(&self, from: &str, to: &str) -> Result<Etag> {
        let request = with_options!(self.client.get().await.copy_object(), self.options, true)
            .bucket(&self.bucket)
            .key(self.full(to));
        let reply =
            request.copy_source(self.copy_source(from)).send().await.map_err(self.failed("copy to", to))?;
        self.etag(reply.copy_object_result().and_then(|result| result.e_tag()), to)
    }

    async fn delete(&self, key: &str) -> Result<()> {
        let request = self.client.get().await.delete_object().bucket(&self.bucket).key(self.full(key));
        request.send().await.map_err(self.failed("delete", key)).tolerate(Kind::Missing).map(drop)
    }

    async fn start_upload(&self, key: &str, _: Origin<'_>) -> Result<MultipartUpload> {
        let request = with_options!(self.client.get().await.create_multipart_upload(), self.options, true)
            .bucket(&self.bucket)
            .key(self.full(key));
        let reply = request.send().await.map_err(self.failed("start to upload", key))?;
        Ok(MultipartUpload { key: key.into(), id: self.required(reply.upload_id, "upload id", key)? })
    }

    async fn put_part(&self, upload: &MultipartUpload, part: &Part, payload: Payload) -> Result<Etag> {
        let request = self
            .client
            .get()
            .await
            .upload_part()
            .bucket(&self.bucket)
            .key(self.full(&upload.key))
            .upload_id(&upload.id);
        let request = request.part_number(part.number as i32).content_length(payload.size as i64);
        let (body, hash) = body::outgoing(payload);
        let reply = request.body(body).customize().interceptor(hash).send().await;
        self.etag(reply.map_err(self.failed("upload a part of", &upload.key))?.e_tag(), &upload.key)
    }

    async fn copy_part(&self, upload: &MultipartUpload, part: &Part, from: &str) -> Result<Etag> {
        let request =
            self.client.get().await.upload_part_copy().bucket(&self.bucket).key(self.full(&upload.key));
        let request = request.upload_id(&upload.id).part_number(part.number as i32);
        let request = request.copy_source(self.copy_source(from)).copy_source_range(byte_range(&part.range));
        let reply = request.send().await.map_err(self.failed("copy a part to", &upload.key))?;
        self.etag(reply.copy_part_result().and_then(|result| result.e_tag()), &upload.key)
    }

    async fn finish_upload(
        &self,
        upload: &MultipartUpload,
        parts: &[Etag],
        condition: Condition,
    ) -> Result<Etag> {
        let part = |(etag, number): (&Etag, i32)| {
            CompletedPart::builder().part_number(number).e_tag(quoted(etag)).build()
        };
        let parts =
            CompletedMultipartUpload::builder().set_parts(Some(parts.iter().zip(1..).map(part).collect()));
        let (if_none_match, if_match) = condition_headers(&condition, quoted);
        let request = self
            .client
            .get()
            .await
            .complete_multipart_upload()
            .bucket(&self.bucket)
            .key(self.full(&upload.key));
        let request = request.upload_id(&upload.id).multipart_upload(parts.build());
        let reply = request.set_if_none_match(if_none_match).set_if_match(if_match).send().await;
        self.etag(reply.map_err(self.failed("finish the upload of", &upload.key))?.e_tag(), &upload.key)
    }

    async fn abort_upload(&self, upload: &MultipartUpload) -> Result<()> {
        let request =
            self.client.get().await.abort_multipart_upload().bucket(&self.bucket).key(self.full(&upload.key));
        let reply = request.upload_id(&upload.id).send().await;
        reply.map_err(self.failed("abort the upload of", &upload.key)).tolerate(Kind::Missing).map(drop)
    }

    async fn signed_address(&self, key: &str, content: Digest, valid: Duration) -> Result<Option<String>> {
        let expiry = PresigningConfig::expires_in(valid)
            .map_err(|cause| Error::new(Kind::Other, cause.to_string()))?;
        let request = self.client.get().await.get_object().bucket(&self.bucket).key(self.full(key));
        // S3 ignores a parameter that starts with "x-", and the signature still covers it.
        let name_content = move |request: &mut HttpRequest| {
            let _ = request.set_uri(format!("{}&x-content={content}", request.uri()));
        };
        let signed = request.customize().mutate_request(name_content).presigned(expiry).await;
        Ok(Some(signed.map_err(self.failed("sign a read of", key))?.uri().into()))
    }

    fn tags_parts_with_md5(&self) -> bool {
        !self.uses_kms
    }

    async fn create_bucket(&self) -> Result<bool> {
        let client = self.client.get().await;
        match client.head_bucket().bucket(&self.bucket).send().await {
            Err(failure) if failure.raw_response().is_some_and(|reply| reply.status().as_u16() == 404) => {}
            found => return found.map(|_| false).map_err(self.failed("look for the bucket of", "")),
        }
        // S3 refuses a constraint that names its default region.
        let region =
            client.config().region().map(AsRef::<str>::as_ref).filter(|region| *region != "us-east-1");
        let place = region
            .map(|region| CreateBucketConfiguration::builder().location_constraint(region.into()).build());
        match client.create_bucket().bucket(&self.bucket).set_create_bucket_configuration(place).send().await
        {
            Err(failure) if failure.code() == Some("BucketAlreadyOwnedByYou") => Ok(false),
            created => created.map(|_| true).map_err(self.failed("create the bucket of", "")),
        }
    }

    async fn uploads(&self, key: &str) -> Result<Vec<MultipartUpload>> {
        let full = self.full(key);
        let request = self.client.get().await.list_multipart_uploads().bucket(&self.bucket).prefix(&full);
        let reply = request.send().await.map_err(self.failed("list the uploads to", key))?;
        let ids =
            reply.uploads().iter().filter(|upload| upload.key() == Some(&full)).filter_map(|u| u.upload_id());
        Ok(ids.map(|id| MultipartUpload { key: key.into(), id: id.into() }).collect())
    }
}
