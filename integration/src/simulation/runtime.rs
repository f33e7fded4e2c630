//! The runtime that a simulation repeats on.

use std::{cell::Cell, sync::Once};

thread_local!(static HAS_PANICKED: Cell<bool> = const { Cell::new(false) });

/// Runs `future` on one thread with a paused clock. Returns `None` if any task has panicked: a real
/// server aborts then, where a runtime would swallow it.
pub fn run_simulated<T>(future: impl Future<Output = T>) -> Option<T> {
    static HOOK: Once = Once::new();
    HOOK.call_once(|| {
        let report = std::panic::take_hook();
        std::panic::set_hook(Box::new(move |panic| {
            HAS_PANICKED.set(true);
            report(panic);
        }));
    });
    let output = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| {
        let mut builder = tokio::runtime::Builder::new_current_thread();
        builder.enable_time().start_paused(true).build().expect("a runtime").block_on(future)
    }));
    if HAS_PANICKED.take() { None } else { output.ok() }
}
