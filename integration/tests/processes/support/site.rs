//! An application's own web server. It has the repository's files, and mints tokens that last seconds.

use std::{net::Ipv4Addr, path::PathBuf};

use axum::{Router, extract::Path, routing::get};
use owlpost_integration::private_host;
use owlpost_server::{Port, Role, Server, ServerConfig, TcpListener};
use tokio_util::task::AbortOnDropHandle;

use super::secrets::{SECRET, everything, in_seconds, sign};

pub(crate) fn repository() -> PathBuf {
    PathBuf::from(env!("CARGO_MANIFEST_DIR")).join("..")
}

pub(crate) struct Site {
    pub(crate) host: Ipv4Addr,
    pub(crate) origin: String,
    _task: AbortOnDropHandle<()>,
}

impl Site {
    pub(crate) fn start() -> Self {
        Self::with_script(String::new())
    }

    /// Its page at `/` runs `script`, as a module.
    pub(crate) fn with_script(script: String) -> Self {
        let host = private_host();
        let listener = TcpListener::bind((host, 0).into()).unwrap();
        let origin = format!("http://{}", listener.address());
        let typed = |name: &str, content: Vec<u8>| {
            (
                [(
                    "content-type",
                    if name.ends_with(".js") { "text/javascript" } else { "text/html" },
                )],
                content,
            )
        };
        let file = async move |Path(name): Path<String>| {
            typed(&name, std::fs::read(repository().join(&name)).unwrap_or_default())
        };
        let routes = Router::new()
            .route(
                "/",
                get(async move || {
                    typed(
                        "",
                        "<!doctype html><script type=module src=main.js></script><body>".into(),
                    )
                }),
            )
            .route("/main.js", get(async move || typed("main.js", script.into())))
            .route("/token", get(async || sign(&everything(), in_seconds(4), None, SECRET)))
            .route("/{*name}", get(file));
        let serve = async {
            Server::new(Role::Proxy, ServerConfig::default())
                .serve_http([Port::new(listener)], routes)
                .await
        };
        Self { host, origin, _task: AbortOnDropHandle::new(tokio::spawn(serve)) }
    }
}
