//! The real client against simulated bookies, on a paused clock.

mod errors;
mod random;
mod reading;
mod recovering;
mod support;
mod writing;
