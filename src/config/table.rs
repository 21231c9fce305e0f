//! The one list of settings. Flags, `CKPT_SYNC_*` variables and YAML keys are all made from it, so
//! a setting has one name, one default and one parser everywhere.

use std::time::Duration;

use tracing::Level;

use super::pattern::Patterns;
use super::settings::{LogFormat, Prefer, ReadyWhen, Settings, SideFiles, StateFormat};
use super::values::{
    address, choice, count, duration, endpoint, exit_codes, header, json, layout, link, run_id, signal, size,
    storage_class, switch, web_address,
};
use super::{nodes, places};
use crate::model::keys;
use crate::model::limits::{MAX_PART_BYTES, MIB, MIN_PART_BYTES, NODES};

/// Decides which commands offer a setting, and under which heading.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Group {
    Directory,
    Layout,
    Publishing,
    Nodes,
    Writing,
    Retention,
    Files,
    Markers,
    Installing,
    Following,
    Store,
    Transfer,
    /// Of the whole daemon, not of one sync.
    Daemon,
    /// Of the command after `--`, and of the end.
    Command,
    /// Of the whole process, not of one sync.
    General,
}

pub struct Setting {
    /// As a YAML key.
    pub name: &'static str,
    pub group: Group,
    /// What `--help` calls the value. A switch has none.
    pub value: Option<&'static str>,
    pub default: Option<&'static str>,
    pub help: &'static str,
    pub apply: fn(&mut Settings, &str) -> Result<(), String>,
}

const ZERO: Duration = Duration::ZERO;
const MILLISECOND: Duration = Duration::from_millis(1);
const SECOND: Duration = Duration::from_secs(1);

const SIDES: &[(&str, Prefer)] = &[("local", Prefer::Local), ("bucket", Prefer::Bucket)];
const READINESS: &[(&str, ReadyWhen)] =
    &[("commit", ReadyWhen::FirstCommit), ("trainer", ReadyWhen::TrainerWrites)];
const ACLS: [&str; 7] = [
    "private",
    "public-read",
    "public-read-write",
    "authenticated-read",
    "aws-exec-read",
    "bucket-owner-read",
    "bucket-owner-full-control",
];
const FORMATS: &[(&str, LogFormat)] =
    &[("text", LogFormat::Text), ("json", LogFormat::Json), ("simapp", LogFormat::Simapp)];
const SIDE_FILES: &[(&str, SideFiles)] =
    &[("mirror", SideFiles::Mirror), ("upload", SideFiles::Upload), ("off", SideFiles::Off)];
const STATE_FORMATS: &[(&str, StateFormat)] =
    &[("coach", StateFormat::Coach), ("tensorflow", StateFormat::Tensorflow)];
const LEVELS: &[(&str, Level)] =
    &[("error", Level::ERROR), ("warn", Level::WARN), ("info", Level::INFO), ("debug", Level::DEBUG)];

macro_rules! settings {
    ($($group:ident $name:literal $(<$value:ident>)? $(= $default:literal)?, $help:literal,
       |$s:ident, $text:ident| $assign:expr;)*) => {
        &[$(Setting {
            name: $name,
            group: Group::$group,
            value: settings!(@optional $(stringify!($value))?),
            default: settings!(@optional $($default)?),
            help: $help,
            apply: |$s, $text| {
                $assign;
                Ok(())
            },
        }),*]
    };
    (@optional) => { None };
    (@optional $given:expr) => { Some($given) };
}

pub const SETTINGS: &[Setting] = settings! {
    Directory "state_dir" <DIR>, "Where staging and our own state live, on DIR's file system [default: DIR/.ckpt-sync]",
        |s, text| s.state_dir = Some(text.into());

    Layout "layout" <NAME> = "auto", "auto, huggingface, lightning, dcp, accelerate, orbax, deepspeed, megatron, verl, nemo, prime-rl, prime-rl-broadcast, sb3, keras, torch, tensorflow, coach, files, none for side files alone, or a {description}",
        |s, text| s.layout = layout(text)?;
    Layout "check_formats" = "true", "Refuse a checkpoint with a cut-off safetensors, torch, zip, npy, HDF5, pickle or JSON file [default: true]",
        |s, text| s.check_formats = switch(text)?;
    Layout "best_from" <FIELD>, "The JSON object under the prefix that names the best checkpoint, as KEY:FIELD [default: for coach, deepracer_checkpoints.json:best_checkpoint.name]",
        |s, text| s.best_from = Some(places::field(text)?);
    Layout "last_from" <FIELD>, "The same for `--checkpoint last` [default: for coach, deepracer_checkpoints.json:last_checkpoint.name]",
        |s, text| s.last_from = Some(places::field(text)?);

    Publishing "ranks" <N>, "How many processes write a file of their own into each checkpoint [default: from the launcher, else as in the checkpoints before]",
        |s, text| s.ranks = Some(count(text, u32::MAX)?.into());
    Publishing "settle" <TIME> = "2s", "How long files must stay unchanged where the trainer gives no sign that a save is over",
        |s, text| s.settle = duration(text, ZERO)?;
    Publishing "scan" <TIME> = "5s", "How often to scan the directory when no file event arrives",
        |s, text| s.scan = duration(text, MILLISECOND)?;
    Publishing "alarm_after" <TIME> = "1m", "How long the newest checkpoint may stay incomplete, or a request unanswered, before the alarm goes off",
        |s, text| s.alarm_after = duration(text, MILLISECOND)?;
    Publishing "delta" = "false", "Commit each checkpoint first as its difference from the one before, for followers; the full files come after",
        |s, text| s.delta = switch(text)?;
    Publishing "spool_limit" <SIZE>, "The most disk for one copy of a checkpoint that is rewritten faster than it uploads, or is the base of a delta [default: a third of what is free beyond the next save]",
        |s, text| s.spool_limit = Some(size(text, 0..=u64::MAX / 2)?);
    Publishing "prefer" <SIDE>, "Which side to continue from when both have advanced: local or bucket",
        |s, text| s.prefer = Some(choice(text, SIDES)?);
    Publishing "ready_when" <EVENT> = "commit", "When .ready goes up: at the first commit, or when the trainer writes it",
        |s, text| s.ready_when = choice(text, READINESS)?;
    Publishing "also_upload" <GLOBS>, "Upload the paths that match, although they look like credentials or a tool's files",
        |s, text| s.also_upload = Patterns::parse(text)?;
    Publishing "attach" <PATHS>, "Files with {step} in their name that travel with that checkpoint; from DIR, and they may lie outside it",
        |s, text| s.attach = places::attachments(text)?;
    Publishing "resume_marker" <PATH>, "The file that completes a snapshot, and that the trainer needs to resume and then removes",
        |s, text| s.resume_marker = Some(places::key(text)?);
    Publishing "alias" <KEY>, "After each commit, also copy one of its files to this fixed key",
        |s, text| s.alias = Some(places::key(text)?);
    Publishing "alias_of" <GLOBS>, "Which file gets the alias [default: the largest]",
        |s, text| s.alias_of = Some(Patterns::parse(text)?);
    Publishing "write_once" <GLOBS>, "Refuse other bytes under an existing key that matches one of these",
        |s, text| s.write_once = Patterns::parse(text)?;
    Publishing "init_from" <URL>, "While our own prefix is empty, start from a checkpoint of this run, which is only read",
        |s, text| s.init_from = Some(text.parse()?);
    Publishing "init_checkpoint" <NAME>, "Which checkpoint of --init-from: a name, a commit id, best or last [default: the newest]",
        |s, text| s.init_checkpoint = Some(text.into());
    Publishing "require_empty" = "false", "Refuse a prefix that already holds another run",
        |s, text| s.require_empty = switch(text)?;

    Nodes "nodes" <N> = "1", "How many nodes the job has, each with a disk and a publisher of its own; or auto, from the launcher",
        |s, text| s.nodes = nodes::number(text, 1)?;
    Nodes "node_rank" <R> = "auto", "Which of them this is, from 0",
        |s, text| s.node_rank = nodes::number(text, 0)?;
    Nodes "savers" <N>, "How many of them, from node 0 up, write into each checkpoint; 1 if node 0 saves it whole [default: all]",
        |s, text| s.savers = Some(count(text, NODES)?);
    Nodes "attempt" <ID>, "The launcher's id for this start of the job; nodes with different ones never meet",
        |s, text| s.attempt = Some(run_id(text)?);
    Nodes "restore" <WHAT> = "whole", "What a node restores: the whole checkpoint, or its own share and the common files",
        |s, text| s.restores_share = choice(text, &[("whole", false), ("share", true)])?;
    Nodes "node_timeout" <TIME>, "How long a flush or the last upload waits for a node that has no share yet [default: 1m, but the last upload waits while that node is heard from]",
        |s, text| s.node_timeout = Some(duration(text, MILLISECOND)?);

    Writing "lease_ttl" <TIME> = "15s", "How long a silent publisher keeps the lease",
        |s, text| s.lease_ttl = duration(text, SECOND)?;
    Writing "sse_kms_key" <KEY>, "Encrypt what we write with this KMS key id, ARN or alias",
        |s, text| s.sse_kms_key = Some(header(text)?);
    Writing "storage_class" <CLASS>, "The storage class of checkpoint data, such as STANDARD_IA",
        |s, text| s.storage_class = Some(storage_class(text)?);
    Writing "acl" <NAME>, "The canned ACL of what we write, such as bucket-owner-full-control",
        |s, text| s.acl = Some(choice(text, &ACLS.map(|acl| (acl, acl)))?.into());
    Writing "bulletin" <URL>, "After each commit, post the alias's key as a text object under this prefix",
        |s, text| s.bulletin = Some(text.parse()?);
    Writing "single_writer" = "false", "Run on a store without conditional writes; you vouch that nothing else writes the prefix",
        |s, text| s.single_writer = switch(text)?;

    Retention "keep" <N>, "Keep the latest N checkpoints [default: in the bucket, all named ones and 5 versions of fixed names; on a follower, 3]",
        |s, text| s.retention.keep = Some(count(text, u32::MAX)? as usize);
    Retention "keep_every" <N>, "Also keep each checkpoint whose step is a multiple of N",
        |s, text| s.retention.keep_every = Some(count(text, u32::MAX)?.into());
    Retention "keep_within" <TIME>, "Also keep each checkpoint younger than this",
        |s, text| s.retention.keep_within = Some(duration(text, MILLISECOND)?);
    Retention "keep_abandoned" <TIME>, "How long commits stay after a rollback or a reset has left them behind [default: 7d]",
        |s, text| s.retention.keep_abandoned = Some(duration(text, ZERO)?);
    Retention "grace" <TIME>, "How long a checkpoint that is no longer kept stays for its readers [default: what a publisher of the run last set, else 30s]",
        |s, text| s.grace = Some(duration(text, ZERO)?);

    Files "side_files" <MODE> = "mirror", "What happens to files that are in no checkpoint: mirror, upload (they never come down) or off",
        |s, text| s.side_files = switch(text).map_or_else(|_| choice(text, SIDE_FILES), |on| Ok(if on { SideFiles::Mirror } else { SideFiles::Off }))?;
    Files "side_interval" <TIME> = "30s", "How often side files go up, or a follower lists for them",
        |s, text| s.side_interval = duration(text, MILLISECOND)?;
    Files "include" <GLOBS>, "Take only the files that match one of these; a publisher applies it to side files alone",
        |s, text| s.include = Patterns::parse(text)?;
    Files "exclude" <GLOBS>, "Leave out the files that match one of these",
        |s, text| s.exclude = Patterns::parse(text)?;
    Files "all" = "false", "Install every checkpoint, not only the newest",
        |s, text| s.all = switch(text)?;
    Files "state_file" <KIND>, "Install the state file that this kind of reader wants: coach or tensorflow [default: the run's own]",
        |s, text| s.state_file = Some(choice(text, STATE_FORMATS)?);

    Markers "ready_name" <NAME>, "What the trainer and the workers call .ready",
        |s, text| s.ready_name = places::marker_name(text, keys::READY)?;
    Markers "finished_name" <NAME>, "What the trainer and the workers call .finished",
        |s, text| s.finished_name = places::marker_name(text, keys::FINISHED)?;
    Markers "run_id" <TEXT>, "Names this run; a reader that has one waits for the publisher with the same",
        |s, text| s.run_id = Some(run_id(text)?);
    Markers "handshake" <PATHS>, "Files that travel at once and in this order; the last is the marker that a follower waits for",
        |s, text| s.handshake = places::handshake(text)?;
    Markers "handshake_timeout" <TIME> = "20m", "How long a follower waits for the handshake",
        |s, text| s.handshake_timeout = duration(text, MILLISECOND)?;

    Installing "link" <PATH>, "Keep a relative symlink here, inside DIR unless absolute, pointing at the newest checkpoint",
        |s, text| s.link = Some(link(text)?);

    Following "hook_command" <LINE>, "Run this with sh after each install; it gets CKPT_SYNC_INSTALLED_PATH, _NAME, _STEP and _COMMIT",
        |s, text| s.hook_command = Some(text.into());
    Following "hook_url" <URL>, "POST the same as JSON to this address after each install",
        |s, text| s.hook_url = Some(web_address(text)?);
    Following "hook_body" <JSON>, "The JSON to POST instead, with {path}, {name}, {step} and {commit} filled into its strings",
        |s, text| s.hook_body = Some(json(text)?);
    Following "hook_timeout" <TIME> = "10m", "How long a hook may take before it counts as failed",
        |s, text| s.hook_timeout = duration(text, MILLISECOND)?;
    Following "exit_on_finished" = "false", "Exit once .finished has been installed",
        |s, text| s.exit_on_finished = switch(text)?;

    Store "poll" <TIME> = "500ms", "How often to ask the store for news",
        |s, text| s.poll = duration(text, MILLISECOND)?;
    Store "stale_lock" <TIME> = "5m", "How long another program's .lock is honoured with no progress behind it",
        |s, text| s.stale_lock = duration(text, MILLISECOND)?;
    Store "lock_url" <URL>, "Another prefix whose .lock also covers this one",
        |s, text| s.lock_url = Some(text.parse()?);
    Store "create_bucket" = "false", "Have publish, follow, push and check create the bucket if it is missing",
        |s, text| s.create_bucket = switch(text)?;
    Store "endpoint" <URL>, "The S3 server [default: from the AWS chain]",
        |s, text| s.endpoint = Some(endpoint(text)?);
    Store "region" <NAME>, "The bucket's region [default: from the AWS chain, else us-east-1]",
        |s, text| s.region = Some(header(text)?);
    Store "path_style", "Put the bucket in the path, not in the host name [default: true with a custom endpoint]",
        |s, text| s.path_style = Some(switch(text)?);
    Store "stall_timeout" <TIME> = "30s", "How long a request may make no progress before it is sent again",
        |s, text| s.stall_timeout = duration(text, 100 * MILLISECOND)?;

    Transfer "part_size" <SIZE> = "5MiB", "The size of a part; it grows where a file would need more than 10,000",
        |s, text| s.part_size = size(text, MIN_PART_BYTES..=MAX_PART_BYTES)?;
    Transfer "memory" <SIZE> = "96MiB", "The budget for transfer buffers, shared by all syncs; at most a quarter of a container's limit",
        |s, text| s.memory = size(text, 2 * MIB..=1024 * 1024 * MIB)?;
    Transfer "concurrency" <N> = "256", "The most transfers in flight, shared by all syncs; below that, the link decides",
        |s, text| s.concurrency = count(text, 4096)? as usize;
    Transfer "bandwidth" <SIZE>, "The most bytes of files to move in a second, up and down together, shared by all syncs",
        |s, text| s.bandwidth = Some(size(text, 1000..=u64::MAX)?);

    Daemon "listen" <ADDR>, "Serve /livez, /readyz and /metrics on this address [default: off]",
        |s, text| s.listen = Some(address(text)?);
    Daemon "stuck_after" <TIME> = "5m", "How long the disk may not answer before /livez and systemd's watchdog fail",
        |s, text| s.stuck_after = duration(text, SECOND)?;
    Command "shutdown_timeout" <TIME>, "Give up on the last upload this long after SIGTERM [default: never]",
        |s, text| s.shutdown_timeout = Some(duration(text, ZERO)?);
    Daemon "inputs" <PAIRS>, "Objects to fetch before we are ready, each as PATH=URL; a missing one is an error",
        |s, text| s.inputs = places::inputs(text)?;
    Daemon "optional_inputs" <PAIRS>, "The same, for objects that may be missing",
        |s, text| s.optional_inputs = places::inputs(text)?;

    Command "rerun_on" <CODES>, "Exit codes on which CMD's work is uploaded, and CMD is started again",
        |s, text| s.rerun_on = exit_codes(text)?;
    Command "save_signal" <SIGNAL>, "On SIGTERM, first send CMD this signal and wait for the save that it causes",
        |s, text| s.save_signal = Some(signal(text)?);
    Command "save_timeout" <TIME>, "Give up on that save, or on a trainer that outlives its wrapper script, after this long [default: never]",
        |s, text| s.save_timeout = Some(duration(text, MILLISECOND)?);
    Command "finish_on_any_exit" = "false", "Put .finished up however CMD ends, unless we were told to stop",
        |s, text| s.finish_on_any_exit = switch(text)?;
    Command "preempted_exit_code" <CODE>, "Exit with this when a signal ends CMD and its work is uploaded [default: CMD's code, or 128 + the signal in place of 0]",
        |s, text| s.preempted_exit_code = Some(count(text, 255)? as u8);

    General "timeout" <TIME>, "Give up after this long; for a daemon, the limit on getting ready and on the last upload",
        |s, text| s.timeout = Some(duration(text, ZERO)?);
    General "json" = "false", "Print results as JSON",
        |s, text| s.json = switch(text)?;
    General "log_format" <FORMAT> = "text", "text, json, or simapp for DeepRacer's error lines",
        |s, text| s.log_format = choice(text, FORMATS)?;
    General "termination_log" <FILE> = "/dev/termination-log", "Also write a fatal error to this file, if it exists",
        |s, text| s.termination_log = text.into();
    General "log_level" <LEVEL> = "info", "error, warn, info or debug",
        |s, text| s.log_level = Some(choice(text, LEVELS)?);
};

impl Setting {
    pub fn named(name: &str) -> Option<&'static Self> {
        SETTINGS.iter().find(|setting| setting.name == name)
    }

    pub fn flag(&self) -> String {
        self.name.replace('_', "-")
    }

    pub fn variable(&self) -> String {
        format!("CKPT_SYNC_{}", self.name.to_uppercase())
    }

    /// Whether it may be given more than once, or in YAML as a list.
    pub fn is_list(&self) -> bool {
        matches!(self.value, Some("GLOBS" | "PATHS" | "PAIRS" | "CODES"))
    }

    /// Whether YAML may give its `KEY=VALUE` items as a mapping.
    pub fn has_pairs(&self) -> bool {
        self.value == Some("PAIRS")
    }

    /// Whether YAML may give it as a mapping.
    pub fn is_structured(&self) -> bool {
        matches!(self.name, "layout" | "hook_body")
    }

    pub fn is_process_wide(&self) -> bool {
        matches!(self.group, Group::Daemon | Group::Command | Group::General)
            || matches!(self.name, "memory" | "concurrency" | "bandwidth")
    }
}

/// Values from one source, each already checked by its setting's parser.
#[derive(Clone, Default)]
pub struct Layer(Vec<(&'static Setting, String)>);

impl Layer {
    pub fn set(&mut self, setting: &'static Setting, text: &str) -> Result<(), String> {
        let text = text.trim();
        if text.is_empty() {
            return Err("the value is empty".into());
        }
        (setting.apply)(&mut Settings::default(), text)?;
        self.0.push((setting, text.into()));
        Ok(())
    }
}

impl Settings {
    /// The defaults, under `layers`, of which later ones win.
    pub fn standard(layers: &[&Layer]) -> Self {
        let defaults = SETTINGS.iter().filter_map(|setting| Some((setting, setting.default?)));
        let given = layers.iter().flat_map(|layer| &layer.0).map(|(setting, text)| (*setting, text.as_str()));
        let mut settings = Self::default();
        for (setting, text) in defaults.chain(given) {
            let applied = (setting.apply)(&mut settings, text);
            debug_assert_eq!(applied, Ok(()), "{}", setting.name);
        }
        settings
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_manual_lists_every_setting_with_its_default() {
        let manual = include_str!("../../docs/configuration.md");
        for setting in SETTINGS {
            let row = manual.lines().find(|line| line.starts_with(&format!("| `{}` |", setting.name)));
            let row = row.unwrap_or_else(|| panic!("docs/configuration.md lacks {}", setting.name));
            assert!(setting.default.is_none_or(|default| row.contains(&format!("| `{default}` |"))), "{row}");
        }
    }
}
