//! The HTTP hooks: requests in their order, with no proxy and no redirect. Names are put into a body's strings after it is
//! parsed and into an address percent-encoded, so they change the structure of neither. No error shows the token.

use std::io::Read;
use std::path::{Path, PathBuf};
use std::time::Duration;

use http_body_util::{BodyExt, Limited};
use hyper::header::{AUTHORIZATION, CONTENT_TYPE};
use hyper::{Request, StatusCode};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use serde_json::{Value, json};

use crate::config::Settings;
use crate::config::reload::{FIELDS, HookRequest};
use crate::disk::blocking;
use crate::disk::served::Installed;
use crate::error::{Error, IoContext, Kind, Result};
use crate::model::limits::MIB;
use crate::model::text;
use crate::store::web::{self, WebClient};

/// It is no setting, since a flag would show it to every user of the machine.
const TOKEN_VARIABLE: &str = "CKPT_SYNC_HOOK_TOKEN";
/// nginx takes no longer header.
const TOKEN_BYTES: u64 = 8192;
/// All but what RFC 3986 calls unreserved.
const RESERVED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_').remove(b'~');
/// Where SGLang, vLLM and FastAPI put the cause of a refusal.
const MESSAGE_FIELDS: [&str; 3] = ["/message", "/error/message", "/detail"];
/// Enough of a refusal to show its cause.
const SHOWN_BYTES: usize = 400;

pub struct HookRequests {
    client: WebClient,
    requests: Vec<HookRequest>,
    if_missing: Option<String>,
    token_file: Option<PathBuf>,
}

/// How far the requests of one try have got.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum TryProgress {
    Unsent,
    Begun,
    /// One that names the checkpoint has succeeded, so the server may have it whatever follows.
    Taken,
}

/// The value of each of `FIELDS`.
pub fn fields(installed: &Installed) -> impl Iterator<Item = (&'static str, String)> {
    let step = installed.label.step.map(|step| step.to_string()).unwrap_or_default();
    FIELDS.into_iter().zip([
        installed.name.clone(),
        installed.path.clone(),
        step,
        installed.commit.to_string(),
    ])
}

impl HookRequests {
    /// `None` if there are none. It fails on a token that cannot be read or sent.
    pub async fn of(settings: &Settings) -> Result<Option<Self>> {
        let every_field = || FIELDS.iter().map(|field| (*field, format!("{{{field}}}"))).collect();
        let post = settings.hook_url.as_ref().map(|url| HookRequest {
            url: url.to_string(),
            body: Some(settings.hook_body.clone().unwrap_or_else(every_field)),
            ..HookRequest::default()
        });
        let reload = settings.reload.clone().unwrap_or_default();
        let requests: Vec<_> = reload.requests.into_iter().chain(post).collect();
        if requests.is_empty() {
            return Ok(None);
        }
        let needs_tls = requests.iter().any(|request| request.url.starts_with("https:"));
        let client = web::client(needs_tls, Duration::ZERO)?;
        let all = Self {
            client,
            requests,
            if_missing: reload.if_missing,
            token_file: settings.hook_token_file.clone(),
        };
        all.token().await.map(|_| Some(all))
    }

    /// It is read for each install, so that it can be rotated.
    async fn token(&self) -> Result<Option<String>> {
        let (source, token) = match self.token_file.clone() {
            Some(file) => (format!("{file:?}"), blocking(move || read_token(&file)).await?),
            None => match std::env::var_os(TOKEN_VARIABLE).filter(|token| !token.is_empty()) {
                Some(token) => (TOKEN_VARIABLE.into(), token.to_string_lossy().into()),
                None => return Ok(None),
            },
        };
        let token = token.trim();
        if !(1..=TOKEN_BYTES).contains(&(token.len() as u64))
            || !token.bytes().all(|byte| byte.is_ascii_graphic())
        {
            return Err(Error::new(Kind::Usage, format!("{source} holds no bearer token"))
                .remedy("put only the token there, on one line and without the word Bearer"));
        }
        Ok(Some(token.into()))
    }

    /// Sends those that are not `always`, up to the first that fails. `progress` is right even if this is cut off.
    pub async fn send_usual(&self, installed: &Installed, progress: &mut TryProgress) -> Result<()> {
        let token = self.token().await?;
        for request in self.requests.iter().filter(|request| !request.always) {
            let before = std::mem::replace(progress, TryProgress::Begun.max(*progress));
            let sent = self.send(request, installed, token.as_deref()).await;
            match &sent {
                Ok(()) if request.names_checkpoint() => *progress = TryProgress::Taken,
                Err(error) if error.kind == Kind::Unreachable => *progress = before,
                _ => {}
            }
            sent?;
        }
        Ok(())
    }

    /// Sends each of those that are `always`, and returns the first failure.
    pub async fn send_always(&self, installed: &Installed) -> Result<()> {
        let mut outcome = Ok(());
        for request in self.requests.iter().filter(|request| request.always) {
            outcome = outcome.and(self.send(request, installed, self.token().await?.as_deref()).await);
        }
        outcome
    }

    /// Fails as `Unreachable` if no connection was made, as `Refused` on an answer, and otherwise as `TimedOut`, since the
    /// server may then have acted on it.
    async fn send(&self, request: &HookRequest, installed: &Installed, token: Option<&str>) -> Result<()> {
        let url = fill(&request.url, installed, |text| utf8_percent_encode(text, RESERVED).to_string());
        // The query may hold a token.
        let place = url.split('?').next().unwrap_or_default();
        let fail = |kind, cause: &(dyn std::error::Error + 'static)| {
            let root = std::iter::successors(Some(cause), |cause| cause.source()).last().unwrap_or(cause);
            Error::new(kind, format!("no answer from {place}: {root}"))
        };
        let mut builder = Request::builder().method(request.method().unwrap_or_default()).uri(&url);
        let usual = [
            (CONTENT_TYPE, request.body.as_ref().map(|_| "application/json".into())),
            (AUTHORIZATION, token.map(|token| format!("Bearer {token}"))),
        ];
        for (name, value) in usual {
            if let Some(value) = value.filter(|_| !request.headers.keys().any(|own| name == own.as_str())) {
                builder = builder.header(name, value);
            }
        }
        let builder =
            request.headers.iter().fold(builder, |builder, (name, value)| builder.header(name, value));
        let body =
            request.body.as_ref().map(|body| fill_json(body, installed).to_string()).unwrap_or_default();
        let reply = self
            .client
            .request(builder.body(body.into()).map_err(|cause| fail(Kind::Unreachable, &cause))?)
            .await;
        let reply = reply.map_err(|cause| match cause.is_connect() {
            true => {
                fail(Kind::Unreachable, &cause).remedy("check that the server has started, and its address")
            }
            false => fail(Kind::TimedOut, &cause),
        })?;
        let status = reply.status();
        let body = Limited::new(reply.into_body(), MIB as usize).collect().await.map(|body| body.to_bytes());
        let body = body.unwrap_or_default();
        let said = serde_json::from_slice::<Value>(&body).unwrap_or_default();
        let unmet = request
            .expect
            .iter()
            .find(|(field, value)| said.get(field) != Some(&fill_json(value, installed)));
        let answer = match unmet {
            _ if !status.is_success() => status.to_string(),
            Some((field, value)) => format!("without {field:?}: {}", fill_json(value, installed)),
            None => return Ok(()),
        };
        let message = MESSAGE_FIELDS.iter().find_map(|field| said.pointer(field)?.as_str());
        let body = message.map_or_else(|| String::from_utf8_lossy(&body), Into::into);
        let body = token.map_or(body.to_string(), |token| body.replace(token, "[the token]"));
        let error = Error::new(
            Kind::Refused,
            format!("{place} answered {answer}: {:?}", text::shortened(&body, SHOWN_BYTES)),
        );
        Err(match (status, &self.if_missing) {
            (StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN, _) => {
                error.remedy(format!("give the server's key in {TOKEN_VARIABLE} or --hook-token-file"))
            }
            (StatusCode::NOT_FOUND, Some(remedy)) => error.remedy(remedy),
            _ => error,
        })
    }
}

fn read_token(file: &Path) -> Result<String> {
    let mut bytes = Vec::new();
    // UTF-16 takes twice the room.
    let read = std::fs::File::open(file).and_then(|file| file.take(4 * TOKEN_BYTES).read_to_end(&mut bytes));
    read.at("read", file).map_err(|error| {
        error.with_kind(Kind::Usage).remedy("give --hook-token-file a file that we may read")
    })?;
    Ok(text::decode(&bytes).unwrap_or_default())
}

fn fill(template: &str, installed: &Installed, quote: impl Fn(&str) -> String) -> String {
    let mut pieces = template.split('{');
    let first = pieces.next().unwrap_or_default().to_owned();
    let filled = pieces.map(|piece| {
        let known = fields(installed)
            .find_map(|(field, value)| Some((value, piece.strip_prefix(field)?.strip_prefix('}')?)));
        known.map_or(format!("{{{piece}"), |(value, rest)| format!("{}{rest}", quote(&value)))
    });
    first + &filled.collect::<String>()
}

fn fill_json(template: &Value, installed: &Installed) -> Value {
    match template {
        Value::String(text) if text == "{step}" => json!(installed.label.step),
        Value::String(text) => Value::String(fill(text, installed, str::to_owned)),
        Value::Array(items) => items.iter().map(|item| fill_json(item, installed)).collect(),
        Value::Object(fields) => {
            fields.iter().map(|(key, field)| (key.clone(), fill_json(field, installed))).collect()
        }
        other => other.clone(),
    }
}
