//! The executor through its public API, on a paused clock.

mod crashes;
mod intervening;
mod scheduling;
mod submitting;
mod support;
