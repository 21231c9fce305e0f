//! The one error type. Its kind decides retries and the exit code; its text says what failed,
//! on which path or key, and what to do.

use std::path::Path;
use std::{fmt, io};

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Kind {
    Usage,
    NoCheckpoint,
    LeaseHeld,
    Damaged,
    /// The store failed in a way that may pass.
    Unreachable,
    /// The store asks for fewer requests. `transfer` waits that out, so no caller of it sees this.
    Throttled,
    /// The store said no, and will again until someone acts.
    Refused,
    TimedOut,
    /// The key does not exist.
    Missing,
    /// The condition on a write did not hold.
    Conflict,
    /// The source changed while it was being read; a fresh look will do.
    Changed,
    /// The other nodes of the job have started anew, or must.
    #[serde(rename = "outlived")]
    Superseded,
    #[serde(other)]
    Other,
}

impl Kind {
    /// Whose fault it is, as an HTTP status: the user's, the system's, or time ran out.
    pub fn status(self) -> u16 {
        match self {
            Self::Usage | Self::NoCheckpoint | Self::Refused => 400,
            Self::TimedOut => 503,
            _ => 500,
        }
    }

    pub fn fault(self) -> &'static str {
        if self.status() == 400 { "user" } else { "system" }
    }
}

/// Logs at the error level, with whose fault an error of this kind is.
macro_rules! log_error {
    ($kind:expr, $($event:tt)+) => {
        tracing::error!(fault = $kind.fault(), code = $kind.status(), $($event)+)
    };
}
pub(crate) use log_error;

#[derive(Clone, Debug, thiserror::Error, serde::Serialize, serde::Deserialize)]
pub struct Error {
    pub kind: Kind,
    message: String,
    remedy: Option<String>,
    /// Deleting files may help.
    #[serde(skip)]
    pub is_disk_full: bool,
}

impl Error {
    pub fn new(kind: Kind, message: impl Into<String>) -> Self {
        Self { kind, message: message.into(), remedy: None, is_disk_full: false }
    }

    pub fn remedy(mut self, remedy: impl Into<String>) -> Self {
        self.remedy = Some(remedy.into());
        self
    }

    pub fn context(mut self, doing: impl fmt::Display) -> Self {
        self.message = format!("{doing}: {}", self.message);
        self
    }

    pub fn with_kind(mut self, kind: Kind) -> Self {
        self.kind = kind;
        self
    }

    /// Without the remedy.
    pub fn message(&self) -> &str {
        &self.message
    }

    pub fn log(&self) {
        log_error!(self.kind, "{self}");
    }

    pub fn exit_code(&self) -> u8 {
        match self.kind {
            Kind::Usage => 2,
            Kind::NoCheckpoint => 10,
            Kind::LeaseHeld | Kind::Superseded => 11,
            Kind::Damaged => 12,
            Kind::Unreachable | Kind::Throttled | Kind::Refused => 13,
            Kind::TimedOut => 14,
            Kind::Missing | Kind::Conflict | Kind::Changed | Kind::Other => 1,
        }
    }

    pub fn io(action: &str, path: &Path, cause: &io::Error) -> Self {
        let error = Self::new(Kind::Other, format!("cannot {action} {path:?}: {cause}"));
        match cause.kind() {
            io::ErrorKind::PermissionDenied => error.remedy(format!(
                "ckpt-sync runs as uid {}; run it with the same uid as the trainer or worker \
                 (runAsUser in Kubernetes, User= in systemd)",
                nix::unistd::geteuid()
            )),
            io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded => Self { is_disk_full: true, ..error }
                .remedy(
                    "the disk is full; free some space, or lower --keep so that fewer checkpoints stay on it",
                ),
            io::ErrorKind::ReadOnlyFilesystem => error.remedy("mount the volume read-write"),
            io::ErrorKind::CrossesDevices => {
                error.remedy("put --state-dir on the same file system as the checkpoint directory")
            }
            _ => error,
        }
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.remedy {
            Some(remedy) => write!(f, "{}. To fix: {remedy}", self.message.trim_end_matches('.')),
            None => f.write_str(&self.message),
        }
    }
}

pub trait IoContext<T> {
    fn at(self, action: &str, path: &Path) -> Result<T>;

    /// Like `at`, but a path that does not exist gives `None`.
    fn if_present(self, action: &str, path: &Path) -> Result<Option<T>>;
}

impl<T> IoContext<T> for io::Result<T> {
    fn at(self, action: &str, path: &Path) -> Result<T> {
        self.map_err(|cause| Error::io(action, path, &cause))
    }

    fn if_present(self, action: &str, path: &Path) -> Result<Option<T>> {
        match self {
            Err(cause) if matches!(cause.kind(), io::ErrorKind::NotFound | io::ErrorKind::NotADirectory) => {
                Ok(None)
            }
            other => other.at(action, path).map(Some),
        }
    }
}

pub trait Tolerate<T> {
    /// Turns an error of one expected kind into `None`.
    fn tolerate(self, kind: Kind) -> Result<Option<T>>;
}

impl<T> Tolerate<T> for Result<T> {
    fn tolerate(self, kind: Kind) -> Result<Option<T>> {
        match self {
            Err(error) if error.kind == kind => Ok(None),
            other => other.map(Some),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn disk_errors_name_the_path_and_the_remedy() {
        let text = |kind: io::ErrorKind| Error::io("read", Path::new("/c/w.pt"), &kind.into()).to_string();
        assert!(text(io::ErrorKind::PermissionDenied).contains("\"/c/w.pt\""));
        assert!(text(io::ErrorKind::PermissionDenied).contains("same uid"));
        assert!(text(io::ErrorKind::StorageFull).contains("free some space"));
    }
}
