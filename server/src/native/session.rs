//! What a server does with a channel's requests.

use owlpost_protocol::{EndReason, Error, Handle, Operation, Reply, Token, Topic, frame::Flow};

use crate::Responder;

/// A request, and the means to answer it.
#[derive(Debug)]
pub struct Call {
    /// What is asked for.
    pub operation: Operation,
    /// Whether the client asks this hub to take the topic if nobody owns it.
    pub should_claim: bool,
    /// The ids of the proxies that have passed it on.
    pub via: Box<[u64]>,
    /// Takes the answer.
    pub responder: Responder,
}

/// Handles the requests of one channel, in the order in which they arrived.
///
/// No method may wait: a channel can carry many subscriptions, and each would wait with it.
pub trait Session: Send + 'static {
    /// Starts an operation.
    fn call(&mut self, call: Call);

    /// Takes credit and acks for attachments of this channel.
    fn flow(&mut self, flows: Vec<(Topic, Flow)>);

    /// Ends an attachment, or gives up making it. It is also called for each attachment that is
    /// left when the channel closes. There is no `reason` if the client has asked for it.
    fn detach(
        &mut self,
        topic: Topic,
        handle: Handle,
        reason: Option<EndReason>,
        responder: Option<Responder>,
    );

    /// Is told of an attachment's new token, which this server has accepted.
    fn renew(&mut self, _: Handle, _: Token, responder: Responder) {
        responder.send(Ok(Reply::Done));
    }

    /// Pauses or resumes a stock client's deliveries.
    fn set_paused(&mut self, handle: Handle, paused: bool) -> Result<(), Error>;
}
