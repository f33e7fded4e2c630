//! The one place where errors become HTTP responses.

use axum::{
    http::{
        HeaderValue, StatusCode,
        header::{CONTENT_TYPE, RETRY_AFTER, WWW_AUTHENTICATE},
    },
    response::{IntoResponse, Response},
};
use owlpost_protocol::{Error, ErrorKind, Outcome};
use serde::Serialize;

/// An error as HTTP and WebSocket clients get it: `{"error", "message", "outcome"}`.
#[derive(Debug, Serialize)]
pub struct Refusal {
    #[serde(skip)]
    status: StatusCode,
    error: &'static str,
    message: String,
    outcome: &'static str,
    #[serde(skip_serializing_if = "Option::is_none")]
    retry_after_seconds: Option<f64>,
}

impl Refusal {
    /// A refusal that had no effect, with the status that fits `kind`.
    pub fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        Error::new(kind, message).into()
    }

    /// Replaces the status with one that says more.
    #[must_use]
    pub fn with_status(self, status: StatusCode) -> Self {
        Self { status, ..self }
    }

    pub(super) fn to_json(&self) -> String {
        serde_json::to_string(self).unwrap_or_default() + "\n"
    }
}

impl From<Error> for Refusal {
    fn from(error: Error) -> Self {
        use ErrorKind::*;
        let status = match error.kind() {
            Invalid | Unsupported => StatusCode::BAD_REQUEST,
            Unauthenticated => StatusCode::UNAUTHORIZED,
            Forbidden => StatusCode::FORBIDDEN,
            NotFound => StatusCode::NOT_FOUND,
            AlreadyExists | Busy | Killed | Superseded | StaleTicket | ProcedureFailed
            | Conflict => StatusCode::CONFLICT,
            Deleted => StatusCode::GONE,
            TooLarge => StatusCode::PAYLOAD_TOO_LARGE,
            KeyReused => StatusCode::UNPROCESSABLE_ENTITY,
            LimitReached | QuotaExceeded => StatusCode::TOO_MANY_REQUESTS,
            StorageFull => StatusCode::INSUFFICIENT_STORAGE,
            kind if kind.is_transient() => StatusCode::SERVICE_UNAVAILABLE,
            _ => StatusCode::INTERNAL_SERVER_ERROR,
        };
        let outcome = if error.outcome() == Outcome::Unknown { "unknown" } else { "not-stored" };
        Self {
            status,
            error: error.kind().name(),
            message: error.message().into(),
            outcome,
            retry_after_seconds: error.retry_after().map(|wait| wait.as_secs_f64()),
        }
    }
}

impl IntoResponse for Refusal {
    fn into_response(self) -> Response {
        let mut response =
            (self.status, [(CONTENT_TYPE, "application/json")], self.to_json()).into_response();
        let (name, value) = match self.status {
            StatusCode::UNAUTHORIZED => (WWW_AUTHENTICATE, HeaderValue::from_static("Bearer")),
            StatusCode::SERVICE_UNAVAILABLE | StatusCode::TOO_MANY_REQUESTS => (
                RETRY_AFTER,
                self.retry_after_seconds.map_or(1, |seconds| seconds.ceil() as u64).into(),
            ),
            _ => return response,
        };
        response.headers_mut().insert(name, value);
        response
    }
}
