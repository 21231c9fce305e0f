//! The HTTP hook: one POST of JSON, with no proxy and no redirect. Names are put into the body's strings
//! after it is parsed, so they cannot change its structure.

use std::path::Path;

use bytes::Bytes;
use http_body_util::{BodyExt, Full, Limited};
use hyper::header::CONTENT_TYPE;
use hyper::{Request, Uri};
use hyper_rustls::{HttpsConnector, HttpsConnectorBuilder};
use hyper_util::client::legacy::Client;
use hyper_util::client::legacy::connect::HttpConnector;
use hyper_util::rt::TokioExecutor;
use serde::Serialize;
use serde_json::{Value, json};

use crate::config::Settings;
use crate::error::{Error, Kind, Result};
use crate::install;
use crate::model::id::CommitId;
use crate::model::manifest::Manifest;

/// Enough of a refusal to show its cause.
const REPLY_BYTES: usize = 2048;

pub struct Poster {
    client: Client<HttpsConnector<HttpConnector>, Full<Bytes>>,
    url: Uri,
    template: Option<Value>,
}

impl Poster {
    pub fn of(settings: &Settings) -> Result<Option<Self>> {
        let Some(url) = settings.hook_url.clone() else { return Ok(None) };
        let refuse = |cause: &dyn std::fmt::Display| {
            Error::new(Kind::Usage, format!("cannot set up TLS for --hook-url: {cause}"))
                .remedy("install CA certificates, or set SSL_CERT_FILE")
        };
        #[expect(
            deprecated,
            reason = "the S3 client uses ring too, and the alternative needs a C toolchain's long build"
        )]
        let (builder, ring) = (HttpsConnectorBuilder::new(), rustls::crypto::ring::default_provider());
        let builder = if url.scheme_str() == Some("https") {
            builder.with_provider_and_native_roots(ring).map_err(|cause| refuse(&cause))?
        } else {
            let tls = rustls::ClientConfig::builder_with_provider(ring.into())
                .with_safe_default_protocol_versions();
            let tls =
                tls.map_err(|cause| refuse(&cause))?.with_root_certificates(rustls::RootCertStore::empty());
            builder.with_tls_config(tls.with_no_client_auth())
        };
        let connector = builder.https_or_http().enable_http1().build();
        let client = Client::builder(TokioExecutor::new()).pool_max_idle_per_host(0).build(connector);
        Ok(Some(Self { client, url, template: settings.hook_body.clone() }))
    }

    pub async fn post(&self, installed: &Installed) -> Result<()> {
        let body =
            self.template.as_ref().map_or_else(|| json!(installed), |template| fill(template, installed));
        // The query may hold a token.
        let place = format!("{}{}", self.url.authority().map_or("", |host| host.as_str()), self.url.path());
        let fail = |cause: &(dyn std::error::Error + 'static)| {
            let root = std::iter::successors(Some(cause), |cause| cause.source()).last().unwrap_or(cause);
            Error::new(Kind::Other, format!("cannot POST to {place}: {root}"))
        };
        let request =
            Request::post(&self.url).header(CONTENT_TYPE, "application/json").body(body.to_string().into());
        let reply = self
            .client
            .request(request.map_err(|cause| fail(&cause))?)
            .await
            .map_err(|cause| fail(&cause))?;
        let status = reply.status();
        let text = Limited::new(reply.into_body(), REPLY_BYTES).collect().await.map(|body| body.to_bytes());
        if status.is_success() {
            return Ok(());
        }
        let text = text.unwrap_or_default();
        Err(Error::new(
            Kind::Other,
            format!("{place} answered {status}: {:?}", String::from_utf8_lossy(&text)),
        ))
    }
}

fn fill(template: &Value, installed: &Installed) -> Value {
    match template {
        Value::String(text) if text == "{step}" => json!(installed.step),
        Value::String(text) => {
            let (fields, mut pieces) = (installed.fields(), text.split('{'));
            let first = pieces.next().unwrap_or_default().to_owned();
            let filled = pieces.map(|piece| {
                let mut known = fields.iter().filter_map(|(field, value)| {
                    Some((value, piece.strip_prefix(field)?.strip_prefix('}')?))
                });
                known.next().map_or(format!("{{{piece}"), |(value, rest)| format!("{value}{rest}"))
            });
            Value::String(first + &filled.collect::<String>())
        }
        Value::Array(items) => items.iter().map(|item| fill(item, installed)).collect(),
        Value::Object(fields) => {
            fields.iter().map(|(key, field)| (key.clone(), fill(field, installed))).collect()
        }
        other => other.clone(),
    }
}

#[derive(Clone, Serialize)]
pub struct Installed {
    pub name: String,
    pub path: String,
    pub step: Option<u64>,
    pub commit: CommitId,
}

impl Installed {
    /// `step` is the trainer's, which a commit that was given a folder of its own no longer carries.
    pub fn of(manifest: &Manifest, step: Option<u64>, dir: &Path) -> Self {
        let path = install::place_of_commit(dir, manifest).to_string_lossy().into();
        Self { name: manifest.name.clone(), path, step, commit: manifest.id.clone() }
    }

    pub fn fields(&self) -> [(&'static str, String); 4] {
        let step = self.step.map(|step| step.to_string()).unwrap_or_default();
        [
            ("name", self.name.clone()),
            ("path", self.path.clone()),
            ("step", step),
            ("commit", self.commit.to_string()),
        ]
    }
}
