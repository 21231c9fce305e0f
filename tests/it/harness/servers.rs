//! S3 servers on loopback, each with one empty bucket. All the tests of a run share one MinIO, which takes seconds to start.

use std::collections::HashMap;
use std::net::{SocketAddr, TcpListener};
use std::process::{Child, Command, Stdio};
use std::sync::{Arc, LazyLock};
use std::time::{Duration, Instant};

use aws_sdk_s3::config::{BehaviorVersion, Credentials, Region, RequestChecksumCalculation};
use hyper::body::Incoming;
use hyper::service::{Service, service_fn};
use hyper::{Method, Request};
use hyper_util::rt::TokioIo;
use parking_lot::Mutex;
use tempfile::TempDir;
use tokio::runtime::Runtime;
use tokio::sync::RwLock;

pub const ACCESS_KEY: &str = "test-access-key";
pub const SECRET_KEY: &str = "test-secret-key-never-logged";

pub struct Server {
    pub address: SocketAddr,
    pub bucket: &'static str,
    pub runtime: Runtime,
    data: TempDir,
}

impl Server {
    fn at(address: SocketAddr) -> Self {
        let runtime =
            tokio::runtime::Builder::new_multi_thread().worker_threads(2).enable_all().build().unwrap();
        Self { address, bucket: "bucket", runtime, data: tempfile::tempdir().unwrap() }
    }

    pub fn in_process() -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        listener.set_nonblocking(true).unwrap();
        let server = Self::at(listener.local_addr().unwrap());
        std::fs::create_dir(server.data.path().join(server.bucket)).unwrap();
        let mut builder =
            s3s::service::S3ServiceBuilder::new(s3s_fs::FileSystem::new(server.data.path()).unwrap());
        builder.set_auth(s3s::auth::SimpleAuth::from_single(ACCESS_KEY, SECRET_KEY));
        let (s3, locks) = (builder.build(), Arc::new(Mutex::new(HashMap::<String, Arc<RwLock<()>>>::new())));
        // s3s-fs stores a file and its ETag one after the other, so a read beside a write could get old bytes under the new ETag.
        let service = service_fn(move |request: Request<Incoming>| {
            let (s3, lock) =
                (s3.clone(), locks.lock().entry(request.uri().path().into()).or_default().clone());
            async move {
                let replaces_key = request.method() == Method::PUT
                    && !request.uri().query().is_some_and(|query| query.contains("uploadId"));
                let _guards = if replaces_key {
                    (Some(lock.write().await), None)
                } else {
                    (None, Some(lock.read().await))
                };
                Service::call(&s3, request).await
            }
        });
        server.runtime.spawn(async move {
            let listener = tokio::net::TcpListener::from_std(listener).unwrap();
            while let Ok((stream, _)) = listener.accept().await {
                stream.set_nodelay(true).unwrap();
                tokio::spawn(
                    hyper::server::conn::http1::Builder::new()
                        .serve_connection(TokioIo::new(stream), service.clone()),
                );
            }
        });
        server
    }

    pub fn minio() -> Self {
        static SHARED: LazyLock<(SocketAddr, Child)> = LazyLock::new(start_minio);
        let server = Self { bucket: format!("test-{}", uuid::Uuid::new_v4()).leak(), ..Self::at(SHARED.0) };
        assert!(server.create_bucket(), "MinIO made no bucket");
        server
    }

    fn create_bucket(&self) -> bool {
        self.runtime.block_on(self.client().create_bucket().bucket(self.bucket).send()).is_ok()
    }

    pub fn endpoint(&self) -> String {
        format!("http://{}", self.address)
    }

    pub fn client(&self) -> aws_sdk_s3::Client {
        let config = aws_sdk_s3::Config::builder()
            .behavior_version(BehaviorVersion::latest())
            .http_client(aws_smithy_http_client::Builder::new().build_http())
            .credentials_provider(Credentials::new(ACCESS_KEY, SECRET_KEY, None, None, "test"))
            .request_checksum_calculation(RequestChecksumCalculation::WhenRequired)
            .retry_config(aws_sdk_s3::config::retry::RetryConfig::disabled())
            .region(Region::from_static("us-east-1"))
            .endpoint_url(self.endpoint())
            .force_path_style(true);
        aws_sdk_s3::Client::from_conf(config.build())
    }
}

/// It ends, and its data goes, when this process closes the child's standard input by exiting.
fn start_minio() -> (SocketAddr, Child) {
    let script = r#"data=$(mktemp -d); exec 3<&0
        HOME=$data minio server --quiet --address "$0" "$data/disk" & minio=$!
        { cat <&3; kill -KILL $minio; } & watcher=$!
        wait $minio; kill $watcher; rm -rf "$data""#;
    let deadline = Instant::now() + Duration::from_secs(120);
    // Another process may take the port before MinIO binds it, and MinIO then exits.
    loop {
        let probe = Server::at(TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap());
        let mut command = Command::new("sh");
        command.env_clear().env("PATH", std::env::var_os("PATH").unwrap());
        command.envs([
            ("MINIO_UPDATE", "off"),
            ("MINIO_BROWSER", "off"),
            ("MINIO_ROOT_USER", ACCESS_KEY),
            ("MINIO_ROOT_PASSWORD", SECRET_KEY),
        ]);
        command.env("MINIO_KMS_SECRET_KEY", format!("test-key:{}=", "A".repeat(43)));
        command.args(["-c", script, &probe.address.to_string()]).stdin(Stdio::piped());
        let mut child = command.stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap();
        while child.try_wait().unwrap().is_none() {
            assert!(Instant::now() < deadline, "MinIO did not start");
            if probe.create_bucket() {
                return (probe.address, child);
            }
            std::thread::sleep(Duration::from_millis(50));
        }
        assert!(
            Instant::now() < deadline,
            "MinIO keeps exiting; `minio` must be on PATH, and .ci/run installs it"
        );
    }
}
