//! A client whose transport leaves admission to the gateway, and its token.

use std::{net::SocketAddr, sync::Arc, time::Duration};

use owlpost::{Client, Error, Request, Response, Token, admin::Admin, relay::Operation};
use owlpost_server::{Admission, Pass};

use tokio::sync::watch;

use super::{Gateway, renewal::Renewal};

#[derive(Clone)]
pub(crate) struct Caller {
    pub(crate) gateway: Arc<Gateway>,
    pub(super) address: SocketAddr,
    admission: Admission,
    token: Option<Token>,
    /// Tells its streams of each new token, if it can get one.
    renewals: Option<watch::Sender<Token>>,
}

impl Caller {
    /// Fails unless `token` is valid, whatever it grants, or none is needed.
    pub(crate) fn new(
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

    pub(crate) async fn call(mut self, operation: Operation) -> Result<Response, Error> {
        let pass = self.admit(&operation).await?;
        let result = self.gateway.send(Request::new(operation).with_token(pass.token())).await;
        let result = result.and_then(|response| match &response {
            Response::Admin(reply) => pass.check_answer(reply).map(|()| response),
            _ => Ok(response),
        });
        pass.finish(&result);
        result
    }

    /// The SDK's admin calls, each made as this caller.
    pub(crate) fn admin(self) -> Admin {
        let builder = Client::builder("").random(self.gateway.config.random.clone());
        let call = move |request: Request| self.clone().call(request.operation().clone());
        builder.build_over(tower::service_fn(call)).admin()
    }
}
