//! A client whose transport leaves admission to the gateway, and its token.

use std::{net::SocketAddr, sync::Arc, time::Duration};

use owlpost::{
    Client, Error, Request, Response, Token,
    admin::Admin,
    relay::{Attached, Operation},
};
use owlpost_server::{Admission, Pass};

use tokio::{sync::watch, time::Instant};

use super::{Forwarder, Gateway, renewal::Renewal};

#[derive(Clone)]
pub struct Caller {
    pub gateway: Arc<Gateway>,
    pub address: SocketAddr,
    admission: Admission,
    token: Option<Token>,
    /// Tells its streams of each new token, if it can get one.
    renewals: Option<watch::Sender<Token>>,
}

impl Caller {
    /// Fails unless `token` is valid, whatever it grants, or none is needed.
    pub fn new(
        gateway: Arc<Gateway>,
        address: SocketAddr,
        token: Option<Token>,
    ) -> Result<Self, Error> {
        let admission = gateway.server.admission();
        admission.authenticate(token.as_ref())?;
        Ok(Self { gateway, address, admission, token, renewals: None })
    }

    /// Uses `token` from now on, if it is valid. Returns the time that it has left, if the proxy checks that.
    pub(crate) fn set_token(&mut self, token: Token) -> Result<Option<Duration>, Error> {
        self.admission.authenticate(Some(&token))?;
        self.renewals.iter().for_each(|streams| drop(streams.send_replace(token.clone())));
        Ok(self.admission.time_left(self.token.insert(token)))
    }

    /// A copy for a stream, which [`set_token`](Self::set_token) on this one renews.
    pub(crate) fn for_stream(&mut self) -> Self {
        self.renewals = self.renewals.take().or_else(|| self.token.clone().map(watch::Sender::new));
        self.clone()
    }

    pub(super) fn renewal_of(&self, operation: &Operation) -> Option<Box<Renewal>> {
        let mut tokens = self.renewals.as_ref()?.subscribe();
        // One may have come since this copy was made.
        if self.token.as_ref() != Some(&tokens.borrow()) {
            tokens.mark_changed();
        }
        Some(Box::new(Renewal {
            admission: self.admission.clone(),
            operation: operation.clone(),
            tokens,
        }))
    }

    pub(crate) async fn admit(&mut self, operation: &Operation) -> Result<Pass, Error> {
        self.admission.admit(operation, self.token.clone()).await
    }

    /// Checks that its token grants `operation`, as far as the proxy can tell.
    pub fn check(&self, operation: &Operation) -> Result<(), Error> {
        self.admission.check(operation, self.token.as_ref())
    }

    /// The topic that its token names for MQTT.
    pub fn mqtt_topic(&self) -> Option<String> {
        self.admission.mqtt_topic(self.token.as_ref())
    }

    /// Sends an attach or a read. Also returns the owner's answer, and when the token expires.
    pub async fn attach(
        &mut self,
        operation: Operation,
    ) -> Result<(Arc<Forwarder>, Attached, Option<Instant>), Error> {
        let pass = self.admit(&operation).await?;
        let (expiry, started) =
            (pass.expiry(), self.gateway.attach(Request::new(operation).with_token(pass.token())));
        let result = async {
            let (forwarder, attached) = started?;
            Ok((forwarder, attached.await?, expiry))
        };
        let result = result.await;
        pass.finish(&result);
        result
    }

    pub async fn call(mut self, operation: Operation) -> Result<Response, Error> {
        let pass = self.admit(&operation).await?;
        let result = self.gateway.send(Request::new(operation).with_token(pass.token())).await;
        let result = result.and_then(|response| match &response {
            Response::Admin(reply) => pass.check_answer(reply).map(|()| response),
            _ => Ok(response),
        });
        pass.finish(&result);
        result
    }

    /// An SDK client whose requests are made as this caller.
    pub fn client(self) -> Client {
        let builder = Client::builder("").random(self.gateway.config.random.clone());
        let call = move |request: Request| {
            let mut operation = request.operation().clone();
            if let Operation::Attach(attach) = &mut operation {
                attach.peer = Some(self.address);
            }
            self.clone().call(operation)
        };
        builder.build_over(tower::service_fn(call))
    }

    pub(crate) fn admin(self) -> Admin {
        self.client().admin()
    }
}
