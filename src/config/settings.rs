//! Every setting's value. Names, defaults and help are in `table`.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

use nix::sys::signal::Signal;

use super::StoreUrl;
use super::description::Description;
use super::nodes::{Number, Place};
use super::pattern::Patterns;
use super::places::{Attachment, Field, Input};
use crate::model::path::RelPath;
use crate::model::retention::Policy;

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum LayoutChoice {
    #[default]
    Auto,
    Coach,
    Tensorflow,
    Files,
    /// There are no checkpoints: every file is a side file.
    None,
    Described(&'static Description),
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum SideFiles {
    #[default]
    Mirror,
    /// They go up, and never come down.
    Upload,
    Off,
}

/// Whose state file a reader wants.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum StateFormat {
    Coach,
    Tensorflow,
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

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub enum LogFormat {
    #[default]
    Text,
    Json,
    /// As text, with each error as DeepRacer's `simapp_exception` line.
    Simapp,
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
    pub delta: bool,
    pub prefer: Option<Prefer>,
    pub ready_when: ReadyWhen,
    pub lease_ttl: Duration,
    pub single_writer: bool,
    pub shutdown_timeout: Option<Duration>,

    pub also_upload: Patterns,
    pub attach: Vec<Attachment>,
    pub resume_marker: Option<RelPath>,
    pub alias: Option<RelPath>,
    pub alias_of: Option<Patterns>,
    pub bulletin: Option<StoreUrl>,
    pub write_once: Patterns,
    pub init_from: Option<StoreUrl>,
    pub init_checkpoint: Option<String>,
    pub require_empty: bool,
    pub best_from: Option<Field>,
    pub last_from: Option<Field>,

    pub nodes: Number,
    pub node_rank: Number,
    pub savers: Option<u32>,
    /// What those three come to, once the launcher has been asked.
    pub place: Option<Place>,
    pub attempt: Option<String>,
    pub restores_share: bool,
    pub node_timeout: Option<Duration>,

    pub side_files: SideFiles,
    pub side_interval: Duration,
    pub all: bool,
    pub state_file: Option<StateFormat>,

    pub ready_name: Option<RelPath>,
    pub finished_name: Option<RelPath>,
    pub run_id: Option<String>,
    /// The last is the marker.
    pub handshake: Vec<RelPath>,
    pub handshake_timeout: Duration,
    pub lock_url: Option<StoreUrl>,

    pub inputs: Vec<Input>,
    pub optional_inputs: Vec<Input>,
    pub rerun_on: Vec<u8>,
    pub save_signal: Option<Signal>,
    pub save_timeout: Option<Duration>,
    pub finish_on_any_exit: bool,

    pub retention: Policy,
    pub grace: Option<Duration>,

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
    pub bandwidth: Option<u64>,
    pub part_size: u64,
    pub stall_timeout: Duration,

    pub timeout: Option<Duration>,
    pub listen: Option<SocketAddr>,
    pub stuck_after: Duration,
    pub preempted_exit_code: Option<u8>,
    pub termination_log: PathBuf,
    pub create_bucket: bool,
    pub log_format: LogFormat,
    pub log_level: Option<tracing::Level>,
    pub json: bool,
}

impl Settings {
    /// The names of the settings that are set here and concern only a command.
    pub fn of_command(&self) -> Vec<String> {
        let settings = [
            ("rerun_on", !self.rerun_on.is_empty()),
            ("save_signal", self.save_signal.is_some()),
            ("finish_on_any_exit", self.finish_on_any_exit),
            ("preempted_exit_code", self.preempted_exit_code.is_some()),
        ];
        settings.into_iter().filter(|(_, is_set)| *is_set).map(|(name, _)| name.into()).collect()
    }

    /// Whether the directory holds only a part of each checkpoint.
    pub fn has_shares(&self) -> bool {
        self.place.is_some_and(|place| place.savers > 1)
    }

    /// How long to wait for a node's share.
    pub fn node_patience(&self) -> Duration {
        self.node_timeout.unwrap_or(Duration::from_secs(60))
    }

    pub fn has_checkpoints(&self) -> bool {
        self.layout != LayoutChoice::None
    }
}
