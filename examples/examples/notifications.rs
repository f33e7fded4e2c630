//! A notification service. Each user has a topic, and each of their devices a subscription.
//!
//! ```sh
//! curl 127.0.0.1:3000/users/ada -d 'your order has shipped' -H 'Idempotency-Key: order 7'
//! curl 127.0.0.1:3000/users/ada/phone                  # waits for a notification, and its checkpoint
//! curl 127.0.0.1:3000/users/ada/phone?seen=CHECKPOINT  # acknowledges it, and waits for the next
//! ```
//!
//! The service keeps no state, so any number of copies can run. A device whose request was lost in a
//! tunnel just asks again: kill mode takes the subscription from the request that still holds it.

use std::time::Duration;

use axum::{
    Json, Router,
    extract::{Path, Query, State},
    http::{HeaderMap, StatusCode},
    response::{IntoResponse, Response},
    routing::{get, post},
};
use owlpost::{Break, Client, ErrorKind, MessageId, Mode, Subscription};
use serde::{Deserialize, Serialize};

/// Balancers end requests that are silent for a minute.
const LONGEST_WAIT: Duration = Duration::from_secs(25);

/// A device that never comes back must not keep its user's messages for ever.
const FORGET_DEVICE_AFTER: Duration = Duration::from_secs(30 * 24 * 3600);

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let routes = Router::new()
        .route("/users/{user}", post(notify))
        .route("/users/{user}/{device}", get(poll))
        .with_state(owlpost::connect(owlpost_examples::server()).await?);
    let listener = tokio::net::TcpListener::bind("127.0.0.1:3000").await?;
    println!("serving at http://{}", listener.local_addr()?);
    Ok(axum::serve(listener, routes).await?)
}

async fn notify(
    State(client): State<Client>,
    Path(user): Path<String>,
    headers: HeaderMap,
    text: String,
) -> Result<Json<MessageId>, Failure> {
    let topic = format!("users/{user}");
    let receipt = match headers.get("idempotency-key") {
        Some(key) => {
            client.publish_once(topic, String::from_utf8_lossy(key.as_bytes()), text).await?
        }
        None => client.publish(topic, text).await?,
    };
    Ok(Json(receipt.id()))
}

#[derive(Deserialize)]
struct Progress {
    /// The checkpoint of the last notification that the device has shown.
    seen: Option<String>,
}

#[derive(Serialize)]
struct Notification {
    checkpoint: String,
    text: String,
}

async fn poll(
    State(client): State<Client>,
    Path((user, device)): Path<(String, String)>,
    Query(Progress { seen }): Query<Progress>,
) -> Result<Response, Failure> {
    let topic = format!("users/{user}");
    // The ack comes first, since attaching voids the checkpoints of earlier requests.
    if let Some(seen) = seen {
        match client.ack(&topic, &device, seen.parse()?).await {
            // This request is a repeat, or an operator has moved or deleted the subscription.
            Err(error) if matches!(error.kind(), ErrorKind::Superseded | ErrorKind::Deleted) => {}
            result => result?,
        }
    }
    let mut inbox = client
        .subscribe(topic, device)
        .mode(Mode::CreateOrAttachOrKill)
        .expiry(FORGET_DEVICE_AFTER)
        .await?;

    Ok(match tokio::time::timeout(LONGEST_WAIT, next(&mut inbox)).await {
        Ok(notification) => Json(notification?).into_response(),
        Err(_) => StatusCode::NO_CONTENT.into_response(),
    })
}

async fn next(inbox: &mut Subscription) -> Result<Notification, Failure> {
    loop {
        match inbox.recv().await {
            Ok(delivery) => {
                let text = String::from_utf8_lossy(delivery.payload()).into();
                return Ok(Notification { checkpoint: delivery.checkpoint().to_string(), text });
            }
            Err(Break::Gap(_)) => {}
            Err(Break::Interrupted(resume)) => resume.reattach(),
            Err(Break::Failed(error)) => return Err(error.into()),
            Err(last) => return Err(Failure(StatusCode::CONFLICT, last.to_string())),
        }
    }
}

struct Failure(StatusCode, String);

impl From<owlpost::Error> for Failure {
    fn from(error: owlpost::Error) -> Self {
        let status = match error.kind() {
            ErrorKind::Invalid | ErrorKind::TooLarge | ErrorKind::KeyReused => {
                StatusCode::BAD_REQUEST
            }
            _ => StatusCode::SERVICE_UNAVAILABLE,
        };
        Self(status, error.to_string())
    }
}

impl IntoResponse for Failure {
    fn into_response(self) -> Response {
        (self.0, self.1).into_response()
    }
}
