//! A layer that reports how long each request takes, retries and redirects included.

use std::{
    task::{Context, Poll},
    time::Instant,
};

use futures_util::future::BoxFuture;
use owlpost::{Client, Request};
use tower::{Service, layer::layer_fn};

#[derive(Clone)]
struct Stopwatch<S>(S);

impl<S: Service<Request, Future: Send + 'static>> Service<Request> for Stopwatch<S> {
    type Response = S::Response;
    type Error = S::Error;
    type Future = BoxFuture<'static, Result<S::Response, S::Error>>;

    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), S::Error>> {
        self.0.poll_ready(cx)
    }

    fn call(&mut self, request: Request) -> Self::Future {
        let (name, start) = (request.operation().name(), Instant::now());
        // Called here, and not inside the future, so that batches leave in their order.
        let response = self.0.call(request);
        Box::pin(async move {
            let result = response.await;
            let verdict = if result.is_ok() { "succeeded" } else { "was refused" };
            println!("{name} {verdict} after {:?}", start.elapsed());
            result
        })
    }
}

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let client =
        Client::builder(owlpost_examples::server()).layer(layer_fn(Stopwatch)).connect().await?;

    // The layer sees batches, so these make far fewer than a thousand requests.
    let ticks = client.publisher("ticks")?;
    let mut receipts = Vec::new();
    for tick in 0..1000 {
        receipts.push(ticks.send(tick.to_string()).await?);
    }
    futures_util::future::try_join_all(receipts).await?;
    Ok(())
}
