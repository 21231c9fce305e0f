//! Every setting's value. Names, defaults and help are in `table`.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

use super::description::Description;
use super::pattern::Patterns;
use crate::model::retention::Policy;

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum LayoutChoice {
    #[default]
    Auto,
    Coach,
    Tensorflow,
    Files,
    Described(&'static Description),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Prefer {
    Local,
    Bucket,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum ReadyWhen {
    #[default]
    FirstCommit,
    TrainerWrites,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum LogFormat {
    #[default]
    Text,
    Json,
}

/// `Default` is only the blank that `Settings::standard` fills from the table.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Settings {
    pub layout: LayoutChoice,
    pub check_formats: bool,
    pub ranks: Option<u64>,
    pub settle: Duration,
    pub scan: Duration,
    pub alarm_after: Duration,
    pub spool_limit: Option<u64>,
    pub prefer: Option<Prefer>,
    pub ready_when: ReadyWhen,
    pub lease_ttl: Duration,
    pub single_writer: bool,
    pub shutdown_timeout: Duration,

    pub retention: Policy,
    pub grace: Duration,

    pub poll: Duration,
    pub exit_on_finished: bool,
    pub include: Patterns,
    pub exclude: Patterns,
    pub link: Option<PathBuf>,
    pub hook_command: Option<String>,
    pub hook_url: Option<hyper::Uri>,
    pub hook_body: Option<serde_json::Value>,
    pub hook_timeout: Duration,
    pub stale_lock: Duration,
    pub state_dir: Option<PathBuf>,

    pub endpoint: Option<String>,
    pub region: Option<String>,
    pub path_style: Option<bool>,
    pub sse_kms_key: Option<String>,
    pub storage_class: Option<String>,
    pub acl: Option<String>,
    pub memory: u64,
    pub concurrency: usize,
    pub part_size: u64,
    pub stall_timeout: Duration,

    pub timeout: Option<Duration>,
    pub listen: Option<SocketAddr>,
    pub log_format: LogFormat,
    pub log_level: Option<tracing::Level>,
    pub json: bool,
}
