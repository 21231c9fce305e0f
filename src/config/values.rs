//! Parsers for the values of settings. A refusal says what would have been accepted.

use std::net::{SocketAddr, ToSocketAddrs};
use std::ops::RangeInclusive;
use std::path::PathBuf;
use std::time::Duration;

use bytesize::ByteSize;
use nix::sys::signal::Signal;

use super::choices::{LayoutChoice, Number, ReadAccess};
use super::description::{BUILT_IN, CODED, Description};
use super::places;
use crate::model::path::RelPath;
use crate::model::text::nearest;
use crate::model::{keys, limits};

/// Ten years: beyond any use, and far from overflowing a clock.
const LONGEST: Duration = Duration::from_secs(10 * 366 * 24 * 3600);

/// A Kubernetes name fits, and head stays small.
const RUN_ID_BYTES: usize = 256;

/// Room for a long host name. With the rest of its key it stays below `limits::NAME_BYTES`.
const LABEL_BYTES: usize = 200;

/// Those that users, schedulers and terminals send, and that we pass on to the command.
pub const SIGNALS: [Signal; 9] = {
    use Signal::*;
    [SIGTERM, SIGINT, SIGQUIT, SIGHUP, SIGUSR1, SIGUSR2, SIGALRM, SIGXCPU, SIGWINCH]
};

pub fn duration(text: &str, least: Duration) -> Result<Duration, String> {
    match humantime::parse_duration(text) {
        Ok(duration) if duration < least => {
            Err(format!("the least is {}", humantime::format_duration(least)))
        }
        Ok(duration) if duration > LONGEST => Err("the most is 10 years".into()),
        Ok(duration) => Ok(duration),
        Err(_) => Err("expected a duration with a unit, such as 500ms, 30s, 5m or 2h".into()),
    }
}

pub fn size(text: &str, range: RangeInclusive<u64>) -> Result<u64, String> {
    match text.parse::<ByteSize>() {
        Ok(size) if range.contains(&size.as_u64()) => Ok(size.as_u64()),
        _ => Err(format!(
            "expected a size such as 64MiB, from {} to {}",
            ByteSize(*range.start()),
            ByteSize(*range.end())
        )),
    }
}

pub fn count(text: &str, most: u32) -> Result<u32, String> {
    let count = text.parse().ok().filter(|count| (1..=most).contains(count));
    count.ok_or_else(|| format!("expected a whole number from 1 to {most}"))
}

pub fn switch(text: &str) -> Result<bool, String> {
    match text.to_lowercase().as_str() {
        "true" | "yes" | "on" | "1" => Ok(true),
        "false" | "no" | "off" | "0" => Ok(false),
        _ => Err("expected true or false".into()),
    }
}

pub fn choice<T: Copy>(text: &str, choices: &[(&str, T)]) -> Result<T, String> {
    let chosen = choices.iter().find(|(name, _)| name.eq_ignore_ascii_case(text));
    chosen.map(|(_, value)| *value).ok_or_else(|| {
        let names: Vec<_> = choices.iter().map(|(name, _)| *name).collect();
        let guess = nearest(text, names.iter().copied()).unwrap_or_default();
        format!("did you mean `{guess}`? The choices are {}", names.join(", "))
    })
}

pub fn address(text: &str) -> Result<SocketAddr, String> {
    let host = if text.starts_with(':') { "0.0.0.0" } else { "" };
    let resolved = format!("{host}{text}").to_socket_addrs().ok().and_then(|mut all| all.next());
    resolved.ok_or_else(|| "expected an address and a port, such as 0.0.0.0:9464".into())
}

pub fn endpoint(text: &str) -> Result<String, String> {
    if !text.starts_with("http://") && !text.starts_with("https://") || text.contains(['@', ' ']) {
        return Err("expected http://host:port or https://host, without credentials".into());
    }
    Ok(text.trim_end_matches('/').into())
}

/// A value that is sent as it is in a request header.
pub fn header(text: &str) -> Result<String, String> {
    if !text.bytes().all(|byte| byte.is_ascii_graphic()) {
        return Err("expected only ASCII letters, digits and punctuation".into());
    }
    Ok(text.into())
}

/// Any name passes, since each store has classes of its own, but those that cannot be read at once.
pub fn storage_class(text: &str) -> Result<String, String> {
    match header(text)?.to_uppercase() {
        class if ["GLACIER", "DEEP_ARCHIVE"].contains(&class.as_str()) => {
            Err("a restore cannot read from an archive class; use GLACIER_IR or STANDARD_IA".into())
        }
        class => Ok(class),
    }
}

pub fn layout(text: &str) -> Result<LayoutChoice, String> {
    if text.starts_with('{') {
        // Settings are read once, and live as long as the process.
        return Description::parse(text).map(|own| LayoutChoice::Described(Box::leak(Box::new(own))));
    }
    let coded = [
        LayoutChoice::Auto,
        LayoutChoice::Coach,
        LayoutChoice::Tensorflow,
        LayoutChoice::Files,
        LayoutChoice::None,
    ];
    let mut choices: Vec<_> = CODED.into_iter().zip(coded).collect();
    choices.extend(BUILT_IN.iter().map(|known| (known.name.as_str(), LayoutChoice::Described(known))));
    choice(if text.eq_ignore_ascii_case("torchtitan") { "dcp" } else { text }, &choices)
}

pub fn link(text: &str) -> Result<PathBuf, String> {
    let inside = RelPath::new(text.trim_start_matches("./").trim_start_matches('/').trim_end_matches('/'));
    match inside {
        Ok(path) if !keys::is_reserved(&path) => Ok(text.trim_end_matches('/').into()),
        _ => Err("expected a name such as `current`, or an absolute path".into()),
    }
}

pub fn web_address(text: &str) -> Result<hyper::Uri, String> {
    endpoint(text)?;
    let uri = text.parse::<hyper::Uri>().ok().filter(|uri| uri.host().is_some_and(|host| !host.is_empty()));
    uri.ok_or_else(|| "expected an address such as http://localhost:8000/reload".into())
}

pub fn server_address(text: &str) -> Result<hyper::Uri, String> {
    let is_bare = |uri: &hyper::Uri| uri.path() == "/" && uri.query().is_none();
    web_address(text)
        .ok()
        .filter(is_bare)
        .ok_or_else(|| "expected an address with no path, such as http://cache:8080".into())
}

pub fn json(text: &str) -> Result<serde_json::Value, String> {
    serde_json::from_str(text)
        .map_err(|cause| format!(r#"expected JSON such as {{"model_path": "{{path}}"}}: {cause}"#))
}

pub fn exit_codes(list: &str) -> Result<Vec<u8>, String> {
    places::items(list).map(|code| count(code, u8::MAX.into()).map(|code| code as u8)).collect()
}

pub fn signal(text: &str) -> Result<Signal, String> {
    let name = format!("SIG{}", text.to_uppercase().trim_start_matches("SIG"));
    let signal = name.parse().ok().filter(|signal| SIGNALS.contains(signal));
    signal.ok_or_else(|| format!("expected one of {}", SIGNALS.map(Signal::as_str).join(", ")))
}

pub fn run_id(text: &str) -> Result<String, String> {
    if text.len() > RUN_ID_BYTES {
        return Err(format!("the most is {RUN_ID_BYTES} bytes"));
    }
    Ok(text.into())
}

pub fn number_or_auto(text: &str, least: u32) -> Result<Number, String> {
    let given = text.parse().ok().filter(|number| (least..=limits::NODES).contains(number));
    (text == "auto")
        .then_some(Number::Auto)
        .or(given.map(Number::Given))
        .ok_or_else(|| format!("expected auto, or a whole number from {least} to {}", limits::NODES))
}

/// A name that can stand in a key, a command line and a table as it is.
pub fn label(text: &str) -> Result<String, String> {
    let is_plain = text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"._-".contains(&byte));
    if !is_plain || text.len() > LABEL_BYTES || !text.starts_with(|c: char| c.is_ascii_alphanumeric()) {
        return Err(format!(
            "expected up to {LABEL_BYTES} letters, digits, '.', '_' and '-', with a letter or a digit first"
        ));
    }
    Ok(text.into())
}

pub fn tag_name(text: &str) -> Result<String, String> {
    match label(text)? {
        word if ["best", "last", "none"].contains(&word.as_str()) => {
            Err(format!("`{word}` has a meaning of its own; choose another name, such as `prod`"))
        }
        name => Ok(name),
    }
}

pub fn read_access(text: &str) -> Result<ReadAccess, String> {
    if text.eq_ignore_ascii_case("everyone") {
        return Ok(ReadAccess::Everyone);
    }
    let named = || Some(nix::unistd::Group::from_name(text).ok()??.gid.as_raw());
    let id = text.parse().ok().filter(|id| *id != u32::MAX).or_else(named);
    id.map(ReadAccess::Group)
        .ok_or_else(|| "expected `everyone`, a group id, or a group that this machine knows".into())
}
