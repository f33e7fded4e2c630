use std::{
    fmt,
    sync::Arc,
    task::{Context, Poll},
};

use futures_util::{
    FutureExt,
    future::{BoxFuture, Either},
};
use parking_lot::Mutex;
use tower::{BoxError, Layer, Service, ServiceExt};

use crate::{Error, ErrorKind, Request, Token};

type Fetch = dyn Fn() -> BoxFuture<'static, Result<String, BoxError>> + Send + Sync;

/// Gives a token to each request that has none of its own. The default has none to give.
#[derive(Clone, Debug, Default)]
pub struct TokenLayer(Option<Arc<Source>>);

impl TokenLayer {
    /// Always gives `token`.
    pub fn fixed(token: Token) -> Self {
        Self(Some(Arc::new(Source::new(Some(token), None))))
    }

    /// Calls `fetch` for the first token, and again whenever a server refuses the current one as
    /// [`Unauthenticated`](ErrorKind::Unauthenticated). The request is then sent once more.
    /// Requests that are refused together share one call.
    ///
    /// A failure of `fetch` counts as [`Unavailable`](ErrorKind::Unavailable), and so is retried,
    /// unless it is an [`Error`] of another kind.
    pub fn refreshing<F, E>(fetch: impl Fn() -> F + Send + Sync + 'static) -> Self
    where
        F: Future<Output = Result<String, E>> + Send + 'static,
        E: Into<BoxError>,
    {
        let fetch = move || fetch().map(|result| result.map_err(Into::into)).boxed();
        Self(Some(Arc::new(Source::new(None, Some(Box::new(fetch))))))
    }
}

impl<S> Layer<S> for TokenLayer {
    type Service = WithToken<S>;

    fn layer(&self, inner: S) -> WithToken<S> {
        WithToken { inner, source: self.0.clone() }
    }
}

struct Source {
    current: Mutex<Option<Token>>,
    fetch: Option<Box<Fetch>>,
    turn: tokio::sync::Mutex<()>,
}

impl Source {
    fn new(token: Option<Token>, fetch: Option<Box<Fetch>>) -> Self {
        Self { current: Mutex::new(token), fetch, turn: tokio::sync::Mutex::default() }
    }

    async fn replace(&self, refused: Option<Token>) -> Result<Option<Token>, Error> {
        let _turn = self.turn.lock().await;
        let current = self.current.lock().clone();
        let Some(fetch) = self.fetch.as_ref().filter(|_| current == refused) else {
            return Ok(current);
        };
        let text = fetch().await.map_err(|cause| match cause.downcast::<Error>() {
            Ok(error) => *error,
            Err(cause) => {
                Error::new(ErrorKind::Unavailable, "cannot get a token").with_source(cause)
            }
        })?;
        let token = Some(Token::new(text)?);
        self.current.lock().clone_from(&token);
        Ok(token)
    }
}

impl fmt::Debug for Source {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Source").finish_non_exhaustive()
    }
}

/// See [`TokenLayer`].
#[derive(Clone, Debug)]
pub struct WithToken<S> {
    inner: S,
    source: Option<Arc<Source>>,
}

impl<S> Service<Request> for WithToken<S>
where
    S: Service<Request, Error = Error, Future: Send, Response: Send> + Clone + Send + 'static,
{
    type Response = S::Response;
    type Error = Error;
    type Future = Either<S::Future, BoxFuture<'static, Result<S::Response, Error>>>;

    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Error>> {
        self.inner.poll_ready(cx)
    }

    fn call(&mut self, request: Request) -> Self::Future {
        let Some(source) = self.source.clone().filter(|_| request.token.is_none()) else {
            return Either::Left(self.inner.call(request));
        };
        let token = source.current.lock().clone();
        if source.fetch.is_none() {
            return Either::Left(self.inner.call(request.with_token(token)));
        }
        // Sent from here if there is a token, so that requests leave in the order of their calls.
        let first =
            token.is_some().then(|| self.inner.call(request.clone().with_token(token.clone())));
        let inner = self.inner.clone();
        Either::Right(Box::pin(async move {
            if let Some(first) = first {
                match first.await {
                    Err(error) if error.kind() == ErrorKind::Unauthenticated => {}
                    result => return result,
                }
            }
            let token = source.replace(token).await?;
            inner.oneshot(request.with_token(token)).await
        }))
    }
}
