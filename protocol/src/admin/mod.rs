//! Admin calls, and what they tell.

mod quota;
mod reply;
mod request;

pub use quota::{Quota, QuotaInfo};
pub use reply::{
    AdminReply, DeadLetter, Exported, HubInfo, ProcedureInfo, ProcedureStatus, QueueInfo,
    SubscriptionInfo, TakeoverInfo, TopicInfo,
};
pub use request::{
    AdminRequest, Bypass, DeadLetterRequest, Import, Page, ProcedureRequest, Retention, Seek, Task,
    TopicRequest,
};
