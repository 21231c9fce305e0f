//! Follows the AWS credentials and config files, which the SDK reads only once and an agent may rewrite at any time.
//! Only the credentials are renewed: a run never moves to another endpoint or region.

use std::path::PathBuf;
use std::time::Duration;

use aws_sdk_s3::Client;
use aws_sdk_s3::config::ProvideCredentials;
use parking_lot::Mutex;
use tokio::time::Instant;

use crate::disk::blocking;
use crate::model::digest::Digest;

/// How often the two files are read again. Both are small.
const BETWEEN_LOOKS: Duration = Duration::from_secs(1);
/// A store refuses bad keys as soon as it has the headers, so no such request is under way for longer.
const REFUSAL_TIME: Duration = Duration::from_secs(2);

/// What the two files hold.
#[derive(Clone, Copy, PartialEq)]
pub struct CredentialFiles([Option<Digest>; 2]);

impl CredentialFiles {
    /// It blocks.
    pub fn read() -> Self {
        Self([("AWS_SHARED_CREDENTIALS_FILE", "credentials"), ("AWS_CONFIG_FILE", "config")].map(
            |(variable, name)| {
                let home = std::env::home_dir().unwrap_or_default();
                let path = std::env::var_os(variable).map_or(home.join(".aws").join(name), PathBuf::from);
                let path = path.strip_prefix("~").map_or(path.clone(), |rest| home.join(rest));
                // A pipe can be read only once, and that read is the SDK's.
                path.is_file().then(|| std::fs::read(path).ok().map(Digest::of))?
            },
        ))
    }
}

struct ClientState {
    client: Client,
    /// As they were before the client read them.
    files: CredentialFiles,
    looked: Instant,
    renewed: Option<Instant>,
}

pub struct RenewedClient(Mutex<ClientState>);

impl RenewedClient {
    pub fn new(client: Client, files: CredentialFiles) -> Self {
        Self(Mutex::new(ClientState { client, files, looked: Instant::now(), renewed: None }))
    }

    pub async fn get(&self) -> Client {
        let (client, known) = {
            let mut state = self.0.lock();
            if state.looked.elapsed() < BETWEEN_LOOKS {
                return state.client.clone();
            }
            state.looked = Instant::now();
            (state.client.clone(), state.files)
        };
        if let Some(files) =
            blocking(|| Ok(CredentialFiles::read())).await.ok().filter(|files| *files != known)
            && let Some(client) = Box::pin(with_new_credentials(&client)).await
        {
            tracing::info!(
                "the AWS credentials or config file has changed; using the credentials as they are now"
            );
            *self.0.lock() =
                ClientState { client, files, looked: Instant::now(), renewed: Some(Instant::now()) };
        }
        self.0.lock().client.clone()
    }

    /// Whether a refusal may be due to keys that have been replaced, so that another try is worth it.
    pub fn may_have_used_old_keys(&self) -> bool {
        let (files, state) = (CredentialFiles::read(), self.0.lock());
        files != state.files || state.renewed.is_some_and(|at| at.elapsed() < REFUSAL_TIME)
    }
}

/// `None` if the files give none, as while one is half written.
async fn with_new_credentials(client: &Client) -> Option<Client> {
    let chain = super::client::standard_chain().ok()?.region(client.config().region().cloned());
    let provider = chain.load().await.credentials_provider()?;
    provider.provide_credentials().await.ok()?;
    Some(Client::from_conf(client.config().to_builder().credentials_provider(provider).build()))
}
