//! Admin calls, and what they tell.

mod reply;
mod request;

pub use reply::{
    AdminReply, HubInfo, ProcedureInfo, ProcedureStatus, SubscriptionInfo, TakeoverInfo, TopicInfo,
};
pub use request::{
    AdminRequest, Bypass, Page, ProcedureRequest, Retention, Seek, Task, TopicRequest,
};
