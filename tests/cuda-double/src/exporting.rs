//! What every exported call does before its own work.

use std::time::Instant;

use crate::{Outcome, clock, log, settings::SETTINGS};

/// Logs a call to the driver, and spends the host's time on it.
pub fn charge(name: &str) {
    if name.starts_with("cu") {
        let end = Instant::now() + SETTINGS.call_delay;
        log::log_call(name);
        clock::wait_until(end);
    }
}

/// Exports calls that return a code, each after its cost, one or two gates, and its injected faults.
macro_rules! export {
    ($first:path, $second:path; $(fn $name:ident($($argument:ident: $type:ty),*) $body:block)*) => {$(
        #[unsafe(no_mangle)]
        pub unsafe extern "C" fn $name($($argument: $type),*) -> $crate::Code {
            $crate::exporting::charge(stringify!($name));
            let call = || -> $crate::Outcome {
                $first()?;
                $second()?;
                $crate::faults::injected_fault(stringify!($name))?;
                $body
            };
            call().err().unwrap_or(0)
        }
    )*};
    ($gate:path; $($calls:tt)*) => {
        $crate::export! { $gate, $crate::ungated; $($calls)* }
    };
}
pub(crate) use export;

pub fn ungated() -> Outcome {
    Ok(())
}
