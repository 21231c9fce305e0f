//! Tells credentials and other tools' files from a run's own. A file counts by its name, or by being a credential as a
//! whole. It never counts by holding one somewhere, so no file of a checkpoint is caught.

use std::fmt;
use std::sync::LazyLock;

use regex::Regex;
use serde::Serialize;

use super::path::RelPath;
use super::text;

/// Each is the end of a path, by whole names. They are where these tools' manuals say that they keep a login.
const CREDENTIALS: &[&str] = &[
    ".aws",
    ".azure",
    ".bash_history",
    ".boto",
    ".comet.config",
    ".config/gcloud",
    ".config/gh",
    ".config/rclone",
    ".databrickscfg",
    ".docker",
    ".env",
    ".envrc",
    ".git-credentials",
    ".gnupg",
    ".huggingface",
    ".kaggle",
    ".kube",
    ".mc",
    ".modal.toml",
    ".netrc",
    ".npmrc",
    ".oci",
    ".passwd-s3fs",
    ".pgpass",
    ".pypirc",
    ".python_history",
    ".s3cfg",
    ".ssh",
    ".vault-token",
    ".zsh_history",
    "_netrc",
    "application_default_credentials.json",
    "huggingface/token",
    "id_dsa",
    "id_ecdsa",
    "id_ed25519",
    "id_rsa",
    "kaggle.json",
    "kubeconfig",
    "netrc",
    "rclone.conf",
    "stored_tokens",
];
const TOOLS: &[&str] = &[
    ".cache",
    ".conda",
    ".git",
    ".hg",
    ".ipynb_checkpoints",
    ".mypy_cache",
    ".npm",
    ".nv",
    ".pytest_cache",
    ".ruff_cache",
    ".svn",
    ".tox",
    ".triton",
    ".venv",
    "__pycache__",
    "node_modules",
];
/// How the names of a backup end, as editors and people make them.
const BACKUPS: &[&str] = &["~", ".bak", ".backup", ".old", ".orig", ".save"];

/// The extensions under which people save a credential, beside none at all.
const READ_EXTENSIONS: &[&str] =
    &["asc", "cfg", "conf", "ini", "jks", "json", "p12", "p8", "pem", "pfx", "ppk", "priv", "txt"];
/// A file whose name holds one of these is read whatever its extension.
const READ_WORDS: &[&str] = &["credential", "env", "id_", "key", "secret", "token"];
/// Room for an RSA key of 4,096 bits with a chain of certificates.
pub const CREDENTIAL_BYTES: u64 = 16 * 1024;

static CREDENTIAL: LazyLock<Option<Regex>> = LazyLock::new(|| {
    let forms = [
        r"(?m:^-----BEGIN [A-Z0-9 ]*PRIVATE KEY)",
        r"\APuTTY-User-Key-File-",
        // One token of Hugging Face, GitHub, GitLab or a model API, or one JSON Web Token.
        r"\A\s*(hf_|gh[opsu]_|github_pat_|glpat-|sk-|eyJ[[:word:]-]+\.eyJ)[[:word:].-]{20,}\s*\z",
        // AWS's credentials file.
        r"(?ms:\A\s*[\[\#].*^aws_secret_access_key\s*=)",
        // Google Cloud's key files.
        r#"(?s:\A\s*\{[^{]*"type":\s*"(service_account|authorized_user)")"#,
    ];
    Regex::new(&forms.join("|")).ok()
});

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum WhyWithheld {
    Credentials,
    ToolFiles,
}

impl fmt::Display for WhyWithheld {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Credentials => "credentials",
            Self::ToolFiles => "a tool's files",
        })
    }
}

/// The path of the file that this may be a backup of.
fn original(path: &RelPath) -> &str {
    BACKUPS.iter().find_map(|end| path.as_str().strip_suffix(end)).unwrap_or(path.as_str())
}

fn name(path: &RelPath) -> &str {
    original(path).rsplit('/').next().unwrap_or_default()
}

fn extension(path: &RelPath) -> Option<&str> {
    name(path).trim_start_matches('.').rsplit_once('.').map(|(_, extension)| extension)
}

/// Judges only the last names of the path, since a scan does not enter a folder that it has withheld.
pub fn by_name(path: &RelPath) -> Option<WhyWithheld> {
    let ends_with = |end: &&str| {
        original(path).strip_suffix(end).is_some_and(|before| before.is_empty() || before.ends_with('/'))
    };
    if CREDENTIALS.iter().any(ends_with) || name(path).starts_with(".env.") {
        return Some(WhyWithheld::Credentials);
    }
    TOOLS.iter().any(ends_with).then_some(WhyWithheld::ToolFiles)
}

/// Whether `is_credential` needs to see a file of this name and size.
pub fn may_be_credential(path: &RelPath, size: u64) -> bool {
    (1..=CREDENTIAL_BYTES).contains(&size)
        && (extension(path).is_none_or(|extension| READ_EXTENSIONS.contains(&extension))
            || READ_WORDS.iter().any(|word| name(path).contains(word)))
}

pub fn is_credential(path: &RelPath, bytes: &[u8]) -> bool {
    // Java's key store, and PKCS #12 with its version 3 (RFC 7292). A shard may have the extension `.p12` too.
    if let (
        Some("jks" | "p12" | "pfx"),
        [0xFE, 0xED, 0xFE, 0xED, ..] | [0x30, 0x82, _, _, 2, 1, 3, ..] | [0x30, 0x80, 2, 1, 3, ..],
    ) = (extension(path), bytes)
    {
        return true;
    }
    let Some(text) = text::decode(bytes) else { return false };
    // A pickled RL environment may have such a name too.
    let is_variable = |line: &str| {
        let name = line.trim_start_matches("export ").split_once('=').map_or("", |(name, _)| name);
        !name.is_empty() && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_')
    };
    (extension(path) == Some("env") || name(path).starts_with(".env")) && text.lines().any(is_variable)
        || CREDENTIAL.as_ref().is_some_and(|forms| forms.is_match(&text))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn is_caught(path: &str, bytes: impl AsRef<[u8]>) -> bool {
        let (path, bytes) = (RelPath::new(path).unwrap(), bytes.as_ref());
        by_name(&path).is_some()
            || may_be_credential(&path, bytes.len() as u64) && is_credential(&path, bytes)
    }

    #[test]
    fn a_credential_is_caught_under_any_usual_name_however_it_was_saved() {
        let token = format!("hf_{}", "x".repeat(34));
        let files = [
            ("hf/token", token.as_str()),
            ("my-token.txt", token.as_str()),
            ("tls/server.key", "-----BEGIN EC PRIVATE KEY-----\nmade-up\n"),
            ("deploy", "-----BEGIN OPENSSH PRIVATE KEY-----\nmade-up\n"),
            ("keys", "[default]\naws_access_key_id = a\naws_secret_access_key = b\n"),
            ("sa.json", "{\n  \"type\": \"service_account\",\n  \"private_key\": \"made-up\"\n}"),
            ("tls.pem", "-----BEGIN CERTIFICATE-----\nx\n-----BEGIN PRIVATE KEY-----\nmade-up\n"),
            ("id_rsa.2024", "-----BEGIN RSA PRIVATE KEY-----\nmade-up\n"),
            (".env_prod", "KEY=made-up"),
            (".netrc", "machine x"),
            ("prod.env", "# keys\nexport WANDB_API_KEY=made-up"),
        ];
        for (path, text) in files {
            let as_windows_saves_it = format!("\u{FEFF}{}\r\n", text.replace('\n', "\r\n"));
            assert!(is_caught(path, text) && is_caught(path, as_windows_saves_it), "{path}");
            BACKUPS.iter().for_each(|end| assert!(is_caught(&format!("{path}{end}"), text), "{path}{end}"));
        }
        assert!(is_caught("client.p12", [0x30, 0x82, 9, 1, 2, 1, 3, 0x30]));
    }

    #[test]
    fn no_file_of_a_checkpoint_is_caught_even_if_it_holds_a_token() {
        let config = format!("{{\"hub_token\": \"hf_{}\"}}", "x".repeat(34));
        let files: [(&str, &[u8]); 10] = [
            ("c-1/optim.p12", b"PK\x03\x04"),
            ("c-1/.env_state", b"\x80\x04a=1"),
            ("c-1/tokenizer.json", b"{\"type\": \"BPE\"}"),
            ("c-1/config.json", config.as_bytes()),
            ("c-1/rng.key", &[0, 0, 0, 0, 0, 0, 0, 42]),
            ("c-1/token", b"50256"),
            ("c-1/vec.env", b"\x80\x04a=1"),
            ("c-1/special_tokens_map.json", b"{}"),
            ("c-1/params.cache", b"1"),
            ("c-1/grid_rsa", b"1"),
        ];
        files.into_iter().for_each(|(path, bytes)| assert!(!is_caught(path, bytes), "{path}"));
    }
}
