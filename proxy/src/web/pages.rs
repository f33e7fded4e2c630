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

const SCRIPT: &str = "text/javascript; charset=utf-8";

pub(super) fn for_clients() -> Router {
    Router::new()
        .route("/openapi.json", file("application/json", include_str!("../../openapi.json")))
        // It is built from `clients/typescript`, and kept here so that cargo needs no Node.
        .route("/owlpost.js", file(SCRIPT, include_str!("../../owlpost.js")))
}

pub(super) fn console() -> Router {
    macro_rules! scripts {
        ($($name:literal),*) => {
            [$((concat!("/status/", $name), include_str!(concat!("../../status/", $name)))),*]
        };
    }
    let scripts = scripts!(
        "api.js",
        "chart.js",
        "cluster.js",
        "dead.js",
        "dialog.js",
        "dom.js",
        "format.js",
        "main.js",
        "message-table.js",
        "messages.js",
        "publish.js",
        "quotas.js",
        "session.js",
        "subscriptions.js",
        "survey.js",
        "table.js",
        "topic.js",
        "topics.js",
        "values.js"
    );
    let pages = Router::new()
        .route("/", file("text/html; charset=utf-8", include_str!("../../status/index.html")))
        .route(
            "/status/style.css",
            file("text/css; charset=utf-8", include_str!("../../status/style.css")),
        );
    scripts.into_iter().fold(pages, |pages, (path, script)| pages.route(path, file(SCRIPT, script)))
}
