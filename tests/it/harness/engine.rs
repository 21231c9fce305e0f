//! Doubles of the routes by which vLLM 0.36.0 and SGLang 1.0.1 load weights, written from their source. Each reads the folder that it is
//! given, and notes every one that is not a whole checkpoint.

use std::convert::Infallible;
use std::net::SocketAddr;
use std::path::Path;
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use bytes::Bytes;
use http_body_util::{BodyExt, Full};
use hyper::body::Incoming;
use hyper::{Request, Response};
use hyper_util::rt::TokioIo;
use parking_lot::{Mutex, MutexGuard};
use serde_json::{Value, json};
use tokio::net::TcpListener;
use tokio::runtime::Runtime;
use tokio_util::task::AbortOnDropHandle;

use super::{eventually, model};

#[derive(Clone, Copy, Default, PartialEq)]
pub enum Product {
    #[default]
    Vllm,
    /// Without `VLLM_SERVER_DEV_MODE=1` it has none of these routes.
    VllmWithoutDevMode,
    Sglang,
}

#[derive(Default)]
pub struct Inside {
    product: Product,
    /// SGLang's key. That of vLLM does not guard these routes, so there it stands for a gateway's.
    pub token: Option<String>,
    /// It fails to load these steps, as one does that runs out of memory.
    pub refuses: Vec<u64>,
    /// A load does not end while this is set.
    pub hangs: bool,
    pub is_paused: bool,
    pub step: Option<u64>,
    pub folder: Option<String>,
    pub version: Option<String>,
    /// The path and query of each request.
    pub requests: Vec<String>,
    /// What would have spoiled a real engine's weights or answers.
    pub mishaps: Vec<String>,
}

pub struct Engine {
    pub address: SocketAddr,
    inside: Arc<Mutex<Inside>>,
    _server: AbortOnDropHandle<()>,
}

impl Engine {
    pub fn start(product: Product) -> Self {
        static RUNTIME: LazyLock<Runtime> = LazyLock::new(|| Runtime::new().unwrap());
        let listener = RUNTIME.block_on(TcpListener::bind("127.0.0.1:0")).unwrap();
        let inside = Arc::new(Mutex::new(Inside { product, ..Inside::default() }));
        let (address, shared) = (listener.local_addr().unwrap(), inside.clone());
        let server = RUNTIME.spawn(async move {
            while let Ok((stream, _)) = listener.accept().await {
                let shared = shared.clone();
                let service = hyper::service::service_fn(move |request| answer(request, shared.clone()));
                tokio::spawn(
                    hyper::server::conn::http1::Builder::new()
                        .serve_connection(TokioIo::new(stream), service),
                );
            }
        });
        Self { address, inside, _server: AbortOnDropHandle::new(server) }
    }

    pub fn inside(&self) -> MutexGuard<'_, Inside> {
        self.inside.lock()
    }

    /// The flag that makes a follower reload it.
    pub fn flag(&self) -> String {
        let name = if self.inside().product == Product::Sglang { "sglang" } else { "vllm" };
        format!("--reload {name}=http://{}", self.address)
    }

    #[track_caller]
    pub fn await_serving(&self, step: u64) {
        eventually(&format!("the engine serves step {step}"), || {
            let inside = self.inside();
            inside.step == Some(step) && !inside.is_paused
        });
    }

    #[track_caller]
    pub fn await_requests(&self, route: &str, count: usize) {
        eventually(&format!("{route} has been asked {count} times"), || {
            self.inside().requests.iter().filter(|seen| seen.starts_with(route)).count() >= count
        });
    }
}

/// Every test with an engine checks that it came to no harm.
impl Drop for Engine {
    fn drop(&mut self) {
        assert!(std::thread::panicking() || self.inside().mishaps.is_empty(), "{:?}", self.inside().mishaps);
    }
}

async fn answer(
    request: Request<Incoming>,
    shared: Arc<Mutex<Inside>>,
) -> Result<Response<Full<Bytes>>, Infallible> {
    let (head, body) = request.into_parts();
    let body = body.collect().await.map(|body| body.to_bytes()).unwrap_or_default();
    let (route, header) =
        (head.uri.path(), |name| head.headers.get(name).and_then(|value| value.to_str().ok()));
    shared.lock().requests.push(head.uri.to_string());
    while ["/collective_rpc", "/update_weights_from_disk"].contains(&route) && shared.lock().hangs {
        tokio::time::sleep(Duration::from_millis(20)).await;
    }
    // FastAPI parses a body only if it is declared as JSON.
    let json =
        serde_json::from_slice(&body).ok().filter(|_| header("content-type") == Some("application/json"));
    let (mut inside, json) = (shared.lock(), json.unwrap_or(Value::Null));
    let wanted = inside.token.as_ref().map(|token| format!("Bearer {token}"));
    let (status, reply) = match inside.product {
        _ if wanted.is_some() && header("authorization") != wanted.as_deref() => {
            (401, json!({ "error": "Unauthorized" }))
        }
        _ if head.method != "POST" => (405, json!({ "detail": "Method Not Allowed" })),
        Product::Vllm => inside.as_vllm(route, head.uri.query(), &json),
        Product::Sglang if route == "/update_weights_from_disk" => inside.as_sglang(&json),
        _ => (404, json!({ "detail": "Not Found" })),
    };
    Ok(Response::builder().status(status).body(reply.to_string().into()).unwrap())
}

impl Inside {
    fn read(&mut self, folder: &str) -> Option<u64> {
        let step = model::step_in(Path::new(folder));
        self.mishaps.extend(step.is_none().then(|| format!("it read {folder}, which is not whole")));
        step
    }

    fn load(&mut self, folder: &str) -> bool {
        let Some(step) = self.read(folder).filter(|step| !self.refuses.contains(step)) else { return false };
        (self.step, self.folder) = (Some(step), Some(folder.into()));
        true
    }

    fn as_vllm(&mut self, route: &str, query: Option<&str>, body: &Value) -> (u16, Value) {
        match route {
            "/pause" => {
                self.mishaps.extend((query != Some("mode=keep")).then(|| "it aborted its requests".into()));
                self.is_paused = true;
                (200, json!({ "status": "paused" }))
            }
            "/resume" => {
                self.is_paused = false;
                (200, json!({ "status": "resumed" }))
            }
            "/collective_rpc" => {
                self.mishaps.extend((!self.is_paused).then(|| "it loaded weights while it generated".into()));
                match (body["method"].as_str(), body["kwargs"]["weights_path"].as_str()) {
                    (Some("reload_weights"), Some(folder)) if self.load(folder) => {
                        (200, json!({ "results": [null] }))
                    }
                    _ => (500, json!({ "error": { "message": "CUDA out of memory" } })),
                }
            }
            "/update_weight_version" if let Some(version) = body["new_version"].as_str() => {
                self.version = Some(version.into());
                (200, json!({ "success": true, "new_version": version }))
            }
            "/update_weight_version" => (400, json!({ "error": { "message": "new_version is missing" } })),
            _ => (404, json!({ "detail": "Not Found" })),
        }
    }

    fn as_sglang(&mut self, body: &Value) -> (u16, Value) {
        let Some(folder) = body["model_path"].as_str() else {
            return (400, json!({ "message": "model_path is missing" }));
        };
        if self.load(folder) {
            self.version = body["weight_version"].as_str().map(String::from);
            return (200, json!({ "success": true, "message": "loaded", "num_paused_requests": 0 }));
        }
        // It undoes a failed load by reading its last folder again.
        if let Some(last) = self.folder.clone() {
            self.read(&last);
        }
        (400, json!({ "success": false, "message": "CUDA out of memory", "num_paused_requests": 0 }))
    }
}
