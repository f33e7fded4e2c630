//! Admin calls, and what they tell.

mod reply;
mod request;

pub use reply::{
    AdminReply, DeadLetter, HubInfo, ProcedureInfo, ProcedureStatus, QueueInfo, SubscriptionInfo,
    TakeoverInfo, TopicInfo,
};
pub use request::{
    AdminRequest, Bypass, DeadLetterRequest, Page, ProcedureRequest, Retention, Seek, Task,
    TopicRequest,
};
