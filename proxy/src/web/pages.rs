//! The files that are built into the proxy.

use axum::{
    Router,
    http::header::{CONTENT_SECURITY_POLICY, CONTENT_TYPE},
    routing::{MethodRouter, get},
};

/// Should a name ever reach the page as markup, it could still run nothing.
const POLICY: &str = "default-src 'self'; img-src 'self' data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'";

fn file(kind: &'static str, content: &'static str) -> MethodRouter {
    get(async move || ([(CONTENT_TYPE, kind), (CONTENT_SECURITY_POLICY, POLICY)], content))
}

pub(super) fn openapi() -> Router {
    Router::new()
        .route("/openapi.json", file("application/json", include_str!("../../openapi.json")))
}

pub(super) fn status() -> Router {
    let script = |content| file("text/javascript; charset=utf-8", content);
    Router::new()
        .route("/", file("text/html; charset=utf-8", include_str!("../../status/index.html")))
        .route(
            "/status/style.css",
            file("text/css; charset=utf-8", include_str!("../../status/style.css")),
        )
        .route("/status/api.js", script(include_str!("../../status/api.js")))
        .route("/status/main.js", script(include_str!("../../status/main.js")))
        .route("/status/panel.js", script(include_str!("../../status/panel.js")))
        .route("/status/view.js", script(include_str!("../../status/view.js")))
}
