//! A real nginx with the configuration that the project ships.

use std::net::{TcpListener, TcpStream};
use std::process::Command;

use tempfile::TempDir;

use super::{Process, eventually};

const TEMPLATE: &str = include_str!("../../../k8s/cache/nginx.conf.template");

pub struct Nginx {
    pub address: String,
    pub process: Process,
    pub home: TempDir,
}

impl Nginx {
    pub fn before(store: &str) -> Self {
        // Another process may take the port before nginx binds it, and nginx then exits.
        for _ in 0..5 {
            let (home, listen) = (
                tempfile::tempdir().unwrap(),
                TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap(),
            );
            let folder = home.path().to_str().unwrap();
            let values = [
                ("CACHE_DIR", folder),
                ("CACHE_SIZE", "1g"),
                ("LISTEN", &listen.to_string()),
                ("NGINX_LOCAL_RESOLVERS", "127.0.0.1"),
                ("STORE", store),
            ];
            let site = values.iter().fold(TEMPLATE.to_owned(), |text, (name, value)| {
                text.replace(&format!("${{{name}}}"), value)
            });
            let paths = ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"]
                .map(|kind| format!("{kind}_temp_path {folder};"));
            let start = format!("user root; daemon off; master_process off; pid {folder}/pid; events {{}}");
            std::fs::write(
                home.path().join("conf"),
                format!("{start} http {{ access_log off; {}\n{site} }}", paths.concat()),
            )
            .unwrap();
            let mut command = Command::new("nginx");
            command.args(["-e", "stderr", "-c"]).arg(home.path().join("conf"));
            let mut process = Process::start(command);
            eventually("nginx listens or exits", || {
                !process.is_running()
                    || home.path().join("pid").exists() && TcpStream::connect(listen).is_ok()
            });
            if process.is_running() {
                return Self { address: format!("http://{listen}"), process, home };
            }
            eprintln!("{}", process.log());
        }
        panic!("nginx does not start");
    }
}
