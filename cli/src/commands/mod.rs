//! One module for each command.

pub(crate) mod admin;
pub(crate) mod backup;
pub(crate) mod bench;
pub(crate) mod check;
pub(crate) mod completions;
pub(crate) mod hub;
pub(crate) mod proxy;
pub(crate) mod publish;
pub(crate) mod standalone;
pub(crate) mod subscribe;
pub(crate) mod token;
pub(crate) mod work;
