//! Publishes in order for a connection whose client does not number its messages.

use std::{
    collections::HashMap,
    sync::{Arc, Weak},
    time::Duration,
};

use futures_util::future::{Either, lazy};
use owlpost::{
    Client, Error, Publisher, Request, Token, Topic,
    relay::{Operation, Publish, Published},
};
use tokio::sync::OnceCell;

use super::{Gateway, order::Order};

/// Stores one connection's messages to each topic in the order of their calls, across redirects and
/// restarts of hubs.
pub(crate) struct OrderedPublisher {
    gateway: Arc<Gateway>,
    deadline: Duration,
    order: Order<Topic>,
    pipelines: HashMap<Topic, Weak<Pipeline>>,
    last_pipeline: u64,
    /// The pipelines that have ended are swept out when the map has grown to this.
    sweep_at: usize,
}

/// Publishes to one topic that are under way together. They share an SDK publisher, which numbers them,
/// and so a token, since a batch goes out with one.
struct Pipeline {
    number: u64,
    token: Option<Token>,
    publisher: OnceCell<Publisher>,
}

impl OrderedPublisher {
    /// A message fails if it is not durable within `deadline`.
    pub(crate) fn new(gateway: Arc<Gateway>, deadline: Duration) -> Self {
        Self {
            gateway,
            deadline,
            order: Order::default(),
            pipelines: HashMap::new(),
            last_pipeline: 0,
            sweep_at: 0,
        }
    }

    /// Takes the next place in its topic's order for `publish`, which has no sequence. The future must be
    /// polled, or the later ones wait.
    pub(crate) fn publish(
        &mut self,
        publish: Publish,
        token: Option<Token>,
    ) -> impl Future<Output = Result<Published, Error>> + use<> {
        match publish.records.count() == 1 && publish.if_id.is_none() {
            true => Either::Left(self.publish_pipelined(publish, token)),
            false => Either::Right(Box::pin(self.publish_alone(publish, token))),
        }
    }

    /// A batch or a condition is judged as a whole, so it cannot share a request with others.
    fn publish_alone(
        &mut self,
        publish: Publish,
        token: Option<Token>,
    ) -> impl Future<Output = Result<Published, Error>> + use<> {
        let (gateway, mut place) =
            (self.gateway.clone(), self.order.join(publish.topic.clone(), None));
        let request = Request::new(Operation::Publish(publish)).with_token(token);
        async move { place.in_turn(lazy(|_| gateway.send(request))).await.await?.into_published() }
    }

    fn publish_pipelined(
        &mut self,
        publish: Publish,
        token: Option<Token>,
    ) -> impl Future<Output = Result<Published, Error>> + use<> {
        let pipeline = self.pipeline(&publish.topic, token.clone());
        let mut place = self.order.join(publish.topic.clone(), Some(pipeline.number));
        let (gateway, deadline, has_key) =
            (self.gateway.clone(), self.deadline, publish.key.is_some());
        async move {
            let send = async {
                // Boxed, since only a pipeline's first message needs it.
                let start = || Box::pin(start_publisher(gateway, &publish.topic, token, deadline));
                let publisher = pipeline.publisher.get_or_try_init(start).await?;
                let message = publish.records.into_iter().next().unwrap_or_default();
                match publish.key {
                    Some(key) => publisher.send_once(key, message).await,
                    None => publisher.try_send(message),
                }
            };
            let receipt = place.in_turn(send).await?.await?;
            // A resend of a number, between proxy and hub, is no repeat of the client's.
            Ok(Published::new(receipt.id(), has_key && receipt.is_duplicate(), Duration::ZERO))
        }
    }

    fn pipeline(&mut self, topic: &Topic, token: Option<Token>) -> Arc<Pipeline> {
        let current = self.pipelines.get(topic).and_then(Weak::upgrade);
        current.filter(|pipeline| pipeline.token == token).unwrap_or_else(|| {
            if self.pipelines.len() >= self.sweep_at {
                self.pipelines.retain(|_, pipeline| pipeline.strong_count() > 0);
                self.sweep_at = 2 * self.pipelines.len();
                self.pipelines.shrink_to(self.sweep_at);
            }
            self.last_pipeline += 1;
            let pipeline = Arc::new(Pipeline {
                number: self.last_pipeline,
                token,
                publisher: OnceCell::new(),
            });
            self.pipelines.insert(topic.clone(), Arc::downgrade(&pipeline));
            pipeline
        })
    }
}

/// A publisher for the bearer of `token`, which has one of the proxy's ids until it is dropped.
async fn start_publisher(
    gateway: Arc<Gateway>,
    topic: &Topic,
    token: Option<Token>,
    deadline: Duration,
) -> Result<Publisher, Error> {
    let builder = Client::builder("")
        .random(gateway.config.random.clone())
        .deadline(deadline)
        .wait_for_quotas(false)
        // Admission has bounded them already.
        .max_pending_bytes(usize::MAX);
    let id = Arc::new(gateway.producer_ids.borrow(topic.clone()).await);
    let send = move |mut request: Request| {
        if let Operation::Publish(Publish { sequence: Some(sequence), .. }) =
            request.operation_mut()
        {
            id.relabel(sequence);
        }
        gateway.send(request.with_token(token.clone()))
    };
    builder.build_over(tower::service_fn(send)).publisher(topic)
}
