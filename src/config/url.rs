//! Where a prefix lives. As in the AWS CLI, the text is taken literally: `%20` is three characters.

use std::fmt;
use std::path::{Path, PathBuf};
use std::str::FromStr;

use crate::model::limits;

/// The room that our own keys need after the prefix.
const OWN_KEY_BYTES: usize = 128;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum StoreUrl {
    /// `prefix` is empty or ends with one slash.
    S3 { bucket: String, prefix: String },
    /// An absolute path.
    Directory(PathBuf),
}

impl StoreUrl {
    pub fn prefix_bytes(&self) -> usize {
        match self {
            Self::S3 { prefix, .. } => prefix.len(),
            Self::Directory(_) => 0,
        }
    }

    /// A key as the bucket, or the file system, knows it.
    pub fn full_key(&self, key: &str) -> String {
        match self {
            Self::S3 { prefix, .. } => format!("{prefix}{key}"),
            Self::Directory(path) => path.join(key).to_string_lossy().into(),
        }
    }

    /// The prefix that holds it, and its last name.
    pub fn split_last(&self) -> Option<(Self, String)> {
        Some(match self {
            Self::S3 { bucket, prefix } => {
                let key = prefix.strip_suffix('/')?;
                let (prefix, name) = key.split_at(key.rfind('/').map_or(0, |slash| slash + 1));
                (Self::S3 { bucket: bucket.clone(), prefix: prefix.into() }, name.into())
            }
            Self::Directory(path) => {
                (Self::Directory(path.parent()?.into()), path.file_name()?.to_str()?.into())
            }
        })
    }

    /// A key as messages show it.
    pub fn place(&self, key: &str) -> String {
        format!("{:?}", format!("{self}/{key}"))
    }

    fn s3(rest: &str) -> Result<Self, String> {
        let (bucket, prefix) = rest.split_once('/').unwrap_or((rest, ""));
        let is_allowed = |byte: u8| byte.is_ascii_alphanumeric() || b".-_".contains(&byte);
        if bucket.is_empty() || !bucket.bytes().all(is_allowed) {
            return Err("expected s3://bucket/prefix, with only letters, digits, '.', '-' and '_' in the \
                        bucket; give a host in AWS_ENDPOINT_URL, and credentials in AWS_ACCESS_KEY_ID and \
                        AWS_SECRET_ACCESS_KEY"
                .into());
        }
        let prefix = match prefix.trim_end_matches('/') {
            "" => String::new(),
            names if names.split('/').any(|name| matches!(name, "" | "." | "..")) => {
                return Err("the prefix holds '//', '.' or '..', which stores read in different ways; \
                            is a variable in it empty?"
                    .into());
            }
            names => format!("{names}/"),
        };
        if prefix.len() > limits::KEY_BYTES - OWN_KEY_BYTES {
            return Err(format!("the prefix is longer than {} bytes", limits::KEY_BYTES - OWN_KEY_BYTES));
        }
        Ok(Self::S3 { bucket: bucket.into(), prefix })
    }

    fn directory(path: &str) -> Result<Self, String> {
        if !["/", "./", "../"].iter().any(|start| path.starts_with(start)) {
            return Err("expected file:///absolute/path (three slashes) or file://./relative/path".into());
        }
        let path = std::path::absolute(Path::new(path)).map_err(|cause| cause.to_string())?;
        Ok(Self::Directory(path.components().collect()))
    }
}

/// No message repeats the text, which may hold a password.
impl FromStr for StoreUrl {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let text = text.trim();
        match text.split_once("://") {
            _ if text.contains(char::is_control) => Err("a URL cannot hold control characters".into()),
            Some((scheme, rest)) if scheme.eq_ignore_ascii_case("s3") => Self::s3(rest),
            Some((scheme, path)) if scheme.eq_ignore_ascii_case("file") => Self::directory(path),
            Some(("http" | "https", _)) => {
                Err("expected s3://bucket/prefix; give the server's address in AWS_ENDPOINT_URL".into())
            }
            _ => Err("expected s3://bucket/prefix or file:///path".into()),
        }
    }
}

impl fmt::Display for StoreUrl {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::S3 { bucket, prefix } => {
                f.write_str(format!("s3://{bucket}/{prefix}").trim_end_matches('/'))
            }
            Self::Directory(path) => write!(f, "file://{}", path.display()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_trailing_slash_changes_nothing() {
        for url in ["s3://b", "s3://b/runs/a b", "file:///srv/store"] {
            assert_eq!(format!("{url}/").parse::<StoreUrl>().unwrap().to_string(), url);
            assert_eq!(format!("{url}/").parse::<StoreUrl>(), url.parse());
        }
    }

    #[test]
    fn a_refusal_does_not_repeat_a_password() {
        for url in ["s3://key:hunter2@b/p", "https://key:hunter2@host/b", "s3://key:hun/ter2@b/p"] {
            assert!(!url.parse::<StoreUrl>().unwrap_err().contains("hun"));
        }
    }

    #[test]
    fn ambiguous_urls_are_refused() {
        for url in
            ["s3://", "s3:///p", "s3://b//p", "s3://b/runs//model", "s3://b/../p", "file://tmp/x", "/tmp"]
        {
            assert!(url.parse::<StoreUrl>().is_err(), "{url}");
        }
    }
}
